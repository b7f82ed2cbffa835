"""Read a Brian2 network into a Program."""

from brainlearn.brian.read.calls import binomial_parameters, random_kind
from brainlearn.brian.read.catalogue import MONITORS, Catalogue, event_of, kind_of, parent_of
from brainlearn.brian.read.delays import queued_events, whole_steps
from brainlearn.brian.read.effects import finds_events, footprint_of
from brainlearn.brian.read.reading import (
    Reading,
    as_list,
    callers_namespace,
    has_own_variables,
    refuse_overlap,
)
from brainlearn.brian.read.runners import RunnerCode, ordinary_network, written_statements
from brainlearn.brian.read.templates import Choices, Translator, spike_train_of
from brainlearn.brian.read.timed_inputs import Shifter

__all__ = [
    "Catalogue",
    "Choices",
    "MONITORS",
    "Reading",
    "RunnerCode",
    "Shifter",
    "Translator",
    "as_list",
    "binomial_parameters",
    "callers_namespace",
    "event_of",
    "finds_events",
    "footprint_of",
    "has_own_variables",
    "kind_of",
    "ordinary_network",
    "parent_of",
    "queued_events",
    "random_kind",
    "refuse_overlap",
    "spike_train_of",
    "whole_steps",
    "written_statements",
]
