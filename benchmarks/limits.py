"""First use, memory, the largest jobs, and how time and memory grow."""

import importlib
import os
import tempfile
import time
from pathlib import Path

import brian2 as b2
import numpy as np
import torch
import workloads
from brian2 import Hz, ms
from harness import alone, megabytes
from tasks import TASKS, make_data, task

import brainlearn as bl


def cost_of(step, repeats=3):
    """The seconds of the fastest call, the MB that calls add, and the process's peak MB."""
    peak = megabytes("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, seconds = megabytes("VmRSS"), []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return min(seconds), megabytes("VmHWM") - before, max(peak, megabytes("VmHWM"))


def first_step(key, cache):
    """Seconds in bl.mirror and the first forward and backward pass, once all is imported."""
    os.environ["BRAINLEARN_CACHE"] = cache
    c = task(key)
    data = make_data(c)
    parts = workloads.network(c, data)
    y = torch.from_numpy(data.y)
    importlib.import_module("brainlearn.model.build")
    start = time.perf_counter()
    parts.loss(workloads.mirror(parts)(parts.x), y.transpose(0, 1) if key == "W3" else y).backward()
    return time.perf_counter() - start


def workload_cost(module, c):
    return cost_of(importlib.import_module(module).training_step(c, make_data(c)))


def recurrent_network(size, synapses_each):
    b2.prefs.codegen.target = "numpy"
    rng = np.random.default_rng(0)
    model = "dv/dt = (I - v)/(20*ms) : 1\ndI/dt = (drive - I)/(5*ms) : 1\ndrive : 1"
    cells = b2.NeuronGroup(size, model, threshold="v > 1", reset="v = 0", method="euler")
    cells.v, cells.drive = rng.random(size), rng.uniform(0.9, 1.3, size)
    loop = b2.Synapses(cells, cells, "w : 1", on_pre="I += w")
    senders = np.repeat(np.arange(size), synapses_each)
    dense = synapses_each == size
    loop.connect(
        i=senders,
        j=np.tile(np.arange(size), size) if dense else rng.integers(size, size=len(senders)),
    )
    loop.w = rng.normal(0, 0.5 / np.sqrt(synapses_each), len(senders))
    counts = b2.SpikeMonitor(cells)
    return b2.Network(cells, loop, counts), [loop.w, cells.drive], counts


def recurrent_cost(size, synapses_each, trials, steps):
    net, train, counts = recurrent_network(size, synapses_each)
    model = bl.mirror(net, train=train)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    duration = steps * 0.1 * ms

    def step():
        optimiser.zero_grad()
        count = model(duration=duration, trials=trials)[counts].count
        (count - float(10 * Hz * duration)).square().mean().backward()
        optimiser.step()

    return cost_of(step, repeats=1)


def main():
    print("\nbl.mirror and the first step, s\n\n| | cold | warm cache |\n|---|---|---|")
    for key in TASKS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (alone(first_step, key, cache) for _ in range(2))
        print(f"| {key} | {cold:.2f} | {warm:.2f} |", flush=True)

    print("\n| Job | s for a step | MB that it adds | peak MB |\n|---|---|---|---|")
    jobs = {
        "W2, eager torch": (workload_cost, "peer_torch", task("W2")),
        "W2": (workload_cost, "workloads", task("W2")),
        "W2, 10x the steps": (workload_cost, "workloads", task("W2", steps=5000)),
        "W2, 10x the batch": (workload_cost, "workloads", task("W2", batch=640)),
        "W2, 10x the input events": (workload_cost, "workloads", task("W2", density=0.2)),
        "1,000 neurons, all to all, batch 32, 20,000 steps": (
            recurrent_cost,
            1000,
            1000,
            32,
            20000,
        ),
        "100,000 neurons, 10 million synapses, batch 8, 200 steps": (
            recurrent_cost,
            10**5,
            100,
            8,
            200,
        ),
    }
    for name, job in jobs.items():
        seconds, added, peak = alone(*job)
        print(f"| {name} | {seconds:.3f} | {added:.0f} | {peak:.0f} |", flush=True)
