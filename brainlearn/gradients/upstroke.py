"""Keep the gradient of spikes clear of a neuron's own upstroke.

A neuron that makes its spikes itself, as AdEx, Izhikevich and Hodgkin-Huxley do, multiplies a small
change of its voltage by hundreds on the way up. That is the true derivative of the voltage, and it
stays so. But as a guide to the number of spikes it is noise, which compounds from spike to spike.

So each variable of such a loop gets a copy whose value means nothing. Its derivative follows the
variable's, without the positive feedback, and spikes are differentiated through the copies. In
those, each spike acts as the reset of an integrate-and-fire neuron does: it takes the threshold's
scale off the voltage, and gives each slow gate the kick that the last real spike gave it. One more
copy of the voltage follows its synapses alone, for the surrogate's tail.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from brainlearn.gradients.derivative import backpropagate, influenced, zero_with_slope
from brainlearn.gradients.influence import is_threshold, regenerative_loop, variables_in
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
    Threshold,
    apply,
    convert,
    loads,
    solve,
    substitute,
)

_STARTED = Array(Name("", "started", Kind.WITHOUT_UPSTROKE), 1, DType.BOOL, Role.STATE)


def bypass_upstrokes(program: Program) -> Program:
    """The same values, with spikes differentiated around any upstroke."""
    stores = [store for operation in program.operations for store in operation.stores]
    spikes = [store.value for store in stores if is_threshold(store)]
    moving = variables_in(load for spike in spikes for load in _slopes(spike))
    watched = [each for each in variables_in(spikes) if each in moving]
    loops = {each: loop for each in watched if (loop := regenerative_loop(each, stores))}
    return _Bypass(program, loops).rewritten() if loops else program


class _Bypass:
    def __init__(self, program: Program, loops: dict[Array, list[Array]]) -> None:
        self._program, self._voltages = program, set(loops)
        self._copies = {array: _beside(array) for loop in loops.values() for array in loop}
        self._set_back: dict[Array, Threshold] = {
            each.voltage: each
            for own in reversed(program.thresholds.values())
            for each in own
            if each.voltage in loops and each.drop is not None
        }
        self._kicks = {
            gate: (_beside(gate, "kick"), each)
            for each in self._set_back.values()
            for gate in (each.upstroke.slow_gates if each.upstroke else ())
        }
        self._synaptic = {
            voltage: _beside(voltage, "from synapses")
            for voltage, each in self._set_back.items()
            if each.upstroke and not each.upstroke.tail.equals(0)
        }

    def rewritten(self) -> Program:
        program = self._program
        operations = (
            *(_start(array, copy) for array, copy in self._copies.items()),
            Operation(Action.COPY, "", 1, (Store(_STARTED, ELEMENT, TRUE),)),
            *map(self._operation, program.operations),
        )
        kicks = (kick for kick, _ in self._kicks.values())
        added = [*self._copies.values(), *self._synaptic.values(), *kicks]
        values: dict[Name, np.ndarray] = {array.name: np.zeros(len(array)) for array in added}
        values[_STARTED.name] = np.zeros(1, dtype=bool)
        return replace(program, operations=operations, values=program.values | values)

    def _operation(self, operation: Operation) -> Operation:
        if operation.action is Action.THRESHOLD:
            return replace(operation, stores=tuple(self._at_threshold(operation)))
        stores = [*operation.stores]
        for store in operation.stores:
            if store.array in self._copies:
                value = self._copied(store, operation)
                stores.append(replace(store, array=self._copies[store.array], value=value))
            if store.array in self._synaptic:
                value = self._from_synapses(store, operation)
                stores.append(replace(store, array=self._synaptic[store.array], value=value))
            if store.array in self._kicks and operation.action is Action.UPDATE:
                kick, threshold = self._kicks[store.array]
                change = apply(
                    "where", apply("gt", threshold.distance, 0), store.value - store.target, 0
                )
                stores.append(Store(kick, ELEMENT, kick.at(ELEMENT) + apply("detached", change)))
        return replace(operation, stores=tuple(stores))

    def _at_threshold(self, operation: Operation) -> list[Store]:
        found, *others = operation.stores
        if not is_threshold(found) or not self._reads_loop(found.value):
            return [found, *others]
        condition = found.value.args[0]
        own, slopes = self._program.thresholds[found.array.name], _slopes(found.value)
        for voltage, copy in self._synaptic.items():
            if (each := self._set_back[voltage]) in own and each.upstroke and each.drop is not None:
                slopes[copy.at(ELEMENT)] = each.upstroke.tail * each.scale / each.drop
        spike = apply("fire", condition, ONE, self._zero_with(slopes))

        def moved(array: Array, by: Expr) -> Store:
            copy = self._copies[array]
            return Store(copy, ELEMENT, copy.at(ELEMENT) + zero_with_slope(by, spike))

        for voltage, threshold in self._set_back.items():
            if threshold in own and threshold.drop is not None:
                others.append(moved(voltage, -threshold.drop))
        for gate, (kick, threshold) in self._kicks.items():
            if threshold in own:
                others.append(moved(gate, kick.at(ELEMENT)))
                others.append(Store(kick, ELEMENT, apply("where", condition, 0, kick.at(ELEMENT))))
        return [replace(found, value=spike), *others]

    def _copied(self, store: Store, operation: Operation) -> Expr:
        if not self._reads_loop(store.value):
            return store.value
        # A cable's voltage and its gates take their step in two operations.
        step = [operation, *self._updates_of(operation.owner) * (operation.action is Action.UPDATE)]
        stores = (each for part in step for each in part.stores if each.array in self._voltages)
        voltages = [*dict.fromkeys(each.target for each in stores)]
        if store.array not in self._voltages:
            return self._through_copies(store.value, voltages)
        slopes = _slopes(store.value)
        for voltage in (each for each in voltages if each in slopes):
            if voltage is store.target:
                slopes[voltage] = apply("clip", slopes[voltage], -1, 1)
            elif influenced([slopes[voltage]], self._copies):
                del slopes[voltage]
        if operation.action is Action.RESET and store.array in self._set_back:
            slopes = {load: each for load, each in slopes.items() if load.dtype is not DType.EVENT}
        return _spread_like(store.value, self._zero_with(slopes))

    def _updates_of(self, owner: str) -> list[Operation]:
        own = (each for each in self._program.operations if each.owner == owner)
        return [each for each in own if each.action is Action.UPDATE]

    def _through_copies(self, value: Expr, voltages: list[Expr]) -> Expr:
        """All gates share one such graph, so that going backward they cost one pass together."""
        slopes = backpropagate([(value, ONE)], self._voltages)
        opening = {v for v in voltages if v in slopes and influenced([slopes[v]], self._copies)}
        moved = {}
        for load in (each for each in loads([value]) if each.array in self._copies):
            copy = self._copies[load.array].at(load.index)
            still = apply("detached", load)
            moved[load] = still if load in opening else still + zero_with_slope(1, copy)
        return convert(zero_with_slope(1, substitute([value], moved)[0]), DType.REAL)

    def _from_synapses(self, store: Store, operation: Operation) -> Expr:
        slopes = _slopes(store.value)
        kept = {
            load: slope
            for load, slope in slopes.items()
            if load.array not in self._copies
            and operation.action is not Action.RESET
            and (load.array.role is Role.STATE or operation.action is Action.PATHWAY)
        }
        if store.target in slopes:
            copy = self._synaptic[store.array].at(store.index)
            kept[copy] = apply("clip", slopes[store.target], -1, 1)
        return _spread_like(store.value, self._zero_with(kept))

    def _reads_loop(self, value: Expr) -> bool:
        return not self._copies.keys().isdisjoint(variables_in([value]))

    def _zero_with(self, slopes: dict[Expr, Expr]) -> Expr:
        def copy_of(load: Expr) -> Expr:
            return self._copies[load.array].at(load.index) if load.array in self._copies else load

        terms = (zero_with_slope(slope, copy_of(load)) for load, slope in slopes.items())
        return convert(reduce(Expr.__add__, terms, ZERO), DType.REAL)


def _beside(array: Array, note: str = "") -> Array:
    return replace(array, name=array.name.for_its(Kind.WITHOUT_UPSTROKE, note))


def _start(array: Array, copy: Array) -> Operation:
    """An initial value may be trained, so a copy starts with its variable's derivative."""
    value = apply("where", _STARTED.at(0), copy.at(ELEMENT), array.at(ELEMENT))
    return Operation(Action.COPY, copy.name.owner, len(copy), (Store(copy, ELEMENT, value),))


def _spread_like(value: Expr, change: Expr) -> Expr:
    """A change in each compartment, passed on to its neighbours if ``value`` is a solve."""
    if value.op != "solve":
        return change
    return solve(value.value, apply("detached", value.args[0]), change, ZERO)


def _slopes(value: Expr) -> dict[Expr, Expr]:
    """The derivative with respect to each load that training can move, before it spreads."""
    if value.op == "solve":
        shunt, before, current = value.args
        change = current + shunt * apply("detached", before - value)
        value = before + change / apply("detached", shunt)
    movable = {
        load.array
        for load in loads([value])
        if load.dtype.differentiable and load.array.role is not Role.TICK
    }
    return backpropagate([(value, ONE)], movable)
