"""The kernels' gradients against the interpreter's autograd."""

import pytest
import torch
from brian2 import ms
from networks import NETWORKS, connect, generator, lif, watched
from oracles import assert_close, assert_same_gradients, gradients

import brainlearn as bl
from brainlearn.lowering import interleaving


@pytest.mark.parametrize("name", NETWORKS)
def test_kernel_gradients_are_the_interpreters(name):
    net, train = NETWORKS[name]()
    assert_same_gradients(net, train, call={"duration": 12 * ms, "trials": 3})


@pytest.mark.parametrize("name", ["conductance_lif", "hodgkin_huxley", "stdp", "clocks_and_events"])
def test_single_precision_gradients_are_the_interpreters(name):
    net, train = NETWORKS[name]()
    call = {"duration": 8 * ms, "trials": 19}
    assert_same_gradients(net, train, dtype=torch.float32, tolerance=2e-3, call=call)


def test_single_precision_follows_double_precision_with_many_scaled_weights():
    source, cells = generator(40), lif(50)
    feed = connect(source, cells, on_pre="v -= gain*w/7", namespace={"gain": 3.0})
    net, call = watched(source, cells, feed), {"duration": 5 * ms}
    single, double = (
        gradients(bl.mirror(net, None, [feed.w, "gain"], {}, dtype), **call)
        for dtype in (torch.float32, torch.float64)
    )
    for ours, expected in zip(single, double, strict=True):
        assert_close(ours, expected, 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 2e-3)])
def test_synapses_that_lie_side_by_side_give_the_same(dtype, tolerance, monkeypatch):
    grouped, merge = [], interleaving._in_one_pass
    monkeypatch.setattr(interleaving, "BEYOND_CACHE", 0)
    monkeypatch.setattr(interleaving, "_in_one_pass", lambda *a: grouped.append(a) or merge(*a))
    call = {"duration": 12 * ms, "trials": 3}
    assert_same_gradients(*NETWORKS["stdp"](), dtype=dtype, tolerance=tolerance, call=call)
    assert grouped
