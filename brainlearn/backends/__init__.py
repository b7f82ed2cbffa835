"""The ways to run a Program: the torch interpreter, and generated kernels."""

from brainlearn.backends.call import Backend, Call, Outcome, not_spikes
from brainlearn.backends.choose import BACKENDS, make_backend
from brainlearn.backends.cpu import library
from brainlearn.backends.interpreter import Interpreter
from brainlearn.backends.kernels import CompilerError
from brainlearn.backends.pointwise import Pointwise

__all__ = [
    "BACKENDS",
    "Backend",
    "Call",
    "CompilerError",
    "Interpreter",
    "Outcome",
    "Pointwise",
    "library",
    "make_backend",
    "not_spikes",
]
