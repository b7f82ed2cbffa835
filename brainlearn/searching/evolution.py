"""Search in the space of a mirror's parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from brian2 import Quantity
from torch import Tensor
from tqdm.auto import tqdm

from brainlearn.errors import DivergenceError
from brainlearn.model import Mirror, Result
from brainlearn.searching.candidates import Candidates
from brainlearn.searching.space import Space
from brainlearn.searching.strategy import FEWEST_CANDIDATES, Find, Strategy, check_counts


@dataclass(frozen=True)
class Search:
    """What `search` found: the least ``loss``, its ``values``, and the least by each generation."""

    loss: float
    values: dict[str, Quantity]
    history: tuple[float, ...]

    def __repr__(self) -> str:
        values = ", ".join(f"{name} = {value!s}" for name, value in self.values.items())
        return f"<Search with loss {self.loss:.4g} after {len(self.history)} generations: {values}>"


@torch.no_grad()
def search(
    model: Mirror,
    loss: Callable[[Result], Any],
    *tensors: Tensor,
    duration: Quantity | None = None,
    trials: int | None = None,
    generations: int = 100,
    candidates: int = 32,
    enough: float = -math.inf,
    seed: int = 0,
    progress: bool = True,
) -> Search:
    """Find the trained values that give the least loss, and leave them in the model.

    This needs no gradient, so it fits refractory periods, onset times and statistics of intervals.
    It suits up to some tens of numbers. Give each its ``bounds``, over which the search spreads.

    Parameters
    ----------
    model
        A mirror. The search starts from its present values. It moves the parameters that an
        optimiser would: those of a ``through`` module too, and none that is frozen.
    loss
        ``loss(out)`` gives a number from one candidate's results, in any way at all.
    tensors, duration, trials
        As in a call of the model. Every candidate gets the same.
    generations, candidates
        How many batches are run, and how many candidates each has. A search that has settled
        starts again elsewhere.
    enough
        A loss at which to stop early.
    seed
        Fixes the search, and the noise, which all candidates share.

    Raises
    ------
    DivergenceError
        If every candidate blew up, or had a loss that is NaN or infinite. The model is unchanged.
    """
    check_counts(generations=(generations, 1), candidates=(candidates, FEWEST_CANDIDATES))
    space, batch = Space(model), Candidates(model, tensors, duration, trials, seed)

    def losses_at(points: np.ndarray) -> np.ndarray:
        results = batch.results(space.at(points))
        return np.array([math.inf if out is None else _number(loss(out)) for out in results])

    start, random = np.zeros(len(space.bounds)), np.random.default_rng(seed)
    best, history = Find(start, math.inf), []
    try:
        strategy = Strategy(start, losses_at(start[None])[0], 1.0, space.bounds, candidates, random)
        for _ in (bar := tqdm(range(generations), "search", disable=not progress, leave=False)):
            points = strategy.ask()
            strategy.tell(points, losses_at(points))
            history.append((best := strategy.best).loss)
            bar.set_postfix(loss=f"{best.loss:.4g}", refresh=False)
            if best.loss <= enough:
                break
    finally:
        space.move_to(best.point)  # also after Ctrl-C
    if best.loss == math.inf:
        raise DivergenceError("every candidate blew up, or had a loss that is not finite")
    names = (value.selection.name for value in model.trained)
    values = {str(name): model.value(place) for place, name in enumerate(names)}
    return Search(best.loss, values, tuple(history))


def _number(loss: Any) -> float:
    if loss is None or math.prod(np.shape(loss)) != 1:
        found = "None" if loss is None else f"shape {tuple(np.shape(loss))}"
        raise TypeError(f"loss(out) must give one number, not {found}")
    return float(loss.item() if isinstance(loss, np.ndarray) else loss)
