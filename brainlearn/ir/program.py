"""The Program: a network as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from brainlearn.ir.clocks import Clock
from brainlearn.ir.dependence import Footprint
from brainlearn.ir.expr import TRUE, ZERO, Array, DType, Expr, Role, loads, offset_of, show
from brainlearn.ir.names import Kind, Name
from brainlearn.ir.windows import Window


@dataclass(frozen=True)
class Store:
    """``array[index] = value`` or, if it ``adds``, ``array[index] += value``."""

    array: Array
    index: Expr
    value: Expr
    adds: bool = False

    @property
    def target(self) -> Expr:
        return self.array.at(self.index)

    @property
    def may_overwrite_another(self) -> bool:
        return not self.adds and offset_of(self.index) is None


class Action(Enum):
    """What an operation does."""

    UPDATE = "update"  # integrates differential equations
    STATEMENTS = "statements"
    THRESHOLD = "threshold"
    EMIT = "emit"  # events that are given, not found
    RESET = "reset"
    QUEUE = "queue"
    PATHWAY = "pathway"
    SUM = "sum"
    RECORD = "record"
    COPY = "copy"


@dataclass(frozen=True)
class Operation:
    """A loop over ``size`` elements, run on the ticks at which ``when`` holds.

    Each element computes all its values and then stores them. No element reads what another one
    writes, unless the operation is ``serial``. Along a synaptic pathway, ``event`` is the load that
    says whether an element is triggered. Elements then run in the order of that load's index, and
    one that is not triggered changes nothing.
    """

    action: Action
    owner: str
    size: int
    stores: tuple[Store, ...]
    when: Expr = TRUE
    event: Expr | None = None

    @property
    def title(self) -> str:
        return f"{self.action.value} of {self.owner}"

    @property
    def expressions(self) -> list[Expr]:
        roots = [part for store in self.stores for part in (store.index, store.value)]
        return roots if self.event is None else [*roots, self.event]

    @property
    def reads(self) -> list[Expr]:
        return loads(self.expressions)

    @property
    def footprint(self) -> Footprint[Array]:
        """Sums must keep Brian2's order, so adding counts as writing."""
        return Footprint.of((load.array for load in self.reads), (s.array for s in self.stores))

    @property
    def serial(self) -> bool:
        """Whether several elements may overwrite one place, each seeing the result of the last."""
        return self.size > 1 and any(store.may_overwrite_another for store in self.stores)

    @property
    def entangled(self) -> bool:
        """Whether it is serial, and comes to an array that it writes by more than one index."""
        places = {*self.reads, *(store.target for store in self.stores)} if self.serial else ()
        return any(
            place.array is store.array and place.index is not store.index
            for store in self.stores
            for place in places
        )

    def rewritten(self, rewrite: Callable[[list[Expr]], list[Expr]]) -> Operation:
        parts = iter(rewrite(self.expressions))
        stores = tuple(replace(old, index=next(parts), value=next(parts)) for old in self.stores)
        return replace(self, stores=stores, event=next(parts, None))

    def __str__(self) -> str:
        header = f"{self.title}: for {self.size} elements" + ", one by one" * self.serial
        if self.when is not TRUE:
            header += f", when {self.when}"
        if self.event is not None:
            header += f", on {self.event}"
        results = [(f"{s.target} {'+=' if s.adds else '='} ", s.value) for s in self.stores]
        return "\n    ".join([header, *show(results)])


def arrays_of(operations: Iterable[Operation]) -> list[Array]:
    """Every array that the operations touch, in order of first use."""
    found: dict[Array, None] = {}
    for operation in operations:
        found.update((load.array, None) for load in loads([operation.when, *operation.expressions]))
        found.update((store.array, None) for store in operation.stores)
    return list(found)


@dataclass(frozen=True)
class Member:
    """A Brian2 object as results see it: each variable is a load over ``size`` elements.

    A monitor has the ``dimensions`` of what it records, and a StateMonitor the ``indices``.
    """

    name: str
    kind: str
    size: int
    clock: str
    variables: dict[str, Expr]
    monitor: bool = False
    dimensions: dict[str, tuple[float, ...]] = field(default_factory=dict, compare=False)
    indices: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def records_events(self) -> bool:
        return "spikes" in self.variables and self.variables["spikes"].dtype is DType.EVENT


def variable_arrays(members: Iterable[Member]) -> list[Name]:
    """The names of the arrays behind groups' and synapses' variables, without monitors' records."""
    groups = (member for member in members if not member.monitor)
    return list({load.array.name: None for group in groups for load in group.variables.values()})


@dataclass(frozen=True)
class Selection:
    """A variable or constant that the user named. It covers ``start:stop`` of each array."""

    name: Name
    arrays: tuple[Name, ...]
    start: int
    stop: int


class InputKind(Enum):
    SPIKES = "spikes"
    TIMED = "timed array"
    VARIABLE = "variable"


