"""Compute what depends on one end of a synapse once for each neuron, not for each synapse."""

from brainlearn.ir import (
    ELEMENT,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    Varies,
    loads,
    substitute,
    walk,
)
from brainlearn.lowering.loops.kinds import Loop
from brainlearn.lowering.wiring import Wiring, through

_CHEAP = {"load", "constant", "convert", "add", "sub", "mul", "neg", "where", "gate", "not"}


def per_neuron(operation: Operation, wiring: Wiring) -> tuple[list[Loop], Operation]:
    """Loops that fill scratch arrays, and the operation that reads those."""
    written = {store.array for store in operation.stores}
    loops: list[Loop] = []
    moved: dict[Expr, Expr] = {}
    for table, values in wiring.tables(operation).items():
        first = int(values.min())
        count = int(values.max()) - first + 1
        if 2 * count > operation.size:
            continue
        own = through(table, operation.expressions)
        for node in walk(operation.expressions, stop=own.__contains__):
            if node not in own or Varies.ELEMENT not in node.varies or node.dtype is DType.INT:
                continue
            costly = any(
                part.op not in _CHEAP for part in walk([node], stop=lambda part: part.op == "load")
            )
            if costly and written.isdisjoint(load.array for load in loads([node])):
                name = Name(operation.owner, f"per_neuron_{len(loops)}", Kind.SCRATCH)
                scratch = Array(name, count, node.dtype, Role.STATE)
                store = Store(scratch, ELEMENT, substitute([node], {table: ELEMENT + first})[0])
                loops.append(Loop(operation.action, operation.when, (store,), count))
                moved[node] = scratch.at(table - first)
    return loops, operation.rewritten(lambda roots: substitute(roots, moved))
