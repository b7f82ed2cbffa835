"""The sampled gradient against the full one, and its kernels against the interpreter."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms
from oracles import assert_close

import brainlearn as bl
from brainlearn.backends.cpu import target
from brainlearn.backends.kernels import memory
from brainlearn.gradients import sampling

PLAIN = {"model": "w : 1", "on_pre": "g += w"}
STDP = {
    "model": "w : 1\ndA/dt = -A/(20*ms) : 1 (event-driven)\ndB/dt = -B/(20*ms) : 1 (event-driven)",
    "on_pre": "g += w; A += 0.01; w += B",
    "on_post": "B -= 0.01; w += A",
}
KINDS = {
    "plain": (PLAIN, "0*ms"),
    "one delay": (PLAIN, "3*ms"),
    "delays": (PLAIN | {"on_pre": "v += w/5"}, "4*ms*rand()"),
    "plastic": (STDP, "0*ms"),
    "plastic with delays": (STDP, "4*ms*rand()"),
}


@pytest.fixture(autouse=True)
def small_networks_count_as_large(monkeypatch):
    monkeypatch.setattr(sampling, "MANY_SYNAPSES", 0)


def recurrent(kind, size=150, **options):
    b2.seed(0)
    model = "dv/dt = (I + g - v)/(10*ms) : 1 (unless refractory)\ndg/dt = -g/(5*ms) : 1\nI : 1"
    cells = b2.NeuronGroup(
        size, model, "euler", threshold="v > 1", reset="v = 0", refractory=2 * ms, dt=ms
    )
    cells.v, cells.I = "rand()", "0.6 + rand()"
    code, delay = KINDS[kind]
    loop = b2.Synapses(cells, cells, **code, dt=ms)
    loop.connect(p=16 / size)
    loop.w, loop.delay = "0.15*randn() - 0.05", delay
    net = b2.Network(cells, loop, b2.SpikeMonitor(cells, name="spikes"))
    return bl.mirror(net, train=[loop.w, cells.I], namespace={}, dtype=torch.float64, **options)


def gradient(model, trials=1, seed=1):
    first = model(duration=17 * ms, trials=trials, seed=seed)
    counts = model(duration=13 * ms, state=first.state)["spikes"].count
    loss = (counts * torch.linspace(0, 1, counts.shape[1])).sum() / trials
    return torch.cat(torch.autograd.grad(loss, [*model.parameters()]))


@pytest.mark.parametrize("kind", ["plain", "delays", "plastic"])
def test_the_mean_of_sampled_gradients_is_the_full_one(kind):
    full, model = gradient(recurrent(kind, sampling=0)), recurrent(kind)
    means = torch.stack([gradient(model, 100, seed) for seed in range(20)])
    error, expected = (means.mean(0) - full).norm(), means.std(0).norm() / np.sqrt(20)
    assert 0 < error < 1.3 * expected and expected < 0.03 * full.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_back_ends_threads_and_segments_agree_on_the_sample(kind, monkeypatch):
    expected = gradient(recurrent(kind, backend="torch"))
    model = recurrent(kind, backend="cpp")
    monkeypatch.setattr(target, "WORK_PER_MEMBER", 1)
    monkeypatch.setattr(target, "_threads_for_teams", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_close(together := gradient(model), expected)
    with monkeypatch.context() as patch:
        patch.setattr(target._Teams, "next_try", np.inf)
        assert gradient(model).equal(together)
    monkeypatch.setattr(memory, "TAPE_BUDGET", 60_000)  # which the log of events overflows
    assert_close(gradient(model), expected)


def test_without_a_seed_the_sample_follows_torchs_and_draws_nothing_from_it():
    model, found = recurrent("plain"), []
    for seed in 1, 1, 2:
        before = torch.manual_seed(seed).get_state()
        found.append(gradient(model, seed=None))
        assert torch.get_rng_state().equal(before)
    assert found[0].equal(found[1]) and not found[0].equal(found[2])
