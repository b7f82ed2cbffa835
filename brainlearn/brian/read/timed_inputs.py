"""Make a TimedArray that is an input start with the call.

That concerns look-ups at an instant, such as ``t - 2*ms``. One at a duration, such as
``t % period`` or ``t - lastspike``, does not depend on when the call starts.
"""

import ast
from collections.abc import Collection, Container, Sequence
from typing import Any

from brian2 import second
from brian2.codegen.statements import Statement
from brian2.core.variables import ArrayVariable

from brainlearn.brian.read.catalogue import Catalogue, clock_of
from brainlearn.brian.read.runners import RunnerCode

_KEEP_AN_INSTANT = {"abs", "ceil", "clip", "floor", "int", "timestep"}


class Shifter(ast.NodeTransformer):
    """Subtracts the text ``start`` from the instants at which ``statements`` call ``inputs``."""

    def __init__(
        self,
        code: RunnerCode,
        statements: Sequence[Statement],
        catalogue: Catalogue,
        inputs: Collection[str],
        start: str,
    ) -> None:
        self.inputs, self._start = inputs, _tree(start)
        stored = _stored_instants(catalogue.codes) if inputs else None
        self._instants = _instants(code, statements, stored) if stored else set()

    def __call__(self, text: Any) -> str:
        return ast.unparse(self.visit(_tree(text))) if self._instants else str(text)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) in self.inputs and _balance(node.args[0], self._instants) > 0:
            node.args[0] = ast.BinOp(node.args[0], ast.Sub(), self._start)
        return node


def _tree(text: Any) -> ast.expr:
    return ast.parse(str(text).strip(), mode="eval").body


def _stored_instants(codes: Sequence[RunnerCode]) -> set[int]:
    """The ids of the variables that count time, and of the times that code copies from those."""
    arrays = [v for code in codes for v in code.variables.values() if isinstance(v, ArrayVariable)]
    times = {id(each) for each in arrays if each.dim == second.dim}
    found = {
        id(each)
        for each in arrays
        if each.name in ("lastspike", "lastupdate") or (clock_of(each) and each.name != "dt")
    }
    for code in [*codes, *codes]:  # a time may be copied from one that is set later in a step
        names = _instants(code, [*code.scalar, *code.vector], found)
        found |= times & {id(code.variables.get(name)) for name in names}
    return found


def _instants(
    code: RunnerCode, statements: Sequence[Statement], stored: Container[int]
) -> set[str]:
    names = {name for name, variable in code.variables.items() if id(variable) in stored}
    for statement in statements:
        if _balance(_tree(statement.expr), names) > 0:
            names.add(statement.var)
    return names


def _balance(node: ast.expr, instants: Container[str]) -> int:
    """How many more instants an expression adds than it subtracts."""
    match node:
        case ast.Name(name):
            return name in instants
        case ast.UnaryOp(ast.USub(), operand):
            return -_balance(operand, instants)
        case ast.BinOp(left, ast.Mult(), right):
            return _balance(left, instants) * _sign(right) + _balance(right, instants) * _sign(left)
        case ast.BinOp(left, ast.Add(), right):
            return _balance(left, instants) + _balance(right, instants)
        case ast.BinOp(left, ast.Sub(), right):
            return _balance(left, instants) - _balance(right, instants)
        case ast.BinOp(left, ast.Div() | ast.FloorDiv(), _):
            return _balance(left, instants)
        case ast.Call(ast.Name(name), [first, *_]) if name in _KEEP_AN_INSTANT:
            return _balance(first, instants)
    return 0


def _sign(factor: ast.expr) -> int:
    """As it is written. SymPy turns ``t - 3*x`` into ``-3*x + t``."""
    match factor:
        case ast.UnaryOp(ast.USub(), operand):
            return -_sign(operand)
        case ast.BinOp(left, ast.Mult() | ast.Div(), right):
            return _sign(left) * _sign(right)
    return 1
