"""Turn a forked copy of a network into one that takes a batch's inputs, trial by trial."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from brian2 import (
    BrianObject,
    EventMonitor,
    Group,
    Network,
    PoissonGroup,
    PopulationRateMonitor,
    Quantity,
    SpikeGeneratorGroup,
    TimedArray,
    second,
)

from brainlearn.brian.python import MONITORS
from brainlearn.brian.read import (
    Reading,
    RunnerCode,
    Shifter,
    with_variable_drive,
    written_statements,
)
from brainlearn.brian.simulate.replay import key_holder, replay
from brainlearn.ir import Input, InputKind, Name

_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Spikes:
    """Spikes sorted by trial, step and neuron. Trial k has those from ``starts[k]`` on."""

    starts: np.ndarray
    steps: np.ndarray
    neurons: np.ndarray


@dataclass(frozen=True)
class Batch:
    """What a simulator is to run. ``keys`` has shape (trials, 2).

    ``finals`` names the arrays to return. ``watched`` maps the name of an extra monitor to its
    group and event.
    """

    inputs: Sequence[tuple[Input, Spikes | np.ndarray]]
    duration: float
    keys: np.ndarray
    streams: Mapping[str, int]
    finals: Sequence[Name]
    watched: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    workers: int = 1

    def shares(self) -> list[range]:
        """The trials of each worker."""
        trials = len(self.keys)
        workers = min(self.workers, trials)
        return [range(k * trials // workers, (k + 1) * trials // workers) for k in range(workers)]


@dataclass(frozen=True)
class Feed:
    """Each trial writes ``row(trial)`` into a variable or TimedArray, from ``start`` on.

    If it ``varies`` in length, a row's last value stands for the rest of the array.
    """

    target: Any
    row: Callable[[int], np.ndarray]
    start: int = 0
    varies: bool = False

    def current(self) -> np.ndarray:
        """The target's own array, on the runtime device."""
        timed = isinstance(self.target, TimedArray)
        return self.target.values.reshape(-1) if timed else self.target.get_value()

    def write(self, array: np.ndarray, trial: int) -> None:
        row = self.row(trial)
        array[self.start : self.start + len(row)] = row
        if self.varies:
            array[len(row) :] = row[-1]


@dataclass(frozen=True)
class Setup:
    """A network that is ready to run. ``outputs`` are the variables that each trial returns."""

    net: Network
    codes: Sequence[RunnerCode]
    namespace: Mapping[str, Any]
    batch: Batch
    feeds: list[Feed]
    outputs: dict[str, Any]

    @property
    def cables(self) -> list[Any]:
        """The code that works out its coefficients before a run, and so before a trial's input."""
        runners = (code.runner for code in self.codes)
        return [each.codeobj for each in runners if each.template == "spatialstateupdate"]

    def run(self) -> None:
        self.net.run(self.batch.duration * second, namespace=self.namespace)


def recorded_variables(monitor: BrianObject) -> dict[str, Any]:
    if isinstance(monitor, PopulationRateMonitor):
        return {"rate": monitor.variables["rate"]}
    names = sorted(monitor.record_variables) + ["count"] * isinstance(monitor, EventMonitor)
    return {name: monitor.variables[name] for name in names}


