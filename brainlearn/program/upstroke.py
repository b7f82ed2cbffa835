"""Keep the gradient of spikes clear of a neuron's own upstroke.

A neuron that makes its spikes itself, as AdEx, Izhikevich and Hodgkin-Huxley do, multiplies a small
change of its voltage by hundreds on the way up. That is the true derivative of the voltage, and it
stays so. But as a guide to the number of spikes it is noise, which compounds from spike to spike.

So each variable of such a loop gets a twin whose value means nothing. Its derivative follows the
variable's, without the positive feedback, and spikes are differentiated through the twins.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from brainlearn.program.derivative import backpropagate, influenced
from brainlearn.program.expr import (
    ELEMENT,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Array,
    DType,
    Expr,
    Role,
    apply,
    convert,
    loads,
)
from brainlearn.program.influence import is_threshold, sources_of, upstream, variables_in
from brainlearn.program.program import Operation, Program, Store

_SUFFIX = "._twin"  # Brian2 keeps users from names that start with an underscore
_STARTED = Array(f"started{_SUFFIX}", 1, DType.BOOL, Role.STATE)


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

    twins = {array: replace(array, name=array.name + _SUFFIX) for array in looped}
    operations = (
        *(_start(array, twin) for array, twin in twins.items()),
        Operation("twins", 1, (Store(_STARTED, ELEMENT, TRUE),)),
        *(_with_twins(operation, twins, voltages) for operation in program.operations),
    )
    values = {twin.name: np.zeros(len(twin)) for twin in twins.values()}
    values[_STARTED.name] = np.zeros(1, dtype=bool)
    return replace(program, operations=operations, values=program.values | values)


def _feeds_itself(store: Store, loop: list[Array]) -> bool:
    """Whether the variable's equation is not linear in itself and in what it drives."""
    slopes = backpropagate([(store.value, ONE)], loop)
    smooth = [slope for load, slope in slopes.items() if load.index is store.index]
    return not store.adds and bool(influenced(smooth, loop))


def _start(array: Array, twin: Array) -> Operation:
    """An initial value may be trained, so a twin starts with its variable's derivative."""
    value = apply("where", _STARTED.at(0), twin.at(ELEMENT), array.at(ELEMENT))
    return Operation(twin.name, len(twin), (Store(twin, ELEMENT, value),))


def _with_twins(operation: Operation, twins: dict[Array, Array], voltages: set[Array]) -> Operation:
    def twin_of(load: Expr) -> Expr:
        return twins[load.array].at(load.index) if load.array in twins else load

    def zero_with(slopes: dict[Expr, Expr]) -> Expr:
        terms = (apply("fire", FALSE, slope, twin_of(load)) for load, slope in slopes.items())
        return convert(reduce(Expr.__add__, terms, ZERO), DType.REAL)

    own_voltages = {store.target for store in operation.stores if store.array in voltages}
    stores = []
    for store in operation.stores:
        reads_loop = not twins.keys().isdisjoint(variables_in([store.value]))
        if is_threshold(store) and reads_loop:
            spike = apply("fire", store.value.args[0], ONE, zero_with(_slopes(store.value)))
            store = replace(store, value=spike)
        stores.append(store)
        if store.array not in twins:
            continue
        value = store.value
        if reads_loop:
            slopes = _slopes(value)
            for voltage in own_voltages & slopes.keys():
                if voltage is store.target:
                    slopes[voltage] = apply("clip", slopes[voltage], -1, 1)
                elif influenced([slopes[voltage]], twins):
                    del slopes[voltage]  # a gate that the voltage opens
            value = zero_with(slopes)
        stores.append(replace(store, array=twins[store.array], value=value))
    return replace(operation, stores=tuple(stores))


def _slopes(value: Expr) -> dict[Expr, Expr]:
    """The derivative with respect to each load that training can move."""
    movable = {
        load.array
        for load in loads([value])
        if load.dtype.differentiable and load.array.role is not Role.TICK
    }
    return backpropagate([(value, ONE)], movable)
