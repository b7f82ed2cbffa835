"""The corners of Brian2's language: values against Brian2, gradients against the interpreter."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, ms, mV
from language import CORNERS
from networks import NETWORKS, connect, lif, watched
from oracles import BOTH, assert_close, assert_matches_brian, assert_same_gradients

import brainlearn as bl


@pytest.mark.parametrize("name", CORNERS)
def test_values_match_brian(name):
    net, _ = CORNERS[name]()
    assert assert_matches_brian(net, 12 * ms, BOTH) > 0


@pytest.mark.parametrize("name", CORNERS)
def test_kernel_gradients_match_the_interpreter(name):
    assert_same_gradients(*CORNERS[name](), call={"duration": 8 * ms, "trials": 2})


@pytest.mark.parametrize("dt", [0.05 * ms, 0.1 * ms, 0.2 * ms])
def test_dt_changed_with_spikes_on_their_way(dt):
    source, cells = lif(40), lif(5, refractory=1 * ms)
    b2.defaultclock.dt = 0.1 * ms
    net = watched(source, cells, connect(source, cells, delay=1.2 * ms))
    net.run(4 * ms, namespace={})
    b2.defaultclock.dt = 0.4 * ms
    b2.defaultclock.dt = dt
    assert assert_matches_brian(net, 6 * ms, "torch") > 0


def test_dt_that_does_not_divide_the_time_gets_brians_error():
    net = watched(lif(2))
    net.run(0.5 * ms, namespace={})
    b2.defaultclock.dt = 0.2 * ms
    with pytest.raises(ValueError, match="Cannot set dt"):
        bl.mirror(net)


def test_magic_network_goes_on_from_its_last_run():
    cells = lif(5, refractory=1 * ms)
    loop = connect(cells, cells, delay=1 * ms)
    spikes = b2.SpikeMonitor(cells)
    b2.run(5 * ms)
    before = spikes.count[:].copy()
    out = bl.mirror(b2.magic_network, train=loop.w, dtype=torch.float64, backend="torch")(
        duration=9 * ms
    )
    b2.run(9 * ms)
    assert_close(out[spikes].count[0], spikes.count[:] - before)
    assert_close(out[cells].v[0], cells.v[:])


@pytest.mark.parametrize("head_start", [0 * ms, 2 * ms])
def test_run_at(head_start, backend):
    cells = lif(6)
    cells.run_at("v += 0.1*t/ms", times=[0, 1.25, 2, 3.3, 50] * ms)
    trace = b2.StateMonitor(cells, "v", record=True, clock=b2.EventClock([0.5, 2.75, 4] * ms))
    net = watched(cells, trace)
    net.run(head_start, namespace={})
    assert assert_matches_brian(net, 8 * ms, backend) > 0


def test_brians_float32_preference_agrees_to_float32_rounding(monkeypatch):
    monkeypatch.setitem(b2.prefs, "core.default_float_dtype", np.float32)
    net, _ = NETWORKS["stdp"]()
    out = bl.mirror(net, backend="torch", namespace={})(duration=10 * ms)
    net.run(10 * ms, namespace={})
    for obj in net.sorted_objects:
        if isinstance(obj, b2.NeuronGroup):
            assert_close(out[obj].v[0], obj.v[:], 1e-4)
        elif isinstance(obj, b2.SpikeMonitor):
            assert_close(out[obj].count[0], obj.count[:], 0)


def test_assignment_spares_refractory_targets():
    """Brian2's numpy target overlooks refractoriness in a plain assignment, but not with clip."""

    def network(on_pre):
        b2.seed(2)
        source, cells = lif(9), lif(5, refractory=2 * ms)
        return b2.Network(source, cells, connect(source, cells, on_pre=on_pre)), cells

    (net, cells), (oracle, expected) = network("v = 0.97"), network("v = clip(v, 0.97, 0.97)")
    out = bl.mirror(net, dtype=torch.float64, backend="torch")(duration=9 * ms)
    oracle.run(9 * ms)
    assert_close(out[cells].lastspike[0], expected.lastspike_[:])
    assert_close(out[cells].v[0], expected.v[:])


def test_subclass_has_the_results_of_brians_class():
    class Rates(b2.PopulationRateMonitor):
        pass

    cells = lif(4)
    assert assert_matches_brian(watched(cells, Rates(cells)), 5 * ms, "torch") > 0


def test_monitor_that_only_counts():
    cells = lif(8)
    counter = b2.SpikeMonitor(cells[3:], record=False)
    net = b2.Network(cells, counter)
    out = bl.mirror(net, dtype=torch.float64, backend="torch")(duration=9 * ms)
    net.run(9 * ms)
    assert counter.count[:].any()
    assert_close(out[counter].count[0], counter.count[:])


def test_column_past_a_timed_array_reads_nan(backend):
    cells = b2.NeuronGroup(5, "x = wave(t, i) : 1")
    trace = b2.StateMonitor(cells, "x", record=True)
    namespace = {"wave": b2.TimedArray([[1.0, 2.0]], dt=1 * ms)}
    out = bl.mirror(b2.Network(cells, trace), None, None, namespace, backend=backend)(duration=ms)
    assert_close(out[trace].x[0, -1], [1, 2, np.nan, np.nan, np.nan])


