"""Write trained values into a network: all of them, or none."""

import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from brian2 import BrianObject, Group, TimedArray
from brian2.codegen.statements import Statement
from brian2.core.functions import Function
from brian2.core.variables import ArrayVariable
from brian2.parsing.rendering import NumpyNodeRenderer
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.read import Catalogue, RunnerCode, random_kind, set_drive, written_statements
from brainlearn.brian.sync.origin import Counterpart
from brainlearn.ir import Name, Selection


def write_values(network: Counterpart, entries: Sequence[tuple[Selection, np.ndarray]]) -> None:
    """``entries`` has the model's selections with their SI values."""
    catalogue = network.reading.catalogue
    staged: dict[Name, np.ndarray] = {}
    constants, parts = {}, []
    for ours, values in entries:
        if not np.isfinite(values).all():
            raise ValueError(f"some values of '{ours.name}' are not finite, so nothing was synced")
        theirs = network.selection(ours)
        for name in theirs.arrays:
            whole = staged.setdefault(name, catalogue.values[name].astype(float))
            whole[theirs.start : theirs.stop] = values
            if name in catalogue.externals:
                constants[name] = network.origin.constants[ours.arrays[0]]
            else:
                parts.append((name, slice(theirs.start, theirs.stop)))
    _refuse_nan(network, staged)

    shared: dict[int, Any] = {}
    for name, constant in constants.items():
        value = shared.setdefault(id(constant), constant.for_brian(staged[name]))
        external = catalogue.externals[name]
        for holder in (external.holder, catalogue.objects.get(external.group, external.holder)):
            for each in (holder, *vars(holder).get("_pathways", ())):
                hide_entries(each, {external.name: value})
    for name, part in parts:
        catalogue.variables[name].get_value()[part] = staged[name][part]
    for name in staged.keys() & {*catalogue.drives}:
        set_drive(catalogue.objects[name.owner], name.variable, float(staged[name][0]))
    for name in staged.keys() - constants.keys() - {*catalogue.drives}:
        owner = catalogue.objects[name.owner]
        # Which of the two restores a pathway's delays depends on Brian2's version.
        for each in {owner, catalogue.objects[getattr(owner, "synapses", owner).name]}:
            _RestoreWatch.on(each).remember(name, catalogue.variables[name])


class _Overlay(ChainMap[str, Any]):
    """Synced constants in front of the user's own namespace, which keeps all its other entries."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.maps[name not in self.maps[0]][name] = value

    def __delitem__(self, name: str) -> None:
        del self.maps[name not in self.maps[0]][name]


def hide_entries(obj: BrianObject, constants: Mapping[str, Any]) -> None:
    """Give an object its own values of some constants. Others may share its dictionary."""
    if not isinstance(obj.namespace, _Overlay):
        obj.namespace = _Overlay({}, {} if obj.namespace is None else obj.namespace)
    obj.namespace = _Overlay({**obj.namespace.maps[0], **constants}, obj.namespace.maps[1])


class _RestoreWatch:
    """Warns when a snapshot undoes an object's sync."""

    def __init__(self, owner: Group) -> None:
        self._owner = owner
        self._synced: dict[str, tuple[ArrayVariable, np.ndarray]] = {}

    @classmethod
    def on(cls, owner: Group) -> "_RestoreWatch":
        return vars(owner).setdefault("_restore_from_full_state", cls(owner))

    def remember(self, name: str, variable: ArrayVariable) -> None:
        self._synced[name] = variable, np.array(variable.get_value())

    def _intact(self) -> set[str]:
        pairs = self._synced.items()
        return {name for name, (now, then) in pairs if np.array_equal(now.get_value(), then)}

    def __call__(self, state: Any) -> None:
        before = self._intact()
        type(self._owner)._restore_from_full_state(self._owner, state)
        if undone := sorted(before - self._intact()):
            warnings.warn(
                f"restore has replaced the trained {undone} with other values. To keep them, call "
                "model.to_brian(net) again, and store() after it.",
                stacklevel=3,
            )


