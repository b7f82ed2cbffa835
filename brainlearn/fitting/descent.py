"""Descend from every start at once: first led by the recording, then free."""

from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from brainlearn.fitting.distance import Distance
from brainlearn.fitting.problem import Problem, as_tensor
from brainlearn.fitting.quasi_newton import minimise

# Each stage's pull (relative to the first), share of the steps, and whether stalled starts hop.
_STAGES = ((1, 0.1, False), (0.1, 0.1, False), (0.01, 0.1, False), (0, 0.6, True), (0, 0.1, False))


def descend(
    problem: Problem,
    points: np.ndarray,
    window: int | None,
    random: np.random.Generator,
    *,
    steps: int,
    forcing: float,
    backend: str,
    progress: bool,
) -> np.ndarray:
    """Improve ``points``: (starts, parameters), as fractions of the way between the bounds."""
    copies = problem.mirrored(points, backend=backend)
    model, ranges = copies.model, problem.ranges.values()
    currents, recorded = (as_tensor(each).float() for each in (problem.currents, problem.traces))
    forced_error, free_error = Distance(recorded), Distance(recorded, window)
    spans = np.array([each.span for each in ranges])

    def objective(pull: float, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for trained, bounds, fractions in zip(model.trained, ranges, points.T, strict=True):
            trained.assign(np.asarray(bounds.at(fractions)))
        errors = (forced_error if pull else free_error)(copies.run(currents, recorded, pull))
        # The logarithm has no units, and makes the steps independent of the error's size.
        values = errors.log()
        gradients = torch.autograd.grad(values.sum(), [*model.parameters()], materialize_grads=True)
        bar.update()
        slopes = torch.stack(gradients, 1).nan_to_num(0, 0, 0).double().numpy() * spans
        return values.detach().numpy(), slopes

    counts = [round(steps * share) for _, share, _ in _STAGES]
    with tqdm(total=sum(counts), desc="fitting", leave=False, disable=not progress or None) as bar:
        for (pull, _, hops), count in zip(_STAGES, counts, strict=True):
            if count:
                points = minimise(
                    partial(objective, forcing * pull), points, count, random if hops else None
                )
    return points
