"""Read differential equations as they are written, before any method has integrated them."""

from functools import cache, partial
from types import SimpleNamespace

import numpy as np
from brian2.core.functions import DEFAULT_CONSTANTS, DEFAULT_FUNCTIONS
from brian2.core.namespace import DEFAULT_UNITS
from brian2.core.variables import Subexpression

from brainlearn.brian.read.calls import Calls
from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.ir import ONE, ZERO, Array, Expr, as_expr, parse


def rates_of(code: RunnerCode, catalogue: Catalogue) -> dict[Array, Expr]:
    """The rate of change of each variable that a state updater integrates, without its noise."""
    if not hasattr(code.runner, "method_options") or not len(code.runner.group):
        return {}
    equations, calls = code.runner.group.equations, Calls(code, catalogue, stream=0)
    translate = partial(calls.translate, SimpleNamespace(var="", scalar=False))

    # A name that the integration step lacks has cancelled out, and so any value will do.
    def call(name: str, *args: Expr) -> Expr:
        return (
            translate(name, *args) if name in code.variables or name in DEFAULT_FUNCTIONS else ONE
        )

    @cache
    def resolve(name: str) -> Expr:
        variable = code.variables.get(name)
        if name in equations.stochastic_variables:
            return ZERO
        if isinstance(variable, Subexpression):
            return parse(variable.expr, resolve, call)
        if variable is not None:
            return catalogue.value(code, name)
        constant = getattr(DEFAULT_CONSTANTS.get(name), "value", DEFAULT_UNITS.get(name, 1.0))
        return as_expr(np.asarray(constant).item())

    return {
        resolve(name).array: parse(equations[name].expr.code, resolve, call)
        for name in sorted(equations.diff_eq_names)
    }
