"""Mirror the Python in a network: its callbacks, and its functions for NumPy."""

from brainlearn.brian.python.callbacks import Callbacks
from brainlearn.brian.python.checking import Trace
from brainlearn.brian.python.feeding import Stimuli, Tables
from brainlearn.brian.python.functions import RESULT, trace_function
from brainlearn.brian.python.scope import MONITORS, Scope, root_of, runs_python, seed_callbacks

__all__ = [
    "MONITORS",
    "RESULT",
    "Callbacks",
    "Scope",
    "Stimuli",
    "Tables",
    "Trace",
    "root_of",
    "runs_python",
    "seed_callbacks",
    "trace_function",
]
