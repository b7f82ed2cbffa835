"""Fit a cell's parameters to recorded traces."""

from brainlearn.fitting.distance import Distance
from brainlearn.fitting.fit import Fit, fit_traces
from brainlearn.fitting.problem import Range

__all__ = ["Distance", "Fit", "Range", "fit_traces"]
