"""Any linear function, Fourier transforms among them, as a product with a fixed matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from brainlearn.tracing.graph import Untraceable, digest_of
from brainlearn.tracing.values import TRACE, Symbolic, Traced, each_leaf, of_ids, traced

_MOST_ENTRIES = 2**26
# Of a row's largest entry: what a Fourier transform leaves of a zero, and a long sum's rounding.
_NOISE, _ROUNDING = 1e-15, 1e-13


class Complex(Symbolic):
    """Complex values, kept as a linear ``function`` of the real ``source`` until they are real."""

    def __init__(self, source: Traced, function: Callable[[np.ndarray], Any]) -> None:
        self.source, self.function = source, function
        example = np.asarray(function(source.example))
        self.shape, self.size, self.ndim = example.shape, example.size, example.ndim
        self.dtype = example.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return linear(lambda values: values[key], (self,), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        def assigned(values: np.ndarray, new: Any) -> np.ndarray:
            values = values.copy()
            values[key] = new
            return values

        vars(self).update(vars(linear(assigned, (Complex(self.source, self.function), value), {})))


def linear(
    function: Any, args: tuple[Any, ...], options: dict[str, Any], jointly: bool = True
) -> Any:
    """Apply a function that is linear in its stand-ins: in all ``jointly``, or in any one."""
    parts: list[Complex] = []

    def noted(value: Any) -> Any:
        if isinstance(value, Traced) and value.is_constant:
            return value.example
        if isinstance(value, Complex):
            parts.append(Complex(value.source, value.function))
        elif isinstance(value, Symbolic):
            shape = traced(value).shape
            parts.append(Complex(value.astype(float).flatten(), lambda x: x.reshape(shape)))
        return parts[-1] if isinstance(value, Symbolic) else value

    noted_args = [each_leaf(noted, each) for each in (*args, options)]
    if not jointly and sum(map(_holds_a_part, noted_args)) > 1:
        raise Untraceable(
            "both sides of this product change. Keep one of them fixed, or sum real products."
        )
    ids, places = np.unique(np.concatenate([p.source.ids for p in parts]), return_inverse=True)
    ends = np.cumsum([part.source.size for part in parts])
    places_of = dict(zip(map(id, parts), np.split(places, ends[:-1]), strict=True))

    def whole(x: np.ndarray) -> Any:
        def given(value: Any) -> Any:
            return value.function(x[places_of[id(value)]]) if type(value) is Complex else value

        *own, named = each_leaf(given, noted_args)
        return function(*own, **named)

    result = Complex(of_ids(ids, float), whole)
    return result if result.dtype.kind == "c" else _as_product(result)


def _holds_a_part(value: Any) -> bool:
    found: list[Any] = []
    each_leaf(found.append, value)
    return any(type(each) is Complex for each in found)


def _as_product(values: Complex) -> Any:
    inputs = values.source.size
    if inputs * values.size > _MOST_ENTRIES:
        raise Untraceable(
            f"it maps {inputs:,} values to {values.size:,}, and the limit is a matrix of "
            f"{_MOST_ENTRIES:,} entries. Use Synapses with a summed variable, or a sparse matrix."
        )
    offset = np.ravel(values.function(np.zeros(inputs)))

    def matrix() -> list[Any]:
        columns = np.empty((inputs, values.size))
        for place, column in enumerate(columns):
            column[:] = np.ravel(values.function(np.eye(1, inputs, place)[0])) - offset
        sizes = np.abs(columns)
        columns[sizes < _NOISE * sizes.max(0)] = 0
        return _factors(columns.T)

    result = _through(values.function, matrix, values.source)
    return (result + offset if offset.any() else result).reshape(values.shape)


def product(matrix: Any, vector: Traced) -> Traced:
    """With a dense or a sparse matrix."""
    if sparse.issparse(matrix):
        return _through(matrix.dot, lambda: [sparse.coo_array(matrix)], vector)
    return _through(matrix.dot, lambda: _factors(matrix), vector)


def _through(function: Any, factors: Callable[[], list[Any]], vector: Traced) -> Traced:
    """Each path asks for the same product again, which is known by what it makes of one vector."""
    key = digest_of(vector.ids, np.ravel(function(np.random.default_rng(0).random(vector.size))))
    if key not in TRACE.products:
        for factor in factors():
            example = factor @ vector.example.astype(float)
            vector = of_ids(TRACE.graph.add("linear", example, vector.ids, detail=factor), float)
        TRACE.products[key] = vector.ids
    return of_ids(TRACE.products[key].copy(), float)


def _factors(matrix: np.ndarray) -> list[Any]:
    """The matrix in its cheapest form, in order of use. Pools and smooth rings have a low rank."""
    matrix = matrix.astype(float)
    entries, allowed = np.count_nonzero(matrix), _ROUNDING * np.abs(matrix).max(1, initial=0)
    generator, rank = np.random.default_rng(0), 4
    while 3 * rank * sum(matrix.shape) <= entries:
        basis = np.linalg.qr(matrix.T @ generator.standard_normal((len(matrix), rank)))[0]
        weights = matrix @ basis
        if (np.abs(weights @ basis.T - matrix).max(1) <= allowed).all():
            return [basis.T.copy(), weights]
        rank *= 2
    return [matrix if 8 * entries > matrix.size else sparse.coo_array(matrix)]
