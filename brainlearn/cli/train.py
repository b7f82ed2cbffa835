"""``brainlearn train RECIPE``."""

import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from copy import copy
from pathlib import Path

from brainlearn.cli.subject import SIMULATOR_HELP
from brainlearn.recipes import RECIPES, recipe_named, runs, saved_arguments


def add_arguments(parser: ArgumentParser) -> None:
    recipes = parser.add_subparsers(dest="recipe", required=True, metavar="RECIPE")
    for name, summary in RECIPES.items():
        _add_recipe(recipes.add_parser(name, help=summary, description=summary), name)


def _add_recipe(parser: ArgumentParser, name: str) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="where the data set is")
    add("--out", type=Path, metavar="DIR", help="for the results (default: a new folder in runs/)")
    add("--device", default="cpu", help="where to train: cpu (default), cuda, cuda:1, ...")
    add(
        "--simulator",
        default="cpp_standalone",
        metavar="NAME",
        help=f"where Brian2 scores the result: {SIMULATOR_HELP}",
    )
    add("--resume", action="store_true", help="go on with the run in --out")
    recipe_named(name).add_arguments(parser)


def run(args: Namespace) -> int:
    if args.out is None and (args.resume or "RANK" in os.environ):
        raise ValueError(f"{'--resume' if args.resume else 'a run under torchrun'} needs --out")
    resuming = args.resume and (args.out / runs.SETTINGS).exists()
    if resuming:
        _adopt_settings(args)
    args.device = _checked_device(args.device)
    if runs.is_first_process():
        from brainlearn.brian import check_simulator

        check_simulator(args.simulator)
    try:
        with runs.new_run(args) if runs.is_first_process() and not resuming else nullcontext():
            metrics = recipe_named(args.recipe).run(args)
            if not runs.is_first_process():
                return 0
            runs.write_json(args.out / runs.METRICS, metrics)
    except KeyboardInterrupt as interrupt:
        if args.out and (args.out / runs.SETTINGS).exists():
            folder = shlex.quote(str(args.out))
            interrupt.add_note(f"To go on: brainlearn train {args.recipe} --out {folder} --resume")
        raise
    print(f"Results are in {args.out}")
    if mismatches := metrics.get("spike_mismatches"):
        print(f"brainlearn: error: {mismatches:,} spikes differ from Brian2's", file=sys.stderr)
    return 1 if mismatches else 0


def _adopt_settings(args: Namespace) -> None:
    """Take the saved run's settings. Any that were typed again must be the same."""
    saved, parser = saved_arguments(args.out), ArgumentParser()
    if saved.recipe != args.recipe:
        raise ValueError(f"{args.out} holds a run of {saved.recipe}, not of {args.recipe}")
    # Parsing on top of the saved values changes only those that were typed.
    _add_recipe(parser, args.recipe)
    typed = parser.parse_args(args.words[args.words.index(args.recipe) + 1 :], copy(saved))
    before = runs.settings_of(saved)
    for name, value in runs.settings_of(typed).items():
        if value != before.get(name, value):
            raise ValueError(
                f"the run in {args.out} began with {name} = {getattr(saved, name)}, and cannot go "
                f"on with {getattr(typed, name)}"
            )
        setattr(args, name, getattr(typed, name))


def _checked_device(name: str) -> str:
    import torch  # too slow for --help

    kind, colon, number = name.partition(":")
    if name == "cpu":
        return name
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not '{name}'")
    if torch.version.cuda is None:
        raise ValueError(
            f"--device {name} is not available: torch {torch.__version__} was built without CUDA"
        )
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= (found := torch.cuda.device_count()):
        raise ValueError(f"--device {name} is not available: torch finds {found} CUDA devices")
    return f"cuda:{index}"
