"""``bl.function``: a user's own function, for every Brian2 target and for the mirror."""

import ast
import copy
import hashlib
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from brian2 import Function, Quantity, get_dimensions
from brian2.core.functions import DEFAULT_CONSTANTS, DEFAULT_FUNCTIONS
from brian2.core.namespace import DEFAULT_UNITS
from brian2.core.variables import AuxiliaryVariable, Constant
from brian2.parsing.expressions import is_boolean_expression, parse_expression_dimensions
from brian2.units.fundamentalunits import fail_for_dimension_mismatch, get_unit
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.rewrite.quotients import syntax_of

# Brian2 defines its own helpers after a user's function, so these forms need math.h alone. They
# mean the same in C, Cython and numpy.
_FORMS: dict[Any, str] = {
    ast.Add: "{0} + {1}",
    ast.Sub: "{0} - {1}",
    ast.Mult: "{0} * {1}",
    ast.Div: "{0} / {1}",
    ast.FloorDiv: "floor({0} / {1})",
    ast.Mod: "fmod(fmod({0}, {1}) + {1}, {1})",
    ast.Pow: "pow({0}, {1})",
    ast.USub: "-{0}",
    ast.UAdd: "{0}",
    ast.Not: "1.0 * ({0} == 0)",
    ast.And: "1.0 * ({0} != 0) * ({1} != 0)",
    ast.Or: "fmax(1.0 * ({0} != 0), 1.0 * ({1} != 0))",
    ast.Lt: "1.0 * ({0} < {1})",
    ast.LtE: "1.0 * ({0} <= {1})",
    ast.Gt: "1.0 * ({0} > {1})",
    ast.GtE: "1.0 * ({0} >= {1})",
    ast.Eq: "1.0 * ({0} == {1})",
    ast.NotEq: "1.0 * ({0} != {1})",
    "abs": "fabs({0})",
    "arccos": "acos({0})",
    "arcsin": "asin({0})",
    "arctan": "atan({0})",
    "clip": "fmin(fmax({0}, {1}), {2})",
    "exprel": "expm1({0} + 1e-200 * ({0} == 0)) / ({0} + 1e-200 * ({0} == 0))",
    "int": "trunc({0})",
    "sign": "1.0 * ({0} > 0) - 1.0 * ({0} < 0)",
    "timestep": "trunc(({0} + 1e-3 * {1}) / {1})",
}
_NUMPY = {
    **vars(np),
    **{"acos": np.arccos, "asin": np.arcsin, "atan": np.arctan, "pow": np.power},
    **{"fmin": np.minimum, "fmax": np.maximum, "INFINITY": np.inf},
}
# Equal definitions are one object, or Cython would meet the same symbol twice.
_DEFINED: WeakValueDictionary[str, Function] = WeakValueDictionary()
_C_FUNCTION = """
#ifndef {name}_defined
#define {name}_defined
static inline {qualifiers} {result} {name}({parameters}) {{ return ({result}) {body}; }}
#endif
"""
_CYTHON_FUNCTION = """
from libc.math cimport {imports}
cdef inline {result} {name}({parameters}):
    return <{result}> {body}
"""


def function(
    expression: str,
    /,
    *,
    result: Any = None,
    namespace: Mapping[str, Any] | None = None,
    **units: Any,
) -> Function:
    """Define a function that Brian2 runs on any target, and that a mirror differentiates.

    Parameters
    ----------
    expression
        Its value, in Brian2's language.
    result
        The unit that the value must have. By default, whatever follows from the expression.
    namespace
        Constants and other such functions that the expression uses. They are read now, so pass a
        value that is to be trained as an argument instead.
    units
        Each argument in order, with its unit, or 1 if it has none.

    Examples
    --------
    >>> from brian2 import mV, volt
    >>> gate = function("1/(1 + exp((half - v)/(5*mV)))", v=volt, half=volt)
    >>> float(gate(-40*mV, -40*mV))
    0.5
    """
    if not isinstance(expression, str):
        raise TypeError(f"a function is written as a string, not as {type(expression).__name__}")
    if not units:
        raise TypeError("name each argument with its unit, as in function('2*v', v=volt)")
    names = get_identifiers(expression) - {"True", "False"}
    known = {name: _resolve(name, units, namespace or {}) for name in names}
    dim = parse_expression_dimensions(expression := expression.strip(), known)
    if result is not None and result is not bool:
        message = f"'{expression}' does not have the unit given as its result"
        fail_for_dimension_mismatch(Quantity(1, dim=dim), result, message)
    parameters = {name: ast.Name(f"_argument_{place}") for place, name in enumerate(units)}
    body = ast.unparse(_Expander(parameters, known).visit(syntax_of(expression)))
    unit = bool if is_boolean_expression(expression, known) else get_unit(dim)
    made = ExpressionFunction(body, units, unit)
    return _DEFINED.setdefault(made.symbol, made)


