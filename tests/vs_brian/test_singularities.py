"""Removable 0/0 points give the limit and its gradient. The oracle is mpmath, at 100 digits."""

from functools import cache

import brian2 as b2
import mpmath
import numpy as np
import pytest
import torch
from brian2 import ms, mV, nS, pA, pF
from oracles import assert_close, assert_matches_brian

import brainlearn as bl

DTYPES = {torch.float32: 2e-5, torch.float64: 1e-10}
precisions = pytest.mark.parametrize("dtype", DTYPES, ids=["float32", "float64"])

# Each is x/(1 - exp(-x)) for x = (v + 40 mV)/(10 mV).
SPELLINGS = [
    "0.1/mV*(v + 40*mV)/(1 - exp(-(v + 40*mV)/(10*mV)))",
    "0.1*(mV**-1)*(-40*mV - v)/(exp((-40*mV - v)/(10*mV)) - 1.)",
    "(0.1*v/mV + 4)/(1 - exp(-4 - 0.1*v/mV))",
    "-(v + 0.04*volt)/(10*mV*(exp(-0.1*(v/mV + 40)) - 1))",
    "(v - half)/slope/(-exp((half - v)/slope) + 1)",
    "-x/expm1(-x)",
    "x*exp(x)/(exp(x) - 1)",
    "shifted/denominator/(2*mV)",
    "x*(1 - e**(-x))**-1",
    "x/(1 - 1/exp(x))",
    "trap(-shifted, 10*mV)/(10*mV)",
    "ms/(ms*exprel(-x))",
    "1/exprel(-0.1*v/mV - 4.0)",
]


@cache
def derivative(function, at):
    """A central difference that is exact to float64, and never lands on a pole."""
    with mpmath.workdps(100):
        point, step = mpmath.mpf(float(at)) + mpmath.mpf("1e-45"), mpmath.mpf("1e-25")
        slope = (function(point + step) - function(point - step)) / (2 * step)
        return float(function(point)), float(slope)


@pytest.mark.parametrize(
    ("method", "dtype"), [("euler", torch.float64), ("exponential_euler", torch.float32)]
)
def test_textbook_quotients(method, dtype, backend):
    rates = [f"dy{k}/dt = ({text})/dt : 1" for k, text in enumerate(SPELLINGS)]
    model = """
    v : volt
    shifted = v + 40*mV : volt
    x = shifted/(10*mV) : 1
    denominator = 5 - 5*exp(-x) : 1
    seen = x/(1 - exp(-x)) : 1
    """
    trap = bl.function("a/(exp(a/b) - 1)", a=b2.volt, b=b2.volt)
    namespace = {"half": -40 * mV, "slope": 10 * mV, "trap": trap}
    offsets = np.array([0, 1e-14, -1e-9, 1e-6, -1e-4, 0.39, -0.41, 3, -25, 80])
    cells = b2.NeuronGroup(len(offsets), "\n".join([model, *rates]), method=method)
    cells.run_regularly("v *= 1")  # so that nothing is computed before the run, in float64
    trace = b2.StateMonitor(cells, "seen", record=True)
    mirror = bl.mirror(b2.Network(cells, trace), cells.v, None, namespace, dtype, backend)
    v = torch.tensor(-0.04 + 1e-3 * offsets, dtype=dtype)[None].requires_grad_()
    out = mirror(v, duration=0.1 * ms)

    def rate(voltage):
        x = (voltage + mpmath.mpf("0.04")) * 100
        return x / (1 - mpmath.exp(-x))

    values, slopes = np.transpose([derivative(rate, each) for each in v.detach()[0]])
    results = {text: getattr(out[cells], f"y{k}") for k, text in enumerate(SPELLINGS)}
    for text, result in {**results, "recorded": out[trace].seen[:, 0]}.items():
        assert_close(result[0], values, DTYPES[dtype], text)
        (slope,) = torch.autograd.grad(result.sum(), v, retain_graph=True)
        assert_close(slope[0], slopes, DTYPES[dtype], f"slope of {text}")


def test_quotients_that_must_stay_match_brian():
    model = """
    dv/dt = (20*mV - v + v*(0.2 - 0.1*exp(-38.681732*v/volt))/(1 - exp(-v/(25*mV))))/(3*ms) : volt
    da/dt = ((v/mV + 41)/(1 - exp(-(v/mV + 40)/10))*(1 - a) - a)/(20*ms) : 1
    db/dt = (v/(mV*(1 + exp(-v/mV)))*(1 - b) - tanh(b)*b)/(20*ms) : 1
    dc/dt = (1 - c/(2 + c))/ms : 1
    """
    groups = [b2.NeuronGroup(4, model, method=name) for name in ("exponential_euler", "rk2")]
    for group in groups:
        group.v = [-30, -10, 5, 30] * mV
    assert_matches_brian(b2.Network(groups), 3 * ms, "torch")


