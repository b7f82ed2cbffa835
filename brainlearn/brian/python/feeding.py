"""Give each call of a mirror the series that its stimulus callbacks write."""

import multiprocessing
import os
import secrets
import signal
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from brainlearn.brian.python.sandbox import tried_out
from brainlearn.brian.python.scope import Scope
from brainlearn.brian.python.stimuli import Ahead, Plan, run_ahead
from brainlearn.errors import UnsupportedError
from brainlearn.host import usable_cores
from brainlearn.ir import Name, Schedule


@dataclass(frozen=True)
class Tables:
    """The program's names for the parts of a `Series`, whose ticks are those of ``clock``."""

    clock: str
    rows: Name
    set: Name
    add: Name | None


class Stimuli:
    """A copy of this process waits, so that each trial finds the callbacks as they are now."""

    def __init__(self, scope: Scope, plan: Plan, tables: Mapping[tuple[str, int], Tables]) -> None:
        self._tables, self._start = tables, scope.now
        self._connection, theirs = multiprocessing.Pipe()
        self._lock = multiprocessing.get_context("fork").Lock()
        self._last: tuple[Any, dict[Name, np.ndarray]] = None, {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # as in run_forked
            keeper = os.fork()
        if not keeper:
            self._connection.close()
            _serve(theirs, scope, plan)
        theirs.close()
        weakref.finalize(self, _end, keeper, os.getpid())

    def __deepcopy__(self, memo: Any) -> "Stimuli":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a mirror whose network_operation delivers a stimulus or draws random numbers cannot "
            "be pickled, since it runs that Python code. Save its state_dict, or a checkpoint."
        )

    def __call__(self, schedule: Schedule, keys: np.ndarray) -> dict[Name, np.ndarray]:
        """Each table as (1 or trials, rows, width)."""
        known, tables = self._last
        if known not in ((schedule, None), (schedule, keys.tobytes())):
            end = schedule.start + schedule.duration
            trials = self._run(end, keys[:1, 0].tolist())
            if is_random := trials[0].is_random:
                trials += self._run(end, keys[1:, 0].tolist())
            tables = self._tabled(trials, schedule)
            self._last = (schedule, keys.tobytes() if is_random else None), tables
        return tables

    def _run(self, end: float, seeds: list[int]) -> list[Ahead]:
        with self._lock:
            self._connection.send((token := secrets.token_hex(), end, seeds))
            while (answer := self._connection.recv())[0] != token:
                pass  # that of a call that was interrupted
        if isinstance(answer[1], BaseException):
            raise answer[1]
        for trial in answer[1]:
            if trial.culprit:
                raise UnsupportedError(f"'{trial.culprit}' cannot be mirrored: {trial.refusal}")
        return answer[1]

    def _tabled(self, trials: list[Ahead], schedule: Schedule) -> dict[Name, np.ndarray]:
        tables: dict[Name, np.ndarray] = {}
        for place, names in self._tables.items():
            own, ticks = [each.series[place] for each in trials], len(schedule.steps[names.clock])
            rows = [each.rows[len(each.rows) - ticks :] or [0] for each in own]
            tables[names.rows] = np.array(rows, np.int32)[..., None]
            for name, parts in (names.set, [s.set for s in own]), (names.add, [s.add for s in own]):
                if name is not None:
                    shape = len(parts), max(map(len, parts)), len(parts[0][0])
                    if shape[1] * shape[2] >= 2**31:
                        raise ValueError(f"'{place[0]}' writes 2**31 values or more in one trial")
                    tables[name] = table = np.zeros(shape)
                    for block, part in zip(table, parts, strict=True):
                        block[: len(part)] = part
        return tables


def _serve(connection: Connection, scope: Scope, plan: Plan) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            token, end, seeds = connection.recv()
            tasks = [partial(run_ahead, scope, plan, end, k) for k in seeds]
            try:
                rounds = map(tried_out, batched(tasks, usable_cores()))
                answer: Any = [trial for found in rounds for trial in found]
            except Exception as error:
                answer = error
            connection.send((token, answer))
    finally:
        os._exit(0)


def _end(keeper: int, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(keeper, signal.SIGKILL)
            os.waitpid(keeper, 0)
