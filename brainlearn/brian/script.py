"""Run ordinary Brian2 code, and take its network at each run."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any
from unittest.mock import patch

import matplotlib
from brian2 import Network, Quantity, second, set_device
from brian2.core.namespace import get_local_namespace
from brian2.devices.device import RuntimeDevice
from brian2.units.fundamentalunits import fail_for_dimension_mismatch

from brainlearn.brian.read import ordinary_network
from brainlearn.errors import UnsupportedError


class ScriptError(ValueError):
    """A script failed, or ended without a run."""


@dataclass(frozen=True)
class Run:
    """A network that is about to run, with the duration and names that its ``run`` would use.

    ``original`` is the same, unless that is Brian2's magic network.
    """

    net: Network
    duration: Quantity
    namespace: dict[str, Any] = field(repr=False)
    original: Network = field(repr=False)


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Run:
    """Call a function up to its first run that takes any time, and take its network.

    Nothing after that happens, not even a ``finally``. ``set_device`` has no effect, so that the
    network's values can be read. Whatever else the function sets, such as a seed, stays set.

    Returns
    -------
    Run
        It has ``net``, ``namespace`` and ``duration``, to be given to `mirror` and to the model.
    """
    with closing(_runs(partial(function, *args, **kwargs))) as runs:
        for run in runs:
            return run
    raise ScriptError(f"{getattr(function, '__name__', function)} ended without calling run")


def runs_of_script(path: str | Path, arguments: Sequence[str] = ()) -> Generator[Run, None, None]:
    """Execute a script in this process, in which no window opens.

    It waits at each run, which the caller must carry out before asking for the next.
    """
    path, count = Path(path), 0
    if path.suffix == ".ipynb":
        raise ScriptError(f"{path} is a notebook: export it as a script, or call bl.compare in it")
    source, folder = path.read_bytes(), str(path.resolve().parent)

    def execute() -> None:
        try:
            exec(compile(source, str(path), "exec"), vars(main))
        except BaseException as error:
            if not (count and isinstance(error, SystemExit) and not error.code):
                raise _explained(error, path) from error

    sys.path.append(folder)  # for what a network_operation imports later
    with _as_main_script(path, arguments) as main, closing(_runs(execute)) as runs:
        for run in runs:
            count += 1
            yield run
    if not count:
        # A pool's workers start afresh, and know nothing of what is patched here.
        raise ScriptError(f"{path} ended without calling run, or only in a worker process")


def _runs(action: Callable[[], Any]) -> Generator[Run, None, None]:
    """An action that is given up waits for good: its ``finally`` may overwrite saved results."""
    process, real_run = os.getpid(), Network.run
    outcomes, go_on = SimpleQueue[Run | BaseException | None](), threading.Semaphore(0)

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
        outcomes.put(Run(ordinary_network(net), duration, names, net))
        go_on.acquire()
        net._profiling_info = [(obj.name, 0 * second) for obj in net.objects] if profile else None

    def execute() -> None:
        try:
            action()
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    runner = threading.Thread(target=execute, daemon=True)
    for resume in chain([runner.start], repeat(go_on.release)):
        with patch.object(Network, "run", run), _on_the_runtime_device():
            resume()
            outcome = outcomes.get()
        if not isinstance(outcome, Run):
            break
        yield outcome
    if isinstance(outcome, BaseException):
        raise outcome


@contextmanager
def _on_the_runtime_device() -> Iterator[None]:
    """Modules hold ``set_device`` itself, so it is its code that is swapped."""
    own, set_device.__code__ = set_device.__code__, _stay.__code__
    try:
        with patch.object(RuntimeDevice, "run", _run_again, create=True):
            yield
    finally:
        set_device.__code__ = own


def _run_again(device: RuntimeDevice, *args: Any, run_args: Any = None, **options: Any) -> None:
    if run_args:
        raise UnsupportedError(
            "device.run(run_args=...) repeats a built program, which cannot be followed. Set the "
            "values between restore() and run() instead."
        )


def _explained(error: BaseException, path: Path) -> ScriptError:
    if isinstance(error, SystemExit):
        return ScriptError(f"{path} exited with {error.code!r}")
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
    return ScriptError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}")


@contextmanager
def _as_main_script(path: Path, arguments: Sequence[str]) -> Iterator[ModuleType]:
    main = ModuleType("__main__")
    main.__file__ = str(path)
    with ExitStack() as stack:
        # pickle and dataclasses look a script's classes up there.
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = main
        if not gc.get_freeze_count():
            gc.freeze()  # every run collects garbage, which takes long with torch loaded
            stack.callback(gc.unfreeze)
        stack.enter_context(patch.object(sys, "argv", [str(path), *arguments]))
        stack.enter_context(patch.object(sys, "path", [str(path.resolve().parent), *sys.path]))
        for stream in "stdout", "stderr":  # which the script may leave redirected
            stack.callback(setattr, sys, stream, getattr(sys, stream))
        stack.callback(matplotlib.use, matplotlib.get_backend())
        matplotlib.use("agg")
        stack.enter_context(patch.object(matplotlib, "use", _stay))
        yield main


def _stay(*args: Any, **options: Any) -> None:
    """Stands in for ``set_device`` and ``matplotlib.use``."""
