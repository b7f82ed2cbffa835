"""brian2cuda's programs against the mirror, on the host or, with --gpu, on a GPU."""

import json
import shlex
import sys
from pathlib import Path

import brian2 as b2
import pytest
import torch
from brian2 import ms
from networks import NETWORKS, connect, lif, watched

import brainlearn as bl
from brainlearn.brian import simulators_cuda
from brainlearn.cli.main import main

SMALL_RUNS = {
    "ei-mnist": "--epochs 1 --test-images 2",
    "dbn": "--hidden 20 20 --epochs 2 4 --test-images 2 --duration 50 --sweeps",
    "hh-filter": "--epochs 1 --train-examples 8 --test-examples 2",
}


@pytest.fixture(autouse=True)
def where_to_run(request, monkeypatch, literal_brian):
    # Without these, Brian2's C++ divides one integer constant by another in float32.
    b2.prefs.codegen.loop_invariant_optimisations = True
    if not request.config.getoption("gpu"):
        make = shlex.join([sys.executable, str(Path(__file__).with_name("host_make.py"))])
        monkeypatch.setitem(b2.prefs, "devices.cpp_standalone.make_cmd_unix", make)
        monkeypatch.setattr(simulators_cuda, "_capabilities", lambda: [9.0])


def fed(delay):
    source = b2.SpikeGeneratorGroup(12, [], [] * ms)
    wave = b2.TimedArray([0.0], dt=1 * ms)
    extra = "du/dt = (wave(t) - u)/ms + 0.1*xi/sqrt(ms) : 1"
    cells = lif(9, extra, reset="v = 0.1*u", refractory=1 * ms, namespace={"wave": wave})
    feed = connect(source, cells, on_pre="v += w; w *= 0.99", n=2)
    feed.delay = delay
    monitors = b2.StateMonitor(cells, "v", [4, 1]), b2.PopulationRateMonitor(cells)
    net = watched(source, cells, feed, *monitors)
    tensors = torch.rand(4, 150, 12) < 0.03, torch.rand(4, 15), 1.1 + torch.rand(4, 9)
    return net, [source, wave, cells.drive], tensors


@pytest.mark.parametrize("delay", ["1.2*ms", "2*ms*rand()"])
def test_each_trial_of_cuda_standalone_starts_afresh(delay):
    net, inputs, tensors = fed(delay)
    model = bl.mirror(net, inputs=inputs, backend="torch")
    report = bl.compare(model, net, *tensors, simulators=["cuda_standalone"])
    assert report.matches and report.spikes_compared > 50, report


@pytest.mark.parametrize("name", ["conductance_lif", "hodgkin_huxley", "stdp", "summed_variables"])
def test_cuda_standalone_gives_the_mirrors_spikes(name):
    net, _ = NETWORKS[name]()
    net.run(3 * ms, namespace={})
    model = bl.mirror(net, namespace={}, backend="torch")
    options = {"duration": 15 * ms, "trials": 2, "namespace": {}}
    report = bl.compare(model, net, simulators=["cuda_standalone"], **options)
    assert report.matches and report.spikes_compared, report


@pytest.mark.parametrize("recipe", SMALL_RUNS)
def test_reference_system_is_scored_with_the_mirrors_spikes(recipe, tmp_path):
    options = ["--simulator", "cuda_standalone", "--out", str(tmp_path / "run")]
    assert main(["train", recipe, *SMALL_RUNS[recipe].split(), *options]) == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert metrics["spike_mismatches"] == 0 < metrics["spikes_compared"]
