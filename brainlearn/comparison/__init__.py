"""Run a network in Brian2 itself, and compare that with its mirror."""

from brainlearn.comparison.activity import measure_activity
from brainlearn.comparison.comparing import compare
from brainlearn.comparison.protocols import Comparisons, Protocol, compare_runs, simulate_runs
from brainlearn.comparison.report import Comparison
from brainlearn.comparison.simulating import simulate

__all__ = [
    "Comparison",
    "Comparisons",
    "Protocol",
    "compare",
    "compare_runs",
    "measure_activity",
    "simulate",
    "simulate_runs",
]
