"""``bl.search`` finds the values with which Brian2 made some spikes."""

import copy

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms
from torch import nn
from torch.nn.utils import parametrize, prune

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


class Profile(nn.Module):
    def __init__(self, height, width):
        super().__init__()
        self.height, self.width = (nn.Parameter(torch.tensor(x)) for x in (height, width))
        self.places = nn.Parameter(torch.arange(600.0) / 100, requires_grad=False)

    def forward(self):
        return self.height * torch.exp(-((self.places / self.width) ** 2))


def test_it_moves_the_parameters_of_a_module_that_two_values_share():
    model = "dv/dt = (a - b*v/mV - v)/tau : volt\na : volt\nb : volt"
    cells = b2.NeuronGroup(600, model, "euler", namespace={"tau": 4 * ms}, name="cells")
    cells.a = cells.b = "2*mV*exp(-(i/150)**2)"
    (net := b2.Network(cells)).store()
    net.run(3 * ms, namespace={})
    wanted = torch.tensor(cells.v_[:])
    net.restore()
    cells.namespace["tau"], module = 6 * ms, Profile(1e-3, 2.5)  # in SI units, so of unlike sizes
    train = dict.fromkeys(["cells.a", "cells.b"], bl.Trainable(through=module))
    mirror = bl.mirror(net, train=train | {"tau": within(1, 10)}, namespace={})

    def loss(out):
        return (out[cells].v - wanted).norm()

    found = bl.search(mirror, loss, duration=3 * ms, generations=50, progress=False)
    assert [module.height.item(), module.width.item()] == pytest.approx([2e-3, 1.5], rel=0.01)
    assert abs(found.values["tau"] - 4 * ms) < 0.05 * ms
    assert loss(mirror(duration=3 * ms)).item() == pytest.approx(found.loss, abs=1e-8)


def test_a_module_may_give_a_delay():
    (truth := pulsed(3, 7, 3)).run(15 * ms, namespace={})
    net, module = pulsed(3, 7, 2), Profile(2.0, 1.0).requires_grad_(False)
    module.places = nn.Parameter(torch.zeros(1), requires_grad=False)
    module.height.requires_grad_()
    delay = bl.Trainable((0 * ms, 5 * ms), scale=ms, through=module)
    model = bl.mirror(net, train={net["link"].delay: delay}, namespace={})

    def loss(out):
        return abs(out["echo"].spike_trains()[0][0] - truth["echo"].t[0])

    bl.search(model, loss, duration=15 * ms, generations=5, enough=1e-9, progress=False)
    assert module.height.item() == pytest.approx(3, abs=0.06) and module.width == 1


@pytest.mark.parametrize("how", ["pruned", "parametrized", "frozen"])
def test_it_moves_what_an_optimiser_would(how):
    cells = b2.NeuronGroup(2, "dv/dt = (a + b - v)/ms : 1\na : 1\nb : 1", "exact")
    cells.a, cells.b = 1, 0.5
    model = bl.mirror(b2.Network(cells), train=[cells.a, cells.b])
    if how == "pruned":
        prune.custom_from_mask(model.trained[0], "raw", torch.tensor([1, 0]))
    elif how == "parametrized":
        parametrize.register_parametrization(model.trained[0], "raw", nn.Softplus())
    model.trained[1].requires_grad_(False)
    options = {"duration": 20 * ms, "generations": 20, "progress": False}
    bl.search(model, lambda out: (out[cells].v - 2).square().sum(), **options)
    assert model.value(cells.a) == pytest.approx([1.5, 1.5 * (how != "pruned")], abs=0.01)
    assert (model.value(cells.b) == 0.5).all()
    with pytest.raises(ValueError, match="masked or frozen"):
        bl.search(model.requires_grad_(False), float, **options)
    with pytest.raises(ValueError, match="generations must be a whole number"):
        bl.search(model, float, generations=1e2)


def test_many_values_from_few_numbers_make_smaller_batches(monkeypatch):
    cells = b2.NeuronGroup(1, "v : 1", threshold="True", reset="")
    link = b2.Synapses(cells, cells, "w : 1 (constant)", on_pre="v += w")
    link.connect(i=[0] * 600, j=[0] * 600)
    model = bl.mirror(
        b2.Network(cells, link), train={link.w: bl.Trainable(through=Profile(1.0, 1.0))}
    )
    sizes, run = [], type(model).run_checked

    def counted(self, tensors, schedule, trials, keys):
        sizes.append(trials)
        return run(self, tensors, schedule, trials, keys)

    def history():
        options = {"duration": 0.3 * ms, "generations": 2, "progress": False}
        return bl.search(copy.deepcopy(model), lambda out: out[cells].v.abs(), **options).history

    monkeypatch.setattr(type(model), "run_checked", counted)
    whole = history()
    assert sizes == [1, 32, 32]
    monkeypatch.setattr("brainlearn.searching.candidates._BATCH_BYTES", 600 * 8 * 12)
    assert history() == pytest.approx(whole, rel=1e-5) and max(sizes[3:]) <= 12
