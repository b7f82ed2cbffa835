"""Merge elementwise operations, so that one pass over the state does the work of several."""

from collections.abc import Iterable
from dataclasses import replace

from brainlearn.ir import Array, Expr, Operation, Role, Store, convert, offset_of, substitute


def fuse(operations: Iterable[Operation]) -> list[Operation]:
    """Move each operation up past those that it commutes with, into one that shares its data."""
    fused: list[Operation] = []
    for operation in map(_without_needless_event, operations):
        for position in reversed(range(len(fused))):
            if _can_merge(fused[position], operation):
                fused[position] = _merge(fused[position], operation)
                break
            if _contested(fused[position], operation):
                fused.append(operation)
                break
        else:
            fused.append(operation)
    return fused


def _without_needless_event(operation: Operation) -> Operation:
    """With one synapse for each source, a pass over all of them beats a search for events."""
    if operation.event is not None and offset_of(operation.event.index):
        return replace(operation, event=None)
    return operation


def _places(operation: Operation) -> list[Expr]:
    return [*operation.reads, *(store.target for store in operation.stores)]


def _contested(first: Operation, second: Operation) -> frozenset[Array]:
    return first.footprint.conflicts(second.footprint)


def _elementwise(operation: Operation) -> bool:
    return operation.event is None and all(
        offset_of(store.index) and not store.adds for store in operation.stores
    )


def _can_merge(first: Operation, second: Operation) -> bool:
    if (first.size, first.when) != (second.size, second.when):
        return False
    if not (_elementwise(first) and _elementwise(second)):
        return False
    contested, places = _contested(first, second), {*_places(first), *_places(second)}
    return bool(contested) and all(
        sum(place.array == array for place in places) == 1 for array in contested
    )


def _merge(first: Operation, second: Operation) -> Operation:
    written = {
        store.target: convert(store.value, store.array.dtype)
        for store in first.stores
        if store.array.role is Role.STATE
    }
    second = second.rewritten(lambda roots: substitute(roots, written))
    stores: dict[Expr, Store] = {store.target: store for store in (*first.stores, *second.stores)}
    return replace(first, stores=tuple(stores.values()))
