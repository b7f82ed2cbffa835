"""Each trial of ``bl.simulate`` against a Brian2 run of its own, or against the mirror."""

import errno
import os
import pickle
import signal
import time

import brian2 as b2
import numpy as np
import psutil
import pytest
import torch
from brian2 import Hz, ms, mV
from layers import input_spikes, layer
from networks import NETWORKS, connect, lif
from oracles import assert_close

import brainlearn as bl
from brainlearn.brian.fork import run_forked
from brainlearn.brian.simulate.batches import check_simulator


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.rand(400, 400).exp().mm(torch.rand(400, 400))  # starts them
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("simulator", ["numpy", "cpp_standalone"])
def test_each_trial_equals_a_run_of_its_own(simulator, two_threads):
    parts, x, start = layer(delay=1.5 * ms), input_spikes(5), torch.rand(5, 6) * 5e-3
    x[1] = 0
    trace = b2.StateMonitor(parts.cells, "g", record=[4, 1])
    parts.net.add(trace)
    out = bl.simulate(parts.net, {parts.source: x.to_sparse(), parts.cells.v: start}, simulator)
    out = pickle.loads(pickle.dumps(out))
    parts.net.store()
    for trial in range(5):
        parts.net.restore()
        step, neuron = x[trial].nonzero().numpy().T
        parts.source.set_spikes(neuron, step * 0.1 * ms)
        parts.cells.v_ = start[trial].double().numpy()
        parts.net.run(15 * ms, namespace={})
        assert_close(out[parts.cells].v[trial], parts.cells.v_[:])
        assert_close(out[trace].g[trial], trace.g_.T)
        steps, neurons = out[parts.spikes].spikes[trial].nonzero().T
        assert neurons.tolist() == parts.spikes.i[:].tolist()
        assert_close(out[parts.spikes].t[steps], parts.spikes.t_[:])
    assert len(out.events(parts.spikes).trial) == out[parts.spikes].count.sum() > 0


def test_nothing_is_changed():
    def snapshot():
        state = pickle.dumps(net._full_state()), np.random.get_state()[1].tolist()
        bound = [obj._network for obj in net.sorted_objects]
        return state, bound, b2.get_device(), b2.prefs.as_file, torch.get_rng_state().tolist()

    cells = lif(4, reset="v = rand()")
    net = b2.Network(cells, connect(cells, cells), b2.SpikeMonitor(cells))
    before = snapshot()
    bl.simulate(net, simulator="cpp_standalone", duration=5 * ms)
    assert snapshot() == before


@pytest.mark.parametrize("simulator", ["numpy", "cpp_standalone"])
def test_all_inputs_and_noise_match_the_mirror_in_a_network_that_has_run(simulator):
    namespace = {"field": b2.TimedArray(np.ones((3, 7)), dt=ms), "gain": 1}
    model = """
    dv/dt = (gain*field(t, i) + I - v)/(5*ms) + 0.2*xi/sqrt(5*ms) : 1 (unless refractory)
    I : 1
    n : integer
    level : 1 (shared)
    """
    reset = "v = 0.1*rand() + 0.01*randn(); n += poisson(3)"
    cells = b2.NeuronGroup(7, model, threshold="v > 1", reset=reset, refractory=ms, method="euler")
    cells.run_regularly("level = rand()", dt=0.7 * ms)
    given, drawn = b2.PoissonGroup(4, 900 * Hz), b2.PoissonGroup(6, 900 * Hz)
    synapses = [connect(source, cells, "0.3*rand()") for source in (given, drawn)]
    for each in synapses:
        each.delay = "2*ms*rand()"
    binomial = b2.PoissonInput(cells[1:5], "v", 10, 200 * Hz, 0.05)
    gaussian = b2.PoissonInput(cells, "v", 1000, 200 * Hz, 0.0002)
    net = b2.Network(cells, given, drawn, synapses, binomial, gaussian, b2.SpikeMonitor(cells, "I"))
    net.run(3.3 * ms, namespace=namespace)
    inputs = [given, namespace["field"], cells[2:].I, "gain", drawn.rates]
    x = [torch.rand(3, 80, 4) < 0.05, *map(torch.rand, [(3, 5, 7), (3, 5), (3, 1), (3, 6)])]
    x[-1] *= 500
    mirror = bl.mirror(net, inputs, namespace=namespace, backend="torch")
    report = bl.compare(mirror, net, *x, simulators=simulator, duration=10 * ms, seed=4)
    assert report.matches and report.spikes_compared > 50, report
    assert torch.equal(report.results[simulator][cells].I[:, 2:], x[2].double())


@pytest.mark.parametrize("name", ["stdp", "clocks_and_events"])
def test_standalone_matches_the_mirror(name):
    net, _ = NETWORKS[name]()
    model = bl.mirror(net, namespace={}, backend="torch")
    report = bl.compare(model, net, simulators="cpp_standalone", duration=10 * ms, trials=2)
    assert report.matches and report.spikes_compared, report


def test_cython_draws_the_noise_of_the_mirror():
    # One code object, as each takes Cython seconds to compile.
    cells = b2.NeuronGroup(5, "x : 1\nmean : 1", name="walkers")
    cells.run_regularly("x += rand() + randn() + poisson(mean)", name="walk")
    net, means = b2.Network(cells), 9 * torch.rand(3, 5)
    out = bl.simulate(net, {cells.mean: means}, "cython", duration=2 * ms, seed=7)
    model = bl.mirror(net, cells.mean, dtype=torch.float64, backend="torch")
    assert_close(out[cells].x, model(means, duration=2 * ms, seed=7)[cells].x)


