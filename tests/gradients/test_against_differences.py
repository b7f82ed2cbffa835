"""The default gradient of spikes, and its checker, against central differences."""

import warnings
from dataclasses import replace

import brian2 as b2
import pytest
import torch
from brian2 import ms
from cells import CELLS
from gradients import outliers, ratios_of

import brainlearn as bl

QUICK = {"LIF": 0.1, "LIF, drawn peak": 1, "exponential": 0.1, "Wang-Buzsaki": 0.05}


@pytest.mark.parametrize("name", QUICK)
def test_rates_and_latencies_are_within_a_factor_of_three(name):
    for drive in CELLS[name].drives:
        assert not outliers(ratios_of(CELLS[name], *drive, QUICK[name], 300 * ms))


def slope_of_rate(name, duration):
    cell = CELLS[name]
    model = bl.mirror(cell.network(*cell.drives[1], dt=0.1), train="drive", namespace={})
    bl.readouts.rate(model(duration=duration, trials=2, seed=1), "spikes").mean().backward()
    return model.trained[0].raw.grad.item()


def test_a_cut_off_that_moves_no_spike_hardly_moves_the_gradient():
    low, high = (slope_of_rate(name, 300 * ms) for name in ("AdEx", "AdEx, cut off at 0"))
    assert high == pytest.approx(low, rel=0.1)


def test_a_threshold_on_a_gate_has_the_gradient_of_one_on_the_voltage():
    on_voltage = CELLS["Traub-Miles"]
    on_gate = replace(on_voltage, watched="m", cutoff=0.5, refractory="m > 0.5")
    for drive in on_gate.drives:
        assert not outliers(ratios_of(on_gate, *drive, 0.05, 300 * ms))


def test_a_drawn_peak_does_not_make_the_gradient_grow_with_the_trial():
    short, long = (slope_of_rate("LIF, added peak", each * ms) for each in (300, 3000))
    assert long == pytest.approx(short, rel=0.2)


def pulsed(**options):
    cells = b2.NeuronGroup(
        200,
        "dv/dt = (drive*int(t > onset) - v)/(15*ms) + 0.2*xi/sqrt(15*ms) : 1 (unless refractory)",
        "euler",
        threshold="v > 1",
        reset="v = 0",
        refractory="pause",
    )
    net = b2.Network(cells, b2.SpikeMonitor(cells, name="spikes"))
    namespace = {"drive": 1.3, "onset": 20 * ms, "pause": 5 * ms}
    return bl.mirror(net, namespace=namespace, **options)


def mean_count(model):
    return model(duration=200 * ms)["spikes"].count.mean()


def test_values_that_no_gradient_can_reach_are_named_once():
    model = pulsed(train=["drive", "onset", "pause"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            mean_count(model)
        assert not caught
        for _ in range(2):
            mean_count(model).backward()
    assert [str(each.message).split("'")[1] for each in caught] == ["onset", "pause"]
    assert all("bl.search" in str(each.message) and each.filename == __file__ for each in caught)
    assert [g is not None and g.any() for g in (p.grad for p in model.parameters())] == [
        True,
        False,
        False,
    ]


@pytest.mark.filterwarnings("ignore:.*never get a gradient")
def test_the_checker_tells_live_values_from_dead_ones_and_leaves_no_trace():
    model = pulsed(train=["drive", "onset", "pause"])
    before, draws = [each.clone() for each in model.parameters()], torch.get_rng_state()
    report = bl.check_gradient(model, mean_count)
    assert [row.verdict for row in report.rows] == ["agrees", "dead", "dead"] and not report.ok
    assert 0.5 < report["drive"].ratio < 1.2 and report["drive"].uncertainty < 0.15
    assert "bl.search" in str(report).splitlines()[2]
    assert all(map(torch.equal, before, model.parameters())) and draws.equal(torch.get_rng_state())
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize(
    ("factor", "verdict"),
    [
        (1, "agrees"),
        (0.1, "too small"),
        (10, "too large"),
        (-1, "wrong sign"),
        (1e4, "explodes"),
        (torch.inf, "explodes"),
    ],
)
def test_the_checker_names_a_planted_fault(factor, verdict):
    def loss(model):
        value = mean_count(model)
        if value.requires_grad:
            value.register_hook(lambda gradient: gradient * factor)
        return value + 0

    assert bl.check_gradient(pulsed(train="drive"), loss)["drive"].verdict == verdict


def test_the_checker_admits_noise_and_refuses_a_loss_that_is_no_scalar():
    model, noise = pulsed(train="drive"), torch.Generator().manual_seed(3)
    report = bl.check_gradient(
        model, lambda m: mean_count(m) + 30 * torch.randn((), generator=noise)
    )
    assert report["drive"].verdict == "too noisy to tell"
    with pytest.raises(TypeError, match=r"one element, not shape \(1, 200\)"):
        bl.check_gradient(model, lambda m: m(duration=1 * ms)["spikes"].count)
