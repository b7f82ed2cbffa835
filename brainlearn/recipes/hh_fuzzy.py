"""Twenty Hodgkin-Huxley neurons learn a Mamdani fuzzy controller."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from typing import Any

from brainlearn.recipes.hh import add_budget, check_budget


def add_arguments(parser: ArgumentParser) -> None:
    add_budget(parser, epochs=20, train=2000, test=1000)


def run(args: Namespace) -> dict[str, Any]:
    check_budget(args)
    if find_spec("skfuzzy") is None:
        raise ValueError("the teacher needs scikit-fuzzy: pip install scikit-fuzzy")
    from brainlearn.recipes.hh import control  # too slow for --help

    return control.run(args)


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    from brainlearn.recipes.hh import control

    return control.rebuild(args)
