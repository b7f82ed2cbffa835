"""Choose the loops for each operation: flat, a grid of rows and columns, or lists by source."""

from collections.abc import Iterable
from dataclasses import replace

from brainlearn.program.expr import ELEMENT, ROW, Expr, apply, offset_of, substitute
from brainlearn.program.hoist import derived
from brainlearn.program.loops import Loop, Step
from brainlearn.program.per_neuron import per_neuron
from brainlearn.program.products import Products
from brainlearn.program.program import Operation
from brainlearn.program.wiring import Wiring


class Layout:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._products = wiring, Products(wiring)

    def __call__(self, operations: Iterable[Operation]) -> tuple[Step, ...]:
        return tuple(step for operation in operations for step in self._steps(operation))

    def _steps(self, operation: Operation) -> list[Step]:
        operation = _replaced(operation, self._wiring.uniform(operation))
        steps: list[Step] = []
        if operation.event is None and not operation.serial:
            # Products go first, since the other stores may overwrite what they read.
            products = {store: self._products.of(operation, store) for store in operation.stores}
            steps = [step for found in products.values() for step in found or ()]
            rest = tuple(store for store in operation.stores if products[store] is None)
            once_each, operation = per_neuron(replace(operation, stores=rest), self._wiring)
            steps += once_each
        return [*steps, self._loop(operation)] if operation.stores else steps

    def _loop(self, operation: Operation) -> Loop:
        name, when, event = operation.name, operation.when, operation.event
        if event is not None and event.index.op == "constant":
            only_row = event.array.at(ROW + event.index)
            return Loop(name, when, operation.stores, operation.size, 1, only_row)
        grid = self._wiring.grid(operation)
        if grid and (event is None or offset_of(grid.indices.get(event.index, ELEMENT), ROW)):
            on_grid = _replaced(operation, {**grid.indices, ELEMENT: ROW * grid.columns + ELEMENT})
            return Loop(name, when, on_grid.stores, grid.columns, grid.rows, on_grid.event)
        if event is None:
            return Loop(name, when, operation.stores, operation.size)
        return self._lists(operation, event)

    def _lists(self, operation: Operation, event: Expr) -> Loop:
        name, size, sources = operation.name, operation.size, len(event.array)
        moves = {event.index: ROW}
        known = self._wiring.values(event.index, size)
        if known is None or bool((known.diff() < 0).any()):
            order = derived(f"{name}.order", apply("sort_order", event.index), size).at(ELEMENT)
            moves[ELEMENT] = order
            for load in operation.reads:
                steady = known is not None and self._wiring.is_steady(load.array)
                if steady and load.index is ELEMENT and load is not event.index:
                    in_order = load.array.at(order)
                    moves[load] = derived(f"{name}.{load.array.name}", in_order, size).at(ELEMENT)
        counted = apply("run_starts", event.index, sources)
        starts = derived(f"{name}.starts", counted, size, sources + 1)
        stores = _replaced(operation, moves).stores
        return Loop(name, operation.when, stores, size, sources, event.array.at(ROW), starts)


def _replaced(operation: Operation, replacements: dict[Expr, Expr]) -> Operation:
    return operation.rewritten(lambda roots: substitute(roots, replacements))
