"""Turn a network's callbacks into operations."""

import math
from functools import partial

import numpy as np
from brian2 import BrianObject

from brainlearn.brian.python import Callbacks, Scope, Stimuli, Tables
from brainlearn.brian.read.catalogue import Catalogue, clock_of
from brainlearn.errors import UnsupportedError
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    apply,
    convert,
    row_count,
)
from brainlearn.tracing import DRAWN, Lowering


class CallbackReader:
    """Tells the catalogue which variables they write, so make it before any array is asked for.

    ``widths`` has the size of a row of each table that a call must be given.
    """

    def __init__(self, catalogue: Catalogue, chosen: frozenset[Name], now: float) -> None:
        self._catalogue = catalogue
        written = (catalogue.variables[name] for name in catalogue.written)
        self._scope = scope = Scope([*catalogue.objects.values()], catalogue.clock, written, now)
        self._chosen = scope.keys_of(map(catalogue.variables.get, chosen))
        self._found = Callbacks(scope)
        self._plan = self._found.plan(self._chosen)
        targets = self._found.traced_writes.union(*self._plan.targets.values())
        catalogue.written |= {catalogue.name_of(scope.variables[key]) for key in sorted(targets)}
        self._tables: dict[tuple[str, int], Tables] = {}
        self.widths: dict[Name, int] = {}

    def stimuli(self) -> Stimuli | None:
        return Stimuli(self._scope, self._plan, self._tables) if self._tables else None

    def operations(self, callback: BrianObject) -> list[Operation]:
        name, found = callback.name, self._found
        if name in found.refusals:
            raise UnsupportedError(found.refusals[name])
        for key in self._chosen & found.frozen[name]:
            raise UnsupportedError(
                f"it needs '{self._scope.label(key)}' as real numbers, so that cannot be trained "
                "or an input. Let Brian2's own code, or another network_operation, apply it."
            )
        if name not in found.traces:
            keys = sorted(self._plan.targets[name])
            return [self._delivery(callback, key, self._array(key)) for key in keys]
        lowering = Lowering(found.traces[name].graph, name, partial(self._load, callback))
        delivery = [self._noise(callback)] if name in found.noise else []
        lowering.assign({self._array(key): own for key, own in found.traces[name].writes.items()})
        self._catalogue.values |= lowering.values
        return delivery + lowering.operations

    def _array(self, key: int) -> Array:
        return self._catalogue.array_of(self._scope.variables[key])

    def _drawn(self, callback: BrianObject) -> Array:
        width = self._found.noise[callback.name].draws.width
        return Array(Name(callback.name, "drawn", Kind.SCRATCH), width, DType.REAL, Role.STATE)

    def _load(self, callback: BrianObject, key: int, index: Expr) -> Expr:
        if key < DRAWN:
            start, _ = self._found.noise[callback.name].draws.windows[key]
            return self._drawn(callback).at(index + start)
        variable = self._scope.variables[key]
        if key in self._scope.times:
            field = "t" if variable.name == "t" else "step"
            return self._catalogue.clock(clock_of(variable)).read(field)
        return self._array(key).at(index)

    def _noise(self, callback: BrianObject) -> Operation:
        drawn = self._drawn(callback)
        self._catalogue.values[drawn.name] = np.zeros(len(drawn))
        return self._delivery(callback, DRAWN, drawn)

    def _delivery(self, callback: BrianObject, key: int, target: Array) -> Operation:
        clock = self._catalogue.clock(callback.clock)
        dtype = DType.REAL if target.dtype is DType.REAL else DType.WIDE

        def table(part: str, width: int, dtype: DType, row: Expr) -> Expr:
            name = Name(callback.name, f"stimulus_{len(self._tables)}", Kind.CALL, part)
            self.widths[name] = width
            row = apply("clip", row, 0, row_count(name).at(0) - 1)
            place = row * width + (ELEMENT if width > 1 else 0)
            return Array(name, None, dtype, Role.TRIAL).at(place)

        row = table("rows", 1, DType.INT, clock.read("sample"))
        new, added = table("set", len(target), dtype, row), None
        value = apply("where", apply("le", new, math.inf), new, target.at(ELEMENT))
        if key in self._plan.hidden:
            value += (added := table("add", len(target), dtype, row))
        names = row.array.name, new.array.name, added.array.name if added else None
        self._tables[callback.name, key] = Tables(clock.name, *names)
        store = Store(target, ELEMENT, convert(value, target.dtype))
        return Operation(Action.STATEMENTS, callback.name, len(target), (store,))
