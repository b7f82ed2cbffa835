"""How far simulated traces are from recorded ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Added to each moment, in units of the recording's spread, so that its root is smooth at zero.
_ROUNDING = 1e-4
# In the same units, the error below which a sample counts as matched.
_CLOSE_ENOUGH = 0.03


class Distance:
    """The root-mean-square error from recordings of shape ``(sweeps, samples)``.

    With a ``window``, in samples, it compares three statistics under Hann windows that overlap by
    half: the mean, and the roots of the second and fourth central moments. A spike then counts
    wherever it falls, and the last statistic keeps many small ones from passing for a few large.
    """

    def __init__(self, recorded: Tensor, window: int | None = None) -> None:
        # In these units float32 loses neither small currents nor a variance around a large mean.
        self._centre = float(recorded.mean())
        self._scale = float(recorded.std(correction=0)) or abs(self._centre) or 1.0
        self._hop = None if window is None else min(max(window // 2, 1), recorded.shape[1])
        self._wanted = [self._features(sweep[:, None]) for sweep in recorded]

    def __call__(self, traces: Tensor) -> Tensor:
        """From ``(sweeps, samples, candidates)`` to ``(candidates,)``, in the traces' units."""
        means = [squares.mean(0) for squares in self._squares(traces)]
        return torch.stack(means).mean(0).sqrt() * self._scale

    def _squares(self, traces: Tensor) -> Iterator[Tensor]:
        """``(times, candidates)`` for a sweep at a time, so that its powers stay in the cache."""
        for sweep, wanted in zip(traces, self._wanted, strict=True):
            yield (self._features(sweep) - wanted.to(sweep)).square().sum(0)

    def _features(self, traces: Tensor) -> Tensor:
        """From ``(samples, candidates)`` to ``(statistics, times, candidates)``."""
        traces = (traces - self._centre) / self._scale
        if self._hop is None:
            return traces[None]
        weight = _under_windows(torch.ones_like(traces[:, :1]), self._hop)
        squares = traces.square()
        powers = traces, squares, squares * traces, squares.square()
        mean, second, third, fourth = (_under_windows(each, self._hop) / weight for each in powers)
        central = {
            2: second - mean**2,
            4: fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4,
        }
        roots = ((moment.clamp(min=0) + _ROUNDING) ** (1 / k) for k, moment in central.items())
        return torch.stack([mean, *roots])


class TypicalError(Distance):
    """The geometric mean of the samples' errors, which a spike out of place hardly moves.

    Their mean square is least for a cell that stays near the mean of its spike train. This is least
    for one that follows the recording closely for as long as it can.
    """

    def __call__(self, traces: Tensor) -> Tensor:
        logs = [(squares + _CLOSE_ENOUGH**2).log().mean(0) for squares in self._squares(traces)]
        return (torch.stack(logs).mean(0) / 2).exp() * self._scale


def _under_windows(values: Tensor, hop: int) -> Tensor:
    """Weighted sums around every ``hop``-th sample. Each block of samples feeds two of them."""
    pad = torch.nn.functional.pad
    if missing := -len(values) % hop:
        values = pad(values, (0, 0, 0, missing))
    rising = torch.sin((torch.arange(hop).to(values) + 0.5) * (torch.pi / 2 / hop)) ** 2
    halves = torch.stack([1 - rising, rising]) @ values.unflatten(0, (-1, hop))
    return pad(halves[:, 0], (0, 0, 0, 1)) + pad(halves[:, 1], (0, 0, 1, 0))
