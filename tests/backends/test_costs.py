"""Memory follows the events, and a long wait is announced. Times are left to the benchmarks."""

import time

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms, second
from oracles import assert_close, assert_same_gradients, gradients

import brainlearn as bl
from brainlearn.backends.kernels import memory, records, runs, waiting

SPIKING = {"threshold": "v > 1", "reset": "v = 0", "method": "euler"}


def test_a_very_long_delay_is_written_out_only_if_the_state_is_read():
    cells = b2.NeuronGroup(100, "dv/dt = (2 - v)/(10*ms) : 1", **SPIKING)
    loop = b2.Synapses(cells, cells, "w : 1", on_pre="v += w", delay=2 * second)
    loop.connect(j="i")
    model = bl.mirror(b2.Network(cells, loop), train=loop.w, backend="cpp")
    with torch.profiler.profile(profile_memory=True) as profile:
        out = model(duration=10 * ms)
    as_floats = 4 * 100 * 20_000
    assert max(event.cpu_memory_usage for event in profile.events()) < as_floats / 8
    longest = max(out.state.values.values(), key=torch.numel)
    assert longest.numel() * 4 >= as_floats and longest.sum() == 100


def test_values_at_spikes_are_gathered_a_few_steps_at_a_time(monkeypatch):
    monkeypatch.setattr(records, "_SCRATCH_BYTES", 8 * 2 * 70 * 7)
    cells = b2.NeuronGroup(70, "dv/dt = drive/ms : 1\ndrive : 1", dt=0.2 * ms, **SPIKING)
    cells.drive = "0.2 + rand()"
    spikes = b2.SpikeMonitor(cells, variables="v")
    net = b2.Network(cells, spikes, b2.NeuronGroup(1, "dx/dt = 1/ms : 1", method="euler"))
    assert_same_gradients(net, [cells.drive], call={"duration": 6 * ms, "trials": 2})
    out = bl.mirror(net, dtype=torch.float64, backend="cpp")(duration=6 * ms, trials=2)
    net.run(6 * ms)
    assert_close(out.at_events(spikes, "v"), np.tile(spikes.v, 2))
    assert_close(out[spikes].v[1][out[spikes].spikes[1] > 0], spikes.v[:])


def test_exponentials_leave_the_tape_before_a_run_is_repeated(monkeypatch):
    cells = bl.load_equations("hodgkin_huxley").group(64, dt=0.02 * ms)
    cells.I = "0.1*rand()*amp/meter**2"
    model = bl.mirror(b2.Network(cells), train=cells.I, dtype=torch.float64, backend="cpp")
    made = []
    monkeypatch.setattr(runs, "Segments", lambda *a: made.append(memory.Segments(*a)) or made[-1])
    expected, roomy = gradients(model, duration=4 * ms), made[-1]
    monkeypatch.setattr(memory, "TAPE_BUDGET", roomy.tape_bytes - 1)
    assert_close(gradients(model, duration=4 * ms)[0], expected[0], 1e-12)
    assert len(made[-1]) == 1 and made[-1].tape_bytes < 0.7 * roomy.tape_bytes


@pytest.mark.parametrize("backward", [False, True])
def test_launches_grow_only_while_they_are_brief(backward, monkeypatch):
    now, spans = [0.0], []
    monkeypatch.setattr(waiting.time, "perf_counter", lambda: now[0])
    for first, end in waiting.paced(3, 103, 4, 1000, backward):
        spans.append(range(first, end))
        now[0] += len(spans) == 2  # the second takes a second
    assert [*map(len, spans)] == [4, 32, 4, 32, 28]
    assert [tick for span in spans[:: -1 if backward else 1] for tick in span] == [*range(3, 103)]


def test_only_a_long_wait_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "PATIENCE", 0.2)
    with waiting.saying_so("brief"):
        pass
    with waiting.saying_so("long"):
        time.sleep(1)
    assert capsys.readouterr().err == "long ...\n"


@pytest.mark.parametrize("method", ["rk2", "rk4"])
def test_stages_that_are_written_out_are_brians(method):
    model = """dv/dt = (sin(t/ms) - v + m*rise)/ms : 1 (unless refractory)
    dm/dt = (rise*(1 - m) - m)/ms : 1
    rise = (v + 3)/(1 - exp(-(v + 3)/2)) : 1"""
    cells = b2.NeuronGroup(3, model, method, threshold="v > 1", reset="v = 0", refractory=ms)
    cells.v = "0.3*i"
    net = b2.Network(cells, b2.StateMonitor(cells, ["v", "m"], True))
    report = bl.compare(bl.mirror(net, dtype=torch.float64), net, duration=10 * ms, tolerance=1e-12)
    assert report.matches and report.spikes_compared and cells.state_updater.method_choice == method
