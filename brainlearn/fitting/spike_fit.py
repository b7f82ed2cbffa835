"""``bl.fit_spikes``: fit a cell's parameters to recorded spike times."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from brian2 import NeuronGroup, Quantity, ms, second
from scipy.stats.qmc import LatinHypercube
from tqdm import tqdm

from brainlearn.brian import callers_namespace
from brainlearn.fitting.copies import Copies
from brainlearn.fitting.evolution import WIDELY, evolve
from brainlearn.fitting.problem import Problem
from brainlearn.fitting.result import Fit, conclude
from brainlearn.fitting.spikes import Spikes, simulated
from brainlearn.fitting.sweeps import is_one_sweep
from brainlearn.fitting.targets import Stimulus, read_stimulus
from brainlearn.host import on_host
from brainlearn.model import SpikeTimes, in_seconds
from brainlearn.searching import FEWEST_CANDIDATES, check_counts


class SpikeFit(Fit):
    _target: Spikes

    def predict(self, currents: Any, dt: Quantity | None = None) -> Any:
        """The spike times: a list with an array for each sweep, or one array for a flat current."""
        spikes = self._spikes(self._target.stimulus.other(currents, dt))
        trains = [spikes.trains(sweep)[self._copy] * second for sweep in range(spikes.shape[0])]
        return trains[0] if is_one_sweep(currents) else trains

    def score(self, currents: Any, spike_times: Any, dt: Quantity | None = None) -> Quantity:
        """The fitted cell's error on other sweeps. Lower is better."""
        return self._score(currents, spike_times, dt)

    def coincidence_factor(
        self, currents: Any, spike_times: Any, dt: Quantity | None = None
    ) -> float:
        """As in `brainlearn.metrics`, at the fit's precision and over all these sweeps as one."""
        target = self._target.other(currents, spike_times, dt)
        return float(target.coincidence_factors(self._spikes(target.stimulus))[self._copy])

    @on_host()
    def _spikes(self, stimulus: Stimulus) -> SpikeTimes:
        # Unlike a trace, spike times do not show that the cell blew up.
        return simulated(self._copies, self._best, stimulus, checked=True)[0]


def fit_spikes(
    cell: NeuronGroup,
    currents: Any,
    spike_times: Any,
    bounds: Mapping[str, tuple[Any, Any]],
    *,
    dt: Quantity | None = None,
    input: str = "I",
    precision: Quantity = 2 * ms,
    starts: int = 4,
    generations: int = 200,
    candidates: int = 64,
    seed: int = 0,
    sync: bool = True,
    namespace: Mapping[str, Any] | None = None,
    backend: str = "auto",
    progress: bool = True,
) -> SpikeFit:
    """Fit a cell's parameters to recorded spike times, by CMA-ES on batches of its copies.

    The error is the geometric mean of the van Rossum distances at 2.5, 10 and 50 times the
    precision, over the root of the number of recorded spikes. A silent cell has about 1 or more.

    Parameters
    ----------
    cell, currents, bounds, dt, input, seed, sync, namespace, backend
        As for `fit_traces`. The cell needs a threshold.
    spike_times
        An array of times with units for each sweep, from its start, in a list or a mapping. Or
        from Neo: a list of ``SpikeTrain`` or of segments with one each, or a ``Block``. Or a
        ``SpikeMonitor`` with a neuron for each sweep.
    precision
        How close a spike should come to a recorded one. Raise it for a cell that is less reliable.
    starts
        A search that has settled starts again elsewhere, for at most this many runs in all.
    generations, candidates
        The most batches in all, and the size of each. The fit ends once every spike is in place.

    Raises
    ------
    DivergenceError
        If the integration blows up wherever it was tried. ``cell`` is left as it was.
    """
    problem = Problem(cell, bounds, input, None, callers_namespace(namespace))
    stimulus = read_stimulus(currents, problem.input_units, dt, problem.dt)
    target = Spikes(stimulus, spike_times, in_seconds(precision, "precision"))
    if not len(target.recorded.time):
        raise ValueError("no sweep has a spike, so any silent cell would fit")
    check_counts(
        starts=(starts, 1), generations=(generations, 1), candidates=(candidates, FEWEST_CANDIDATES)
    )
    random = np.random.default_rng(seed)
    points = LatinHypercube(len(problem.ranges), seed=random).random(candidates)
    bar = tqdm(desc="fitting", total=generations, leave=False, disable=not progress or None)
    with on_host(), bar:
        # In float64 the spikes are Brian2's own, and one kernel serves the search and the result.
        options: dict[str, Any] = {"dtype": torch.float64, "backend": backend}
        copies = Copies(problem, stimulus.units, candidates, problem.dt, **options)
        points = evolve(
            copies, target, points, WIDELY, random, bar, generations=generations, runs=starts
        )
        fit = SpikeFit(copies, target, points)
        if not len(simulated(copies, points, stimulus)[0].time):
            warnings.warn(
                "the fitted cell never fires. Check the bounds, and the units of the currents.",
                stacklevel=2,
            )
    conclude(fit, cell, sync)
    return fit
