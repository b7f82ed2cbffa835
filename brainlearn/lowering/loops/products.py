"""Find the matrix products in sums over synapses.

Their weights can be read once for many trials. The gradient to presynaptic spikes is one.
"""

from functools import reduce

from brainlearn.ir import (
    ELEMENT,
    ONE,
    PANEL,
    ROW,
    ZERO,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    Varies,
    apply,
    convert,
    derived,
    offset_of,
    substitute,
    walk,
)
from brainlearn.lowering.loops.kinds import Loop, LoopOrProduct, Product, Span
from brainlearn.lowering.wiring import Wiring, is_table, through

# A factor, and whether it is a condition: one that is false gives zero even beside a NaN.
Factor = tuple[Expr, bool]


def terms_of(value: Expr) -> list[Expr]:
    return [term for arg in value.args for term in terms_of(arg)] if value.op == "add" else [value]


def factors_of(value: Expr) -> list[Factor]:
    if value.op == "mul":
        return factors_of(value.args[0]) + factors_of(value.args[1])
    if value.op == "div":
        return [*factors_of(value.args[0]), (ONE / value.args[1], False)]
    if value.op == "neg":
        return [*factors_of(value.args[0]), (-ONE, False)]
    if value.op == "where" and value.args[2].equals(0):
        return [*factors_of(value.args[1]), (value.args[0], True)]
    if value.op == "convert" and value.dtype.differentiable:
        return factors_of(value.args[0])
    return [(value, False)]


def multiply(factors: list[Factor]) -> Expr:
    value = reduce(Expr.__mul__, (each for each, condition in factors if not condition), ONE)
    for each, condition in factors:
        value = apply("where", each, value, 0) if condition else value
    return value


def _separate(term: Expr, output: Expr) -> tuple[Expr, list[list[Factor]]] | None:
    """A term's input table, and its factors: those of the input, the output and the matrix."""
    for table in filter(is_table, walk([term])):
        if table is output:
            continue
        sides: list[list[Factor]] = [[], [], []]
        factors = factors_of(term)
        ends = [through(end, [each for each, _ in factors]) for end in (table, output)]
        for factor in factors:
            sides[next((n for n, end in enumerate(ends) if factor[0] in end), 2)].append(factor)
        if all(each.varies is Varies.ELEMENT for each, _ in sides[2]) and any(
            Varies.ELEMENT in each.varies for each, _ in sides[0]
        ):
            return table, sides
    return None


class Products:
    """Turns stores into products, naming the arrays that they need."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._count = wiring, 0

    def of(self, operation: Operation, store: Store) -> list[LoopOrProduct] | None:
        """The loops that carry out ``store``, or None if it is no sum of products."""
        if not store.adds or not is_table(store.index):
            return None
        separated = [_separate(term, store.index) for term in terms_of(store.value)]
        if not all(each and self._wiring.is_steady(each[0].array) for each in separated):
            return None
        return [
            loop
            for each in filter(None, separated)
            for loop in self._loops(operation, store, *each)
        ]

    def _name(self, label: str, kind: Kind) -> Name:
        self._count += 1
        return Name("", label, kind, f"product {self._count}")

    def _range(self, table: Expr, size: int, whole: int | None = None) -> tuple[int, int]:
        values = self._wiring.values(table, size)
        if values is None:
            return 0, whole or 0
        return int(values.min()), int(values.max() - values.min()) + 1

    def _loops(
        self, operation: Operation, store: Store, table: Expr, sides: list[list[Factor]]
    ) -> list[LoopOrProduct]:
        def loop(size: int, *stores: Store) -> Loop:
            return Loop(operation.action, operation.when, stores, size)

        def scratch(size: int) -> Span:
            return Span(
                Array(self._name("scratch", Kind.SCRATCH), size, DType.REAL, Role.STATE), 0, size
            )

        first_input, inputs = self._range(table, operation.size)
        first_output, outputs = self._range(store.index, operation.size, store.array.size)
        weights = multiply(sides[2] or [(apply("ge", ELEMENT, 0), False)])
        matrix = self._matrix(
            operation, weights, store.index, table, (first_output, outputs), (first_input, inputs)
        )
        before: list[LoopOrProduct] = []
        after: list[LoopOrProduct] = []
        (value,) = substitute([multiply(sides[0])], {table: ELEMENT + first_input})
        if is_plain(value) and (offset := offset_of(value.index)) and offset.op == "constant":
            source = Span(value.array, offset.value, inputs)
        else:
            source = scratch(inputs)
            before.append(loop(inputs, Store(source.array, ELEMENT, value)))
        if is_plain(store.target) and not sides[1] and store.array != source.array:
            sink = Span(store.array, first_output, outputs)
        else:
            sink, index = scratch(outputs), ELEMENT + first_output
            factors = [(substitute([each], {store.index: index})[0], c) for each, c in sides[1]]
            if len(matrix) > 1:  # a factor such as 1/N_incoming is infinite where no synapse ends
                starts = matrix[1]
                factors.append((apply("ne", starts.at(ELEMENT), starts.at(ELEMENT + 1)), True))
            value = multiply([(sink.array.at(ELEMENT), False), *factors])
            before.append(loop(outputs, Store(sink.array, ELEMENT, ZERO)))
            after.append(loop(outputs, Store(store.array, index, value, adds=True)))

        return [*before, Product(operation.action, operation.when, sink, source, *matrix), *after]

    def _matrix(
        self,
        operation: Operation,
        weights: Expr,
        rows: Expr,
        columns: Expr,
        outputs: tuple[int, int],
        inputs: tuple[int, int],
    ) -> list[Array]:
        def array(label: str, definition: Expr, size: int = operation.size) -> Array:
            return derived(self._name(label, Kind.COEFFICIENT), definition, operation.size, size)

        weights, grid = convert(weights, DType.REAL), self._wiring.grid(operation)
        dense = grid and outputs[1] * inputs[1] == operation.size
        if grid and dense and {rows, columns} <= grid.indices.keys():
            by_rows = offset_of(grid.indices[rows], ROW) is not None
            if by_rows != (offset_of(grid.indices[columns], ROW) is not None):
                size = -(-outputs[1] // PANEL) * PANEL * inputs[1]
                return [array("panels", apply("panels", weights, outputs[1], by_rows), size)]
        order = array("order", apply("sort_order", rows)).at(ELEMENT)
        ordered = substitute([weights, columns - inputs[0]], {ELEMENT: order})
        starts = apply("run_starts", rows - outputs[0], outputs[1])
        return [
            array("values", ordered[0]),
            array("starts", starts, outputs[1] + 1),
            array("columns", ordered[1]),
        ]


def is_plain(node: Expr) -> bool:
    return node.op == "load" and node.array.role is Role.STATE and node.dtype is DType.REAL