def test_one_error_lists_everything_that_is_refused():
    @b2.check_units(x=1, result=1)
    def secret(x):
        return np.i0(x)

    @b2.check_units(x=1, result=1)
    def mixing(x):
        return np.sort(x)

    morphology = b2.Cylinder(diameter=1 * b2.um, length=9 * b2.um, n=3)
    cable = b2.SpatialNeuron(morphology, "Im = 0*amp/meter**2 : amp/meter**2", name="cable")
    cable.area[1] = 0 * b2.um**2
    objects = [
        cable,
        b2.NetworkOperation(lambda: b2.stop(), name="callback"),
        lif(2, method="gsl", name="adaptive"),
        lif(2, reset="v = secret(v)", name="hidden"),
        lif(2, reset="v = mixing(v)"),
    ]
    with pytest.raises(bl.UnsupportedError) as caught:
        bl.mirror(b2.Network(objects))
    for text in ("'cable", "'callback'", "'adaptive", "v = secret(v)", "bl.function", "line "):
        assert text in str(caught.value)
    assert "'mixing' mixes the values of several elements" in str(caught.value)


def test_a_write_to_an_index_is_refused():
    cells = lif(3)
    with pytest.raises(bl.UnsupportedError, match="disagree"):
        bl.mirror(b2.Network(cells, connect(cells, cells, on_pre="j = 7")))


@pytest.mark.parametrize("on_pre", ["v = w", "v += w*(1 - v); drive += 0.1*v", "v += w*twice"])
def test_an_assigning_pathway_matches_numpy_if_no_two_synapses_share_a_target(on_pre):
    source, cells = lif(5), lif(5, "twice = 2*v : 1")
    crossed = connect(source, cells, on_pre=on_pre, where="i == (2*j) % 5")
    assert assert_matches_brian(watched(source, cells, crossed), 9 * ms, "torch") > 0


def unconnected():
    cells = lif(2)
    return [cells, b2.Synapses(cells, cells, on_pre="v += 1")]


def summed_in_wrong_units():
    cells = lif(2, "total : 1")
    return [cells, connect(cells, cells, model="w : 1\ntotal_post = w*mV : 1 (summed)")]


def poisson_input_after_new_dt():
    cells = lif(2)
    noise = b2.PoissonInput(cells, "v", 10, 5 * Hz, 0.1)
    b2.defaultclock.dt = 0.2 * ms
    return [cells, noise]


def spike_monitor_of_a_linked_variable():
    leader, cells = lif(1), lif(3, "x : 1 (linked)", threshold="True")
    cells.x = b2.linked_var(leader.v)
    return [leader, cells, b2.SpikeMonitor(cells, variables="x")]


FAULTS = {
    "equation units": lambda: [b2.NeuronGroup(1, "dv/dt = -v : 1")],
    "reset units": lambda: [lif(1, reset="v = 1*mV")],
    "threshold units": lambda: [lif(1, threshold="v > 1*mV")],
    "threshold type": lambda: [lif(1, threshold="v")],
    "refractory units": lambda: [lif(1, refractory="2*mV")],
    "unknown name": lambda: [lif(1, reset="v = nowhere")],
    "unknown method": lambda: [lif(1, method="guess")],
    "not linear": lambda: [b2.NeuronGroup(1, "dv/dt = v**2/ms : 1", method="exact")],
    "noise in a subexpression": lambda: [lif(1, "x = rand() : 1")],
    "shared write in a reset": lambda: [lif(2, "s : 1 (shared)", reset="s = 1")],
    "link never made": lambda: [lif(2, "x : 1 (linked)", reset="v = x")],
    "rate units": lambda: [b2.PoissonGroup(2, "5*mV")],
    "two spikes in a step": lambda: [b2.SpikeGeneratorGroup(1, [0, 0], [1, 1.01] * ms)],
    "short period": lambda: [b2.SpikeGeneratorGroup(1, [], [] * ms, period=0.01 * ms)],
    "odd period": lambda: [b2.SpikeGeneratorGroup(1, [0], [0] * ms, period=0.25 * ms)],
    "missing group": lambda: [b2.SpikeMonitor(lif(1))],
    "unconnected": unconnected,
    "index out of range": spike_monitor_of_a_linked_variable,
    "summed units": summed_in_wrong_units,
    "poisson input": poisson_input_after_new_dt,
}


def first_cause(error):
    return error if error.__cause__ is None else first_cause(error.__cause__)


@pytest.mark.parametrize("fault", FAULTS)
def test_model_that_brian_rejects_gets_its_error(fault):
    net = b2.Network(FAULTS[fault]())
    with pytest.raises(Exception) as ours:
        bl.mirror(net, namespace={"mV": mV})
    with pytest.raises(Exception) as theirs:
        net.run(0.1 * ms, namespace={})
    assert ours.type is theirs.type
    assert type(first_cause(ours.value)) is type(first_cause(theirs.value))


@pytest.mark.parametrize("head_start", [0.7, 1.25, 1.9, 2])
def test_periodic_generator_that_gets_new_spikes_in_mid_period(head_start):
    source = b2.SpikeGeneratorGroup(3, [0], [0.1] * ms, period=1 * ms)
    net = b2.Network(source, b2.SpikeMonitor(source))
    net.run(head_start * ms)
    source.set_spikes([0, 1, 2], [0.1, 0.2, 0.8] * ms, period=1 * ms)
    assert assert_matches_brian(net, 2 * ms, "torch") > 0


def test_integers_that_float64_would_round_are_refused():
    cells = b2.NeuronGroup(1, "n : integer", dtype={"n": np.int64})
    cells.run_regularly("n += 1")
    cells.variables["n"].set_value(2**60)
    with pytest.raises(bl.UnsupportedError, match=r"beyond 2\*\*53"):
        bl.mirror(b2.Network(cells))
