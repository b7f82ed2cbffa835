"""Clocks, and the ticks into which a run merges them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from brainlearn.ir.expr import Array, DType, Expr, Role
from brainlearn.ir.names import Kind, Name

# Brian2 takes two times for the same if they differ by less than this fraction of a step.
_TOLERANCE = 1e-4
MAX_TICKS = 10**9


def tick_array(clock: str, field: str) -> Array:
    """A clock's ``t``, ``step``, whether it is ``active``, or the ``sample`` within this call."""
    dtype = DType.WIDE if field in ("t", "step") else DType.INT
    return Array(Name(clock, field, Kind.CLOCK), 1, dtype, Role.TICK)


@dataclass(frozen=True)
class Clock:
    """Ticks every ``dt`` or, if that is None, at the given ``times``."""

    name: str
    dt: float | None
    times: tuple[float, ...] = ()

    def read(self, field: str) -> Expr:
        return tick_array(self.name, field).at(0)

    def first_step_from(self, time: float) -> int:
        if self.dt is None:
            return int(np.searchsorted(self.times, time))
        nearest = round(time / self.dt)
        if abs(nearest * self.dt - time) <= _TOLERANCE * self.dt:
            return nearest
        return int(np.ceil(time / self.dt))

    def time_of(self, steps: np.ndarray) -> np.ndarray:
        if self.dt is None:
            return np.array([*self.times, np.inf])[steps]
        return steps * self.dt


@dataclass(frozen=True)
class Schedule:
    """The ticks of one run. At a tick, the operations of every clock that is due run in order."""

    clocks: tuple[Clock, ...]
    start: float
    duration: float

    def __post_init__(self) -> None:
        if not 0 <= self.duration < np.inf:
            raise ValueError(f"duration must be finite and not negative, not {self.duration} s")
        if (steps := max(map(len, self.steps.values()))) > MAX_TICKS:
            raise ValueError(f"{self.duration} s is {steps:,} steps; the limit is {MAX_TICKS:,}")

    @cached_property
    def steps(self) -> dict[str, range]:
        """The steps that each clock takes."""
        end = self.start + self.duration
        return {
            clock.name: range(clock.first_step_from(self.start), clock.first_step_from(end))
            for clock in self.clocks
        }

    def times(self, name: str) -> np.ndarray:
        (clock,) = (clock for clock in self.clocks if clock.name == name)
        return clock.time_of(np.arange(self.steps[name].start, self.steps[name].stop))

    @cached_property
    def _due(self) -> np.ndarray:
        """Shape (clocks, ticks): whether each clock runs at each tick."""
        times = [self.times(clock.name) for clock in self.clocks]
        merged = np.sort(np.concatenate(times))
        finest = min((clock.dt for clock in self.clocks if clock.dt), default=1e-12)
        ticks = merged[np.diff(merged, prepend=-np.inf) >= _TOLERANCE * finest]
        due = np.zeros((len(times), len(ticks)), dtype=bool)
        for row, own in zip(due, times, strict=True):
            row[np.searchsorted(ticks, own, side="right") - 1] = True
        return due

    def __len__(self) -> int:
        return self._due.shape[1]

    @cached_property
    def tables(self) -> dict[str, np.ndarray]:
        """The value of every tick array at every tick."""
        tables: dict[str, np.ndarray] = {}
        for clock, due in zip(self.clocks, self._due, strict=True):
            # Between its own ticks a clock already shows its next step.
            sample = np.cumsum(due) - due
            step = sample + self.steps[clock.name].start
            fields = {"active": due, "sample": sample, "step": step, "t": clock.time_of(step)}
            for field, table in fields.items():
                tables[tick_array(clock.name, field).name] = table
        return tables
