"""``bl.compare`` and its commands find planted slips, and pass what is the same."""

import json
import sys

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms, mV
from layers import input_spikes, layer, nudge
from networks import lif

import brainlearn as bl
from brainlearn.cli.main import main
from brainlearn.comparison import mirror_side


def mirror_of(parts, backend="torch"):
    return bl.mirror(parts.net, parts.source, [parts.feed.w, "tau_s"], backend=backend)


def spikes_in_brian(parts, x):
    step, neuron = x.nonzero().numpy().T
    parts.source.set_spikes(neuron, step * 0.1 * ms)
    parts.net.run(len(x) * 0.1 * ms, namespace={})
    return {(round(t * 1e4), i) for t, i in zip(parts.spikes.t_, parts.spikes.i, strict=True)}


def test_fresh_float32_mirror_matches_without_a_monitor(backend):
    parts, x = layer(monitor=False), input_spikes(1)
    model = mirror_of(parts, backend)
    report = bl.compare(model, parts.net, x, simulators=["numpy"])
    assert report.matches and report.first_divergence is None and not report.differences
    assert report.spikes_compared == len(spikes_in_brian(layer(), x[0])) > 0
    assert model.dtype is torch.float32


def test_refractoriness_one_step_too_long_is_pointed_to(tmp_path):
    right, slipped, x = layer(), layer(refractory=2.1 * ms), input_spikes(1)
    report = bl.compare(mirror_of(right), slipped.net, x, simulators="numpy")
    first = report.first_divergence
    ours, theirs = spikes_in_brian(right, x[0]), spikes_in_brian(slipped, x[0])
    assert not report.matches and report.spike_mismatches == len(ours ^ theirs)
    assert (round(first.time * 1e4), first.neuron) == min(ours ^ theirs)
    assert (first.trial, first.object, first.variable) == (0, slipped.cells.name, "spike")
    assert "refractory period" in str(report) and "only the mirror" in str(report)

    again = layer()
    before_reset = b2.StateMonitor(again.cells, "v", record=first.neuron, when="before_thresholds")
    again.net.add(before_reset)
    spikes_in_brian(again, x[0])
    assert first.distance == pytest.approx(before_reset.v_[0, round(first.time * 1e4)] - 0.01)
    assert json.loads(report.to_json())["first_divergence"]["neuron"] == first.neuron
    drawn = report.plot(tmp_path / "rasters.png").axes[0].lines
    assert [len(line.get_xdata()) for line in drawn] == [len(ours), len(theirs), 1]


def test_values_that_were_not_synced_are_named():
    parts = layer()
    parts.net.add(trace := b2.StateMonitor(parts.cells, "g", record=True))
    model, x = mirror_of(parts), input_spikes()
    nudge(model)
    report = bl.compare(model, parts.net, x, simulators="numpy")
    assert not report.matches and report.first_divergence.variable == "g"
    named = [line.split("'")[1] for line in report.differences if "to_brian" in line]
    assert named == [f"{parts.feed.name}.w", f"{parts.cells.name}.tau_s"]
    ours, theirs = (report.results[side][trace].g for side in ("mirror", "numpy"))
    largest = report.verdicts["numpy"].errors[f"{trace.name}.g"].largest
    assert largest == (ours - theirs).abs().max()
    model.to_brian(parts.net)
    assert bl.compare(model, parts.net, x, simulators="numpy").matches


def test_other_generator_spikes_are_named_and_float32_storage_is_not(monkeypatch):
    monkeypatch.setitem(b2.prefs, "core.default_float_dtype", np.float32)
    parts = layer()
    model = bl.mirror(parts.net, train=parts.feed.w, dtype=torch.float64, backend="torch")
    nudge(model)
    model.to_brian(parts.net)
    parts.source.set_spikes([0], [0.1] * ms)
    report = bl.compare(model, parts.net, duration=ms, simulators="numpy")
    assert report.differences == [f"'{parts.source.name}' has other spikes (call model.from_brian)"]


def test_a_recorded_difference_is_traced_to_its_neuron():
    parts = layer()
    parts.net.add(b2.StateMonitor(parts.cells[2:], "v", record=[3, 1]))
    model = mirror_of(parts)
    parts.cells.v[3] = 1 * mV
    first = bl.compare(model, parts.net, 0 * input_spikes(), simulators="numpy").first_divergence
    assert (first.time, first.object, first.neuron, first.variable) == (0, parts.cells.name, 3, "v")
    assert (first.mirror_value, first.brian_value, first.distance) == (0, 1e-3, -1e-2)


