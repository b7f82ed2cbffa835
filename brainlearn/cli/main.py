"""Parse the command line, and turn failures into one-line messages."""

import logging
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

import brainlearn

COMMANDS = {
    "train": "train a reference system, and score it in Brian2",
    "simulate": "run a network in Brian2",
    "compare": "run a network in PyTorch and in Brian2, and compare the spikes",
}
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = ArgumentParser(prog="brainlearn", description=brainlearn.__doc__)
    parser.add_argument("--version", action="version", version=brainlearn.__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        own_parser = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            command = import_module(f"brainlearn.cli.{name}")
            command.add_arguments(own_parser)
    own = arguments.index("--") if "--" in arguments and chosen != "train" else len(arguments)
    args = parser.parse_args(arguments[:own])
    args.words, args.script_arguments = arguments, arguments[own + 1 :]
    try:
        with warnings.catch_warnings():
            logging.captureWarnings(True)  # or Brian2 does it on import, and undoes the next line
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return command.run(args)
    except (Exception, KeyboardInterrupt) as error:
        if args.traceback:
            raise
        interrupted = isinstance(error, KeyboardInterrupt)
        message = "interrupted" if interrupted else f"error: {_describe(error)}"
        print(f"brainlearn: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return INTERRUPTED if interrupted else 1


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | RuntimeError | FloatingPointError):
        return str(error)
    if type(error).__name__ == "BrianObjectException" and error.__cause__:
        # It names the object, and ends by pointing to a traceback for the cause.
        place = str(error).partition("\n\nAn error occurred")[0]
        return f"{type(error.__cause__).__name__}: {error.__cause__}\n{place}"
    cause = "" if error.__cause__ is None else f"\n{error.__cause__}"
    return f"{type(error).__name__}: {error}{cause}\n(brainlearn --traceback ... shows where)"


if __name__ == "__main__":
    sys.exit(main())
