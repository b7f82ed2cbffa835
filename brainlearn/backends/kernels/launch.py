"""What a target must do to run kernels, and the description of one launch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends.kernels.names import Names
from brainlearn.ir import Array, Reader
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
    members: int = 1
    alone: bool = False
    barriers: int = 0
    log: int = 0
    log_stride: int = 0
    log_capacity: int = 0
    # By address, the records that hold only this launch's rows, and the number of their first.
    first_rows: Mapping[int, int] = field(default_factory=dict)

    def with_arguments(self, tensors: list[Tensor]) -> np.ndarray:
        """The whole struct. A dimension of size 1 gets stride 0, so that it serves any index."""
        fields = list(vars(self).values())[:-1]
        for tensor in tensors:
            width, outer = tensor.element_size(), tensor.dim() - 1
            strides = [
                tensor.stride(axis) * width if axis < outer and tensor.shape[axis] > 1 else 0
                for axis in range(2)
            ]
            address = tensor.data_ptr()
            fields += [address - self.first_rows.get(address, 0) * strides[1], *strides]
        return np.array([*fields, 0, 0, 0], dtype=np.int64)


Launch = Callable[[Job, list[Tensor]], None]


class Checks(Protocol):
    """Finds what is wrong with a call's spikes and values, at the latest in ``seem_finite``."""

    def pack(self, name: str, spikes: Tensor) -> Tensor:
        """Dense or sparse spikes as (trials, steps, words) of bits."""

    def seem_finite(self, tensors: Sequence[Tensor], real: torch.dtype) -> bool: ...


class Target(Protocol):
    """A kind of processor. ``speed`` is in cores of a CPU."""

    name: str
    speed: int

    def compile(self, kernels: list[tuple[Kernel, Names]], members: Sequence[int]) -> list[Launch]:
        """``members`` says, for each kernel, how many threads or blocks share each trial."""

    def divide(
        self, trials: int, state_bytes: int, has_products: bool, work: list[int]
    ) -> list[Job]:
        """For each kernel, given a tick's ``work``: its workers, tile and team."""

    def checks(self) -> Checks:
        """For one call."""

    def fetch(self, read: Reader, arrays: Sequence[Array]) -> None:
        """Work these arrays out together, if that is quicker than reading them one by one."""

    def free_bytes(self) -> int: ...


def with_unit_stride(tensor: Tensor) -> Tensor:
    """Make the last axis contiguous, without writing out the axes that are only broadcast."""
    if tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor
    for axis in range(tensor.dim() - 1):
        if tensor.stride(axis) == 0 and tensor.shape[axis]:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor.contiguous()
