"""Forward mode: a Program that also carries the tangent of each array that one can reach.

A rule of the operator table is linear in its gradient, so it turns an argument's tangent into a
share of the result's. The tangents are therefore the exact transpose of the backward pass.
"""

from collections.abc import Collection, Container, Iterator
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from brainlearn.gradients.adjoint import in_order_of_events, varied_arrays
from brainlearn.gradients.derivative import influenced, shares_of
from brainlearn.ir import (
    ZERO,
    Array,
    DType,
    Expr,
    Input,
    InputKind,
    Kind,
    Name,
    Operation,
    Program,
    Role,
    Selection,
    Store,
    apply,
    arrays_of,
    convert,
    loads,
    row_count,
    solve,
    tick_array,
)


def tangent_name(name: Name) -> Name:
    return name.for_its(Kind.GRADIENT, "tangent")


def with_tangents(program: Program, moved: Collection[str]) -> Program:
    """A call must supply a tangent for each array that is ``moved``. The others' are zero.

    That of input spikes is a timed input. Of the records, only the tangents are kept.
    """
    tangents = _Tangents(program, moved)
    operations = [new for each in program.operations for new in tangents.operations(each)]
    state = (array for array in program.state if array in tangents.varied)
    trains = [array for array in tangents.varied if array.name.kind is Kind.TRAIN]
    return replace(
        program,
        operations=tuple(filter(_has_stores, map(_without_records, operations))),
        values=program.values | {tangent_name(each.name): np.zeros(len(each)) for each in state},
        inputs=(*program.inputs, *map(_as_timed_input, trains)),
        members={},
    )


def _has_stores(operation: Operation) -> bool:
    return bool(operation.stores)


def _without_records(operation: Operation) -> Operation:
    stores = (store for store in operation.stores if store.array.name.kind is not Kind.RECORD)
    return replace(operation, stores=tuple(stores))


def _as_timed_input(train: Array) -> Input:
    name = tangent_name(train.name)
    return Input(InputKind.TIMED, Selection(name, (name,), 0, 0), row_shape=(len(train),))


class _Tangents:
    def __init__(self, program: Program, moved: Collection[str]) -> None:
        @cache
        def constants(array: Array) -> frozenset[Array]:
            """An array if it moves, and those that move among what it is computed from."""
            if array.definition is None:
                return frozenset([array] * (array.name in moved and array.dtype.differentiable))
            parts = frozenset().union(*(constants(x.array) for x in loads([array.definition])))
            follows = array.definition in influenced([array.definition], parts)
            return parts | frozenset([array] * (follows and array.dtype.differentiable))

        wanted = frozenset().union(*map(constants, arrays_of(program.operations)))
        self.varied = varied_arrays(program.operations, wanted)
        self._array = cache(self._new_array)

    def _new_array(self, array: Array) -> Array:
        dtype = DType.REAL if array.dtype is DType.EVENT else array.dtype
        own = replace(array, name=tangent_name(array.name), dtype=dtype)
        if array.name.kind is Kind.TRAIN:
            return replace(own, size=None, role=Role.TRIAL, clock=None)
        if array.definition is not None:
            tangent = self._of([array.definition], self.varied)[array.definition]
            return replace(own, definition=convert(tangent, dtype))
        return replace(own, of=array) if array.size is None else own  # whose rows it has

    def _load(self, load: Expr) -> Expr:
        own = self._array(load.array)
        if load.array.name.kind is not Kind.TRAIN:
            return own.at(load.index)
        sample = tick_array(str(load.array.clock), "sample").at(0)
        row = apply("clip", sample, 0, row_count(own.name).at(0) - 1)
        return own.at(row * len(load.array) + load.index)

    def _of(self, roots: list[Expr], arrays: Container[Array]) -> dict[Expr, Expr]:
        """The tangent of each node that ``arrays`` move."""
        found: dict[Expr, Expr] = {}
        for node in influenced(roots, arrays):
            if node.op == "load":
                found[node] = self._load(node)
                continue
            total = reduce(Expr.__add__, shares_of(node, found))
            if node.op == "solve":  # whose shares are currents, which spread as any other
                total = solve(node.value, node.args[0], ZERO, total)
            found[node] = convert(total, DType.WIDE if node.dtype is DType.WIDE else DType.REAL)
        return found

    def _stores(self, operation: Operation, arrays: Container[Array]) -> Iterator[Store]:
        stores = [store for store in operation.stores if store.array in self.varied]
        found = self._of([store.value for store in stores], arrays)
        for store in stores:
            if store.value in found or not store.adds:
                value = found.get(store.value, ZERO)
                yield Store(self._array(store.array), store.index, value, store.adds)

    def operations(self, operation: Operation) -> list[Operation]:
        event = operation.event
        by_events = event is not None and event.array in self.varied
        if event is None or operation.serial:
            stores = (*operation.stores, *self._stores(operation, self.varied))
            together = replace(operation, stores=stores)
            return [in_order_of_events(together) if by_events else together]
        # The tangents go first, since they need the values that the pathway is about to change.
        triggered = self._stores(operation, self.varied - {event.array})
        # A synapse that is silent still passes on the tangent of its event.
        silent = self._stores(operation, {event.array} if by_events else ())
        added = tuple(replace(store, adds=True) for store in silent if store.value is not ZERO)
        return [
            replace(operation, stores=tuple(triggered)),
            replace(operation, stores=added, event=None),
            operation,
        ]
