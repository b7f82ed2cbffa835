"""Name every value that a network's code can read, and find those that a user refers to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from brian2 import (
    BrianObject,
    Group,
    PoissonGroup,
    PoissonInput,
    Subgroup,
    Synapses,
    TimedArray,
)
from brian2 import Clock as BrianClock
from brian2.core.functions import DEFAULT_CONSTANTS
from brian2.core.namespace import DEFAULT_UNITS
from brian2.core.variables import ArrayVariable, Constant, Variable, VariableView
from brian2.synapses.synapses import SynapticPathway

from brainlearn.brian.python import Trace
from brainlearn.brian.read.drives import drive_variables
from brainlearn.brian.read.effects import footprint_of
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.ir import (
    ELEMENT,
    ZERO,
    Array,
    Clock,
    DType,
    Expr,
    Kind,
    Name,
    Role,
    Selection,
    apply,
    as_expr,
    events_name,
)

_SECOND = (0, 0, 1, 0, 0, 0, 0)


@dataclass(frozen=True)
class External:
    """A constant or TimedArray that ``holder`` finds in a namespace."""

    holder: Group
    name: str
    value: Any

    @property
    def group(self) -> str:
        """The group that a user would say has it, since monitors and subgroups only borrow it."""
        owner = self.holder
        while not hasattr(owner, "target") and hasattr(owner, "source"):
            owner = owner.source
        return owner.name


class Catalogue:
    """The arrays of one network. Brian2 variables are known by identity, not by name."""

    def __init__(self, objects: list[BrianObject], codes: list[RunnerCode]) -> None:
        self.objects, self.codes = {obj.name: obj for obj in objects}, codes
        self.values: dict[str, np.ndarray] = {}
        self.dimensions: dict[str, tuple[float, ...]] = {}
        self.variables: dict[Name, ArrayVariable] = {}
        self.externals: dict[Name, External] = {}
        self.clocks: dict[str, Clock] = {}
        self.per_trial: set[Name] = set()
        self.traces: dict[tuple[Any, ...], Trace] = {}  # of functions, by their arguments' forms
        self.scheduled_clocks = {self.clock(obj.clock).name for obj in objects}
        self._names: dict[int, Name] = {}
        for obj in objects:
            if isinstance(obj, SynapticPathway):
                self._register(obj.variables["delay"], Name(obj.name, "delay", Kind.DELAY))
            for name, each in drive_variables(obj).items() if isinstance(obj, PoissonInput) else ():
                self._register(each, Name(obj.name, name))
        footprints = map(footprint_of, codes)
        self.written = {self.name_of(var) for each in footprints for var in each.writes | each.adds}
        for code in codes:
            for name, value in code.variables.items():
                if _is_external(code, name):
                    self._register_external(External(code.runner.group, name, value))

    def clock(self, clock: BrianClock) -> Clock:
        if clock.name not in self.clocks:
            if "dt" in clock.variables:
                self.clocks[clock.name] = Clock(clock.name, float(clock.dt_))
            else:
                times = np.asarray(clock.variables["times"].get_value())
                self.clocks[clock.name] = Clock(clock.name, None, tuple(times[np.isfinite(times)]))
        return self.clocks[clock.name]

    def name_of(self, variable: ArrayVariable) -> Name:
        if id(variable) not in self._names:
            try:
                owner = variable.owner.name
            except ReferenceError:  # a subgroup that nothing holds any more
                owner = f"subgroup_{len(self._names)}"
            event = event_of(variable)
            self._register(
                variable, events_name(owner, event) if event else Name(owner, variable.name)
            )
        return self._names[id(variable)]

    def _register(self, variable: ArrayVariable, name: Name) -> None:
        if name in self.variables:
            name = Name(name.owner, f"{name.variable}_{len(self._names)}", name.kind, name.note)
        self._names[id(variable)], self.variables[name] = name, variable
        values = np.array(variable.get_value()).reshape(-1)  # a copy: Brian2 may free its own
        if name.kind is Kind.EVENTS:
            fired = values[: values[-1]]
            values = np.zeros(len(values) - 1, dtype=bool)
            values[fired] = True
        self.values[name] = values.astype(float) if values.dtype.kind == "f" else values
        self.dimensions[name] = tuple(variable.dim._dims)

    def _register_external(self, external: External) -> None:
        name, value = Name(external.holder.name, external.name), external.value
        self.externals[name], self.dimensions[name] = external, tuple(value.dim._dims)
        number = value.values if isinstance(value, TimedArray) else value.value
        self.values[name] = np.array(number).reshape(-1)

    def add(self, name: Name, values: np.ndarray, dtype: DType, role: Role = Role.SHARED) -> Array:
        """An array that Brian2 keeps elsewhere, or not at all."""
        self.values[name] = values
        return Array(name, len(values), dtype, role)

    def array(self, name: Name) -> Array:
        values = self.values[name]
        role = Role.TRIAL if name in self.per_trial else Role.SHARED
        role = Role.STATE if name in self.written else role
        if name.kind is Kind.EVENTS:
            return Array(name, len(values), DType.EVENT, Role.STATE)
        if values.dtype.kind == "b":
            dtype = DType.BOOL
        elif values.dtype.kind in "iu":
            # A count that may outgrow int32 is held in float64, which is exact up to 2**53.
            largest = np.abs(values).max(initial=0) if role is Role.SHARED else 0
            if role is not Role.SHARED and name in self.variables:
                largest = np.iinfo(values.dtype).max
            dtype = DType.INT if largest < 2**31 else DType.WIDE
        elif role is Role.STATE and self.dimensions[name] != _SECOND:
            dtype = DType.REAL
        else:
            dtype = DType.WIDE
        return Array(name, len(values), dtype, role)

    def array_of(self, variable: ArrayVariable) -> Array:
        return self.array(self.name_of(variable))

    def sources_of(self, array: Name) -> np.ndarray | None:
        """The presynaptic neuron of each value, if an array has one for each synapse."""
        owner = self.objects.get(array.owner)
        if not isinstance(owner, Synapses) or len(self.values[array]) != len(owner):
            return None
        return self.values[self.name_of(owner.variables["_synaptic_pre"])]

    def index(
        self, name: str, variables: Mapping[str, Variable], indices: Mapping[str, str]
    ) -> Expr:
        """The position at which the running element finds variable ``name``."""
        through = indices[name]
        if through == "0" or variables[name].scalar:
            return ZERO
        if through == "_idx":
            return ELEMENT
        index = self.read(through, variables, indices)
        table, limit = self.array_of(variables[through]), len(self.array_of(variables[name]))
        if table.role is not Role.SHARED:
            return apply("clip", apply("int", index), 0, limit - 1)
        values = self.values[table.name]
        if len(values) and not 0 <= values.min() <= values.max() < limit:
            raise IndexError(f"'{table.name}' points outside the {limit} values of '{name}'")
        return index

    def load(
        self, name: str, variables: Mapping[str, Variable], indices: Mapping[str, str]
    ) -> Expr:
        """The value of a variable that Brian2 stores, for the running element."""
        variable = variables[name]
        if (clock := clock_of(variable)) is not None and variable.name != "dt":
            return self.clock(clock).read("t" if variable.name == "t" else "step")
        return self.array_of(variable).at(self.index(name, variables, indices))

    def read(
        self, name: str, variables: Mapping[str, Variable], indices: Mapping[str, str]
    ) -> Expr:
        """The load or, from a table that only counts, such as ``i``, its index."""
        load = self.load(name, variables, indices)
        if variables[name].read_only and load.array.role is Role.SHARED and load.dtype is DType.INT:
            values = self.values[load.array.name]
            if len(values) and (np.diff(values) == 1).all():
                return load.index + int(values[0])
        return load

    def value(self, code: RunnerCode, name: str) -> Expr:
        """What a name that is no temporary means in a runner."""
        variable = code.variables[name]
        if not isinstance(variable, Constant):
            return self.read(name, code.variables, code.indices)
        if _is_external(code, name):
            return self.array(Name(code.runner.group.name, name)).at(0)
        return as_expr(np.asarray(variable.value).item())

    def select(self, item: Any) -> Selection:
        """Find a variable, constant or TimedArray, given as an object or by name."""
        if isinstance(item, VariableView):
            return self._select_variable(item.variable, item.index_var)
        if isinstance(item, TimedArray):
            names = [name for name, known in self.externals.items() if known.value is item]
            if not names:
                raise ValueError(f"no equation of the network calls the TimedArray '{item.name}'")
            return self._select_externals(Name("", names[0].variable), names)
        if drives := [name for name in self.drives if self._is_drive(name, item)]:
            self.common_values(drives[0], drives)
            return Selection(drives[0], tuple(drives), 0, 1)
        if not isinstance(item, str):
            raise TypeError(
                f"expected a variable such as S.w or a name such as 'exc.tau', not {item!r}"
            )
        owner, _, name = item.rpartition(".")
        obj: BrianObject = self.objects.get(owner)
        if name == "delay" and hasattr(obj, "pre"):
            obj = obj.pre
        scope: Any = getattr(obj, "variables", {})
        if isinstance(scope.get(name), ArrayVariable):
            return self._select_variable(scope[name], scope.get(scope.indices[name]))
        names = [
            full
            for full, known in self.externals.items()
            if known.name == name and owner in ("", known.group)
        ]
        if not names:
            raise KeyError(
                f"the network has no variable or constant '{item}'; it has {self._choices()}"
            )
        return self._select_externals(Name(owner, name), names)

    @property
    def drives(self) -> list[Name]:
        """The rates and the numeric weights of PoissonInputs."""
        return [x for x in self.variables if isinstance(self.objects.get(x.owner), PoissonInput)]

    def _is_drive(self, name: Name, item: Any) -> bool:
        """Inputs that were given one and the same object share it."""
        own = getattr(self.objects[name.owner], name.variable)
        return item == name if isinstance(item, str) else item is own

    def _choices(self) -> list[str]:
        names = {*self.drives, *(known.name for known in self.externals.values())}
        for owner, obj in self.objects.items():
            own = ["delay"] if isinstance(obj, SynapticPathway) else declared_variables(obj)
            names.update(f"{owner}.{name}" for name in own)
        return sorted(names)

    def _select_variable(self, variable: Variable, index: Any) -> Selection:
        if not isinstance(variable, ArrayVariable):
            raise ValueError(f"'{variable.name}' is a subexpression; choose a value that it uses")
        name = self.name_of(variable)
        owner = name.owner
        if owner not in self.objects and not any(
            getattr(obj, "variables", {}).get(key) is variable
            for obj in self.objects.values()
            for key in getattr(obj, "variables", ())
        ):
            raise ValueError(f"'{name}' belongs to '{owner}', which is not in the network")
        if variable.read_only:
            raise ValueError(f"'{name}' is read-only")
        if getattr(index, "name", None) != "_sub_idx":
            return Selection(name, (name,), 0, len(self.values[name]))
        start = int(index.get_value()[0])
        stop = start + index.size
        return Selection(Name(owner, f"{name.variable}[{start}:{stop}]"), (name,), start, stop)

    def common_values(self, label: str, names: Sequence[str]) -> np.ndarray:
        """The values of a constant that several groups have under one name."""
        first = self.values[names[0]]
        if any(not np.array_equal(self.values[name], first) for name in names[1:]):
            raise ValueError(f"'{label}' differs between groups; name one of {[*names]}")
        return first

    def _select_externals(self, label: Name, names: list[Name]) -> Selection:
        first = self.common_values(label, names)
        for name in names:  # a whole number that is chosen need not stay one
            self.values[name] = self.values[name].astype(float)
        return Selection(label, tuple(names), 0, len(first))

    def timed_array(self, code: RunnerCode, name: str) -> Array:
        array = self.array(Name(code.runner.group.name, name))
        size = None if array.role is Role.TRIAL else array.size
        return replace(array, size=size, dtype=DType.REAL)


def declared_variables(obj: BrianObject) -> list[str]:
    """The stored variables of a group's own model, without those that it only borrows."""
    if isinstance(obj, Subgroup):
        return []
    names = {"rates"} if isinstance(obj, PoissonGroup) else set()
    for equations in ("equations", "event_driven"):
        names.update(getattr(vars(obj).get(equations), "names", ()))
    return sorted(name for name in names if isinstance(obj.variables.get(name), ArrayVariable))


def kind_of(obj: BrianObject) -> str:
    """The name of Brian2's own class, even for an object of a user's subclass."""
    return next(cls for cls in type(obj).__mro__ if cls.__module__.startswith("brian2.")).__name__


def parent_of(group: Group) -> Any:
    return group.source if isinstance(group, Subgroup) else group


def event_of(variable: ArrayVariable) -> str | None:
    """The event that a variable holds, if it is one of Brian2's event spaces."""
    found = re.fullmatch(r"_(\w+)space", variable.name)
    return found[1] if found else None


def clock_of(variable: ArrayVariable) -> Any:
    try:
        return variable.owner if hasattr(variable.owner, "set_interval") else None
    except ReferenceError:
        return None


def _is_external(code: RunnerCode, name: str) -> bool:
    return (
        isinstance(code.variables[name], Constant | TimedArray)
        and name not in code.runner.group.variables
        and name not in getattr(code.runner, "variables", ())
        and name not in DEFAULT_CONSTANTS
        and name not in DEFAULT_UNITS
    )
