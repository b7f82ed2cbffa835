"""What a fit is held against: the currents that were injected, and what was then recorded."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from brian2 import Quantity
from torch import Tensor

from brainlearn.fitting.copies import Copies
from brainlearn.fitting.sweeps import Sweep, read_sweeps, without_gaps
from brainlearn.model import in_seconds


class Stimulus:
    """Currents as they were ``given``, and as ``sweeps`` that have no NaN."""

    def __init__(self, given: list[Sweep], units: Quantity) -> None:
        self.given, self.units = given, units
        self.sweeps = [without_gaps(each, number) for number, each in enumerate(given)]
        self.durations = np.array([each.duration for each in self.sweeps])
        self._signals: dict[tuple[float, torch.dtype], Tensor] = {}

    def signal(self, copies: Copies) -> Tensor:
        """``(sweeps, ticks)``, with a tick to spare for samples that fall between two."""
        key = tick, dtype = copies.tick, copies.model.dtype
        if key not in self._signals:
            count = max(each.ticks(tick) for each in self.sweeps) + 1
            rows = np.stack([each.held(tick, count) for each in self.sweeps])
            self._signals[key] = torch.from_numpy(rows).to(dtype)
        return self._signals[key]

    def other(self, currents: Any, dt: Quantity | None) -> "Stimulus":
        return read_stimulus(currents, self.units, dt, self.given[0].dt)

    def check_count(self, sweeps: int, label: str) -> None:
        if sweeps != len(self.sweeps):
            raise ValueError(
                f"the currents and {label} differ in shape: they have {len(self.sweeps)} and "
                f"{sweeps} sweeps"
            )


def read_stimulus(
    currents: Any, units: Quantity | None, dt: Quantity | None, default_dt: float
) -> Stimulus:
    step = default_dt if dt is None else in_seconds(dt, "dt")
    return Stimulus(*read_sweeps(currents, "currents", units, step))


class Target(ABC):
    stimulus: Stimulus
    error_units: Any = 1

    @torch.no_grad()
    def errors(self, copies: Copies, points: np.ndarray, checked: bool = False) -> np.ndarray:
        """The error at each point in SI units, which is infinite where the cell blew up."""
        batches = (points[k : k + copies.count] for k in range(0, len(points), copies.count))
        return np.concatenate([self._errors(copies, x, checked)[: len(x)] for x in batches])

    @abstractmethod
    def _errors(self, copies: Copies, points: np.ndarray, checked: bool) -> np.ndarray:
        """The error of each copy."""

    @abstractmethod
    def other(self, currents: Any, recorded: Any, dt: Quantity | None) -> "Target":
        """Other sweeps, to be judged in the same way."""
