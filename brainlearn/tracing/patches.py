"""Teach the functions that NumPy's protocols do not reach to take stand-ins.

This changes NumPy, SciPy and the user's modules for good, so it is for a forked process only.
"""

import builtins
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial, reduce, wraps
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import brian2
import numpy as np
import scipy.special
from brian2.core.variables import VariableView
from brian2.input.timedarray import _find_K
from brian2.units import fundamentalunits
from scipy import sparse

from brainlearn.tracing import rules, special
from brainlearn.tracing.draws import Drawing, drawing_functions
from brainlearn.tracing.graph import Untraceable
from brainlearn.tracing.linear import linear, product
from brainlearn.tracing.reach import GENERATORS, Reach, is_users
from brainlearn.tracing.reductions import REDUCTIONS
from brainlearn.tracing.values import (
    TRACE,
    Masked,
    Symbolic,
    Traced,
    concrete,
    elementwise,
    holds_symbols,
    symbols_in,
    traced,
)

_LARGEST_ADOPTED = 2**24
_FOURIER = "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 dct idct"
_LINEAR = {
    "scipy.fft": _FOURIER,
    "scipy.fftpack": _FOURIER,
    "scipy.signal": "convolve correlate fftconvolve oaconvolve convolve2d correlate2d",
    "scipy.ndimage": "convolve convolve1d correlate correlate1d gaussian_filter "
    "gaussian_filter1d uniform_filter uniform_filter1d laplace",
}
_AS_IN_NUMPY = "exp expm1 log1p log10 log2 sqrt sin cos tan sinh cosh tanh fabs fmod hypot"
_MATH = {name: name for name in [*_AS_IN_NUMPY.split(), "isnan", "isinf", "isfinite"]}
_MATH |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2")}
_MATH |= {"pow": "power", "fsum": "sum"}


def _either(original: Any, rule: Callable[..., Any]) -> Any:
    @wraps(original)
    def patched(*args: Any, **options: Any) -> Any:
        return (rule if holds_symbols((args, options)) else original)(*args, **options)

    return patched


def _converting(original: Any, copies: bool) -> Any:
    """For the user's code, whose arrays all become stand-ins."""

    def patched(value: Any, dtype: Any = None, **options: Any) -> Any:
        if not symbols_in(value):
            return rules.assignable(original(value, dtype, **options))
        value = value[:] if isinstance(value, VariableView) else value
        value = value if isinstance(value, Symbolic) else traced(value)
        if isinstance(value, Traced) and dtype is not None and np.dtype(dtype) != value.dtype:
            return value.astype(dtype)
        return value.copy() if isinstance(value, Traced) and options.get("copy", copies) else value

    return patched


def _also_for_brian(original: Any, converting: Any) -> Any:
    """Its units pass everything through these. Compiled code would crash on a stand-in."""

    @wraps(original)
    def patched(value: Any, *args: Any, **options: Any) -> Any:
        by_brian = sys._getframe(1).f_globals.get("__name__", "").startswith("brian2.")
        return (converting if by_brian and holds_symbols(value) else original)(
            value, *args, **options
        )

    return patched


def _creating(original: Any) -> Any:
    return lambda *args, **options: rules.assignable(original(*args, **options))


