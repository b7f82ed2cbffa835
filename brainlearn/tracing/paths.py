"""Follow every way through a callable's ``if`` statements, and join what they give."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from brainlearn.tracing.graph import Graph, Untraceable

_MOST_PATHS, _MOST_DECISIONS = 256, 256
_ORDERS = {"less": -1, "less_equal": -1, "greater": 1, "greater_equal": 1}

Outputs = Mapping[int, np.ndarray]


class Paths:
    """``times`` are the keys of loads that hold a time. A path skips what its times rule out.

    Attributes
    ----------
    turns
        For each of those keys, the values at which a decision changes.
    """

    def __init__(self, graph: Graph, times: frozenset[int]) -> None:
        self._graph, self.times, self._count = graph, times, 0
        self._forced: list[bool] = []
        self._taken: dict[int, bool] = {}
        self._spans: dict[int | None, tuple[float, float]] = {}
        self.turns: dict[int, set[float]] = {}

    def decide(self, condition: int) -> bool:
        if condition in self._taken:
            return self._taken[condition]
        key, turn, holds_after = self._turn_of(condition) or (None, math.nan, True)
        first, last = self._spans.get(key, (-math.inf, math.inf))
        margin = 1e-9 * abs(turn)
        if first > turn + margin or last < turn - margin:
            return (first > turn) == holds_after
        if len(self._taken) >= _MOST_DECISIONS or self._count > _MOST_PATHS:
            raise _too_many()
        number = len(self._taken)
        self._taken[condition] = taken = number >= len(self._forced) or self._forced[number]
        if key is not None:
            self.turns.setdefault(key, set()).add(turn)
            self._spans[key] = (turn, last) if taken == holds_after else (first, turn)
        return taken

    def _turn_of(self, condition: int) -> tuple[int, float, bool] | None:
        node = self._graph.node_of(condition)
        if node.op not in _ORDERS or len(node.sources) != 1 or not node.sources <= self.times:
            return None
        (slope, offset), other = (self._line(int(a[condition - node.start])) for a in node.args)
        slope, offset = slope - other[0], offset - other[1]
        if not slope or not math.isfinite(offset / slope):
            return None
        return next(iter(node.sources)), -offset / slope, slope * _ORDERS[node.op] > 0

    def _line(self, one: int) -> tuple[float, float]:
        """A value as slope and offset in its one time, or NaN."""
        node = self._graph.node_of(one)
        place = one - node.start
        if node.op in ("constant", "load"):
            return (1.0, 0.0) if node.op == "load" else (0.0, float(node.values[place]))
        if node.op in ("add", "subtract", "multiply", "divide"):
            (a, b), (c, d) = (self._line(int(arg[place])) for arg in node.args)
            if node.op in ("add", "subtract"):
                return (a + c, b + d) if node.op == "add" else (a - c, b - d)
            if node.op == "multiply" and not a * c:
                return a * d + b * c, b * d
            if node.op == "divide" and d and not c:
                return a / d, b / d
        return math.nan, math.nan

    def joined(
        self,
        run: Callable[[], Outputs | None],
        untouched: Callable[[int], np.ndarray],
        forced: tuple[bool, ...] = (),
    ) -> Outputs | None:
        """What ``run`` gives on all the paths that start with the ``forced`` decisions.

        One on which it gives None is left out.
        """
        self._count += 1
        self._forced, self._taken, self._spans = [*forced], {}, {}
        outputs, taken = run(), [*self._taken.items()]
        for number in reversed(range(len(forced), len(taken))):
            others = self.joined(run, untouched, (*(each for _, each in taken[:number]), False))
            if outputs is None or others is None:
                outputs = others if outputs is None else outputs
                continue
            outputs = {
                key: self._chosen(
                    taken[number][0],
                    *(side[key] if key in side else untouched(key) for side in (outputs, others)),
                )
                for key in {**outputs, **others}
            }
        return outputs

    def _chosen(self, condition: int, taken: np.ndarray, other: np.ndarray) -> np.ndarray:
        ids, differ = np.array(taken), taken != other
        sides = taken[differ], other[differ]
        dtypes = (node.values.dtype for side in sides for node in self._graph.nodes_of(side))
        values = np.zeros(differ.sum(), np.result_type(bool, *{*dtypes}))
        ids[differ] = self._graph.add("where", values, np.full(len(values), condition), *sides)
        return ids


def _too_many() -> Untraceable:
    return Untraceable(
        f"there are more than {_MOST_PATHS} ways through its conditions. Choose between whole "
        "arrays with np.where instead."
    )
