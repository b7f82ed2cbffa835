"""The E-I MNIST classifier."""

from argparse import ArgumentParser, Namespace
from typing import Any

from brainlearn.recipes import digit_options
from brainlearn.recipes.ei_mnist.presets import PRESETS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--preset",
        choices=PRESETS,
        default="default",
        help="default and published train on 1,000 images; full and large on all of them",
    )
    add("--epochs", type=int, metavar="N", help="instead of the preset's")
    add("--seed", type=int, default=75, help="for weights, order and noise (default: %(default)s)")
    digit_options.add_arguments(parser)


def run(args: Namespace) -> dict[str, Any]:
    from brainlearn.recipes.ei_mnist.experiment import train_and_score  # too slow for --help

    return train_and_score(args)


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    from brainlearn.recipes.ei_mnist.experiment import load_trained

    return load_trained(args)
