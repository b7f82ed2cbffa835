"""Scripts with several runs, and functions that build and run a network."""

import json
import runpy
import sys

import brian2 as b2
import numpy as np
import pytest
from brian2 import ms
from oracles import assert_close

import brainlearn as bl
from brainlearn.cli.main import main

PROTOCOL = """
import sys
from brian2 import *
pulses = SpikeGeneratorGroup(2, [0, 1], [1, 2.5]*ms, period=3*ms)
cells = NeuronGroup(3, "dv/dt = (I - v)/(4*ms) + NOISE : 1 (unless refractory)\\nI : 1",
                    threshold="v > 1", reset="v = 0", refractory=ms, method="euler", name="cells")
links = Synapses(cells, cells, "w : 1\\ndx/dt = -x/(9*ms) : 1 (event-driven)",
                 on_pre="x += 1; v += w*x")
links.connect()
links.w, links.delay = 0.03, "(1 + i + 2*j)*0.7*ms"
feed = Synapses(pulses, cells, on_pre="v += 0.1", delay=2*ms)
feed.connect()
spikes, trace = SpikeMonitor(cells, "v"), StateMonitor(cells, "v", [0, 2], name="trace")
rate = PopulationRateMonitor(cells)
CALLBACK
run(2*ms)
cells.I = float(sys.argv[1])*(1 + 0.1*arange(3))
run(7*ms)
store()
for gain in 1, 3:
    restore()
    links.w = 0.01*gain*spikes.num_spikes
    run(8*ms)
np.savez(sys.argv[2], t=spikes.t_, count=spikes.count, v=trace.v, rate=rate.rate_, now=cells.t_)
"""
CALLBACK = """
calls = []
@network_operation(dt=ms)
def ramp():
    calls.append(1)
    cells.v[0] += 0.01*len(calls)
"""


@pytest.fixture
def protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "brainlearn.comparison.protocols.mirror",
        lambda *a, **k: bl.mirror(*a, **k, backend="torch"),
    )

    def written(callback="", noise="0/ms"):
        (tmp_path / "p.py").write_text(
            PROTOCOL.replace("CALLBACK", callback).replace("NOISE", noise)
        )
        return "p.py"

    return written


@pytest.mark.parametrize(
    ("command", "callback"), [("compare", ""), ("simulate", CALLBACK)], ids=["plain", "callback"]
)
def test_a_script_ends_as_it_would_by_itself(command, callback, protocol, monkeypatch, tmp_path):
    options = ["--simulator", "numpy", "--json", "report.json", "--plot", "all.png"]
    assert main([command, protocol(callback), *options, "--", "3", "followed.npz"]) == 0
    b2.start_scope()
    monkeypatch.setattr(sys, "argv", ["p.py", "3", "alone.npz"])
    runpy.run_path("p.py")
    followed, alone = np.load("followed.npz"), np.load("alone.npz")
    assert alone["count"].min() > 3
    for name in alone:
        assert_close(followed[name], alone[name], what=name)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["duration"] == pytest.approx(0.025) and (tmp_path / "all.png").stat().st_size
    assert command == "simulate" or report["spikes_compared"] > alone["count"].sum()


def test_a_duration_limits_the_total_and_stretches_nothing(protocol, tmp_path):
    for limit, expected in ("5ms", [2e-3, 3e-3]), ("1s", [2e-3, 7e-3, 8e-3, 8e-3]):
        b2.start_scope()
        options = ["--simulator", "numpy", "--json", "r.json", "--duration", limit]
        assert main(["compare", protocol(), *options, "--", "3", "saved.npz"]) == 0
        runs = json.loads((tmp_path / "r.json").read_text())["runs"]
        assert [run["duration"] for run in runs] == pytest.approx(expected)
        assert (tmp_path / "saved.npz").exists() == (limit == "1s")


@pytest.mark.parametrize("callback", ["", CALLBACK], ids=["plain", "callback"])
def test_each_trial_goes_through_the_whole_protocol(callback, protocol):
    options = ["--simulator", "numpy", "--trials", "2", "--out", "all.npz"]
    script = protocol(callback, "0.1*xi/sqrt(ms)")
    assert main(["simulate", script, *options, "--", "3", "last.npz"]) == 0
    saved = np.load("all.npz")
    assert saved["trace.v"].shape == (2, 250, 2) and set(saved["cells.spike.run"]) == {1, 2, 3}
    assert_close(saved["trace.v"][1, np.r_[:90, 170:250]].T, np.load("last.npz")["v"])
    assert (saved["trace.v"][0, 5] != saved["trace.v"][1, 5]).all()
    assert (saved["trace.v"][1, 91:100] != saved["trace.v"][1, 171:180]).any()


def test_a_script_that_fails_later_still_has_its_runs_reported(protocol, capsys):
    assert main(["compare", protocol(), "--simulator", "numpy", "--", "3"]) == 1
    printed = capsys.readouterr()
    assert "Match in all 4 runs" in printed.out and "IndexError" in printed.err


def test_runs_that_only_a_built_program_would_make_are_not_passed_over(tmp_path, capsys):
    (script := tmp_path / "sweep.py").write_text(
        "from brian2 import *\nset_device('cpp_standalone', build_on_run=False)\n"
        "cell = NeuronGroup(1, 'dv/dt = -v/ms : 1', 'exact')\nrun(ms)\n"
        "device.build(run=False)\ndevice.run()\ndevice.run(run_args={cell.v: 2})\n"
    )
    assert main(["compare", str(script), "--simulator", "numpy"]) == 1
    assert "line 7: UnsupportedError: device.run(run_args=...)" in capsys.readouterr().err


def test_capture_takes_the_network_out_of_a_function():
    done = []

    def simulate(current, tau=5 * ms):
        b2.set_device("cpp_standalone")
        cell = b2.NeuronGroup(
            1, "dv/dt = (current - v)/tau : 1", "exact", threshold="v > 1", reset="v = 0", name="c"
        )
        try:
            b2.run(20 * ms)
        finally:
            done.append(cell)

    run = bl.capture(simulate, 2, tau=10 * ms)
    model = bl.mirror(run.net, train=["tau"], namespace=run.namespace, backend="torch")
    assert run.duration == 20 * ms and model.value("tau") == 10 * ms and not done
    report = bl.compare(model, run.net, duration=run.duration, simulators="numpy")
    assert report.matches and report.spikes_compared == 2
    with pytest.raises(ValueError, match="ended without calling run"):
        bl.capture(lambda: None)
    with pytest.raises(ZeroDivisionError):
        bl.capture(lambda: 1 / 0)
