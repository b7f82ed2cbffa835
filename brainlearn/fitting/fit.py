"""``bl.fit_traces``: fit a cell's parameters to recordings."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from brian2 import NeuronGroup, Quantity
from brian2.units.fundamentalunits import fail_for_dimension_mismatch
from scipy.stats.qmc import LatinHypercube

from brainlearn.brian import callers_namespace, hide_entries
from brainlearn.errors import DivergenceError
from brainlearn.fitting.descent import descend
from brainlearn.fitting.distance import Distance
from brainlearn.fitting.problem import (
    Problem,
    as_sweeps,
    as_tensor,
    check_same_shape,
    samples_in,
    unit_of,
)
from brainlearn.host import on_host

_ON_A_BOUND = 1e-3  # of the way between the two


class Fit:
    """What `fit_traces` found. Errors are those of the cell running free, in float64.

    Attributes
    ----------
    parameters
        The best start's values, by name, with units.
    error
        Its error, in the traces' units.
    starts, errors
        The same for every start, best first.
    on_bounds
        The names of the best values that lie on a bound, and so were not found by the fit.
    """

    @on_host()
    def __init__(
        self, problem: Problem, points: np.ndarray, window: int | None, backend: str
    ) -> None:
        self._current_units, self._trace_units = unit_of(problem.currents), unit_of(problem.traces)
        self._copies = problem.mirrored(points, dtype=torch.float64, backend=backend)
        self._window = window
        errors = self._errors(problem.currents, problem.traces)
        self._order = np.argsort(np.asarray(errors))
        self.starts = problem.values_at(points[self._order])
        self.parameters = {name: row[0] for name, row in self.starts.items()}
        self.errors, self.error = errors[self._order], errors[self._order[0]]
        best = zip(problem.ranges, points[self._order[0]], strict=True)
        self.on_bounds = [name for name, way in best if min(way, 1 - way) < _ON_A_BOUND]

    def predict(self, currents: Quantity) -> Quantity:
        """The fitted cell's response to other currents, in their shape."""
        traces = self._run(currents)[..., self._order[0]].numpy()
        return traces.reshape(np.shape(currents)) * self._trace_units

    def score(self, currents: Quantity, traces: Quantity) -> Quantity:
        """The fitted cell's error on other sweeps."""
        return self._errors(currents, traces)[self._order[0]]

    def to_brian(self, group: NeuronGroup) -> None:
        """Give the fitted values to every neuron of a group of this model.

        A constant hides the entry of its name in the group's namespace, which others may share.
        """
        variables = {k: v for k, v in self.parameters.items() if k in group.variables}
        for name, value in variables.items():
            message = f"'{name}' has other units in '{group.name}'"
            fail_for_dimension_mismatch(value, group.variables[name].dim, message)
        for name, value in variables.items():
            setattr(group, name, value)
        if constants := {k: v for k, v in self.parameters.items() if k not in variables}:
            hide_entries(group, constants)

    @on_host()
    def _run(self, currents: Quantity) -> torch.Tensor:
        with torch.no_grad():
            return self._copies.run(as_tensor(as_sweeps(currents, "currents", self._current_units)))

    @on_host()
    def _errors(self, currents: Quantity, traces: Quantity) -> Quantity:
        recorded, ours = as_sweeps(traces, "traces", self._trace_units), self._run(currents)
        check_same_shape(ours.shape[:2], recorded.shape)
        return Distance(as_tensor(recorded), self._window)(ours).numpy() * self._trace_units

    def __repr__(self) -> str:
        values = ", ".join(f"{name} = {value!s}" for name, value in self.parameters.items())
        return f"<Fit with error {self.error!s}, the best of {len(self.errors)} starts: {values}>"


def fit_traces(
    cell: NeuronGroup,
    currents: Quantity,
    traces: Quantity,
    bounds: Mapping[str, tuple[Any, Any]],
    *,
    dt: Quantity | None = None,
    input: str = "I",
    output: str = "v",
    window: Quantity | None = None,
    starts: int = 16,
    steps: int = 200,
    forcing: float = 0.3,
    seed: int = 0,
    sync: bool = True,
    namespace: Mapping[str, Any] | None = None,
    backend: str = "auto",
    progress: bool = True,
) -> Fit:
    """Fit a cell's parameters to recorded traces, by gradients, from many starts at once.

    For the first half of the steps the cell is pulled toward the recording, ever more weakly, which
    keeps its spikes in step. For the rest, and for the score, it runs free.

    Parameters
    ----------
    cell
        A ``NeuronGroup`` of one neuron. Every sweep starts from the state that it has now.
    currents, traces
        ``(sweeps, samples)`` or ``(samples,)``, with units. The first sample is at time 0, and each
        current holds until the next sample.
    bounds
        ``(low, high)``, with units, for each parameter or namespace constant to fit. For an
        integrated variable, the initial value is fitted. The starts are spread over the bounds.
    dt
        The time between samples, a whole number of the cell's steps. By default, one.
    input, output
        The names, in the cell's equations, of the current and of the recorded variable.
    window
        By default the error is the root mean square, sample by sample. Given a time, it compares
        the traces' moments in windows that long, and so forgives the timing of spikes. Use that for
        real cells, where the plain error rewards a model that never fires.
    starts, steps
        How many first guesses are improved together, and how many gradients each one gets.
    forcing
        The fraction of the way to the recording that the cell is moved at each sample, at first.
    seed
        Fixes the starts and their hops. A model with noise gets the same noise in every run.
    sync
        Whether to write the best values into ``cell``, as `Fit.to_brian` does.
    namespace, backend
        As for `mirror`.

    Raises
    ------
    DivergenceError
        If the integration blows up somewhere within the bounds. ``cell`` is left as it was.
    """
    problem = Problem(
        cell, currents, traces, bounds, dt, (input, output), callers_namespace(namespace)
    )
    for name, count in ("starts", starts), ("steps", steps):
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
    if not 0 <= forcing <= 1:
        raise ValueError(f"forcing must be between 0 and 1, not {forcing}")
    samples = None if window is None else round(samples_in(window, problem.dt, "window"))
    random = np.random.default_rng(seed)
    points = LatinHypercube(len(problem.ranges), seed=random).random(starts)
    try:
        with torch.enable_grad(), on_host():
            points = descend(
                problem,
                points,
                samples,
                random,
                steps=steps,
                forcing=forcing,
                backend=backend,
                progress=progress,
            )
    except DivergenceError as error:
        raise DivergenceError(
            f"{error} In a fit, elements are starts and trials are sweeps."
        ) from None
    fit = Fit(problem, points, samples, backend)
    if fit.on_bounds:
        ends = ", ".join(f"{name} = {fit.parameters[name]!s}" for name in fit.on_bounds)
        warnings.warn(
            f"the fit ended on its bounds, with {ends}, so the best values may lie outside them. "
            "Widen the bounds, and check the units of the currents and traces.",
            stacklevel=2,
        )
    if sync:
        fit.to_brian(cell)
    return fit
