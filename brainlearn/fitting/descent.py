"""Descend from every start at once: first led by the recording, then free."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from brainlearn.fitting.distance import Distance, TypicalError
from brainlearn.fitting.problem import Problem, as_tensor
from brainlearn.fitting.quasi_newton import minimise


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
    scored, typical = Distance(recorded, window), TypicalError(recorded)
    spans = np.array([each.span for each in ranges])

    def objective(stage: _Stage, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for trained, bounds, fractions in zip(model.trained, ranges, points.T, strict=True):
            trained.assign(np.asarray(bounds.at(fractions)))
        pull = forcing * stage.pull
        as_scored = stage is _STAGES[-1] or (window is not None and not pull)
        errors = (scored if as_scored else typical)(copies.run(currents, recorded, pull))
        # The logarithm has no units, and makes the steps independent of the error's size.
        values = errors.log()
        gradients = torch.autograd.grad(values.sum(), [*model.parameters()], materialize_grads=True)
        bar.update()
        slopes = torch.stack(gradients, 1).nan_to_num(0, 0, 0).double().numpy() * spans
        return values.detach().numpy(), slopes

    counts = [round(steps * stage.share) for stage in _STAGES]
    with tqdm(total=sum(counts), desc="fitting", leave=False, disable=not progress or None) as bar:
        for stage, count in zip(_STAGES, counts, strict=True):
            if count:
                points = minimise(
                    partial(objective, stage), points, count, random if stage.hops else None
                )
    return points
