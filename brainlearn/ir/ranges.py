"""The least and the greatest value that an index can take."""

import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping

from brainlearn.ir.constants import Constants
from brainlearn.ir.expr import ELEMENT, Array, DType, Expr, Role, walk

Range = tuple[float, float]

_ANYTHING = -math.inf, math.inf
_INT = -(2**31), 2**31 - 1
_MONOTONE: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a * b if a and b else 0,
    "neg": operator.neg,
}


class Ranges:
    """Bounds integer expressions. Of real values it assumes nothing, since any may be NaN.

    ``known`` has the ranges of arrays whose values are not stored, such as an index on the tape.
    """

    def __init__(self, constants: Constants, changing: Container[str]) -> None:
        self._constants, self._changing = constants, changing
        self._read = constants.reader({})
        self.known: dict[Array, Range] = {}
        self._tables: dict[tuple[Array, Range], Range] = {}

    def is_steady(self, array: Array) -> bool:
        """Whether an array has the same, stored values in every call."""
        origins = self._constants.origins(array) if array.role is Role.SHARED else None
        return origins is not None and all(
            name not in self._changing and name in self._constants.stored for name in origins
        )

    def of(self, roots: Iterable[Expr], counters: Mapping[Expr, Range]) -> dict[Expr, Range]:
        """The range of each node under ``roots``, given those of the loops' counters."""
        found = dict(counters)
        for node in walk(roots, stop=lambda node: node.dtype.differentiable):
            if node not in found:
                found[node] = self._range(node, [found.get(arg, _ANYTHING) for arg in node.args])
        return found

    def _range(self, node: Expr, args: list[Range]) -> Range:
        if node.op == "constant":
            return node.value, node.value
        if node.dtype in (DType.BOOL, DType.EVENT):
            return 0, 1
        if node.dtype is not DType.INT:
            return _ANYTHING
        low, high = self._of_integer(node, args)
        return (low, high) if _INT[0] <= low and high <= _INT[1] else _INT  # it may have wrapped

    def _of_integer(self, node: Expr, args: list[Range]) -> Range:
        if node.op in _MONOTONE:
            corners = [_MONOTONE[node.op](*(a, b)[: len(args)]) for a in args[0] for b in args[-1]]
            return min(corners), max(corners)
        match node.op:
            case "load":
                return self._of_load(node.array, args[0])
            case "clip":
                (low, high), below, above = args
                return max(min(low, above[0]), min(below[0], above[0])), max(
                    min(high, above[1]), below[1]
                )
            case "where":
                return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
            case "mod" if args[1][0] > 0:
                return 0, args[1][1] - 1
            case "wrap" if 0 <= args[0][0] <= args[0][1] < 2 * args[1][0]:
                return 0, args[1][1] - 1
            case "floordiv" if args[1][0] > 0:
                corners = [a // b for a in args[0] for b in args[1]]
                return min(corners), max(corners)
            case "int" if (inner := node.args[0]).op == "mod" and inner.args[1].op == "constant":
                return (0, inner.args[1].value - 1) if _is_a_step(inner.args[0]) else _ANYTHING
            case "int" | "convert":
                return args[0]
        return _ANYTHING

    def _of_load(self, array: Array, index: Range) -> Range:
        if array in self.known:
            return self.known[array]
        if self.is_steady(array):
            if (array, index) not in self._tables:
                values = self._read(array)[0, max(int(index[0]), 0) : int(index[1]) + 1]
                ends = values.aminmax() if len(values) else (0, 0)
                self._tables[array, index] = int(ends[0]), int(ends[1])
            return self._tables[array, index]
        if array.definition is None:
            return _ANYTHING
        if array.definition.op in ("sort_order", "run_starts"):
            return 0, array.domain - (array.definition.op == "sort_order")
        return self.of([array.definition], {ELEMENT: (0, array.domain - 1)})[array.definition]


def _is_a_step(node: Expr) -> bool:
    """A clock's count, which is whole and finite though it is held in float64."""
    return node.op == "load" and node.array.role is Role.TICK and node.array.name.variable == "step"
