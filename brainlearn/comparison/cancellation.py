"""How large the terms are of what follows from the voltages of a cell with dendrites.

A field potential or a gap junction's current is a difference of such terms, and at rest it is only
their rounding. Its own size is then no scale for its error. So the mirror runs once more, with each
step of the cable slightly off, to see how far each value moves.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from brainlearn.comparison.differences import compare_events, in_chunks
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.ir import ELEMENT, Array, DType, Kind, Name, Operation, Program, Role, substitute

Run = Callable[[Program, torch.dtype], RecordedResult]

# In volts, at each step: the size that a term is taken to have, and how far it is moved.
_TERM, _JITTER = 1e-5, 1e-9


class Terms:
    """``run`` gave ``exact`` for the program in float64, with the ``watched`` events recorded."""

    def __init__(
        self,
        program: Program,
        cells: Collection[str],
        exact: RecordedResult,
        watched: Mapping[str, tuple[str, str]],
        run: Run,
    ) -> None:
        self._program, self._cells, self._exact = program, cells, exact
        self._watched, self._run = watched, run

    @cached_property
    def _moved(self) -> RecordedResult | None:
        if not self._cells:
            return None
        moved = self._run(_jittered(self._program, self._cells), torch.float64)
        # A spike that moves would make any difference look small.
        found = (compare_events(self._exact, moved, k, *v, "") for k, v in self._watched.items())
        return None if any(each.mismatches for each in found) else moved

    def size(self, array: Array) -> float:
        """Zero for what does not depend on such a cell."""
        if self._moved is None or array.name not in self._exact.recording:
            return 0.0
        samples = len(self._exact.schedule.steps[str(array.clock)]) if array.clock else 1
        gaps = (
            np.abs(
                self._exact.in_trials(array, trials) * 1.0 - self._moved.in_trials(array, trials)
            )
            for trials in in_chunks(self._exact.trials, samples * len(array))
        )
        largest = max(float(gap.max(initial=0, where=np.isfinite(gap))) for gap in gaps)
        return largest * _TERM / _JITTER


def _jittered(program: Program, cells: Collection[str]) -> Program:
    values, random = dict(program.values), np.random.default_rng(0)

    def changed(operation: Operation) -> Operation:
        stores = {each.array.name.variable: each for each in operation.stores}
        if operation.owner not in cells or not {"v", "Ic"} <= stores.keys():
            return operation
        name, size = Name(operation.owner, "jitter", Kind.CALL), operation.size
        # Of one sign, so that it does not cancel, and uneven, so that neighbours differ.
        values[name] = _JITTER * random.uniform(0, 2, size)
        after, jitter = stores["v"].value, Array(name, size, DType.WIDE, Role.SHARED).at(ELEMENT)
        return operation.rewritten(lambda roots: substitute(roots, {after: after + jitter}))

    return replace(program.with_each(changed), values=values)