def test_small_values_are_judged_on_their_own_scale():
    def build(factor):
        cells = b2.NeuronGroup(2, "dI/dt = -I/(5*ms) : amp", method="exact")
        cells.I = factor * b2.pA
        return b2.Network(cells)

    model = bl.mirror(build(1), backend="torch")
    assert not bl.compare(model, build(1.001), simulators="numpy", duration=ms).matches
    assert not bl.compare(model, build(np.nan), simulators="numpy", duration=ms).matches


def test_silence_is_not_passed_off_as_agreement():
    parts = layer()
    model = mirror_of(parts)
    report = bl.compare(model, parts.net, 0 * input_spikes(), simulators="numpy")
    assert report.spikes_compared == 0 and "nothing was compared" in str(report)
    report = bl.compare(model, parts.net, input_spikes(steps=0), simulators="numpy")
    assert not report.matches and "nothing was compared" in str(report)


def test_group_that_only_one_side_has_is_a_mismatch():
    parts = layer()
    model = mirror_of(parts)
    parts.net.add(extra := lif(2))
    report = bl.compare(model, parts.net, input_spikes(1), simulators="numpy")
    assert not report.matches and extra.name in report.unmatched[0]


def test_large_batch_goes_through_the_mirror_in_pieces(monkeypatch):
    monkeypatch.setattr(mirror_side, "_CHUNK_BYTES", 1)
    parts, x = layer(code="g += w*(0.5 + rand())"), input_spikes(5).to_sparse()
    model = mirror_of(parts).double()
    report = bl.compare(model, parts.net, x, simulators="numpy", seed=range(5))
    assert report.matches and report.to_dict()["seed"] == [0, 1, 2, 3, 4]
    with pytest.raises(AttributeError, match="a state to go on from"):
        model(x, state=report.results["numpy"].state)
    whole = model(x, seed=range(5))[parts.spikes].spikes
    assert whole.any() and torch.equal(report.results["mirror"][parts.spikes].spikes, whole)


SCRIPT = """\
# Zellen mit Größe in µV
import contextlib, io, matplotlib, os, pickle
matplotlib.use("no such screen")
from brian2 import *
set_device("cpp_standalone", directory="never")
os.makedirs("elsewhere", exist_ok=True)
os.chdir("elsewhere")

class Settings:
    tau = 5*ms

def main():
    tau = pickle.loads(pickle.dumps(Settings())).tau
    cells = NeuronGroup(4, "dv/dt = (drive - v)/tau : 1\\ndrive : 1", threshold="v > 1",
                        reset="v = 0", method="exact", name="cells")
    cells.drive = "2 + i"
    trace = StateMonitor(cells, "v", record=0, name="trace")
    try:
        run(0*ms)
        with contextlib.redirect_stdout(io.StringIO()):
            run(20*ms, report="text")
    finally:
        open("../earlier results", "w").close()
    raise SystemExit("past the first run")

if __name__ == "__main__":
    main()
"""
IN_A_POOL = """from brian2 import *
import multiprocessing
def work(time):
    Network(NeuronGroup(1, "v : 1")).run(time)
multiprocessing.get_context("fork").Pool(1).map(work, [ms])
"""
IN_A_FRESH_POOL = IN_A_POOL.replace(
    'multiprocessing.get_context("fork")',
    'if __name__ == "__main__": multiprocessing.get_context("forkserver")',
)
UNKNOWN_NAME = "from brian2 import *\ncells = NeuronGroup(1, 'dv/dt = 1/tau : 1')\nrun(ms)"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_torch = lambda *args, **options: bl.mirror(*args, **options, backend="torch")  # noqa: E731
    monkeypatch.setattr("brainlearn.comparison.protocols.mirror", on_torch)
    path = tmp_path / "my script.py"
    path.write_text(SCRIPT, encoding="utf-8-sig", newline="\r\n")
    return path


