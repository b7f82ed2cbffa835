"""Read a Brian2 network into a Program."""

from brainlearn.brian.read.cables import size_of_terms
from brainlearn.brian.read.calls import binomial_parameters, is_users_function, random_kind
from brainlearn.brian.read.catalogue import Catalogue, event_of, kind_of, parent_of
from brainlearn.brian.read.delays import queued_events, whole_steps
from brainlearn.brian.read.drives import GAUSSIAN, set_drive, with_variable_drive
from brainlearn.brian.read.effects import finds_events, footprint_of
from brainlearn.brian.read.reading import (
    Reading,
    as_list,
    callers_namespace,
    has_own_variables,
    monitor_member,
    refuse_overlap,
)
from brainlearn.brian.read.runners import RunnerCode, ordinary_network, written_statements
from brainlearn.brian.read.targets import used_names, where_numpy_differs
from brainlearn.brian.read.templates import Choices, Translator, spike_train_of
from brainlearn.brian.read.timed_inputs import Shifter

__all__ = [
    "GAUSSIAN",
    "Catalogue",
    "Choices",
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
    "is_users_function",
    "kind_of",
    "monitor_member",
    "ordinary_network",
    "parent_of",
    "queued_events",
    "random_kind",
    "refuse_overlap",
    "set_drive",
    "size_of_terms",
    "spike_train_of",
    "used_names",
    "where_numpy_differs",
    "whole_steps",
    "with_variable_drive",
    "written_statements",
]
