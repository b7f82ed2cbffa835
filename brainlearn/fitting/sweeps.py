"""Read recorded sweeps from arrays, from lists of them, and from Neo's objects."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from os import PathLike
from typing import Any

import numpy as np
from brian2 import BrianObject, DimensionMismatchError, Quantity, TimedArray

from brainlearn.fitting.problem import unit_of
from brainlearn.metrics.sources import is_flat, is_neo, loaded, with_brian_units

_ROUNDING = 1e-6  # of a sample


@dataclass(frozen=True)
class Sweep:
    """Samples in SI units, ``dt`` seconds apart. Plain arrays have no ``start``."""

    values: np.ndarray
    dt: float
    start: float | None = None

    @property
    def duration(self) -> float:
        return len(self.values) * self.dt

    def stride(self, tick: float) -> int | None:
        """How many ticks lie between two samples, if that is a whole number."""
        ticks = round(self.dt / tick)
        return ticks if abs(ticks * tick / self.dt - 1) * len(self.values) < 1e-3 else None

    def ticks(self, tick: float) -> int:
        """How many cover the sweep."""
        return math.ceil(self.duration / tick - _ROUNDING)

    def held(self, tick: float, count: int) -> np.ndarray:
        """What Brian2 reads from a ``TimedArray`` at each of some ticks."""
        parts = max(2 ** math.ceil(math.log2(8 / tick * self.dt)), 1)
        samples = (np.arange(count) * tick / (self.dt / parts) + 0.5) / parts
        return self.values[samples.astype(int).clip(max=len(self.values) - 1)]


def read_sweeps(
    given: Any, label: str, units: Quantity | None, dt: float
) -> tuple[list[Sweep], Quantity]:
    """The sweeps, and their units. ``units`` may be None, for any. ``dt`` is for plain arrays."""
    given = given.segments if is_neo(given, "Block") else given
    parts = given if _is_collection(given) and not is_flat(given) else [given]
    sweeps = []
    for part in (loaded(signal) for each in parts for signal in _signals_in(each, label, units)):
        values, times = _rows_of(part, label), [dt]
        units = unit_of(values) if units is None else units
        if values.dim != units.dim:  # Brian2's own check lets zeros pass
            raise DimensionMismatchError(f"the {label} have the wrong units", values.dim, units.dim)
        if is_neo(part, "AnalogSignal"):
            times = [float(with_brian_units(x)) for x in (part.sampling_period, part.t_start)]
        elif isinstance(part, TimedArray):
            times = [part.dt, 0.0]
        sweeps += [Sweep(np.array(row), *times) for row in np.asarray(values)]
    if not sweeps:
        raise ValueError(f"the {label} hold no sweep")
    return sweeps, units


def is_one_sweep(given: Any) -> bool:
    return is_flat(given.values if isinstance(given, TimedArray) else given)


def _is_collection(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.dtype == object
    return isinstance(given, list | tuple) or hasattr(given, "allowed_contents")  # Neo's lists


def _signals_in(part: Any, label: str, units: Quantity | None) -> list[Any]:
    """A segment has one sweep or, as Neo reads NWB files, all of them one after another."""
    if not is_neo(part, "Segment"):
        return [part]
    signals = [*part.analogsignals]
    found = [x for x in signals if units is None or with_brian_units(x.units).dim == units.dim]
    found.sort(key=lambda each: float(with_brian_units(each.t_start)))
    overlap = any(b.t_start < a.t_stop - a.sampling_period / 2 for a, b in pairwise(found))
    if overlap or {each.shape[1] for each in found} != {1}:
        held = [f"{each.name}: {each.shape[1]} in {each.units.dimensionality}" for each in signals]
        raise ValueError(
            f"a segment needs just one channel at a time with the units of the {label}, and this "
            f"has {held}. Give a list of the right signals, as in "
            "[s.analogsignals[0][:, 0] for s in segments]."
        )
    return found


def _rows_of(given: Any, label: str) -> Quantity:
    if is_neo(given, "IrregularlySampledSignal"):
        raise ValueError(f"the {label} need even samples: use the signal's resample method")
    if isinstance(given, BrianObject | str | PathLike):
        raise TypeError(
            f"the {label} must be arrays with units, such as monitor.v, or what Neo has read from "
            f"a file, not {type(given).__name__}"
        )
    if isinstance(given, TimedArray):
        given = Quantity(given.values.T, dim=given.dim)
    values = with_brian_units(given)
    values = values.T if is_neo(given, "AnalogSignal") else values
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"the {label} need shape (sweeps, samples), not {values.shape}")
    if values.ndim == 2 and len(values) > values.shape[1]:
        raise ValueError(
            f"the {label} need shape (sweeps, samples), but {values.shape} has more sweeps than "
            "samples: transpose them with .T"
        )
    if np.isinf(values).any():
        raise ValueError(f"the {label} hold infinity")
    return values.reshape(-1, values.shape[-1])


def without_gaps(current: Sweep, number: int) -> Sweep:
    """NaN at the end is padding. Elsewhere it can be bridged only if the current did not change."""
    known = np.flatnonzero(~np.isnan(current.values))
    if not len(known):
        raise ValueError(f"the current of sweep {number} is NaN throughout")
    levels = current.values[known]
    unknown = (np.diff(known, prepend=-1) > 1) & (np.diff(levels, prepend=np.nan) != 0)
    for end in known[unknown][:1]:
        raise ValueError(
            f"the current of sweep {number} is NaN just before sample {end}, and may have changed "
            "there. The cell cannot run without it: fill it in, and leave the gap in the trace."
        )
    return replace(current, values=np.repeat(levels, np.diff(known, append=known[-1] + 1)))


def origin_of(current: Sweep, start: float, stop: float, label: str) -> float:
    """When a current begins on the clock of what was recorded from ``start`` to ``stop``.

    Files often count a protocol from zero and its recordings from the start of the experiment, so
    the two share a clock only if they overlap.
    """
    if current.start is None:
        return start
    slack = current.dt / 2
    if stop < current.start + slack or start > current.start + current.duration - slack:
        return start
    if start > current.start + slack:
        raise ValueError(
            f"the {label} start at {start:g} s, after their current, which starts at "
            f"{current.start:g} s: cut both alike"
        )
    return current.start
