"""Name the trained values that no gradient can reach."""

import warnings
from collections.abc import Iterable
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack

from brainlearn.gradients import influenced
from brainlearn.ir import Program, Role, arrays_of
from brainlearn.model.trainable import TrainedValue

SEARCH_INSTEAD = "Fit it with bl.search, which needs no gradient."


def warn_of_dead_values(program: Program, trained: Iterable[TrainedValue]) -> None:
    arrays = {array.name: array for array in arrays_of(program.operations)}
    stores = (store for operation in program.operations for store in operation.stores)
    values = [store.value for store in stores if store.array.dtype.differentiable]
    for value in trained:
        if not any(each.requires_grad for each in value.parameters()):
            continue
        own = {arrays[name] for name in value.selection.arrays if name in arrays}
        is_initial = any(array.role is Role.STATE for array in own)
        if is_initial or not influenced(values, own).keys().isdisjoint(values):
            continue
        cause = (
            "it acts only through comparisons and whole numbers of steps, as a refractory period "
            f"or an onset time does. {SEARCH_INSTEAD}"
            if own
            else "nothing in the network reads it."
        )
        message = f"'{value.selection.name}' is trained, but can never get a gradient: {cause}"
        warnings.warn(message, stacklevel=_level_of_caller())


def _level_of_caller() -> int:
    """Past our own frames and torch's, whose number depends on what torch has imported."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in walk_stack(currentframe())
    )
    return sum(1 for _ in takewhile(("brainlearn", "torch").__contains__, packages))
