"""Turn each of Brian2's code templates into operations."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from brian2 import BrianObject, Group, PoissonGroup

from brainlearn.brian.read.cables import cable_stores, membrane_current
from brainlearn.brian.read.calls import random_kind
from brainlearn.brian.read.catalogue import Catalogue, parent_of
from brainlearn.brian.read.delays import delay_probes, queue_of
from brainlearn.brian.read.drives import with_variable_drive
from brainlearn.brian.read.effects import event_variable, refractory_variables
from brainlearn.brian.read.runners import RunnerCode, as_in_run
from brainlearn.brian.read.statements import Execution
from brainlearn.brian.read.targets import entangled_arrays, refuse_order_dependence
from brainlearn.errors import UnsupportedError
from brainlearn.gradients import GradientChoices
from brainlearn.ir import (
    CALL_START,
    ELEMENT,
    FALSE,
    TRUE,
    ZERO,
    Action,
    Array,
    Constants,
    Delays,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    SpikeTrain,
    Store,
    apply,
    derived,
    loads,
    noise,
    row_count,
    start_of,
    substitute,
)


@dataclass(frozen=True)
class Choices(GradientChoices):
    """What the user chose, by the names of objects and arrays."""

    spike_inputs: frozenset[str] = frozenset()
    longest_delays: Mapping[Name, float] = field(default_factory=dict)


def train_array(group: Group) -> Array:
    return Array(
        Name(group.name, "train", Kind.TRAIN),
        len(group),
        DType.EVENT,
        Role.SERIES,
        group.clock.name,
    )


class Translator:
    """Translates runners one by one, and gathers what their monitors and generators need."""

    def __init__(
        self, codes: list[RunnerCode], catalogue: Catalogue, choices: Choices, now: float
    ) -> None:
        self._codes, self._catalogue, self._choices, self._now = codes, catalogue, choices, now
        noisy = (code for code in codes if any(map(random_kind, code.variables.values())))
        self.noise_streams = {code.runner.name: stream for stream, code in enumerate(noisy)}
        self.spike_trains: list[SpikeTrain] = []
        self.membrane_equations: dict[Array, Expr] = {}
        self.delays: dict[str, Delays] = {}
        self.monitors: dict[str, dict[str, Expr]] = {}

    def operations(self, code: RunnerCode) -> list[Operation]:
        translators: dict[str, Callable[[RunnerCode], list[Operation]]] = {
            "stateupdate": self._statements,
            "spatialstateupdate": self._cable,
            "threshold": self._threshold,
            "reset": self._reset,
            "synapses": self._pathway,
            "summed_variable": self._sum,
            "spikegenerator": self._generator,
            "statemonitor": self._state_monitor,
            "spikemonitor": self._event_monitor,
            "ratemonitor": self._rate_monitor,
        }
        if code.runner.template not in translators:
            raise UnsupportedError(
                f"its code template '{code.runner.template}' is not one of Brian2's own. Use a "
                "NeuronGroup, Synapses or run_regularly."
            )
        code = with_variable_drive(code, self._catalogue.variables, self._choices.changing)
        with as_in_run(code.runner):
            operations = translators[code.runner.template](code)
            operations = [each for each in operations if each.size and each.stores]
            for operation in operations:
                _check_extents(operation)
        return operations

    def self_pathways(self) -> dict[str, Name]:
        """The pathways from each neuron to itself alone, soonest first, with their events."""
        found = []
        for code in self._codes:
            if code.runner.template == "synapses" and len(synapses := code.runner.synapses):
                ends = (
                    synapses.variables[f"_synaptic_{end}"].get_value() for end in ("pre", "post")
                )
                if parent_of(synapses.source).id == parent_of(
                    synapses.target
                ).id and np.array_equal(*ends):
                    delay = np.mean(code.runner.variables["delay"].get_value())
                    found.append((delay, code.runner.name, self._events(code).name))
        return {name: events for _, name, events in sorted(found)}

    def _execute(
        self, code: RunnerCode, event: Expr = TRUE, entangled: Container[Array] = ()
    ) -> Execution:
        names = {code.runner.name, code.runner.group.name}
        stream = self.noise_streams.get(code.runner.name, 0)
        attached = names.isdisjoint(self._choices.detached)
        return Execution(code, self._catalogue, stream, event, attached, entangled)

    def at_start(self) -> Constants:
        """Every array as a call would find it."""
        catalogue = self._catalogue
        values: dict[Name, np.ndarray] = {}
        for clock in catalogue.clocks.values():
            step = np.array([clock.first_step_from(self._now)])
            values[clock.read("step").array.name] = step
            values[clock.read("t").array.name] = clock.time_of(step)
        values |= {key.name: np.zeros(1) for key in (*noise.KEYS, CALL_START)}
        values |= {row_count(name).name: np.ones(1) for name in catalogue.per_trial}
        return Constants(values | catalogue.values, torch.float64, torch.device("cpu"))

    def _statements(self, code: RunnerCode, event: Expr = TRUE) -> list[Operation]:
        runner, execution = code.runner, self._execute(code, event)
        size, owner = len(runner.group), runner.group.name
        action = Action.UPDATE if hasattr(runner, "method_choice") else Action.STATEMENTS
        action = action if event is TRUE else Action.RESET
        if size:
            refuse_order_dependence(code, execution.stores, size, self.at_start())
        # Shared values change last, as every value is in terms of those from before the runner.
        return [
            Operation(action, owner, size, execution.stores),
            Operation(action, owner, 1, execution.scalar_stores),
        ]

    def _cable(self, code: RunnerCode) -> list[Operation]:
        catalogue, cell, found = self._catalogue, code.runner.group, self._execute(code).temporaries
        stores = cable_stores(code, catalogue, found, self._choices.changing)
        refuse_order_dependence(code, stores, len(cell), self.at_start())
        rate = membrane_current(code, catalogue, found) / catalogue.value(code, "Cm")
        self.membrane_equations[stores[0].array] = rate
        return [Operation(Action.UPDATE, cell.name, len(cell), stores)]

    def _events(self, code: RunnerCode) -> Array:
        return self._catalogue.array_of(event_variable(code))

    def _reset(self, code: RunnerCode) -> list[Operation]:
        return self._statements(code, self._events(code).at(ELEMENT))

    def _threshold(self, code: RunnerCode) -> list[Operation]:
        runner, catalogue = code.runner, self._catalogue
        group, events = runner.group, self._events(code)
        if isinstance(group, PoissonGroup) and group.name in self._choices.spike_inputs:
            return self._emit(events, train_array(group))
        condition = self._execute(code).temporaries["_cond"]
        stores = [Store(events, ELEMENT, condition)]
        for variable in refractory_variables(code):
            old = catalogue.array_of(variable).at(ELEMENT)
            value = FALSE if old.dtype is DType.BOOL else catalogue.value(code, "t")
            stores.append(Store(old.array, ELEMENT, apply("where", condition, value, old)))
        refuse_order_dependence(code, tuple(stores), len(group), self.at_start())
        return [Operation(Action.THRESHOLD, group.name, len(group), tuple(stores))]

    def _pathway(self, code: RunnerCode) -> list[Operation]:
        pathway = code.runner
        if not pathway.synapses._connect_called:
            raise TypeError(
                f"'{pathway.synapses.name}' has no synapses: call connect, or remove it"
            )
        if not len(pathway.synapses):
            return []
        longest = self._choices.longest_delays.get(Name(pathway.name, "delay"))
        queue = queue_of(pathway, self._catalogue, self._now, longest)
        size, stores = len(pathway.synapses), self._execute(code, queue.event).stores
        if entangled := entangled_arrays(stores, size, self.at_start()):
            stores = self._execute(code, queue.event, entangled).stores
        operation = Operation(Action.PATHWAY, pathway.name, size, stores, event=queue.event)
        operation = _in_turn(operation, entangled[0]) if entangled else operation
        probes = delay_probes(operation, queue, pathway.synapses.name)
        if queue.delays is not None:
            self.delays[pathway.name] = queue.delays
        return [*queue.before, *probes, operation]

    def _sum(self, code: RunnerCode) -> list[Operation]:
        runner = code.runner
        target = self._catalogue.value(code, runner.target_varname)
        term = self._execute(code).temporaries["_synaptic_var"]
        clear = Store(target.array, ELEMENT + int(runner.template_kwds["_target_start"]), ZERO)
        add = Store(target.array, target.index, term, adds=True)
        if any(load.array == target.array for load in loads([add.index, term])):
            raise UnsupportedError(
                f"the sum '{runner.target_varname}' reads itself, and Brian2's own targets "
                "disagree on what it finds. Copy it to another variable with run_regularly."
            )
        return [
            Operation(Action.SUM, runner.group.name, len(runner.target), (clear,)),
            Operation(Action.SUM, runner.group.name, len(runner.group), (add,)),
        ]

    @staticmethod
    def _emit(events: Array, train: Array) -> list[Operation]:
        return [
            Operation(
                Action.EMIT,
                events.name.owner,
                len(events),
                (Store(events, ELEMENT, train.at(ELEMENT)),),
            )
        ]

    def _generator(self, code: RunnerCode) -> list[Operation]:
        group = code.runner
        if group.name not in self._choices.spike_inputs:
            train, step = (
                spike_train_of(group),
                self._catalogue.clock(group.clock).first_step_from(self._now),
            )
            self.spike_trains.append(replace(train, overdue=(step, _overdue(group, train, step))))
        return self._emit(self._events(code), train_array(group))

    def _record(self, monitor: BrianObject, name: str, size: int, value: Expr) -> Store:
        dtype = DType.INT if value.dtype is DType.BOOL else value.dtype
        dtype = DType.REAL if dtype is DType.WIDE and value.fixed else dtype
        array = Array(
            Name(monitor.name, name, Kind.RECORD), size, dtype, Role.SERIES, monitor.clock.name
        )
        self.monitors.setdefault(monitor.name, {})[name] = array.at(ELEMENT)
        if name in monitor.variables:
            self._catalogue.dimensions[array.name] = tuple(monitor.variables[name].dim._dims)
        return Store(array, ELEMENT, value)

    def _recorded(self, code: RunnerCode, index: Expr) -> dict[str, Expr]:
        temporaries = self._execute(code).temporaries
        names = sorted(code.runner.record_variables)
        values = substitute((temporaries[f"_to_record_{name}"] for name in names), {ELEMENT: index})
        return dict(zip(names, values, strict=True))

    def _state_monitor(self, code: RunnerCode) -> list[Operation]:
        monitor = code.runner
        size = len(monitor.record)
        if size and not 0 <= min(monitor.record) <= max(monitor.record) < len(monitor.source):
            raise IndexError(f"'{monitor.name}' records elements that its source does not have")
        index = self._catalogue.read("_indices", code.variables, code.indices)
        recorded = self._recorded(code, index).items()
        stores = tuple(self._record(monitor, name, size, value) for name, value in recorded)
        return [Operation(Action.RECORD, monitor.name, size, stores)]

    def _count(self, monitor: BrianObject, size: int) -> Array:
        name = Name(monitor.name, "count", Kind.COUNT)
        return self._catalogue.add(name, np.zeros(size), DType.REAL, Role.STATE)

    def _event_monitor(self, code: RunnerCode) -> list[Operation]:
        monitor = code.runner
        size, index = len(monitor.source), ELEMENT + int(getattr(monitor.source, "start", 0))
        event = self._events(code).at(index)
        count = self._count(monitor, size).at(ELEMENT)
        self.monitors[monitor.name] = {"count": count}
        stores = [Store(count.array, ELEMENT, count + event)]
        if monitor.record:
            stores.append(self._record(monitor, "spikes", size, event))
        for name, value in self._recorded(code, index).items():
            if name not in ("i", "t"):
                stores.append(self._record(monitor, name, size, apply("where", event, value, 0)))
        return [Operation(Action.RECORD, monitor.name, size, tuple(stores))]

    def _rate_monitor(self, code: RunnerCode) -> list[Operation]:
        monitor = code.runner
        size, index = len(monitor.source), ELEMENT + int(getattr(monitor.source, "start", 0))
        event = self._events(code).at(index)
        total = self._count(monitor, 1)
        rate = self._record(monitor, "rate", 1, total.at(ELEMENT) / monitor.clock.dt_ / size)
        return [
            Operation(Action.RECORD, monitor.name, size, (Store(total, ZERO, event, adds=True),)),
            Operation(Action.RECORD, monitor.name, 1, (rate, Store(total, ELEMENT, ZERO))),
        ]


def _in_turn(operation: Operation, array: Array) -> Operation:
    """Operations that assign through a table are serial, so give it one if it has none."""
    if operation.serial:
        return operation
    store = next(each for each in operation.stores if each.array is array)
    name = Name(operation.owner, "targets", Kind.COEFFICIENT)
    table = derived(name, store.index, operation.size).at(ELEMENT)
    stores = tuple(replace(s, index=table) if s is store else s for s in operation.stores)
    moved = {store.target: array.at(table)}
    return replace(operation, stores=stores).rewritten(lambda roots: substitute(roots, moved))


def _check_extents(operation: Operation) -> None:
    """Brian2 can index a variable wrongly, as when a SpikeMonitor records a linked one."""
    for load in [*operation.reads, *(store.target for store in operation.stores)]:
        start, size = start_of(load.index), load.array.size
        if start is not None and size is not None and not 0 <= start <= size - operation.size:
            raise IndexError(
                f"Brian2 would use {operation.size} values of '{load.array.name}' from index "
                f"{start} on, but it has {size}"
            )


def spike_train_of(group: Group) -> SpikeTrain:
    dt, period = group.clock.dt_, float(group.variables["period"].get_value().item())
    steps = ((np.array(group.variables["spike_time"].get_value()) + 1e-3 * dt) / dt).astype(
        np.int64
    )
    neurons = np.array(group.variables["neuron_index"].get_value(), dtype=np.int64)
    if len(np.unique(steps * len(group) + neurons)) < len(steps):
        raise ValueError(f"some neurons of '{group.name}' spike more than once during a time step")
    if 0 < period < dt:
        raise ValueError(f"the period of '{group.name}' is shorter than its time step")
    period_steps = round(period / dt) if period / dt < 2**31 else 0
    if period_steps and abs(period_steps * dt - period) > period * np.finfo(float).eps:
        raise NotImplementedError(f"the period of '{group.name}' is no whole number of steps")
    return SpikeTrain(train_array(group), steps, neurons, period_steps)


def _overdue(group: Group, train: SpikeTrain, step: int) -> np.ndarray:
    """The neurons that Brian2 makes up for when a periodic generator starts in mid-period."""
    if not train.period:
        return train.neurons[:0]
    phase, done = step % train.period, int(group.variables["_lastindex"].get_value().item())
    done = int((train.steps < step).sum()) if group._spikes_changed else done
    done = 0 if done and train.steps[done - 1] >= phase else done
    due = train.neurons[done:][train.steps[done:] <= phase]
    if len(np.unique(due)) < len(due):
        raise UnsupportedError(
            "it starts in mid-period, and Brian2 would emit several earlier spikes of one neuron "
            "in a single step. Set its spikes at a multiple of its period."
        )
    return train.neurons[done:][train.steps[done:] < phase]
