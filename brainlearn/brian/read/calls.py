"""Translate the functions that abstract code calls."""

import inspect
import math
from collections import Counter
from typing import Any

from brian2 import BinomialFunction, Function, TimedArray
from brian2.codegen.statements import Statement
from brian2.core.functions import DEFAULT_FUNCTIONS
from brian2.input.timedarray import _find_K

from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.brian.rewrite import (
    ExpDifference,
    ExpressionFunction,
    exp_difference,
    without_poles,
)
from brainlearn.errors import UnsupportedError
from brainlearn.ir import (
    ELEMENT,
    ZERO,
    Expr,
    Role,
    apply,
    as_expr,
    formula,
    noise,
    offset_of,
    parse,
    row_count,
)

_BUILT_IN = {id(function): name for name, function in DEFAULT_FUNCTIONS.items()}


def random_kind(function: Function) -> str | None:
    """``rand``, ``randn``, ``poisson`` or ``binomial``, or None for any other function."""
    if isinstance(function, BinomialFunction):
        return "binomial"
    name = _BUILT_IN.get(id(function))
    return name if name in ("rand", "randn", "poisson") else None


def binomial_parameters(function: BinomialFunction) -> dict[str, Any]:
    """``n`` and ``p`` or, where Brian2 draws from a Gaussian instead, ``loc`` and ``scale``."""
    return dict(inspect.getclosurevars(function.implementations["numpy"].get_code(None)).nonlocals)


def _built_in(name: str, *args: Expr) -> Expr:
    if name == "timestep":
        return formula("trunc((t + 1e-3*dt)/dt)", {"t": args[0], "dt": args[1]})
    return apply(name, *args)


def _inlined(function: ExpressionFunction, args: tuple[Expr, ...]) -> Expr:
    names = dict(zip(function.parameters, map(as_float, args), strict=True))
    names["inf"] = as_expr(math.inf)
    value = parse(without_poles(function.body, {}), names.__getitem__, _built_in)
    return value if function._returns_bool else as_float(value)


def as_float(value: Expr) -> Expr:
    return value if value.dtype.differentiable else value * 1.0


class Calls:
    """The function calls of one runner. ``stream`` tells its random numbers from other runners'."""

    def __init__(self, code: RunnerCode, catalogue: Catalogue, stream: int) -> None:
        self._code, self._catalogue, self._stream = code, catalogue, stream
        self._draws: Counter[tuple[str, str]] = Counter()

    def translate(self, statement: Statement, name: str, *args: Expr) -> Expr:
        function = self._code.variables.get(name) or DEFAULT_FUNCTIONS[name]
        if isinstance(function, TimedArray):
            return self._timed(name, *args)
        if kind := random_kind(function):
            return self._draw(statement, kind, function, args)
        if isinstance(function, ExpDifference):
            return exp_difference(*args)
        if isinstance(function, ExpressionFunction):
            return _inlined(function, args)
        if id(function) not in _BUILT_IN:
            raise UnsupportedError(
                f"the function '{name}' is opaque. Write it as an expression with bl.function."
            )
        return _built_in(_BUILT_IN[id(function)], *args)

    def _draw(
        self, statement: Statement, kind: str, function: Function, args: tuple[Expr, ...]
    ) -> Expr:
        site = noise.site_of(self._stream, statement.var, kind, self._draws[statement.var, kind])
        self._draws[statement.var, kind] += 1
        step = self._catalogue.clock(self._code.runner.clock).read("step")
        counters = site, step, ZERO if statement.scalar else ELEMENT
        if kind == "rand":
            return noise.uniform(*counters)
        if kind == "randn":
            return noise.normal(*counters)
        if kind == "poisson":
            return apply("poisson_quantile", noise.uniform(*counters), args[0])
        known = binomial_parameters(function)
        if "loc" in known:
            return noise.normal(*counters) * float(known["scale"]) + float(known["loc"])
        least, thresholds = noise.binomial_steps(int(known["n"]), float(known["p"]))
        draw = noise.uniform(*counters)
        return sum((apply("gt", draw, threshold) for threshold in thresholds), as_expr(least))

    def _timed(self, name: str, time: Expr, column: Expr | None = None) -> Expr:
        timed, group = self._code.variables[name], self._code.runner.group
        array = self._catalogue.timed_array(self._code, name)
        rows = as_expr(len(timed.values))
        if array.role is Role.TRIAL:
            rows = row_count(array.name).at(0)
        upsampling = float(_find_K(group.clock.dt_, timed.dt))
        row = formula(
            # The outer clip holds a NaN time inside the array too.
            "clip(int(clip((t/fine + 0.5)/upsampling, 0, last)), 0, last)",
            {"t": time, "fine": timed.dt / upsampling, "upsampling": upsampling, "last": rows - 1},
        )
        if column is None:
            return array.at(row)
        columns, column = timed.values.shape[1], apply("int", column)
        # A monitor's elements are later replaced by the places that it records.
        runs_on_group = self._code.runner.template not in ("statemonitor", "spikemonitor")
        if runs_on_group and offset_of(column) is ZERO and len(group) <= columns:
            return array.at(row * columns + column)
        inside = apply("clip", column, 0, columns - 1)
        return apply(
            "where", apply("eq", inside, column), array.at(row * columns + inside), math.nan
        )
