"""Try expressions out on a few elements, at their initial values or at others."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from brainlearn.ir.constants import Constants
from brainlearn.ir.evaluate import Evaluator
from brainlearn.ir.expr import ELEMENT, Array, DType, Expr, Role, Varies, substitute, walk
from brainlearn.ir.names import Kind, Name
from brainlearn.ir.program import Program
from brainlearn.ir.trees import uncoupled

_EVENLY_SPACED = 16
_HOST = torch.device("cpu")


def initial_values(program: Program) -> Constants:
    """The program's arrays in float64. Clocks, noise and row counts are not stored, and read 1."""
    return Constants(defaultdict(lambda: np.ones(1), program.values), torch.float64, _HOST)


class Probe:
    """Evaluates ``roots`` with any values in the place of their loads.

    Attributes
    ----------
    initial
        Each load's initial values, as (1, sample). The sample is the given ``elements``. By default
        it has those at which any load or coefficient is least or greatest, and so the shortest time
        constant and the longest.
    """

    def __init__(
        self, roots: Sequence[Expr], size: int, constants: Constants, elements: Tensor | None = None
    ) -> None:
        roots = uncoupled(roots)
        nodes = walk(roots, stop=lambda node: node.op == "load")
        leaves = [node for node in nodes if node.op == "load" or node is ELEMENT]
        whole = [self._initial(leaf, size, constants) for leaf in leaves]
        sample = self._extremes(roots, whole, size, constants) if elements is None else elements
        self.initial = {leaf: row[None, sample] for leaf, row in zip(leaves, whole, strict=True)}
        self.size = len(sample)
        self._leaves = {
            Array(
                Name("", f"probe_{number}", Kind.SCRATCH), self.size, leaf.dtype, Role.TRIAL
            ): leaf
            for number, leaf in enumerate(leaves)
        }
        stand_ins = {leaf: array.at(ELEMENT) for array, leaf in self._leaves.items()}
        self._evaluate = Evaluator(substitute(roots, stand_ins), self.size, torch.float64, _HOST)

    def _extremes(
        self, roots: Sequence[Expr], loaded: list[Tensor], size: int, constants: Constants
    ) -> Tensor:
        known = (node for node in walk(roots, stop=lambda node: node.fixed) if node.fixed)
        computed = [each for each in known if Varies.ELEMENT in each.varies and each.op != "load"]
        chosen = set(np.linspace(0, size - 1, _EVENLY_SPACED, dtype=int).tolist())
        for values in [*loaded, *(self._initial(each, size, constants) for each in computed)]:
            chosen |= {int(values.double().argmin()), int(values.double().argmax())}
        return torch.tensor(sorted(chosen))

    @staticmethod
    def _initial(leaf: Expr, size: int, constants: Constants) -> Tensor:
        if leaf.dtype is DType.EVENT:
            return torch.ones(size, dtype=torch.float64)
        return constants.evaluate(leaf, size)[0].expand(size)

    def __call__(self, values: Mapping[Expr, Tensor] | None = None) -> list[Tensor]:
        """``values`` are (cases, sample) and take the place of some of the initial ones."""
        known = {**self.initial, **(values or {})}
        results = self._evaluate(lambda array: known[self._leaves[array]])
        shape = np.broadcast_shapes((1, 1), *(value.shape for value in known.values()))
        return [result.expand(shape) for result in results]
