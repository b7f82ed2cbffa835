"""The ways to run a Program: the torch interpreter, and generated kernels."""
