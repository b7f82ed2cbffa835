"""What a target must do to run kernels, and the description of one launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from brainlearn.backends.kernels.render import Names
from brainlearn.lowering import Kernel


@dataclass
class Job:
    """The fields of Job in include/job.h, but for its arguments. Pointers are addresses."""

    ticket: int = 0
    workers: int = 1
    tile: int = 1
    trials: int = 1
    begins: bool = False
    first_tick: int = 0
    end_tick: int = 0
    ends: bool = False
    states: int = 0
    tape: int = 0
    tape_first_tick: int = 0
    tape_ticks: int = 1

    def with_arguments(self, tensors: list[Tensor]) -> np.ndarray:
        """The whole struct. A dimension of size 1 gets stride 0, so that it serves any index."""
        fields = list(vars(self).values())
        for tensor in tensors:
            width, outer = tensor.element_size(), tensor.dim() - 1
            strides = [
                tensor.stride(axis) * width if axis < outer and tensor.shape[axis] > 1 else 0
                for axis in range(2)
            ]
            fields += [tensor.data_ptr(), *strides]
        return np.array([*fields, 0, 0, 0], dtype=np.int64)


Launch = Callable[[Job, list[Tensor]], None]


class Target(Protocol):
    """A kind of processor."""

    name: str

    def compile(self, kernels: list[tuple[Kernel, Names]]) -> list[Launch]: ...

    def divide(self, trials: int, state_bytes: int, has_products: bool) -> tuple[int, int]:
        """How many workers keep their own totals, and how many trials make a tile."""

    def pack(self, name: str, spikes: Tensor) -> Tensor:
        """Dense or sparse spikes as (trials, steps, words) of bits."""

    def free_bytes(self) -> int: ...
