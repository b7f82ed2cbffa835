"""See what pattern, if any, the index tables of an operation follow."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brainlearn.ir import (
    ELEMENT,
    ROW,
    Array,
    Constants,
    DType,
    Expr,
    Operation,
    Role,
    as_expr,
    walk,
)


@dataclass(frozen=True)
class Grid:
    """Elements as rows and columns. ``indices`` has what each regular table comes to."""

    rows: int
    columns: int
    indices: dict[Expr, Expr]


def is_table(node: Expr) -> bool:
    """Whether a node is an integer for each element that is the same in every trial."""
    if node.op != "load" or node.index is not ELEMENT:
        return False
    return node.array.role is Role.SHARED and node.dtype is DType.INT


def through(table: Expr, roots: list[Expr]) -> set[Expr]:
    """The nodes that depend on the element by way of ``table`` alone, if at all."""
    found = {table}
    for node in walk(roots):
        if node is not ELEMENT and found.issuperset(node.args):
            found.add(node)
    return found


class Wiring:
    """Knows the values of the tables that do not follow from ``changing`` arrays."""

    def __init__(self, constants: Constants, changing: frozenset[str]) -> None:
        self._constants, self._changing = constants, changing
        self._read = constants.reader({})

    def is_steady(self, array: Array) -> bool:
        return array.role is Role.SHARED and self._constants.origins(array).isdisjoint(
            self._changing
        )

    def values(self, table: Expr, size: int) -> Tensor | None:
        if is_table(table) and self.is_steady(table.array):
            return self._read(table.array)[0, :size]
        return None

    def agree(self, first: Expr, second: Expr, size: int) -> bool:
        """Whether two expressions of steady arrays have the same values."""
        return torch.equal(*(self._constants.evaluate(each, size) for each in (first, second)))

    def tables(self, operation: Operation) -> dict[Expr, Tensor]:
        """The known tables that the operation uses as indices."""
        places = [*operation.reads, *(store.target for store in operation.stores)]
        found = {place.index: self.values(place.index, operation.size) for place in places}
        return {table: values for table, values in found.items() if values is not None}

    def uniform(self, operation: Operation) -> dict[Expr, Expr]:
        """The tables that have one value throughout."""
        return {
            table: as_expr(int(values[0]))
            for table, values in self.tables(operation).items()
            if bool((values == values[0]).all())
        }

    def grid(self, operation: Operation) -> Grid | None:
        """The grid on which some of the tables count rows or columns, if there is one."""
        tables, size = self.tables(operation), operation.size
        for values in tables.values():
            span = int(values[-1] - values[0]) + 1
            if not 1 < span < size or size % span:
                continue
            rows = span if values[1] == values[0] else size // span
            patterns = {
                ROW: torch.arange(rows, dtype=torch.int32, device=values.device)[:, None],
                ELEMENT: torch.arange(size // rows, dtype=torch.int32, device=values.device),
            }
            indices = {
                table: counter + int(other[0])
                for table, other in tables.items()
                for counter, pattern in patterns.items()
                if bool((other.view(rows, -1) == pattern + other[0]).all())
            }
            if indices:
                return Grid(rows, size // rows, indices)
        return None
