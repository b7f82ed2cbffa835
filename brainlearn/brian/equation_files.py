"""Neuron models as TOML files: Brian2's strings, with their constants and initial values."""

import ast
import operator
import re
import tomllib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import (
    DimensionMismatchError,
    Equations,
    Group,
    NeuronGroup,
    StateUpdateMethod,
    Synapses,
    get_dimensions,
    second,
)
from brian2.core.namespace import DEFAULT_UNITS
from brian2.equations.equations import PARAMETER, EquationError, SingleEquation
from brian2.units.fundamentalunits import fail_for_dimension_mismatch
from brian2.utils.stringtools import get_identifiers

_GROUP_OPTIONS = ("threshold", "reset", "refractory", "method")
_TEXTS = ("description", "model", *_GROUP_OPTIONS)
_TABLES = ("constants", "initial", "synapses")
_FAULTS = (ValueError, SyntaxError, EquationError, DimensionMismatchError)
_NUMBER_AND_NAME = re.compile(
    r"(?<![\w.])((?>\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?+)[ \t]*([A-Za-z]\w*)"
)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


@dataclass(frozen=True)
class NeuronModel:
    """The contents of an equation file. Get one from `load_equations`.

    ``model``, ``threshold``, ``reset``, ``refractory`` and ``method`` are as for ``NeuronGroup``.
    ``constants`` holds quantities. ``initial`` holds formulas in them, and ``synapse_kinds`` the
    arguments of each kind of ``Synapses`` that ends on such neurons.
    """

    model: str
    description: str = ""
    threshold: str | None = None
    reset: str | None = None
    refractory: str | None = None
    method: str | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    initial: dict[str, str | float] = field(default_factory=dict)
    synapse_kinds: dict[str, dict[str, Any]] = field(default_factory=dict)

    def group(
        self, size: int, *, extra: str = "", per_neuron: Iterable[str] = (), **options: Any
    ) -> NeuronGroup:
        """Make a ``NeuronGroup`` with its own namespace, at its initial values.

        Parameters
        ----------
        size
            The number of neurons.
        extra
            More lines of equations.
        per_neuron
            Constants to turn into variables, so that each neuron can have a value of its own.
        options
            New values for constants, such as ``tau=5*ms``, and arguments of ``NeuronGroup``, such
            as ``name``, ``dt`` or ``method``.
        """
        per_neuron = [per_neuron] if isinstance(per_neuron, str) else list(per_neuron)
        arguments = NeuronGroup.__init__.__code__.co_varnames
        unknown = [name for name in options if name not in arguments] + per_neuron
        if unknown := [name for name in unknown if name not in self.constants]:
            raise ValueError(f"{unknown} are not among the constants {[*self.constants]}")
        constants = {name: options.pop(name, value) for name, value in self.constants.items()}
        for name, value in constants.items():
            fail_for_dimension_mismatch(value, self.constants[name], f"wrong units for '{name}'")
        values = {name: _quantity(text, constants) for name, text in self.initial.items()}
        values |= {name: constants.pop(name) for name in per_neuron}
        parameters = [
            SingleEquation(PARAMETER, name, get_dimensions(values[name]), flags=["constant"])
            for name in per_neuron
        ]
        own = {key: getattr(self, key) for key in _GROUP_OPTIONS if getattr(self, key)}
        namespace = constants | dict(options.pop("namespace", None) or {})
        equations = Equations(f"{self.model}\n{extra}") + Equations(parameters)
        group = NeuronGroup(size, equations, namespace=namespace, **(own | options))
        for name, value in values.items():
            setattr(group, name, value)
        return group

    def synapses(
        self, source: Group, target: Any, kind: str | None = None, **options: Any
    ) -> Synapses:
        """Make ``Synapses`` onto neurons of this model, not yet connected. Their weight is ``w``.

        ``kind`` is by default the file's first. ``options`` are arguments of ``Synapses``, whose
        clock is by default the target's.
        """
        kind = next(iter(self.synapse_kinds), None) if kind is None else kind
        if kind not in self.synapse_kinds:
            raise ValueError(f"this model's synapses are {[*self.synapse_kinds]}, not {kind!r}")
        if "dt" not in options:
            options.setdefault("clock", target.clock)
        return Synapses(source, target, **(self.synapse_kinds[kind] | options))


