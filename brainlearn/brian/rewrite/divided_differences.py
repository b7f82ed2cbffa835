"""Divided differences of exp, which solve chains of linear equations whatever their rates."""

import math
from functools import cache

from brian2 import Function

from brainlearn.ir import ONE, ZERO, Expr, apply

# Points this close are summed as a series, which these many terms make exact in float64.
_CLOSE = 0.25
_TERMS = 13


class ExpDifference(Function):
    """Stands for `exp_difference` of ``points`` arguments in abstract code."""

    def __init__(self, points: int) -> None:
        super().__init__(None, arg_units=[1] * points, return_unit=1)


def exp_difference(*points: Expr) -> Expr:
    """exp[a] = exp(a), exp[a, b] = (exp(b) - exp(a))/(b - a), and so on, with their limits."""
    if len(set(points)) == 1:
        return apply("exp", points[0]) / math.factorial(len(points) - 1)
    if len(points) == 2 and any(point.equals(0) for point in points):
        return apply("exprel", points[0] + points[1])
    ordered = _descending(list(points))

    @cache
    def difference(first: int, last: int) -> Expr:
        top = apply("exp", ordered[first])
        span = ordered[last] - ordered[first]
        if last == first + 1:
            return top * apply("exprel", span)
        # Each branch gets harmless arguments where it is not taken, so that no gradient is NaN.
        close = apply("gt", span, -_CLOSE)
        offsets = [
            apply("where", close, point - ordered[first], 0.0)
            for point in ordered[first + 1 : last + 1]
        ]
        change = difference(first + 1, last) - difference(first, last - 1)
        apart = change / apply("where", close, 1.0, span)
        return apply("where", close, top * _series(offsets), apart)

    return difference(0, len(points) - 1)


def _descending(points: list[Expr]) -> list[Expr]:
    for end in range(len(points) - 1, 0, -1):
        for place in range(end):
            a, b = points[place : place + 2]
            swap = apply("lt", a, b)
            points[place : place + 2] = apply("where", swap, b, a), apply("where", swap, a, b)
    return points


def _series(offsets: list[Expr]) -> Expr:
    """exp[0, *offsets]: its terms are the complete symmetric polynomials over factorials."""
    polynomials = [offsets[0]] * _TERMS
    polynomials[0] = ONE
    for degree in range(2, _TERMS):
        polynomials[degree] = polynomials[degree - 1] * offsets[0]
    for offset in offsets[1:]:
        for degree in range(1, _TERMS):
            polynomials[degree] = polynomials[degree] + polynomials[degree - 1] * offset
    terms = (
        polynomial * (1 / math.factorial(degree + len(offsets)))
        for degree, polynomial in reversed(list(enumerate(polynomials)))
    )
    return sum(terms, ZERO)
