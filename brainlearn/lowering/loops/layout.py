"""Choose the loops for each operation: flat, a grid of rows and columns, or lists by source."""

from collections.abc import Iterable
from dataclasses import replace

from brainlearn.ir import (
    ELEMENT,
    ROW,
    Array,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    apply,
    derived,
    offset_of,
    substitute,
)
from brainlearn.lowering.loops.kinds import Loop, LoopOrProduct
from brainlearn.lowering.loops.per_neuron import per_neuron
from brainlearn.lowering.loops.products import Products
from brainlearn.lowering.wiring import Wiring


class Layout:
    """Lays out the operations of one plan, those of the forward pass first."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._products = wiring, Products(wiring)
        self._listed: set[Array] = set()  # the parts of the tape that are in a list's order

    def __call__(self, operations: Iterable[Operation]) -> tuple[LoopOrProduct, ...]:
        return tuple(loop for operation in operations for loop in self._loops(operation))

    def _loops(self, operation: Operation) -> list[LoopOrProduct]:
        operation = _replaced(operation, self._wiring.uniform(operation))
        loops: list[LoopOrProduct] = []
        if operation.event is None and not operation.serial:
            # Products go first, since the other stores may overwrite what they read.
            products = {store: self._products.of(operation, store) for store in operation.stores}
            loops = [loop for found in products.values() for loop in found or ()]
            rest = tuple(store for store in operation.stores if products[store] is None)
            once_each, operation = per_neuron(replace(operation, stores=rest), self._wiring)
            loops += once_each
        return [*loops, self._loop(operation)] if operation.stores else loops

    def _loop(self, operation: Operation) -> Loop:
        action, when, event = operation.action, operation.when, operation.event
        if event is not None and event.index.op == "constant":
            only_row = event.array.at(ROW + event.index)
            return Loop(action, when, operation.stores, operation.size, 1, only_row)
        grid = self._wiring.grid(operation)
        if grid and (event is None or offset_of(grid.indices.get(event.index, ELEMENT), ROW)):
            on_grid = _replaced(operation, {**grid.indices, ELEMENT: ROW * grid.columns + ELEMENT})
            return Loop(action, when, on_grid.stores, grid.columns, grid.rows, on_grid.event)
        if event is None:
            return Loop(action, when, operation.stores, operation.size)
        return self._lists(operation, event)

    def _lists(self, operation: Operation, event: Expr) -> Loop:
        size, sources = operation.size, len(event.array)
        known = self._wiring.values(event.index, size)
        if known is None or bool((known.diff() < 0).any()):
            stores = self._sorted_stores(operation, event, steady=known is not None)
        else:
            stores = _replaced(operation, {event.index: ROW}).stores
        starts = derived(
            Name(operation.owner, "starts", Kind.COEFFICIENT),
            apply("run_starts", event.index, sources),
            size,
            sources + 1,
        )
        by_row = event.array.at(ROW)
        return Loop(operation.action, operation.when, stores, size, sources, by_row, starts)

    def _sorted_stores(self, operation: Operation, event: Expr, steady: bool) -> tuple[Store, ...]:
        """The stores with ELEMENT counting in order of source, as the lists do."""
        order = derived(
            Name(operation.owner, "order", Kind.COEFFICIENT),
            apply("sort_order", event.index),
            operation.size,
        ).at(ELEMENT)
        # Only this pathway's own lists read these back, so an event's values can lie together.
        self._listed.update(s.array for s in operation.stores if s.array.role is Role.TAPE)
        moves = {event.index: ROW, ELEMENT: order}
        for load in operation.reads:
            array = load.array
            if array in self._listed:
                moves[load] = load
            elif steady and self._wiring.is_steady(array) and load.index is ELEMENT:
                in_order = derived(
                    array.name.for_its(Kind.COEFFICIENT, "sorted"), array.at(order), operation.size
                )
                moves.setdefault(load, in_order.at(ELEMENT))
        return tuple(
            replace(store, index=ELEMENT) if store.array in self._listed else store
            for store in _replaced(operation, moves).stores
        )


def _replaced(operation: Operation, replacements: dict[Expr, Expr]) -> Operation:
    return operation.rewritten(lambda roots: substitute(roots, replacements))
