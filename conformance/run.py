"""Hold the mirror against Brian2 on every example of Brian2's source distribution.

Each script runs in a process of its own, up to its first run. Both sides then take 1,000 steps
with the same noise. The examples carry Brian2's licence, so they are downloaded into a cache.
"""

import argparse
import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from itertools import starmap
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import brian2
import torch

import brainlearn as bl
from brainlearn.brian import Reading, ScriptError, runs_of_script, where_numpy_differs
from brainlearn.comparison import compare
from brainlearn.files import cache_folder

PASSING = ("match", "refused", "no run")


@dataclass(frozen=True)
class Row:
    script: str
    outcome: str
    spikes: int | None = None
    error: float | None = None
    note: str = ""
    seconds: float = 0.0

    def __str__(self) -> str:
        spikes = "" if self.spikes is None else f"{self.spikes:,}"
        error = "" if self.error is None else f"{self.error:.0e}"
        return f"{self.script:<68} {self.outcome:<9} {spikes:>9} {error:>6}  {self.note[:110]}"


def examples_folder() -> Path:
    """The examples of the installed version of Brian2."""
    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"brian2-{brian2.__version__}-examples"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            download = ["download", "--quiet", "--no-deps", "--no-binary", "brian2", "-d", scratch]
            requirement = f"brian2=={brian2.__version__}"
            subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/examples")).rename(folder)
    return folder


class SerialPool:
    """Stands in for a process pool, whose workers would keep the first run to themselves."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.map = lambda function, items: list(map(function, items))
        self.starmap = lambda function, items: list(starmap(function, items))

    def __enter__(self) -> "SerialPool":
        return self

    def __exit__(self, *error: object) -> None:
        pass


def check(name: str, path: Path, options: argparse.Namespace) -> Row:
    brian2.seed(0)
    try:
        script = next(runs := runs_of_script(path))
        runs.close()
    except ScriptError as error:
        return Row(name, "no run", note=str(error).removeprefix(str(path)).lstrip(",: "))
    try:
        model = bl.mirror(
            script.net, namespace=script.namespace, dtype=torch.float64, backend=options.backend
        )
    except bl.UnsupportedError as error:
        reasons = [line for line in str(error).splitlines() if line.startswith("- ")]
        return Row(name, "refused", note=(reasons or [str(error)])[0].split(": ", 1)[-1])
    differs = options.simulator == "numpy" and where_numpy_differs(
        Reading(script.net, script.namespace).codes
    )
    simulator = "cpp_standalone" if differs else options.simulator
    dt = min(clock.dt for clock in model.program.clocks if clock.dt)
    report = compare(
        model,
        script.net,
        simulators=simulator,
        duration=options.steps * dt * brian2.second,
        namespace=script.namespace,
    )
    print(report)
    errors = report.verdicts[simulator].errors.values()
    error = max((each.relative for each in errors), default=0.0)
    if report.matches:
        return Row(name, "match", report.spikes_compared, error, f"on {simulator}" * bool(differs))
    note = f"{report.spike_mismatches} spikes differ; {report.first_divergence}"
    return Row(name, "MISMATCH", report.spikes_compared, error, note)


def _child(name: str, path: Path, log: Path, options: argparse.Namespace, pipe: Connection) -> None:
    os.setpgrp()  # so that a timeout also ends whatever the script has started
    os.chdir(path.parent)
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    multiprocessing.Pool = SerialPool  # type: ignore[assignment]
    try:
        pipe.send(check(name, path, options))
    except Exception as error:
        traceback.print_exc()
        cause = error.__cause__ or error
        pipe.send(Row(name, "ERROR", note=f"{type(cause).__name__}: {cause}".replace("\n", " ")))


def check_apart(name: str, examples: Path, options: argparse.Namespace) -> Row:
    """`check` in a new process, on a copy of the examples, since scripts write files."""
    context, started = multiprocessing.get_context("fork"), time.monotonic()
    receiver, sender = context.Pipe(duplex=False)
    log = options.logs / f"{name.replace('/', '-')}.log"
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(examples, Path(scratch) / "examples")
        child = context.Process(target=_child, args=(name, copy / name, log, options, sender))
        child.start()
        sender.close()
        try:
            finished = receiver.poll(options.timeout)
            row = receiver.recv() if finished else Row(name, "TIMEOUT")
        except EOFError:
            row = Row(name, "ERROR", note="the process died")
        finally:
            child.join(1)
            if child.is_alive() and child.pid is not None:
                os.killpg(child.pid, signal.SIGKILL)
                child.join()
    return replace(row, seconds=round(time.monotonic() - started, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the scripts whose paths hold one of these")
    parser.add_argument("--skip", nargs="*", default=[], help="leave out paths that hold these")
    parser.add_argument("--simulator", default="numpy")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each script")
    parser.add_argument("--logs", type=Path, help="a folder for each script's output")
    parser.add_argument("--json", type=Path, help="save the table here")
    options = parser.parse_args()
    options.logs = (options.logs or Path(tempfile.mkdtemp(prefix="conformance-"))).resolve()
    options.logs.mkdir(parents=True, exist_ok=True)

    examples = examples_folder()
    names = [str(path.relative_to(examples)) for path in sorted(examples.rglob("*.py"))]
    names = [name for name in names if any(part in name for part in options.only or [""])]
    names = [name for name in names if not any(part in name for part in options.skip)]
    if not names:
        parser.error("no example's path holds any of these words")
    print(f"{'script':<68} {'outcome':<9} {'spikes':>9} {'error':>6}", flush=True)
    # Each process would otherwise import these again, and try whether Cython compiles.
    for module in ("brainlearn.model.build", "matplotlib.pyplot", "scipy.stats"):
        import_module(module)
    brian2.prefs.codegen.target = "numpy"
    gc.freeze()
    rows = []
    for name in names:
        rows.append(check_apart(name, examples, options))
        print(rows[-1], flush=True)
        if options.json:
            options.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    counts = Counter(row.outcome for row in rows)
    spikes = sum(row.spikes or 0 for row in rows)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()), end="; ")
    print(f"{spikes:,} spikes compared; each script's output is in {options.logs}")
    return int(any(outcome not in PASSING for outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
