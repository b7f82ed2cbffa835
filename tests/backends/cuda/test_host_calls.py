"""How much a warm training step asks of the host. The kernels are generated, and not launched."""

import sys
from pathlib import Path

import pytest
import torch
from brian2 import ms
from torch.utils._python_dispatch import TorchDispatchMode

from brainlearn.backends import choose
from brainlearn.backends.cuda import target as cuda
from brainlearn.backends.cuda.source import Limits

READS = "_local_scalar_dense", "nonzero", "equal"


class IdleGpu:
    limits, multiprocessors, capturing = Limits(warps=16, shared_bytes=2**17), 100, False

    def load(self, source, exact):
        return lambda blocks, fields: None

    def is_capturing(self):
        return self.capturing

    def free_bytes(self):
        return 2**35


class Calls(TorchDispatchMode):
    """All but views, which do nothing on a device. A tensor made from the host's data counts."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.partition(".")[0]
        asks_for_a_shape = name in ("dense_dim", "is_coalesced")
        self.names += [name] * (name == "lift_fresh" or not (function.is_view or asks_for_a_shape))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("key", ["W1", "W2", "W3", "W4"])
def test_a_step_makes_few_calls_and_reads_once(key, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[3] / "benchmarks"), *sys.path])
    import tasks
    import workloads

    gpu, task = IdleGpu(), tasks.task(key, batch=2, steps=20)
    monkeypatch.setattr(cuda, "_gpu", lambda device: gpu)
    monkeypatch.setitem(choose._DEVICES, "cuda", "cpu")
    monkeypatch.setattr("brainlearn.backends.kernels.memory.Pool.take", as_on_a_gpu)
    parts = workloads.build(task, tasks.make_data(task), backend="cuda")

    def step():
        parts.model.zero_grad()
        with Calls() as calls:
            out = parts.model(parts.x, duration=task.steps * task.dt * ms)
            trace = getattr(out[parts.objects[-1]], "y" if key == "W3" else "v")
            trace.backward(trace)
        assert all(each.grad is not None for each in parts.model.parameters())
        return calls.names

    step()
    names = step()
    assert len(names) <= 15, names
    assert sum(name in READS for name in names) == 1
    gpu.capturing = True
    assert not {*READS, "lift_fresh"} & {*step()}  # which a CUDA graph cannot hold


def as_on_a_gpu(pool, use, size, device):
    return torch.empty(size, dtype=torch.uint8)
