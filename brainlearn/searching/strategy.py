"""CMA-ES that starts again elsewhere once it has settled."""

import math
from typing import Any, NamedTuple

import numpy as np
from cmaes import CMA

FEWEST_CANDIDATES = 4
_REACH = 4  # how many spreads from the first mean a restart may lie
_PATIENCE = 15  # generations without progress, and one more for each number
# Then a point is moved onto the bounds. With many numbers hardly any draw lies within them all.
_DRAWS = 3


def check_counts(**counts: tuple[Any, int]) -> None:
    """Each name has a count, and the least that it may be."""
    for name, (count, least) in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")


class Find(NamedTuple):
    point: np.ndarray
    loss: float


class Strategy:
    """Minimises within ``bounds``, which are (size, 2): `ask` for points, and `tell` their losses.

    It starts from ``mean``, whose loss is known. A run has ``settled`` once its candidates lie
    within that fraction of the first ``spread``, or once they have stopped improving.

    Attributes
    ----------
    finds
        The best of each run so far.
    """

    def __init__(
        self,
        mean: np.ndarray,
        loss: float,
        spread: float,
        bounds: np.ndarray,
        candidates: int,
        random: np.random.Generator,
        settled: float = 1e-6,
    ) -> None:
        self._spread, self._bounds, self._random = spread, bounds, random
        self._candidates, self._settled = candidates, settled
        self._region = bounds.T.clip(mean - _REACH * spread, mean + _REACH * spread)
        self.finds, self.restarts = (
            [Find(mean, float(loss) if math.isfinite(loss) else math.inf)],
            0,
        )
        self._start_at(mean)

    @property
    def best(self) -> Find:
        return min(self.finds, key=lambda each: each.loss)

    def _start_at(self, mean: np.ndarray) -> None:
        seed = int(self._random.integers(2**31))
        self._run = CMA(
            mean.clip(*self._bounds.T), self._spread, self._bounds, _DRAWS, seed, self._candidates
        )
        self._record, self._waited = math.inf, 0

    def ask(self) -> np.ndarray:
        return np.array([self._run.ask() for _ in range(self._candidates)])

    def tell(self, points: np.ndarray, losses: np.ndarray) -> None:
        """A loss that is not finite loses."""
        losses = np.where(np.isfinite(losses), losses, math.inf)
        found = Find(points[losses.argmin()], float(losses.min()))
        own = [*self.finds[self.restarts :], found]
        self.finds[self.restarts :] = [min(own, key=lambda each: each.loss)]
        self._run.tell([*zip(points, losses.clip(max=1e30).tolist(), strict=True)])
        # Progress goes by the best quarter, which one lucky candidate does not move.
        typical = float(np.sort(losses)[len(losses) // 4])
        self._waited = 0 if typical < self._record else self._waited + 1
        self._record = min(typical, self._record)
        close = np.ptp(points, axis=0).max() < self._settled * self._spread
        if close or self._waited > _PATIENCE + points.shape[1] or self._run.should_stop():
            self.restarts += 1
            self._start_at(self._random.uniform(*self._region))
