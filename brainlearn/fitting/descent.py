"""Descend from every start at once: first led by the recording, then free."""

from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from brainlearn.fitting.copies import Copies
from brainlearn.fitting.quasi_newton import minimise
from brainlearn.fitting.traces import Traces


class _Stage(NamedTuple):
    pull: float  # relative to the first
    share: float  # of the steps
    hops: bool  # whether a start that stalls goes on from somewhere else


_STAGES = (
    _Stage(1, 0.1, False),
    _Stage(0.1, 0.15, True),
    _Stage(0.02, 0.25, True),
    _Stage(0, 0.4, True),
    _Stage(0, 0.1, False),
)


def descend(
    copies: Copies,
    target: Traces,
    points: np.ndarray,
    steps: int,
    forcing: float,
    random: np.random.Generator,
    bar: tqdm,
) -> np.ndarray:
    """Improve ``points``: (starts, parameters), as fractions of the way between the bounds."""
    recorded, known = target.guide(copies)

    def objective(stage: _Stage, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pull = forcing * stage.pull
        as_scored = stage is _STAGES[-1] or (target.window is not None and not pull)
        errors = target.distances(copies, points, (recorded, known * pull), typical=not as_scored)
        # The logarithm has no units, and makes the steps independent of the error's size.
        values = errors.log()
        bar.update()
        if not values.requires_grad:  # only such values as onset times are fitted
            return values.numpy(), np.zeros_like(points)
        return values.detach().numpy(), copies.slopes(values.sum())

    for stage in _STAGES:
        if count := round(steps * stage.share):
            hops = random if stage.hops else None
            points = minimise(partial(objective, stage), points, count, hops)
    return points