@dataclass(frozen=True)
class Input:
    """What one tensor of a call stands for. ``dt`` is the time between its rows."""

    kind: InputKind
    selection: Selection
    dt: float | None = None
    row_shape: tuple[int, ...] = ()


# A TimedArray that is an input starts with the call, and has as many rows as the tensor.
CALL_START = Array(Name("", "start", Kind.CALL, "of the call"), 1, DType.WIDE, Role.SHARED)


def row_count(timed: Name) -> Array:
    return Array(timed.for_its(Kind.CALL, "rows"), 1, DType.INT, Role.SHARED)


@dataclass(frozen=True)
class SpikeTrain:
    """The spikes of a SpikeGeneratorGroup that is not an input. A ``period`` of 0 is none.

    ``overdue`` has a step, and the neurons that fire in it besides.
    """

    array: Array
    steps: np.ndarray
    neurons: np.ndarray
    period: int
    overdue: tuple[int, np.ndarray] = field(default_factory=lambda: (0, np.zeros(0, int)))

    @property
    def numbers(self) -> np.ndarray:
        """All that tells one train from another."""
        return np.r_[self.steps, self.neurons, self.period]


@dataclass(frozen=True)
class Upstroke:
    """What is known of a neuron that sets its own spikes going.

    ``leak`` is the rate at which its voltage relaxes well below the onset. ``accommodation`` is the
    factor by which it resists a lasting input more than a brief one. Its spikes open the
    ``slow_gates``. ``tail`` is a spike's further slope along what synapses add to the distance.
    """

    leak: Expr
    accommodation: float
    slow_gates: tuple[Array, ...]
    tail: Expr = ZERO


@dataclass(frozen=True)
class Threshold:
    """A comparison in a threshold condition, as its surrogate sees it.

    ``distance`` is how far a neuron is past the point at which its spike is decided. With a
    ``drop``, going backward a spike lowers the ``voltage`` by that much, whatever its reset does.
    A spike that ``takes_the_rest`` turns all that is left of a change into a share of itself.
    ``nearness`` is the size of the surrogate's slope, in spikes for each scale.
    """

    distance: Expr
    scale: Expr
    voltage: Array | None = None
    drop: Expr | None = None
    takes_the_rest: bool = False
    upstroke: Upstroke | None = None
    nearness: Expr = ZERO


@dataclass(frozen=True)
class Delays:
    """A pathway whose synapses differ in delay: each one's ``source`` event and its ``age``."""

    window: Window
    source: Expr
    age: Expr


@dataclass(frozen=True)
class Program:
    """Operations in Brian2's schedule order, with everything that they need to run.

    ``values`` holds each array's initial or constant value in SI units, and ``dimensions`` its
    powers of the seven base units. ``noise_streams`` numbers the objects that draw random numbers.
    ``equations`` has the rate of change of each integrated variable. Nothing runs those: defaults
    are derived from them. ``stimuli`` has the width of each table that callbacks fill for a call.
    """

    operations: tuple[Operation, ...]
    clocks: tuple[Clock, ...]
    start_time: float
    values: dict[str, np.ndarray]
    dimensions: dict[str, tuple[float, ...]]
    members: dict[str, Member]
    inputs: tuple[Input, ...] = ()
    spike_trains: tuple[SpikeTrain, ...] = ()
    noise_streams: dict[str, int] = field(default_factory=dict)
    equations: dict[Array, Expr] = field(default_factory=dict)
    thresholds: dict[Name, tuple[Threshold, ...]] = field(default_factory=dict)
    delays: dict[str, Delays] = field(default_factory=dict)
    bypasses_upstrokes: bool = False
    sampling: float = 0
    stimuli: dict[Name, int] = field(default_factory=dict)

    def with_each(self, rewrite: Callable[[Operation], Operation]) -> Program:
        return replace(self, operations=tuple(map(rewrite, self.operations)))

    @property
    def is_random(self) -> bool:
        return bool(self.noise_streams or self.stimuli)

    @property
    def row_sizes(self) -> dict[Name, int]:
        """Of the arrays whose number of rows each call sets."""
        timed = (given for given in self.inputs if given.kind is InputKind.TIMED)
        sizes = {name: math.prod(x.row_shape) for x in timed for name in x.selection.arrays}
        return sizes | self.stimuli

    @property
    def state(self) -> list[Array]:
        return [array for array in arrays_of(self.operations) if array.role is Role.STATE]

    @property
    def records(self) -> list[Array]:
        written = (store.array for operation in self.operations for store in operation.stores)
        return [array for array in written if array.role is Role.SERIES]

    @property
    def records_at_events(self) -> dict[Array, Array]:
        """The record of events for each record that is zero but at those."""
        monitors = [member for member in self.members.values() if member.records_events]
        events = {member.name: member.variables["spikes"].array for member in monitors}
        others = (array for array in self.records if array not in events.values())
        return {array: events[array.name.owner] for array in others if array.name.owner in events}

    def __str__(self) -> str:
        return "\n".join(map(str, self.operations))
