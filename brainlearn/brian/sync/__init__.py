"""Pair a model with a network, and write trained values into it."""

from brainlearn.brian.sync.matching import nameless_places
from brainlearn.brian.sync.origin import Counterpart, Origin, array_name, origin_of
from brainlearn.brian.sync.writing import hide_entries, write_values

__all__ = [
    "Counterpart",
    "Origin",
    "array_name",
    "hide_entries",
    "nameless_places",
    "origin_of",
    "write_values",
]
