"""Find out what a Python callable computes, by running it on stand-ins for its arrays."""

from brainlearn.tracing.draws import APART, DRAWN, Draws
from brainlearn.tracing.following import Refused, follow, random_state, refusal_for, seed_generators
from brainlearn.tracing.graph import Graph, Untraceable
from brainlearn.tracing.lowering import Lowering
from brainlearn.tracing.reach import GENERATORS, Reach, is_a_check, is_users, token_of
from brainlearn.tracing.rewriting import with_guards
from brainlearn.tracing.values import (
    TRACE,
    Traced,
    as_key,
    concrete,
    holds_symbols,
    of_ids,
    stored,
    traced,
)

__all__ = [
    "APART",
    "DRAWN",
    "GENERATORS",
    "TRACE",
    "Draws",
    "Graph",
    "Lowering",
    "Reach",
    "Refused",
    "Traced",
    "Untraceable",
    "as_key",
    "concrete",
    "follow",
    "holds_symbols",
    "is_a_check",
    "is_users",
    "of_ids",
    "random_state",
    "refusal_for",
    "seed_generators",
    "stored",
    "token_of",
    "traced",
    "with_guards",
]
