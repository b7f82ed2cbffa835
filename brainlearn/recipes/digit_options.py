"""The options with which a recipe chooses its digits."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from brainlearn.datasets import Digits


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--download", action="store_true", help="fetch all of MNIST (11 MB), into --data if given")
    add("--test-images", type=int, metavar="N", help="how many to score in Brian2 (default: all)")


def chosen(args: Namespace, seed: int) -> tuple["Digits", "Digits"]:
    """The training digits and the test digits. ``seed`` picks the ``--test-images``."""
    from brainlearn.datasets import download_mnist, load_mnist  # too slow for --help

    train, test = load_mnist(download_mnist(args.data) if args.download else args.data)
    if args.test_images is None:
        return train, test
    if not 0 < args.test_images <= len(test):
        raise ValueError(f"--test-images runs from 1 to {len(test):,}, not {args.test_images}")
    return train, test.split(args.test_images, seed)[0]
