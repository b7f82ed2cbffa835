"""Decide how much of a run the tape holds at once, and reuse its memory."""

import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

# Past this, the backward pass recomputes the run in segments, from checkpoints.
TAPE_BUDGET = 768 * 2**20
# Once it recomputes at all, a segment is best kept small enough to stay in cache.
_SEGMENT_BYTES = 16 * 2**20
_WORTH_CHECKING = 256 * 2**20


def segment_length(ticks: int, tape_row_bytes: int, state_bytes: int) -> int:
    """The ticks in a segment. Its tape and the checkpoints together grow as the root of ticks."""
    if ticks * tape_row_bytes <= TAPE_BUDGET:
        return max(ticks, 1)
    balanced = math.isqrt(ticks * state_bytes // tape_row_bytes)
    return min(max(balanced, min(_SEGMENT_BYTES, TAPE_BUDGET) // tape_row_bytes, 1), ticks)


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


class TapePool:
    """Keeps one call's tape for the next, since fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._spare: list[Tensor] = []

    def take(self, size: int, device: torch.device) -> Tensor:
        """A buffer that comes back by itself once no tensor shares its memory."""
        if device.type != "cpu":  # torch keeps a pool of its own there
            return torch.empty(size, dtype=torch.uint8, device=device)
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = torch.empty(0, dtype=torch.uint8, device=device)
        if not size <= len(buffer) <= 4 * size:
            buffer = buffer.new_empty(size)
        lease = buffer[:size].numpy()
        weakref.finalize(lease, self._spare.__setitem__, slice(None), [buffer])
        return torch.from_numpy(lease)
