"""Run an ordinary Brian2 script as far as its first run, and take its network."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any
from unittest.mock import patch

import matplotlib
from brian2 import Network, Quantity, second
from brian2.core.namespace import get_local_namespace
from brian2.units.fundamentalunits import fail_for_dimension_mismatch

from brainlearn.brian.read import ordinary_network


class ScriptError(ValueError):
    """A script failed, or ended, before its first run."""


@dataclass(frozen=True)
class Script:
    """A network that is about to run, with the duration and names that its ``run`` would use."""

    net: Network
    duration: Quantity
    namespace: dict[str, Any]


def capture_script(path: str | Path) -> Script:
    """Execute a script in this process up to its first run that takes any time.

    ``set_device`` has no effect there, so that the network's values can be read, and no window
    opens. Whatever else the script sets, such as preferences or a seed, stays set.
    """
    path = Path(path)
    folder = str(path.resolve().parent)
    if path.suffix == ".ipynb":
        raise ScriptError(f"{path} is a notebook: export it as a script, or call bl.compare in it")
    source, process, real_run = path.read_bytes(), os.getpid(), Network.run
    outcomes = SimpleQueue[Script | BaseException]()

    def run(
        net: Network,
        duration: Quantity,
        report: Any = None,
        report_period: Any = None,
        namespace: Mapping[str, Any] | None = None,
        profile: Any = None,
        level: int = 0,
    ) -> None:
        if os.getpid() != process or threading.current_thread() is not runner:
            raise ScriptError("its network runs in a worker process or thread, and so out of reach")
        names = dict(get_local_namespace(level + 1) if namespace is None else namespace)
        fail_for_dimension_mismatch(duration, second, "run takes a time, as in run(100*ms)")
        if not duration > 0 * second:
            real_run(net, duration, namespace=names)
            return
        net.check_dependencies()  # the magic network deactivates objects here
        outcomes.put(Script(ordinary_network(net), duration, names))
        # It waits for good. Unwinding would run the script's `finally`, which may save results.
        threading.Event().wait()

    def execute() -> None:
        try:
            exec(compile(source, str(path), "exec"), vars(main))
            outcomes.put(ScriptError(f"{path} ended without calling run"))
        except BaseException as error:
            outcomes.put(_explained(error, path))

    with _as_main_script(path) as main, patch.object(Network, "run", run):
        runner = threading.Thread(target=execute, daemon=True)
        runner.start()
        outcome = outcomes.get()
    if isinstance(outcome, BaseException):
        raise outcome
    sys.path.append(folder)  # for what a network_operation imports
    return outcome


def _explained(error: BaseException, path: Path) -> ScriptError:
    if isinstance(error, SystemExit):
        return ScriptError(f"{path} exited before its first run, with {error.code!r}")
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
    explained = ScriptError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}")
    explained.__cause__ = error
    return explained


@contextmanager
def _as_main_script(path: Path) -> Iterator[ModuleType]:
    main = ModuleType("__main__")
    main.__file__ = str(path)
    with ExitStack() as stack:
        # pickle and dataclasses look a script's classes up there.
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = main
        stack.enter_context(patch.object(sys, "argv", [str(path)]))
        stack.enter_context(patch.object(sys, "path", [str(path.resolve().parent), *sys.path]))
        for stream in "stdout", "stderr":  # which the script may leave redirected
            stack.callback(setattr, sys, stream, getattr(sys, stream))
        for module in ("brian2", "brian2.only", "brian2.devices", "brian2.devices.device"):
            stack.enter_context(patch.object(import_module(module), "set_device", _stay))
        stack.callback(matplotlib.use, matplotlib.get_backend())
        matplotlib.use("agg")
        stack.enter_context(patch.object(matplotlib, "use", _stay))
        yield main


def _stay(*args: Any, **options: Any) -> None:
    """Stands in for ``set_device`` and ``matplotlib.use``."""
