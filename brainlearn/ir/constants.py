"""The values of the arrays that no operation changes."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from brainlearn.ir.evaluate import Evaluator
from brainlearn.ir.expr import Array, DType, Expr, loads

Supplier = Callable[[torch.dtype], Tensor]  # an array's value for one call, in a given dtype
# For a live array's name and dtype, one whose definition gives the same from other live arrays.
Formulas = Mapping[tuple[str, DType], Array]


class Constants:
    """Looks arrays up, and computes those that have a definition.

    ``stored`` values are the same in every call, so whatever follows from them alone is kept.
    """

    def __init__(
        self, stored: Mapping[str, np.ndarray], real: torch.dtype, device: torch.device
    ) -> None:
        self.stored, self.real, self.device = stored, real, device
        self._kept: dict[Array, Tensor] = {}
        self._evaluators: dict[Array, Evaluator] = {}
        self._origins: dict[Array, frozenset[str]] = {}

    def origins(self, array: Array) -> frozenset[str]:
        """The names of the given arrays from which ``array`` follows."""
        if array not in self._origins:
            names: frozenset[str] = frozenset([array.name])
            if array.definition is not None:
                parts = (self.origins(load.array) for load in loads([array.definition]))
                names = frozenset().union(*parts)
            self._origins[array] = names
        return self._origins[array]

    def reader(self, live: Mapping[str, Supplier], formulas: Formulas | None = None) -> "Reader":
        """Read arrays for one call, in which ``live`` values take the place of stored ones."""
        return Reader(self, live, formulas or {})

    def evaluate(self, expression: Expr, size: int) -> Tensor:
        """An expression's value, in float64, for the stored values of all its arrays."""
        return Evaluator([expression], size, torch.float64, self.device)(self.reader({}))[0]

    def _compute(self, array: Array, read: Callable[[Array], Tensor]) -> Tensor:
        dtype = array.dtype.in_torch(self.real)
        if array.definition is None:
            return torch.tensor(self.stored[array.name][None], device=self.device).to(dtype)
        if array not in self._evaluators:
            self._evaluators[array] = Evaluator(
                [array.definition], array.domain, self.real, self.device
            )
        return self._evaluators[array](read)[0].to(dtype).expand(-1, len(array))


class Reader:
    """The arrays of one call. ``known`` has the live ones that have been worked out."""

    def __init__(
        self, constants: Constants, live: Mapping[str, Supplier], formulas: Formulas
    ) -> None:
        self._constants, self._live, self.formulas = constants, live, formulas
        self.known: dict[Array, Tensor] = {}

    def is_live(self, array: Array) -> bool:
        return not self._constants.origins(array).isdisjoint(self._live.keys())

    def resolved(self, array: Array) -> Array:
        return self.formulas.get((array.name, array.dtype), array) if self.formulas else array

    def __call__(self, array: Array) -> Tensor:
        constants, array = self._constants, self.resolved(array)
        if not self.is_live(array):
            if (kept := constants._kept.get(array)) is None:
                with torch.inference_mode(False):  # a later call may need it for gradients
                    kept = constants._kept[array] = constants._compute(array, self).contiguous()
            return kept
        if array not in self.known:
            if array.definition is None:
                value = self._live[array.name](array.dtype.in_torch(constants.real))
            else:
                value = constants._compute(array, self)
            self.known[array] = value
        return self.known[array]
