"""Fits to traces that Brian2 made from known values."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from brian2 import (
    DimensionMismatchError,
    Network,
    NeuronGroup,
    SpikeMonitor,
    StateMonitor,
    TimedArray,
    cm,
    ms,
    mV,
    nS,
    pA,
    pF,
    uA,
)
from scipy.optimize import rosen, rosen_der

import brainlearn as bl
from brainlearn.fitting.distance import Distance
from brainlearn.fitting.quasi_newton import minimise

EXAMPLES = Path(__file__).parents[2] / "examples"
LEAKY = """dv/dt = (g*(E - v) + I)/C : volt (unless refractory)
           g : siemens
           I : amp"""
BOUNDS = {"g": (1 * nS, 100 * nS), "E": (-90 * mV, -55 * mV), "v": (-80 * mV, -55 * mV)}
SAMPLE = 0.5 * ms
STEPS = np.repeat([[0, 80, -60], [400, 500, 0]], 20, axis=1) * pA


def leaky_cell(namespace, g=10 * nS, v=-62 * mV):
    cell = NeuronGroup(
        1,
        LEAKY,
        threshold="v > -50*mV",
        reset="v = -58*mV",
        refractory=2 * ms,
        method="exact",
        namespace=namespace,
    )
    cell.g, cell.v = g, v
    return cell


def record_in_brian(cell, currents):
    cell.run_regularly("I = stimulus(t)")
    monitor = StateMonitor(cell, "v", record=0, dt=SAMPLE)
    net, traces = Network(cell, monitor), []
    net.store()
    for sweep in currents:
        net.restore()
        net.run(len(sweep) * SAMPLE, namespace={"stimulus": TimedArray(sweep, dt=SAMPLE)})
        traces.append(monitor.v[0] / mV)
    return np.array(traces) * mV


def test_conductances_are_recovered_from_noisy_hodgkin_huxley_traces(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fit_synthetic.py"])
    names = runpy.run_path(str(EXAMPLES / "fit_synthetic.py"))
    assert (names["misses"].max(0) < 0.05).sum() >= 14
    assert names["fit"].error / mV == pytest.approx(1, abs=0.05)


def test_a_variable_a_constant_and_an_initial_value_are_fitted_and_synced():
    gentle = STEPS[:1]
    traces = record_in_brian(leaky_cell({"E": -70 * mV, "C": 100 * pF}), gentle)
    shared = {"E": -60 * mV, "C": 100 * pF}
    cell = leaky_cell(shared, g=50 * nS, v=-75 * mV)
    fit = bl.fit_traces(cell, gentle[0], traces[0], BOUNDS, dt=SAMPLE, starts=4)

    for name, truth in {"g": 10 * nS, "E": -70 * mV, "v": -62 * mV}.items():
        assert fit.parameters[name] / truth == pytest.approx(1, rel=1e-3)
        assert fit.starts[name][0] == fit.parameters[name]
    assert (np.diff(fit.errors) >= 0).all()
    assert shared["E"] == -60 * mV
    in_brian = record_in_brian(cell, STEPS)
    assert (np.diff(in_brian[1]) < -4 * mV).sum() >= 2, "resets must be compared too"
    np.testing.assert_allclose(fit.predict(STEPS) / mV, in_brian / mV, atol=1e-9)
    assert fit.score(STEPS, in_brian + 2 * mV) / mV == pytest.approx(2)


def test_a_cell_with_a_reset_and_no_units_is_recovered_from_its_spikes():
    model = "dv/dt = (0.04*v**2 + 5*v + 140 - u + I)/ms : 1\ndu/dt = a*(b*v - u)/ms : 1\nI : 1"
    truth = {"a": 0.03, "b": 0.22, "c": -60, "d": 5}

    def cells(size, constants):
        rule = {"threshold": "v > 30", "reset": "v = c; u += d", "namespace": constants}
        group = NeuronGroup(size, model, "euler", **rule)
        group.v, group.u = -65, -13
        return group

    recorded, currents = cells(3, truth), np.array([1.0, 6, 12])
    recorded.I = currents
    Network(recorded, trace := StateMonitor(recorded, "v", record=True)).run(100 * ms)
    bounds = {"a": (0.005, 0.2), "b": (0.1, 0.3), "c": (-75, -45), "d": (0.5, 10)}
    fit = bl.fit_traces(cells(1, {}), currents[:, None] * np.ones(1000), trace.v[:], bounds)
    assert fit.parameters == pytest.approx(truth, rel=0.01)


def test_values_stay_within_bounds_and_are_synced_only_on_request():
    traces = record_in_brian(leaky_cell({"E": -70 * mV, "C": 100 * pF}), STEPS[:1])
    cell = leaky_cell({"E": -70 * mV, "C": 100 * pF}, g=50 * nS)
    bounds = BOUNDS | {"g": (20 * nS, 100 * nS), "E": (-90 * mV, 0)}
    with torch.no_grad():
        fit = bl.fit_traces(cell, STEPS[:1], traces, bounds, dt=SAMPLE, starts=4, sync=False)
    assert fit.parameters["g"] == 20 * nS
    assert cell.g[0] == 50 * nS and cell.namespace["E"] == -70 * mV
    fit.to_brian(cell)
    assert cell.g[0] == 20 * nS


def test_names_resolve_around_the_call_and_the_input_need_not_be_declared():
    tau, rest = 3 * ms, -70 * mV  # noqa: F841
    cell = NeuronGroup(1, "du/dt = (rest - u + drive)/tau : volt", method="exact")
    cell.u = rest
    trace = rest + 5 * mV * (1 - np.exp(-np.arange(20) * 0.1 * ms / (2 * ms)))
    options = {"input": "drive", "output": "u", "steps": 40, "backend": "torch"}
    fit = bl.fit_traces(cell, np.full(20, 5) * mV, trace, {"tau": (1 * ms, 9 * ms)}, **options)
    assert fit.parameters["tau"] / ms == pytest.approx(2, rel=1e-3)
    assert cell.namespace == fit.parameters


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"currents": STEPS / pA}, DimensionMismatchError, "currents have the wrong units"),
        ({"traces": np.zeros((2, 60))}, DimensionMismatchError, "traces have the wrong units"),
        ({"traces": np.zeros((2, 61)) * mV}, ValueError, "differ in shape"),
        ({"traces": np.zeros((60, 2)) * mV}, ValueError, "transpose them"),
        ({"traces": np.zeros((60, 2)) * mV, "currents": STEPS.T}, ValueError, "transpose them"),
        ({"traces": np.full((2, 60), np.nan) * mV}, ValueError, "NaN throughout"),
        ({"traces": np.zeros((0, 60)) * mV}, ValueError, "need shape"),
        ({"bounds": {}}, ValueError, "bounds must map"),
        ({"bounds": {"gl": BOUNDS["g"]}}, ValueError, "does not use 'gl'"),
        ({"bounds": {"g": BOUNDS["E"]}}, DimensionMismatchError, "bounds of 'g'"),
        ({"bounds": {"C": BOUNDS["E"]}}, DimensionMismatchError, "bounds of 'C'"),
        ({"bounds": {"g": BOUNDS["g"][::-1]}}, ValueError, "finite and rise"),
        ({"bounds": {"g": (1 * nS, None)}}, ValueError, r"must be \(low, high\)"),
        ({"bounds": {"I": (0 * pA, 1 * pA)}}, ValueError, "cannot be fitted"),
        ({"dt": -1 * ms}, ValueError, "dt must be one positive time"),
        ({"traces": np.full((2, 60), np.inf) * mV}, ValueError, "infinity"),
        ({"traces": [np.zeros(60) * mV]}, ValueError, "2 and 1 sweeps"),
        ({"currents": np.where(STEPS / pA > 450, np.nan, 1) * STEPS}, ValueError, "fill it in"),
        ({"steps": 0, "generations": 0}, ValueError, "generations must be"),
        ({"window": 10}, DimensionMismatchError, "window needs units"),
        ({"output": "g"}, ValueError, "integrated variables"),
        ({"input": "J"}, ValueError, "does not use 'J'"),
        ({"starts": 0}, ValueError, "starts must be"),
        ({"forcing": 2}, ValueError, "forcing must be"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    given = {"currents": STEPS, "traces": np.zeros((2, 60)) * mV, "bounds": BOUNDS}
    with pytest.raises(error, match=message):
        bl.fit_traces(leaky_cell({"E": -70 * mV, "C": 100 * pF}), **given | change)


def test_a_cell_that_cannot_be_copied_is_refused():
    cell, rest = leaky_cell({}), (STEPS, np.zeros((2, 60)) * mV, BOUNDS)
    cell.run_regularly("g *= 0.9", name="decay")
    with pytest.raises(bl.UnsupportedError, match="decay"):
        bl.fit_traces(cell, *rest)
    with pytest.raises(ValueError, match="one neuron"):
        bl.fit_traces(NeuronGroup(2, "dv/dt = -v/ms : volt"), *rest)


def test_a_fit_that_blows_up_stops_and_leaves_the_cell_alone():
    cell = NeuronGroup(1, "dv/dt = (I - v)/tau : volt", method="euler", name="stiff")
    ones, bounds = np.ones(40) * mV, {"tau": (1e-4 * ms, 1e-3 * ms)}
    with pytest.raises(bl.DivergenceError, match=r"'stiff'.*'v'.*t = [\d.]+ ms"):
        bl.fit_traces(cell, ones, ones, bounds, backend="torch")
    assert not cell.namespace


def test_hodgkin_huxley_at_too_long_a_step_stops_where_brian_blows_up(backend):
    cell = bl.load_equations("hodgkin_huxley").group(2, method="euler", name="axon")
    cell.I = [0, 20] * uA / cm**2
    names = ["v", "m", "h", "n"]
    net = Network(cell, SpikeMonitor(cell))
    model = bl.mirror(net, train="g_Na", dtype=torch.float64, backend=backend)
    with pytest.raises(bl.DivergenceError) as raised:
        model(duration=4 * ms)

    net.add(monitor := StateMonitor(cell, names, record=1, when="end"))
    with np.errstate(all="ignore"):
        net.run(4 * ms)
    broken = ~np.isfinite([getattr(monitor, f"{name}_")[0] for name in names])
    step = broken.any(0).argmax()
    found = re.search(r"'axon'.*'(\w+)' of element 1 .* t = ([\d.]+) ms", str(raised.value))
    assert broken[names.index(found[1]), step]
    assert float(found[2]) == pytest.approx(monitor.t[step] / ms)


def test_windowed_distance_matches_its_definition():
    random, hop = np.random.default_rng(0), 8
    recorded, simulated = random.exponential(size=(2, 3, 50))
    offsets = np.arange(50) + 0.5 - hop * np.arange(8)[:, None]
    weights = np.cos(np.pi / 2 * offsets / hop) ** 2 * (np.abs(offsets) < hop)
    weights /= weights.sum(1, keepdims=True)

    def statistics(traces):
        traces = traces[:, None] / recorded.std()
        mean = (weights * traces).sum(-1, keepdims=True)
        roots = [((weights * (traces - mean) ** k).sum(-1) + 1e-4) ** (1 / k) for k in (2, 4)]
        return np.array([mean[..., 0], *roots]) * recorded.std()

    expected = np.sqrt(((statistics(recorded) - statistics(simulated)) ** 2).sum(0).mean())
    found = Distance(torch.tensor(recorded), 2 * hop)(torch.tensor(simulated)[..., None])
    assert float(found) == pytest.approx(expected)


def test_starts_follow_a_curved_valley_independently():
    def objective(points):
        return rosen(2 * points.T), 2 * np.array([rosen_der(2 * point) for point in points])

    starts = np.random.default_rng(0).random((8, 2))
    np.testing.assert_allclose(minimise(objective, starts, 80), 0.5, atol=1e-4)
    alone, together = (minimise(objective, each, 10)[0] for each in (starts[:1], starts))
    np.testing.assert_allclose(alone, together)


def test_stalled_starts_hop_out_of_shallow_minima():
    def rippled(points):
        x = points[:, 0] - 0.5
        return 20 * x**2 - 0.5 * np.cos(60 * x), (40 * x + 30 * np.sin(60 * x))[:, None]

    starts = np.array([[0.3], [0.7]])
    assert (np.abs(minimise(rippled, starts, 300) - 0.5) > 0.05).all()
    hopped = minimise(rippled, starts, 300, np.random.default_rng(0))
    np.testing.assert_allclose(hopped, 0.5, atol=1e-3)


def test_the_example_fits_a_cell_better_than_a_short_search(tmp_path):
    cells = bl.load_equations("cortical_hh").group(4, dt=0.05 * ms)
    cells.I, monitor = [-50, 50, 150, 250] * pA, StateMonitor(cells, "v", True)
    Network(cells, monitor).run(75 * ms, namespace={})
    currents = np.tile(cells.I[:] / pA, (1500, 1)).T
    np.savez(recording := tmp_path / "cell.npz", v_mV=monitor.v / mV, i_pA=currents, dt_ms=0.05)
    small = ["--span", "0", "75", "--steps=30", "--search=20", "--generations=1", "--population=1"]
    command = [sys.executable, EXAMPLES / "fit_recordings.py", recording, *small, "--out", tmp_path]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    held_out = {line.split()[0]: float(line.split()[4]) for line in lines[-3:-1]}
    assert held_out["fit_traces"] < held_out["evolution"]
    assert (tmp_path / "cell.png").stat().st_size


def test_a_fit_that_ends_on_its_bounds_says_so():
    namespace = {"C": 100 * pF, "E": -70 * mV}
    traces = record_in_brian(leaky_cell(dict(namespace)), STEPS)
    with pytest.warns(UserWarning, match="bounds, with g = 5. nS"):
        fit = bl.fit_traces(
            leaky_cell(namespace), STEPS[0], traces[0], {"g": (nS, 5 * nS)}, dt=SAMPLE, steps=30
        )
    assert fit.on_bounds == ["g"]
