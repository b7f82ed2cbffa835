"""Search between the bounds by CMA-ES, with a copy of the cell for each candidate."""

import numpy as np
from tqdm import tqdm

from brainlearn.errors import DivergenceError
from brainlearn.fitting.copies import Copies
from brainlearn.fitting.problem import on_bounds
from brainlearn.fitting.targets import Target
from brainlearn.searching import Strategy

# As fractions of the way between the bounds.
WIDELY, NEARBY = 0.25, 0.13
ROUNDING = 1e-4  # a relative change of the error that float32 alone may give


def evolve(
    copies: Copies,
    target: Target,
    points: np.ndarray,
    spread: float,
    random: np.random.Generator,
    bar: tqdm,
    *,
    generations: int,
    runs: int,
) -> np.ndarray:
    """The best point of each of at most ``runs``. The first starts from the best of ``points``."""
    errors = target.errors(copies, points)
    bounds = np.tile([0.0, 1.0], (points.shape[1], 1))
    first = points[errors.argmin()], errors.min()
    strategy = Strategy(*first, spread, bounds, copies.count, random, settled=1e-3)
    for _ in range(generations):
        hopeless = strategy.restarts and np.isinf(strategy.best.loss)
        if hopeless or strategy.best.loss == 0 or strategy.restarts == runs:
            break
        candidates = strategy.ask()
        strategy.tell(candidates, target.errors(copies, candidates))
        bar.set_postfix(error=f"{strategy.best.loss:.4g}", refresh=False)
        bar.update()
    if np.isinf(strategy.best.loss):
        raise DivergenceError(
            f"the cell blew up at all the values that were tried{_cause(copies, target, points)}. "
            "Try a smaller dt, a more stable method or other bounds."
        )
    # CMA-ES only comes near a bound.
    found, errors = map(np.array, zip(*strategy.finds, strict=True))
    moved = np.where(on_bounds(found), found.round(), found)
    no_worse = target.errors(copies, moved) <= errors * (1 + ROUNDING)
    return np.where(no_worse[:, None], moved, found)


def _cause(copies: Copies, target: Target, points: np.ndarray) -> str:
    try:
        target.errors(copies, points[:1], checked=True)
    except DivergenceError as error:
        where = str(error).partition(" in trial")[0]  # the rest is advice for training
        return f". At the first, {where}"
    return ""
