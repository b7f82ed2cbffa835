"""Work in forked processes, where Brian2's objects and global state are private copies."""

import gc
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, NoReturn

import torch


def run_forked(tasks: Sequence[Callable[[], None]], detach: bool = True) -> None:
    """Run the tasks at once, each in a process of its own, and raise what the first one raises.

    A process that is detached leads a group, so that an interrupt ends its compilers too. The
    group also ends if this process is killed.
    """
    running: list[tuple[int, IO[bytes]]] = []
    with ExitStack() as stack:
        lifeline = os.pipe()
        for end in lifeline:
            stack.callback(os.close, end)
        try:
            for task in tasks:
                errors = stack.enter_context(tempfile.TemporaryFile())
                _flush()
                with warnings.catch_warnings():
                    # Python warns of other threads, but the child takes none of torch's locks.
                    warnings.simplefilter("ignore", DeprecationWarning)
                    child = os.fork()
                if child == 0:
                    _work(task, errors, lifeline if detach else None)
                running.append((child, errors))
            while running:
                status = os.waitstatus_to_exitcode(os.waitpid(running[0][0], 0)[1])
                _, sent = running.pop(0)
                if status:
                    raise _received(sent, status)
        finally:
            for child, _ in running:
                for kill in (os.killpg, os.kill) if detach else (os.kill,):
                    with suppress(ProcessLookupError, PermissionError):
                        kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def results_of[T](tasks: Sequence[Callable[[], T]], detach: bool = True) -> list[T]:
    """`run_forked`, with what each task returns."""

    def save(task: Callable[[], T], file: IO[bytes]) -> None:
        pickle.dump(task(), file)
        file.seek(0)

    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in tasks]
        run_forked([partial(save, *pair) for pair in zip(tasks, files, strict=True)], detach)
        return [*map(pickle.load, files)]


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _work(task: Callable[[], None], errors: IO[bytes], lifeline: Sequence[int] | None) -> NoReturn:
    status = 1
    try:
        if lifeline is not None:
            os.setpgid(0, 0)
            os.close(lifeline[1])
            threading.Thread(target=_end_with_parent, args=lifeline[:1], daemon=True).start()
        gc.freeze()  # a collection would copy all of the parent's memory, and every run starts one
        torch.set_num_threads(1)  # it would wait for ever for threads that a fork does not copy
        task()
        _flush()
        status = 0
    except BaseException as error:
        errors.write(_portable(error))
        errors.flush()
    finally:
        os._exit(status)


def _end_with_parent(pipe: int) -> None:
    """Nothing is ever written, so the read returns when the parent's end closes."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def _portable(error: BaseException) -> bytes:
    """An error as bytes. Pickle drops its cause, and cannot rebuild some of Brian2's at all."""
    trace = "".join(traceback.format_exception(error))
    if error.__cause__ is None:
        with suppress(Exception):
            return pickle.dumps((pickle.loads(pickle.dumps(error)), trace))
    cause = error.__cause__ or error
    summary = RuntimeError(f"Brian2 failed with {type(cause).__name__}: {cause}")
    return pickle.dumps((summary, trace))


def _received(errors: IO[bytes], status: int) -> BaseException:
    errors.seek(0)
    if not (sent := errors.read()):
        how = f"status {status}" if status > 0 else f"the signal '{signal.strsignal(-status)}'"
        return RuntimeError(f"the simulator's process ended with {how}")
    error, trace = pickle.loads(sent)
    error.__context__ = RuntimeError(f"in the simulator's process:\n{trace}")
    return error
