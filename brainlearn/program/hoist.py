"""Move what does not depend on the state out of the time loop, where it is computed in float64."""

from dataclasses import replace
from functools import reduce

from brainlearn.program.constants import Constants
from brainlearn.program.expr import (
    ELEMENT,
    ONE,
    ZERO,
    Array,
    DType,
    Expr,
    Role,
    Varies,
    apply,
    convert,
    loads,
    offset_of,
    rebuild,
    transform,
    walk,
)
from brainlearn.program.precision import (
    is_rounded,
    keep_exact,
    leaves_range,
    widened,
    with_wide_variables,
)
from brainlearn.program.probe import initial_values
from brainlearn.program.program import Operation, Program
from brainlearn.program.slow_variables import Ranges, slow_variables

_LARGE_ARRAY = 1000


def prepare(program: Program, single_precision: bool, ranges: Ranges) -> Program:
    """The program that the back ends run. In float64 it rounds as Brian2's abstract code does."""
    operations = tuple(operation.rewritten(_multiply_out) for operation in program.operations)
    if single_precision:
        constants = initial_values(program)
        slow = slow_variables(program, ranges, constants)
        operations = tuple(_for_float32(each, program, constants, slow) for each in operations)
    hoister = _Hoister(single_precision)
    return replace(program, operations=tuple(map(hoister.operation, operations)))


def _for_float32(
    operation: Operation, program: Program, constants: Constants, slow: frozenset[Array]
) -> Operation:
    narrow = operation.rewritten(keep_exact).rewritten(gather_coefficients)
    if leaves_range(narrow, program, constants):
        narrow = operation.rewritten(widened)
    return with_wide_variables(operation, narrow, slow)


def _multiply_out(roots: list[Expr]) -> list[Expr]:
    """Write small whole powers of the state as products, as compilers do for Brian2."""

    def rule(node: Expr) -> Expr:
        if node.op == "pow" and not node.fixed and node.args[0].dtype.differentiable:
            for power in range(3, 9):
                if node.args[1].equals(power):
                    return reduce(Expr.__mul__, [node.args[0]] * power)
        return node

    return transform(roots, rule)


def gather_coefficients(roots: list[Expr]) -> list[Expr]:
    """Regroup products and sums so that their constants meet, and can be hoisted together.

    Besides saving divisions, this keeps products such as (1 pF)**4 out of float32.
    """

    def regroup(node: Expr) -> Expr:
        if node.op == "exp" and node.dtype is DType.WIDE and not node.fixed:
            if any(map(is_rounded, walk([node]))):
                return node  # it has been widened on purpose
            # A difference of times needs float64, but the decay over it does not.
            power = node.args[0]
            if power.op == "div" and power.args[1].fixed:
                power = power.args[0] * (ONE / power.args[1])
            return apply("exp", convert(power, DType.REAL))
        if node.dtype is not DType.REAL or node.fixed:
            return node
        if node.op in ("mul", "div", "neg"):
            return _product(node)
        return _sum(node) if node.op in ("add", "sub") else node

    return transform(roots, regroup)


def _split(node: Expr) -> tuple[Expr, Expr]:
    """A regrouped node as its constant factor and the rest."""
    if node.fixed:
        return node, ONE
    if node.op == "mul" and node.args[0].fixed and node.dtype is DType.REAL:
        return node.args[0], node.args[1]
    return ONE, node


def _product(node: Expr) -> Expr:
    if node.op == "neg":
        factor, rest = _split(node.args[0])
        return -factor * rest
    (factor, rest), (other_factor, other_rest) = map(_split, node.args)
    if node.op == "div" and not node.args[1].fixed:
        # The divisor keeps its factor, which may be what holds it within float32's range.
        return node if rest is ONE else factor * (rest / node.args[1])
    if ONE not in (rest, other_rest) and ONE not in (factor, other_factor):
        return factor * (rest * node.args[1])
    return apply(node.op, factor, other_factor) * (rest * other_rest)


def _sum(node: Expr) -> Expr:
    factors: dict[Expr, Expr] = {}
    count = 0
    pending = [(node, False)]
    while pending:
        term, negated = pending.pop()
        if term.op in ("add", "sub") and term.dtype is DType.REAL and not term.fixed:
            pending += [(term.args[1], negated != (term.op == "sub")), (term.args[0], negated)]
            continue
        factor, rest = _split(term)
        factors[rest] = factors.get(rest, ZERO) + (-factor if negated else factor)
        if (count := count + 1) > 64:
            return node
    if len(factors) == count:
        return node
    return reduce(Expr.__add__, (factor * rest for rest, factor in factors.items()))


def derived(name: str, definition: Expr, domain: int, size: int | None = None) -> Array:
    """An array that is computed before the run, by default with one value for each element."""
    role = Role.TRIAL if Varies.TRIAL in definition.varies else Role.SHARED
    domain = domain if Varies.ELEMENT in definition.varies else 1
    size = domain if size is None else size
    return Array(name, size, definition.dtype, role, definition=definition, domain=domain)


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
            self._arrays[key] = derived(f"coefficient_{len(self._arrays)}", definition, size)
        value = self._arrays[key].at(ELEMENT if Varies.ELEMENT in node.varies else 0)
        return apply("ne", value, 0) if dtype is DType.BOOL else value
