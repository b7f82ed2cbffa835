"""SciPy's special functions of stand-ins, in NumPy's arithmetic and exact to rounding."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from brainlearn.tracing.values import traced

_TAYLOR = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(12)]


@cache
def _tail() -> list[float]:
    """``erfcx(x)/t`` is smooth in ``t = 3/(3 + x)``. These are its coefficients in ``2*t - 1``."""

    def scaled(y: Any) -> Any:
        return special.erfcx(6 / (y + 1) - 3) * 2 / (y + 1)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 23))[::-1].tolist()


def erfc(x: Any) -> Any:
    t = 3 / (3 + np.where(x < 0, -x, x))  # abs would have no slope at zero
    beyond = t * np.exp(-x * x) * np.polyval(_tail(), 2 * t - 1)
    return np.where(x < 0, 2 - beyond, beyond)


def erf(x: Any) -> Any:
    near = np.clip(x, -0.5, 0.5)
    return np.where(near == x, near * np.polyval(_TAYLOR[::-1], near * near), 1 - erfc(x))


def ndtr(x: Any) -> Any:
    return erfc(-x / math.sqrt(2)) / 2


def softmax(values: Any, axis: Any = None) -> Any:
    values = traced(values)
    sizes = np.exp(values - np.max(values, axis, keepdims=True))
    return sizes / np.sum(sizes, axis, keepdims=True)


def logsumexp(values: Any, axis: Any = None) -> Any:
    values = traced(values)
    sizes = np.exp(values - np.max(values, axis, keepdims=True))
    return np.log(np.sum(sizes, axis)) + np.max(values, axis)


def _sinc(x: Any) -> Any:
    angle = math.pi * np.where(x == 0, 1, x)
    return np.where(x == 0, 1, np.sin(angle) / angle)


def _standard(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda _, x, loc=0, scale=1: function((traced(x) - loc) / scale, scale)


NORMAL = {
    "cdf": _standard(lambda z, scale: ndtr(z)),
    "sf": _standard(lambda z, scale: ndtr(-z)),
    "pdf": _standard(lambda z, scale: np.exp(-z * z / 2) / math.sqrt(2 * math.pi) / scale),
}
SPECIAL: dict[Any, Callable[..., Any]] = {
    special.erf: erf,
    special.erfc: erfc,
    special.ndtr: ndtr,
    special.logit: lambda x: np.log(x / (1 - x)),
    np.sinc: _sinc,
}
