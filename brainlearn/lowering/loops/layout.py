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
    extent_of,
    offset_of,
    place_and_shift,
    substitute,
)
from brainlearn.lowering.loops.convolutions import Convolutions
from brainlearn.lowering.loops.kinds import Loop, LoopOrProduct
from brainlearn.lowering.loops.per_neuron import per_neuron
from brainlearn.lowering.loops.products import Products
from brainlearn.lowering.loops.solves import Solves
from brainlearn.lowering.wiring import Wiring


class Layout:
    """Lays out the operations of one plan, those of the forward pass first.

    ``by_source`` keeps a source's synapses together whatever their delays, which suits a cache.
    """

    def __init__(self, wiring: Wiring, by_source: bool) -> None:
        self._wiring, self._products, self._by_source = wiring, Products(wiring), by_source
        self._solves = Solves()
        self._convolutions = Convolutions(wiring) if by_source else None  # on the CPU
        self._listed: set[Array] = set()  # the parts of the tape that are in a list's order

    def __call__(self, operations: Iterable[Operation]) -> tuple[LoopOrProduct, ...]:
        return tuple(loop for operation in operations for loop in self._loops(operation))

    def _loops(self, operation: Operation) -> list[LoopOrProduct]:
        if not operation.stores:
            return []
        if parts := self._solves.split(operation):
            return [*self._loops(parts[0]), *parts[1], *self._loops(parts[2])]
        if self._convolutions and (convolved := self._convolutions.of(operation)):
            return convolved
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
        grid = None if operation.entangled else self._wiring.grid(operation)
        if grid and (event is None or offset_of(grid.indices.get(event.index, ELEMENT), ROW)):
            on_grid = _replaced(operation, {**grid.indices, ELEMENT: ROW * grid.columns + ELEMENT})
            return Loop(action, when, on_grid.stores, grid.columns, grid.rows, on_grid.event)
        if event is None:
            return Loop(action, when, operation.stores, operation.size)
        return self._lists(operation, event)

    def _lists(self, operation: Operation, event: Expr) -> Loop:
        (place, shift), (steps, sources) = place_and_shift(event), extent_of(event)
        size, rows, list_of_row = operation.size, steps * sources, ROW
        if steps > 1 and self._by_source:
            list_of_row = apply("mod", ROW, sources) * steps + apply("floordiv", ROW, sources)
        (key,) = substitute([list_of_row], {ROW: place})
        known = self._wiring.values(place, size)
        if known is None or key is not place or bool((known.diff() < 0).any()):
            stores = self._sorted_stores(operation, place, key, steady=known is not None)
        else:
            stores = _replaced(operation, {place: ROW}).stores
        name = Name(operation.owner, "starts", Kind.COEFFICIENT)
        starts = derived(name, apply("run_starts", key, rows), size, rows + 1)
        by_row = event.array.at(ROW + shift)
        lists = rows if known is None else int(known.max() - known.min()) + 1
        action, when = operation.action, operation.when
        return Loop(action, when, stores, size, rows, by_row, starts, list_of_row, lists)

    def _sorted_stores(
        self, operation: Operation, place: Expr, key: Expr, steady: bool
    ) -> tuple[Store, ...]:
        """The stores with ELEMENT counting in the order of the lists."""
        order = derived(
            Name(operation.owner, "order", Kind.COEFFICIENT),
            apply("sort_order", key),
            operation.size,
        ).at(ELEMENT)
        # Only this pathway's own lists read these back, so an event's values can lie together.
        self._listed.update(s.array for s in operation.stores if s.array.role is Role.TAPE)
        moves = {place: ROW, ELEMENT: order}
        for load in operation.reads:
            array = load.array
            if array in self._listed:
                moves[load] = load
            elif steady and array.role is Role.SHARED and load.index is ELEMENT:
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
