"""Distances between spike trains, and their statistics, for whole batches of sparse spikes.

Each takes spikes in any of these forms, and gives tensors in SI units:

- ``out[monitor]``, from a mirror or from ``bl.simulate``, or a ``SpikeMonitor`` that has run;
- an encoder's tensor, ``(trials, steps, neurons)``;
- one train: an array of times with units, or a ``neo.SpikeTrain``;
- one trial: a mapping from neurons to trains, as from ``spike_trains``, or a ``neo.Segment``;
- a list of trains or trials, with one for each trial, or a ``neo.Block``.

A ``window`` is as in `brainlearn.readouts`. Each docstring says how far to trust the gradient.
"""

from brainlearn.metrics.distances import coincidence_factor, van_rossum
from brainlearn.metrics.statistics import (
    band_power,
    correlation,
    cv,
    fano_factor,
    population_rate,
    psth,
    spectrum,
)

__all__ = [
    "band_power",
    "coincidence_factor",
    "correlation",
    "cv",
    "fano_factor",
    "population_rate",
    "psth",
    "spectrum",
    "van_rossum",
]
