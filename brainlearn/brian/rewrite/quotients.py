"""Rewrite quotients such as x/(exp(x) - 1) with exprel, which has no 0/0 at x = 0."""

import ast
from collections.abc import Iterator, Mapping
from functools import partial, reduce

import numpy as np
import sympy
from brian2.core.namespace import DEFAULT_UNITS
from brian2.core.variables import Subexpression, Variable

_ARITHMETIC = {
    ast.Add: sympy.Add,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: sympy.Mul,
    ast.Div: lambda a, b: a / b,
}
_SMALL_POWERS = {repr(kind(n)): n for n in (-4, -3, -2, -1, 2, 3, 4) for kind in (int, float)}
_EXPONENTIALS = frozenset({"exp", "expm1", "e"})


def syntax_of(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def without_poles(text: str, variables: Mapping[str, Variable], spared: str | None = None) -> str:
    """``text``, with exprel wherever a numerator is provably proportional to the exponent.

    Factors that hold the name ``spared`` stay where they are.
    """
    rewriter = _Rewriter(variables, spared)
    rewritten = rewriter.visit(_Inliner(variables).visit(syntax_of(text)))
    return ast.unparse(rewritten) if rewriter.changed else text


def inlined(text: str, variables: Mapping[str, Variable]) -> str:
    """``text``, with the definitions of its real-valued subexpressions in their place."""
    return ast.unparse(_Inliner(variables).visit(syntax_of(text)))


def _names(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


class _Inliner(ast.NodeTransformer):
    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._variables = variables

    def visit_Name(self, node: ast.Name) -> ast.expr:
        variable = self._variables.get(node.id)
        if isinstance(variable, Subexpression) and np.dtype(variable.dtype).kind == "f":
            return self.visit(syntax_of(variable.expr))
        return node


def _factors(node: ast.expr, above: bool = True) -> Iterator[tuple[ast.expr, bool]]:
    """The factors of a product, each with whether it is in the numerator."""
    match node:
        case ast.BinOp(left=left, op=ast.Mult() | ast.Div() as op, right=right):
            yield from _factors(left, above)
            yield from _factors(right, above == isinstance(op, ast.Mult))
        case ast.UnaryOp(op=ast.USub(), operand=operand) if _names(operand):
            yield syntax_of("-1"), True
            yield from _factors(operand, above)
        case ast.BinOp(left=base, op=ast.Pow(), right=power) if ast.unparse(power) in _SMALL_POWERS:
            count = _SMALL_POWERS[ast.unparse(power)]
            yield from list(_factors(base, above == (count > 0))) * abs(count)
        case _:
            yield node, above


class _Rewriter(ast.NodeTransformer):
    def __init__(self, variables: Mapping[str, Variable], spared: str | None) -> None:
        self._variables, self._spared = variables, spared
        self.changed = False

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        factors = list(_factors(node))
        above = [factor for factor, is_above in factors if is_above]
        below = [factor for factor, is_above in factors if not is_above]
        # Random draws are told apart by their order, and two of them do not cancel.
        names = _names(node) if below else ()
        pure = all(getattr(self._variables.get(name), "stateless", True) for name in names)
        cancelled = [self._cancel(above, below, place) for place in range(len(below)) if pure]
        if not any(cancelled):
            return self.generic_visit(node)
        self.changed = True
        product = reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), map(self.visit, above))
        return reduce(lambda a, b: ast.BinOp(a, ast.Div(), b), map(self.visit, below), product)

    def _cancel(self, above: list[ast.expr], below: list[ast.expr], place: int) -> bool:
        """If ``below[place]`` is c*(exp(x) - 1), cancel x against the factors ``above``."""
        if _EXPONENTIALS.isdisjoint(_names(below[place])):
            return False
        terms = sympy.Add.make_args(_exact(below[place], exponentials=True))
        if len(terms) != 2:
            return False
        growing, scale = sorted(terms, key=lambda term: not term.has(sympy.exp))
        exponent = sympy.expand_log(sympy.log(sympy.powsimp(-growing / scale)), force=True)
        if exponent.has(sympy.log, sympy.exp, sympy.I) or exponent.is_number:
            return False
        remainder, taken = 1 / exponent, []
        for factor in above:
            if self._spared in _names(factor):
                continue
            top = sympy.numer(sympy.together(value := _exact(factor)))
            if not sympy.gcd(top, sympy.denom(sympy.together(remainder))).is_number:
                remainder = sympy.factor(sympy.cancel(remainder * value))
                taken.append(factor)
        if not taken:
            return False
        for factor in taken:
            above.remove(factor)
        above.append(_syntax_from(-remainder / scale))
        below[place] = ast.Call(ast.Name("exprel"), [_syntax_from(exponent)], [])
        return True


def _exact(node: ast.expr, exponentials: bool = False) -> sympy.Expr:
    """Decimals and units become fractions, so that 0.1*v + 4 is proportional to v + 40.

    Whatever is no rational function is one symbol, or exp(38.681*v) would be a polynomial of degree
    38,681. Only the outermost ``exponentials`` can be asked for.
    """
    inner = partial(_exact, exponentials=exponentials)
    match node:
        case ast.Constant(value=int() | float() as number) if repr(number)[0].isdigit():
            return sympy.Rational(repr(number))
        case ast.Name(id=name) if name in DEFAULT_UNITS:
            return sympy.Rational(f"{float(DEFAULT_UNITS[name]):.15g}")
        case ast.Name(id=name):
            return sympy.Symbol(name)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -inner(operand) if isinstance(sign, ast.USub) else inner(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](inner(left), inner(right))
        case ast.BinOp(left=base, op=ast.Pow(), right=power) if ast.unparse(power) in _SMALL_POWERS:
            return inner(base) ** _SMALL_POWERS[ast.unparse(power)]
        case ast.BinOp(left=ast.Name(id="e"), op=ast.Pow(), right=power) if exponentials:
            return sympy.exp(_exact(power))
        case ast.Call(func=ast.Name(id="exp" | "expm1" as name), args=[power]) if exponentials:
            return sympy.exp(_exact(power)) - int(name == "expm1")
    return sympy.Symbol(f"({ast.unparse(node)})")


def _syntax_from(expression: sympy.Expr) -> ast.expr:
    return syntax_of(str(sympy.nfloat(expression, 17)))
