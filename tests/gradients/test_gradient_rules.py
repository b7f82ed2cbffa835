"""The rules for gradients, against derivations by hand and against central differences."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import cm, ms, mV, nA, uA
from oracles import assert_close

import brainlearn as bl
from brainlearn.gradients.upstroke import bypass_upstrokes

START = np.array([-3.0, 0.2, 0.9, 1.05, 1.7])


def default_slope(distance, scale=1.0):
    return 1 / (1 + 10 * np.abs(distance) / scale) ** 2 / scale


def still(name, threshold="v > 1", reset="v = 0", dt=1 * ms):
    """Neurons with no dynamics, so that one step holds only the rule under test."""
    group = b2.NeuronGroup(5, "v : 1\nu : 1", threshold=threshold, reset=reset, name=name, dt=dt)
    group.v, group.u = START, START[::-1]
    return group


def one_step(objects, inputs, backend, values=None, **options):
    """A result, and a function for the gradients of one of its values to all the inputs."""
    net = b2.Network(*objects)
    model = bl.mirror(net, inputs, namespace={}, dtype=torch.float64, backend=backend, **options)
    values = values or [np.array(each[:]) for each in inputs]
    tensors = [torch.tensor(each[None], requires_grad=True) for each in values]

    def gradient(name, variable):
        value = getattr(model(*tensors, duration=objects[0].clock.dt)[name], variable)
        found = torch.autograd.grad(value.sum(), tensors, materialize_grads=True)
        return [each[0] for each in found]

    return gradient


def counted(*groups):
    return [*groups, *(b2.SpikeMonitor(group, name=f"{group.name}_spikes") for group in groups)]


@pytest.mark.parametrize("detach", [[], ["cells"], ["link"]])
def test_an_event_statement_is_differentiated_as_x_plus_s_times_the_change(backend, detach):
    cells = still("cells", reset="v = -1")
    target = b2.NeuronGroup(1, "y : 1", name="target", dt=1 * ms)
    link = b2.Synapses(cells, target, "w : 1", on_pre="y += w", name="link", dt=1 * ms)
    link.connect()
    link.w = weights = np.array([1.0, -2, 3, 4, 5])
    objects = [*counted(cells), target, link]
    gradient = one_step(objects, [cells.v, link.w], backend, detach=detach)
    slope, fired = default_slope(START - 1, scale=2), START > 1

    assert_close(gradient("cells_spikes", "count")[0], slope)
    through_reset = 0 if "cells" in detach else slope * (-1 - START)
    assert_close(gradient("cells", "v")[0], 1.0 - fired + through_reset)
    to_voltage, to_weights = gradient("target", "y")
    assert_close(to_voltage, 0 * slope if "link" in detach else weights * slope)  # if silent too
    assert_close(to_weights, 1.0 * fired)


def test_a_hazard_is_differentiated_as_a_probability_and_past_one_as_its_logarithm():
    cells = still("cells", threshold="rand() < exp(10*(v - 1))")
    gradient = one_step(counted(cells), [cells.v], "torch")
    assert_close(gradient("cells_spikes", "count")[0], 10 * np.exp(10 * (START - 1)).clip(max=1))


def test_and_or_and_not_combine_as_probabilities(backend):
    conditions = {"both": "v > 1 and u > 1", "either": "v > 1 or u > 1", "no": "not (v > 1)"}
    groups = [still(name, condition, "v = 0; u = 0") for name, condition in conditions.items()]
    inputs = [getattr(group, name) for group in groups for name in "vu"]
    v, u = START, np.array([1.2, 0.4, 1.3, 0.8, 1.1])
    gradient = one_step(counted(*groups), inputs, backend, [v, u] * 3)
    a, b, da, db = 1.0 * (v > 1), 1.0 * (u > 1), default_slope(v - 1), default_slope(u - 1)
    assert_close(torch.stack(gradient("both_spikes", "count")[:2]), [da * b, a * db])
    assert_close(torch.stack(gradient("either_spikes", "count")[2:4]), [da * (1 - b), (1 - a) * db])
    assert_close(gradient("no_spikes", "count")[4], -da)


SURROGATES = {
    "sigmoid": (bl.fast_sigmoid(0.25), lambda x: 0.5 / (1 + 4 * abs(x)) ** 2),
    "arc": (bl.arctan(0.5), lambda x: 0.5 / (1 + 4 * x**2)),
    "peak": (bl.triangle(0.5, scale=2), lambda x: 0.5 * np.maximum(0, 1 - abs(x)) / 2),
    "own": ("exp(-x**2)", lambda x: np.exp(-(x**2))),
}


def test_each_surrogate_has_its_formula_and_is_finite_everywhere(backend):
    groups = [still(name, dt=0.5 * ms) for name in SURROGATES]
    chosen = {name: surrogate for name, (surrogate, _) in SURROGATES.items()}
    far = np.array([-1e300, -1e30, 1.0, 1e30, 1e300])
    for v in START, far:
        inputs = [group.v for group in groups]
        gradient = one_step(counted(*groups), inputs, backend, [v] * 4, surrogate=chosen)
        for place, (name, (_, slope)) in enumerate(SURROGATES.items()):
            with np.errstate(over="ignore"):
                assert_close(gradient(f"{name}_spikes", "count")[place], slope(v - 1), what=name)


@pytest.mark.parametrize(
    ("threshold", "reset", "scale"),
    [("v > 1", "v -= 0.25", 0.25), ("v < 1", "v = 4", 3), ("v > 1 + u", "v = -1; u += 1", 2)],
)
def test_the_scale_is_the_drop_at_a_reset(threshold, reset, scale):
    cells = still("cells", threshold, reset)
    cells.u = 0
    (gradient,) = one_step(counted(cells), [cells.v], "torch")("cells_spikes", "count")
    assert_close(gradient.abs(), default_slope(START - 1, scale), 1e-6)


def test_with_no_reset_the_scale_is_the_way_from_the_initial_value():
    cells = still("cells", reset="")
    cells.run_regularly("v += 0")
    cells.v = -4
    (gradient,) = one_step(counted(cells), [cells.v], "torch", [START])("cells_spikes", "count")
    assert_close(gradient, default_slope(START - 1, 5))


def test_a_refractory_neuron_passes_no_gradient():
    cells = b2.NeuronGroup(5, "v : 1", threshold="v > 1", reset="v = 0", refractory=5 * ms, dt=ms)
    cells.v, cells.lastspike = START, [-1, -9, -1, -9, -1] * ms
    monitor = b2.SpikeMonitor(cells)
    (gradient,) = one_step([cells, monitor], [cells.v], "torch")(monitor, "count")
    assert_close(gradient, default_slope(START - 1) * [0, 1, 0, 1, 0])


@pytest.mark.parametrize("bypass", [True, False])
def test_spikes_are_differentiated_around_an_upstroke_and_the_voltage_through_it(backend, bypass):
    model = "dv/dt = (v**2 + drive)/ms : 1\ndrive : 1"
    cells = b2.NeuronGroup(5, model, threshold="v > 9", reset="v = -1", method="euler", dt=0.1 * ms)
    cells.v = v = START
    monitor = b2.SpikeMonitor(cells)
    options = {"detach": cells, "bypass_upstroke": bypass}
    gradient = one_step([cells, monitor], [cells.v, cells.drive], backend, **options)
    # The voltage's gain, 2v/ms, is 400/s at the onset and -400/s one scale below it.
    onset, scale = (0.2, 0.4) if bypass else (9, 10)
    gain, slope = 1 + 0.2 * v, 0.1 * default_slope(v + 0.1 * v**2 - onset, scale)
    assert_close(torch.stack(gradient(cells, "v")), [gain, np.full(5, 0.1)])
    gain = gain.clip(max=1) if bypass else gain
    assert_close(torch.stack(gradient(monitor, "count")), [slope * gain, slope * 0.1], 1e-2)


def test_the_gradient_around_an_upstroke_carries_over_from_call_to_call():
    cells = bl.load_equations("izhikevich").group(2, dt=1 * ms)
    cells.I, monitor = [5, 20] * mV / ms, b2.SpikeMonitor(cells)
    options = {"namespace": {}, "dtype": torch.float64, "backend": "torch"}
    model = bl.mirror(b2.Network(cells, monitor), train=[cells.I, cells.u], **options)
    first = model(duration=7 * ms)
    in_parts = first[monitor].count + model(duration=9 * ms, state=first.state)[monitor].count
    gradients = [
        torch.cat(torch.autograd.grad(count.sum(), [*model.parameters()]))
        for count in (in_parts, model(duration=16 * ms)[monitor].count)
    ]
    assert gradients[1].all()
    assert_close(*gradients)


@pytest.mark.parametrize("method", ["euler", "exponential_euler", "rk4"])
@pytest.mark.parametrize("name", ["current_lif", "conductance_lif", "adaptive_lif"])
def test_a_leaky_integrator_has_no_upstroke(name, method):
    net = b2.Network(bl.load_equations(name).group(2, method=method))
    program = bl.mirror(net, namespace={}).program
    assert bypass_upstrokes(program) is program


@pytest.mark.parametrize("formula", ["1/(1 + y)", "x +", "__import__('os')"])
def test_a_bad_surrogate_is_refused(formula):
    with pytest.raises(ValueError, match="bad surrogate"):
        bl.Surrogate(formula)


SMOOTH = {
    "current_lif": (1 * nA, ["tau", "R"]),
    "adex": (3 * nA, ["C_m", "a", "b", "Delta_T"]),
    "izhikevich": (20 * mV / ms, ["a", "b", "d"]),
    "hodgkin_huxley": (15 * uA / cm**2, ["g_Na", "g_K", "E_K"]),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_gradients_are_central_differences(backend, name):
    drive, constants = SMOOTH[name]
    cells = bl.load_equations(name).group(3, name="cells")
    cells.I = drive * np.array([0.05, 0.7, 1])
    trace, spikes = b2.StateMonitor(cells, "v", True), b2.SpikeMonitor(cells)
    # With its reset detached, the gradient is that of a run whose spikes stay in their steps.
    options = {"dtype": torch.float64, "backend": backend, "namespace": {}, "detach": cells}
    model = bl.mirror(b2.Network(cells, trace, spikes), train=[cells.I, *constants], **options)
    assert model(duration=6 * ms)[spikes].count[0, 2] >= 1

    def loss():
        return (model(duration=6 * ms)[trace].v / 0.1).square().sum()

    loss().backward()
    for value in model.trained:
        direction, ends = torch.rand_like(value.raw) + 0.5, []
        with torch.no_grad():
            for nudge in 1e-6, -2e-6:
                value.raw += nudge * direction
                ends.append(loss())
            value.raw += 1e-6 * direction
        expected = (ends[0] - ends[1]) / 2e-6
        assert expected != 0
        assert_close(value.raw.grad @ direction, expected, 1e-4, value.selection.name)


def test_a_surrogate_for_something_with_no_threshold_is_refused():
    with pytest.raises(ValueError, match="'cells_spikes' has no threshold"):
        bl.mirror(b2.Network(counted(still("cells"))), surrogate={"cells_spikes": "exp(-x**2)"})
