"""The numbers that a search moves: those of a mirror's parameters that are free."""

import numpy as np
import torch
from torch import Tensor

from brainlearn.model import Mirror, TrainedValue

MOST_VALUES = 500
_UNBOUNDED_SPREAD = 0.4  # of a parameter's size


def _flat(parameter: Tensor) -> np.ndarray:
    return parameter.detach().flatten().double().cpu().numpy()


def _freedom(value: TrainedValue, name: str, parameter: Tensor) -> np.ndarray:
    """For each element: whether it is free, its two bounds, and its size."""
    start = _flat(parameter)
    if name in ("raw", "raw_orig"):
        unpruned = _flat(value.get_buffer("raw_mask")) != 0 if name == "raw_orig" else True
        free, bounds, size = value.free_elements() & unpruned, value.raw_bounds(), 1.0
    else:  # a module's own, which may be in any units
        free, bounds = np.ones(len(start), bool), np.tile([-np.inf, np.inf], (len(start), 1))
        size = np.sqrt(np.mean(start**2)) if start.any() else 1.0
    return np.column_stack([free & parameter.requires_grad, bounds, np.full(len(start), size)])


class Space:
    """Points of the search: how far each free element has moved, in units of its first spread."""

    def __init__(self, model: Mirror) -> None:
        if not model.trained:
            raise ValueError("the model trains nothing: name some values in bl.mirror's train=")
        found: dict[Tensor, np.ndarray] = {}  # by identity, since values may share a module
        for value in model.trained:
            present = value().cpu().numpy()  # which also puts its parameter within its bounds
            if not np.isfinite(present).all():
                raise ValueError(f"'{value.selection.name}' has values that are not finite")
            found |= {each: _freedom(value, name, each) for name, each in value.named_parameters()}
        self._parameters = [*found]
        free, low, high, size = np.vstack([np.zeros((0, 4)), *found.values()]).T
        self._free = free > 0
        if not (count := int(self._free.sum())):
            raise ValueError("the model has no number to search: all are masked or frozen")
        if count > MOST_VALUES:
            raise ValueError(
                f"a search takes 1 to {MOST_VALUES} numbers, and this model trains {count:,}. "
                "Train it by gradient, or search for a few numbers from which a module computes "
                "its values, with bl.Trainable(through=module)."
            )
        self._start = np.concatenate([*map(_flat, found)])
        ends, width = np.stack([low, high], 1)[self._free], (high - low)[self._free]
        bounded = np.isfinite(width) & (width > 0)
        self._spread = np.where(bounded, width / 4, _UNBOUNDED_SPREAD * size[self._free])
        self.bounds = (ends - self._start[self._free, None]) / self._spread[:, None]

    def at(self, points: np.ndarray) -> dict[Tensor, Tensor]:
        """Each parameter's elements, as ``(points, *its shape)``."""
        whole = np.tile(self._start, (len(points), 1))
        whole[:, self._free] += points * self._spread
        parts = torch.from_numpy(whole).split([each.numel() for each in self._parameters], 1)
        return {
            each: part.reshape(len(points), *each.shape).to(each)
            for each, part in zip(self._parameters, parts, strict=True)
        }

    def move_to(self, point: np.ndarray) -> None:
        for parameter, rows in self.at(point[None]).items():
            parameter.copy_(rows[0])
