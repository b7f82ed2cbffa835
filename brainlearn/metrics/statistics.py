"""Statistics of spike trains and of populations. One that is undefined is NaN, as in Elephant."""

from typing import Any

import numpy as np
import torch
from brian2 import DimensionMismatchError, Hz, Quantity, ms
from torch import Tensor

from brainlearn.metrics.sources import population_of, spike_times_of, with_brian_units
from brainlearn.model import TOLERANCE, Window, in_hertz, in_seconds


def psth(spikes: Any, bin: Quantity, window: Window | None = None) -> Tensor:
    """Each neuron's rate in Hz, averaged over the trials, as ``(bins, neurons)``.

    Bins run from the start of each trial's window, so windows align trials to their stimuli.

    Gradient: trust its sign for bins as long as the membrane's time constant. In shorter ones it
    can be a hundred times too small.
    """
    trains, width = spike_times_of(spikes).within(window), in_seconds(bin, "bin")
    return trains.counts(width, by_trial=False)[0] / (trains.shape[0] * width)


def population_rate(spikes: Any, bin: Quantity, window: Window | None = None) -> Tensor:
    """Each trial's rate in Hz, averaged over the neurons, as ``(trials, bins)``.

    This, and so `spectrum` and `band_power`, also take a ``PopulationRateMonitor`` or its result.

    Gradient: as for `psth`.
    """
    trains, width = population_of(spikes).within(window), in_seconds(bin, "bin")
    return trains.counts(width, by_neuron=False)[..., 0] / (trains.neurons * width)


def cv(spikes: Any, window: Window | None = None) -> Tensor:
    """The intervals' standard deviation over their mean, as ``(trials, neurons)``.

    It is NaN for a train of fewer than three spikes, so average it with ``nanmean``.

    Gradient: none, since a surrogate adds fractions of spikes and moves none. Use ``bl.search``.
    """
    trains = spike_times_of(spikes).within(window)
    order, size = np.argsort(trains.train, kind="stable"), np.prod(trains.shape)
    train, time = trains.train[order], trains.time[order]
    follows = np.diff(train) == 0
    train, intervals = train[1:][follows], np.diff(time)[follows]
    count = np.bincount(train, minlength=size)
    count = np.where(count > 1, count, np.nan)
    mean = np.bincount(train, intervals, size) / count
    variance = np.bincount(train, (intervals - mean[train]) ** 2, size) / count
    return trains.tensor(np.sqrt(variance) / mean).view(trains.shape)


def fano_factor(spikes: Any, bin: Quantity | None = None, window: Window | None = None) -> Tensor:
    """The variance of each neuron's spike count over its mean, as ``(neurons,)``.

    The counts are those of the trials or, given a ``bin``, of all their bins.

    Gradient: trust its sign, given some hundreds of counts in all.
    """
    trains = spike_times_of(spikes).within(window)
    lengths = trains.stop - trains.start
    if bin is None and lengths.max() > lengths.min() + TOLERANCE:
        raise ValueError("these trials differ in length, and so in their counts: give a window")
    counts = trains.counts(None if bin is None else in_seconds(bin, "bin")).flatten(0, 1)
    if len(counts) < 2:
        raise ValueError("a Fano factor needs several counts: give more trials, or a bin")
    return _ratio(counts.var(0, correction=0), counts.mean(0))


def correlation(spikes: Any, bin: Quantity, window: Window | None = None) -> Tensor:
    """Pearson's coefficient between binned spike counts, as ``(trials, neurons, neurons)``.

    Gradient: trust its sign, for a mean over many pairs.
    """
    trains = spike_times_of(spikes).within(window)
    if trains.neurons < 2:
        raise ValueError(
            "a correlation needs several neurons. A list has a train for each trial: for the "
            "neurons of one trial, give [trains]."
        )
    counts = trains.counts(in_seconds(bin, "bin"))
    centred = counts - counts.mean(1, keepdim=True)
    norms = torch.linalg.vector_norm(centred, dim=1)
    return _ratio(centred.mT @ centred, norms[:, :, None] * norms[:, None])


def spectrum(
    spikes: Any,
    bin: Quantity = 1 * ms,
    resolution: Quantity | None = None,
    window: Window | None = None,
) -> tuple[Tensor, Tensor]:
    """Frequencies, and the `population_rate`'s power at each in Hz²/Hz: ``(trials, frequencies)``.

    This is Welch's mean over Hann segments that overlap by half, each without its own mean. They
    last ``1/resolution``. By default eight of them cover the record, as in Elephant.

    Gradient: as for `band_power`, once summed over a band.
    """
    rates, width = population_rate(spikes, bin, window), in_seconds(bin, "bin")
    bins = rates.shape[1]
    spacing = None if resolution is None else in_hertz(with_brian_units(resolution))
    length = int(bins / 4.5) if spacing is None else round(1 / (spacing * width))
    if not 2 <= length <= bins:
        raise ValueError(
            f"a spectrum's segments need 2 to all {bins} of the record's bins, not {length}: "
            "change the resolution or the bin, or record for longer"
        )
    places = torch.arange(bins, device=rates.device).unfold(0, length, length - length // 2)
    segments = rates[:, places]  # vmap has no rule for the gradient of unfold
    hann = torch.hann_window(length, dtype=rates.dtype, device=rates.device)
    waves = torch.fft.rfft((segments - segments.mean(2, keepdim=True)) * hann)
    power = torch.view_as_real(waves).square().sum(3).mean(1) * (width / hann.square().sum())
    # Every frequency but zero and the highest possible stands for its negative too.
    harmonics = np.arange(power.shape[1])
    sides = np.where(2 * harmonics % length, 2, 1)
    return rates.new_tensor(harmonics / (length * width)), power * rates.new_tensor(sides)


def band_power(
    spikes: Any,
    low: Quantity,
    high: Quantity,
    bin: Quantity = 1 * ms,
    resolution: Quantity | None = None,
    window: Window | None = None,
) -> Tensor:
    """The `spectrum`'s integral from ``low`` to ``high``, in Hz², as ``(trials,)``.

    Each of its frequencies stands for the band around it, so neighbouring bands add up.

    Gradient: trust its sign.
    """
    highest = 0.5 / in_seconds(bin, "bin")
    low, high = with_brian_units(low), with_brian_units(high)
    if high.dim != Hz.dim or (low.dim != Hz.dim and float(low)):
        raise DimensionMismatchError("a band's ends need units of frequency, as in 30*Hz")
    if not 0 <= float(low) < float(high) <= highest + 1e-6:
        raise ValueError(
            f"a band must rise, between 0 Hz and the {highest:g} Hz that bins of {bin} can show, "
            f"not from {low} to {high}"
        )
    frequencies, power = spectrum(spikes, bin, resolution, window)
    spacing = frequencies[1]
    edges = torch.cat([frequencies - spacing / 2, frequencies[-1:] + spacing / 2])
    return power @ edges.clamp(float(low), float(high)).diff()


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """NaN where ``below`` is zero, without a NaN in the gradient of the rest."""
    return torch.where(below > 0, above / below.where(below > 0, 1), torch.nan)
