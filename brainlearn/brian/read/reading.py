"""Read a Brian2 network into a Program."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from brian2 import (
    BrianObject,
    Network,
    PoissonGroup,
    SpikeGeneratorGroup,
    StateMonitor,
    Subgroup,
    TimedArray,
)
from brian2.core.namespace import get_local_namespace
from brian2.groups.group import CodeRunner, Group

from brainlearn.brian.python import Stimuli, runs_python
from brainlearn.brian.read.callbacks import CallbackReader
from brainlearn.brian.read.catalogue import Catalogue, declared_variables, kind_of
from brainlearn.brian.read.rates import rates_of
from brainlearn.brian.read.runners import Refusals, objects_of, read_codes
from brainlearn.brian.read.templates import Choices, Translator, train_array
from brainlearn.gradients import with_surrogates
from brainlearn.host import on_host
from brainlearn.ir import (
    TRUE,
    Expr,
    Input,
    InputKind,
    Kind,
    Member,
    Name,
    Program,
    Selection,
    apply,
)


def callers_namespace(namespace: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """``namespace`` or, as for ``run``, the names around the call of the function that asks."""
    return get_local_namespace(level=2) if namespace is None else namespace


def as_list(items: Any) -> list[Any]:
    """One object or several. Brian2's groups and variables look like sequences themselves."""
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) else [items]


class Reading:
    """A network's code and values. It holds Brian2's objects, and the Program it makes does not."""

    def __init__(self, net: Network, namespace: Mapping[str, Any]) -> None:
        self._refusals = Refusals()
        self.objects = objects_of(net)
        self.codes = read_codes(self.objects, namespace, self._refusals)
        self.catalogue = Catalogue(self.objects, self.codes)
        self.now = float(net.t_)
        self.stimuli: Stimuli | None = None  # for the last program that was made

    @property
    def is_complete(self) -> bool:
        """Whether all Brian2's own code has been read."""
        return not self._refusals.reasons

    def refuse_unsupported(self) -> None:
        self._refusals.raise_any()

    def name_of(self, item: Any) -> str:
        """The name of one of the network's objects, given as itself or by name."""
        name = item if isinstance(item, str) else getattr(item, "name", repr(item))
        if name not in self.catalogue.objects:
            raise ValueError(f"'{name}' is not in the network")
        return name

    def inputs(self, items: Iterable[Any]) -> tuple[Input, ...]:
        inputs = tuple(map(self._input, items))
        refuse_overlap([each.selection for each in inputs], "is an input twice")
        return inputs

    def _input(self, item: Any) -> Input:
        catalogue = self.catalogue
        item = catalogue.objects.get(item, item) if isinstance(item, str) else item
        if isinstance(item, SpikeGeneratorGroup | PoissonGroup):
            selection = Selection(
                Name("", self.name_of(item)), (train_array(item).name,), 0, len(item)
            )
            return Input(InputKind.SPIKES, selection, item.clock.dt_, (len(item),))
        if isinstance(item, Group):
            raise TypeError(
                f"'{item.name}' cannot be an input. Give a whole SpikeGeneratorGroup or "
                "PoissonGroup, a TimedArray, or a variable such as G.I."
            )
        selection = catalogue.select(item)
        timed = getattr(catalogue.externals.get(selection.arrays[0]), "value", None)
        if isinstance(timed, TimedArray):
            return Input(InputKind.TIMED, selection, timed.dt, timed.values.shape[1:])
        if selection.arrays[0].kind is Kind.DELAY:
            raise ValueError(f"'{selection.name}' cannot be an input: trials share their delays")
        return Input(InputKind.VARIABLE, selection, None, (selection.stop - selection.start,))

    @on_host()
    def program(self, inputs: Sequence[Input] = (), choices: Choices | None = None) -> Program:
        catalogue = self.catalogue
        spiking = [each for each in inputs if each.kind is InputKind.SPIKES]
        catalogue.per_trial = {
            name for each in inputs if each not in spiking for name in each.selection.arrays
        }
        names = frozenset(each.selection.name for each in spiking)
        choices = replace(choices or Choices(), spike_inputs=names)
        callbacks = None
        if any(map(runs_python, self.objects)):
            callbacks = CallbackReader(catalogue, choices.changing, self.now)
        translator = Translator(self.codes, catalogue, choices, self.now)
        codes, operations = {code.runner.name: code for code in self.codes}, []
        for obj in self.objects:
            own, when = [], TRUE
            with self._refusals.about(obj):
                if obj.name in codes:
                    own = translator.operations(codes[obj.name])
                elif callbacks and runs_python(obj):
                    own = callbacks.operations(obj)
            if len(catalogue.scheduled_clocks) > 1:
                when = apply("ne", catalogue.clock(obj.clock).read("active"), 0)
            operations += [replace(each, when=when) for each in own]
        self._refusals.raise_any()
        members = {
            obj.name: self.member(obj, translator.monitors.get(obj.name))
            for obj in self.objects
            if obj.name in translator.monitors or has_own_variables(obj)
        }
        equations = {k: v for each in self.codes for k, v in rates_of(each, catalogue).items()}
        equations |= translator.membrane_equations
        program = Program(
            operations=tuple(operations),
            clocks=tuple(catalogue.clocks.values()),
            start_time=self.now,
            values=dict(catalogue.values),
            dimensions=dict(catalogue.dimensions),
            members=members,
            inputs=tuple(inputs),
            spike_trains=tuple(translator.spike_trains),
            noise_streams=translator.noise_streams,
            equations=equations,
            delays=translator.delays,
            bypasses_upstrokes=choices.bypass_upstroke,
            sampling=choices.sampling,
            stimuli=callbacks.widths if callbacks else {},
        )
        self.stimuli = callbacks.stimuli() if callbacks else None
        return with_surrogates(program, choices, translator.self_pathways(), translator.at_start())

    def member(self, obj: BrianObject, records: dict[str, Expr] | None) -> Member:
        kind, clock = kind_of(obj), obj.clock.name
        if records is not None:
            size = max((len(record.array) for record in records.values()), default=0)
            return monitor_member(obj, kind, size, records)
        scope = obj.variables
        names = declared_variables(obj)
        variables = {name: self.catalogue.load(name, scope, scope.indices) for name in names}
        return Member(obj.name, kind, len(obj), clock, variables)


def monitor_member(monitor: BrianObject, kind: str, size: int, records: dict[str, Expr]) -> Member:
    own = monitor.variables
    dimensions = {name: tuple(own[name].dim._dims) for name in records if name in own}
    indices = monitor.record.copy() if isinstance(monitor, StateMonitor) else None
    return Member(monitor.name, kind, size, monitor.clock.name, records, True, dimensions, indices)


def has_own_variables(obj: BrianObject) -> bool:
    runs_code = isinstance(obj, CodeRunner) and not isinstance(obj, SpikeGeneratorGroup)
    return isinstance(obj, Group) and not runs_code and not isinstance(obj, Subgroup)


def refuse_overlap(selections: Sequence[Selection], complaint: str) -> None:
    for position, first in enumerate(selections):
        for second in selections[:position]:
            shares_array = not set(first.arrays).isdisjoint(second.arrays)
            if shares_array and first.start < second.stop and second.start < first.stop:
                raise ValueError(f"'{first.name}' {complaint}")
