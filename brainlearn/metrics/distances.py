"""How far each spike train is from its counterpart."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from brian2 import Quantity, ms
from scipy.linalg.lapack import dtbtrs
from scipy.signal import lfilter
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import Tensor

from brainlearn.metrics.sources import spike_times_of
from brainlearn.model import TOLERANCE, SpikeTimes, Window, in_seconds, is_within


def van_rossum(
    spikes: Any, target: Any, tau: Quantity = 10 * ms, window: Window | None = None
) -> Tensor:
    """The van Rossum distance of each train from its target, as ``(trials, neurons)``.

    Each spike leaves a trace that decays with ``tau``, and this is the norm of the difference. One
    spike too many costs 1, as in Elephant. A single target trial or neuron serves for all.

    Gradient: trust its sign where ``tau`` is longer than the intervals between spikes. Where it
    is much shorter, the sign is often wrong: use ``bl.search``.
    """
    first, second = _paired(spikes, target, window)
    seconds = in_seconds(tau, "tau")
    squares = first.tensor(squared_distances(first, second, [seconds])[0])
    for side, direction in (first, 2), (second, -2):
        if side.dense is not None:
            steps, dense = side.dense()
            slopes = direction * _felt(first, second, seconds, steps)
            slopes *= is_within(steps, side.start[:, None], side.stop[:, None])[..., None]
            linear = (dense * dense.new_tensor(slopes)).sum(1).to(squares)
            squares = squares + (linear - linear.detach())
    # The root has no slope at zero, where the trains agree.
    return torch.where(squares > 0, squares.where(squares > 0, 1).sqrt(), 0)


def _merged(spikes: SpikeTimes, target: SpikeTimes) -> tuple[np.ndarray, ...]:
    """The train, time and sign of the spikes of both, in order."""
    train, time = np.r_[spikes.train, target.train], np.r_[spikes.time, target.time]
    # Complex numbers sort by each part in turn.
    order = np.argsort(train + 1j * time, kind="stable")
    return train[order], time[order], np.where(order < len(spikes.time), 1.0, -1.0)


def squared_distances(spikes: SpikeTimes, target: SpikeTimes, taus: Iterable[float]) -> np.ndarray:
    """``(taus, trials, neurons)``. Between spikes the traces only decay, so this is exact."""
    train, time, sign = _merged(spikes, target)
    gaps = np.where(np.diff(train, append=-1) == 0, np.diff(time, append=0), np.inf)
    gaps[gaps < TOLERANCE] = 0
    squares = []
    for tau in taus:
        decays = np.exp(-gaps / tau)
        # after[k] = after[k - 1]*decays[k - 1] + sign[k] is a system with two diagonals.
        bands = np.stack([np.ones_like(gaps), -decays])
        after = dtbtrs(bands, sign, uplo="L")[0] if len(sign) else sign
        squares.append(np.bincount(train, after**2 * (1 - decays**2), np.prod(spikes.shape)))
    return np.reshape(squares, (-1, *spikes.shape)).astype(float)


def _felt(spikes: SpikeTimes, target: SpikeTimes, tau: float, steps: np.ndarray) -> np.ndarray:
    """The sum of ``sign*exp(-|time - step|/tau)`` over each train, as (trials, steps, neurons)."""
    (train, time, sign), shape, gaps = _merged(spikes, target), spikes.shape, np.diff(steps)
    if len(gaps) and np.ptp(gaps) > TOLERANCE:
        raise ValueError("the gradient of this distance needs a clock with a fixed time step")
    decay = np.exp(-gaps[:1].sum() / tau)
    total, later = np.zeros((np.prod(shape), len(steps))), np.searchsorted(steps, time)
    # Each spike is put on the next step and decays forward, and on the last and decays backward.
    for nearest, way in (later, 1), (later - 1, -1):
        kept = (nearest >= 0) & (nearest < len(steps))
        step = nearest[kept]
        away = np.abs(steps[step] - time[kept])
        sizes = sign[kept] * np.exp(-away / tau)
        kicks = np.zeros_like(total)
        np.add.at(kicks, (train[kept], step), sizes)
        total += lfilter([1], [1, -decay], kicks[:, ::way])[:, ::way]
    return total.reshape(*shape, -1).transpose(0, 2, 1)


def coincidence_factor(
    spikes: Any, target: Any, precision: Quantity = 2 * ms, window: Window | None = None
) -> Tensor:
    """How many of the target's spikes are met within ``precision``, as ``(trials, neurons)``.

    It is 1 if all are and none is left over, as for two silent trains, and 0 by chance. Chance is
    a Poisson train at the target's rate, as in brian2modelfitting. A spike meets at most one other.
    It is NaN for a target so fast that chance meets every spike.

    Gradient: none. Fit with `van_rossum` or with ``bl.search``.
    """
    first, second = _paired(spikes, target, window)
    reach = in_seconds(precision, "precision")
    counts = coincidences(first, second, reach)
    return first.tensor(above_chance(counts, 2 * reach / first.durations[:, None]))


def coincidences(spikes: SpikeTimes, target: SpikeTimes, reach: float) -> np.ndarray:
    """For each train, the most pairs within ``reach``, its own spikes, and the target's."""
    ours, theirs = np.sort(spikes.train + 1j * spikes.time), target.train + 1j * target.time
    low, high = (np.searchsorted(ours, theirs + way * (reach + TOLERANCE)) for way in (-1j, 1j))
    rows = np.r_[0, np.cumsum(high - low)]
    columns = np.arange(rows[-1]) + np.repeat(low - rows[:-1], high - low)
    near = csr_matrix((np.ones(len(columns), bool), columns, rows), (len(theirs), len(ours)))
    met = target.train[maximum_bipartite_matching(near, "column") >= 0]
    counts = [
        np.bincount(x, minlength=np.prod(spikes.shape)) for x in (met, spikes.train, target.train)
    ]
    return np.reshape(counts, (3, *spikes.shape))


