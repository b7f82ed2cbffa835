"""The reference systems, written on the public API alone.

A recipe is a module or package with three functions. Its top level imports nothing slow, so that
``--help`` answers at once.

``add_arguments(parser)``
    Adds the recipe's own options. Their values must be JSON, or paths.
``run(args) -> dict``
    Trains, writes checkpoints and figures into the folder ``args.out``, and returns the metrics.
    ``args`` also has ``data``, ``device``, ``simulator`` and ``resume``. It raises ``ValueError``
    or ``OSError`` for bad input.
``rebuild(args) -> (net, model, example_tensors, call_options)``
    Builds a finished run again, with its trained values in both ``net`` and ``model``, so that
    ``bl.compare(model, net, *example_tensors, **call_options)`` works.
"""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from brainlearn.recipes.runs import SETTINGS, read_settings

RECIPES = {
    "ei-mnist": "an excitatory-inhibitory network of conductance-based neurons that reads digits",
    "dbn": "a spiking deep belief network, trained through the Siegert formula",
    "hh-filter": "Hodgkin-Huxley neurons as a low-pass filter",
    "hh-fuzzy": "Hodgkin-Huxley neurons with fuzzy logic",
}


def recipe_named(name: str) -> ModuleType:
    if name not in RECIPES:
        raise ValueError(f"there is no recipe '{name}'; there are {', '.join(RECIPES)}")
    return import_module(f"{__name__}.{name.replace('-', '_')}")


def saved_arguments(folder: Path) -> Namespace:
    """A run's settings, checked. An option that is newer than the run has its default."""
    args, parser = read_settings(folder), ArgumentParser(add_help=False)
    recipe_named(args.recipe).add_arguments(parser)
    parser.parse_args([], args)
    for option in parser._actions:
        value = getattr(args, option.dest)
        for each in value if isinstance(value, list) else [value]:
            unparsed = each is None or (option.type and isinstance(each, str))
            wrong = each not in [*option.choices] if option.choices else unparsed
            if wrong and value != option.default:
                raise ValueError(f"{folder / SETTINGS}: {option.dest} cannot be {value!r}")
    return args


def load_run(folder: str | PathLike[str]) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    """Build again what ``brainlearn train`` left in a folder.

    Returns
    -------
    net, model
        The Brian2 network and its mirror, both with the trained values.
    example_tensors, call_options
        A batch of inputs, for ``model(*example_tensors, **call_options)``.
    """
    args = saved_arguments(Path(folder))
    return recipe_named(args.recipe).rebuild(args)
