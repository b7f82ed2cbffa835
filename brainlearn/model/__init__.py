"""The PyTorch module that mirrors a network, its trainable values and its results."""

from brainlearn.model.build import mirror
from brainlearn.model.clocked_spikes import clocked, common_step, plain
from brainlearn.model.dead_values import SEARCH_INSTEAD
from brainlearn.model.divergence import always_checked, never_checked
from brainlearn.model.inputs import batch_size, check_tensors, in_hertz, noise_keys, schedule_of
from brainlearn.model.module import Mirror
from brainlearn.model.results import Events, Result, State
from brainlearn.model.trainable import Trainable, TrainedValue, round_to_bits

__all__ = [
    "Events",
    "Mirror",
    "Result",
    "SEARCH_INSTEAD",
    "State",
    "Trainable",
    "TrainedValue",
    "always_checked",
    "batch_size",
    "check_tensors",
    "clocked",
    "common_step",
    "in_hertz",
    "mirror",
    "never_checked",
    "noise_keys",
    "plain",
    "round_to_bits",
    "schedule_of",
]
