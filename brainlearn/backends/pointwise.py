"""Apply one formula to every element of some tensors, in float64 and, if it can, in one pass."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends.cpu import Cpu
from brainlearn.backends.kernels import CompilerError, Job, Launch, Names
from brainlearn.host import on_host
from brainlearn.ir import (
    ELEMENT,
    TRUE,
    Action,
    Array,
    DType,
    Evaluator,
    Expr,
    Kind,
    Name,
    Role,
    Store,
)
from brainlearn.lowering import Kernel, Loop, Plan

_ROW = 1024  # elements that a kernel takes for a trial
_RESULT = Array(Name("", "result", Kind.SCRATCH), _ROW, DType.REAL, Role.TRIAL)
_WORTH_COMPILING = 10_000


class Pointwise:
    """``formula`` maps the arguments' names and expressions to the result's expression.

    It may index ``tables``. Once large CPU tensors have come, a generated kernel runs it on those
    that need no gradient. The interpreter's operators run it otherwise.
    """

    def __init__(
        self, formula: Callable[[dict[str, Expr]], Expr], tables: Mapping[Array, Tensor]
    ) -> None:
        self._formula, self._tables = formula, dict(tables)
        self._copies: dict[torch.device, dict[Array, Tensor]] = {}
        self._roots: dict[tuple[Array, ...], Expr] = {}
        self._kernels: dict[Expr, tuple[Launch, list[Array]] | None] = {}

    @on_host()
    def __call__(self, **arguments: Tensor) -> Tensor:
        """The arguments broadcast."""
        shape = np.broadcast_shapes(*(each.shape for each in arguments.values()))
        given = {}
        for name, value in arguments.items():
            size, role = (1, Role.SHARED) if value.numel() == 1 else (_ROW, Role.TRIAL)
            flat = (value if size == 1 else value.expand(shape)).reshape(1, -1)
            given[Array(Name("", name), size, DType.REAL, role)] = flat
        if (key := tuple(given)) not in self._roots:
            loads = {a.name.variable: a.at(ELEMENT if a.role is Role.TRIAL else 0) for a in given}
            self._roots[key] = self._formula(loads)
        root, count = self._roots[key], math.prod(shape)
        plain = not (torch.is_grad_enabled() and any(x.requires_grad for x in given.values()))
        device = next(iter(given.values())).device
        if plain and device.type == "cpu" and count > 1:
            if count >= _WORTH_COMPILING and root not in self._kernels:
                self._kernels[root] = _compiled(root)
            if kernel := self._kernels.get(root):
                return self._launch(*kernel, given, count).view(shape)
        arrays = {array: value.to(device, torch.float64) for array, value in given.items()}
        arrays |= self._tables_on(device)
        return Evaluator([root], count, torch.float64, device)(arrays.__getitem__)[0].view(shape)

    def _tables_on(self, device: torch.device) -> dict[Array, Tensor]:
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = {a: x.to(device)[None] for a, x in self._tables.items()}
        return self._copies[device]

    def _launch(
        self, launch: Launch, used: list[Array], given: dict[Array, Tensor], count: int
    ) -> Tensor:
        rows = -(-count // _ROW)
        arrays = {_RESULT: torch.empty(rows, _ROW, dtype=torch.float64), **self._tables}
        for array, value in given.items():
            if array.role is Role.SHARED:
                arrays[array] = value.double()
                continue
            arrays[array] = torch.empty_like(arrays[_RESULT])
            flat = arrays[array].view(-1)
            flat[:count], flat[count:] = value[0], 0
        job = Job(workers=min(rows, torch.get_num_threads()), trials=rows, begins=True)
        launch(job, [arrays[array] for array in used])
        return arrays[_RESULT].view(-1)[:count]


def _compiled(root: Expr) -> tuple[Launch, list[Array]] | None:
    kernel = Kernel(
        (Loop(Action.STATEMENTS, TRUE, (Store(_RESULT, ELEMENT, root),), _ROW),), (), ()
    )
    names = Names(Plan(kernel, None, frozenset()), kernel, torch.float64.itemsize)
    try:
        return Cpu().compile([(kernel, names)], [False])[0], kernel.arguments
    except CompilerError:
        return None
