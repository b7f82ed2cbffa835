"""Fit a cell's parameters to recorded traces or spike times."""

from brainlearn.fitting.distance import Distance
from brainlearn.fitting.problem import Range
from brainlearn.fitting.result import Fit
from brainlearn.fitting.spike_fit import SpikeFit, fit_spikes
from brainlearn.fitting.trace_fit import TraceFit, fit_traces

__all__ = ["Distance", "Fit", "Range", "SpikeFit", "TraceFit", "fit_spikes", "fit_traces"]
