"""Every operator once: its types, its torch form, its C form and its derivative."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from inspect import signature

import torch

from brainlearn.ir.operators import random
from brainlearn.ir.operators import torch_forms as forms
from brainlearn.ir.operators.contraction import Contraction


class Typing(Enum):
    """How the types of an operator's arguments decide the type of its result."""

    NUMBER = auto()  # integers stay integers
    FLOAT = auto()
    COMPARISON = auto()
    LOGIC = auto()
    CHOICE = auto()  # a condition, then two values
    GATE = auto()  # an event, then two values
    FIRE = auto()
    TRUNCATE = auto()
    INTEGER = auto()
    COUNT = auto()  # float64 arguments, an integer result


@dataclass(frozen=True)
class Operator:
    """One row of the table.

    ``c_form`` is a format string over the arguments; it is None for operators on whole arrays,
    which no loop may hold. ``derivatives`` has one formula for each argument ``a``, ``b``,
    ``c``: its share of the gradient ``g`` of the result ``out``, or None if it gets none.
    """

    typing: Typing
    torch_form: Callable[..., torch.Tensor]
    c_form: str | None
    derivatives: tuple[str | None, ...] = ()

    @cached_property
    def arity(self) -> int:
        if self.c_form is None:
            return len(self.derivatives) or len(signature(self.torch_form).parameters)
        return max(len(self.derivatives), self.c_form.count("{"))


def _function(name: str, derivative: str) -> Operator:
    return Operator(Typing.FLOAT, getattr(torch, name), name + "({0})", (derivative,))


def _steep(name: str, derivative: str) -> Operator:
    """A function that passes no gradient where its slope is infinite."""
    return replace(_function(name, derivative), torch_form=forms.steep(getattr(torch, name)))


def _comparison(torch_form: Callable[..., torch.Tensor], symbol: str) -> Operator:
    return Operator(Typing.COMPARISON, torch_form, "{0} " + symbol + " {1}")


# The closed forms cancel near zero, where these series are exact to float64 rounding.
_EXPREL_SLOPE = "1/2 + a*(1/3 + a*(1/8 + a*(1/30 + a*(1/144 + a*(1/840 + a*(1/5760))))))"
_INVERSE_EXPREL_SLOPE = "a*(1/6 + a*a*(a*a*(1/5040) - 1/180)) - 1/2"

