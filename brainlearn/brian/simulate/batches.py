"""Run a batch of trials in Brian2 itself, in a process that leaves the user's alone."""

import os
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from brian2 import Function, Network, prefs, second, seed, set_device

from brainlearn.brian.fork import run_forked
from brainlearn.brian.logs import unremarked_conflicts
from brainlearn.brian.python import runs_python, seed_callbacks
from brainlearn.brian.read import Reading, is_users_function, used_names, where_numpy_differs
from brainlearn.brian.simulate import cpp
from brainlearn.brian.simulate.cuda import check_cuda, run_cuda_trials
from brainlearn.brian.simulate.files import Recording, scratch_folder, write_arrays
from brainlearn.brian.simulate.setup import Batch, Setup, set_up

SIMULATORS = ("numpy", "cython", "cpp_standalone", "cuda_standalone")


def default_simulator(reading: Reading) -> str:
    """The first that can run a network's Python and its functions, if ``cpp_standalone`` cannot."""
    functions = [
        each
        for code in reading.codes
        for name, each in code.variables.items()
        if isinstance(each, Function) and name in used_names(code) and is_users_function(each)
    ]
    if not any(map(runs_python, reading.objects)) and all(
        "cpp" in f.implementations for f in functions
    ):
        return "cpp_standalone"
    compiles = all("cython" in each.implementations for each in functions)
    opaque = any(each.pyfunc is None for each in functions)
    return "cython" if compiles and (opaque or where_numpy_differs(reading.codes)) else "numpy"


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

    # Python code may change what restore knows nothing of.
    has_callbacks = any(map(runs_python, net.sorted_objects))

    def run_one(trial: int, file: BinaryIO) -> None:
        net.restore()
        for feed in setup.feeds:
            feed.write(feed.current(), trial)
        for cable in setup.cables:
            cable.before_run()
        seed(int(batch.keys[trial, 0]) % 2**32)  # for functions with noise of their own
        if has_callbacks:
            seed_callbacks(net.sorted_objects, int(batch.keys[trial, 0]))
        setup.run()
        if net._stopped or Network._globally_stopped:
            raise RuntimeError(f"the network stopped itself in trial {trial}")
        write_arrays(file, (variable.get_value() for variable in setup.outputs.values()))
        file.flush()

    def work(trials: range, path: Path) -> None:
        with path.open("wb") as file:
            for trial in trials:
                if has_callbacks:
                    run_forked([partial(run_one, trial, file)], detach=False)
                else:
                    run_one(trial, file)

    shares = {folder / f"results_{trials.start}": trials for trials in batch.shares()}
    run_forked([partial(work, trials, path) for path, trials in shares.items()], detach=False)
    return list(shares)
