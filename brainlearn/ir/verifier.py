"""The invariants of the IR. Kernels check no index, so they are safe only if these hold.

- Every operator has as many arguments as it takes, and those on whole arrays stand only in
  definitions. A solve stands in an operation over all its tree's elements.
- Indices are integers, a ``when`` is a condition on clocks, and an ``event`` is a load of events.
- Only what changes is stored to. Flags are never added to, and totals are only added to.
- Every index lies within its array.
- No element reads what another one writes, unless the operation is serial.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

import torch

from brainlearn.ir.constants import Constants
from brainlearn.ir.expr import ELEMENT, Array, DType, Expr, Role, loads, offset_of, walk
from brainlearn.ir.names import Kind
from brainlearn.ir.operators import OPERATORS
from brainlearn.ir.program import Operation, Program, Store, row_count
from brainlearn.ir.ranges import Range, Ranges
from brainlearn.ir.trees import uncoupled

_SOME_ROWS = 1009  # stands for the length of a timed input, which each call sets


class InvalidProgram(AssertionError):
    """A pass, or the reader, has broken an invariant."""


def verify(program: Program, changing: Container[str] = ()) -> None:
    """``changing`` names the arrays that are trained or inputs."""
    constants = Constants(program.values, torch.float64, torch.device("cpu"))
    Verifier(program, constants, changing).operations(program.operations)


def wrong_arity(roots: Iterable[Expr]) -> str | None:
    for node in walk(roots):
        if node.op in OPERATORS and len(node.args) != (arity := OPERATORS[node.op].arity):
            return f"{node.op} takes {arity} argument{'s' * (arity > 1)}, not {len(node.args)}"
    return None


class Verifier:
    """Checks the operations, and then the loops, that are made of one program."""

    def __init__(self, program: Program, constants: Constants, changing: Container[str]) -> None:
        self._constants, self._ranges = constants, Ranges(constants, changing)
        self._checked_definitions: set[Array] = set()
        self._sizes: dict[str, int] = {}
        for name, size in program.row_sizes.items():
            self._ranges.known[row_count(name)] = _SOME_ROWS, _SOME_ROWS
            self._sizes[name] = _SOME_ROWS * size

    def operations(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            counters = {ELEMENT: (0, operation.size - 1)}
            for node in walk(operation.expressions):
                if node.op == "solve" and (node.value.size != operation.size or operation.event):
                    raise InvalidProgram(f"{operation.title}: it solves a tree in part")
            stores = operation.rewritten(uncoupled).stores
            self.stores(operation.title, stores, counters, operation.when, operation.event)
            if not operation.serial:
                self._independent(operation)

    def stores(
        self,
        title: str,
        stores: Sequence[Store],
        counters: Mapping[Expr, Range],
        when: Expr,
        event: Expr | None = None,
    ) -> None:
        """Check the body of a loop whose ``counters`` run over the given ranges."""
        values = [when, *([event] if event else []), *(store.value for store in stores)]
        roots = [*values, *(store.target for store in stores)]
        if when.dtype is not DType.BOOL or any(
            x.array.role is not Role.TICK for x in loads([when])
        ):
            raise InvalidProgram(
                f"{title}: it runs when {when}, which is no condition on the clocks"
            )
        if event is not None and (event.op != "load" or event.dtype is not DType.EVENT):
            raise InvalidProgram(f"{title}: it runs on {event}, which is no load of events")
        for node in walk(roots):
            if node.op in OPERATORS and OPERATORS[node.op].c_form is None:
                raise InvalidProgram(
                    f"{title}: {node.op} takes whole arrays, so cannot be in a loop"
                )
        for load in loads(values):
            if load.array.role is Role.TOTAL:
                raise InvalidProgram(f"{title}: it reads the total {load.array.name}")
        for store in stores:
            if fault := _wrong_store(store):
                raise InvalidProgram(f"{title}: {store.array.name} {fault}")
        self.loads(title, roots, counters)
        for store in stores:  # the backward pass may index by what it finds on the tape
            if store.array.role is Role.TAPE and store.array.dtype is DType.INT:
                self._ranges.known[store.array] = self._ranges.of([store.value], counters)[
                    store.value
                ]

    def table(self, title: str, table: Array, size: int, greatest: int) -> None:
        """Check ``size`` indices that a kernel follows by itself."""
        entry, counters = table.at(ELEMENT), {ELEMENT: (0, size - 1)}
        self.loads(title, [entry], counters)
        low, high = self._ranges.of([entry], counters)[entry]
        if not 0 <= low <= high <= greatest:
            raise InvalidProgram(
                f"{title}: {table.name} spans {low} to {high}, not 0 to {greatest}"
            )

    def loads(self, title: str, roots: list[Expr], counters: Mapping[Expr, Range]) -> None:
        """Check that every index under ``roots`` lies within its array."""
        if fault := wrong_arity(roots):
            raise InvalidProgram(f"{title}: {fault}")
        places = loads(roots)
        for load in places:
            if load.index.dtype is not DType.INT:
                raise InvalidProgram(f"{title}: the index of {load} is no integer")
        ranges = self._ranges.of((load.index for load in places), counters)
        for load in places:
            array, (low, high) = load.array, ranges[load.index]
            size = (
                self._sizes.get((array.of or array).name, 0) if array.size is None else array.size
            )
            if not 0 <= low <= high < size:
                raise InvalidProgram(
                    f"{title}: {array.name} has {size} values, and is indexed from {low} to {high}"
                )
            if array.definition is not None and array not in self._checked_definitions:
                self._checked_definitions.add(array)
                if not array.definition.fixed:
                    raise InvalidProgram(f"{array.name} is defined by values that change")
                self.loads(array.name, [array.definition], {ELEMENT: (0, array.domain - 1)})

    def _independent(self, operation: Operation) -> None:
        reads = operation.reads if operation.size > 1 else []
        for store in operation.stores:
            for load in reads:
                if load.array is store.array and self._meet(operation, store.index, load.index):
                    raise InvalidProgram(
                        f"{operation.title}: one element reads {load} and another writes it, but "
                        "the operation is not serial"
                    )

    def _meet(self, operation: Operation, written: Expr, read: Expr) -> bool:
        """Whether two different elements can come to the same place."""
        if written is read and offset_of(written) is not None:
            return False
        ranges = self._ranges.of([written, read], {ELEMENT: (0, operation.size - 1)})
        if ranges[written][1] < ranges[read][0] or ranges[read][1] < ranges[written][0]:
            return False
        if not all(self._ranges.is_steady(load.array) for load in loads([written, read])):
            return True
        writes, reads = (
            self._constants.evaluate(index, operation.size)[0].expand(operation.size)
            for index in (written, read)
        )
        writers = torch.bincount(writes, minlength=int(reads.max()) + 1)[reads]
        return bool((writers > (writes == reads)).any())


def _wrong_store(store: Store) -> str | None:
    array = store.array
    given_back = array.name.kind in (Kind.BOUNDARY, Kind.GRADIENT, Kind.SCRATCH)
    if array.role in (Role.SHARED, Role.TICK) or (array.role is Role.TRIAL and not given_back):
        return "is constant, but is stored to"
    if array.role is Role.TOTAL and not store.adds:
        return "is a total, but is overwritten"
    if store.adds and array.dtype in (DType.BOOL, DType.EVENT):
        return "holds flags, but is added to"
    if (array.role is Role.SERIES) != (array.clock is not None):
        return "needs a clock if, and only if, it has a row for each step"
    return None