def chain_solution(tau):
    a, b = 1 / tau, mpmath.mpf(200)
    system = [[-a, a, 0, a / 2], [0, -b, b, 0], [0, 0, -b, b / 5], [0, 0, 0, 0]]
    return (mpmath.expm(mpmath.matrix(system) * 0.003) * mpmath.matrix([0.1, 1, 2, 1]))[0]


@precisions
def test_exact_integration_at_equal_and_close_time_constants(dtype, backend):
    model = """
    dv/dt = (g - v + 0.5)/tau : 1 (unless refractory)
    dg/dt = (h - g)/tau_g : 1
    dh/dt = (0.2 - h)/tau_h : 1
    tau : second
    """
    gaps = np.array([0, 1e-12, -1e-9, 1e-6, -1e-4, 1e-2, 1, -0.97, -0.9999])
    cells = b2.NeuronGroup(len(gaps), model, threshold="v > 9", refractory=ms, method="exact")
    cells.tau, cells.v, cells.g, cells.h = 5 * ms * (1 + gaps), 0.1, 1, 2
    namespace = {"tau_g": 5 * ms, "tau_h": 5 * ms}
    mirror = bl.mirror(b2.Network(cells), cells.tau, None, namespace, dtype, backend)
    tau = torch.tensor(cells.tau_[:])[None].requires_grad_()
    v = mirror(tau, duration=3 * ms)[cells].v

    values, slopes = np.transpose([derivative(chain_solution, each) for each in cells.tau_[:]])
    assert_close(v[0], values, DTYPES[dtype])
    # In float32 the fastest cell's slope drowns in the rounding error of v, over its tiny tau.
    kept = slice(None if dtype is torch.float64 else -1)
    assert_close(torch.autograd.grad(v.sum(), tau)[0][0, kept], slopes[kept], DTYPES[dtype])


@precisions
def test_zero_linear_coefficient(dtype, backend):
    model = "dv/dt = (I - g*v)/C : volt\ng : siemens"
    groups = [b2.NeuronGroup(5, model, method=name) for name in ("exponential_euler", "exact")]
    for cells in groups:
        cells.v = 5 * mV
    inputs, namespace = [cells.g for cells in groups], {"I": 100 * pA, "C": 100 * pF}
    mirror = bl.mirror(b2.Network(groups), inputs, None, namespace, dtype, backend)
    g = torch.tensor(np.array([[0, 1e-12, -1e-6, 1e-2, 30]] * nS), requires_grad=True)
    out = mirror(g, g, duration=2 * ms)

    def solution(g):
        return 1e-10 / g + (0.005 - 1e-10 / g) * mpmath.exp(-g * 0.002 / 1e-10)

    values, slopes = np.transpose([derivative(solution, each) for each in g.detach()[0]])
    for cells in groups:
        (slope,) = torch.autograd.grad(out[cells].v.sum(), g, retain_graph=True)
        assert_close(out[cells].v[0], values, DTYPES[dtype])
        assert_close(slope[0], slopes, DTYPES[dtype])


def test_event_driven_equations_at_equal_time_constants(backend):
    source = b2.SpikeGeneratorGroup(1, [0, 0], [1, 4] * ms)
    model = "dx/dt = -x/tau_x : 1 (event-driven)\ndy/dt = (x - y)/tau_y : 1 (event-driven)"
    synapses = b2.Synapses(source, source, model, on_pre="x += 1")
    synapses.connect()
    net, namespace = b2.Network(source, synapses), {"tau_x": 2 * ms, "tau_y": 2 * ms}
    mirror = bl.mirror(net, None, "tau_y", namespace, torch.float64, backend)
    y = mirror(duration=5 * ms)[synapses].y

    def solution(tau):
        return (
            0.002
            / (0.002 - tau)
            * (mpmath.exp(-0.003 / mpmath.mpf(0.002)) - mpmath.exp(-0.003 / tau))
        )

    value, slope = derivative(solution, 0.002)
    assert_close(y[0, 0], value)
    assert_close(torch.autograd.grad(y.sum(), [*mirror.parameters()])[0][0], slope * 0.002)
