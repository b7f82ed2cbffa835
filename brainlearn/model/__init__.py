"""The PyTorch module that mirrors a network, its trainable values and its results."""

from brainlearn.model.build import mirror
from brainlearn.model.clocked_spikes import clocked, common_step, plain, step_of
from brainlearn.model.dead_values import SEARCH_INSTEAD
from brainlearn.model.divergence import always_checked, never_checked
from brainlearn.model.inputs import batch_size, check_tensors, in_hertz, noise_keys, schedule_of
from brainlearn.model.module import Mirror
from brainlearn.model.options import Trainable
from brainlearn.model.results import Events, Result, State, Values
from brainlearn.model.spike_times import SpikeTimes
from brainlearn.model.times import TOLERANCE, Window, in_seconds, is_within, window_edges
from brainlearn.model.torch_modes import is_differentiated
from brainlearn.model.trainable import TrainedValue, round_to_bits

__all__ = [
    "SEARCH_INSTEAD",
    "TOLERANCE",
    "Events",
    "Mirror",
    "Result",
    "SpikeTimes",
    "State",
    "Trainable",
    "TrainedValue",
    "Values",
    "Window",
    "always_checked",
    "batch_size",
    "check_tensors",
    "clocked",
    "common_step",
    "in_hertz",
    "in_seconds",
    "is_differentiated",
    "is_within",
    "mirror",
    "never_checked",
    "noise_keys",
    "plain",
    "round_to_bits",
    "schedule_of",
    "step_of",
    "window_edges",
]
