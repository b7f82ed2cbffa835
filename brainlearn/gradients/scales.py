"""Find how far a spike sets a neuron back, against which a surrogate measures its distance."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from brainlearn.ir import (
    TRUE,
    Array,
    Constants,
    DType,
    Expr,
    Operation,
    Program,
    Role,
    Store,
    apply,
    loads,
    substitute,
)

# For a neuron that starts at its threshold and has no reset, by the dimensions of V, A and S.
VOLT: tuple[float, ...] = (2, 1, -3, -1, 0, 0, 0)
_LAST_RESORT = {VOLT: 1e-2, (0, 0, 0, 1, 0, 0, 0): 1e-10, (-2, -1, 3, 2, 0, 0, 0): 1e-9}


class Neurons:
    """Evaluates expressions for each neuron of a group, at the start of a run."""

    def __init__(self, size: int, constants: Constants) -> None:
        self.size, self.constants = size, constants

    def __call__(self, expression: Expr) -> Tensor:
        return self.constants.evaluate(expression, self.size)[0].double().expand(self.size)

    def with_values(self, array: Array, values: Tensor, size: int | None = None) -> "Neurons":
        stored = {**self.constants.stored, array.name: values.numpy()}
        return Neurons(size or self.size, Constants(stored, torch.float64, values.device))


def usable(scale: Tensor) -> Tensor:
    return scale.where(scale.isfinite() & (scale > 0), 0)


def as_triggered(store: Store) -> Expr:
    """What a store does on its event, to a neuron that is not refractory."""
    flags = (
        load
        for load in loads([store.value])
        if load.dtype is DType.EVENT or load.array.name.variable == "not_refractory"
    )
    (value,) = substitute([store.value], dict.fromkeys(flags, TRUE))
    return store.target + value if store.adds else value


def at_threshold(distance: Expr, variable: Expr) -> Expr:
    """The value of a variable that one Newton step has put at the threshold."""
    step = (apply("abs", variable) + apply("abs", distance)) * 1e-3 + 1e-18
    (moved,) = substitute([distance], {variable: variable + step})
    return variable - distance * step / (moved - distance)


def drop_at_reset(distance: Expr, resets: Sequence[Store], neurons: Neurons) -> Tensor:
    """The most that any one statement of a reset takes off the distance, or else zero."""
    drop, used = torch.zeros(neurons.size, dtype=torch.float64), loads([distance])
    for reset in resets:
        if (variable := reset.target) in used and variable.dtype is DType.REAL:
            (value,) = substitute(
                [as_triggered(reset)], {variable: at_threshold(distance, variable)}
            )
            drop = drop.maximum(usable(-neurons(substitute([distance], {variable: value})[0])))
    return drop


def voltage_after_spike(
    voltage: Expr, start: Tensor, operations: Sequence[Operation], neurons: Neurons
) -> Tensor:
    """What a reset, and then the neuron's synapses onto itself, make of its voltage."""
    for operation in operations:
        for store in (each for each in operation.stores if each.array is voltage.array):
            each = neurons.with_values(voltage.array, start, operation.size)
            start = start.index_put((each(store.index).long(),), each(as_triggered(store)))
    return start


def way_from_the_start(distance: Expr, program: Program, neurons: Neurons) -> Tensor:
    initial = usable(neurons(distance).abs())
    if initial.any():
        # Random initial values would give a needle of a surrogate to those that start close.
        return initial.clamp(min=float(np.median(initial[initial > 0].numpy())))
    states = (load.array.name for load in loads([distance]) if load.array.role is Role.STATE)
    return initial + _LAST_RESORT.get(program.dimensions.get(next(states, ""), ()), 1.0)
