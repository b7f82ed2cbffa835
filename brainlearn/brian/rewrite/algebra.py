"""Spare sympy the work that makes Brian2's exact method take seconds. No result changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import sympy
from sympy.core.random import uniform

_EXPONENTIAL = sympy.MatrixBase.exp


@contextmanager
def quick_algebra() -> Iterator[None]:
    with (
        patch("sympy.core.random.random_complex_number", _random_point),
        patch.object(sympy.MatrixBase, "exp", lambda m: type(m)(_exponential(m.as_immutable()))),
    ):
        yield


def _random_point(a: float, b: float, c: float, d: float, **options: Any) -> sympy.Expr:
    """Where sympy tries whether a formula is zero. It would search for neat fractions nearby."""
    return sympy.Rational(uniform(a, c)) + sympy.I * sympy.Rational(uniform(b, d))


@lru_cache(256)
def _exponential(matrix: sympy.ImmutableMatrix) -> sympy.ImmutableMatrix:
    """Brian2's own cache tells apart groups that differ only in their size or their constants."""
    return _EXPONENTIAL(matrix.as_mutable()).as_immutable()