def set_up(net: Network, reading: Reading, namespace: Mapping[str, Any], batch: Batch) -> Setup:
    """This changes the network's objects for good, so call it in a forked process only."""
    catalogue = reading.catalogue
    for obj in reading.objects:
        obj._network = None
    fresh = Network(*reading.objects, name="brainlearn_network")
    fresh.schedule, fresh.t_ = net.schedule, net.t_
    net.__dict__ = fresh.__dict__  # a network_operation may ask the user's own for the time
    feeds: list[Feed] = []
    shifts: dict[str, set[str]] = {}
    for given, values in batch.inputs:
        if isinstance(values, Spikes):
            feeds += _spike_feeds(fresh, catalogue.objects[given.selection.name], values, reading)
            continue
        if given.kind is InputKind.VARIABLE:
            feeds += _variable_feeds(given, values, reading)
            continue
        externals = [catalogue.externals[name] for name in given.selection.arrays]
        first = Quantity(np.array(values[0], float), dim=externals[0].value.dim)
        timed = TimedArray(first, given.dt * second, name=f"_brainlearn_input_{len(feeds)}")
        feeds.append(Feed(timed, _rows_of(values, np.float64)))
        for external in externals:
            external.holder.namespace = {**(external.holder.namespace or {}), external.name: timed}
            if reading.now:
                shifts.setdefault(external.holder.name, set()).add(external.name)

    keys, chosen = None, {name for given, _ in batch.inputs for name in given.selection.arrays}
    if batch.streams:
        fresh.add(keys := key_holder(reading.objects[0].clock))
        for name, column in zip(("first_key", "second_key"), batch.keys.T, strict=True):
            feeds.append(Feed(keys.variables[name], _rows_of(column, np.int32)))
    for code in reading.codes:
        shifted = shifts.get(code.runner.group.name, set()) & code.variables.keys()
        if code.runner.name in batch.streams or shifted:
            statements = written_statements(code, namespace)
            if (driven := with_variable_drive(code, catalogue.variables, chosen)) is not code:
                code, statements = driven, [*driven.scalar, *driven.vector]
                for name in (each for each in code.variables if each.startswith("_drive_")):
                    code.runner.variables._add_variable(name, code.variables[name], "0")
            shifter = Shifter(code, statements, catalogue, shifted, repr(reading.now))
            replay(code, statements, batch.streams.get(code.runner.name, 0), keys, shifter)

    for name, (group, event) in batch.watched.items():
        fresh.add(EventMonitor(catalogue.objects[group], event, name=name))
    outputs: dict[str, Any] = {name: catalogue.variables[name] for name in batch.finals}
    for obj in fresh.sorted_objects:
        for compiled in ("codeobj_class", "_pushspikes_codeobj"):
            if compiled in vars(obj):
                vars(obj)[compiled] = None
        if isinstance(obj, MONITORS) and obj.active:
            obj.resize(0)
            obj.variables["N"].set_value(0)
            if isinstance(obj, EventMonitor):
                obj.variables["count"].set_value(0)
            outputs |= {f"{obj.name}.{name}": var for name, var in recorded_variables(obj).items()}
    return Setup(fresh, reading.codes, namespace, batch, feeds, outputs)


def _rows_of(values: np.ndarray, dtype: Any) -> Callable[[int], np.ndarray]:
    return lambda trial: np.asarray(values[trial], dtype).reshape(-1)


def _variable_feeds(given: Input, values: np.ndarray, reading: Reading) -> list[Feed]:
    catalogue, feeds = reading.catalogue, []
    for name in given.selection.arrays:
        if name in catalogue.externals:
            # A constant would be compiled in, so it becomes a variable of the group that uses it.
            external = catalogue.externals[name]
            scope = external.holder.variables
            scope.add_array(external.name, 1, external.value.dim, constant=True, scalar=True)
            variable = scope[external.name]
        else:
            variable = catalogue.variables[name]
        feeds.append(Feed(variable, _rows_of(values, variable.dtype), given.selection.start))
    return feeds


def _spike_feeds(net: Network, group: Group, spikes: Spikes, reading: Reading) -> list[Feed]:
    """Give a generator room for the longest trial. A spike that never comes ends each one."""
    if isinstance(group, PoissonGroup):
        threshold, events = group.thresholder["spike"], group.variables["_spikespace"]
        group = SpikeGeneratorGroup(
            len(group),
            np.zeros(0, int),
            np.zeros(0) * second,
            clock=threshold.clock,
            when=threshold.when,
            order=threshold.order,
            name=f"{threshold.name}_0",  # names settle ties in the schedule
        )
        group.variables._variables["_spikespace"] = events
        group.active, threshold.active = threshold.active, False
        net.add(group)
    first = reading.catalogue.clock(group.clock).first_step_from(reading.now)
    room = np.arange(np.diff(spikes.starts).max() + 1)
    group.set_spikes(np.zeros_like(room), (first + room) * group.clock.dt, sorted=True)

    def feed(name: str, values: np.ndarray, offset: int, last: int) -> Feed:
        def row(trial: int) -> np.ndarray:
            own = values[spikes.starts[trial] : spikes.starts[trial + 1]]
            return np.append(own + offset, last).astype(np.int32)

        return Feed(group.variables[name], row, varies=True)

    return [
        feed("_timebins", spikes.steps, first, _NEVER),
        feed("neuron_index", spikes.neurons, 0, 0),
    ]
