"""Values that are linear in the present and the past of some signals."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

# A sum this far below its terms has cancelled, and is only their rounding.
_CANCELLED = 1e-11


@dataclass(frozen=True, eq=False)
class Signal:
    """A vector for each step, which is zero before the first: a ``variable``, or else spikes."""

    owner: str
    size: int
    variable: str = ""

    @property
    def label(self) -> str:
        return ".".join(filter(None, (self.owner, self.variable)))

    @property
    def node_name(self) -> str:
        """In NIR a dot leads into a nested graph."""
        return self.label.replace(".", "_")


# It carries the constants, which so can start in any step.
ONE = Signal("", 1, "one")


@dataclass(frozen=True)
class Form:
    """A sum of matrices, each times a signal as it was some steps ago: its age."""

    size: int
    terms: dict[tuple[Signal, int], csr_array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, matrix in list(self.terms.items()):
            matrix.eliminate_zeros()
            if not matrix.nnz:
                del self.terms[key]

    @staticmethod
    def of(signal: Signal, age: int = 0) -> Form:
        return Form(signal.size, {(signal, age): selection(np.arange(signal.size), signal.size)})

    @staticmethod
    def constant(values: np.ndarray, age: int = 0) -> Form:
        return Form(len(values), {(ONE, age): csr_array(values.astype(float)[:, None])})

    @property
    def sources(self) -> list[Signal]:
        return list({signal: None for signal, _ in self.terms if signal is not ONE})

    @property
    def is_constant(self) -> bool:
        return self.terms.keys() <= {(ONE, 0)}

    def ages(self, signal: Signal) -> dict[int, csr_array]:
        return dict(sorted((age, m) for (each, age), m in self.terms.items() if each is signal))

    def bias(self, age: int = 0) -> np.ndarray:
        matrix = self.terms.get((ONE, age))
        return np.zeros(self.size) if matrix is None else matrix.toarray()[:, 0]

    def diagonal(self, signal: Signal, age: int) -> np.ndarray:
        """What each element takes from the same element of a signal."""
        matrix = self.terms.get((signal, age))
        return np.zeros(self.size) if matrix is None else matrix.diagonal()

    def without(self, signals: Container[Signal]) -> Form:
        return Form(self.size, {key: m for key, m in self.terms.items() if key[0] not in signals})

    def __add__(self, other: Form) -> Form:
        terms = dict(self.terms)
        for key, matrix in other.terms.items():
            terms[key] = _sum(terms[key], matrix) if key in terms else matrix
        return Form(self.size, terms)

    def __sub__(self, other: Form) -> Form:
        return self + other * -1

    def __mul__(self, factors: ArrayLike) -> Form:
        diagonal = selection(np.arange(self.size), self.size)
        diagonal.data[:] = factors
        diagonal.eliminate_zeros()
        return self.mapped(diagonal)

    def mapped(self, matrix: csr_array) -> Form:
        return Form(matrix.shape[0], {key: csr_array(matrix @ m) for key, m in self.terms.items()})

    def at(self, places: np.ndarray) -> Form:
        return self.mapped(selection(places, self.size))

    def added_to(self, places: np.ndarray, size: int) -> Form:
        """What the elements add to a vector, at their ``places``."""
        return self.mapped(csr_array(selection(places, size).T))

    def aged(self, steps: int) -> Form:
        return Form(self.size, {(each, age + steps): m for (each, age), m in self.terms.items()})

    def substituted(self, signal: Signal, form: Form) -> Form:
        parts = (form.mapped(matrix).aged(age) for age, matrix in self.ages(signal).items())
        return sum(parts, self.without([signal]))


def selection(places: np.ndarray, size: int) -> csr_array:
    count = len(places)
    return csr_array((np.ones(count), np.array(places), np.arange(count + 1)), shape=(count, size))


def is_diagonal(matrix: csr_array) -> bool:
    return matrix.shape[0] == matrix.shape[1] and np.array_equal(*matrix.nonzero())


def _sum(first: csr_array, second: csr_array) -> csr_array:
    total = first + second
    if total.nnz:
        entries = total.tocoo()
        sizes = np.ravel((abs(first) + abs(second))[entries.row, entries.col])
        total.data[np.abs(total.data) < _CANCELLED * sizes] = 0
    return total
