"""MNIST: the packaged sample, IDX files and the download."""

from brainlearn.datasets.idx import read_idx
from brainlearn.datasets.mnist import Digits, download_mnist, load_mnist

__all__ = ["Digits", "download_mnist", "load_mnist", "read_idx"]
