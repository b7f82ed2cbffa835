"""What each of NumPy's functions does with stand-ins."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from brainlearn.tracing.formulas import FORMULAS, ONLY_FOR_BOOLEANS
from brainlearn.tracing.graph import Untraceable
from brainlearn.tracing.linear import Complex, linear
from brainlearn.tracing.ordering import ORDERING, searchsorted
from brainlearn.tracing.reductions import IDENTITIES, REDUCTIONS, einsum, reduced
from brainlearn.tracing.special import SPECIAL
from brainlearn.tracing.values import (
    NP,
    Mask,
    Masked,
    Symbolic,
    Traced,
    concrete,
    each_leaf,
    elementwise,
    holds_symbols,
    of_ids,
    settled,
    symbols_in,
    traced,
)


def _named(module: Any, names: str) -> set[Any]:
    return {getattr(module, name) for name in names.split()}


# These only move the values of their first argument about, or put zeros among them.
_MOVING = _named(
    np,
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims atleast_1d atleast_2d copy "
    "broadcast_to roll flip fliplr flipud rot90 tile repeat take delete split array_split diag "
    "diagonal tril triu resize",
) | _named(np.fft, "fftshift ifftshift")
_JOINING = _named(np, "concatenate stack hstack vstack column_stack")
_LINEAR = (
    _named(np, "cumsum diff ediff1d gradient linspace trapezoid trace")
    | _named(np.fft, "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn")
    | {np.add.reduceat, np.add.accumulate}
)
_BILINEAR = _named(np, "convolve correlate einsum tensordot kron vdot")
_WRITING = {np.add.at, np.copyto, np.fill_diagonal, np.putmask}
_LINEAR_IN_COMPLEX = _named(np, "add subtract negative positive conjugate real imag")


def apply(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    options = dict(options)
    out, chosen = options.pop("out", None), options.pop("where", True)
    (out,) = out if isinstance(out, tuple) else (out,)
    args, options = each_leaf(lambda each: each, (args, options))
    result = _result(function, args, options)
    if chosen is not True:
        if out is None or not isinstance(function, np.ufunc):
            raise Untraceable("'where=' can be traced only in an elementwise function with 'out='.")
        result = np.where(chosen, result, out)
    if out is None or isinstance(out, Complex):
        return settled(result) if isinstance(result, Traced) else result
    if isinstance(out, Masked):
        out.whole, out.positions = result.whole, False
    elif isinstance(out, np.ndarray) and holds_symbols(result):
        raise Untraceable(
            "it writes what changes into an array that lasts, and so has a memory. Keep that in a "
            "variable of a group."
        )
    else:
        out[...] = concrete(result) if isinstance(out, np.ndarray) else result
    return out


def _result(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name, owner = function.__name__, getattr(function, "__self__", None)
    is_complex = any(isinstance(each, Complex) for each in symbols_in(args))
    if function in _MOVING | _JOINING:
        return linear(function, args, options) if is_complex else _moved(function, args, options)
    if function not in _WRITING and not holds_symbols((args, options)):
        return _for_real(function, args, options)
    if rule := _RULES.get(function):
        try:
            return rule(*args, **options)
        except TypeError as error:
            if unknown := [each for each in options if f"keyword argument '{each}'" in str(error)]:
                raise Untraceable(f"'{name}' can be traced only without '{unknown[0]}='.") from None
            raise
    if function is np.einsum and not is_complex and sum(map(holds_symbols, args)) > 1:
        return einsum(*args)
    if function in _LINEAR | _BILINEAR:
        return linear(function, args, options, jointly=function in _LINEAR)
    if isinstance(function, np.ufunc) and name in FORMULAS:
        return _elementwise(name, partial(function, **options), *args)
    if name == "reduce" and isinstance(owner, np.ufunc) and owner.__name__ in IDENTITIES:
        options.setdefault("axis", 0)
        return reduced(owner.__name__, *args, **options)
    if name == "outer" and isinstance(owner, np.ufunc):
        first, second = map(traced, args)
        return owner(first.reshape(first.shape + (1,) * second.ndim), second)
    if not all(isinstance(each, Traced) and each.is_steady for each in symbols_in((args, options))):
        raise Untraceable(
            f"'{name}' cannot be traced. Compute with NumPy's arithmetic, np.where and sums."
        )
    return _for_real(function, args, options)


def _for_real(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return assignable(function(*concrete(args), **concrete(options)))


def assignable(value: Any) -> Any:
    """An array of real numbers as a stand-in, into which others can then be written."""
    real = isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf"
    return traced(value) if real else value


def _moved(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    first, *rest = args
    parts = [traced(each) for each in (first if function in _JOINING else [first])]
    dtype = np.result_type(*{part.dtype for part in parts})
    ids = [part.astype(dtype).ids for part in parts] if function in _JOINING else parts[0].ids
    return each_leaf(
        lambda found: of_ids(found, dtype), function(ids, *concrete(rest), **concrete(options))
    )


def _elementwise(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    for picked in (each for each in operands if isinstance(each, Masked)):
        return Masked(_elementwise(name, function, *picked.alike(operands)), picked.mask)
    if any(isinstance(each, Complex) or _is_complex_constant(each) for each in operands):
        return _in_complex(name, function, operands)
    parts = [each if np.isscalar(each) else traced(each) for each in operands]
    example = function(*(each.example if isinstance(each, Traced) else each for each in parts))
    if name in ONLY_FOR_BOOLEANS and example.dtype != bool:
        raise Untraceable("the bits of integers cannot be traced. Use // and % instead.")
    return elementwise(name, example, *parts)


def _is_complex_constant(value: Any) -> bool:
    return not symbols_in(value) and np.iscomplexobj(value)


def _in_complex(name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    if name == "absolute":
        return np.hypot(np.real(operands[0]), np.imag(operands[0]))
    if getattr(np, name) in _LINEAR_IN_COMPLEX:
        return linear(function, operands, {})
    if name == "exp":
        size, angle = np.exp(np.real(operands[0])), np.imag(operands[0])
        return size * np.cos(angle) + 1j * (size * np.sin(angle))
    if name == "square" or (name == "power" and np.array_equal(concrete(operands[1]), 2)):
        return operands[0] * operands[0]
    if name == "multiply" and all(map(holds_symbols, operands)):
        (a, b), (c, d) = ((np.real(each), np.imag(each)) for each in operands)
        return a * c - b * d + 1j * (a * d + b * c)
    if name == "multiply" or (name == "divide" and not holds_symbols(operands[1])):
        return linear(function, operands, {}, jointly=False)
    raise Untraceable(f"'{name}' of complex values cannot be traced. Take their real parts first.")


def _where(condition: Any, *sides: Any) -> Any:
    return _elementwise("where", np.where, condition, *sides) if sides else _nonzero(condition)


def _nonzero(values: Any) -> Any:
    flags = traced(values).astype(bool)
    if flags.is_steady or flags.ndim != 1:
        return np.nonzero(flags.concrete())
    return (Masked(np.arange(flags.size), Mask(flags), positions=True),)


def _clip(values: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Any:
    low, high = named.get("min", a_min), named.get("max", a_max)
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def _round(values: Any, decimals: int = 0) -> Any:
    return np.rint(values * 10.0**decimals) / 10.0**decimals if decimals else np.rint(values)


def _part(function: Any, values: Any) -> Any:
    if isinstance(values, Complex):
        return linear(function, (values,), {})
    return values if function is np.real else np.zeros_like(values)


def _filled_like(function: Any, values: Any, *args: Any, **options: Any) -> Any:
    if function is np.full_like:
        filled = np.zeros_like(values, *args[1:], **options)
        return np.broadcast_to(traced(args[0]).astype(filled.dtype), filled.shape).copy()
    if isinstance(values, Masked):
        return Masked(function(values.whole, *args, **options), values.mask)
    function = np.zeros_like if function is np.empty_like else function
    return assignable(function(np.zeros(np.shape(values), values.dtype), *args, **options))


def _pad(values: Any, widths: Any, mode: str = "constant", **options: Any) -> Any:
    if mode in ("edge", "wrap", "reflect", "symmetric", "constant") and not options:
        return _moved(np.pad, (values, widths, mode), {})
    if mode != "constant":
        raise Untraceable(f"padding with mode '{mode}' and options cannot be traced.")
    return linear(np.pad, (values, widths, mode), options)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = traced(x), traced(concrete(xp)), traced(fp)
    low = np.clip(searchsorted(xp, x, "right") - 1, 0, len(xp) - 2)
    inside = ((fp[1:] - fp[:-1]) / (xp[1:] - xp[:-1]))[low] * (x - xp[low]) + fp[low]
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)


def _select(conditions: Any, choices: Any, default: Any = 0) -> Any:
    for condition, choice in reversed([*zip(conditions, choices, strict=True)]):
        default = np.where(condition, choice, default)
    return default


def _piecewise(x: Any, conditions: Any, pieces: Any) -> Any:
    values = [piece(x) if callable(piece) else piece for piece in pieces]
    return _select(conditions, values[: len(conditions)], *values[len(conditions) :])


def _polyval(coefficients: Any, x: Any) -> Any:
    total: Any = 0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def _append(values: Any, more: Any, axis: int | None = None) -> Any:
    parts = [np.ravel(each) if axis is None else each for each in map(traced, (values, more))]
    return np.concatenate(parts, axis or 0)


def _accumulated(pairwise: Any, values: Any, axis: int | None = 0) -> Any:
    """In steps that double, so that the depth is logarithmic."""
    values = traced(values).flatten() if axis is None else np.moveaxis(traced(values), axis, 0)
    for power in range((len(values) - 1).bit_length()):
        step = 2**power
        values = np.concatenate([values[:step], pairwise(values[:-step], values[step:])])
    return np.moveaxis(values, 0, axis or 0)


def _unravel_index(index: Any, shape: Any) -> Any:
    shape = concrete(shape)
    return tuple(index // math.prod(shape[k + 1 :]) % shape[k] for k in range(len(shape)))


def _apply_along_axis(function: Any, axis: int, values: Any, *args: Any) -> Any:
    lines = np.moveaxis(traced(values), axis, -1)
    found = traced([function(each, *args) for each in lines.reshape(-1, lines.shape[-1])])
    outer, axis = lines.ndim - 1, axis % lines.ndim
    found = found.reshape(lines.shape[:-1] + found.shape[1:])
    return np.moveaxis(found, range(outer, found.ndim), range(axis, axis + found.ndim - outer))


def _fill_diagonal(target: Any, values: Any) -> None:
    target[(np.arange(min(target.shape)),) * target.ndim] = values


def _take_along_axis(values: Any, places: Any, axis: int = -1) -> Any:
    key = [*np.indices(places.shape)]
    key[axis] = places
    return traced(values)[tuple(key)]


def _attribute(name: str, values: Any) -> Any:
    return getattr(values if isinstance(values, Symbolic) else traced(values), name)


_RULES: dict[Any, Callable[..., Any]] = {
    **REDUCTIONS,
    **ORDERING,
    **SPECIAL,
    NP.divmod: lambda a, b: (a // b, a % b),
    NP.logical_and.reduce: lambda values, axis=0: np.all(traced(values), axis),
    NP.logical_or.reduce: lambda values, axis=0: np.any(traced(values), axis),
    NP.cumprod: partial(_accumulated, np.multiply, axis=None),
    **{
        each.accumulate: partial(_accumulated, each)
        for each in (np.multiply, np.maximum, np.minimum)
    },
    NP.allclose: lambda *args, **options: np.all(np.isclose(*args, **options)),
    NP.array_equal: lambda a, b: np.shape(a) == np.shape(b) and np.all(np.equal(a, b)),
    NP.unravel_index: _unravel_index,
    NP.apply_along_axis: _apply_along_axis,
    NP.fill_diagonal: _fill_diagonal,
    NP.putmask: lambda target, mask, new: np.copyto(target, np.where(mask, new, target)),
    NP.take_along_axis: _take_along_axis,
    NP.where: _where,
    NP.nonzero: _nonzero,
    NP.flatnonzero: lambda values: _nonzero(np.ravel(values))[0],
    NP.clip: _clip,
    **dict.fromkeys([NP.round, NP.around], _round),
    **{each: partial(_part, each) for each in (np.real, np.imag)},
    NP.angle: lambda values: np.arctan2(np.imag(values), np.real(values)),
    **{
        each: partial(_filled_like, each)
        for each in (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
    },
    **{each: partial(_attribute, each.__name__) for each in (np.shape, np.size, np.ndim)},
    NP.iscomplexobj: lambda values: isinstance(values, Complex),
    NP.isclose: lambda a, b, rtol=1e-5, atol=1e-8: np.abs(a - b) <= atol + rtol * np.abs(b),
    NP.nan_to_num: lambda values, nan=0.0: np.where(np.isnan(values), nan, values),
    NP.pad: _pad,
    NP.append: _append,
    NP.insert: lambda values, at, *rest: linear(np.insert, (values, concrete(at), *rest), {}),
    NP.copyto: lambda target, values: target.__setitem__(..., values),
    NP.linalg.solve: lambda matrix, values: np.linalg.inv(concrete(matrix)) @ traced(values),
    NP.interp: _interp,
    NP.select: _select,
    NP.piecewise: _piecewise,
    NP.polyval: _polyval,
}
