"""Limits on the process, and settings of torch, under which a mirror must still work."""

import resource
from contextlib import contextmanager

import brian2 as b2
import numpy as np
import psutil
import pytest
import torch
from brian2 import Hz, ms
from layers import input_spikes, layer

import brainlearn as bl
from brainlearn import host

VERSIONS = {
    "0::/job/step": {
        "job/memory.max": "1000",
        "job/memory.current": "700",
        "job/memory.stat": "anon 500\ninactive_file 200",
        "job/step/memory.max": "max",
        "job/cpu.max": "50000 100000",
        "job/step/cpu.max": "max 100000",
    },
    # In a container, the path is the host's and the group is mounted at the root.
    "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc": {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "700",
        "memory/memory.stat": "total_inactive_file 200",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("membership", VERSIONS, ids=["v2", "v1"])
def test_memory_and_cores_follow_the_control_group(membership, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **VERSIONS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert (host.free_bytes(), host.usable_cores()) == (500, 1)


@contextmanager
def address_space(room):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_call_past_the_limit_of_the_process_is_refused(backend):
    cells = b2.NeuronGroup(1000, "dv/dt = -v/(10*ms) : 1", method="euler")
    model = bl.mirror(b2.Network(cells, b2.StateMonitor(cells, "v", True)), backend=backend)
    model(duration=1 * ms)
    with address_space(2**30), pytest.raises(MemoryError, match="GiB is free"):
        model(duration=1000 * ms, trials=40)


def test_everything_works_under_another_default_device(backend, tmp_path):
    def work(x, labels):
        torch.manual_seed(0)
        parts = layer()
        model = bl.mirror(parts.net, parts.source, [parts.feed.w, "tau_s"], backend=backend)
        model.calibrate(x, rate=100 * Hz, tolerance=0.3)
        trainer = bl.Trainer(model, lambda model, x, y: model(x)[parts.spikes].count[:, 0] - y)
        trainer.fit((x, labels), (x, labels), epochs=1)
        bl.save_checkpoint(tmp_path / "file", model)
        bl.load_checkpoint(tmp_path / "file", model)
        model.to_brian(parts.net)
        model.from_brian(parts.net)
        report = bl.compare(model, parts.net, x, simulators="numpy")
        encoded = bl.encoders.poisson(np.full((2, 5), 200), 5 * ms)
        out = model(encoded)
        late = bl.readouts.first_spike_time(out, parts.spikes)
        simulated = report.results["numpy"][parts.spikes].spikes
        assert report.matches
        return [each.tolist() for each in (model.value(0), late, simulated, out[parts.spikes].t)]

    given = input_spikes(steps=80), torch.zeros(3)
    expected = work(*given)
    with torch.device("meta"):
        assert work(*given) == expected


def test_a_network_operation_may_call_torch():
    layer, cells = torch.nn.Linear(256, 256), b2.NeuronGroup(256, "v : 1")

    @torch.no_grad()
    def output():
        return layer(torch.ones(256, 256)).tanh()[0].numpy()

    torch.set_num_threads(2)
    try:
        expected = output()
        net = b2.Network(cells, b2.NetworkOperation(lambda: setattr(cells, "v", output())))
        out = bl.simulate(net, simulator="numpy", duration=0.1 * ms)
    finally:
        torch.set_num_threads(1)
    np.testing.assert_allclose(out[cells].v[0], expected, atol=1e-5)
