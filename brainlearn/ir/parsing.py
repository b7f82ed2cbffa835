"""Turn the text of a formula into an expression. The text is never executed."""

import ast
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce

from brainlearn.ir.expr import Expr, apply, as_expr
from brainlearn.ir.operators import OPERATORS

_SYMBOLS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}


def call_operator(name: str, *args: Expr) -> Expr:
    if name not in OPERATORS:
        raise ValueError(f"unknown function '{name}'")
    return apply(name, *args)


@lru_cache(maxsize=1024)
def _syntax(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def parse(
    text: str, resolve: Callable[[str], Expr], call: Callable[..., Expr] = call_operator
) -> Expr:
    """Parse ``text``, with ``resolve(name)`` for names and ``call(name, *args)`` for functions."""

    def build(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return as_expr(value)
            case ast.Name(id=name):
                return resolve(name)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return call(name, *map(build, args))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return build(operand)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _SYMBOLS:
                return apply(_SYMBOLS[type(op)], build(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                return apply(_SYMBOLS[type(op)], build(left), build(right))
            case ast.BoolOp(op=op, values=values):
                return reduce(lambda a, b: apply(_SYMBOLS[type(op)], a, b), map(build, values))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _SYMBOLS:
                return apply(_SYMBOLS[type(op)], build(left), build(right))
        raise ValueError(f"'{ast.unparse(node)}' is not allowed in a formula")

    return build(_syntax(text))


def formula(text: str, names: Mapping[str, Expr | float]) -> Expr:
    """Parse a formula over the given names and the operator table."""

    def resolve(name: str) -> Expr:
        if name not in names:
            raise ValueError(f"unknown name '{name}' in '{text}'")
        return as_expr(names[name])

    return parse(text, resolve)
