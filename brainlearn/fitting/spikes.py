"""Recorded spike times, and how simulated ones are held against them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from brian2 import Quantity

from brainlearn.fitting.copies import Copies
from brainlearn.fitting.sweeps import origin_of
from brainlearn.fitting.targets import Stimulus, Target
from brainlearn.metrics.distances import above_chance, coincidences, repeated, squared_distances
from brainlearn.metrics.sources import is_neo, spike_times_of
from brainlearn.model import TOLERANCE, SpikeTimes

# The distances' time constants, in units of the precision. The longest sees rates where no spike
# is yet in its place, and so leads a search to where the shortest can.
_TIME_SCALES = np.array([2.5, 10, 50])


@torch.no_grad()
def simulated(
    copies: Copies, points: np.ndarray, stimulus: Stimulus, checked: bool = False
) -> tuple[SpikeTimes, np.ndarray]:
    """Each copy's spikes, and whether it stayed finite."""
    record, finite = copies.run(points, stimulus.signal(copies), checked=checked)
    durations = stimulus.durations
    return record.spike_times().between(0 * durations, durations), finite.numpy()


def _by_sweep(given: Any, sweeps: int) -> SpikeTimes:
    """Sweeps are trials. The trains of a lone trial, such as a monitor's, are taken as sweeps."""
    if is_neo(given, "Block") and len(given.segments) == 1:
        given = given.segments[0]
    if is_neo(given, "Segment"):  # in the order that its signals get
        given = sorted(given.spiketrains, key=lambda train: float(train.t_start.simplified))
    elif hasattr(given, "multiplexed"):  # a segment's list of trains, each with its own span
        given = [*given]
    spikes = spike_times_of([*given.values()] if isinstance(given, Mapping) else given)
    if spikes.shape != (1, sweeps):
        return spikes
    start, stop = spikes.start.repeat(sweeps), spikes.stop.repeat(sweeps)
    return replace(
        spikes, trial=spikes.neuron, neuron=spikes.trial, neurons=1, start=start, stop=stop
    )


class Spikes(Target):
    """Times count from the start of each sweep. ``precision`` is in seconds."""

    def __init__(self, stimulus: Stimulus, spike_times: Any, precision: float) -> None:
        self.stimulus, self.precision = stimulus, precision
        spikes = _by_sweep(spike_times, len(stimulus.sweeps))
        stimulus.check_count(spikes.shape[0], "spike times")
        if spikes.neurons != 1:
            raise ValueError(f"each sweep needs one train of spike times, not {spikes.neurons}")
        spans = zip(stimulus.sweeps, spikes.start, spikes.stop, strict=True)
        origins = np.array(
            [origin_of(*x, "spike trains") if np.isfinite(x[1]) else 0 for x in spans]
        )
        time, end = spikes.time - origins[spikes.trial], stimulus.durations[spikes.trial]
        # A train that was on its clock before the current began may go on after it, too.
        longer = (np.isfinite(spikes.start) & (spikes.start < origins))[spikes.trial]
        for k in np.flatnonzero(~longer & ((time < -TOLERANCE) | (time > end + TOLERANCE)))[:1]:
            raise ValueError(
                f"sweep {spikes.trial[k]} has a spike at {time[k]:g} s, but its current runs from "
                f"0 to {end[k]:g} s. Check the units of the times, and the dt of the currents."
            )
        shifted = replace(spikes, time=time, dense=None)
        observed = np.minimum(stimulus.durations, spikes.stop - origins)
        self.recorded = shifted.between(0 * observed, observed)

    def other(self, currents: Any, recorded: Any, dt: Quantity | None) -> "Spikes":
        return Spikes(self.stimulus.other(currents, dt), recorded, self.precision)

    def _errors(self, copies: Copies, points: np.ndarray, checked: bool) -> np.ndarray:
        ours, finite = simulated(copies, points, self.stimulus, checked)
        taus = self.precision * _TIME_SCALES
        squares = squared_distances(*self._beside(ours), taus).sum(1)
        each_spike = squares.prod(0) ** (1 / len(taus)) / max(len(self.recorded.time), 1)
        return np.where(finite, np.sqrt(each_spike), np.inf)

    def coincidence_factors(self, ours: SpikeTimes) -> np.ndarray:
        """For each copy, over all sweeps as if they were one."""
        counts = coincidences(*self._beside(ours), self.precision)
        return above_chance(counts.sum(1), 2 * self.precision / self.recorded.durations.sum())

    def _beside(self, ours: SpikeTimes) -> tuple[SpikeTimes, SpikeTimes]:
        """Both for as long as the cell was observed, with the recording once for each copy."""
        theirs = self.recorded
        return ours.between(theirs.start, theirs.stop), repeated(theirs, ours.shape)
