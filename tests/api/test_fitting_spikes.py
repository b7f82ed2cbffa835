"""Fits to spikes that Brian2 made from known values."""

import brian2 as b2
import neo
import numpy as np
import pytest
import quantities as pq
from brian2 import DimensionMismatchError, ms, mV, pA, second
from numpy.testing import assert_allclose

import brainlearn as bl

SAMPLE = 2 * ms
TRUTH = {"tau": 12 * ms, "R": 110 * b2.Mohm, "pause": 4 * ms, "step": 3 * mV, "tau_w": 70 * ms}
BOUNDS = {name: (value / 5, value * 3) for name, value in TRUTH.items()}
CURRENTS = [np.random.default_rng(n).normal(280, 200, n) * pA for n in (900, 600, 800)]


def adapting(values):
    model = """dv/dt = (R*I - v - w)/tau : volt (unless refractory)
               dw/dt = -w/tau_w : volt
               I : amp"""
    rules = {"threshold": "v > 18*mV", "reset": "v = 0*mV; w += step", "refractory": "pause"}
    return b2.NeuronGroup(1, model, "euler", namespace=dict(values), dt=0.5 * ms, **rules)


def in_brian(values, current):
    cell = adapting({**values, "current": b2.TimedArray(current, dt=SAMPLE)})
    cell.run_regularly("I = current(t)")
    b2.Network(cell, monitor := b2.SpikeMonitor(cell)).run(len(current) * SAMPLE, namespace={})
    return monitor.t[:].copy()  # Brian2 frees the memory of a view along with its monitor


@pytest.fixture(scope="module")
def trains():
    b2.prefs.codegen.target = "numpy"
    return [in_brian(TRUTH, each) for each in CURRENTS]


def test_a_fit_to_sweeps_of_two_lengths_predicts_a_third(trains):
    cell = adapting({})
    fit = bl.fit_spikes(cell, CURRENTS[:2], trains[:2], BOUNDS, dt=SAMPLE)
    theirs = in_brian(cell.namespace, CURRENTS[2])
    assert_allclose(fit.predict(CURRENTS[2]) / ms, theirs / ms)
    factor = bl.metrics.coincidence_factor(theirs, trains[2], window=(0 * ms, 1600 * ms))
    assert 0.9 < fit.coincidence_factor(CURRENTS[2], trains[2]) == pytest.approx(float(factor))
    assert abs(fit.parameters["pause"] - TRUTH["pause"]) < 1 * ms
    assert fit.score(CURRENTS[:2], trains[:2]) == fit.error < 0.1
    timed = b2.TimedArray(CURRENTS[2], dt=SAMPLE)
    assert_allclose(fit.predict(timed) / ms, theirs / ms)
    cut_short = neo.SpikeTrain(theirs[theirs < 700 * ms] / ms, 700, "ms")
    assert fit.score(timed, {0: theirs}) == 0 == fit.score(timed, cut_short)
    late = trains[2][:-1] + 5 * ms
    distances = [bl.metrics.van_rossum(theirs, late, tau).item() for tau in [5, 20, 100] * ms]
    expected = np.prod(distances) ** (1 / 3) / np.sqrt(len(late))
    assert fit.score(CURRENTS[2], late) == pytest.approx(expected)


def test_neos_objects_give_the_fit_that_arrays_give(trains):
    block = neo.Block()
    for start, current, times in zip([3, 10] * pq.s, CURRENTS, trains, strict=False):
        block.segments.append(segment := neo.Segment())
        signal = neo.AnalogSignal(current / b2.nA, "nA", sampling_rate=500 * pq.Hz, t_start=start)
        segment.analogsignals.append(signal)
        own = (times / second * pq.s + start).rescale("ms")
        segment.spiketrains.append(neo.SpikeTrain(own, signal.t_stop, t_start=start))
    options = {"bounds": BOUNDS, "generations": 5}
    ours = bl.fit_spikes(adapting({}), block, block, **options)
    plain = bl.fit_spikes(adapting({}), CURRENTS[:2], trains[:2], dt=SAMPLE, **options)
    assert ours.parameters == plain.parameters and ours.error == pytest.approx(plain.error)
    whole = neo.Segment()
    for segment in block.segments[::-1]:
        whole.analogsignals.extend(segment.analogsignals)
        whole.spiketrains.append(segment.spiketrains[0])
    assert ours.score(whole, whole) == pytest.approx(plain.error)


def test_a_monitors_neurons_may_be_the_sweeps():
    currents = np.stack([each[:100] / pA for each in CURRENTS]) * pA
    cell = adapting(TRUTH)
    rules = {"threshold": cell.events["spike"], "reset": cell.event_codes["spike"]}
    names = TRUTH | {"current": b2.TimedArray(currents.T, dt=SAMPLE)}
    cells = b2.NeuronGroup(
        3, cell.user_equations, "euler", refractory="pause", namespace=names, dt=0.5 * ms, **rules
    )
    cells.run_regularly("I = current(t, i)")
    b2.Network(cells, monitor := b2.SpikeMonitor(cells)).run(200 * ms, namespace={})
    fit = bl.fit_spikes(cell, currents, monitor, {"R": BOUNDS["R"]}, dt=SAMPLE)
    assert fit.error == 0 == fit.score(currents, monitor.spike_trains())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"spike_times": [[5, 9]] * 3}, DimensionMismatchError, "units of time"),
        ({"spike_times": [[5, 9] * second] * 3}, ValueError, "spike at 5 s, but its current"),
        ({"spike_times": [[5] * ms] * 2}, ValueError, "3 and 2 sweeps"),
        ({"spike_times": [[], [], []]}, ValueError, "no sweep has a spike"),
        ({"precision": 2}, DimensionMismatchError, "precision needs units"),
        ({"candidates": 2}, ValueError, "candidates must be"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    given = {"currents": CURRENTS, "spike_times": [[5, 9] * ms] * 3, "bounds": BOUNDS}
    with pytest.raises(error, match=message):
        bl.fit_spikes(adapting({}), **given | change)


def test_a_cell_without_a_threshold_is_refused():
    cell = b2.NeuronGroup(1, "dv/dt = (R*I - v)/tau : volt")
    with pytest.raises(ValueError, match="no threshold"):
        bl.fit_spikes(cell, CURRENTS[0], [5] * ms, {"tau": BOUNDS["tau"]})


def test_a_cell_that_cannot_fire_is_warned_of(trains):
    with pytest.warns(UserWarning, match="never fires"):
        bl.fit_spikes(adapting({}), CURRENTS[0] / 1000, trains[0], BOUNDS, dt=SAMPLE, generations=2)
