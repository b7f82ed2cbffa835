"""Recordings as they come: of any length and rate, with gaps, and as Neo's objects."""

import brian2 as b2
import neo
import numpy as np
import pytest
import quantities as pq
import torch
from brian2 import Mohm, ms, mV, pA
from numpy.testing import assert_allclose

import brainlearn as bl
from brainlearn.fitting import Distance

TRUTH = {"tau": 8 * ms, "R": 120 * Mohm}
BOUNDS = {"tau": (1 * ms, 50 * ms), "R": (10 * Mohm, 500 * Mohm)}


def passive(values):
    return b2.NeuronGroup(1, "dv/dt = (R*I - v)/tau : volt\nI : amp", "exact", namespace=values)


def recording(samples, dt):
    """A step that Brian2 reads from a TimedArray, and the line through Brian2's response."""
    current = np.where(np.arange(samples) < samples // 3, 100, -60) * pA
    cell = passive({**TRUTH, "current": b2.TimedArray(current, dt=dt)})
    cell.run_regularly("I = current(t)")
    b2.Network(cell, monitor := b2.StateMonitor(cell, "v", 0)).run((samples + 2) * dt, namespace={})
    return current, np.interp(np.arange(samples) * dt / ms, monitor.t / ms, monitor.v[0] / mV) * mV


def assert_true_values(fit):
    for name, value in TRUTH.items():
        assert fit.parameters[name] / value == pytest.approx(1, rel=2e-3)


@pytest.mark.parametrize(
    ("dt", "method"), [(0.03 * ms, {"generations": 0, "steps": 60}), (0.37 * ms, {"steps": 0})]
)
def test_uneven_sweeps_with_gaps_at_any_rate(dt, method):
    currents, traces = zip(recording(150, dt), recording(90, dt), strict=True)
    gapped = [each.copy() for each in traces]
    gapped[0][20:70] = gapped[1][:5] = np.nan * mV
    fit = bl.fit_traces(passive({}), currents, gapped, BOUNDS, dt=dt, starts=1, **method)
    assert_true_values(fit)
    for ours, theirs in zip(fit.predict(currents), traces, strict=True):
        assert_allclose(ours / mV, theirs / mV, atol=0.01)
    assert fit.score(currents, [each + 2 * mV for each in gapped]) / mV == pytest.approx(
        2, abs=0.01
    )


def test_neos_signals_bring_their_own_units_and_rates():
    block = neo.Block()
    for start, samples, dt in (0, 60, 0.5), (7, 100, 0.2):
        current, trace = recording(samples, dt * ms)
        times = {"sampling_period": dt * pq.ms, "t_start": start * pq.s}
        block.segments.append(segment := neo.Segment())
        segment.analogsignals.append(neo.AnalogSignal(trace / mV, "mV", **times))
        segment.analogsignals.append(neo.AnalogSignal(current / pA, "pA", **times))
    assert_true_values(bl.fit_traces(passive({}), block, block, BOUNDS, steps=60))
    segment.analogsignals.append(neo.AnalogSignal(trace / mV, "mV", **times))
    with pytest.raises(ValueError, match="just one channel"):
        bl.fit_traces(passive({}), block, block, BOUNDS)


def test_a_segment_may_hold_sweeps_one_after_another():
    """As Neo reads an NWB file: in the order of their names, and in float32."""
    segment, currents, traces = neo.Segment(), [], []
    for start, samples in (10.03, 90), (10, 60):
        current, trace = recording(samples, 0.5 * ms)
        times = {"sampling_rate": 2 * pq.kHz, "t_start": start * pq.s, "dtype": np.float32}
        traces.append(neo.AnalogSignal(np.float32(trace / mV), "mV", **times))
        currents.append(neo.AnalogSignal(np.float32(current / pA), "pA", **times))
    segment.analogsignals.extend(traces + currents[::-1])
    assert_true_values(fit := bl.fit_traces(passive({}), segment, segment, BOUNDS, steps=60))
    assert [*map(len, fit.predict(segment))] == [60, 90]


def test_options_and_bounds_may_be_in_neos_units():
    current, trace = recording(60, 0.5 * ms)
    bounds = {"tau": (1 * pq.ms, 50 * pq.ms), "R": [10, 500] * pq.MOhm}
    recorded = current / pA * pq.pA, trace / mV * pq.mV
    assert_true_values(bl.fit_traces(passive({}), *recorded, bounds, dt=500 * pq.us, steps=60))


@pytest.mark.parametrize("window", [None, 10])
def test_what_is_simulated_in_a_gap_does_not_count(window):
    recorded = torch.randn(2, 80, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    simulated = torch.stack([recorded, recorded + 0.5], 2)
    recorded[0, 13:50], simulated[0, 13:50] = torch.nan, 99
    assert_allclose(Distance(recorded, window)(simulated), [0, 0.5], atol=1e-9)


def test_an_onset_time_alone_is_fitted_even_in_inference_mode():
    def late(values):
        model = "dv/dt = (R*I*int(t > onset) - v)/tau : volt\nI : amp"
        return b2.NeuronGroup(1, model, "euler", namespace=TRUTH | values)

    (cell := late({"onset": 7.05 * ms})).I = 100 * pA
    b2.Network(cell, monitor := b2.StateMonitor(cell, ["v", "I"], 0)).run(20 * ms, namespace={})
    for bounds in {}, {"tau": BOUNDS["tau"]}:
        bounds["onset"] = 0 * ms, 15 * ms
        with torch.inference_mode():
            fit = bl.fit_traces(late({}), monitor.I, monitor.v, bounds, steps=20)
        assert abs(fit.parameters["onset"] - 7.05 * ms) < 0.1 * ms


def test_what_is_no_recording_is_named():
    current, cell = np.ones(5) * pA, passive({})
    for trace in "cell.abf", b2.StateMonitor(cell, "v", 0):
        with pytest.raises(TypeError, match="traces must be arrays with units"):
            bl.fit_traces(cell, current, trace, BOUNDS)
    with pytest.raises(b2.DimensionMismatchError, match="units are 1 and V"):
        bl.fit_traces(cell, current, torch.ones(5), BOUNDS)


@pytest.mark.parametrize("drive", ["R*I*(1 + i)/N : volt", "R*I : volt (constant over dt)"])
def test_copies_follow_the_cell_that_brian_ran(drive):
    model, true = f"dv/dt = (drive - v)/tau : volt\ndrive = {drive}\nI : amp", {"tau": 4 * ms}
    true["R"], current = 100 * b2.Mohm, np.random.default_rng(0).normal(0, 100, 200) * pA
    cell = b2.NeuronGroup(
        1, model, "euler", namespace=true | {"given": b2.TimedArray(current, 0.1 * ms)}
    )
    cell.run_regularly("I = given(t)", when="before_start", order=-1)
    monitor = b2.StateMonitor(cell, "v", 0)
    b2.Network(cell, monitor).run(20 * ms)
    fit = bl.fit_traces(b2.NeuronGroup(1, model, "euler"), current, monitor.v, BOUNDS, steps=60)
    assert all(abs(fit.parameters[name] / true[name] - 1) < 2e-3 for name in true)
