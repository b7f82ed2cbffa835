"""Write out a Runge-Kutta step from Brian2's description of the method, stage by stage.

Brian2 puts each stage into each equation with sympy, which takes many seconds for a cell with a
dozen gates. As text it takes none.
"""

import re
from collections.abc import Mapping
from typing import Any

import sympy
from brian2.parsing.sympytools import sympy_to_str
from brian2.stateupdaters.explicit import ExplicitStateUpdater
from sympy.core.function import AppliedUndef


def has_plain_stages(method: Any) -> bool:
    plain = type(method) is ExplicitStateUpdater and not (method.stochastic or method.custom_check)
    return plain and bool(method.statements)


def staged(method: ExplicitStateUpdater, rates: Mapping[str, str]) -> str:
    """``rates`` has each variable's rate of change, with its subexpressions written out."""
    lines: list[str] = []
    intermediates = [name for name, _ in method.statements]

    def for_variable(expression: sympy.Expr, variable: str, more: Mapping[str, str]) -> str:
        names = {name: f"{name}_{variable}" for name in intermediates}
        return _substituted(
            sympy_to_str(expression), {"__x": variable, "__t": "t", **names, **more}
        )

    for result, expression in [*method.statements, ("", method.output)]:
        slopes: dict[str, dict[str, str]] = {variable: {} for variable in rates}
        for call in sorted(expression.atoms(AppliedUndef), key=str):
            label = f"__stage_{len(lines)}"
            lines += [f"{label}_{each} = {for_variable(call.args[0], each, {})}" for each in rates]
            there = {each: f"{label}_{each}" for each in rates}
            there["t"] = f"({for_variable(call.args[1], '', {})})"
            for variable, rate in rates.items():
                slopes[variable][label] = f"({_substituted(rate, there)})"
            expression = expression.xreplace({call: sympy.Symbol(label, real=True)})
        lines += [
            f"{result}_{each} = {for_variable(expression, each, slopes[each])}" for each in rates
        ]
    return "\n".join([*lines, *(f"{each} = _{each}" for each in rates)])


def _substituted(text: str, names: Mapping[str, str]) -> str:
    """All at once, since one replacement may hold a name that another replaces."""
    return re.sub(r"(?<![\w.])[A-Za-z_]\w*", lambda word: names.get(word[0], word[0]), text)
