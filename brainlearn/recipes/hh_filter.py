"""Twenty Hodgkin-Huxley neurons learn to low-pass a noisy square wave."""

from argparse import ArgumentParser, Namespace
from os import PathLike
from typing import Any

from brainlearn.recipes.hh import add_budget, check_budget


def add_arguments(parser: ArgumentParser) -> None:
    add_budget(parser, epochs=10, train=1500, test=2000)


def run(args: Namespace) -> dict[str, Any]:
    check_budget(args)
    from brainlearn.recipes.hh import filtering  # too slow for --help

    return filtering.run(args)


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    from brainlearn.recipes.hh import filtering

    return filtering.rebuild(args)


def filter_signal(folder: str | PathLike[str], signal: Any, simulator: str | None = None) -> Any:
    """Filter a signal with the network that ``brainlearn train hh-filter`` left in ``folder``.

    Parameters
    ----------
    signal
        ``(samples,)`` or ``(signals, samples)``, of any length. Like the training data, it should
        be sampled at 100 Hz and switch between -0.8 and 0.8. It is clipped to that range.
    simulator
        One of Brian2's, such as ``"cpp_standalone"``. By default the mirror runs.

    Returns
    -------
    numpy.ndarray
        Of the same shape.
    """
    from brainlearn.recipes.hh import filtering

    return filtering.filter_signal(folder, signal, simulator)
