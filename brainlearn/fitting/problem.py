"""Check what a fit is given, and mirror one copy of the cell for each start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from brian2 import (
    DimensionMismatchError,
    Network,
    NeuronGroup,
    Quantity,
    StateMonitor,
    TimedArray,
    get_dimensions,
    second,
)
from brian2.units.fundamentalunits import fail_for_dimension_mismatch
from torch import Tensor

from brainlearn.brian import (
    check_single_cell,
    copies_of,
    is_integrated,
    names_used_by,
    stored_names,
)
from brainlearn.model import Trainable, mirror


@dataclass(frozen=True)
class Range:
    """A parameter's bounds. It is searched on a log scale if both are positive."""

    low: Quantity
    high: Quantity

    @property
    def log(self) -> bool:
        return float(self.low) > 0

    @property
    def span(self) -> float:
        """How far the trained parameter moves between the bounds."""
        return float(np.log(self.high / self.low)) if self.log else 1.0

    @property
    def trainable(self) -> Trainable:
        return Trainable((self.low, self.high), scale=self.high - self.low, log=self.log)

    def at(self, fractions: np.ndarray) -> Quantity:
        low, high = float(self.low), float(self.high)
        values = low * np.exp(self.span * fractions) if self.log else low + (high - low) * fractions
        return Quantity(values.clip(low, high), dim=get_dimensions(self.low))


def unit_of(values: Any) -> Quantity:
    """Brian2 makes plain numbers of those without dimensions, unless it is forced not to."""
    return Quantity(1, dim=get_dimensions(values), force_quantity=True)


def as_sweeps(values: Any, label: str, units: Quantity | None) -> Quantity:
    """``(sweeps, samples)`` from that or from one sweep. ``units`` may be None, for any."""
    sweeps = Quantity(values, dtype=float, force_quantity=True)
    if units is not None and sweeps.dim != units.dim:  # Brian2's own check lets zeros pass
        raise DimensionMismatchError(f"the {label} have the wrong units", sweeps.dim, units.dim)
    if sweeps.ndim not in (1, 2) or not sweeps.size:
        raise ValueError(f"the {label} need shape (sweeps, samples), not {sweeps.shape}")
    if sweeps.ndim == 2 and len(sweeps) > sweeps.shape[1]:
        raise ValueError(
            f"the {label} need shape (sweeps, samples), but {sweeps.shape} has more sweeps than "
            "samples: transpose them with .T"
        )
    if not np.isfinite(sweeps).all():
        raise ValueError(f"the {label} hold NaN or infinity")
    return sweeps.reshape(-1, sweeps.shape[-1])


def check_same_shape(currents: tuple[int, ...], traces: tuple[int, ...]) -> None:
    if tuple(currents) != traces:
        raise ValueError(f"the currents and traces differ in shape: {tuple(currents)} and {traces}")


def as_tensor(values: Quantity) -> Tensor:
    return torch.tensor(np.asarray(values))


def samples_in(time: Quantity, dt: Quantity, label: str) -> float:
    fail_for_dimension_mismatch(time, second, f"{label} needs units of time, as in 0.1*ms")
    if not 0 < float(time) < np.inf:
        raise ValueError(f"{label} must be positive, not {time}")
    return float(time / dt)


