"""Keep in float64 those parts of a float32 model that would lose more than their last digits."""

from collections.abc import Callable
from dataclasses import replace

import torch

from brainlearn.ir import (
    Array,
    Constants,
    DType,
    Evaluator,
    Expr,
    Operation,
    Program,
    convert,
    initial_values,
    jumps,
    loads,
    rebuild,
    transform,
    walk,
)
from brainlearn.lowering.float32.regrouping import gather_coefficients, is_rounded
from brainlearn.lowering.float32.slow_variables import Bounds, slow_variables

_WIDEST = 1e30  # leaves some room within float32's range for what a coefficient multiplies
_ELEMENTS_CHECKED = 1000


def for_float32(program: Program, bounds: Bounds) -> Program:
    constants = initial_values(program)
    slow = slow_variables(program, bounds, constants)

    def narrowed(roots: list[Expr]) -> list[Expr]:
        return gather_coefficients(_keep_exact(roots))

    def rewrite(operation: Operation) -> Operation:
        if _leaves_range(narrow := operation.rewritten(narrowed), program, constants):
            return _with_wide_variables(operation, operation.rewritten(_widened), _widened, slow)
        return _with_wide_variables(operation, narrow, narrowed, slow)

    return program.with_each(rewrite)


def _keep_exact(roots: list[Expr]) -> list[Expr]:
    """Widen sums with a time in them, decisions that follow from no float32 value, and softplus."""

    def rule(node: Expr) -> Expr:
        if node.op in ("add", "sub") and any(map(_is_time, node.args)):
            return _on_wide_operands(node)
        if jumps(node) and not any(map(is_rounded, walk([node]))):
            return _widened([node])[0]
        if _is_log_of_exp(node):  # whose inner part overflows float32 from 89 on
            return convert(_widened([node])[0], DType.REAL)
        return node

    return transform(roots, rule)


def _widened(roots: list[Expr]) -> list[Expr]:
    return transform(roots, _on_wide_operands)


def _with_wide_variables(
    operation: Operation,
    narrow: Operation,
    narrowed: Callable[[list[Expr]], list[Expr]],
    slow: frozenset[Array],
) -> Operation:
    """``narrow``, the operation in float32, with ``slow`` variables held and updated in float64."""

    def rule(node: Expr) -> Expr:
        if node.op == "load" and node.array in slow:
            return convert(_wide(node.array).at(node.index), DType.REAL)
        widens = node.op == "convert" and node.dtype is DType.WIDE
        return node.args[0].args[0] if widens and _is_narrowed(node.args[0]) else node

    def in_float64(node: Expr) -> Expr:
        if node.op == "load" and node.array in slow:
            return _wide(node.array).at(node.index)
        return node.args[0] if _is_narrowed(node) else _on_wide_operands(node)

    def widened(value: Expr) -> Expr:
        """What is only added may round, since that is small beside itself."""
        nodes, reached = walk([value]), set[Expr]()
        for node in nodes:
            if (node.op == "load" and node.array in slow) or not reached.isdisjoint(node.args):
                reached.add(node)
        sums = (node for node in nodes if node in reached and node.op in ("add", "sub"))
        added = [
            a for each in sums for a in each.args if a not in reached and a.dtype is DType.REAL
        ]
        # One that is also a factor, as a decay is, needs all its digits.
        others = (node for node in reached if node.op not in ("add", "sub"))
        added = [*{*added} - {arg for node in others for arg in node.args}]
        done = dict(zip(added, narrowed(added), strict=True))
        for node in walk([value], stop=done.__contains__):
            if node not in done:
                done[node] = in_float64(rebuild(node, (done[arg] for arg in node.args)))
        return done[value]

    stores = []
    for original, store in zip(operation.stores, narrow.stores, strict=True):
        if store.array in slow:
            value = store.value if store.adds else widened(original.value)
            store = replace(store, array=_wide(store.array), value=value)
        stores.append(store)
    return replace(narrow, stores=tuple(stores)).rewritten(lambda roots: transform(roots, rule))


def _wide(array: Array) -> Array:
    return replace(array, dtype=DType.WIDE)


def _is_narrowed(node: Expr) -> bool:
    return node.op == "convert" and node.dtype is DType.REAL and node.args[0].dtype is DType.WIDE


def _is_log_of_exp(node: Expr) -> bool:
    if node.op not in ("log", "log10", "log1p") or node.dtype is not DType.REAL:
        return False
    terms = walk(node.args, stop=lambda part: part.op not in ("add", "sub", "mul", "div"))
    return any(term.op in ("exp", "expm1", "cosh", "sinh") and not term.fixed for term in terms)


def _leaves_range(operation: Operation, program: Program, constants: Constants) -> bool:
    """Whether a coefficient, such as (10*pA)**4, shows that float32 cannot hold the operation."""
    coefficients = [
        arg
        for node in walk(operation.expressions, stop=lambda node: node.fixed)
        for arg, dtype in zip(node.args, node.operand_types, strict=True)
        if not node.fixed and dtype is DType.REAL and arg.fixed and arg.op != "load"
        if all(load.array.name in program.values for load in loads([arg]))
    ]
    size = min(operation.size, _ELEMENTS_CHECKED)
    values = Evaluator(coefficients, size, torch.float64, constants.device)(constants.reader({}))
    largest = (float(value.double().nan_to_num(0, 0, 0).abs().max()) for value in values)
    return any(each and not 1 / _WIDEST < each < _WIDEST for each in largest)


def _is_time(node: Expr) -> bool:
    if node.dtype is not DType.WIDE or node.fixed:
        return False
    passes_it_on = node.op in ("add", "sub", "where", "gate", "convert")
    return node.op == "load" or (passes_it_on and any(map(_is_time, node.args)))


def _on_wide_operands(node: Expr) -> Expr:
    if node.op in ("convert", "fraction", "fire"):
        return node
    pairs = zip(node.args, node.operand_types, strict=True)
    return rebuild(node, (convert(a, DType.WIDE) if to is DType.REAL else a for a, to in pairs))
