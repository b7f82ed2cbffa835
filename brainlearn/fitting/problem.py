"""Check the cell that a fit is given, and the bounds of what it is to find."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from brian2 import NeuronGroup, Quantity, SpatialNeuron, get_dimensions
from brian2.units.fundamentalunits import fail_for_dimension_mismatch

from brainlearn.brian import (
    check_single_cell,
    compartment_of,
    is_integrated,
    names_used_by,
    part_of,
    stored_names,
)
from brainlearn.metrics.sources import with_brian_units
from brainlearn.model import Trainable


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


def on_bounds(fractions: np.ndarray) -> np.ndarray:
    return np.minimum(fractions, 1 - fractions) < 1e-3


def unit_of(values: Any) -> Quantity:
    """Brian2 makes plain numbers of those without dimensions, unless it is forced not to."""
    return Quantity(1, dim=get_dimensions(values), force_quantity=True)


class Problem:
    """A cell and its bounds, all checked. Without an ``output``, its spikes are what is fitted.

    A cell with dendrites has ``sites``: that of the current, and then those of the recordings.
    """

    def __init__(
        self,
        cell: NeuronGroup,
        bounds: Mapping[str, tuple[Any, Any]],
        input: str,
        output: str | None,
        namespace: Mapping[str, Any],
        sites: Sequence[Any] = (),
    ) -> None:
        check_single_cell(cell)
        self.has_dendrites = isinstance(cell, SpatialNeuron)
        if self.has_dendrites and not sites:
            raise TypeError(f"'{cell.name}' has dendrites, and of those only traces can be fitted")
        if sites and not self.has_dendrites:
            raise ValueError("only a SpatialNeuron has sites")
        self.sites = [compartment_of(cell, site) for site in sites]
        self.cell, self.input, self.output = cell, input, output
        self.namespace = {**namespace, **(cell.namespace or {})}
        self.dt, self._used = float(cell.clock.dt_), names_used_by(cell)
        if output is None and "spike" not in cell.events:
            raise ValueError(f"'{cell.name}' has no threshold, so it has no spikes to fit")
        if output is not None and not is_integrated(cell, output):
            raise ValueError(
                f"output='{output}' must be one of the cell's integrated variables, "
                f"{sorted(name for name in cell.variables if is_integrated(cell, name))}"
            )
        if is_integrated(cell, input):
            raise ValueError(f"input='{input}' has a differential equation of its own")
        self.input_units = self._units_of(input)
        self.output_units = unit_of(1 if output is None else cell.variables[output])
        if not isinstance(bounds, Mapping) or not bounds:
            raise ValueError("bounds must map the name of each parameter to fit to (low, high)")
        # A sub-tree's value is set after that of all that it is part of.
        names = sorted(bounds, key=lambda name: -len(range(len(cell))[part_of(cell, name)[0]]))
        self.ranges = {name: self._range(name, bounds[name]) for name in names}

    def _units_of(self, name: str) -> Quantity | None:
        """None for a name that the cell uses and nothing defines."""
        if name not in self._used:
            raise ValueError(f"'{self.cell.name}' does not use '{name}'")
        if name in self.cell.variables:
            return unit_of(self.cell.variables[name])
        value = (self.cell.namespace or {}).get(name)
        return None if value is None else unit_of(value)

    def _range(self, name: str, pair: Any) -> Range:
        cell, own = self.cell, part_of(self.cell, name)[1]
        units = self._units_of(own)
        if own == self.input or (own in cell.variables and own not in stored_names(cell)):
            raise ValueError(f"'{name}' cannot be fitted: it is the input, or is computed")
        if np.shape(pair) != (2,) or any(bound is None for bound in pair):
            raise ValueError(f"the bounds of '{name}' must be (low, high), not {pair!r}")
        low, high = map(with_brian_units, pair)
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
