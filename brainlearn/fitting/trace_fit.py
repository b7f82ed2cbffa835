"""``bl.fit_traces``: fit a cell's parameters to recorded traces."""

import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from brian2 import NeuronGroup, Quantity, SpatialNeuron
from scipy.stats.qmc import LatinHypercube
from tqdm import tqdm

from brainlearn.brian import callers_namespace, compartment_of
from brainlearn.fitting.copies import Copies
from brainlearn.fitting.dendrites import DendriticCopies
from brainlearn.fitting.descent import descend
from brainlearn.fitting.evolution import NEARBY, ROUNDING, WIDELY, evolve
from brainlearn.fitting.problem import Problem
from brainlearn.fitting.result import Fit, conclude
from brainlearn.fitting.sweeps import is_one_sweep
from brainlearn.fitting.traces import Traces, sampled
from brainlearn.host import on_host
from brainlearn.model import SEARCH_INSTEAD, in_seconds
from brainlearn.searching import FEWEST_CANDIDATES, check_counts


class TraceFit(Fit):
    _target: Traces

    @on_host()
    @torch.no_grad()
    def predict(self, currents: Any, dt: Quantity | None = None) -> Any:
        """The traces in the currents' shape, or as a list if sweeps differ in length.

        If several sites were recorded, this maps each to its traces.
        """
        stimulus, copies = self._target.stimulus.other(currents, dt), self._copies
        sites, units = self._target.sites, self._target.error_units
        record, _ = copies.run(self._best, stimulus.signal(copies).repeat(len(sites) or 1, 1))

        def shaped(simulated: torch.Tensor) -> Any:
            rows = [np.full(len(each.values), np.nan) for each in stimulus.given]
            for row, own in zip(
                rows, sampled(simulated, stimulus.sweeps, copies.tick), strict=True
            ):
                row[: len(own)] = own[:, 0].numpy()
            if len({*map(len, rows)}) > 1:
                return [row * units for row in rows]
            return (rows[0] if is_one_sweep(currents) else np.stack(rows)) * units

        found = map(shaped, copies.traces(record)[..., [self._copy]].chunk(len(sites) or 1))
        return dict(zip(sites, found, strict=True)) if sites else next(found)

    def score(self, currents: Any, traces: Any, dt: Quantity | None = None) -> Quantity:
        """The fitted cell's error on other sweeps."""
        if isinstance(traces, Mapping) and (sites := self._target.sites):
            problem = self._copies.problem
            given = {compartment_of(problem.cell, site): own for site, own in traces.items()}
            if given.keys() != set(fitted := problem.sites[1:]):
                raise ValueError(f"the traces must be from the sites that were fitted, {fitted}")
            traces = {site: given[number] for site, number in zip(sites, fitted, strict=True)}
        return self._score(currents, traces, dt)