OPERATORS: dict[str, Operator] = {
    "add": Operator(Typing.NUMBER, torch.add, "{0} + {1}", ("g", "g")),
    "sub": Operator(Typing.NUMBER, torch.sub, "{0} - {1}", ("g", "-g")),
    "mul": Operator(Typing.NUMBER, torch.mul, "{0} * {1}", ("g*b", "g*a")),
    "div": Operator(
        Typing.FLOAT, torch.div, "{0} / {1}", ("g*finite(1/b)", "-(g*finite(1/b))*finite(out)")
    ),
    "neg": Operator(Typing.NUMBER, torch.neg, "-{0}", ("-g",)),
    "floordiv": Operator(Typing.NUMBER, forms.floor_divide, "floor_divide({0}, {1})"),
    "mod": Operator(Typing.NUMBER, forms.modulo, "modulo({0}, {1})", ("g", "-g*(a // b)")),
    # The remainder of a number below twice the divisor, without a division.
    "wrap": Operator(Typing.INTEGER, torch.remainder, "wrap({0}, {1})"),
    "pow": Operator(
        Typing.FLOAT,
        forms.steep(torch.pow),
        "pow({0}, {1})",
        ("where(b == 0, 0, g*b*finite(a**(b - 1)))", "where(a == 0, 0, g*out*log(a))"),
    ),
    "exp": _steep("exp", "g*finite(out)"),
    "expm1": _function("expm1", "g*(out + 1)"),
    "log": _function("log", "g*finite(1/a)"),
    "log10": _function("log10", "g/(a*log(10))"),
    "log1p": _function("log1p", "g/(1 + a)"),
    "sqrt": _steep("sqrt", "g*finite(0.5/out)"),
    "sin": _function("sin", "g*cos(a)"),
    "cos": _function("cos", "-g*sin(a)"),
    "tan": _function("tan", "g*(1 + out*out)"),
    "sinh": _function("sinh", "g*cosh(a)"),
    "cosh": _function("cosh", "g*sinh(a)"),
    "tanh": _function("tanh", "g*(1 - out*out)"),
    "arcsin": Operator(Typing.FLOAT, torch.asin, "asin({0})", ("g/sqrt(1 - a*a)",)),
    "arccos": Operator(Typing.FLOAT, torch.acos, "acos({0})", ("-g/sqrt(1 - a*a)",)),
    "arctan": Operator(Typing.FLOAT, torch.atan, "atan({0})", ("g/(1 + a*a)",)),
    "exprel": Operator(
        Typing.FLOAT,
        forms.exprel,
        "exprel({0})",
        (f"g*near_zero(a, {_EXPREL_SLOPE}, out + (1 - out)/a)",),
    ),
    "inverse_exprel": Operator(
        Typing.FLOAT,
        forms.inverse_exprel,
        "inverse_exprel({0})",
        (f"g*near_zero(a, {_INVERSE_EXPREL_SLOPE}, out*((1 - out)/a - 1))",),
    ),
    # b or c, which agree where they meet. So this is no decision, and the tape need not keep it.
    "near_zero": Operator(
        Typing.FLOAT,
        lambda a, b, c: torch.where(a.abs() < 0.04, b, c),
        "near_zero({0}, {1}, {2})",
        (None, "near_zero(a, g, 0)", "near_zero(a, 0, g)"),
    ),
    "floor": Operator(Typing.FLOAT, forms.stepwise(torch.floor), "floor({0})"),
    "ceil": Operator(Typing.FLOAT, forms.stepwise(torch.ceil), "ceil({0})"),
    "trunc": Operator(Typing.FLOAT, forms.stepwise(torch.trunc), "trunc({0})"),
    "int": Operator(Typing.TRUNCATE, lambda a: a.to(torch.int32), "to<int>({0})"),
    "abs": Operator(Typing.NUMBER, torch.abs, "abs({0})", ("g*sign(a)",)),
    "sign": Operator(Typing.NUMBER, forms.stepwise(torch.sign), "sign({0})"),
    "clip": Operator(
        Typing.NUMBER,
        forms.clip,
        "clip({0}, {1}, {2})",
        (
            "where(a < b or a > c, 0, g)",
            "where(a < b, g, 0)",
            "where(a > c and not a < b, g, 0)",
        ),
    ),
    "finite": Operator(
        Typing.FLOAT, lambda a: a.nan_to_num(0, 0, 0), "finite_or_zero({0})", ("g",)
    ),
    "detached": Operator(Typing.FLOAT, torch.detach, "{0}"),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "gt": _comparison(torch.gt, ">"),
    "ge": _comparison(torch.ge, ">="),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!="),
    "and": Operator(Typing.LOGIC, torch.logical_and, "{0} & {1}"),
    "or": Operator(Typing.LOGIC, torch.logical_or, "{0} | {1}"),
    "not": Operator(Typing.LOGIC, torch.logical_not, "!{0}"),
    "where": Operator(
        Typing.CHOICE,
        torch.where,
        "select({0}, {1}, {2})",
        (None, "where(a, g, 0)", "where(a, 0, g)"),
    ),
    # b on event a and c otherwise, differentiated as c + a*(b - c).
    "gate": Operator(
        Typing.GATE,
        forms.Gate.apply,
        "select({0}, {1}, {2})",
        ("g*(b - c)", "where(a, g, 0)", "where(a, 0, g)"),
    ),
    # Condition a as an event, whose derivative with respect to c is taken to be b.
    "fire": Operator(Typing.FIRE, forms.Fire.apply, "{0}", (None, None, "g*b")),
    "mix": Operator(
        Typing.INTEGER, lambda a, b: random.mix(a.long(), b.long()).int(), "mix({0}, {1})"
    ),
    "fraction": Operator(Typing.FLOAT, forms.fraction, "fraction({0})"),
    "poisson_quantile": Operator(
        Typing.COUNT, random.poisson_quantile, "poisson_quantile({0}, {1})"
    ),
    # These shares are of the gradient once it has been solved for. See ir/trees.py.
    "solve": Operator(Typing.FLOAT, Contraction.__call__, None, ("g*(b - out)", "g*a", "g")),
    "sort_order": Operator(Typing.INTEGER, forms.sort_order, None),
    "run_starts": Operator(Typing.INTEGER, forms.run_starts, None),
    "spread": Operator(Typing.FLOAT, forms.spread, None),
    "panels": Operator(Typing.FLOAT, forms.panels, None),
}
