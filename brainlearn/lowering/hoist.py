"""Move what does not depend on the state out of the time loop, where it is computed in float64."""

from dataclasses import replace
from functools import reduce

from brainlearn.ir import (
    ELEMENT,
    ONE,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Program,
    Role,
    Varies,
    apply,
    convert,
    derived,
    loads,
    offset_of,
    rebuild,
    transform,
    walk,
)

_LARGE_ARRAY = 1000


def hoist_coefficients(program: Program, single_precision: bool) -> Program:
    return program.with_each(_Hoister(single_precision).operation)


def multiply_out_powers(program: Program) -> Program:
    """Write small whole powers of the state as products, as compilers do for Brian2."""

    def rule(node: Expr) -> Expr:
        if node.op == "pow" and not node.fixed and node.args[0].dtype.differentiable:
            for power in range(3, 9):
                if node.args[1].equals(power):
                    return reduce(Expr.__mul__, [node.args[0]] * power)
        return node

    return program.with_each(lambda each: each.rewritten(lambda roots: transform(roots, rule)))


def _scaled_array(node: Expr) -> tuple[Expr, Expr] | None:
    """A value such as ``w*mV/tau`` as the load that differs between elements, and its factor."""
    if node.op == "load":
        return (node, ONE) if node.dtype is DType.WIDE else None
    varying = [arg for arg in node.args if Varies.ELEMENT in arg.varies]
    if node.op not in ("mul", "div", "neg", "convert") or len(varying) != 1:
        return None
    if (node.op == "div" and varying[0] is node.args[1]) or not node.dtype.differentiable:
        return None
    if (inner := _scaled_array(varying[0])) is None:
        return None
    factors = (inner[1] if arg is varying[0] else arg for arg in node.args)
    return inner[0], inner[1] if node.op == "convert" else rebuild(node, factors)


class _Hoister:
    def __init__(self, single_precision: bool) -> None:
        self._single_precision = single_precision
        self._arrays: dict[tuple[Expr, int], Array] = {}

    def operation(self, operation: Operation) -> Operation:
        def hoistable(node: Expr) -> bool:
            if not node.fixed or Varies.TRIAL not in node.varies:
                return node.fixed
            # A per-trial value of each neuron must not become one of each synapse.
            return all(
                Varies.ELEMENT not in load.index.varies or offset_of(load.index)
                for load in loads([node])
            )

        def operand(node: Expr, dtype: DType) -> Expr:
            if node.op == "convert" and node.fixed and node.dtype is dtype is DType.REAL:
                node = node.args[0]
            if node.op == "convert" and node.args[0].equals(0) and dtype.differentiable:
                return node.args[0]  # by which later passes know a choice for a guard
            if node.op == "load" and node.array.role in (Role.SHARED, Role.TRIAL):
                index = operand(node.index, DType.INT)
                return self._constant(node.array, index, dtype)
            if not hoistable(node):
                return done[node]
            if not loads([node]) and (node.op == "constant" or offset_of(node)):
                return node
            return self._computed(node, dtype, operation.size)

        done: dict[Expr, Expr] = {}
        for node in walk(operation.expressions, stop=hoistable):
            if not hoistable(node):
                done[node] = rebuild(node, map(operand, node.args, node.operand_types))
        types = [dtype for store in operation.stores for dtype in (DType.INT, store.array.dtype)]
        return operation.rewritten(lambda roots: list(map(operand, roots, [*types, DType.EVENT])))

    @staticmethod
    def _constant(array: Array, index: Expr, dtype: DType) -> Expr:
        if array.dtype is DType.BOOL:  # kernels keep their own booleans as bits
            return apply("ne", replace(array, dtype=DType.INT).at(index), 0)
        if array.dtype is DType.WIDE and dtype is DType.REAL:
            array = replace(array, dtype=DType.REAL)
        return array.at(index)

    def _computed(self, node: Expr, dtype: DType, size: int) -> Expr:
        stored = DType.INT if dtype in (DType.BOOL, DType.INT) else dtype
        stored = DType.REAL if stored is DType.EVENT else stored
        if (
            self._single_precision
            and dtype is DType.REAL
            and size > _LARGE_ARRAY
            and (scaled := _scaled_array(node))
        ):
            # One product loses nothing in float32, and spares several passes over the weights.
            node = self._constant(scaled[0].array, scaled[0].index, dtype) * scaled[1]
        definition = convert(convert(node, DType.BOOL) if dtype is DType.BOOL else node, stored)
        key = definition, size if Varies.ELEMENT in node.varies else 1
        if key not in self._arrays:
            self._arrays[key] = derived(
                Name("", f"coefficient_{len(self._arrays)}", Kind.COEFFICIENT), definition, size
            )
        value = self._arrays[key].at(ELEMENT if Varies.ELEMENT in node.varies else 0)
        return apply("ne", value, 0) if dtype is DType.BOOL else value
