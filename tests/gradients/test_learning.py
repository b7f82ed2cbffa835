"""Every shipped neuron model learns with the defaults, and calibration finds its rates."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, ms, nS, pA
from oracles import assert_close
from torch.nn.functional import cross_entropy

import brainlearn as bl

MODELS = ["current_lif", "conductance_lif", "adaptive_lif", "adex", "izhikevich", "hodgkin_huxley"]


def layers(name, *sizes, dt=1 * ms, inhibition=False):
    """Layers of one model, whose weights are Brian2's default of zero."""
    b2.defaultclock.dt = dt
    equations = bl.load_equations(name)
    groups, links = [b2.SpikeGeneratorGroup(40, [], [] * ms, name="source")], []
    for size in sizes:
        groups.append(equations.group(size, name=f"layer_{len(groups)}"))
        for kind in [*equations.synapse_kinds][: 1 + inhibition]:
            links.append(equations.synapses(*groups[-2:], kind, name=f"link_{len(links)}"))
            links[-1].connect()
    monitors = [b2.SpikeMonitor(group, name=f"{group.name}_spikes") for group in groups[1:]]
    return b2.Network(*groups, *links, *monitors), groups[0], links


def mirror(net, source, links, **options):
    train = {link.w: bl.Trainable(**options) for link in links}
    return bl.mirror(net, source, train, namespace={})


