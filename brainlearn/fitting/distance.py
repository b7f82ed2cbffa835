"""How far simulated traces are from recorded ones."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

# Added to each moment, in units of the recording's spread, so that its root is smooth at zero.
_ROUNDING = 1e-4
# In the same units, the error below which a sample counts as matched.
_CLOSE_ENOUGH = 0.03


class Distance:
    """The root-mean-square error from recorded sweeps, whose NaN samples do not count.

    With a ``window``, in samples and perhaps one for each sweep, it compares three statistics under
    Hann windows that overlap by half: the mean, and the roots of the second and fourth central
    moments. A spike then counts wherever it falls, and the last statistic keeps many small ones
    from passing for a few large.
    """

    def __init__(
        self, recorded: Tensor | Sequence[Tensor], window: int | Sequence[int] | None = None
    ) -> None:
        known = torch.cat([sweep[~sweep.isnan()] for sweep in recorded])
        # In these units float32 loses neither small currents nor a variance around a large mean.
        centre = float(known.mean())
        self._scale = float(known.std(correction=0)) or abs(centre) or 1.0
        windows = window if isinstance(window, Sequence) else [window] * len(recorded)
        self._sweeps = [
            _Sweep(sweep, own, centre, self._scale)
            for sweep, own in zip(recorded, windows, strict=True)
        ]

    def __call__(self, traces: Iterable[Tensor]) -> Tensor:
        """From ``(samples, candidates)`` for each sweep to ``(candidates,)``, in their units."""
        return self._mean(traces, lambda squares: squares).sqrt() * self._scale

    def _mean(self, traces: Iterable[Tensor], of: Callable[[Tensor], Tensor]) -> Tensor:
        """A sweep at a time, so that its powers stay in the cache."""
        pairs = zip(self._sweeps, traces, strict=True)
        sums = [sweep.shares.to(ours) @ of(sweep.squares(ours)) for sweep, ours in pairs]
        return torch.stack(sums).sum(0) / sum(float(sweep.shares.sum()) for sweep in self._sweeps)


class TypicalError(Distance):
    """The geometric mean of the samples' errors, which a spike out of place hardly moves.

    Their mean square is least for a cell that stays near the mean of its spike train. This is least
    for one that follows the recording closely for as long as it can.
    """

    def __call__(self, traces: Iterable[Tensor]) -> Tensor:
        logs = self._mean(traces, lambda squares: (squares + _CLOSE_ENOUGH**2).log())
        return (logs / 2).exp() * self._scale


class _Sweep:
    """One recording's statistics. ``shares`` is how much of each sample or window was recorded."""

    def __init__(self, recorded: Tensor, window: int | None, centre: float, scale: float) -> None:
        self._centre, self._scale = centre, scale
        self._hop = None if window is None else min(max(window // 2, 1), len(recorded))
        known = (~recorded.isnan()).to(recorded)[:, None]
        self._known, self.shares = None if known.all() else known, known[:, 0]
        if self._hop is not None:
            self._weight = _under_windows(known, self._hop).clamp(min=1e-20)
            self.shares = (self._weight / _under_windows(torch.ones_like(known), self._hop))[:, 0]
        self._wanted = self._features(recorded.nan_to_num(0)[:, None])

    def squares(self, traces: Tensor) -> Tensor:
        """From ``(samples, candidates)`` to ``(times, candidates)``."""
        pairs = zip(self._features(traces), self._wanted, strict=True)
        return reduce(torch.add, ((ours - theirs.to(ours)).square() for ours, theirs in pairs))

    def _features(self, traces: Tensor) -> list[Tensor]:
        traces = (traces - self._centre) / self._scale
        if self._hop is None:
            return [traces]
        traces = traces if self._known is None else traces * self._known.to(traces)
        squares, weight = traces.square(), self._weight.to(traces)
        powers = traces, squares, squares * traces, squares.square()
        mean, second, third, fourth = (_under_windows(each, self._hop) / weight for each in powers)
        central = {
            2: second - mean**2,
            4: fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4,
        }
        roots = ((moment.clamp(min=0) + _ROUNDING) ** (1 / k) for k, moment in central.items())
        return [mean, *roots]


def _under_windows(values: Tensor, hop: int) -> Tensor:
    """Weighted sums around every ``hop``-th sample. Each block of samples feeds two of them."""
    pad = torch.nn.functional.pad
    if missing := -len(values) % hop:
        values = pad(values, (0, 0, 0, missing))
    rising = torch.sin((torch.arange(hop).to(values) + 0.5) * (torch.pi / 2 / hop)) ** 2
    halves = torch.stack([1 - rising, rising]) @ values.unflatten(0, (-1, hop))
    return pad(halves[:, 0], (0, 0, 0, 1)) + pad(halves[:, 1], (0, 0, 1, 0))
