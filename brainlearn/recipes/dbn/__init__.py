"""The spiking deep belief network."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from brainlearn.recipes import digit_options


def add_arguments(parser: ArgumentParser) -> None:
    digit_options.add_arguments(parser)
    parser.add_argument("--seed", type=_number(int, 0), default=0, help="default: %(default)s")

    add = parser.add_argument_group("training").add_argument
    count = _number(int, 1)
    add("--hidden", type=count, nargs="+", default=[500, 500], metavar="N", help="default: 500 500")
    add(
        "--epochs",
        type=count,
        nargs=2,
        metavar=("LOWER", "TOP"),
        help="default: by the data's size",
    )
    add("--cd-steps", type=count, default=1, metavar="K", help="the k of CD-k (default: 1)")
    add("--persistent", action="store_true", help="carry the chains from batch to batch")
    add("--joint-only", action="store_true", help="leave out the chain that fills in the label")
    add("--bits", type=_bits, metavar="Qm.f", help="limit the weights, as in Q3.1")
    add(
        "--rounding",
        choices=("post-hoc", "iterative", "dual-copy"),
        default="dual-copy",
        help="how --bits is reached (default: %(default)s)",
    )
    add("--start-from", type=Path, metavar="DIR", help="take an earlier run's weights instead")
    add("--finetune", action="store_true", help="then train the spiking network itself")
    add("--finetune-epochs", type=count, default=5, metavar="N", help="default: %(default)s")

    add = parser.add_argument_group("scoring").add_argument
    add("--units", choices=("lif", "poisson"), default="lif", help="default: %(default)s")
    positive = _number(float, 1)
    add("--input-rate", type=positive, default=1500, metavar="HZ", help="a digit's (default: 1500)")
    add("--duration", type=positive, default=1000, metavar="MS", help="a trial's (default: 1000)")
    add(
        "--sweeps",
        nargs="*",
        choices=("input-rate", "noise", "mismatch", "bits"),
        default=["input-rate"],
        help="what to vary afterwards, if anything (default: input-rate)",
    )


def run(args: Namespace) -> dict[str, Any]:
    from brainlearn.recipes.dbn import experiment  # too slow for --help

    return experiment.run(args)


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    from brainlearn.recipes.dbn import experiment

    return experiment.rebuild(args)


def _number(kind: type, least: int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number


def _bits(text: str) -> list[int]:
    if not (match := re.fullmatch(r"[Qq]?(\d+)\.(\d+)", text)):
        raise ArgumentTypeError(f"takes integer and fractional bits, as in Q3.1, not '{text}'")
    return [int(part) for part in match.groups()]
