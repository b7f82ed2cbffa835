"""A float32 mirror against Brian2, where plain float32 would be wrong by more than rounding."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms, pA
from networks import generator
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


def change_in_float32(net, group, name, duration, backend="cpp", *tensors, **options):
    """How far a variable moves in a float32 mirror, and in Brian2."""
    before = getattr(group, name + "_")[:].copy()
    out = bl.mirror(net, namespace={}, backend=backend, **options)(*tensors, duration=duration)
    assert getattr(out[group], name).dtype is torch.float32
    net.run(duration, namespace={})
    ours = out.state.values[f"{group.name}.{name}"][0].detach().double().numpy()
    return ours - before, getattr(group, name + "_")[:] - before


SLOW = {
    "a constant flow": "dx/dt = 1e-3*Hz : 1",
    "a decay": "dx/dt = (17 - x)/(1000*second) : 1",
    "a decay with no drive": "dx/dt = -x/(1e4*second) : 1",
    "one slow neuron among many": "dx/dt = (17 - x)/(ms + 1000*second*int(i == 21)) : 1",
    "a rate that follows the state": "dx/dt = -y*x/ms : 1\ndy/dt = (1e-7 - y)/ms : 1",
    "a buffer": "dx/dt = (b - x)/ms + 1e-3*Hz : 1\ndb/dt = (x - b)/ms : 1",
}


@pytest.mark.parametrize("method", ["euler", "exponential_euler", "rk4"])
@pytest.mark.parametrize("kind", SLOW)
def test_a_change_below_the_resolution_adds_up(kind, method):
    cells = b2.NeuronGroup(40, SLOW[kind], method=method)
    cells.set_states(dict.fromkeys({"x", "b"} & cells.equations.names, 18))
    ours, theirs = change_in_float32(b2.Network(cells), cells, "x", 30 * ms)
    assert_close(ours[21], theirs[21], 1e-4)


@pytest.mark.parametrize("how", ["train", "inputs"])
def test_a_time_constant_may_become_slow_after_mirroring(how, backend):
    cells = b2.NeuronGroup(2, "dx/dt = (17 - x)/tau : 1\ntau : second", method="exact")
    cells.x, cells.tau = 18, 5 * ms
    model = bl.mirror(b2.Network(cells), backend=backend, **{how: cells.tau})
    tensors = [torch.full((1, 2), 1000.0)] * (how == "inputs")
    for value in model.trained:
        value.assign(np.full(2, 1000.0))
    state = model(*tensors, duration=10 * ms).state
    state = model(*tensors, duration=10 * ms, state=state).state
    assert_close(state.values[f"{cells.name}.x"][0] - 18, [np.expm1(-2e-5)] * 2, 1e-4)


@pytest.mark.parametrize("code", ["w = clip(w + 1e-8, 0, 2)", "w *= 1 + 1e-8", "w_post += 1e-8"])
def test_tiny_steps_on_events_add_up(code, backend):
    source, cells = generator(9), b2.NeuronGroup(9, "w : 1" if "post" in code else "")
    link = b2.Synapses(source, cells, "" if "post" in code else "w : 1", on_pre=code)
    link.connect()
    (holder := cells if "post" in code else link).w = 1
    net = b2.Network(source, cells, link)
    assert_close(*change_in_float32(net, holder, "w", 15 * ms, backend), 1e-4)


@pytest.mark.parametrize("name", ["conductance_lif", "adaptive_lif", "hodgkin_huxley"])
def test_fast_variables_stay_in_float32(name):
    cells = bl.load_equations(name).group(3, dt=0.01 * ms if "hodgkin" in name else 0.1 * ms)
    state = bl.mirror(b2.Network(cells), backend="torch")(duration=0.1 * ms).state.values
    assert state[f"{cells.name}.v"].dtype is torch.float32


def test_softplus_does_not_overflow(backend):
    cells = b2.NeuronGroup(
        1, "dr/dt = (log(1 + exp(h)) - r)/ms : 1\ndh/dt = -h/(9*ms) : 1", "euler"
    )
    cells.h = 200
    assert_close(*change_in_float32(b2.Network(cells), cells, "r", 2 * ms, backend), 1e-5)


@pytest.mark.parametrize("where", ["variable", "record"])
def test_a_nan_is_an_error_unless_brian_gives_it_too(where, backend):
    def run(h):
        model = "dh/dt = -h/(99*ms) : 1\nq = sqrt(exp(h))/(1 + sqrt(exp(h))) : 1"
        cells = b2.NeuronGroup(
            2, model + "\ndr/dt = (q - r)/ms : 1" * (where == "variable"), "euler"
        )
        cells.h = [1, h]
        net = b2.Network(cells, trace := b2.StateMonitor(cells, "q", True))
        return bl.mirror(net, backend=backend)(duration=1 * ms)[trace].q

    with pytest.raises(bl.DivergenceError, match="element 1 .* float64"):
        run(100)
    assert run(2000)[0, -1].isnan().tolist() == [False, True]


def test_a_value_that_is_handed_on_and_cleared():
    cells = b2.NeuronGroup(2, "v : 1\na : 1")
    cells.a = [1, 2]
    cells.run_regularly("v = a; a = 0")
    assert_close(*change_in_float32(b2.Network(cells), cells, "v", 0.1 * ms, "torch"), 1e-6)
