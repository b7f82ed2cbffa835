"""Make a float32 program fast, and keep it right."""

from brainlearn.lowering.float32.precision import for_float32
from brainlearn.lowering.float32.slow_variables import Bounds

__all__ = ["Bounds", "for_float32"]
