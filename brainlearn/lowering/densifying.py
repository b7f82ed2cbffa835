"""Fill the gaps of a fairly dense pathway with zero weights, so that its rows vectorise.

A convolution has its kernel filled instead.
"""

from dataclasses import replace

from brainlearn.gradients import fixed_weight
from brainlearn.ir import (
    ELEMENT,
    ROW,
    ConvolvingPathway,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Store,
    apply,
    convert,
    derived,
    offset_of,
)
from brainlearn.lowering.arranging import through_kernel
from brainlearn.lowering.wiring import Wiring

# A vector of weights costs about as much to add as one or two scattered ones.
_MOST_PLACES_PER_SYNAPSE = 8


def densify(operation: Operation, wiring: Wiring) -> Operation:
    if isinstance(operation, ConvolvingPathway) and (tied := through_kernel(operation, wiring)):
        return tied
    event, target = operation.event, operation.stores[0].index
    if event is None or any(store.index is not target for store in operation.stores):
        return operation
    weights = [fixed_weight(store, event) for store in operation.stores]
    sources, targets = (wiring.values(table, operation.size) for table in (event.index, target))
    if not all(weights) or sources is None or targets is None:
        return operation
    first_row, first_column = int(sources.min()), int(targets.min())
    columns = int(targets.max()) - first_column + 1
    size = (int(sources.max()) - first_row + 1) * columns
    if size > min(_MOST_PLACES_PER_SYNAPSE * operation.size, 2**31 - 1):
        return operation
    grid = wiring.grid(operation)
    if grid and offset_of(grid.indices.get(event.index, ELEMENT), ROW) and target in grid.indices:
        return operation
    if len(((sources - first_row) * columns + targets).unique()) < operation.size:
        return operation  # repeated synapses must be added one by one to round as in Brian2

    def array(label: str, definition: Expr, domain: int) -> Expr:
        return derived(Name(operation.owner, label, Kind.COEFFICIENT), definition, domain, size).at(
            ELEMENT
        )

    places = (event.index - first_row) * columns + (target - first_column)
    places = derived(Name(operation.owner, "places", Kind.COEFFICIENT), places, operation.size).at(
        ELEMENT
    )
    row = array("row", apply("floordiv", ELEMENT, columns) + first_row, size)
    column = array("column", apply("mod", ELEMENT, columns) + first_column, size)
    stores: list[Store] = []
    for store, (weight, guard) in zip(operation.stores, filter(None, weights), strict=True):
        filled = apply("spread", convert(weight, DType.REAL), places, size)
        value = array(f"weights_{len(stores)}", filled, operation.size)
        if guard is not None:
            value = apply("where", guard.array.at(column), value, 0)
        value = apply(store.value.op, event.array.at(row), value, 0)
        stores.append(Store(store.array, column, value, adds=True))
    return replace(operation, size=size, stores=tuple(stores), event=event.array.at(row))
