"""A float32 mirror against Brian2, where plain float32 would be wrong by more than rounding."""

import brian2 as b2
import torch
from brian2 import ms, pA
from oracles import assert_close, gradients

import brainlearn as bl


def test_times_and_whole_numbers_stay_exact(backend):
    model = "due : second\nn : integer\nfull : integer\nrest : integer"
    reset = "n += 1; due = t + (0.25 + n % 2)*ms; full = 41*n/41; rest = (n + 9001)**2 % 1000"
    cells = b2.NeuronGroup(3, model, threshold="t >= due", reset=reset)
    net = b2.Network(cells)
    net.t_ = 3000.0
    out = bl.mirror(net, namespace={}, backend=backend)(duration=10 * ms)
    net.run(10 * ms, namespace={})
    for name in ("due", "n", "full", "rest"):
        assert_close(getattr(out[cells], name)[0], getattr(cells, name + "_")[:], 1e-12, name)


def test_coefficients_outside_its_range():
    """(10 pA)**4 underflows, and Brian2 writes the sigmoid with a factor exp(200)."""
    model = "dI/dt = (30*pA*I**4/(I**4 + K**4) - I*I**4/(I**4 + J**4))/ms : amp\nK : amp"
    hill = b2.NeuronGroup(3, model, method="euler")
    model = "dx/dt = (1/(1 + exp(-400*(x - 0.5))) - x)/ms : 1"
    steep = b2.NeuronGroup(3, model, method="euler")
    hill.I, hill.K, steep.x = [5, 12, 20] * pA, 10 * pA, [0.1, 0.499, 0.9]
    net, train, call = b2.Network(hill, steep), [hill.K, "J", steep.x], {"duration": 1 * ms}
    namespace = {"J": 7 * pA}
    single = bl.mirror(net, None, train, namespace, torch.float32, "cpp")
    double = bl.mirror(net, None, train, namespace, torch.float64, "torch")
    for ours, expected in zip(gradients(single, **call), gradients(double, **call), strict=True):
        assert_close(ours, expected, 1e-4)
    out = single(**call)
    net.run(1 * ms, namespace=namespace)
    assert_close(out[hill].I[0], hill.I_[:], 1e-5)
    assert_close(out[steep].x[0], steep.x[:], 1e-5)
