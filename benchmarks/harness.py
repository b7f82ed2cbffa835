"""Time contenders side by side. Each lives in a process of its own, and they take turns."""

import importlib
import multiprocessing
import os
import statistics
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from tasks import make_data


def training_step(module, c, **options):
    return importlib.import_module(module).training_step(c, make_data(c), **options)


def _serve(pipe, make, args, options):
    os.environ.update(options.pop("environment", {}))
    function = make(*args, **options)
    while repeats := pipe.recv():
        runs = []
        for _ in range(repeats):
            start = time.perf_counter()
            result = function()
            runs.append((getattr(result, "seconds", time.perf_counter() - start), result))
        pipe.send(runs)


@contextmanager
def _contender(make, args, options):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, make, args, options))
    process.start()
    theirs.close()

    def run(repeats):
        ours.send(repeats)
        return ours.recv()

    try:
        yield run
        ours.send(0)
        process.join(30)
    finally:
        process.kill()


def contender(make, *args, **options):
    """``make(*args, **options)`` gives the function to time.

    A result with a ``seconds`` attribute has timed itself.
    """
    return make, args, options


def race(contenders, rounds=5, repeats=4):
    """Each contender's median ``ms`` and its ``first`` result."""
    # Set on some machines for old BLAS builds, and a handicap to current ones.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(_contender(*each)) for name, each in contenders.items()
        }
        first = {name: run(min(repeats, 3))[0][1] for name, run in runners.items()}
        seconds = {name: [] for name in runners}
        for _ in range(rounds):
            for name, run in runners.items():
                time.sleep(0.05)  # lets the last contender's threads stop spinning
                seconds[name] += [duration for duration, _ in run(repeats)]
    return {
        name: SimpleNamespace(ms=1000 * statistics.median(seconds[name]), first=first[name])
        for name in contenders
    }


def alone(function, *args, **options):
    """Call a function in a fresh process, for figures of memory and of first use."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args, options)


def megabytes(field):
    """Linux's figure for this process: VmRSS now, or its peak VmHWM."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