def above_chance(counts: np.ndarray, share: Any) -> np.ndarray:
    """The factor from `coincidences`, if each spike's reach covers this ``share`` of the record."""
    met, ours, theirs = counts
    chance = np.where(theirs * share < 1, theirs * share, np.nan)
    factor = (met - chance * theirs) / (np.maximum(ours + theirs, 1) / 2 * (1 - chance))
    return np.where(ours + theirs > 0, factor, 1.0)


def _paired(spikes: Any, target: Any, window: Window | None) -> tuple[SpikeTimes, SpikeTimes]:
    """Both in one shape, and cut to the time over which both were observed."""
    first, second = spike_times_of(spikes), spike_times_of(target)
    shape = max(first.shape, second.shape)
    sizes = np.array([first.shape, second.shape])
    if ((sizes != 1) & (sizes != shape)).any():
        raise ValueError(
            f"the spikes have {first.shape} trials and neurons, and the target {second.shape}. A "
            "list has a train for each trial: for the neurons of one trial, give [trains]."
        )
    first, second = repeated(first, shape), repeated(second, shape)
    start, stop = np.maximum(first.start, second.start), np.minimum(first.stop, second.stop)
    for trial in np.flatnonzero(start >= stop)[:1]:
        raise ValueError(
            f"in trial {trial} the spikes run from {first.start[trial]:g} to {first.stop[trial]:g} "
            f"s, and the target from {second.start[trial]:g} to {second.stop[trial]:g} s"
        )
    first, second = (
        each.between(start, stop, closed=each.stop <= stop + TOLERANCE).within(window)
        for each in (first, second)
    )
    return first, second


def repeated(spikes: SpikeTimes, shape: tuple[int, int]) -> SpikeTimes:
    """A single trial or neuron, once for each of ``shape``."""
    if spikes.shape == shape:
        return spikes
    copies = np.indices(np.floor_divide(shape, spikes.shape).tolist()).reshape(2, -1, 1)
    trial, neuron = (copies + np.stack([spikes.trial, spikes.neuron])[:, None]).reshape(2, -1)
    start, stop = (np.broadcast_to(edge, shape[:1]) for edge in (spikes.start, spikes.stop))
    time = np.tile(spikes.time, copies.shape[1])
    return replace(
        spikes, trial=trial, neuron=neuron, time=time, neurons=shape[1], start=start, stop=stop
    )
