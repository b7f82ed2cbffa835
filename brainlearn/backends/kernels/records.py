"""Results that stay small until they are asked for: events as bits, and the values at them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from brainlearn.ir import Array, Schedule, tick_array

_SCRATCH_BYTES = 2**24


def set_bits(words: Tensor, neurons: int) -> Tensor:
    """What ``nonzero`` would give for the unpacked record."""
    # The rest of a row's last word is never written, and would pass for an event in every step.
    masks = [(1 << n) - 1 if n < 64 else -1 for n in range(neurons, 0, -64)]
    words = words & words.new_tensor(masks)
    trial, step, word = words.nonzero().T
    packed = words[trial, step, word].view(torch.uint8).view(-1, 8)
    row, byte = packed.nonzero().T
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    found, bit = (packed[row, byte, None] >> shifts & 1).nonzero().T
    row = row[found]
    return torch.stack([trial[row], step[row], word[row] * 64 + byte[found] * 8 + bit], 1)


def unpacked(words: Tensor, neurons: int, dtype: torch.dtype) -> Tensor:
    counting = torch.arange(256, device=words.device)
    bits = (counting[:, None] >> counting[:8] & 1).to(dtype)
    packed = words.view(torch.uint8)[..., : -(-neurons // 8)]
    spikes = bits.index_select(0, packed.reshape(-1).int())
    return spikes.view(*packed.shape[:-1], 8 * packed.shape[-1])[..., :neurons].contiguous()


def spread_out(values: Tensor, words: Tensor, neurons: int) -> Tensor:
    """A record with the values at its events, and zeros elsewhere."""
    places = tuple(set_bits(words, neurons).T)
    return values.new_zeros(*words.shape[:2], neurons).index_put_(places, values)


class InPlaceOf(torch.autograd.Function):
    """What ``make`` gives, with the gradient of the tensor that stood in for it."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class ValuesAtEvents:
    """A kernel writes whole rows, a few ``ticks`` at a time, of which this keeps the events'.

    ``monitors`` has the record of events for each record of values.
    """

    def __init__(self, monitors: Mapping[Array, Array], schedule: Schedule, trials: int) -> None:
        self._monitors, self._schedule = monitors, schedule
        row_bytes = 8 * trials * sum(map(len, monitors))
        self.ticks = max(
            min(_SCRATCH_BYTES // row_bytes if monitors else len(schedule), len(schedule)), 1
        )
        self._pieces: dict[Array, list[tuple[Tensor, Tensor]]] = {array: [] for array in monitors}

    def _sample(self, array: Array, tick: int) -> int:
        samples = self._schedule.tables[tick_array(str(array.clock), "sample").name]
        return (
            int(samples[tick])
            if tick < len(samples)
            else len(self._schedule.steps[str(array.clock)])
        )

    def first_rows(self, arguments: Mapping[Array, Tensor], tick: int) -> dict[int, int]:
        return {arguments[array].data_ptr(): self._sample(array, tick) for array in self._monitors}

    def keep(self, arguments: Mapping[Array, Tensor], first: int, end: int) -> None:
        for array, events in self._monitors.items():
            rows = slice(self._sample(array, first), self._sample(array, end))
            places = set_bits(arguments[events][:, rows], len(array)).T
            self._pieces[array].append((places[0], arguments[array][tuple(places)]))

    def in_order(self) -> dict[Array, Tensor]:
        """By trial, step and neuron."""
        columns = {
            array: [*map(torch.cat, zip(*own, strict=True))] for array, own in self._pieces.items()
        }
        return {
            array: values[trials.argsort(stable=True)]
            for array, (trials, values) in columns.items()
        }
