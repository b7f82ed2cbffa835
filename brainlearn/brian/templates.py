"""Turn each of Brian2's code templates into operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from brian2 import PoissonGroup

from brainlearn.brian.blocks import Block, as_in_run
from brainlearn.brian.calls import CALL_START, random_kind, row_count
from brainlearn.brian.catalogue import Catalogue
from brainlearn.brian.delays import delay_probes, queue_of
from brainlearn.brian.statements import Execution, refuse_order_dependence
from brainlearn.brian.thresholds import threshold_scale
from brainlearn.errors import UnsupportedError
from brainlearn.program import noise
from brainlearn.program.constants import Constants
from brainlearn.program.evaluate import start_of
from brainlearn.program.expr import (
    ELEMENT,
    FALSE,
    TRUE,
    ZERO,
    Array,
    DType,
    Expr,
    Role,
    apply,
    substitute,
)
from brainlearn.program.program import Operation, SpikeTrain, Store
from brainlearn.program.surrogate import Surrogate, as_event, fast_sigmoid


@dataclass(frozen=True)
class Choices:
    """What the user chose, by the names of objects and arrays."""

    spike_inputs: frozenset[str] = frozenset()
    surrogate: Surrogate = field(default_factory=fast_sigmoid)
    surrogates: Mapping[str, Surrogate] = field(default_factory=dict)
    detached: frozenset[str] = frozenset()
    longest_delays: Mapping[str, float] = field(default_factory=dict)
    bypass_upstroke: bool = True


def train_array(group: Any) -> Array:
    return Array(f"{group.name}.train", len(group), DType.EVENT, Role.SERIES, group.clock.name)


class Translator:
    """Translates blocks one by one, and gathers what their monitors and generators need."""

    def __init__(
        self, blocks: list[Block], catalogue: Catalogue, choices: Choices, now: float
    ) -> None:
        self._blocks, self._catalogue, self._choices, self._now = blocks, catalogue, choices, now
        noisy = (block for block in blocks if any(map(random_kind, block.variables.values())))
        self.noise_streams = {block.runner.name: stream for stream, block in enumerate(noisy)}
        self.spike_trains: list[SpikeTrain] = []
        self.tallies: set[str] = set()
        self.monitors: dict[str, dict[str, Expr]] = {}

    def operations(self, block: Block) -> list[Operation]:
        translators: dict[str, Callable[[Block], list[Operation]]] = {
            "stateupdate": self._statements,
            "threshold": self._threshold,
            "reset": self._reset,
            "synapses": self._pathway,
            "summed_variable": self._sum,
            "spikegenerator": self._generator,
            "statemonitor": self._state_monitor,
            "spikemonitor": self._event_monitor,
            "ratemonitor": self._rate_monitor,
        }
        if block.runner.template not in translators:
            raise UnsupportedError(
                f"its code template '{block.runner.template}' is not one of point neurons. Use a "
                "NeuronGroup, Synapses or run_regularly."
            )
        when = TRUE
        if len(self._catalogue.scheduled_clocks) > 1:
            when = apply("ne", self._catalogue.clock(block.runner.clock).read("active"), 0)
        with as_in_run(block.runner):
            operations = translators[block.runner.template](block)
            operations = [each for each in operations if each.size and each.stores]
            for operation in operations:
                _check_extents(operation)
        return [replace(each, when=when) for each in operations]

    def _execute(self, block: Block, event: Expr = TRUE) -> Execution:
        names = {block.runner.name, block.runner.group.name}
        stream = self.noise_streams.get(block.runner.name, 0)
        attached = names.isdisjoint(self._choices.detached)
        return Execution(block, self._catalogue, stream, event, attached)

    def _at_start(self) -> Constants:
        """Every array as a call would find it."""
        catalogue = self._catalogue
        values = {}
        for clock in catalogue.clocks.values():
            step = np.array([clock.first_step_from(self._now)])
            values[clock.read("step").array.name] = step
            values[clock.read("t").array.name] = clock.time_of(step)
        values |= {key.name: np.zeros(1) for key in (*noise.KEYS, CALL_START)}
        values |= {row_count(name).name: np.ones(1) for name in catalogue.per_trial}
        return Constants(values | catalogue.values, torch.float64, torch.device("cpu"))

    def _statements(self, block: Block, event: Expr = TRUE) -> list[Operation]:
        execution, size, name = (
            self._execute(block, event),
            len(block.runner.group),
            block.runner.name,
        )
        if size:
            refuse_order_dependence(block, execution.stores, size, self._at_start())
        # Shared values change last, as every value is in terms of those from before the block.
        return [
            Operation(name, size, execution.stores),
            Operation(name, 1, execution.scalar_stores),
        ]

    def _events(self, block: Block) -> Array:
        return self._catalogue.array_of(block.runner.template_kwds["eventspace_variable"])

    def _reset(self, block: Block) -> list[Operation]:
        return self._statements(block, self._events(block).at(ELEMENT))

    def _threshold(self, block: Block) -> list[Operation]:
        runner, catalogue = block.runner, self._catalogue
        group, events = runner.group, self._events(block)
        if isinstance(group, PoissonGroup) and group.name in self._choices.spike_inputs:
            return self._emit(runner, events, train_array(group))
        condition = self._execute(block).temporaries["_cond"]
        surrogate = self._choices.surrogates.get(group.name, self._choices.surrogate)
        scales: dict[Expr, Expr] = {}

        def scale_of(distance: Expr) -> Expr | None:
            if distance.dtype is DType.REAL and distance not in scales:
                if surrogate.scale is None:
                    resets = self._resets_of(events)
                    values = threshold_scale(
                        distance, resets, len(group), catalogue, self._at_start()
                    )
                else:
                    values = np.array([surrogate.scale])
                array = catalogue.add(f"{runner.name}.scale_{len(scales)}", values, DType.WIDE)
                scales[distance] = array.at(ELEMENT if len(values) > 1 else 0)
            return scales.get(distance)

        event = as_event(condition, surrogate, scale_of, catalogue.clock(runner.clock).dt)
        stores = [Store(events, ELEMENT, event)]
        if runner.template_kwds["_uses_refractory"]:
            for name, value in (
                ("not_refractory", FALSE),
                ("lastspike", catalogue.value(block, "t")),
            ):
                old = catalogue.array_of(group.variables[name]).at(ELEMENT)
                stores.append(Store(old.array, ELEMENT, apply("where", condition, value, old)))
        refuse_order_dependence(block, tuple(stores), len(group), self._at_start())
        return [Operation(runner.name, len(group), tuple(stores))]

    def _resets_of(self, events: Array) -> tuple[Store, ...]:
        for block in self._blocks:
            if block.runner.template == "reset" and self._events(block) == events:
                return self._execute(block).stores
        return ()

    def _pathway(self, block: Block) -> list[Operation]:
        pathway = block.runner
        if not pathway.synapses._connect_called:
            raise TypeError(
                f"'{pathway.synapses.name}' has no synapses: call connect, or remove it"
            )
        if not len(pathway.synapses):
            return []
        longest = self._choices.longest_delays.get(f"{pathway.name}.delay")
        queue = queue_of(pathway, self._catalogue, self._now, longest)
        operation = replace(self._statements(block, queue.event)[0], event=queue.event)
        probes = delay_probes(operation, queue, pathway.synapses.name)
        return [*queue.before, *probes, operation, *queue.after]

    def _sum(self, block: Block) -> list[Operation]:
        runner = block.runner
        target = self._catalogue.value(block, runner.target_varname)
        term = self._execute(block).temporaries["_synaptic_var"]
        clear = Store(target.array, ELEMENT + int(runner.template_kwds["_target_start"]), ZERO)
        add = Store(target.array, target.index, term, adds=True)
        if any(load.array == target.array for load in Operation("", 1, (add,)).reads):
            raise UnsupportedError(
                f"the sum '{runner.target_varname}' reads itself, and Brian2's own targets "
                "disagree on what it finds. Copy it to another variable with run_regularly."
            )
        return [
            Operation(f"{runner.name}.clear", len(runner.target), (clear,)),
            Operation(runner.name, len(runner.group), (add,)),
        ]

    @staticmethod
    def _emit(runner: Any, events: Array, train: Array) -> list[Operation]:
        return [Operation(runner.name, len(events), (Store(events, ELEMENT, train.at(ELEMENT)),))]

    def _generator(self, block: Block) -> list[Operation]:
        group = block.runner
        if group.name not in self._choices.spike_inputs:
            train, step = (
                spike_train_of(group),
                self._catalogue.clock(group.clock).first_step_from(self._now),
            )
            self.spike_trains.append(replace(train, overdue=(step, _overdue(group, train, step))))
        events = self._catalogue.array_of(group.variables["_spikespace"])
        return self._emit(group, events, train_array(group))

    def _record(self, monitor: Any, name: str, size: int, value: Expr) -> Store:
        dtype = DType.INT if value.dtype is DType.BOOL else value.dtype
        dtype = DType.REAL if dtype is DType.WIDE and value.fixed else dtype
        array = Array(f"{monitor.name}.{name}", size, dtype, Role.SERIES, monitor.clock.name)
        self.monitors.setdefault(monitor.name, {})[name] = array.at(ELEMENT)
        if name in monitor.variables:
            self._catalogue.dimensions[array.name] = tuple(monitor.variables[name].dim._dims)
        return Store(array, ELEMENT, value)

    def _recorded(self, block: Block, index: Expr) -> dict[str, Expr]:
        temporaries = self._execute(block).temporaries
        names = sorted(block.runner.record_variables)
        values = substitute((temporaries[f"_to_record_{name}"] for name in names), {ELEMENT: index})
        return dict(zip(names, values, strict=True))

    def _state_monitor(self, block: Block) -> list[Operation]:
        monitor = block.runner
        size = len(monitor.record)
        if size and not 0 <= min(monitor.record) <= max(monitor.record) < len(monitor.source):
            raise IndexError(f"'{monitor.name}' records elements that its source does not have")
        index = self._catalogue.read("_indices", block.variables, block.indices)
        recorded = self._recorded(block, index).items()
        stores = tuple(self._record(monitor, name, size, value) for name, value in recorded)
        return [Operation(monitor.name, size, stores)]

    def _tally(self, name: str, size: int) -> Array:
        self.tallies.add(name)
        return self._catalogue.add(name, np.zeros(size), DType.REAL, Role.STATE)

    def _event_monitor(self, block: Block) -> list[Operation]:
        monitor = block.runner
        size, index = len(monitor.source), ELEMENT + int(getattr(monitor.source, "start", 0))
        event = self._events(block).at(index)
        count = self._tally(f"{monitor.name}.count", size).at(ELEMENT)
        self.monitors[monitor.name] = {"count": count}
        stores = [Store(count.array, ELEMENT, count + event)]
        if monitor.record:
            stores.append(self._record(monitor, "spikes", size, event))
        for name, value in self._recorded(block, index).items():
            if name not in ("i", "t"):
                stores.append(self._record(monitor, name, size, apply("where", event, value, 0)))
        return [Operation(monitor.name, size, tuple(stores))]

    def _rate_monitor(self, block: Block) -> list[Operation]:
        monitor = block.runner
        size, index = len(monitor.source), ELEMENT + int(getattr(monitor.source, "start", 0))
        event = self._catalogue.array_of(monitor.variables["_spikespace"]).at(index)
        total = self._tally(f"{monitor.name}.total", 1)
        rate = self._record(monitor, "rate", 1, total.at(ELEMENT) / monitor.clock.dt_ / size)
        return [
            Operation(f"{monitor.name}.count", size, (Store(total, ZERO, event, adds=True),)),
            Operation(monitor.name, 1, (rate, Store(total, ELEMENT, ZERO))),
        ]


def _check_extents(operation: Operation) -> None:
    """Brian2 can index a variable wrongly, as when a SpikeMonitor records a linked one."""
    for load in [*operation.reads, *(store.target for store in operation.stores)]:
        start, size = start_of(load.index), load.array.size
        if start is not None and size is not None and not 0 <= start <= size - operation.size:
            raise IndexError(
                f"Brian2 would use {operation.size} values of '{load.array.name}' from index "
                f"{start} on, but it has {size}"
            )


def spike_train_of(group: Any) -> SpikeTrain:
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


def _overdue(group: Any, train: SpikeTrain, step: int) -> np.ndarray:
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
