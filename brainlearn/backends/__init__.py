"""The ways to run a Program: the torch interpreter, and generated kernels."""

from brainlearn.backends.call import Backend, Call, Outcome, not_spikes
from brainlearn.backends.choose import BACKENDS, make_backend
from brainlearn.backends.pointwise import Pointwise

__all__ = ["BACKENDS", "Backend", "Call", "Outcome", "Pointwise", "make_backend", "not_spikes"]
