"""What a model remembers of its network, so that it can find its way around another copy."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from brian2 import Network, Quantity, TimedArray, second
from brian2.core.functions import DEFAULT_FUNCTIONS
from brian2.core.variables import VariableView
from brian2.units.fundamentalunits import get_or_create_dimension

from brainlearn.brian.logs import mark_as_used, unremarked_conflicts
from brainlearn.brian.python import Stimuli
from brainlearn.brian.read import Choices, Reading
from brainlearn.brian.rewrite import ExpressionFunction
from brainlearn.brian.sync.matching import differences, fingerprint, pair, with_free_traits
from brainlearn.brian.sync.structure import Structure, describe
from brainlearn.ir import Input, InputKind, Name, Selection


@dataclass(frozen=True)
class Constant:
    """A number or, if it has a ``dt``, a TimedArray from the namespace of ``group``."""

    group: str
    name: str
    values: np.ndarray
    dimensions: tuple[float, ...]
    dt: float | None

    def for_brian(self, values: np.ndarray | None = None) -> Any:
        values = self.values if values is None else values.reshape(self.values.shape)
        if any(self.dimensions):
            values = Quantity(values, dim=get_or_create_dimension(self.dimensions), copy=True)
        elif self.dt is None:
            return values.item()
        return values if self.dt is None else TimedArray(values.copy(), self.dt * second)


@dataclass(frozen=True)
class Origin:
    """``constants`` is by array name, and ``functions`` holds their definitions."""

    structure: Structure
    choices: Choices
    constants: dict[Name, Constant]
    functions: dict[str, tuple[Any, ...]]
    stimuli: Stimuli | None = None

    def namespace(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """``given``, and behind it what each name meant when the network was mirrored."""
        known = {name: ExpressionFunction(*parts) for name, parts in self.functions.items()}
        by_name = {constant.name: constant for constant in self.constants.values()}
        known |= {name: constant.for_brian() for name, constant in by_name.items()}
        # Brian2 skips other things, such as a group that happens to have a constant's name here.
        usable = {
            name: value
            for name, value in given.items()
            if name not in known or np.isscalar(value) or _is_like(value, known[name])
        }
        return ChainMap(usable, known)

    def place_of(self, array: Name) -> tuple[str, str]:
        """The part that has an array, and the array's name there."""
        if array in self.constants:
            return self.constants[array].group, self.constants[array].name
        return array.owner, array.variable

    def fingerprint(self, trained: Iterable[Selection]) -> bytes:
        entries = [
            [
                (owner, f"{name}[{selection.start}:{selection.stop}]")
                for owner, name in map(self.place_of, selection.arrays)
                if owner in self.structure.parts
            ]
            for selection in trained
        ]
        return fingerprint(self.structure, entries)


def _is_like(value: Any, known: Any) -> bool:
    return hasattr(value, "_arg_units") if callable(known) else getattr(value, "shape", 1) == ()


def origin_of(reading: Reading, choices: Choices) -> Origin:
    mark_as_used(reading.objects)
    structure = describe(reading.objects, reading.codes, reading.catalogue)
    free = [*choices.longest_delays, *choices.changing.intersection(reading.catalogue.drives)]
    constants = {}
    for array, external in reading.catalogue.externals.items():
        timed = isinstance(external.value, TimedArray)
        constants[array] = Constant(
            external.group,
            external.name,
            np.array(external.value.values if timed else external.value.value),
            reading.catalogue.dimensions[array],
            external.value.dt if timed else None,
        )
    functions = {
        name: function._definition
        for code in reading.codes
        for name, function in code.variables.items()
        if isinstance(function, ExpressionFunction) and name not in DEFAULT_FUNCTIONS
    }
    structure = with_free_traits(structure, free)
    return Origin(structure, choices, constants, functions, reading.stimuli)


def array_name(view: VariableView) -> Name:
    """The name of a variable such as ``S.w`` or ``G[2:5].v``, as a selection has it."""
    if not isinstance(view, VariableView):
        raise TypeError(f"expected a variable such as S.w or a name such as 'tau', not {view!r}")
    index = view.index_var
    if getattr(index, "name", None) != "_sub_idx":
        owner = view.group_name if view.name == "delay" else view.variable.owner.name
        return Name(owner, view.name if view.name == "delay" else view.variable.name)
    first, last = index.get_value()[[0, -1]]
    return Name(view.variable.owner.name, f"{view.name}[{first}:{last + 1}]")


