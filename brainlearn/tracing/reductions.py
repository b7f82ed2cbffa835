"""Sums, extremes and statistics of stand-ins."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from brainlearn.tracing.graph import Untraceable
from brainlearn.tracing.linear import Complex, linear, product
from brainlearn.tracing.values import NP, TRACE, Masked, Traced, concrete, of_ids, traced

# By the name of the ufunc that is repeated.
IDENTITIES = {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf}


def _in_segments(op: str, example: np.ndarray, terms: Traced, segments: np.ndarray) -> Traced:
    ids = TRACE.graph.add(f"reduce_{op}", example, terms.ids, detail=segments.ravel())
    return of_ids(ids, example.dtype)


def reduced(
    op: str, values: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Any:
    if isinstance(values, Complex) and op == "add":
        return linear(np.sum, (values, axis), {"keepdims": keepdims})
    if isinstance(values, Masked):
        filled = np.where(values.mask.flags, values.whole, IDENTITIES[op])
        return reduced(op, filled, values.mask.along(axis))
    values = traced(values)
    kept = getattr(np, op).reduce(values.example, axis, dtype, keepdims=True)
    segments = np.broadcast_to(np.arange(kept.size).reshape(kept.shape), values.shape)
    result = _in_segments(op, kept, values, segments)
    return result if keepdims else np.squeeze(result, axis)


def _count(values: Any, axis: Any) -> Any:
    if isinstance(values, Masked):
        return np.sum(values.mask.flags, values.mask.along(axis))
    values = values if isinstance(values, Complex) else traced(values)
    return values.size if axis is None else math.prod(np.take(values.shape, np.ravel(axis)))


def mean(values: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return reduced("add", values, axis, dtype, keepdims) / _count(values, axis)


def variance(values: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    values = values if isinstance(values, Masked) else traced(values)
    squares = np.square(values - mean(values, axis, keepdims=axis is not None))
    return reduced("add", squares, axis, keepdims=keepdims) / (_count(values, axis) - ddof)


def average(values: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return mean(values, axis)
    values, weights = traced(values), traced(weights)
    if weights.shape != values.shape:
        values, axis = np.moveaxis(values, axis, -1), -1
    return np.sum(values * weights, axis) / np.sum(weights, axis)


def norm(values: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    sizes, options = np.abs(values), {"axis": axis, "keepdims": keepdims}
    if ord is not None and axis is None and np.ndim(values) > 1:
        raise Untraceable("of a matrix, only the default norm can be traced.")
    if ord == math.inf:
        return np.max(sizes, **options)
    return np.sum(sizes ** (ord or 2), **options) ** (1 / (ord or 2))


def _count_nonzero(values: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return reduced("add", np.not_equal(values, 0), axis, keepdims=keepdims)


def _range(values: Any, axis: Any = None) -> Any:
    return np.max(values, axis) - np.min(values, axis)


def _place_of(op: str, values: Any, axis: int | None = None) -> Any:
    values = np.ravel(traced(values)) if axis is None else np.moveaxis(traced(values), axis, -1)
    found, length = values == reduced(op, values, -1, keepdims=True), values.shape[-1]
    return reduced("minimum", np.where(found, np.arange(length), length), -1)


def bincount(bins: Any, weights: Any = None, minlength: int = 0) -> Any:
    if isinstance(bins, Masked) and bins.whole.is_steady and weights is None:
        bins, weights = bins.whole, bins.mask.flags
        if minlength <= np.max(concrete(bins)):  # its length would depend on what is picked
            raise Untraceable("the length of this count changes. Give all of it as 'minlength'.")
        return bincount(bins, weights, minlength).astype(int)
    bins, weights = (
        np.asarray(concrete(bins)),
        traced(np.ones(len(bins)) if weights is None else weights),
    )
    return _in_segments("add", np.bincount(bins, weights.example, minlength), weights, bins)


def add_at(target: Any, places: Any, values: Any) -> None:
    places = np.arange(len(target))[concrete(places)]
    target += bincount(places, np.broadcast_to(traced(values), places.shape), len(target))


def matmul(first: Any, second: Any) -> Any:
    if any(isinstance(each, Complex) or np.iscomplexobj(each) for each in (first, second)):
        return linear(np.dot, (first, second), {}, jointly=False)
    first, second = traced(first), traced(second)
    np.dot(first.example, second.example)  # for its error, if the shapes do not fit
    if 0 in (first.ndim, second.ndim):
        return first * second
    if (first.ndim, second.ndim) == (2, 1) and first.is_constant:
        return product(first.example, second)
    if (first.ndim, second.ndim) == (1, 2) and second.is_constant:
        return product(second.example.T, first)
    if max(first.ndim, second.ndim) > 2:
        raise Untraceable("only products of vectors and matrices can be traced.")
    if second.ndim == 1:
        return reduced("add", first * second, -1)
    return reduced("add", first[..., None] * second, -2)


def einsum(form: str, *operands: Any) -> Any:
    """Of several that change: the product over all the letters, and then a sum."""
    given, arrow, kept = form.replace(" ", "").partition("->")
    terms, letters = given.split(","), sorted({*given} - {","})
    if "." in form or any(len({*term}) < len(term) for term in terms):
        raise Untraceable("this einsum cannot be traced. Name each axis once in an operand.")
    kept = kept if arrow else "".join(each for each in letters if given.count(each) == 1)
    letters, total = [*kept, *(each for each in letters if each not in kept)], traced(1)
    for term, operand in zip(terms, operands, strict=True):
        spread = traced(operand).transpose([term.index(x) for x in letters if x in term])
        total = total * np.expand_dims(spread, [k for k, x in enumerate(letters) if x not in term])
    return reduced("add", total, tuple(range(len(kept), len(letters))))


def covariance(first: Any, second: Any = None) -> Any:
    rows = np.vstack([traced(each) for each in (first, second) if each is not None])
    rows = rows - mean(rows, 1, keepdims=True)
    return np.squeeze(matmul(rows, rows.T) / (rows.shape[1] - 1))


def correlation(first: Any, second: Any = None) -> Any:
    matrix = covariance(first, second)
    spreads = np.sqrt(np.diag(matrix))
    return np.clip(matrix / spreads[:, None] / spreads, -1, 1)


def _without_nan(op: str, values: Any, axis: Any = None) -> Any:
    found = reduced(op, np.where(np.isnan(values), IDENTITIES[op], values), axis)
    return np.where(np.all(np.isnan(values), axis), math.nan, found)


def _nanvar(values: Any, axis: Any = None) -> Any:
    middle = np.nanmean(values, axis)
    return np.nanmean(
        np.square(values - np.expand_dims(middle, () if axis is None else axis)), axis
    )


REDUCTIONS: dict[Any, Callable[..., Any]] = {
    NP.sum: partial(reduced, "add"),
    NP.prod: partial(reduced, "multiply"),
    **dict.fromkeys([NP.max, NP.amax], partial(reduced, "maximum")),
    **dict.fromkeys([NP.min, NP.amin], partial(reduced, "minimum")),
    NP.ptp: _range,
    NP.mean: mean,
    NP.nansum: lambda values, axis=None: np.sum(np.nan_to_num(values), axis),
    NP.nanmean: lambda values, axis=None: np.nansum(values, axis) / np.sum(values == values, axis),
    NP.nanmax: partial(_without_nan, "maximum"),
    NP.nanmin: partial(_without_nan, "minimum"),
    NP.nanvar: _nanvar,
    NP.nanstd: lambda values, axis=None: np.sqrt(_nanvar(values, axis)),
    NP.cov: covariance,
    NP.corrcoef: correlation,
    NP.average: average,
    NP.var: variance,
    NP.std: lambda *args, **options: np.sqrt(variance(*args, **options)),
    NP.linalg.norm: norm,
    NP.count_nonzero: _count_nonzero,
    NP.any: lambda *args, **options: _count_nonzero(*args, **options) > 0,
    NP.all: lambda values, *args, **options: ~np.any(np.equal(values, 0), *args, **options),
    NP.argmax: partial(_place_of, "maximum"),
    NP.argmin: partial(_place_of, "minimum"),
    NP.bincount: bincount,
    NP.add.at: add_at,
    **dict.fromkeys([NP.dot, NP.matmul], matmul),
    NP.inner: lambda first, second: matmul(first, np.transpose(second)),
    NP.outer: lambda first, second: np.ravel(traced(first))[:, None] * np.ravel(traced(second)),
}
