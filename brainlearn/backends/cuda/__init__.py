"""Kernels in CUDA, with a block of threads for each trial."""

from brainlearn.backends.cuda.target import Cuda

__all__ = ["Cuda"]
