"""Keep the gradient of spikes clear of a neuron's own upstroke.

A neuron that makes its spikes itself, as AdEx, Izhikevich and Hodgkin-Huxley do, multiplies a small
change of its voltage by hundreds on the way up. That is the true derivative of the voltage, and it
stays so. But as a guide to the number of spikes it is noise, which compounds from spike to spike.

So each variable of such a loop gets a copy whose value means nothing. Its derivative follows the
variable's, without the positive feedback, and spikes are differentiated through the copies.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from brainlearn.gradients.derivative import backpropagate, influenced, zero_with_slope
from brainlearn.gradients.influence import is_threshold, sources_of, upstream, variables_in
from brainlearn.ir import (
    ELEMENT,
    ONE,
    TRUE,
    ZERO,
    Action,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Program,
    Role,
    Store,
    apply,
    convert,
    loads,
)

_STARTED = Array(Name("", "started", Kind.WITHOUT_UPSTROKE), 1, DType.BOOL, Role.STATE)


def bypass_upstrokes(program: Program) -> Program:
    """The same values, with spikes differentiated around any upstroke."""
    stores = [store for operation in program.operations for store in operation.stores]
    spikes = [store for store in stores if is_threshold(store)]
    sources = sources_of(stores)
    voltages, looped = set(), dict[Array, None]()
    for voltage in variables_in(store.value for store in spikes):
        loop = [each for each in upstream(voltage, sources) if voltage in upstream(each, sources)]
        if any(store.array == voltage and _feeds_itself(store, loop) for store in stores):
            voltages.add(voltage)
            looped.update(dict.fromkeys(loop))
    if not voltages:
        return program

    copies = {
        array: replace(array, name=array.name.for_its(Kind.WITHOUT_UPSTROKE)) for array in looped
    }
    operations = (
        *(_start(array, copy) for array, copy in copies.items()),
        Operation(Action.COPY, "", 1, (Store(_STARTED, ELEMENT, TRUE),)),
        *(_with_copies(operation, copies, voltages) for operation in program.operations),
    )
    values = {copy.name: np.zeros(len(copy)) for copy in copies.values()}
    values[_STARTED.name] = np.zeros(1, dtype=bool)
    return replace(program, operations=operations, values=program.values | values)


def _feeds_itself(store: Store, loop: list[Array]) -> bool:
    """Whether the variable's equation is not linear in itself and in what it drives."""
    slopes = backpropagate([(store.value, ONE)], loop)
    smooth = [slope for load, slope in slopes.items() if load.index is store.index]
    return not store.adds and bool(influenced(smooth, loop))


def _start(array: Array, copy: Array) -> Operation:
    """An initial value may be trained, so a copy starts with its variable's derivative."""
    value = apply("where", _STARTED.at(0), copy.at(ELEMENT), array.at(ELEMENT))
    return Operation(Action.COPY, copy.name.owner, len(copy), (Store(copy, ELEMENT, value),))


def _with_copies(
    operation: Operation, copies: dict[Array, Array], voltages: set[Array]
) -> Operation:
    def copy_of(load: Expr) -> Expr:
        return copies[load.array].at(load.index) if load.array in copies else load

    def zero_with(slopes: dict[Expr, Expr]) -> Expr:
        terms = (zero_with_slope(slope, copy_of(load)) for load, slope in slopes.items())
        return convert(reduce(Expr.__add__, terms, ZERO), DType.REAL)

    own_voltages = {store.target for store in operation.stores if store.array in voltages}
    stores = []
    for store in operation.stores:
        reads_loop = not copies.keys().isdisjoint(variables_in([store.value]))
        if is_threshold(store) and reads_loop:
            spike = apply("fire", store.value.args[0], ONE, zero_with(_slopes(store.value)))
            store = replace(store, value=spike)
        stores.append(store)
        if store.array not in copies:
            continue
        value = store.value
        if reads_loop:
            slopes = _slopes(value)
            for voltage in own_voltages & slopes.keys():
                if voltage is store.target:
                    slopes[voltage] = apply("clip", slopes[voltage], -1, 1)
                elif influenced([slopes[voltage]], copies):
                    del slopes[voltage]  # a gate that the voltage opens
            value = zero_with(slopes)
        stores.append(replace(store, array=copies[store.array], value=value))
    return replace(operation, stores=tuple(stores))


def _slopes(value: Expr) -> dict[Expr, Expr]:
    """The derivative with respect to each load that training can move."""
    movable = {
        load.array
        for load in loads([value])
        if load.dtype.differentiable and load.array.role is not Role.TICK
    }
    return backpropagate([(value, ONE)], movable)