def _refuse_nan(network: Counterpart, staged: dict[Name, np.ndarray]) -> None:
    """The mirror takes the limit at a 0/0, as with equal time constants, and Brian2 does not."""
    catalogue = network.reading.catalogue
    for code in network.reading.codes:
        if code.runner.template not in ("stateupdate", "synapses"):
            continue
        statements = written_statements(code, network.namespace)
        # Only a quotient or a function can make a NaN out of finite values.
        used = set().union(
            *(get_identifiers(str(s.expr)) for s in statements if set(str(s.expr)) & set("/(*"))
        )
        arrays = {name: _array_name(code, name, catalogue) for name in used & {*code.variables}}
        culprits = sorted({array for array in arrays.values() if array in staged})
        if not culprits:
            continue
        # Other code will fill these, as it does a summed variable, before they divide anything.
        own = {statement.var for statement in statements}
        given = catalogue.written & {array for name, array in arrays.items() if name not in own}
        filled = {name: catalogue.values[name] + (catalogue.values[name] == 0) for name in given}
        if not (broken := _not_finite(code, statements, catalogue, filled | staged)):
            continue
        # Code may never run in the present state. So it counts only if other values are fine: the
        # earlier ones or, in an integration, any near.
        near = {name: staged[name] * (1.001 + k / 1e3) + 1e-30 for k, name in enumerate(culprits)}
        others = [{}, near] if hasattr(code.runner, "method_choice") else [{}]
        if not all(_not_finite(code, statements, catalogue, filled | other) for other in others):
            raise ValueError(
                f"with the trained values of {culprits}, Brian2 would turn '{broken}' of "
                f"'{code.runner.group.name}' into NaN, so nothing was synced. Its formula divides "
                "by zero, as method='exact' does with equal time constants: keep them apart with "
                "bounds, or use another method."
            )


def _array_name(code: RunnerCode, name: str, catalogue: Catalogue) -> Name:
    variable = code.variables[name]
    if isinstance(variable, ArrayVariable):
        return catalogue.name_of(variable)
    return Name(code.runner.group.name, name)


def _not_finite(
    code: RunnerCode,
    statements: Sequence[Statement],
    catalogue: Catalogue,
    staged: Mapping[Name, np.ndarray],
) -> str | None:
    """Run Brian2's own statements once on copies. Returns a variable that stops being finite."""

    def value_of(name: str) -> Any:
        variable, array = code.variables[name], _array_name(code, name, catalogue)
        if isinstance(variable, TimedArray):
            return lambda *args: np.float64(variable.values.flat[0])
        if isinstance(variable, Function):
            if random_kind(variable):
                return lambda *args: np.float64(0.5)
            try:
                return variable.implementations["numpy"].get_code(code.runner.group)
            except KeyError:  # Brian2 takes the Python function then, too
                return variable.pyfunc
        if not isinstance(variable, ArrayVariable):
            return staged[array][0] if array in staged else np.asarray(variable.value)[()]
        values, index = staged.get(array, catalogue.values[array]), code.indices[name]
        if variable.scalar or index in ("_idx", "0"):
            return values
        return values[value_of(index)]

    known: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for statement in statements:
            text = str(statement.expr)
            if statement.inplace:
                text = f"{statement.var} {statement.op[:-1]} ({text})"
            for name in get_identifiers(text) & {*code.variables} - {*known}:
                known[name] = value_of(name)
                if not callable(known[name]) and np.isnan(known[name]).any():
                    return None
            source = NumpyNodeRenderer().render_expr(text)
            known[statement.var] = eval(source, {"logical_not": np.logical_not}, known)
            stored = isinstance(code.variables.get(statement.var), ArrayVariable)
            if stored and not np.isfinite(known[statement.var]).all():
                return statement.var
    return None
