"""Trained delays: whole steps going forward, and a central difference over arrival going back."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms
from networks import connect, generator, lif, watched
from oracles import assert_close, assert_same_gradients

import brainlearn as bl


def looped():
    source, cells = generator(7), lif(9, refractory=0.5 * ms)
    feed, loop = connect(source, cells, p=0.8), connect(cells[1:], cells)
    feed.delay, loop.delay = "1.5*ms*rand()", "0.1*ms*j"
    return watched(source, cells, feed, loop), [feed.delay, loop.delay, feed.w]


def test_brian_gives_the_same_spikes_after_delays_are_synced(backend):
    net, train = looped()
    model = bl.mirror(net, train=train, namespace={}, backend=backend)
    with torch.no_grad():
        for value in model.trained[:2]:
            value.raw += 2 * torch.randn_like(value.raw)  # some pass each bound
    assert not bl.compare(model, net, duration=15 * ms, simulators=["numpy"]).matches
    model.to_brian(net)
    report = bl.compare(model, net, duration=15 * ms, simulators=["numpy"])
    assert report.matches and report.spikes_compared > 20
    assert_close([train[0][:].min(), train[0][:].max()], [0, model.trained[0].high], 1e-7)


def test_both_back_ends_give_delays_the_same_gradient():
    net, train = looped()
    assert_same_gradients(net, train, call={"duration": 10 * ms, "trials": 2})


def echo(delays):
    source = b2.SpikeGeneratorGroup(3, [0, 1, 2], [1, 4, 8] * ms, dt=1 * ms)
    model = "dv/dt = (g - v)/(5*ms) : 1\ndg/dt = -g/(4*ms) : 1"
    cells = b2.NeuronGroup(3, model, method="exact", dt=1 * ms, name="cells")
    link = connect(source, cells, "1 + i", where="i == j", on_pre="g += w", dt=1 * ms)
    link.delay = delays * ms
    trace = b2.StateMonitor(cells, "v", True, name="trace")
    train = {link.delay: bl.Trainable(bounds=(0 * ms, 16 * ms))}
    net = b2.Network(source, cells, link, trace)
    return bl.mirror(net, train=train, namespace={}, dtype=torch.float64)


def trace_of(model):
    return model(duration=40 * ms)["trace"].v[0]


def test_the_gradient_is_a_central_difference_and_one_sided_at_zero():
    weights = torch.randn(40, 3, dtype=torch.float64)
    model = echo([0, 5.2, 16])
    (trace_of(model) * weights).sum().backward()
    longer = echo([1, 6, 16])
    later = trace_of(longer).detach()
    later[:, 2] = later[:, 2].roll(1)
    later[0, 2] = 0
    change = ((later - trace_of(echo([0, 4, 15]))) * weights).sum(0)
    value = model.trained[0]
    assert_close(value.raw.grad / value.scale, change / torch.tensor([1, 2, 2]) / 1e-3, 1e-7)


def test_delays_are_learnt():
    wanted, model = trace_of(echo([9, 2, 12])).detach(), echo([0, 8, 6])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(120):
        optimiser.zero_grad()
        (trace_of(model) - wanted).square().sum().backward()
        optimiser.step()
    assert np.round(model.value(0) / ms).tolist() == [9, 2, 12]


def test_a_pathway_that_adds_nothing_cannot_train_its_delays():
    source, cells = generator(3), lif(3)
    link = connect(source, cells, on_pre="v *= w")
    with pytest.raises(bl.UnsupportedError, match="adds nothing"):
        bl.mirror(b2.Network(source, cells, link), train=[link.delay], namespace={})


def test_a_delay_that_is_masked_out_may_exceed_the_bound():
    net, (_, delay, _) = looped()
    options = bl.Trainable(mask=delay[:] < 0.25 * ms, bounds=(0 * ms, 0.3 * ms))
    model = bl.mirror(net, train={delay: options}, backend="torch")
    report = bl.compare(model, net, duration=10 * ms, simulators=["numpy"])
    assert report.matches and report.spikes_compared


def test_delays_need_a_finite_bound_and_no_spikes_on_their_way():
    net, (delay, *_) = looped()
    with pytest.raises(ValueError, match="finite upper bound"):
        bl.mirror(net, train={delay: bl.Trainable(bounds=(0 * ms, np.inf * ms))})
    net.run(3 * ms)
    with pytest.raises(bl.UnsupportedError, match="cannot be trained while spikes"):
        bl.mirror(net, train=delay)