class Counterpart:
    """A network as seen from a model: where each of the model's parts and arrays is in it."""

    def __init__(self, origin: Origin, net: Network, namespace: Mapping[str, Any]) -> None:
        self.origin, self.namespace = origin, origin.namespace(namespace)
        with unremarked_conflicts():
            self.reading = Reading(net, self.namespace)
        self.reading.refuse_unsupported()
        mark_as_used(self.reading.objects)
        catalogue = self.reading.catalogue
        self.structure = describe(self.reading.objects, self.reading.codes, catalogue)
        pairing = pair(origin.structure, self.structure)
        self.names, self._guessed = pairing.names, pairing.guessed
        self.differences = differences(origin.structure, self.structure, self.names)

    def require_same_structure(self, selections: Iterable[Selection]) -> None:
        if self.differences:
            lines = ["the network does not have the model's structure, so nothing was synced:"]
            raise ValueError("\n- ".join(lines + self.differences))
        owners = {self.origin.place_of(name)[0] for each in selections for name in each.arrays}
        if unsure := sorted(owners & self._guessed):
            raise ValueError(
                f"the network has new names, and its structure does not show which objects are "
                f"the model's {unsure}, so nothing was synced. Create them with name=..."
            )

    def arrays(self, array: Name) -> list[Name]:
        """The network's arrays for one of the model's. A constant has one for each holder."""
        owner, name = self.origin.place_of(array)
        catalogue, owner = self.reading.catalogue, self.names.get(owner, "")
        if array in self.origin.constants:
            externals = catalogue.externals.items()
            return [full for full, known in externals if (known.group, known.name) == (owner, name)]
        if Name(owner, name) in catalogue.drives:
            return [Name(owner, name)]
        variable = getattr(catalogue.objects.get(owner), "variables", {}).get(name)
        return [catalogue.name_of(variable)] if hasattr(variable, "device") else []

    def selection(self, ours: Selection) -> Selection:
        """The same values under the network's names."""
        arrays = tuple(dict.fromkeys(name for own in ours.arrays for name in self.arrays(own)))
        values = self.reading.catalogue.values
        if not arrays or any(len(values[name]) < ours.stop for name in arrays):
            raise ValueError(f"the network has no '{ours.name}' of the size that the model has")
        for name in arrays:  # a whole number that is chosen need not stay one
            if name in self.reading.catalogue.externals:
                values[name] = values[name].astype(float)
        owner = self.names.get(ours.name.owner, ours.name.owner)
        name = Name(owner, ours.name.variable, ours.name.kind)
        return replace(ours, name=name, arrays=arrays)

    def values(self, theirs: Selection) -> np.ndarray:
        """The present SI values of a selection of the network's."""
        return self.reading.catalogue.common_values(theirs.name, theirs.arrays)[
            theirs.start : theirs.stop
        ]

    def input(self, ours: Input) -> Input:
        """The same input under the network's names."""
        if ours.kind is not InputKind.SPIKES:
            size = 0 if ours.kind is InputKind.TIMED else ours.selection.stop
            found = self.selection(replace(ours.selection, stop=size))
            theirs = replace(ours, selection=replace(found, stop=ours.selection.stop))
            if ours.kind is InputKind.TIMED:
                timed = self.reading.catalogue.externals[found.arrays[0]].value
                theirs = replace(theirs, dt=timed.dt, row_shape=timed.values.shape[1:])
        elif ours.selection.name not in self.names:
            raise ValueError(f"the network has nothing like the input '{ours.selection.name}'")
        else:
            (theirs,) = self.reading.inputs([self.names[ours.selection.name]])
        if (theirs.row_shape, theirs.dt) != (ours.row_shape, ours.dt):
            raise ValueError(f"the input '{theirs.selection.name}' has another size or dt here")
        return theirs

    def choices(self) -> Choices:
        ours, names = self.origin.choices, self.names
        return replace(
            ours,
            surrogates={names.get(name, name): each for name, each in ours.surrogates.items()},
            detached=frozenset(names.get(name, name) for name in ours.detached),
            changing=frozenset(name for own in ours.changing for name in self.arrays(own)),
            longest_delays={
                self.arrays(name)[0]: longest for name, longest in ours.longest_delays.items()
            },
        )
