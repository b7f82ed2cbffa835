"""``bl.search`` finds the values with which Brian2 made some spikes."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms

import brainlearn as bl


def pulsed(onset, pause, delay):
    cells = b2.NeuronGroup(
        1,
        "dv/dt = (3*int(t > onset) - v)/(10*ms) : 1 (unless refractory)",
        "euler",
        threshold="v > 1",
        reset="v = 0",
        refractory="pause",
        namespace={"onset": onset * ms, "pause": pause * ms},
    )
    echo = b2.NeuronGroup(1, "v : 1", threshold="v > 1", reset="v = 0")
    link = b2.Synapses(cells, echo, on_pre="v += 2", delay=delay * ms, name="link")
    link.connect()
    monitors = b2.SpikeMonitor(cells, name="own"), b2.SpikeMonitor(echo, name="echo")
    return b2.Network(cells, echo, link, monitors)


def within(low, high):
    return bl.Trainable((low * ms, high * ms))


@pytest.mark.parametrize("delays", [False, True])
def test_it_recovers_times_that_have_no_gradient(delays):
    truth = pulsed(13, 7, 3)
    truth.run(90 * ms, namespace={})
    wanted = {name: np.round(truth[name].t[:3] / (0.1 * ms)) for name in ("own", "echo")}

    def loss(out):
        found = {name: np.r_[out.events(name).step, [900] * 3][:3] for name in wanted}
        return sum(np.abs(found[name] - wanted[name]).sum() for name in wanted)

    net = pulsed(30, 2, 1 if delays else 3)
    train = {"onset": within(0, 40), "pause": within(1, 15)}
    train |= {net["link"].delay: within(0, 5)} if delays else {}
    model = bl.mirror(net, train=train, namespace={})
    found = bl.search(model, loss, duration=90 * ms, generations=30, progress=False)
    assert found.loss == 0 == loss(torch.no_grad()(model)(duration=90 * ms))
    assert abs(found.values["onset"] - 13 * ms) < 0.2 * ms and found.history[0] > 0
    assert abs(model.value("pause") - 7 * ms) < 0.2 * ms


def test_candidates_share_their_noise_and_those_that_blow_up_lose():
    model = "dv/dt = (a*v**2 + I - v)/(5*ms) + 0.1*xi/sqrt(5*ms) : 1\nI : 1"
    cells = b2.NeuronGroup(2, model, "euler", name="cells")
    train = {"a": bl.Trainable((-1, 30))}
    model = bl.mirror(b2.Network(cells), cells.I, train, {"a": -0.3})
    x = torch.tensor([[1.0, 2], [0.5, 3]])
    with torch.no_grad():
        wanted = model(x, duration=30 * ms, seed=5)[cells].v
        model.trained[0].raw.fill_(0)

    def loss(out):
        return (out[cells].v - wanted).nan_to_num(0, 0, 0).square().sum()

    found = bl.search(model, loss, x, duration=30 * ms, seed=5, generations=25, progress=False)
    assert found.values["a"] == pytest.approx(-0.3, abs=1e-3)
    before = model.value("a")
    with pytest.raises(bl.DivergenceError, match="every candidate"):
        bl.search(model, lambda out: np.nan, x, duration=1 * ms, generations=2, progress=False)
    assert model.value("a") == before


def test_too_many_numbers_are_refused():
    cells = b2.NeuronGroup(501, "x : 1")
    with pytest.raises(ValueError, match="1 to 500 numbers, and this model trains 501"):
        bl.search(bl.mirror(b2.Network(cells), train=cells.x), float, duration=1 * ms)
