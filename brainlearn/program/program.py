"""The Program: a network as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from brainlearn.program.clocks import Clock
from brainlearn.program.expr import TRUE, Array, DType, Expr, Role, loads, offset_of, show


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


@dataclass(frozen=True)
class Operation:
    """A loop over ``size`` elements, run on the ticks at which ``when`` holds.

    Each element computes all its values and then stores them. No element reads what another one
    writes, unless the operation is ``serial``. Along a synaptic pathway, ``event`` is the load that
    says whether an element is triggered. Elements then run in the order of that load's index, and
    one that is not triggered changes nothing.
    """

    name: str
    size: int
    stores: tuple[Store, ...]
    when: Expr = TRUE
    event: Expr | None = None

    @property
    def expressions(self) -> list[Expr]:
        roots = [part for store in self.stores for part in (store.index, store.value)]
        return roots if self.event is None else [*roots, self.event]

    @property
    def reads(self) -> list[Expr]:
        return loads(self.expressions)

    @property
    def serial(self) -> bool:
        """Whether several elements may overwrite one place, each seeing the result of the last."""
        return self.size > 1 and any(
            not store.adds and offset_of(store.index) is None for store in self.stores
        )

    def rewritten(self, rewrite: Callable[[list[Expr]], list[Expr]]) -> Operation:
        parts = iter(rewrite(self.expressions))
        stores = tuple(replace(old, index=next(parts), value=next(parts)) for old in self.stores)
        return replace(self, stores=stores, event=next(parts, None))

    def __str__(self) -> str:
        header = f"{self.name}: for {self.size} elements"
        if self.when is not TRUE:
            header += f", when {self.when}"
        if self.event is not None:
            header += f", on {self.event}"
        results = {f"{s.target}{' +' if s.adds else ' '}": s.value for s in self.stores}
        lines = (line.replace("  = ", " = ").replace(" + = ", " += ") for line in show(results))
        return "\n    ".join([header, *lines])


def arrays_of(operations: Iterable[Operation]) -> list[Array]:
    """Every array that the operations touch, in order of first use."""
    found: dict[Array, None] = {}
    for operation in operations:
        found.update((load.array, None) for load in loads([operation.when, *operation.expressions]))
        found.update((store.array, None) for store in operation.stores)
    return list(found)


@dataclass(frozen=True)
class Member:
    """A Brian2 object as results see it: each variable is a load over ``size`` elements."""

    name: str
    kind: str
    size: int
    clock: str
    variables: dict[str, Expr]
    monitor: bool = False

    @property
    def records_events(self) -> bool:
        return "spikes" in self.variables and self.variables["spikes"].dtype is DType.EVENT


def variable_arrays(members: Iterable[Member]) -> list[str]:
    """The names of the arrays behind groups' and synapses' variables, without monitors' records."""
    groups = (member for member in members if not member.monitor)
    return list({load.array.name: None for group in groups for load in group.variables.values()})


@dataclass(frozen=True)
class Selection:
    """A variable or constant that the user named. It covers ``start:stop`` of each array."""

    name: str
    arrays: tuple[str, ...]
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
class Program:
    """Operations in Brian2's schedule order, with everything that they need to run.

    ``values`` holds each array's initial or constant value in SI units, and ``dimensions`` its
    powers of the seven base units. ``tallies`` are the state arrays that every call starts at zero,
    and ``noise_streams`` numbers the objects that draw random numbers. ``equations`` has the rate
    of change of each integrated variable. Nothing runs those: defaults are derived from them.
    """

    operations: tuple[Operation, ...]
    clocks: tuple[Clock, ...]
    start_time: float
    values: dict[str, np.ndarray]
    dimensions: dict[str, tuple[float, ...]]
    members: dict[str, Member]
    inputs: tuple[Input, ...] = ()
    spike_trains: tuple[SpikeTrain, ...] = ()
    tallies: frozenset[str] = frozenset()
    noise_streams: dict[str, int] = field(default_factory=dict)
    equations: dict[Array, Expr] = field(default_factory=dict)

    @property
    def state(self) -> list[Array]:
        return [array for array in arrays_of(self.operations) if array.role is Role.STATE]

    @property
    def records(self) -> list[Array]:
        written = (store.array for operation in self.operations for store in operation.stores)
        return [array for array in written if array.role is Role.SERIES]

    def __str__(self) -> str:
        return "\n".join(map(str, self.operations))
