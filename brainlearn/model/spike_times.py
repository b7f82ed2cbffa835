"""A batch of spike trains, kept in proportion to its spikes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brainlearn.model.times import TOLERANCE, Window, is_within, window_edges


@dataclass(frozen=True)
class SpikeTimes:
    """The ``trial``, ``neuron`` and ``time`` of each spike, in seconds and in order within a train.

    Trial ``k`` was observed from ``start[k]`` to ``stop[k]``, which are infinite if not known.
    Results have the dtype and device of ``like``. Where a gradient is wanted, ``dense`` gives
    the times of all steps and the spikes as (trials, steps, neurons): silent steps have one too.
    """

    trial: np.ndarray
    neuron: np.ndarray
    time: np.ndarray
    neurons: int
    start: np.ndarray
    stop: np.ndarray
    like: Tensor
    dense: Callable[[], tuple[np.ndarray, Tensor]] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.start), self.neurons

    @property
    def train(self) -> np.ndarray:
        """The place of each spike's train among all ``trials*neurons``."""
        return self.trial * self.neurons + self.neuron

    @property
    def durations(self) -> np.ndarray:
        if np.isinf(self.stop - self.start).any():
            raise ValueError(
                "spike times alone do not say how long their record is: give a window, as in "
                "window=(0*ms, 500*ms)"
            )
        for trial in np.flatnonzero(self.stop < self.start)[:1]:
            raise ValueError(
                f"the trains of trial {trial} were not recorded at the same time. If they are "
                "trials of one neuron, give a plain list of them."
            )
        return self.stop - self.start

    def tensor(self, values: np.ndarray) -> Tensor:
        return self.like.new_tensor(values)

    def trains(self, trial: int) -> list[np.ndarray]:
        """Each neuron's times in one trial."""
        own = self.trial == trial
        neuron, time = self.neuron[own], self.time[own]
        ends = np.bincount(neuron, minlength=self.neurons).cumsum()
        return np.split(time[np.argsort(neuron, kind="stable")], ends)[:-1]

    def within(self, window: Window | None) -> "SpikeTimes":
        if window is None:
            return self
        return self.between(*window_edges(window, self.start, self.stop))

    def between(self, start: np.ndarray, stop: np.ndarray, closed: Any = False) -> "SpikeTimes":
        """In trials that are ``closed``, a spike at the very stop is kept, as Neo keeps it."""
        kept = is_within(self.time, start[self.trial], (stop + 2 * TOLERANCE * closed)[self.trial])
        trial, neuron, time = self.trial[kept], self.neuron[kept], self.time[kept]
        return replace(self, trial=trial, neuron=neuron, time=time, start=start, stop=stop)

    def counts(
        self, width: float | None = None, by_trial: bool = True, by_neuron: bool = True
    ) -> Tensor:
        """``(trials, bins, neurons)``, or summed over trials or neurons to a size of 1.

        Bins run from each trial's start, and a last partial one is left out. Without a ``width``
        there is one bin, which holds the whole trial.
        """
        trials, bins = len(self.start) if by_trial else 1, self._bins(width)
        # A listed spike at the very stop, which Neo allows, is in the trial though in no bin.
        stop = self.stop + 2 * TOLERANCE * (self.dense is None)

        def row_of(trial: np.ndarray, time: np.ndarray) -> np.ndarray:
            """What falls in no bin goes to one more row."""
            start = self.start[trial]
            place = 0 if width is None else ((time - start + TOLERANCE) / width).astype(int)
            counted = is_within(time, start, stop[trial]) & (place < bins)
            return np.where(counted, trial * by_trial * bins + place, trials * bins)

        columns = self.neurons if by_neuron else 1
        counts = self.like.new_zeros(trials * bins + 1, columns)
        if self.dense is None:
            cells = row_of(self.trial, self.time) * columns + self.neuron * by_neuron
            places = torch.as_tensor(cells, device=counts.device)
            counts.view(-1).index_add_(0, places, counts.new_ones(len(places)))
        else:
            times, spikes = self.dense()
            rows = row_of(np.arange(len(self.start))[:, None], times).reshape(-1)
            spikes = spikes if by_neuron else spikes.sum(2, keepdim=True)
            places = torch.as_tensor(rows, device=counts.device)
            counts = counts.index_add(0, places, spikes.flatten(0, 1))
        return counts[:-1].view(trials, bins, columns)

    def _bins(self, width: float | None) -> int:
        if width is None:
            return 1
        durations = self.durations
        counts = ((durations + TOLERANCE) / width).astype(int)
        if counts.min() != counts.max():
            raise ValueError(
                f"bins need trials of one length, and these last {durations.min():g} to "
                f"{durations.max():g} s: give a window"
            )
        if not counts[0]:
            raise ValueError(f"a bin of {width:g} s is longer than the {durations[0]:g} s observed")
        return int(counts[0])
