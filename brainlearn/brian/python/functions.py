"""Trace a function that is written for NumPy, and that Brian2's code calls."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from brian2 import Function, NeuronGroup, prefs
from brian2.units.fundamentalunits import get_dimensions

from brainlearn.backends import CompilerError, library
from brainlearn.brian.python.checking import Trace, agree, run_trace
from brainlearn.brian.python.sandbox import kept_inside, tried_out
from brainlearn.errors import UnsupportedError
from brainlearn.tracing import TRACE, Reach, Refused, follow, of_ids, refusal_for, traced

RESULT = -1  # the key of its value, beside those of the arguments
_VALUES_CHECKED = 2000
_ADVICE = "Write it as an expression with bl.function."
_CPP_PRELUDE = "#include <algorithm>\n#include <cmath>\n#include <cstdint>\nusing namespace std;\n"


def trace_function(name: str, function: Function, examples: Sequence[np.ndarray]) -> Trace:
    """Its loads have the arguments' numbers. ``examples`` have their shapes and types.

    One that loops or branches over its elements is traced for a single one.
    """
    if function.auto_vectorise:
        raise UnsupportedError(
            f"the function '{name}' has a state of its own. Draw with rand() in Brian2's code, and "
            "pass the number as an argument."
        )
    (trace,) = tried_out([partial(_traced, function, examples)])
    if isinstance(trace, str) and any(each.size > 1 for each in examples):
        singles = [each[:1] if each.ndim else each for each in examples]
        (trace,) = tried_out([partial(_traced, function, singles)])
    if isinstance(trace, Trace):
        trace = tried_out([partial(_differs, name, function, examples, trace)])[0] or trace
    if isinstance(trace, str):
        reason, _, line = trace.partition("\n")
        raise UnsupportedError(
            f"the function '{name}' is opaque: {reason} {_ADVICE}\n{line}".strip()
        )
    return trace


def _for_numpy(function: Function) -> Callable[..., Any]:
    """As Brian2's numpy target finds it."""
    if "numpy" not in function.implementations:
        function.implementations.add_numpy_implementation(function.pyfunc)
    return function.implementations["numpy"].get_code(None)


def _traced(function: Function, examples: Sequence[np.ndarray]) -> Trace | str:
    if function.pyfunc is None and "numpy" not in function.implementations:
        return "it has no Python code."
    TRACE.changing, code = frozenset(range(len(examples))), _for_numpy(function)
    shape = np.broadcast_shapes((1,), *(each.shape for each in examples))

    def call() -> dict[int, np.ndarray]:
        ids = (TRACE.graph.add("load", each, detail=k) for k, each in enumerate(examples))
        with kept_inside():
            result = code(*map(of_ids, ids, (each.dtype for each in examples)))
        return {RESULT: np.broadcast_to(traced(result).ids, shape)}

    try:
        ids = follow(code, call, lambda key: np.zeros(shape, int))[RESULT]
    except Refused as refusal:
        return str(refusal)
    return Trace(TRACE.graph.pruned([ids]), {RESULT: (np.arange(len(ids)), ids)})


def _differs(name: str, function: Function, examples: Sequence[np.ndarray], trace: Trace) -> str:
    """Why the trace cannot stand for the function, if it cannot."""
    generator, size = np.random.default_rng(0), max((x.size for x in examples), default=1)
    count, code = max(_VALUES_CHECKED // size, 30), _for_numpy(function)
    cases = [_arguments(each, count, generator) for each in examples]
    real = np.full((count, size), np.nan)
    for case, row in enumerate(real):
        try:
            with kept_inside(), suppress(IndexError, OverflowError, ValueError, ZeroDivisionError):
                row[:] = _called(code, [each[case] for each in cases])
        except Exception as error:
            return str(refusal_for(error, Reach(code)))
    given: dict[int, np.ndarray] = {k: each.reshape(count, -1) for k, each in enumerate(cases)}
    if len(trace.writes[RESULT][0]) < size:
        given = {k: np.broadcast_to(x, real.shape).reshape(-1, 1) for k, x in given.items()}
        real = real.reshape(-1, 1)
    others = {"its trace": run_trace(trace, given | {RESULT: np.zeros_like(real)})[RESULT]}
    if prefs.codegen.target != "numpy":  # which alone would run the Python code
        flat = [np.broadcast_to(each, real.shape).ravel() for each in given.values()]
        for target, run in ("cpp", _in_cpp), ("cython", _in_cython):
            if target in function.implementations:
                try:
                    others[f"its {target} code"] = run(name, function, flat).reshape(real.shape)
                except CompilerError:
                    return f"its {target} code does not compile alone, and so cannot be checked."
                break
    sizes = np.abs(real[np.isfinite(real) & (real != 0)])
    scale = np.abs(real) + (np.median(sizes) if len(sizes) else 0)
    for what, values in others.items():
        if not np.isfinite(real).any() or not agree(values, real, scale):
            return str(Refused(f"it differs from {what}.", Reach(code).line_of()))
    return ""


def _called(code: Callable[..., Any], arguments: list[np.ndarray]) -> Any:
    """On whole arrays or, if it takes only numbers as its compiled code does, on each."""
    try:
        return code(*(each.copy() for each in arguments))
    except (TypeError, ValueError):
        return np.vectorize(code, otypes=[float])(*arguments)


def _arguments(example: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Of either sign and of all the sizes that SI units give, and the element's own index."""
    shape = count, *example.shape
    if example.dtype.kind != "f":
        most = 2 if example.dtype == bool else max(example.size, 2)
        return (generator.integers(0, most, shape) >> generator.integers(0, 4, shape)).astype(
            example.dtype
        )
    powers = np.where(
        generator.random(shape) < 0.5,
        generator.uniform(-3, 0.5, shape),
        generator.uniform(-13, 3, shape),
    )
    return generator.choice([-1, 1], shape) * 10**powers


def _in_cpp(name: str, function: Function, arguments: list[np.ndarray]) -> np.ndarray:
    own = function.implementations["cpp"]
    code = own.get_code(None)
    code = code if isinstance(code, str) else "\n".join((code or {}).values())
    call = f"{own.name or name}({', '.join(f'x[{k}]' for k in range(len(arguments)))})"
    source = f'{_CPP_PRELUDE}{code}\nextern "C" double checked(double* x) {{ return {call}; }}'
    checked = library(source).checked
    checked.restype = ctypes.c_double
    return np.array([checked(row.ctypes) for row in np.stack(arguments, 1).astype(float)])


def _in_cython(name: str, function: Function, arguments: list[np.ndarray]) -> np.ndarray:
    prefs.codegen.string_expression_target = "cython"
    names = [f"argument_{k}" for k in range(len(arguments))]
    group = NeuronGroup(len(arguments[0]), "\n".join(f"{each} : 1" for each in [*names, "out"]))
    group.set_states(dict(zip(names, arguments, strict=True)))
    for each, unit in zip(names, function._arg_units, strict=True):
        group.variables[each].dim = get_dimensions(1 if unit in (None, bool) else unit)
    group.out_.set_item(slice(None), f"{name}({', '.join(names)})", namespace={name: function})
    return group.out_[:]
