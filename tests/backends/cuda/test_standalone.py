"""brian2cuda's programs against the mirror, on the host or, with --gpu, on a GPU."""

import json
import shlex
import sys
from pathlib import Path

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms
from cables import passive_cell
from language import CORNERS
from networks import NETWORKS, connect, generator, lif, watched

import brainlearn as bl
from brainlearn.brian.simulate.cuda import tools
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
        monkeypatch.setattr(tools, "capabilities", lambda: [9.0])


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


def test_each_trial_of_a_cell_with_dendrites_has_its_own_cable():
    cell = passive_cell()
    cell.drive[0] = 0.1 * b2.nA
    net, resistivities = watched(cell), torch.tensor([[0.7], [2.5]])
    model = bl.mirror(net, cell.Ri, namespace={}, backend="torch")
    report = bl.compare(model, net, resistivities, simulators="cuda_standalone", duration=5 * ms)
    assert report.matches and report.spikes_compared, report


def test_delays_hold_with_several_clocks_and_any_schedule():
    net, _ = CORNERS["schedules_and_inactive_objects"]()
    cells, source = lif(5), generator(4, dt=0.1 * ms)
    net.add(watched(source, cells, connect(source, cells, delay=0.4 * ms)).objects)
    options = {"duration": 15 * ms, "trials": 2, "simulators": ["cuda_standalone"]}
    report = bl.compare(bl.mirror(net, backend="torch"), net, **options)
    assert report.matches and report.spikes_compared, report


def test_what_brian2cuda_alone_would_not_compile_gives_the_mirrors_events():
    source, cells = b2.PoissonGroup(12, 0 * b2.Hz), lif(9, events={"high": "v > 0.9"})
    feed = connect(source, cells, on_pre="v += w + 0.01*(j - i)")
    loop = connect(cells, cells, on_pre="v += 0.01*j")
    loop.delay = "rand()*ms"
    monitors = b2.EventMonitor(cells[2:7], "high", "v"), b2.SpikeMonitor(cells[4:])
    net, spikes = watched(source, cells, feed, loop, *monitors), torch.rand(2, 150, 12) < 0.03
    ours = bl.mirror(net, source, dtype=torch.float64, backend="torch")(spikes)
    theirs = bl.simulate(net, {source: spikes}, "cuda_standalone")
    for monitor in monitors:
        assert len(ours.events(monitor).step) > 10
        np.testing.assert_array_equal(theirs.events(monitor), ours.events(monitor))
    torch.testing.assert_close(theirs[monitors[0]].v, ours[monitors[0]].v)


def test_a_shared_variable_that_every_thread_would_update_is_refused():
    def counting(size):
        cells = lif(size, "k : 1 (shared)")
        cells.run_regularly("k += 1")
        others = lif(9, "level : 1 (shared)\nk : 1 (linked)")
        others.k = b2.linked_var(cells.k)
        others.run_regularly("level = rand(); v += 1e-4*k*level")
        return watched(cells, others)

    options = {"duration": 5 * ms, "simulators": ["cuda_standalone"]}
    with pytest.raises(bl.UnsupportedError, match=r"shared \['k'\].*group of one"):
        bl.compare(bl.mirror(net := counting(9), backend="torch"), net, **options)
    report = bl.compare(bl.mirror(net := counting(1), backend="torch"), net, **options)
    assert report.matches and report.spikes_compared, report


@pytest.mark.parametrize("recipe", SMALL_RUNS)
def test_reference_system_is_scored_with_the_mirrors_spikes(recipe, tmp_path):
    options = ["--simulator", "cuda_standalone", "--out", str(tmp_path / "run")]
    assert main(["train", recipe, *SMALL_RUNS[recipe].split(), *options]) == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert metrics["spike_mismatches"] == 0 < metrics["spikes_compared"]
