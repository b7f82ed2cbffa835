"""Minimise from many starts in the unit cube, with one batched evaluation for each step.

SciPy's and torch's quasi-Newton methods search along one line at a time, so they would either run
the starts one after another or tie them together.
"""

from collections.abc import Callable

import numpy as np

# From points (starts, parameters) to their values (starts,) and gradients.
Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_FIRST_RADIUS, _LARGEST_RADIUS, _LEAST_RADIUS = 0.05, 0.25, 1e-7
# A start has stalled if its value has not fallen by _PROGRESS in _PATIENCE steps.
_PROGRESS, _PATIENCE, _HOP = 0.01, 10, 0.08


def minimise(
    objective: Objective, points: np.ndarray, steps: int, random: np.random.Generator | None = None
) -> np.ndarray:
    """Each start's best point, by BFGS within a trust radius.

    The radius matters near the birth of a spike, where a gradient has no useful size. Given
    ``random``, a start that has stalled begins afresh from somewhere near its own best point.
    """
    values, gradients = objective(points)
    if not (values < np.inf).any():
        return points
    identity = np.eye(points.shape[1])
    inverses, radii = np.tile(identity, (len(points), 1, 1)), np.full(len(points), _FIRST_RADIUS)
    best, lowest, marks, waited = points, values, values, np.zeros(len(points))
    for _ in range(steps - 1):
        free = ~(((points <= 0) & (gradients > 0)) | ((points >= 1) & (gradients < 0)))
        moves = -np.einsum("sij,sj->si", inverses, gradients * free) * free
        lengths = np.linalg.norm(moves, axis=1)
        trials = points + moves * (radii / np.maximum(lengths, radii))[:, None]
        hops = (waited >= _PATIENCE) & (random is not None)
        if random is not None:
            trials[hops] = random.normal(best, _HOP)[hops]
        trials = trials.clip(0, 1)
        new_values, new_gradients = objective(trials)

        inverses = _updated(inverses, trials - points, new_gradients - gradients)
        taken = (new_values < values) | hops
        radii = np.where(taken, 2 * radii, np.minimum(lengths, radii) / 2)
        radii = radii.clip(_LEAST_RADIUS, _LARGEST_RADIUS)
        inverses[hops], radii[hops] = identity, _FIRST_RADIUS
        values = np.where(taken, new_values, values)
        points = np.where(taken[:, None], trials, points)
        gradients = np.where(taken[:, None], new_gradients, gradients)

        best, lowest = np.where((values < lowest)[:, None], points, best), np.fmin(values, lowest)
        moving = (values < marks - _PROGRESS) | hops
        marks, waited = np.where(moving, values, marks), np.where(moving, 0, waited + 1)
    return best


def _updated(inverses: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The inverse Hessians after BFGS's update, wherever a move met positive curvature."""
    curvatures = (moves * changes).sum(1)
    sizes = np.linalg.norm(moves, axis=1) * np.linalg.norm(changes, axis=1)
    weighted = moves / np.where(curvatures > 1e-6 * sizes, curvatures, np.inf)[:, None]
    left = np.eye(moves.shape[1]) - weighted[:, :, None] * changes[:, None]
    return left @ inverses @ left.transpose(0, 2, 1) + weighted[:, :, None] * moves[:, None]
