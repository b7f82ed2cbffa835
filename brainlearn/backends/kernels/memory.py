"""Decide how much of a run the tape holds at once, and reuse its memory."""

import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

# Past this, the backward pass recomputes the run in segments, from checkpoints.
TAPE_BUDGET = 768 * 2**20
# The last segment is not recomputed. Past so many budgets that spares little, and segments are
# better kept small enough to stay in cache.
_MOST_FULL_SEGMENTS, _SEGMENT_BYTES = 4, 16 * 2**20
# Until a call has shown how many events there are. If there are more, it is made again.
_FIRST_LOG_BYTES = 64 * 2**20
_WORTH_CHECKING, _WORTH_MAPPING = 256 * 2**20, 16 * 2**20
_WORTH_REUSING = range(2**20, 512 * 2**20)
_ALIGNMENT = 64

Form = tuple[Sequence[int], torch.dtype]


def is_within_budget(tape_bytes: int) -> bool:
    return tape_bytes <= TAPE_BUDGET


class Segments:
    """The (first, end) ticks of a run's parts, of which the tape holds one at a time.

    Sizes are for one trial, and ``log_rate`` is what a tick is expected to log. A segment's tape
    and the checkpoints together grow as the root of ticks.
    """

    def __init__(self, ticks: int, trials: int, state: int, tape_row: int, log_rate: int) -> None:
        self._ticks, self._trials, self.length = ticks, trials, max(ticks, 1)
        row = trials * (tape_row + log_rate)
        if not is_within_budget(ticks * row):
            room = TAPE_BUDGET * row // (row + trials * log_rate // 4)  # since rates vary
            if ticks * row > _MOST_FULL_SEGMENTS * TAPE_BUDGET:
                room = min(_SEGMENT_BYTES, TAPE_BUDGET)
            balanced = math.isqrt(ticks * trials * state // row)
            self.length = min(max(balanced, room // row, 1), self.length)
        self.tape_bytes = trials * tape_row * self.length
        self.checkpoint_bytes = trials * state * len(self) * (len(self) > 1)
        expected = log_rate * self.length
        self._most_logged = max((TAPE_BUDGET - self.tape_bytes) // trials, expected)
        ample = max(1 << (2 * expected).bit_length(), _FIRST_LOG_BYTES // trials)
        self.log_capacity = min(ample, self._most_logged)

    def __len__(self) -> int:
        return max(-(-self._ticks // self.length), 1)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        ends = range(self._ticks, 0, -self.length)[::-1] or [0]
        return ((max(end - self.length, 0), end) for end in ends)

    def can_hold(self, logged: int) -> bool:
        """A segment's log is made when it is recomputed, so it has some leeway."""
        return logged <= (self.log_capacity if len(self) == 1 else 2 * self._most_logged)

    def checkpoint(self, kept: Tensor, number: int) -> Tensor:
        return kept[self.tape_bytes :].view(len(self), self._trials, -1)[number]


def zero_bytes(size: int, device: torch.device) -> Tensor:
    """Large ones come straight from the system, which zeroes pages only as they are reached.

    They are huge pages if it allows, since synapses are reached in no order.
    """
    if device.type != "cpu" or size < _WORTH_MAPPING:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def zeros_together[Key](
    forms: Mapping[Key, Form],
    device: torch.device,
    allocate: Callable[[int, torch.device], Tensor] = zero_bytes,
) -> dict[Key, Tensor]:
    """Several tensors from one allocation, which lasts as long as any of them does."""
    offsets, size = [], 0
    for shape, dtype in forms.values():
        offsets.append(size // dtype.itemsize)
        size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    whole = allocate(size + _ALIGNMENT, device)
    typed = {dtype: whole.view(dtype) for dtype in {dtype for _, dtype in forms.values()}}
    # As .data, autograd does not take them for views of each other.
    return {
        key: typed[dtype].as_strided(shape, _strides(shape), offset).data
        for (key, (shape, dtype)), offset in zip(forms.items(), offsets, strict=True)
    }


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def refuse_if_too_large(needs: dict[str, int], free_bytes: Callable[[], int]) -> None:
    total = sum(needs.values())
    if total > _WORTH_CHECKING and total > (free := free_bytes()):
        parts = ", ".join(
            f"{size / 2**30:.1f} GiB for {use}" for use, size in needs.items() if size
        )
        raise MemoryError(
            f"this call needs about {total / 2**30:.1f} GiB ({parts}), and {free / 2**30:.1f} GiB "
            "is free. Use a smaller batch or a shorter run, or record less."
        )


class Pool:
    """Keeps one call's buffers for the next, since fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._spare: dict[str, Tensor] = {}

    def zero_bytes(self, use: str, size: int, device: torch.device) -> Tensor:
        """The largest are always fresh, since much of a long queue may never be reached."""
        if device.type == "cpu" and size in _WORTH_REUSING:
            return self.take(use, size, device).zero_()
        return zero_bytes(size, device)

    def take(self, use: str, size: int, device: torch.device) -> Tensor:
        """A buffer that comes back by itself once no tensor shares its memory."""
        if device.type != "cpu":  # torch keeps a pool of its own there
            return torch.empty(size, dtype=torch.uint8, device=device)
        buffer = self._spare.pop(use, None)
        if buffer is None or not size <= len(buffer) <= 4 * size:
            buffer = zero_bytes(size, device)
        lease = buffer[:size].numpy()
        weakref.finalize(lease, self._spare.__setitem__, use, buffer)
        return torch.from_numpy(lease)
