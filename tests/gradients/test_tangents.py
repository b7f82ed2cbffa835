"""Forward mode against central differences where it is smooth, and else the backward pass."""

import brian2 as b2
import pytest
import torch
from brian2 import ms
from cables import circuit
from networks import NETWORKS
from oracles import assert_close, gradients, loss_on_everything
from torch.autograd import forward_ad
from torch.func import functional_call, jvp

import brainlearn as bl


def assert_transposed(model, tolerance=1e-8, **options):
    """Along a random direction of each parameter, forward mode must agree with the gradient."""
    parameters = dict(model.named_parameters())
    expected = dict(zip(parameters, gradients(model, **options), strict=True))
    ways = {name: torch.randn_like(each) for name, each in parameters.items()}
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(each, ways[name]) for name, each in parameters.items()}
        out = functional_call(model, duals, (), {"seed": 3, **options})
        tangent = forward_ad.unpack_dual(loss_on_everything(out)).tangent
    terms = torch.stack([(expected[name] * way).sum() for name, way in ways.items()])
    assert terms.any() and abs(tangent - terms.sum()) <= tolerance * terms.abs().sum()


@pytest.mark.parametrize(
    "name", ["adex", "mixed_delays", "stdp", "non_additive_events", "timed_arrays"]
)
def test_tangents_are_the_transpose_of_gradients(name):
    net, train = NETWORKS[name]()
    model = bl.mirror(net, None, train, {}, torch.float64, "torch")
    assert_transposed(model, duration=3 * ms)


def test_tangents_spread_along_cables():
    net, train = circuit()
    assert_transposed(bl.mirror(net, None, train, {}, torch.float64, "torch"), duration=1 * ms)


def test_kernels_carry_tangents():
    net, train = NETWORKS["short_term_plasticity"]()
    assert_transposed(bl.mirror(net, None, train, {}, backend="cpp"), 1e-3, duration=3 * ms)


def test_smooth_tangents_are_central_differences():
    equations = "dx/dt = (sin(y)**2 - x)/tau : 1\ndy/dt = exp(-x*x)/ms : 1\ntau : second"
    cells = b2.NeuronGroup(3, equations, method="rk2")
    cells.x, cells.tau = "rand()", "(1 + rand())*ms"
    trace = b2.StateMonitor(cells, "x", record=True)
    model = bl.mirror(b2.Network(cells, trace), cells.y, cells.tau, {}, torch.float64, "torch")

    def run(raw, y):
        return functional_call(model, {"trained.0.raw": raw}, y, {"duration": 2 * ms})[trace].x

    place = model.trained[0].raw.detach(), torch.rand(2, 3, dtype=torch.float64)
    way = tuple(map(torch.randn_like, place))
    ends = (run(*(x + h * d for x, d in zip(place, way, strict=True))) for h in (1e-5, -1e-5))
    assert_close(jvp(run, place, way)[1], (next(ends) - next(ends)) / 2e-5, 1e-7)
