"""Keep in float64 those parts of a float32 model that would lose more than their last digits."""

import torch

from brainlearn.program.constants import Constants
from brainlearn.program.evaluate import Evaluator
from brainlearn.program.expr import DType, Expr, convert, loads, rebuild, transform, walk
from brainlearn.program.program import Operation

_WIDEST = 1e30  # leaves some room within float32's range for what a coefficient multiplies
_ELEMENTS_CHECKED = 1000
_STEPWISE = ("floor", "ceil", "trunc", "floordiv", "mod")


def jumps(node: Expr) -> bool:
    """Whether rounding an argument can change the result by far more than that."""
    return not node.dtype.differentiable or node.op in _STEPWISE


def keep_exact(roots: list[Expr]) -> list[Expr]:
    """Widen sums with a time in them, and decisions that follow from no float32 value."""

    def rule(node: Expr) -> Expr:
        if node.op in ("add", "sub") and any(map(_is_time, node.args)):
            return _on_wide_operands(node)
        if jumps(node) and not any(map(_is_rounded, walk([node]))):
            return widened([node])[0]
        return node

    return transform(roots, rule)


def widened(roots: list[Expr]) -> list[Expr]:
    return transform(roots, _on_wide_operands)


def leaves_range(operation: Operation, constants: Constants) -> bool:
    """Whether a coefficient, such as (10*pA)**4, shows that float32 cannot hold the operation."""
    coefficients = [
        arg
        for node in walk(operation.expressions, stop=lambda node: node.fixed)
        for arg, dtype in zip(node.args, node.operand_types, strict=True)
        if not node.fixed and dtype is DType.REAL and arg.fixed and arg.op != "load"
        if all(load.array.name in constants.stored for load in loads([arg]))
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


def _is_rounded(node: Expr) -> bool:
    return node.dtype is DType.REAL and node.op in ("load", "fraction")


def _on_wide_operands(node: Expr) -> Expr:
    if node.op in ("convert", "fraction", "fire"):
        return node
    pairs = zip(node.args, node.operand_types, strict=True)
    return rebuild(node, (convert(a, DType.WIDE) if to is DType.REAL else a for a, to in pairs))