def load_equations(source: str | PathLike[str]) -> NeuronModel:
    """Read a neuron model: one of the package's by name, such as ``"adex"``, or a TOML file.

    Examples
    --------
    >>> cells = load_equations("adex").group(100, name="cells")
    """
    shipped = {
        entry.name.removesuffix(".toml"): entry
        for entry in files("brainlearn.equations").iterdir()
        if entry.name.endswith(".toml")
    }
    file = shipped[source] if isinstance(source, str) and source in shipped else Path(source)
    if not file.is_file():
        raise FileNotFoundError(f"'{source}' is not a file, nor one of {sorted(shipped)}")
    try:
        return _parse(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except _FAULTS as error:
        raise ValueError(f"{file}: {error}") from None


def _parse(entries: dict[str, Any]) -> NeuronModel:
    for key, value in entries.items():
        if key not in _TEXTS + _TABLES:
            raise ValueError(f"unknown entry '{key}'; the entries are {_TEXTS + _TABLES}")
        if not isinstance(value, str if key in _TEXTS else dict):
            raise ValueError(f"'{key}' must be a {'string' if key in _TEXTS else 'table'}")
    if "model" not in entries:
        raise ValueError("there is no 'model'")
    with _entry("model"):
        dimensions = Equations(entries["model"]).dimensions
    constants: dict[str, Any] = {}
    for name, text in entries.pop("constants", {}).items():
        with _entry(f"constants.{name}"):
            constants[name] = _quantity(text, constants)
    for name, text in entries.get("initial", {}).items():
        with _entry(f"initial.{name}"):
            if name not in dimensions:
                raise ValueError(f"'{name}' has an initial value, but is not in the model")
            if get_dimensions(_quantity(text, constants)) != dimensions[name]:
                raise ValueError(f"the initial value {text!r} has the wrong units for '{name}'")
    for key in entries.keys() & _GROUP_OPTIONS:
        with _entry(key):
            entries[key] = _group_option(key, entries[key], constants)
    kinds = entries.pop("synapses", {})
    if not all(isinstance(kind, dict) for kind in kinds.values()):
        raise ValueError("each kind of synapse needs its own table, as in [synapses.excitatory]")
    for name, kind in kinds.items():
        for key, value in kind.items():
            with _entry(f"synapses.{name}.{key}"):
                kind[key] = _synapse_option(key, value, constants)
    return NeuronModel(**entries, constants=constants, synapse_kinds=kinds)


@contextmanager
def _entry(key: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise ValueError(f"in '{key}', {error}") from None


def _group_option(key: str, text: str, constants: Mapping[str, Any]) -> str:
    if key == "method":
        if text.lower() not in (methods := StateUpdateMethod.stateupdaters):
            raise ValueError(f"there is no method {text!r}; Brian2 has {sorted(methods)}")
        return text
    text = _code(text, "exec" if key == "reset" else "eval")
    if (
        key == "refractory"
        and text.strip()
        and get_identifiers(text) <= {*DEFAULT_UNITS, *constants}
    ):
        _time(text, constants)
    return text


def _synapse_option(key: str, value: Any, constants: Mapping[str, Any]) -> Any:
    if key not in signature(Synapses.__init__).parameters:
        raise ValueError("Synapses takes no such argument; it has model, on_pre, on_post and delay")
    if key == "delay" and isinstance(value, dict):
        return {pathway: _time(each, constants) for pathway, each in value.items()}
    if key in ("delay", "dt"):
        return _time(value, constants)
    if not isinstance(value, str):
        return value
    if key == "method":
        return _group_option(key, value, constants)
    if key == "model":
        Equations(value)
    return _code(value, "exec") if key in ("on_pre", "on_post") else value


def _time(text: Any, constants: Mapping[str, Any]) -> Any:
    if get_dimensions(value := _quantity(text, constants)) != second.dim or value < 0 * second:
        raise ValueError(f"{text!r} is no length of time, such as '2 ms'")
    return value


def _code(text: str, mode: str) -> str:
    """Brian2's code, which may also write a quantity as in "20 ms"."""
    text = _with_products(text, DEFAULT_UNITS)
    for line in filter(str.strip, text.splitlines() if mode == "exec" else [text]):
        try:
            ast.parse(line.strip(), mode=mode)
        except SyntaxError as error:
            raise ValueError(f"cannot read {line.strip()!r}: {error.msg}") from None
    return text


def _with_products(text: str, names: Container[str]) -> str:
    def product(found: re.Match[str]) -> str:
        return f"{found[1]}*{found[2]}" if found[2] in names else found[0]

    return _NUMBER_AND_NAME.sub(product, text)


def _quantity(text: Any, constants: Mapping[str, Any]) -> Any:
    """The value of arithmetic on numbers, units and constants. Nothing is executed."""
    names = {**DEFAULT_UNITS, **constants}

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.UnaryOp() if type(node.op) in _ARITHMETIC:
                return _ARITHMETIC[type(node.op)](value(node.operand))
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        raise ValueError(f"'{ast.unparse(node)}' is not a number, a unit or an earlier constant")

    try:
        with np.errstate(all="ignore"):
            result = 1.0 * value(
                ast.parse(_with_products(str(text).strip(), names), mode="eval").body
            )
        if np.iscomplexobj(result) or not np.isfinite(result):
            raise ValueError("it is not a finite number")
    except (*_FAULTS, ArithmeticError) as error:
        raise ValueError(f"cannot read the value {text!r}: {error}") from None
    return result
