"""Translate the functions that abstract code calls."""

import inspect
import math
from collections import Counter
from typing import Any

import numpy as np
from brian2 import BinomialFunction, Function, TimedArray
from brian2.codegen.statements import Statement
from brian2.core.functions import DEFAULT_FUNCTIONS
from brian2.input.timedarray import _find_K

from brainlearn.brian.python import RESULT, trace_function
from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.brian.read.drives import binomial_with_chance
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
    DType,
    Expr,
    Role,
    Varies,
    apply,
    as_expr,
    formula,
    loads,
    noise,
    offset_of,
    parse,
    row_count,
)
from brainlearn.tracing import Lowering

_SOME_ELEMENTS, _NUMPY_TYPES = 7, {DType.BOOL: bool, DType.INT: np.int32}
_BUILT_IN = {id(function): name for name, function in DEFAULT_FUNCTIONS.items()}


def random_kind(function: Function) -> str | None:
    """``rand``, ``randn``, ``poisson`` or ``binomial``, or None for any other function."""
    if isinstance(function, BinomialFunction):
        return "binomial"
    name = _BUILT_IN.get(id(function))
    return name if name in ("rand", "randn", "poisson") else None


def is_users_function(function: Function) -> bool:
    own = TimedArray | BinomialFunction | ExpDifference | ExpressionFunction
    return id(function) not in _BUILT_IN and not isinstance(function, own)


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
        if is_users_function(function):
            return self._traced(name, function, args)
        return _built_in(_BUILT_IN[id(function)], *args)

    def _traced(self, name: str, function: Function, args: tuple[Expr, ...]) -> Expr:
        """NumPy's target passes shared values as numbers, and the others as arrays."""
        runner, catalogue = self._code.runner, self._catalogue
        on_all = runner.template in ("stateupdate", "threshold", "summed_variable")
        size = max(len(runner.group), 1) if on_all else _SOME_ELEMENTS
        forms = [
            ((size,) * (Varies.ELEMENT in arg.varies), _NUMPY_TYPES.get(arg.dtype, float))
            for arg in args
        ]
        if (key := (id(function), *forms)) not in catalogue.traces:
            catalogue.traces[key] = trace_function(name, function, [np.ones(*x) for x in forms])
        trace, indices = catalogue.traces[key], set[Expr]()
        result = trace.writes[RESULT][1]

        def load(number: Any, index: Expr) -> Expr:
            indices.add(index if min(math.prod(forms[number][0]), len(result)) > 1 else ELEMENT)
            return args[number]

        owner = f"{runner.name}_{name}_{[*catalogue.traces].index(key)}"
        lowering = Lowering(trace.graph, owner, load)
        value = lowering.value(result)
        by_place = any(x.index is ELEMENT and x.array.name.owner == owner for x in loads([value]))
        if lowering.operations or indices - {ELEMENT} or (by_place and not on_all):
            raise UnsupportedError(
                f"the function '{name}' mixes the values of several elements, which only numpy's "
                "target would allow. Do that in a network_operation."
            )
        catalogue.values |= lowering.values
        return value if function._returns_bool else as_float(value)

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
        if args:
            draws = noise.uniform(*counters), noise.normal(*counters)
            return binomial_with_chance(int(self._code.runner.N), args[0], *draws)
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