def _resolve(name: str, units: Mapping[str, Any], namespace: Mapping[str, Any]) -> Any:
    if name in units:
        return AuxiliaryVariable(name, dimensions=get_dimensions(units[name]))
    value = {**namespace, **DEFAULT_FUNCTIONS, **DEFAULT_UNITS, **DEFAULT_CONSTANTS}.get(name)
    if value is None:
        raise KeyError(f"'{name}' is neither an argument of the function nor in its namespace")
    if isinstance(value, Constant | ExpressionFunction):
        return value
    if name in DEFAULT_FUNCTIONS:
        if not value.stateless:
            raise ValueError(f"a function cannot call {name}(); pass the draw as an argument")
        return value
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"'{name}' must be a single number, a quantity or another bl.function")
    return Constant(name, np.asarray(value).item(), dimensions=get_dimensions(value))


class _Expander(ast.NodeTransformer):
    """Leaves nothing but numbers, built-in functions and the replacements for the arguments."""

    def __init__(self, arguments: Mapping[str, ast.expr], known: Mapping[str, Any]) -> None:
        self._arguments, self._known = arguments, known

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._arguments:
            return copy.deepcopy(self._arguments[node.id])
        constant = self._known.get(node.id)
        if not isinstance(constant, Constant):
            return node
        value = np.asarray(constant.value).item()
        if np.isnan(value):
            raise ValueError(f"'{node.id}' is NaN")
        return syntax_of(repr(value))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        called = self._known.get(ast.unparse(node.func))
        if not isinstance(called, ExpressionFunction):
            return node
        arguments = dict(zip(called.parameters, node.args, strict=True))
        return _Expander(arguments, {}).visit(syntax_of(called.body))


class ExpressionFunction(Function):
    """What `function` makes. ``body`` is in terms of ``parameters`` and SI numbers."""

    def __init__(self, body: str, units: Mapping[str, Any], unit: Any) -> None:
        super().__init__(
            self._with_units,
            arg_units=[get_unit(get_dimensions(each)) for each in units.values()],
            arg_names=list(units),
            return_unit=unit,
            arg_types=["float"] * len(units),
            return_type="boolean" if unit is bool else "float",
        )
        self.body, self._definition = body, (body, dict(units), unit)
        self.parameters = [f"_argument_{place}" for place in range(len(units))]
        portable = _portable(syntax_of(body))
        self._numpy_code = compile(portable, "<bl.function>", "eval")
        digest = hashlib.sha256(repr(self._definition).encode()).hexdigest()
        self.symbol = f"_function_{digest[:16]}"
        parts = {
            "name": self.symbol,
            "result": "int" if unit is bool else "double",
            "parameters": ", ".join(f"double {name}" for name in self.parameters),
            "body": portable,
            "imports": ", ".join(sorted({"pow", *get_identifiers(portable)} - {*self.parameters})),
        }
        sources = {
            "cython": _CYTHON_FUNCTION.format(**parts),
            "cpp": _C_FUNCTION.format(qualifiers="", **parts),
            "cuda": _C_FUNCTION.format(qualifiers="__host__ __device__", **parts),
        }
        self.implementations.add_implementation("numpy", self._without_units)
        for target, source in sources.items():
            self.implementations.add_implementation(target, source, name=self.symbol)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpressionFunction, self._definition

    def _without_units(self, *values: Any) -> Any:
        arguments = (np.asarray(value, dtype=float) for value in values)
        value = eval(self._numpy_code, _NUMPY, dict(zip(self.parameters, arguments, strict=True)))
        return np.asarray(value, dtype=bool if self._returns_bool else float)[()]

    def _with_units(self, *values: Any) -> Any:
        if len(values) != len(self.parameters):
            raise TypeError(f"the function takes {self._arg_names}, not {len(values)} arguments")
        for name, value, unit in zip(self._arg_names, values, self._arg_units, strict=True):
            fail_for_dimension_mismatch(value, unit, f"the argument '{name}' has the wrong unit")
        value = self._without_units(*values)
        return value if self._returns_bool else value * self._return_unit


def _portable(node: ast.expr) -> str:
    """An expression's text for C, Cython and numpy alike. Every value in it is a double."""

    def form(key: Any, *operands: ast.expr) -> str:
        text = _FORMS.get(key, f"{key}({{0}})")
        return f"({text.format(*map(_portable, operands))})"

    match node:
        case ast.Constant(value=int() | float() as number):
            return repr(float(number)) if np.isfinite(float(number)) else "INFINITY"
        case ast.Name(id=name):
            return "INFINITY" if name == "inf" else name
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in DEFAULT_FUNCTIONS:
            return form(name, *args)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _FORMS:
            return form(type(op), operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _FORMS:
            return form(type(op), left, right)
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _FORMS:
            return form(type(op), left, right)
        case ast.BoolOp(op=op, values=[*rest, last]):
            return form(type(op), ast.BoolOp(op, rest) if len(rest) > 1 else rest[0], last)
    raise SyntaxError(f"'{ast.unparse(node)}' is not part of Brian2's language")
