"""Try the user's Python out in a forked process, where it can change nothing outside."""

import fcntl
import os
import stat
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psutil

from brainlearn.brian.fork import results_of
from brainlearn.tracing import Untraceable

_OUTSIDE = (
    *("socket.connect", "socket.bind", "socket.send", "subprocess.", "builtins.input", "shutil."),
    *("os.system", "os.exec", "os.posix_spawn", "os.kill", "os.remove", "os.rename", "os.mkdir"),
)
_watched: list[bool] = []


def tried_out[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """What each task returns. They run at once, each in a process of its own."""
    return results_of([partial(_work, task) for task in tasks], detach=False)


def _work[T](task: Callable[[], T]) -> T:
    _let_go_of_files()
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    sys.addaudithook(_audit)
    return task()


def _let_go_of_files() -> None:
    """A fork shares its parent's open files, and its place in each."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    paths = {each.fd: each.path for each in psutil.Process().open_files()}
    for handle in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                continue  # a temporary file, such as those that carry the result
            if fcntl.fcntl(handle, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                os.dup2(nowhere, handle)
            elif handle in paths:
                own = os.open(paths[handle], os.O_RDONLY)
                os.lseek(own, os.lseek(handle, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, handle)


@contextmanager
def kept_inside() -> Iterator[None]:
    _watched.append(True)
    try:
        yield
    finally:
        _watched.pop()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _watched and (
        event.startswith(_OUTSIDE) or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    ):
        raise Untraceable(
            "it talks to the outside. Record with a monitor instead, and save that after the run."
        )
