"""What ``compare`` and ``simulate`` share: their options, and the network that they are given."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainlearn.cli.nir import add_nir_arguments, is_nir, load_nir

if TYPE_CHECKING:
    from brainlearn.comparison import Protocol

SIMULATOR_HELP = (
    "numpy, cython, cpp_standalone (the default, if it can run the network) or cuda_standalone"
)
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "second": 1.0}


def _seconds(text: str) -> float:
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*\*?\s*(\w+)\s*", text)
    if match is None or match[2] not in _SECONDS:
        raise ArgumentTypeError(f"'{text}' is no time; write it like 100ms or 2s")
    return float(match[1]) * _SECONDS[match[2]]


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a whole number of at least 0")
    return int(text)


def output_file(text: str) -> Path:
    """Checked at once, so that a long run is not lost to a slip in the path."""
    path = Path(text)
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder '{path.parent}'")
    if path.is_dir():
        raise ArgumentTypeError(f"'{path}' is a folder")
    return path.absolute()  # a script may change the working folder


def _figure_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ArgumentTypeError(f"'{text}' must end in .png, .pdf or .svg")
    return output_file(text)


def add_shared_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=Path,
        metavar="SCRIPT_OR_FOLDER",
        help="a Brian2 script, which is followed through all its runs and gets what comes after "
        "--, a folder written by 'brainlearn train', or a .nir file",
    )
    add("--duration", type=_seconds, help="such as 100ms: the most that a script runs in all")
    add("--trials", type=_whole_number, help="how many trials (default: 1, or a folder's examples)")
    add("--seed", type=_whole_number, help="fixes the noise of the run (default: 0)")
    add("--json", type=output_file, metavar="FILE", help="save the report")
    add("--plot", type=_figure_file, metavar="FILE", help="save the rasters")
    add_nir_arguments(parser, _seconds)


@dataclass(frozen=True)
class Subject:
    """``options`` are the keywords for ``compare`` or ``simulate``."""

    net: Any
    model: Any
    tensors: tuple[Any, ...]
    options: dict[str, Any]


def load_subject(args: Namespace) -> "Subject | Protocol":
    from brainlearn.recipes.runs import OWN_FILES

    for output in filter(None, (args.json, args.plot, getattr(args, "out", None))):
        if output.exists() and output.samefile(args.source):
            raise ValueError(f"{output} is the script itself, which saving would overwrite")
        if any(map(output.match, OWN_FILES)) and output.parent.samefile(args.source):
            raise ValueError(f"{output} is part of the run, which saving would overwrite")
    from brian2 import second

    if not is_nir(args) and not args.source.is_dir():
        from brainlearn.comparison import Protocol

        return Protocol(args.source, args.script_arguments, args.duration, args.seed or 0)
    from brainlearn.recipes import load_run

    if args.script_arguments:
        raise ValueError(f"only a script takes arguments after --, and {args.source} is none")
    net, model, tensors, options = load_nir(args) if is_nir(args) else load_run(args.source)
    if args.trials is not None and tensors:
        if args.trials > len(tensors[0]):
            raise ValueError(f"{args.source} has only {len(tensors[0])} example trials")
        tensors = tuple(tensor.narrow_copy(0, 0, args.trials) for tensor in tensors)
    duration = None if args.duration is None else args.duration * second
    chosen = {"duration": duration, "trials": args.trials, "seed": args.seed}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    return Subject(net, model, tensors, {"seed": 0, "namespace": {}} | options | chosen)
