"""Run one step of a network on linear forms, to find what each value is made of."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from brian2 import Synapses, second

from brainlearn.brian import Reading
from brainlearn.errors import UnsupportedError
from brainlearn.exchange.evaluating import Linearity, assigned, is_known, variable_names
from brainlearn.exchange.forms import Form, Signal
from brainlearn.gradients import values_only
from brainlearn.ir import (
    ELEMENT,
    TRUE,
    Action,
    Array,
    DType,
    Expr,
    Kind,
    Operation,
    Program,
    Store,
    substitute,
)

_REFRACTORY = ("not_refractory", "lastspike")


class Problems:
    """Gathers everything that NIR cannot hold, so that one error lists it all."""

    def __init__(self) -> None:
        self._found: dict[str, None] = {}

    def add(self, owner: str, text: str) -> None:
        self._found[f"- '{owner}': {text}."] = None

    @contextmanager
    def about(self, owner: str, part: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.add(owner, f"{part} {error}")

    def raise_any(self) -> None:
        if self._found:
            raise UnsupportedError("\n".join(["NIR cannot hold this network:", *self._found]))


@dataclass
class Firing:
    """Spikes come where the signal ``tested`` is above the ``threshold``, or ``at_equality``.

    If they reset it, to ``reset`` or by subtraction, ``kept`` is what is left. ``lost`` is what has
    been added since the test, and so counts only for neurons that have not fired.
    """

    tested: Signal
    threshold: np.ndarray
    at_equality: bool = False
    kept: Signal | None = None
    lost: Signal | None = None
    reset: np.ndarray | None = None


class Step:
    """Every variable is measured from its initial value, and so starts at zero as in NIR.

    Attributes
    ----------
    definitions
        The value that each signal takes in a step. That of a variable is its last.
    firings
        For the signal of each group's spikes.
    records
        What each monitor records, or why that is no linear form.
    """

    def __init__(self, reading: Reading, program: Program, subtracts: bool) -> None:
        self.problems, self.has_delays = Problems(), False
        self.definitions: dict[Signal, Form] = {}
        self.firings: dict[Signal, Firing] = {}
        self.records: dict[str, dict[str, Form | UnsupportedError]] = {}
        self._catalogue, self._program, self._subtracts = reading.catalogue, program, subtracts
        self._signals: dict[Array, Signal] = {}
        self._current: dict[Array, Form] = {}
        self._tested: dict[Array, tuple[Array, Firing]] = {}  # voltages that await their reset
        self.dt = self._common_dt(reading)
        self._linear = Linearity(program, self.dt, self.value)
        self.inputs = list(self._linear.inputs.values())

        self._operations = [self._plain(each) for each in program.operations]
        last_writers = {s.array: each for each in self._operations for s in each.stores}
        for operation in self._operations:
            self._run(operation)
            for array in {store.array: None for store in operation.stores}:
                if last_writers[array] is operation and array.name.kind is Kind.VARIABLE:
                    self._define(array, self._signal(array))

    def value(self, array: Array) -> Form:
        if array in self._current:
            return self._current[array]
        if array.dtype is not DType.EVENT:
            return self._initial(array) + Form.of(self._signal(array), age=1)
        self._refuse_pending(array, array.name.owner)
        return Form.of(self._signal(array), age=1)

    def _signal(self, array: Array) -> Signal:
        name = array.name
        if array not in self._signals:
            own = Signal(name.owner, len(array), "" if name.kind is Kind.EVENTS else name.variable)
            given = (
                each for each in self.inputs if (each.owner, each.variable) == (name.owner, "")
            )
            self._signals[array] = next(given, own) if name.kind is Kind.EVENTS else own
        return self._signals[array]

    def _initial(self, array: Array) -> Form:
        return Form.constant(self._program.values[array.name])

    def _define(self, array: Array, signal: Signal) -> None:
        self.definitions[signal] = self.value(array) - self._initial(array)
        self._current[array] = self._initial(array) + Form.of(signal)

    def _refuse_pending(self, array: Array, owner: str) -> None:
        if self._program.values[array.name].any():
            self.problems.add(owner, "has spikes on their way. Restore the network's start first")

    def _common_dt(self, reading: Reading) -> float:
        runners = [code.runner for code in reading.codes]
        steps = [
            (runner, self._catalogue.clock(runner.clock).dt)
            for runner in runners
            if not runner.template.endswith("monitor")
        ]
        if not any(step for _, step in steps):
            raise ValueError("the network has no neurons that change, and so nothing to export")
        dt = Counter(step for _, step in steps if step).most_common(1)[0][0]
        for runner, step in steps:
            if step != dt:
                text = f"does not run on the others' steps of {dt * second}, and NIR has one clock"
                self.problems.add(runner.name, text)
        return dt

    def _plain(self, operation: Operation) -> Operation:
        """Without gradients. And without refractoriness, so that further problems show."""
        stores = tuple(s for s in operation.stores if s.array.name.variable not in _REFRACTORY)
        if operation.action is not Action.RECORD and len(stores) < len(operation.stores):
            self.problems.add(operation.owner, "is given a refractory period, and NIR has none")
        flags = (each for each in operation.reads if each.array.name.variable == _REFRACTORY[0])
        renewed = (s.value for s in operation.stores if s.array.name.variable == _REFRACTORY[0])
        awake = dict.fromkeys([*flags, *renewed], TRUE)
        operation = replace(operation, stores=stores)
        return operation.rewritten(lambda roots: values_only(substitute(roots, awake)))

    def _run(self, operation: Operation) -> None:
        if operation.action is Action.RECORD:
            self._record(operation)
        elif operation.action is Action.QUEUE:
            for store in operation.stores:
                self._refuse_pending(store.array, operation.owner)
        elif operation.action in (Action.THRESHOLD, Action.EMIT):
            events = operation.stores[0].array
            if operation.action is Action.THRESHOLD:
                with self.problems.about(operation.owner, "its threshold"):
                    self.firings[self._signal(events)] = self._threshold(operation)
            self._current[events] = Form.of(self._signal(events))
        else:
            self._statements(operation)

    def _statements(self, operation: Operation) -> None:
        owner, given, objects = operation.owner, {}, self._catalogue.objects
        if operation.event is not None:
            owner = objects[owner].synapses.name
            given[operation.event] = self._arrivals(objects[operation.owner])
        names = [store.array.name for store in operation.stores]
        if own := [
            each.variable for each in names if isinstance(objects.get(each.owner), Synapses)
        ]:
            changing = sorted(set(own) - {"lastupdate"})
            self.problems.add(owner, f"changes {changing}, and NIR's synapses are fixed weights")
            return
        values, resets = [], []
        for store in operation.stores:
            with self.problems.about(owner, f"'{store.array.name.variable}'"):
                if self._is_reset(operation, store):
                    resets.append(store)
                elif not store.array.dtype.differentiable:
                    raise UnsupportedError("is a whole number or a flag that changes")
                else:
                    new = self._linear(store.value, operation.size, given)
                    places = self._linear.known(store.index, operation.size)
                    if not store.adds and len(np.unique(places)) < len(places):
                        raise UnsupportedError("is assigned to from several places. Write it as +=")
                    values.append((store, places, new))
        for store, places, new in values:
            old = self.value(store.array)
            added = old + new.added_to(places, old.size)
            self._current[store.array] = added if store.adds else assigned(old, places, new)
        for store in resets:
            with self.problems.about(owner, "its reset"):
                self._reset(store)

    def _arrivals(self, pathway: Any) -> Form:
        """The spike that reaches each synapse."""
        sources = np.array(pathway.synapse_sources.get_value())
        delays = np.broadcast_to(pathway.variables["delay"].get_value(), len(sources))
        steps = (delays / self.dt + 0.5).astype(int)
        self.has_delays |= bool(steps.any())
        spikes = self.value(self._catalogue.array_of(pathway.variables[pathway.eventspace_name]))
        targets = np.array(pathway.synapses.j[:]) if steps.min() < steps.max() else sources
        if not (_follows(steps, sources) or _follows(steps, targets)):
            text = "has a delay for each synapse, and NIR has one for each source or each target"
            self.problems.add(pathway.synapses.name, text)
            steps[:] = 0
        sent = spikes.at(sources)
        parts = ((sent * (steps == age)).aged(int(age)) for age in np.unique(steps))
        return sum(parts, Form(len(steps)))

    def _threshold(self, operation: Operation) -> Firing:
        store, size, voltage = operation.stores[0], operation.size, self._voltage_of(operation)
        tested = Signal(operation.owner, size, voltage.name.variable if voltage else "")
        firing = Firing(tested, np.zeros(size))
        if voltage:
            self._define(voltage, tested)
            self._tested[voltage] = store.array, firing
        condition = store.value
        while condition.op == "convert":
            condition = condition.args[0]
        if condition.op not in ("gt", "ge", "lt", "le"):
            raise UnsupportedError("is not one comparison, such as v > v_threshold")
        above, below = condition.args if condition.op in ("gt", "ge") else condition.args[::-1]
        distance = self._linear(above - below, size)
        threshold = -distance.bias()
        if voltage:
            slope = distance.diagonal(tested, 0)
            if not (distance - Form.of(tested) * slope).is_constant:
                raise UnsupportedError(
                    f"depends on {variable_names([condition])}, and NIR's is a fixed voltage"
                )
            if slope.min() <= 0:
                raise UnsupportedError("is crossed from above, and NIR's is crossed from below")
            threshold = threshold / slope
        else:
            self.definitions[tested] = distance + Form.constant(threshold)
        firing.threshold, firing.at_equality = threshold, condition.op in ("ge", "le")
        return firing

    def _voltage_of(self, threshold: Operation) -> Array | None:
        """The variable of a threshold that a later reset sets. To subtract is linear as it is."""
        events, tested = threshold.stores[0].array, threshold.reads
        place = next(k for k, each in enumerate(self._operations) if each is threshold)
        for operation in self._operations[place:]:
            for store in operation.stores if _resets_on(operation, events) else ():
                own = store.index is ELEMENT and store.target in tested
                if own and (self._subtracts or is_known(_at_a_spike(store.value, events))):
                    return store.array
        return None

    def _is_reset(self, operation: Operation, store: Store) -> bool:
        return store.array in self._tested and _resets_on(operation, self._tested[store.array][0])

    def _reset(self, store: Store) -> None:
        events, firing = self._tested.pop(store.array)
        initial, tested = self._initial(store.array), firing.tested
        old, new = (
            self.value(store.array),
            self._linear(_at_a_spike(store.value, events), tested.size),
        )
        added = old - initial - Form.of(tested)
        if new.is_constant:
            firing.reset = (new - initial).bias()
            if added.terms:
                firing.lost = replace(tested)
                self.definitions[firing.lost], added = added, Form.of(firing.lost)
        elif (old - new - Form.constant(firing.threshold)).terms:
            raise UnsupportedError(
                "must set the voltage, or take off the way from its initial value to the threshold"
            )
        firing.kept = replace(tested)
        self._current[store.array] = initial + Form.of(firing.kept) + added

    def _record(self, operation: Operation) -> None:
        records = self.records.setdefault(operation.owner, {})
        if self._program.members[operation.owner].kind != "StateMonitor":
            for events in (each for each in operation.reads if each.dtype is DType.EVENT):
                records[""] = self._linear(events, operation.size)
            return
        for store in operation.stores:
            try:
                records[store.array.name.variable] = self._linear(store.value, operation.size)
            except UnsupportedError as error:
                records[store.array.name.variable] = error


def _follows(values: np.ndarray, keys: np.ndarray) -> bool:
    """Whether equal keys have equal values."""
    by_key = np.zeros(keys.max() + 1, values.dtype)
    by_key[keys] = values
    return np.array_equal(by_key[keys], values)


def _resets_on(operation: Operation, events: Array) -> bool:
    return operation.action is Action.RESET and events.at(ELEMENT) in operation.reads


def _at_a_spike(value: Expr, events: Array) -> Expr:
    return substitute([value], {events.at(ELEMENT): TRUE})[0]
