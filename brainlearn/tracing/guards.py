"""Run both sides of an ``if``, and let each write only where it holds. See `rewriting`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from brainlearn.tracing.values import TRACE, Masked, Traced, traced

Lazy = Callable[[], Any]
_UNSET = object()


def _changes(value: Any) -> bool:
    """A condition on the time alone is left to the paths, which know what it rules out."""
    if not isinstance(value, Traced) or value.size != 1:
        return False
    return bool(TRACE.changing & TRACE.graph.sources(value.ids) - TRACE.paths.times)


def _looked(look: Lazy) -> Any:
    try:
        return look()
    except NameError:
        return _UNSET


def _chosen(flag: Any, taken: Any, other: Any) -> Any:
    if taken is other or other is _UNSET:
        return taken
    return other if taken is _UNSET else np.where(flag, taken, other)


class Branch:
    """``names`` look at the variables that it assigns to, and that are used outside it."""

    def __init__(self, test: Any, *names: Lazy) -> None:
        self._splits, self._names, self._outer = _changes(test), names, TRACE.guard
        self._flag = test.astype(bool).reshape(()) if self._splits else bool(test)
        self._kept = [*map(_looked, names)]

    def enter(self, side: bool) -> bool:
        if not self._splits:
            return self._flag == side
        own = self._flag if side else ~self._flag
        TRACE.guard = own if self._outer is None else self._outer & own
        return True

    def between(self) -> list[Any]:
        """The variables as the second side must find them."""
        before, self._kept = self._kept, [*map(_looked, self._names)]
        return before if self._splits else self._kept

    def after(self) -> list[Any]:
        TRACE.guard, now = self._outer, [*map(_looked, self._names)]
        pairs = zip(self._kept, now, strict=True)
        return [_chosen(self._flag, *pair) for pair in pairs] if self._splits else now


def assigned(new: Any, old: Lazy) -> Any:
    return new if TRACE.guard is None else np.where(TRACE.guard, new, old())


def step(value: Any, identity: int) -> Any:
    """For ``+=`` and its kin, so that a loop's sum stays one sum."""
    return assigned(value, lambda: identity)


def choice(test: Any, taken: Lazy, other: Lazy) -> Any:
    branch = Branch(test)
    sides = [look() for side, look in ((True, taken), (False, other)) if branch.enter(side)]
    branch.after()
    return np.where(test, *sides) if len(sides) == 2 else sides[0]


def negated(test: Any) -> Any:
    return np.logical_not(test) if _changes(test) else not test


def flagged(values: Any) -> Iterator[tuple[Any, Any]]:
    """Of values that a changing mask picks, each that there could be, and whether it is."""
    if isinstance(values, Masked) and values.mask.axis is None:
        return zip(values.mask.flags.flatten(), values.whole.flatten(), strict=True)
    return ((True, each) for each in values)


def item(values: Any, key: Any) -> Any:
    """A list takes an index that changes: as an array or, if it holds other things, in turn."""
    moves = isinstance(key, Traced) and not key.ndim and not key.is_steady
    if not moves or not isinstance(values, list | tuple):
        return values[key]
    key = key.astype(int) if key.dtype == bool else key
    if key.dtype.kind == "f":
        raise TypeError("list indices must be integers")
    if all(isinstance(each, int | float | np.number | np.ndarray | Traced) for each in values):
        return traced([*map(traced, values)])[key]
    return next((x for k, x in enumerate(values[:-1]) if key % len(values) == k), values[-1])
