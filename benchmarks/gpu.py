"""On a GPU, time steps beside JAX and torch.compile, and one large trial beside brian2cuda."""

import argparse

import numpy as np
from harness import contender, race, training_step
from tasks import TASKS, task

# JAX would otherwise take most of the card's memory from the others.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
UNROLLED = 1, 10, 40
CORTEX_CELLS, CORTICES = 100_000, ("plain", "delays", "STDP")


def jax(c, unroll):
    options = {"form": "dense", "on_cpu": False, "unroll": unroll, "environment": SHARING}
    return contender(training_step, "peer_jax", c, **options)


def in_brian2cuda(kind, size, bits):
    """With its own fast math, which brainlearn turns off when it compares spikes."""
    import brian2 as b2
    import cortex

    from brainlearn.brian.simulate.cuda.tools import load_brian2cuda

    load_brian2cuda()
    flags = ["-w", "-std=c++17", "-use_fast_math"]
    b2.prefs.devices.cuda_standalone.cuda_backend.extra_compile_args_nvcc = flags
    b2.prefs.core.default_float_dtype = getattr(np, f"float{bits}")
    return cortex.brians(kind, 0, size, "cuda_standalone")


def profile(key):
    """Where the host's time and the card's go in a warm step."""
    import torch

    step = training_step("workloads", task(key), device="cuda", backend="cuda")
    for _ in range(3):
        step()
    with torch.profiler.profile() as profiled:
        for _ in range(10):
            step()
    for order in "self_device_time_total", "self_cpu_time_total":
        print(f"{key}, ten steps\n{profiled.key_averages().table(order, row_limit=12)}", flush=True)


def training(keys):
    print("\n| ms for a step | brainlearn | in a graph | JAX, unrolled 1, 10, 40 times", end="")
    print(" | torch.compile | ratio | in a graph | first losses |\n" + "|---" * 8 + "|")
    for c in map(task, keys):
        ours = {
            name: contender(
                training_step, "workloads", c, device="cuda", backend="cuda", captured=captured
            )
            for name, captured in {"default": False, "graph": True}.items()
        }
        peers = {unroll: jax(c, unroll) for unroll in UNROLLED}
        peers["torch"] = contender(training_step, "peer_torch", c, device="cuda", compiled_steps=10)
        times = race(ours | peers)
        best = min(times[name].ms for name in peers)
        cells = [f"{times[name].ms:.2f}" for name in ours]
        cells.append(", ".join(f"{times[unroll].ms:.2f}" for unroll in UNROLLED))
        cells.append(f"{times['torch'].ms:.2f}")
        cells += [f"{best / times[name].ms:.2f}" for name in ours]
        cells.append(", ".join(f"{times[name].first[0]:.4f}" for name in ("default", 1)))
        print(f"| {c.key} | {' | '.join(cells)} |", flush=True)


def large_networks(kinds):
    import cortex

    print(f"\n| {CORTEX_CELLS:,} cells, ms | brainlearn | brian2cuda, float32 and 64", end="")
    print(" | ratio | Hz, ours and theirs |\n" + "|---" * 5 + "|")
    for kind in kinds:
        theirs = {bits: contender(in_brian2cuda, kind, CORTEX_CELLS, bits) for bits in (32, 64)}
        ours = contender(cortex.ours, kind, False, CORTEX_CELLS, "cuda", backend="cuda")
        own, single, double = race({"ours": ours} | theirs, rounds=3, repeats=1).values()
        rate = single.first.spikes / CORTEX_CELLS / float(cortex.DURATION)
        cells = f"{own.ms:.0f} | {single.ms:.0f}, {double.ms:.0f}"
        cells += f" | {min(single.ms, double.ms) / own.ms:.1f} | {own.first:.1f}, {rate:.1f}"
        print(f"| {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*TASKS, *CORTICES]
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    parser.add_argument("--profile", action="store_true", help="profile our steps instead")
    args = parser.parse_args()
    workloads = [key for key in args.only if key in TASKS]
    if args.profile:
        for key in workloads:
            profile(key)
    else:
        training(workloads)
        large_networks([kind for kind in args.only if kind in CORTICES])
