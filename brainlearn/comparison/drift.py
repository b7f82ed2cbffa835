"""Hold a float32 model against its float64 copy, which is what Brian2 is compared with.

Rounding may move spikes, and in a chaotic network all of them. So a difference counts as a drift
only if it far exceeds what comes of making every change in the network a thousandth larger or
smaller, which shows how sensitive the network itself is.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from brainlearn.comparison.cancellation import Run, Terms
from brainlearn.comparison.differences import compare_events, in_chunks
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.comparison.report import Rounding
from brainlearn.errors import DivergenceError
from brainlearn.ir import Array, DType, Kind, Name, Program, Role, Store, loads

_NUDGE = Array(Name("", "nudge", Kind.CALL), 1, DType.WIDE, Role.SHARED)
_NUDGES = (1e-3, -1e-3, 5e-4, -5e-4)
_FEW_SPIKES, _SHARE_OF_SPIKES, _SHARE_OF_SCALE = 2, 0.01, 1e-3
# A sum over many spikes varies less than the last value of a variable with one element does.
_MARGIN_FOR_SPIKES, _MARGIN_FOR_VALUES = 3, 10


def check_rounding(
    program: Program,
    exact: RecordedResult,
    watched: Mapping[str, tuple[str, str]],
    run: Run,
    terms: Terms,
) -> Rounding:
    """``run`` gave ``exact`` for the program in float64, with the ``watched`` events recorded."""
    try:
        own = run(program, torch.float32)
    except DivergenceError as error:
        return Rounding(0, [str(error)])
    stores = (store for operation in program.operations for store in operation.stores)
    arrays = {s.array for s in stores if _accumulates(s) and s.array.name in exact.recording}
    suspects: dict[str | Array, float] = {}  # how far each is off, beyond what is always allowed
    for monitor in watched:
        allowed = _FEW_SPIKES + _SHARE_OF_SPIKES * _total(exact, monitor)
        suspects[monitor] = (_gap(exact, own, monitor) - allowed) / _MARGIN_FOR_SPIKES
    for array in sorted(arrays, key=lambda array: array.name):
        gap, allowed = _gap(exact, own, array), _SHARE_OF_SCALE * _scale(exact, array, program)
        if gap > allowed:
            allowed = max(allowed, _SHARE_OF_SCALE * terms.size(array))
        suspects[array] = (gap - allowed) / _MARGIN_FOR_VALUES
    suspects = {what: excess for what, excess in suspects.items() if excess > 0}
    for nudge in _NUDGES:
        if suspects:
            nudged = run(_nudged(program, nudge), torch.float64)
            suspects = {
                k: excess for k, excess in suspects.items() if excess > _gap(exact, nudged, k)
            }

    def described(what: str | Array) -> str:
        if isinstance(what, Array):
            share = _gap(exact, own, what) / (_scale(exact, what, program) or 1)
            return f"'{what.name}' ends {share:.2%} of its size away from its value in float64"
        group, event = watched[what]
        return (
            f"'{group}' has {_total(own, what):,} {event} events, for {_total(exact, what):,} in "
            f"float64, and its neurons' counts are off by {_gap(exact, own, what):,.0f} in all"
        )

    moved = (compare_events(exact, own, name, *source, "") for name, source in watched.items())
    return Rounding(sum(each.mismatches for each in moved), [*map(described, suspects)])


def _accumulates(store: Store) -> bool:
    array = store.array
    if (
        array.role is not Role.STATE
        or array.dtype is not DType.REAL
        or array.name.kind is Kind.COUNT
    ):
        return False
    return store.adds or store.target in loads([store.value])


def _nudged(program: Program, nudge: float) -> Program:
    def changed(store: Store) -> Store:
        if not _accumulates(store):
            return store
        change = store.value if store.adds else store.value - store.target
        return replace(store, value=store.value + change * _NUDGE.at(0))

    nudged = program.with_each(lambda each: replace(each, stores=tuple(map(changed, each.stores))))
    return replace(nudged, values=program.values | {_NUDGE.name: np.array([nudge])})


def _total(result: RecordedResult, monitor: str) -> int:
    return sum(map(len, result.recording.rows(f"{monitor}.i", range(result.trials))))


def _scale(result: RecordedResult, array: Array, program: Program) -> float:
    chunks = (result.in_trials(array, trials) for trials in in_chunks(result.trials, len(array)))
    sizes = (np.abs(each) for each in (program.values[array.name], *chunks))
    return max(float(each.max(initial=0, where=np.isfinite(each))) for each in sizes)


def _gap(exact: RecordedResult, other: RecordedResult, what: str | Array) -> float:
    """The summed difference of a monitor's counts, or the root-mean-square one of a variable."""
    total = 0.0
    if isinstance(what, str):
        size = exact.member(what).size
        for trial in range(exact.trials):
            rows = (side.recording.row(f"{what}.i", trial) for side in (exact, other))
            total += np.abs(np.subtract(*(np.bincount(row, minlength=size) for row in rows))).sum()
        return total
    for trials in in_chunks(exact.trials, len(what)):
        ours, theirs = exact.in_trials(what, trials), other.in_trials(what, trials)
        with np.errstate(all="ignore"):
            total += np.nan_to_num((ours - theirs) ** 2, nan=np.inf).sum(where=np.isfinite(ours))
    return float(np.sqrt(total / (exact.trials * len(what))))