def test_commands_take_an_ordinary_script(script, tmp_path, monkeypatch):
    def spikes_until(time):
        period = np.ceil(-50 * np.log(1 - 1 / np.arange(2, 6)))
        return (time * 10 // period).sum()

    def patched():
        main_module = sys.modules["__main__"]
        return b2.set_device, b2.Network.run, sys.argv, sys.stdout, main_module, b2.get_device()

    before = patched()
    shared = [str(script), "--simulator", "numpy", "--json", "out.json", "--plot", "out.png"]
    assert main(["compare", *shared, "--duration", "10ms"]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["spikes_compared"] == spikes_until(10)
    monkeypatch.chdir(tmp_path)
    assert main(["simulate", *shared, "--duration", "20ms", "--trials", "2", "--out", "o.npz"]) == 0
    (group,) = json.loads((tmp_path / "out.json").read_text())["groups"]
    saved = np.load(tmp_path / "o.npz")
    assert group["count"] == len(saved["cells.spike.i"]) == 2 * spikes_until(20)
    assert saved["trace.v"].shape == (2, 200, 1) and (tmp_path / "out.png").stat().st_size
    assert before == patched() and not (tmp_path / "earlier results").exists()


@pytest.mark.parametrize("slip", [0, 1])
def test_commands_take_a_folder_and_a_mismatch_fails(slip, tmp_path, monkeypatch, capsys):
    parts = layer()
    model = mirror_of(parts)
    parts.feed.w += slip * mV
    loaded = parts.net, model, (input_spikes().to_sparse(),), {}
    monkeypatch.setattr("brainlearn.recipes.load_run", lambda folder: loaded)
    shared = [str(tmp_path), "--simulator", "numpy", "--trials", "2"]
    assert main(["compare", *shared]) == slip
    assert ("MISMATCH in 2 x 15 ms" in capsys.readouterr().out) == slip
    assert main(["simulate", *shared]) == 0
    assert main(["simulate", *shared, "--json", str(tmp_path / "run.json")]) == 1
    assert "is part of the run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("x = 1\ny = undefined", [], "line 2: NameError"),
        ("x = (", [], "SyntaxError"),
        ("x = 1", [], "without calling run"),
        ("from brian2 import *\nrun(10)", [], "unit second"),
        (UNKNOWN_NAME, [], 'error: KeyError: \'The identifier "tau"'),
        (IN_A_POOL, [], "runs in a worker process"),
        (IN_A_FRESH_POOL, [], "only in a worker process"),
        (SCRIPT, ["--simulator", "fortran"], "one of"),
        (SCRIPT, ["--json", "my script.py"], "overwrite"),
    ],
    ids=range(9),
)
def test_faulty_script_gets_one_message(text, options, complaint, script, capsys):
    script.write_text(text, encoding="utf-8")
    assert main(["compare", str(script), *options]) == 1
    printed = capsys.readouterr().err
    assert complaint in printed and "traceback" not in printed.lower()


def test_a_notebook_is_not_taken_for_a_script(script, capsys):
    assert main(["compare", str(script.rename(script.with_suffix(".ipynb")))]) == 1
    assert "is a notebook" in capsys.readouterr().err


@pytest.mark.parametrize("threshold", [None, "v > 1"])
def test_a_model_that_drifts_in_its_own_dtype_is_a_mismatch(threshold):
    model = "dv/dt = (3*(up - down) - v)/(5*ms) : 1\ndup/dt = (1e7 + 0.45 - up)/ms : 1\ndown : 1"
    cells = b2.NeuronGroup(3, model, "euler", threshold=threshold, reset=threshold and "v = 0")
    cells.up = cells.down = 1e7
    net, options = b2.Network(cells), {"duration": 50 * ms, "simulators": "numpy"}
    report = bl.compare(bl.mirror(net), net, **options)
    assert not report and not report.spike_mismatches and "not in float32" in str(report)
    assert any(("0 spike events" if threshold else ".v'") in line for line in report.drifts)
    assert bl.compare(bl.mirror(net, dtype=torch.float64), net, **options)


def test_spikes_that_chaos_has_moved_are_no_drift():
    cells = b2.NeuronGroup(2, "x : 1\nn : 1", threshold="x > 0.5", reset="n += 1e-3")
    cells.run_regularly("x = 3.9*x*(1 - x)")
    cells.x = [0.3, 0.6]
    net = b2.Network(cells)
    report = bl.compare(bl.mirror(net), net, duration=100 * ms, simulators="numpy")
    assert report and report.rounding.moved_spikes > 500 and "rounding explains" in str(report)


@pytest.mark.parametrize("simulator", ["numpy", "cpp_standalone"])
def test_the_tolerance_follows_brians_float32_preference(simulator, monkeypatch):
    monkeypatch.setitem(b2.prefs, "core.default_float_dtype", np.float32)
    cells = b2.NeuronGroup(5, "dv/dt = (1.1 + i - v)/(20*ms) : 1", threshold="v > 1", reset="v = 0")
    net = b2.Network(cells)
    assert bl.compare(bl.mirror(net), net, duration=90 * ms, simulators=simulator)
