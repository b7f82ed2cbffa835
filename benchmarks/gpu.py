"""Time a training step of each workload on a GPU, beside JAX and torch.compile."""

import argparse
import statistics

from harness import contender, race, training_step
from tasks import TASKS, task

# JAX would otherwise take most of the card's memory from the others.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def peers_of(c):
    def jax(**options):
        options |= {"on_cpu": False, "environment": SHARING}
        return contender(training_step, "peer_jax", c, **options)

    return {
        "JAX": jax(form="dense"),
        "JAX, unrolled": jax(form="dense", unroll=10),
        "torch.compile": contender(
            training_step, "peer_torch", c, device="cuda", compiled_steps=10
        ),
    }


def in_brian2cuda(kind, size, dtype):
    """With its own fast math, which brainlearn turns off when it compares spikes."""
    import brian2 as b2
    import cortex

    from brainlearn.brian.simulate.cuda.tools import load_brian2cuda

    load_brian2cuda()
    flags = ["-w", "-std=c++17", "-use_fast_math"]
    b2.prefs.devices.cuda_standalone.cuda_backend.extra_compile_args_nvcc = flags
    b2.prefs.core.default_float_dtype = dtype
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


def main(keys):
    names = ["brainlearn", *peers_of(task(keys[0]))]
    print(f"| ms for a training step | {' | '.join(names)} | ratio | first loss, ours and JAX's |")
    print("|---" * (len(names) + 3) + "|")
    ratios = []
    for c in map(task, keys):
        ours = contender(training_step, "workloads", c, device="cuda", backend="cuda")
        peers = peers_of(c)
        times = race({"brainlearn": ours} | peers)
        ratios.append(min(times[name].ms for name in peers) / times["brainlearn"].ms)
        cells = [*(f"{times[name].ms:.1f}" for name in names), f"{ratios[-1]:.2f}"]
        cells.append(", ".join(f"{times[name].first[0]:.4f}" for name in ("brainlearn", "JAX")))
        print(f"| {c.key} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe geometric mean of the ratios is {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--profile", action="store_true", help="profile our steps instead")
    args = parser.parse_args()
    for key in args.only * args.profile:
        profile(key)
    if not args.profile:
        main(args.only)
