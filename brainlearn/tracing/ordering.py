"""Sorting, quantiles and membership of stand-ins, from comparisons of all pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from brainlearn.tracing.graph import Untraceable
from brainlearn.tracing.values import NP, Masked, concrete, holds_symbols, traced

_MOST_PAIRS = 2**22


def _check_pairs(count: int) -> None:
    if count > _MOST_PAIRS:
        raise Untraceable(
            f"it compares {count:,} pairs of values at each call, and the limit is "
            f"{_MOST_PAIRS:,}. Use a mean, an extreme or a fixed threshold."
        )


def _along(function: Callable[[Any], Any], values: Any, axis: int | None) -> Any:
    """``function`` works on the last axis."""
    if axis is None:
        return function(traced(values).flatten())
    return np.moveaxis(function(np.moveaxis(traced(values), axis, -1)), -1, axis)


def _order(values: Any) -> Any:
    places = np.arange(values.shape[-1])
    _check_pairs(values.size * len(places))
    own, other = values[..., None], values[..., None, :]
    ranks = np.sum(np.where(places < places[:, None], other <= own, other < own), -1)
    return np.sum(np.where(ranks[..., None, :] == places[:, None], places, 0), -1)


def _sorted(values: Any) -> Any:
    starts = np.arange(values.size).reshape(values.shape)[..., :1]
    return values.flatten()[_order(values) + starts]


def sort(values: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    return _along(_sorted, values, axis)


def argsort(values: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    if not stable and kind not in ("stable", "mergesort"):
        _unordered()
    return _along(_order, values, axis)


def _unordered(*args: Any, **options: Any) -> Any:
    raise Untraceable(
        "NumPy leaves the order of some of these values open, and it differs between processors. "
        "Use np.sort, or np.argsort with kind='stable'."
    )


def quantile(whole: float, values: Any, q: Any, axis: int | None = None) -> Any:
    ordered = np.moveaxis(sort(values, axis), axis or 0, 0)
    place = np.asarray(concrete(q)) / whole * (len(ordered) - 1)
    low, high = ordered[np.floor(place).astype(int)], ordered[np.ceil(place).astype(int)]
    return low + (high - low) * (place % 1).reshape(place.shape + (1,) * (ordered.ndim - 1))


def isin(values: Any, among: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    if isinstance(values, Masked):
        return Masked(isin(values.whole, among, invert=invert), values.mask)
    values = traced(values)
    flags: Any
    if isinstance(among, Masked) and among.positions and values.dtype.kind in "iu":
        flags = among.mask.flags
        found = flags[np.clip(values, 0, flags.size - 1)] & (values >= 0) & (values < flags.size)
    else:
        flags, among = (among.mask.flags, among.whole) if isinstance(among, Masked) else (1, among)
        _check_pairs(values.size * (among := traced(among).flatten()).size)
        same = np.expand_dims(values, -1) == among
        found = np.any(np.logical_and(same, np.ravel(flags)), -1)
    return ~found if invert else found


def searchsorted(table: Any, values: Any, side: str = "left") -> Any:
    table, place = traced(concrete(table)), np.zeros(np.shape(values), int)
    for power in reversed(range(len(table).bit_length())):
        further = np.minimum(place + 2**power, len(table))
        entry = table[further - 1]
        place = np.where(entry < values if side == "left" else entry <= values, further, place)
    return place


def digitize(values: Any, bins: Any, right: bool = False) -> Any:
    bins, side = np.asarray(concrete(bins)), "left" if right else "right"
    if bins[0] > bins[-1]:
        return len(bins) - searchsorted(bins[::-1], values, side)
    return searchsorted(bins, values, side)


def histogram(values: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if (range is None and not np.ndim(bins)) or holds_symbols((bins, range)):
        raise Untraceable("the edges of its bins change. Give fixed edges, or a range.")
    edges = np.histogram_bin_edges([], concrete(bins), concrete(range))[:, None]
    values = traced(values).flatten()
    _check_pairs(values.size * len(edges))
    ends = np.r_[edges[1:-1], np.nextafter(edges[-1:], np.inf)]  # the last bin holds its end
    inside = (values >= edges[:-1]) & (values < ends)
    return np.sum(inside if weights is None else inside * np.ravel(weights), 1), edges[:, 0]


ORDERING: dict[Any, Callable[..., Any]] = {
    NP.sort: sort,
    NP.argsort: argsort,
    **dict.fromkeys([NP.partition, NP.argpartition], _unordered),
    NP.median: lambda values, axis=None: quantile(1, values, 0.5, axis),
    NP.quantile: partial(quantile, 1),
    NP.percentile: partial(quantile, 100),
    NP.isin: isin,
    NP.searchsorted: searchsorted,
    NP.digitize: digitize,
    NP.histogram: histogram,
}
