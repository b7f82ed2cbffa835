"""What a fit found."""

import warnings
from abc import ABC, abstractmethod
from itertools import compress
from typing import Any

import numpy as np
from brian2 import NeuronGroup, Quantity
from brian2.units.fundamentalunits import fail_for_dimension_mismatch

from brainlearn.brian import hide_entries, part_of
from brainlearn.fitting.copies import Copies
from brainlearn.fitting.problem import on_bounds
from brainlearn.fitting.targets import Target
from brainlearn.host import on_host


class Fit(ABC):
    """What `fit_traces` or `fit_spikes` found. Errors are of the cell running free, in float64.

    Attributes
    ----------
    parameters
        The best start's values, by name, with units.
    error
        Its error: in the units of traces, or without units for spikes.
    starts, errors
        The same for every start, best first. One that blew up has an infinite error.
    on_bounds
        The names of the best values that lie on a bound, and so were not found by the fit.
    """

    def __init__(self, copies: Copies, target: Target, points: np.ndarray) -> None:
        errors = target.errors(copies, points)
        order, problem = np.argsort(errors), copies.problem
        self._copies, self._target, self._best = copies, target, points[order[:1]]
        self._copy = order[0]  # a model's noise goes with the copy, so the best keeps its own
        self.starts = problem.values_at(points[order])
        self.parameters = {name: row[0] for name, row in self.starts.items()}
        self.errors = errors[order] * target.error_units
        self.error = self.errors[0]
        self.on_bounds = [*compress(problem.ranges, on_bounds(self._best[0]))]

    @abstractmethod
    def predict(self, currents: Any, dt: Quantity | None = None) -> Any:
        """The fitted cell's response to other currents. ``dt`` is by default the fit's."""

    @on_host()
    def _score(self, currents: Any, recorded: Any, dt: Quantity | None) -> Quantity:
        target = self._target.other(currents, recorded, dt)
        every = self._best.repeat(self._copies.count, 0)
        return target.errors(self._copies, every)[self._copy] * target.error_units

    def to_brian(self, group: NeuronGroup) -> None:
        """Give the fitted values to every neuron of a group of this model.

        A constant hides the entry of its name in the group's namespace, which others may share.
        """
        parts = {name: part_of(group, name) for name in self.parameters}
        variables = [name for name, (_, own) in parts.items() if own in group.variables]
        for name in variables:
            message = f"'{name}' has other units in '{group.name}'"
            dim = group.variables[parts[name][1]].dim
            fail_for_dimension_mismatch(self.parameters[name], dim, message)
        for name in variables:
            part, own = parts[name]
            getattr(group, own)[part] = self.parameters[name]
        if constants := {k: v for k, v in self.parameters.items() if k not in variables}:
            hide_entries(group, constants)

    def __repr__(self) -> str:
        values = ", ".join(f"{name} = {value!s}" for name, value in self.parameters.items())
        return f"<Fit with error {self.error!s}, the best of {len(self.errors)} starts: {values}>"


def conclude(fit: Fit, cell: NeuronGroup, sync: bool) -> None:
    if fit.on_bounds:
        ends = ", ".join(f"{name} = {fit.parameters[name]!s}" for name in fit.on_bounds)
        warnings.warn(
            f"the fit ended on its bounds, with {ends}, so the best values may lie outside them. "
            "Widen the bounds, and check the units of the currents and of what was recorded.",
            stacklevel=3,
        )
    if sync:
        fit.to_brian(cell)
