"""Kernels in C++, on torch's threads."""

from brainlearn.backends.cpu.build import library
from brainlearn.backends.cpu.target import Cpu

__all__ = ["Cpu", "library"]
