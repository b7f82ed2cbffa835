"""Recorded traces, and how simulated ones are held against them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from brian2 import Quantity
from torch import Tensor

from brainlearn.fitting.copies import Copies
from brainlearn.fitting.distance import Distance, TypicalError
from brainlearn.fitting.sweeps import Sweep, origin_of, read_sweeps
from brainlearn.fitting.targets import Stimulus, Target
from brainlearn.model import TOLERANCE, in_seconds


def sampled(simulated: Tensor, sweeps: list[Sweep], tick: float) -> Iterator[Tensor]:
    """From ``(sweeps, ticks, copies)`` to ``(samples, copies)`` at each sweep's own samples."""
    for ours, sweep in zip(simulated, sweeps, strict=True):
        if stride := sweep.stride(tick):
            yield ours[::stride][: len(sweep.values)]
        else:
            places = np.arange(len(sweep.values)) * (sweep.dt / tick)
            before = torch.from_numpy(places.astype(int))
            after = ours.index_select(0, (before + 1).clamp(max=len(ours) - 1))
            yield ours.index_select(0, before).lerp(after, ours.new_tensor(places % 1)[:, None])


class Traces(Target):
    """``units`` are those of the currents and of the traces. ``window`` is in seconds.

    If ``traces`` maps ``sites`` to what was recorded there, each counts as further sweeps.
    """

    def __init__(
        self,
        currents: Any,
        traces: Any,
        units: tuple[Quantity | None, Quantity],
        dt: Quantity | None,
        default_dt: float,
        window: float | None,
    ) -> None:
        step = default_dt if dt is None else in_seconds(dt, "dt")
        given, current_units = read_sweeps(currents, "currents", units[0], step)
        self.sites = [*traces] if isinstance(traces, Mapping) else []
        recorded, self.error_units = [], units[1]
        for own in traces.values() if self.sites else [traces]:
            recorded += (sweeps := read_sweeps(own, "traces", units[1], step)[0])
            Stimulus(given, current_units).check_count(len(sweeps), "traces")
        given *= len(self.sites) or 1
        if dt is None:
            given, recorded = [*map(_timed, given, recorded)], [*map(_timed, recorded, given)]
        self.stimulus, self.window = Stimulus(given, current_units), window
        self.traces = [self._under_current(*each) for each in enumerate(recorded)]
        if all(np.isnan(each.values).all() for each in self.traces):
            raise ValueError("the traces are NaN throughout")
        self._distances: dict[tuple[torch.dtype, bool], Distance] = {}

    def _under_current(self, number: int, trace: Sweep) -> Sweep:
        """The part of a trace for which the current is known."""
        current, start = self.stimulus.given[number], trace.start or 0.0
        origin, slack = start, max(current.dt, trace.dt) - TOLERANCE
        if trace.start is not None:
            origin = origin_of(current, start, start + trace.duration, "traces")
        if origin - start > slack or abs(current.duration - trace.duration) > slack:
            raise ValueError(
                f"the currents and traces differ in shape: in sweep {number} they have "
                f"{len(current.values)} and {len(trace.values)} samples, over {current.duration:g} "
                f"s from {origin:g} s and {trace.duration:g} s from {start:g} s"
            )
        return replace(trace, values=trace.values[: self.stimulus.sweeps[number].ticks(trace.dt)])

    def other(self, currents: Any, recorded: Any, dt: Quantity | None) -> "Traces":
        if isinstance(recorded, Mapping) != bool(self.sites):
            raise ValueError(f"the traces must be from the sites that were fitted, {self.sites}")
        units = self.stimulus.units, self.error_units
        return Traces(currents, recorded, units, dt, self.stimulus.given[0].dt, self.window)

    def tick(self, step: float) -> float:
        """The most whole steps that fit evenly between any two samples, in seconds."""
        strides = [each.stride(step) or 1 for each in self.stimulus.sweeps + self.traces]
        return step * int(np.gcd.reduce(strides))

    def guide(self, copies: Copies) -> tuple[Tensor, Tensor]:
        """The traces at the tick nearest to each sample, and 1 at the ticks that have one."""
        currents, tick = self.stimulus.signal(copies), copies.tick
        values = np.full(currents.shape, np.nan)
        for row, trace in zip(values, self.traces, strict=True):
            places = np.arange(len(trace.values)) * (trace.stride(tick) or trace.dt / tick)
            nearest = np.unique(places.round().astype(int).clip(max=len(row) - 1))
            row[nearest] = np.interp(nearest, places, trace.values)
        return currents.new_tensor(np.nan_to_num(values)), currents.new_tensor(~np.isnan(values))

    def distances(
        self,
        copies: Copies,
        points: np.ndarray,
        guide: tuple[Tensor, ...] = (),
        typical: bool = False,
        checked: bool = False,
    ) -> Tensor:
        """`errors` with their gradient, or else the `TypicalError`, perhaps under a guide."""
        record, finite = copies.run(points, self.stimulus.signal(copies), *guide, checked=checked)
        traces = sampled(copies.traces(record), self.traces, copies.tick)
        found = self._distance(copies.model.dtype, typical)(traces)
        return found.where(finite & ~found.isnan(), torch.inf)

    def _errors(self, copies: Copies, points: np.ndarray, checked: bool) -> np.ndarray:
        return self.distances(copies, points, checked=checked).double().numpy()

    def _distance(self, dtype: torch.dtype, typical: bool) -> Distance:
        if (dtype, typical) not in self._distances:
            recorded = [torch.tensor(each.values, dtype=dtype) for each in self.traces]
            windows = self.window and [round(self.window / each.dt) for each in self.traces]
            made = TypicalError(recorded) if typical else Distance(recorded, windows or None)
            self._distances[dtype, typical] = made
        return self._distances[dtype, typical]


def _timed(sweep: Sweep, partner: Sweep) -> Sweep:
    """A plain array beside a signal that knows its own times has that signal's samples."""
    return sweep if sweep.start is not None else replace(sweep, dt=partner.dt)