def patterns(count):
    """Four classes, each of which raises the rate of its own quarter of the inputs."""
    labels = torch.randint(4, (count,))
    rates = 10 + 60.0 * (torch.arange(40) // 10 == labels[:, None])
    return bl.encoders.poisson(rates, 80 * ms), labels


def accuracy_after_training(model, monitor, steps):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(steps):
        spikes, labels = patterns(16)
        optimiser.zero_grad()
        cross_entropy(model(spikes)[monitor].count, labels).backward()
        optimiser.step()
    spikes, labels = patterns(200)
    counts = model(spikes)[monitor].count.detach()
    return float(((counts + 0.1 * torch.rand(200, 4)).argmax(1) == labels).float().mean())


@pytest.mark.parametrize("dt", [1, 0.1])
@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_from_weights_of_zero(name, dt):
    model = mirror(*layers(name, 4, dt=dt * ms))
    assert accuracy_after_training(model, "layer_1_spikes", 60) > 0.9


def test_a_hidden_layer_learns_from_weights_a_hundred_times_too_small():
    net, source, links = layers("current_lif", 16, 4)
    for link in links:
        link.w = "(0.3 + randn())*pA"
    assert accuracy_after_training(mirror(net, source, links), "layer_2_spikes", 120) > 0.9


def test_the_scale_of_zero_weights_follows_from_the_postsynaptic_potential():
    # A current of 5 ms into a membrane of 20 ms peaks at 0.1575 of R*w. The threshold is 15 mV up.
    natural = 0.5 * 15e-3 / (0.1575 * 100e6) / np.sqrt(40)
    net, source, links = layers("current_lif", 4, dt=0.1 * ms)
    assert mirror(net, source, links).trained[0].scale == 2.0 ** round(np.log2(natural))
    assert mirror(net, source, links, scale=3 * pA).trained[0].scale == float(3 * pA)
    links[0].w = natural / 4 * b2.amp
    assert mirror(net, source, links).trained[0].scale == 2.0 ** round(np.log2(natural / 4))


@pytest.mark.parametrize("dt", [1, 0.1])
def test_gradients_stay_moderate_through_a_second_of_a_strong_loop(dt):
    b2.defaultclock.dt = dt * ms
    equations = bl.load_equations("conductance_lif")
    source, cells = b2.SpikeGeneratorGroup(40, [], [] * ms), equations.group(64, name="cells")
    links = [
        equations.synapses(source, cells[:48], name="feed"),
        equations.synapses(cells[:48], cells[48:], name="excite"),
        equations.synapses(cells[48:], cells[:48], "inhibitory", name="inhibit"),
    ]
    for link, strength in zip(links, [6, 8, 16], strict=True):
        link.connect()
        link.w = np.random.rand(len(link)) * strength * nS
    monitor = b2.SpikeMonitor(cells, record=False, name="spikes")
    model = mirror(b2.Network(source, cells, *links, monitor), source, links)
    counts = model(bl.encoders.poisson(torch.full((4, 40), 30.0), 1000 * ms))[monitor].count
    assert counts[:, :48].mean() > 5 and counts[:, 48:].mean() > 20
    counts[:, :48].mean().backward()
    # The change in the count if all weights of a kind grew by their own size.
    effects = [float(value.raw.grad @ value.raw.detach()) for value in model.trained]
    assert 0 < effects[0] < 500 and -500 < effects[2] < 0


@pytest.mark.parametrize("start", [0, 1e-3, 300])
def test_calibration_reaches_its_rates_in_brian(start):
    net, source, links = layers("conductance_lif", 16, 8, inhibition=True)
    for link in links:
        link.w = start * np.random.rand(len(link)) * nS
    model, (spikes, _) = mirror(net, source, links), patterns(4)
    reached = model.calibrate(spikes, rate={"layer_1": 30 * Hz, net["layer_2"]: 50 * Hz})
    model.to_brian(net)
    out = bl.simulate(net, {source: spikes}, "numpy", namespace={})
    for name, wanted in ("layer_1", 30), ("layer_2", 50):
        rate = bl.readouts.rate(out, f"{name}_spikes").mean()
        assert abs(rate / wanted - 1) <= 0.11
        assert_close(reached[name], rate, 0.02)
    assert all(0.5 < value.raw.square().mean().sqrt() < 2 for value in model.trained)


def test_subgroups_are_calibrated_apart_and_a_release_probability_is_no_weight():
    source = b2.SpikeGeneratorGroup(40, [], [] * ms)
    model = "dv/dt = (up - down - v)/(9*ms) : 1\ndup/dt = -up/(5*ms) : 1\ndown : 1"
    cells = b2.NeuronGroup(20, model, "euler", threshold="v > 1", reset="v = 0", name="cells")
    e, i, monitor = cells[:16], cells[16:], b2.SpikeMonitor(cells)
    depressing = "w : 1\nU : 1\ndx/dt = (1 - x)/(50*ms) : 1 (event-driven)"
    feed = b2.Synapses(source, e, depressing, on_pre="up += w*U*x; x -= U*x")
    signed = b2.Synapses(e, i, "w : 1", on_pre="up += w*int(w > 0); down -= 1e-3*w*int(w < 0)")
    feed.connect(), signed.connect()
    feed.w, feed.U, feed.x, signed.w = "0.01*rand()", 0.3, 1, "0.01*randn()"
    net, (spikes, _) = b2.Network(source, cells, feed, signed, monitor), patterns(8)
    model = bl.mirror(net, source, [feed.w, feed.U, signed.w])
    for rate, wanted in (30 * Hz, [30, 30]), ({e: 20 * Hz, i: 50 * Hz}, [20, 50]):
        model.calibrate(spikes, rate=rate)
        model.to_brian(net)
        rates = bl.readouts.rate(bl.simulate(net, {source: spikes}, "numpy"), monitor)
        assert [rates[:, :16].mean(), rates[:, 16:].mean()] == pytest.approx(wanted, rel=0.11)
    assert (feed.U[:] == 0.3).all()


def test_calibration_respects_masks_and_bounds():
    net, source, links = layers("current_lif", 4)
    mask = np.arange(160) % 3 > 0
    links[0].w = np.where(mask, 100 * np.random.rand(160), 7) * pA
    model = mirror(net, source, links, mask=mask, bounds=(0 * pA, 130 * pA))
    model.calibrate(patterns(8)[0], rate=40 * Hz)
    assert (model.value(0)[~mask] == 7 * pA).all()
    assert_close(model.value(0).max(), 130 * pA, 1e-7)


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (900 * Hz, "makes 'layer_1' fire at 900 Hz: the nearest is"),
        (20, "as in 20\\*Hz"),
        ({"source": 20 * Hz}, "no trained weights end on 'source'"),
    ],
)
def test_a_rate_out_of_reach_is_named_and_changes_nothing(rate, message):
    model = mirror(*layers("current_lif", 4))
    scale = model.trained[0].scale
    with pytest.raises(ValueError, match=message):
        model.calibrate(patterns(4)[0], rate=rate)
    assert not model.value(0).any() and model.trained[0].scale == scale
