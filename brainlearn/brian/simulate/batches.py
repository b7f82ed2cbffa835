"""Run a batch of trials in Brian2 itself, in a process that leaves the user's alone."""

import gc
import os
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from brian2 import Network, NetworkOperation, prefs, second, seed, set_device

from brainlearn.brian.logs import unremarked_conflicts
from brainlearn.brian.read import Reading
from brainlearn.brian.simulate import cpp
from brainlearn.brian.simulate.cuda import check_cuda, run_cuda_trials
from brainlearn.brian.simulate.files import Recording, scratch_folder, write_arrays
from brainlearn.brian.simulate.fork import run_forked
from brainlearn.brian.simulate.setup import Batch, Setup, set_up

SIMULATORS = ("numpy", "cython", "cpp_standalone", "cuda_standalone")


def check_simulator(name: str) -> None:
    """Raise an error that says what is missing, unless Brian2 can run on this simulator here."""
    if name not in SIMULATORS:
        raise ValueError(f"the simulator must be one of {SIMULATORS}, not {name!r}")
    if not hasattr(os, "fork"):
        raise RuntimeError("simulators run in a forked process, so use Linux or WSL")
    if name == "cuda_standalone":
        check_cuda()
    if name != "numpy":
        cpp.check_available(name)


def run_batch(
    net: Network, reading: Reading, namespace: Mapping[str, Any], batch: Batch, simulator: str
) -> Recording:
    """Compile once and run every trial. Records are named ``monitor.variable``."""
    with scratch_folder() as folder:

        def work() -> None:
            gc.freeze()  # every run collects garbage, which takes long with torch loaded
            set_device("runtime")
            setup = set_up(net, reading, namespace, batch)
            run = {
                "cpp_standalone": cpp.run_trials,
                "cuda_standalone": run_cuda_trials,
            }.get(simulator, partial(_run_trials, simulator))
            dtypes = {name: np.dtype(variable.dtype) for name, variable in setup.outputs.items()}
            (folder / "contents").write_bytes(pickle.dumps((run(setup, folder), dtypes)))

        with unremarked_conflicts():
            run_forked([work])
        return Recording(*pickle.loads((folder / "contents").read_bytes()))


def _run_trials(target: str, setup: Setup, folder: Path) -> Sequence[Path]:
    """Run on the runtime device, restoring the network before each trial."""
    net, batch = setup.net, setup.batch
    prefs.codegen.target = target
    net._clocks = {obj.clock for obj in net.sorted_objects}
    for clock in net._clocks:
        clock.set_interval(net.t, net.t + batch.duration * second)
    net.before_run(setup.namespace)
    net.store()
    net.before_run = lambda namespace: None  # which would generate the code again
    gc.freeze()

    def run_one(trial: int, file: BinaryIO) -> None:
        net.restore()
        for feed in setup.feeds:
            feed.write(feed.current(), trial)
        seed(int(batch.keys[trial, 0]) % 2**32)  # for functions with noise of their own
        setup.run()
        if net._stopped or Network._globally_stopped:
            raise RuntimeError(f"the network stopped itself in trial {trial}")
        write_arrays(file, (variable.get_value() for variable in setup.outputs.values()))
        file.flush()

    # Python code may change what restore knows nothing of.
    runs_python = any(isinstance(obj, NetworkOperation) for obj in net.sorted_objects)

    def work(trials: range, path: Path) -> None:
        with path.open("wb") as file:
            for trial in trials:
                if runs_python:
                    run_forked([partial(run_one, trial, file)], detach=False)
                else:
                    run_one(trial, file)

    shares = {folder / f"results_{trials.start}": trials for trials in batch.shares()}
    run_forked([partial(work, trials, path) for path, trials in shares.items()], detach=False)
    return list(shares)