def test_noise_is_fresh_unless_seeded():
    cells = b2.NeuronGroup(3, "dx/dt = xi/sqrt(ms) : 1", method="euler")
    net = b2.Network(cells)
    first, second = (bl.simulate(net, None, "numpy", ms, trials=2)[cells].x for _ in range(2))
    assert len(torch.cat([first, second]).unique()) == 12


def test_networks_that_cannot_be_mirrored_still_run():
    morphology = b2.Cylinder(length=100 * b2.um, diameter=b2.um, n=4)
    cable = b2.SpatialNeuron(morphology, "Im = -v*msiemens/cm**2 : amp/meter**2\nk : 1")
    cable.v[0] = 10 * mV

    calls = []

    @b2.network_operation
    def count():
        calls.append(net.t / ms)
        cable.k = sum(calls)

    net = b2.Network(cable, count)
    out = bl.simulate(net, simulator="numpy", duration=ms, trials=2)
    with pytest.raises(bl.UnsupportedError, match="runs Python code"):
        bl.simulate(net, simulator="cpp_standalone", duration=ms)
    cable.Cm *= 2
    doubled = bl.simulate(net, simulator="numpy", duration=ms)
    cable.Cm /= 2
    given = bl.simulate(net, [(cable.Cm, 2 * torch.tensor(cable.Cm_[:])[None])], "numpy", ms)
    assert_close(given[cable].v, doubled[cable].v)
    net.run(ms, namespace={})
    assert_close(out[cable].v[1], cable.v_[:])
    assert_close(out[cable].k[1], cable.k_[:])


def test_a_link_to_an_index_works_and_one_to_a_monitor_is_refused():
    source, cells = lif(3), lif(3, "n : integer (linked)", reset="v = 0.1*n")
    cells.n = b2.linked_var(source, "i")
    net = b2.Network(source, cells, spikes := b2.SpikeMonitor(source))
    report = bl.compare(bl.mirror(net, backend="torch"), net, duration=9 * ms, simulators="numpy")
    assert report.matches and report.spikes_compared
    net.add(follower := lif(3, "n : integer (linked)"))
    follower.n = b2.linked_var(spikes, "count")
    with pytest.raises(bl.UnsupportedError, match="linked to the monitor"):
        bl.mirror(net)


def test_bad_input_is_named():
    parts, x = layer(), input_spikes()
    for inputs, options, error, complaint in [
        ({parts.source: x}, {"simulator": "genn"}, ValueError, "one of"),
        (x, {}, TypeError, "maps each input"),
        ([x], {}, TypeError, "maps each input"),
        ({parts.source: x[..., :4]}, {}, ValueError, r"\(batch, steps, 5\)"),
        ({parts.source: 2 * x}, {}, ValueError, "0 or 1"),
        ({parts.source: x[:0]}, {}, ValueError, "empty"),
        (None, {}, ValueError, "duration"),
    ]:
        with pytest.raises(error, match=complaint):
            bl.simulate(parts.net, inputs, **options)


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="make"):
        check_simulator("cpp_standalone")
    with pytest.raises(RuntimeError, match="nvcc.*GPU"):
        check_simulator("cuda_standalone")
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'curand.h: No such file' >&2; exit 1")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RuntimeError, match="cuRAND.*curand.h.*CUDA_VISIBLE_DEVICES"):
        check_simulator("cuda_standalone")


def test_synapses_build_as_one_unit_without_the_slower_second_attempt(monkeypatch):
    monkeypatch.setitem(b2.prefs, "devices.cpp_standalone.extra_make_args_unix", ["no-such-target"])
    parts = layer(delay=1.5 * ms)
    out = bl.simulate(parts.net, {parts.source: input_spikes(2)}, "cpp_standalone")
    assert out[parts.spikes].count.any()


def test_failing_compiler_is_reported(monkeypatch):
    monkeypatch.setitem(b2.prefs, "codegen.cpp.headers", ['"no-such-header.h"'])
    with pytest.raises(RuntimeError, match="(?s)could not compile.*no-such-header"):
        bl.simulate(b2.Network(lif(2)), duration=ms)


def test_interrupt_leaves_no_process_or_file(monkeypatch, tmp_path, ctrl_c):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    user, seen = os.getpid(), tmp_path / "worker"

    @b2.network_operation
    def interrupt():
        seen.write_text(str(os.getpid()))
        os.kill(user, signal.SIGINT)
        time.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        bl.simulate(b2.Network(lif(2), interrupt), simulator="numpy", duration=ms)
    assert [*tmp_path.iterdir()] == [seen]
    assert_ends(int(seen.read_text()))


def test_simulator_ends_when_the_users_process_is_killed(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    seen = tmp_path / "worker"

    def user():
        own_id = os.getpid()

        @b2.network_operation
        def kill():
            seen.write_text(str(os.getpid()))
            os.kill(own_id, signal.SIGKILL)
            time.sleep(60)

        bl.simulate(b2.Network(lif(2), kill), simulator="numpy", duration=0.1 * ms)

    with pytest.raises(RuntimeError, match="Killed"):
        run_forked([user], detach=False)
    assert_ends(int(seen.read_text()))


def test_a_full_disk_points_to_the_temporary_folder(monkeypatch):
    def full(file, arrays):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("brainlearn.brian.simulate.batches.write_arrays", full)
    with pytest.raises(OSError, match="(?s)No space left.*TMPDIR"):
        bl.simulate(b2.Network(lif(2)), simulator="numpy", duration=0.1 * ms)


def assert_ends(process):
    for _ in range(500):
        try:
            if psutil.Process(process).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    pytest.fail("the worker is still running")
