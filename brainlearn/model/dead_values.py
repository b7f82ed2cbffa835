"""Name the trained values that no gradient can reach."""

import warnings
from collections.abc import Iterable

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
        warnings.warn(message, stacklevel=6)  # past torch's own frames