class Problem:
    """A cell with its recordings and bounds, all checked."""

    def __init__(
        self,
        cell: NeuronGroup,
        currents: Quantity,
        traces: Quantity,
        bounds: Mapping[str, tuple[Any, Any]],
        dt: Quantity,
        names: tuple[str, str],
        namespace: Mapping[str, Any],
    ) -> None:
        check_single_cell(cell)
        self._cell, (self._input, self._output) = cell, names
        self._namespace = {**namespace, **(cell.namespace or {})}
        self._used = names_used_by(cell)
        if not is_integrated(cell, self._output):
            raise ValueError(
                f"output='{self._output}' must be one of the cell's integrated variables, "
                f"{sorted(cell.equations.diff_eq_names)}"
            )
        if is_integrated(cell, self._input):
            raise ValueError(f"input='{self._input}' has a differential equation of its own")
        self.currents = as_sweeps(currents, "currents", self._units_of(self._input))
        self.traces = as_sweeps(traces, "traces", self._units_of(self._output))
        check_same_shape(self.currents.shape, self.traces.shape)
        self.dt = cell.clock.dt if dt is None else dt
        steps = samples_in(self.dt, cell.clock.dt, "dt")
        if not np.isclose(steps, round(steps), rtol=1e-9, atol=0):
            raise ValueError(
                f"the recording's dt, {self.dt}, must be a whole number of the cell's steps of "
                f"{cell.clock.dt}"
            )
        if not isinstance(bounds, Mapping) or not bounds:
            raise ValueError("bounds must map the name of each parameter to fit to (low, high)")
        self.ranges = {name: self._range(name, pair) for name, pair in bounds.items()}

    def _units_of(self, name: str) -> Quantity | None:
        """None for a name that the cell uses and nothing defines."""
        if name not in self._used:
            raise ValueError(f"'{self._cell.name}' does not use '{name}'")
        if name in self._cell.variables:
            return unit_of(self._cell.variables[name])
        value = (self._cell.namespace or {}).get(name)
        return None if value is None else unit_of(value)

    def _range(self, name: str, pair: Any) -> Range:
        units, cell = self._units_of(name), self._cell
        if name == self._input or (name in cell.variables and name not in stored_names(cell)):
            raise ValueError(f"'{name}' cannot be fitted: it is the input, or is computed")
        if np.shape(pair) != (2,) or any(bound is None for bound in pair):
            raise ValueError(f"the bounds of '{name}' must be (low, high), not {pair!r}")
        low, high = (Quantity(bound, dtype=float) for bound in pair)
        dim = get_dimensions(units if units is not None else high if float(high) else low)
        for bound in low, high:
            fail_for_dimension_mismatch(bound, dim, f"the bounds of '{name}' have the wrong units")
        if not -np.inf < float(low) < float(high) < np.inf:
            raise ValueError(f"the bounds of '{name}' must be finite and rise: {low} to {high}")
        return Range(Quantity(float(low), dim=dim), Quantity(float(high), dim=dim))

    def values_at(self, points: np.ndarray) -> dict[str, Quantity]:
        """``points`` is (starts, parameters), in fractions of the way between the bounds."""
        pairs = zip(self.ranges.items(), points.T, strict=True)
        return {name: bounds.at(fractions) for (name, bounds), fractions in pairs}

    def mirrored(self, points: np.ndarray, **options: Any) -> "Copies":
        """A copy of the cell, as it is now, at each point."""
        signals = {
            "brainlearn_current": TimedArray(self.currents[0, :1], dt=self.dt),
            "brainlearn_recorded": TimedArray(self.traces[0, :1], dt=self.dt),
        }
        count, values = len(points), self.values_at(points)
        inputs = {self._input: self.currents, "brainlearn_pull": 1}
        group = copies_of(self._cell, count, values, inputs, signals)
        for name, value in values.items():
            setattr(group, name, value)
        monitor = StateMonitor(group, self._output, record=True, dt=self.dt, name="brainlearn_fit")
        # The monitor comes first, so each sample is predicted before it is seen.
        group.run_regularly(
            f"{self._input} = brainlearn_current(t)\n"
            f"{self._output} += brainlearn_pull*(brainlearn_recorded(t) - {self._output})",
            clock=monitor.clock,
            when="before_groups",
        )
        model = mirror(
            Network(group, monitor),
            inputs=[*signals.values(), group.brainlearn_pull],
            train={f"{group.name}.{name}": self.ranges[name].trainable for name in values},
            namespace={k: v for k, v in self._namespace.items() if k not in group.variables},
            **options,
        )
        return Copies(model, monitor.name, self._output, count)


@dataclass(frozen=True)
class Copies:
    """The mirror of several copies of a cell. Sweeps are its trials."""

    model: Any
    monitor: str
    output: str
    count: int

    def run(self, currents: Tensor, recorded: Tensor | None = None, pull: float = 0) -> Tensor:
        """Traces ``(sweeps, samples, copies)``, moved toward ``recorded`` by ``pull`` a sample."""
        recorded = torch.zeros_like(currents) if recorded is None else recorded
        pulls = currents.new_full((len(currents), self.count), pull)
        result = self.model(currents, recorded, pulls, seed=0)
        return getattr(result[self.monitor], self.output)