def fit_traces(
    cell: NeuronGroup,
    currents: Any,
    traces: Any,
    bounds: Mapping[str, tuple[Any, Any]],
    *,
    dt: Quantity | None = None,
    input: str = "I",
    output: str = "v",
    site: Any = None,
    window: Quantity | None = None,
    starts: int = 16,
    steps: int = 200,
    forcing: float = 0.3,
    generations: int = 200,
    candidates: int = 48,
    seed: int = 0,
    sync: bool = True,
    namespace: Mapping[str, Any] | None = None,
    backend: str = "auto",
    progress: bool = True,
) -> TraceFit:
    """Fit a cell's parameters to recorded traces: by gradients from many starts, then by a search.

    For the first half of the gradient steps the cell is pulled toward the recording, ever more
    weakly, which keeps its spikes in step. For the rest, for the search and for the score, it runs
    free. The search goes on from the best start, and also fits values that have no gradient.

    Parameters
    ----------
    cell
        A ``NeuronGroup`` of one neuron, or a ``SpatialNeuron``. Every sweep starts from the state
        that it has now.
    currents, traces
        With units: ``(sweeps, samples)``, ``(samples,)``, a ``TimedArray`` or a list of sweeps of
        any lengths. Or from Neo: an ``AnalogSignal`` whose channels are sweeps, a list of signals
        or segments, or a ``Block``. The first sample is at time 0, and each current holds until
        the next sample. Samples of a trace that are NaN do not count. For a ``SpatialNeuron``,
        ``traces`` may map compartments to what was recorded in each.
    bounds
        ``(low, high)``, with units, for each parameter or namespace constant to fit. For an
        integrated variable, the initial value is fitted. The starts are spread over the bounds. A
        name such as ``axon.g_na`` gives a sub-tree a value of its own.
    dt
        The time between the samples of arrays. By default, that of Neo's signals or else the
        cell's step. A sample that falls between two steps is compared with the line between them.
    input, output
        The names, in the cell's equations, of the current and of the recorded variable.
    site
        The compartment of a ``SpatialNeuron`` that takes the current, by default the first. Plain
        traces are from there too.
    window
        By default the error is the root mean square, sample by sample. Given a time, it compares
        the traces' moments in windows that long, and so forgives the timing of spikes. Use that for
        real cells, where the plain error rewards a model that never fires.
    starts, steps
        How many first guesses are improved together, and how many gradients each one gets. With
        no steps, the search works alone.
    forcing
        The fraction of the way to the recording that the cell is moved at each sample, at first.
    generations, candidates
        The most batches that the search runs, perhaps none, and the size of each.
    seed
        Fixes the starts and the search. A model with noise gets the same noise in every run.
    sync
        Whether to write the best values into ``cell``, as `Fit.to_brian` does.
    namespace, backend
        As for `mirror`.

    Raises
    ------
    DivergenceError
        If the integration blows up wherever it was tried. ``cell`` is left as it was.
    """
    site = 0 if site is None and isinstance(cell, SpatialNeuron) else site
    sites = [site, *(traces if isinstance(traces, Mapping) else [site])]
    sites *= site is not None or isinstance(traces, Mapping)
    problem = Problem(cell, bounds, input, output, callers_namespace(namespace), sites)
    span = None if window is None else in_seconds(window, "window")
    units = problem.input_units, problem.output_units
    target = Traces(currents, traces, units, dt, problem.dt, span)
    check_counts(starts=(starts, 1), steps=(steps, 0), candidates=(candidates, FEWEST_CANDIDATES))
    check_counts(generations=(generations, 0 if steps else 1))
    if not 0 <= forcing <= 1:
        raise ValueError(f"forcing must be between 0 and 1, not {forcing}")
    random, tick = np.random.default_rng(seed), target.tick(problem.dt)
    points = LatinHypercube(len(problem.ranges), seed=random).random(starts)
    kind = DendriticCopies if problem.has_dendrites else Copies
    copies = partial(kind, problem, target.stimulus.units, backend=backend)
    bar = tqdm(desc="fitting", total=steps + generations, leave=False, disable=not progress or None)
    with on_host(), torch.inference_mode(False), bar:
        if steps:
            with torch.enable_grad(), warnings.catch_warnings():
                if generations:
                    warnings.filterwarnings("ignore", f".*{re.escape(SEARCH_INSTEAD)}")
                guided = copies(starts, tick, guided=True)
                points = descend(guided, target, points, steps, forcing, random, bar)
        free = copies(candidates, tick)
        search = partial(evolve, free, target, random=random, bar=bar, generations=generations)
        errors = target.errors(free, points) if steps else np.array([np.inf])
        if np.isinf(errors.min()):  # there is nothing to go on from
            points = search(points, WIDELY, runs=starts)
        else:
            found = search(points[[errors.argmin()]], NEARBY, runs=1)
            if target.errors(free, found)[0] < errors.min() * (1 - ROUNDING):
                points[errors.argmin()] = found[0]
        fit = TraceFit(copies(starts, problem.dt, dtype=torch.float64), target, points)
    conclude(fit, cell, sync)
    return fit
