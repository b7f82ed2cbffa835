"""Evaluate expressions with torch. Every value has shape (1 or trials, 1 or elements)."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from brainlearn.ir.expr import Array, Expr, offset_of, walk
from brainlearn.ir.operators import OPERATORS, Contraction


class Evaluator:
    """Evaluates some expressions over ``size`` elements, as often as needed."""

    def __init__(
        self, roots: Iterable[Expr], size: int, real: torch.dtype, device: torch.device
    ) -> None:
        self.roots, self.size = list(roots), size
        self.elements = torch.arange(size, dtype=torch.int32, device=device)[None]
        nodes = walk(self.roots)
        self._literals = {
            node: torch.tensor([[node.value]], dtype=node.dtype.in_torch(real), device=device)
            for node in nodes
            if node.op == "constant"
        }
        self._nodes = [node for node in nodes if node.op != "constant"]
        self._trees: dict[Expr, Contraction] = {}
        self._starts = {node: start_of(node.index) for node in nodes if node.op == "load"}
        self._operands = {
            node: [*zip(node.args, (x.in_torch(real) for x in node.operand_types), strict=True)]
            for node in self._nodes
        }

    def __call__(
        self, read: Callable[[Array], Tensor], elements: Tensor | None = None
    ) -> list[Tensor]:
        """The value of each root, for all elements or only the given ones."""
        values = dict(self._literals)
        for node in self._nodes:
            args = [
                value if (value := values[arg]).dtype is dtype else value.to(dtype)
                for arg, dtype in self._operands[node]
            ]
            if node.op == "counter":
                values[node] = self.elements if elements is None else elements
            elif node.op == "convert":
                values[node] = args[0]
            elif node.op == "solve":
                if node not in self._trees:
                    self._trees[node] = Contraction(*(read(each)[0] for each in node.value.tables))
                values[node] = OPERATORS[node.op].torch_form(self._trees[node], *args, self.size)
            elif node.op != "load":
                values[node] = OPERATORS[node.op].torch_form(*args)
            elif elements is None and (start := self._starts[node]) is not None:
                whole = read(node.array)
                fits = whole.shape[1] == self.size
                values[node] = whole if fits else whole[:, start : start + self.size]
            else:
                values[node] = gather(read(node.array), args[0])
        return [values[root] for root in self.roots]


def start_of(index: Expr) -> int | None:
    """The constant ``start`` for which ``index`` is ``start + element``, if there is one."""
    offset = offset_of(index)
    return offset.value if offset is not None and offset.op == "constant" else None


def gather(whole: Tensor, index: Tensor) -> Tensor:
    if index.shape[0] == 1:
        return whole.index_select(1, index[0])
    return whole.expand(index.shape[0], -1).gather(1, index.long())