class _Module:
    """A module as the user's code sees it."""

    def __init__(self, module: ModuleType, replaced: dict[int, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        is_module = isinstance(value, ModuleType)
        return _Module(value, self._replaced) if is_module else _adopted(value, self._replaced)


def _also_on_lists(function: Any, *args: Any, **options: Any) -> Any:
    """NumPy would make real numbers of a list of arrays before it asks their type."""
    listed = symbols_in([each for each in args if isinstance(each, list | tuple)])
    if not any(each.ndim for each in listed):
        return function(*args, **options)
    if function in REDUCTIONS:
        args = tuple(traced(each) if symbols_in(each) else each for each in args)
    return TRACE.apply(function, args, options)


def _adopted(value: Any, replaced: dict[int, Any]) -> Any:
    """SciPy's functions get real arrays for constants, since they may look at their memory."""
    new = replaced.get(id(value), value)
    if isinstance(new, type(np.sum)) and hasattr(new, "_implementation"):
        return partial(_also_on_lists, new)
    if not isinstance(new, FunctionType) or not (new.__module__ or "").startswith("scipy."):
        return new

    def patched(*args: Any, **options: Any) -> Any:
        if holds_symbols((args, options)):
            return new(*args, **options)
        return rules.assignable(new(*concrete(args), **concrete(options)))

    return patched


def _type(kind: type) -> type:
    """``float`` or ``int``, which still serves as a dtype and in ``isinstance``."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __call__(cls, *args: Any) -> Any:
            return traced(args[0]).astype(kind).item() if holds_symbols(args) else kind(*args)

    return Like(kind.__name__, (kind,), {"dtype": np.dtype(kind)})


def _over_all(original: Any, whole: Callable[..., Any]) -> Any:
    """A built-in that takes an iterable, and would otherwise branch or loop over it."""

    def patched(*args: Any, **options: Any) -> Any:
        several = len(args) > 1 and original is not sum
        values = args if several else args[0]
        values = values[:] if isinstance(values, VariableView) else values
        values = values if isinstance(values, Symbolic | np.ndarray) else list(values)
        rest = () if several else args[1:]
        if "key" in options or not holds_symbols(values):
            return original(values, *rest, **options)
        if original is sum:
            return sum(
                [*rest, *options.values()], np.sum(values, 0) if _is_array(values) else sum(values)
            )
        return whole(values)

    return patched


def _is_array(values: Any) -> bool:
    return isinstance(values, Symbolic)


def _extreme(pairwise: Any, values: Any) -> Any:
    return pairwise.reduce(values) if _is_array(values) else reduce(pairwise, values)


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Masked) else len(value)


def _in_a_row(_: Any, parts: Any) -> Any:
    parts = parts if isinstance(parts, tuple) else (parts,)
    return np.concatenate([np.atleast_1d(traced(each)) for each in parts])


def _sparse_product(matrix: Any, other: Any) -> Any:
    other = traced(other)
    return product(matrix, other) if other.ndim == 1 else linear(matrix.dot, (other,), {})


def _timed(timed: Any, time: Any, *column: Any) -> Any:
    upsampling = _find_K(float(brian2.defaultclock.dt), timed.dt)
    row = traced(np.rint(traced(time) / (timed.dt / upsampling)) / upsampling).astype(int)
    return traced(timed.values)[(np.clip(row, 0, len(timed.values) - 1), *column)]


def _interpolated(table: Any, x: Any) -> Any:
    if table._kind != "linear" or table.y.ndim != 1:
        raise Untraceable("only a linear interp1d can be traced. Use np.interp on a finer table.")
    x, xp, fp = traced(x), concrete(table.x), concrete(table.y)
    if not table._extrapolate:
        return np.interp(x, xp, fp, *concrete((table._fill_value_below, table._fill_value_above)))
    slopes = np.diff(fp) / np.diff(xp)
    below, above = np.minimum(x - xp[0], 0), np.maximum(x - xp[-1], 0)
    return np.interp(x, xp, fp) + slopes[0] * below + slopes[-1] * above


def _filtered(lfilter: Any, b: Any, a: Any, *args: Any, **options: Any) -> Any:
    return linear(partial(lfilter, concrete(b), concrete(a)), args, options)


def _sorted(values: Any, **options: Any) -> Any:
    values = list(values)
    if options.get("key") or not holds_symbols(values) or traced(values[0]).ndim:
        return sorted(values, **options)
    return [*np.sort(traced(values))][:: -1 if options.get("reverse") else 1]


def _replacements() -> Iterable[tuple[Any, str, Any]]:
    for name, own in _MATH.items():
        yield math, name, _either(getattr(math, name), getattr(np, own))
    yield math, "log", _either(math.log, lambda x, base=math.e: np.log(x) / np.log(base))
    for name in "floor", "ceil", "trunc":
        rounding = partial(lambda own, x: own(x).astype(int), getattr(np, name))
        yield math, name, _either(getattr(math, name), rounding)
    for name in "erf", "erfc":
        yield math, name, _either(getattr(math, name), getattr(special, name))
    for name in "softmax", "logsumexp":
        yield scipy.special, name, _either(getattr(scipy.special, name), getattr(special, name))
    for name, rule in special.NORMAL.items() if "scipy.stats" in sys.modules else ():
        normal = type(sys.modules["scipy.stats"].norm)
        yield normal, name, _either(getattr(normal, name), rule)
    if "scipy.interpolate" in sys.modules:
        table = sys.modules["scipy.interpolate"].interp1d
        yield table, "__call__", _either(table.__call__, _interpolated)
    if "scipy.signal" in sys.modules:
        lfilter = sys.modules["scipy.signal"].lfilter
        yield sys.modules["scipy.signal"], "lfilter", _either(lfilter, partial(_filtered, lfilter))
    for module, names in _LINEAR.items():
        for name in names.split() if module in sys.modules else ():
            original = getattr(sys.modules[module], name)
            rule = partial(lambda own, *args, **named: linear(own, args, named, False), original)
            yield sys.modules[module], name, _either(original, rule)
    yield type(np.r_), "__getitem__", _either(type(np.r_).__getitem__, _in_a_row)
    yield np.vectorize, "__call__", _either(np.vectorize.__call__, lambda f, *x: f.pyfunc(*x))
    exprel = brian2.exprel
    yield brian2, "exprel", _either(exprel, lambda x: elementwise("exprel", exprel(x.example), x))


def install() -> dict[int, Any]:
    """Returns each replacement by the id of its original."""
    TRACE.apply, fundamentalunits.unit_checking = rules.apply, False
    np.seterr(all="ignore")
    replaced = {id(each): _creating(each) for each in (np.zeros, np.ones)}
    replaced |= {id(original): new for original, new in drawing_functions()}
    replaced[id(np.float64)] = _type(np.float64)
    replaced[id(np.fromiter)] = lambda values, dtype, count=-1: traced(
        [*islice(values, None if count < 0 else count)]
    ).astype(dtype)
    replaced[id(np.empty)] = _creating(np.zeros)
    replaced[id(np.full)] = _either(_creating(np.full), lambda shape, x: np.zeros(shape) + x)
    for name in "array", "asarray", "asanyarray", "ascontiguousarray":
        original = getattr(np, name)
        replaced[id(original)] = converting = _converting(original, copies=name == "array")
        setattr(np, name, _also_for_brian(original, converting))
        replaced[id(getattr(np, name))] = converting
    for module, name, new in [*_replacements()]:
        replaced[id(getattr(module, name))] = new
        setattr(module, name, new)
    quantity = brian2.Quantity.__new__
    as_it_is = replaced[id(np.asarray)]
    brian2.Quantity.__new__ = lambda cls, value, *args, **options: (
        as_it_is(value)
        if holds_symbols(value)
        else quantity(cls, concrete(value), *args, **options)
    )
    brian2.TimedArray.__call__ = _either(brian2.TimedArray.__call__, _timed)
    for name in "__array_ufunc__", "__array_function__":
        setattr(VariableView, name, getattr(Symbolic, name))
    for kind in {base for each in (sparse.csr_matrix, sparse.csr_array) for base in each.__mro__}:
        for name in {"dot", "__matmul__", *["__mul__"] * (kind is sparse.spmatrix)} & {*vars(kind)}:
            setattr(kind, name, _either(vars(kind)[name], _sparse_product))
    return replaced


def adopt(reach: Reach, replaced: dict[int, Any]) -> None:
    """Put the patched functions, and stand-ins for arrays, where a callable finds them."""
    own = {
        "float": _type(float),
        "int": _type(int),
        "len": _length,
        "sorted": _sorted,
        "sum": _over_all(builtins.sum, np.sum),
        "max": _over_all(builtins.max, partial(_extreme, np.maximum)),
        "min": _over_all(builtins.min, partial(_extreme, np.minimum)),
        "any": _over_all(builtins.any, lambda values: np.any(traced(values))),
        "all": _over_all(builtins.all, lambda values: np.all(traced(values))),
    }
    for function in reach.of_type(FunctionType):
        if is_users(function.__globals__.get("__name__")):
            for name, new in own.items():
                if function.__globals__.get(name, vars(builtins)[name]) is vars(builtins)[name]:
                    function.__globals__[name] = new
    for slot in reach.slots.values():
        value = slot.value
        if isinstance(value, np.ndarray) and value.ndim and value.size <= _LARGEST_ADOPTED:
            replaced.setdefault(id(value), rules.assignable(value))
            replaced[id(slot)] = slot  # keeps the array, and so its id, in use
        if isinstance(value, GENERATORS):
            replaced.setdefault(id(value), Drawing(value))
        if isinstance(value, ModuleType) and not is_users(value.__name__):
            slot.assign(_Module(value, replaced))
        elif (new := _adopted(value, replaced)) is not value:
            slot.assign(new)
