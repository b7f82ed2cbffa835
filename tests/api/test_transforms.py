"""torch.compile and torch.func around a mirror, against plain calls and backward."""

import brian2 as b2
import pytest
import torch
from brian2 import ms
from layers import input_spikes, layer
from oracles import assert_close
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap

import brainlearn as bl

# torch's own forward mode scripts some functions when it is first used.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


class Subject:
    def __init__(self, backend):
        self.parts = parts = layer()
        inputs, train = [parts.source, parts.cells.v], [parts.feed.w, "tau_s"]
        self.model = bl.mirror(parts.net, inputs, train, dtype=torch.float64, backend=backend)
        self.values = {name: each.detach().clone() for name, each in self.model.named_parameters()}
        self.x = input_spikes(3, 30).double(), 5e-3 * torch.rand(3, 6, dtype=torch.float64)

    def voltages(self, values, *x, **options):
        out = functional_call(self.model, values, x or self.x, options)
        return 1e3 * out[self.parts.cells].v + out[self.parts.feed].w.sum()

    def loss(self, values, *x):
        return self.voltages(values, *x).square().sum()

    def eager_gradients(self, *x):
        own = dict(self.model.named_parameters())
        return dict(zip(own, torch.autograd.grad(self.loss(own, *x), [*own.values()]), strict=True))


@pytest.fixture
def subject():
    return Subject("torch")


def assert_all_close(ours, theirs):
    for name, expected in theirs.items():
        assert expected.any()
        assert_close(ours[name], expected, what=name)


def test_a_gradient_for_each_sample_from_a_model_that_has_never_run(backend):
    subject = Subject(backend)
    singles = [each[:, None] for each in subject.x]
    found = vmap(grad(subject.loss), (None, 0, 0))(subject.values, *singles)
    for trial, x in enumerate(zip(*singles, strict=True)):
        own = {name: each[trial] for name, each in found.items()}
        assert_all_close(own, subject.eager_gradients(*x))


def test_vmap_over_inputs_and_over_parameters(subject):
    spikes, starts = subject.x[0].to_sparse(), torch.stack([subject.x[1], -subject.x[1]], 2)
    found = vmap(lambda start: subject.voltages(subject.values, spikes, start), 2)(starts)
    assert_close(found[1], subject.voltages(subject.values, spikes, -subject.x[1]))
    stacked = {name: torch.stack([each, 0.5 * each]) for name, each in subject.values.items()}
    halved = {name: each[1] for name, each in stacked.items()}
    assert_close(vmap(subject.voltages)(stacked)[1], subject.voltages(halved))
    found = grad(lambda values: vmap(subject.loss)(values)[0])(stacked)
    assert_all_close({name: each[0] for name, each in found.items()}, subject.eager_gradients())


def test_both_jacobians_are_autograds(subject):
    def voltages(start):
        return subject.voltages(subject.values, subject.x[0][:1], start)

    expected = torch.autograd.functional.jacobian(voltages, start := subject.x[1][:1])
    assert expected.any()
    for jacobian in jacrev, jacfwd:
        assert_close(jacobian(voltages)(start), expected)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        hessian(lambda start: voltages(start).sum())(start)


def test_tangents_of_input_spikes_pass_through_a_carried_state(subject):
    def loss(spikes):
        state = subject.model(spikes, subject.x[1], duration=2 * ms).state
        return subject.voltages({}, spikes, subject.x[1], duration=4 * ms, state=state).sum()

    spikes, way = subject.x[0], torch.randn_like(subject.x[0])
    expected = torch.autograd.grad(loss(leaf := spikes.clone().requires_grad_()), leaf)[0]
    assert_close(grad(loss)(spikes), expected)
    assert_close(jvp(loss, (spikes,), (way,))[1], (expected * way).sum())


@pytest.mark.parametrize("readout", [bl.readouts.rate, bl.readouts.first_spike_time])
def test_readouts_have_one_derivative_in_every_mode(subject, readout):
    def loss(start):
        out = subject.model(subject.x[0], start)
        return readout(out, subject.parts.spikes, (0.5 * ms, None)).sum()

    start = 4 * subject.x[1]
    expected = torch.autograd.grad(loss(leaf := start.clone().requires_grad_()), leaf)[0]
    assert expected.any()
    assert_close(grad(loss)(start), expected)
    assert_close(jvp(loss, (start,), (start,))[1], (expected * start).sum())


def test_compile_sees_only_the_users_own_operations(subject):
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph

    def error(v, wanted):
        return (v - wanted).square().sum()

    def loss(*x):
        return error(subject.model(*x, duration=2 * ms)[subject.parts.cells].v, x[1])

    ours, theirs = torch.compile(loss, backend=record)(*subject.x), loss(*subject.x)
    assert torch.equal(ours, theirs)
    leaves = [*subject.model.parameters()]
    assert all(map(torch.equal, *(torch.autograd.grad(each, leaves) for each in (ours, theirs))))
    traces = [node.meta.get("stack_trace", "") for each in graphs for node in each.graph.nodes]
    assert graphs and not any(bl.__path__[0] in trace for trace in traces)


def test_windows_and_a_rate_monitors_spectrum_have_their_gradient_for_each_sample():
    rules = {"threshold": "v > 1", "reset": "v = 0", "namespace": {"gain": 3.0}}
    cells = b2.NeuronGroup(2, "dv/dt = (gain*I - v)/(3*ms) : 1\nI : 1", "exact", **rules)
    trace, rate = b2.StateMonitor(cells, "v", True), b2.PopulationRateMonitor(cells)
    model = bl.mirror(b2.Network(cells, trace, rate), cells.I, "gain", dtype=torch.float64)
    values, x = dict(model.named_parameters()), torch.tensor([[1.0, 0.6], [0.8, 2]])

    def loss(values, one):
        out = functional_call(model, values, one[None], {"duration": 10 * ms})
        window = torch.tensor([0.001]), 9 * ms
        mean = bl.readouts.mean(out[trace].v, window=window, t=out[trace].t)
        power = bl.metrics.band_power(out[rate], 0 * b2.Hz, 2 * b2.kHz, 0.2 * ms, window=window)
        return mean.sum() + power.log().sum()

    (found,) = vmap(grad(loss), (None, 0))(values, x).values()
    for ours, one in zip(found, x, strict=True):
        assert_close(ours, torch.autograd.grad(loss(values, one), [*values.values()])[0])
