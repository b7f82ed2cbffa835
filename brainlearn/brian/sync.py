"""Write trained values into a network: all of them, or none."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from brian2 import Network, TimedArray
from brian2.core.functions import Function
from brian2.core.magic import MagicNetwork
from brian2.core.variables import ArrayVariable
from brian2.parsing.rendering import NumpyNodeRenderer
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.blocks import Block
from brainlearn.brian.calls import random_kind
from brainlearn.brian.catalogue import Catalogue
from brainlearn.brian.replay import written_statements
from brainlearn.brian.sync_origin import Counterpart
from brainlearn.program.program import Selection


def write_values(network: Counterpart, entries: Sequence[tuple[Selection, np.ndarray]]) -> None:
    """``entries`` has the model's selections with their SI values."""
    catalogue = network.reading.catalogue
    staged: dict[str, np.ndarray] = {}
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
            # Groups share the user's own dictionary, which must stay as it is.
            for each in (holder, *vars(holder).get("_pathways", ())):
                each.namespace = {**(each.namespace or {}), external.name: value}
    for name, part in parts:
        catalogue.variables[name].get_value()[part] = staged[name][part]
        _update_snapshots(catalogue, name, part, network.reading.now)
    for name in staged.keys() - constants.keys():
        owner, _, variable = name.partition(".")
        _RestoreWatch.on(catalogue.objects[owner]).synced[variable] = staged[name]


class _RestoreWatch:
    """Warns if a snapshot that is out of reach, as one in a file is, undoes an object's sync."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.synced: dict[str, np.ndarray] = {}

    @classmethod
    def on(cls, owner: Any) -> "_RestoreWatch":
        return vars(owner).setdefault("_restore_from_full_state", cls(owner))

    def _intact(self) -> set[str]:
        now = {name: self._owner.variables[name].get_value() for name in self.synced}
        return {name for name in now if np.array_equal(now[name], self.synced[name])}

    def __call__(self, state: Any) -> None:
        before = self._intact()
        type(self._owner)._restore_from_full_state(self._owner, state)
        if undone := sorted(before - self._intact()):
            warnings.warn(
                f"restore has replaced the trained {undone} of '{self._owner.name}' with values "
                "from before they were synced. Call model.to_brian(net) again.",
                stacklevel=4,
            )


def _update_snapshots(catalogue: Catalogue, name: str, part: slice, now: float) -> None:
    """Put the new values into what ``store`` has kept, so that ``restore`` does not undo them."""
    variable, owner = catalogue.variables[name], catalogue.objects[name.partition(".")[0]]
    for reference in list(Network.__instances__()):
        net = reference()
        for label, state in getattr(net, "_stored_state", {}).items():
            ours = owner._network == net.id if isinstance(net, MagicNetwork) else False
            if not (ours or any(obj is owner for obj in net.sorted_objects)):
                continue
            kept = state.get(owner.name, {}).get(variable.name, [None])[0]
            if np.shape(kept) != catalogue.values[name].shape:
                continue
            if name in catalogue.written and state["0_t"] > now:
                warnings.warn(
                    f"restoring '{label}' will bring back '{name}' as it was at "
                    f"{state['0_t']:g} s in a run from before training",
                    stacklevel=4,
                )
            else:
                kept[part] = variable.get_value()[part]


def _refuse_nan(network: Counterpart, staged: dict[str, np.ndarray]) -> None:
    """The mirror takes the limit at a 0/0, as with equal time constants, and Brian2 does not."""
    catalogue = network.reading.catalogue
    for block in network.reading.blocks:
        if block.runner.template not in ("stateupdate", "synapses"):
            continue
        statements = written_statements(block, network.namespace)
        # Only a quotient or a function can make a NaN out of finite values.
        used = set().union(
            *(get_identifiers(str(s.expr)) for s in statements if set(str(s.expr)) & set("/(*"))
        )
        arrays = {name: _array_name(block, name, catalogue) for name in used & {*block.variables}}
        culprits = sorted({array for array in arrays.values() if array in staged})
        if not culprits:
            continue
        # Other code will fill these, as it does a summed variable, before they divide anything.
        own = {statement.var for statement in statements}
        given = catalogue.written & {array for name, array in arrays.items() if name not in own}
        filled = {name: catalogue.values[name] + (catalogue.values[name] == 0) for name in given}
        if not (broken := _not_finite(block, statements, catalogue, filled | staged)):
            continue
        # Code may never run in the present state. So it counts only if other values are fine: the
        # earlier ones or, in an integration, any near.
        near = {name: staged[name] * (1.001 + k / 1e3) + 1e-30 for k, name in enumerate(culprits)}
        others = [{}, near] if hasattr(block.runner, "method_choice") else [{}]
        if not all(_not_finite(block, statements, catalogue, filled | other) for other in others):
            raise ValueError(
                f"with the trained values of {culprits}, Brian2 would turn '{broken}' of "
                f"'{block.runner.group.name}' into NaN, so nothing was synced. Its formula divides "
                "by zero, as method='exact' does with equal time constants: keep them apart with "
                "bounds, or use another method."
            )


def _array_name(block: Block, name: str, catalogue: Catalogue) -> str:
    variable = block.variables[name]
    if isinstance(variable, ArrayVariable):
        return catalogue.name_of(variable)
    return f"{block.runner.group.name}.{name}"


def _not_finite(
    block: Block, statements: Sequence[Any], catalogue: Catalogue, staged: Mapping[str, np.ndarray]
) -> str | None:
    """Run Brian2's own statements once on copies. Returns a variable that stops being finite."""

    def value_of(name: str) -> Any:
        variable, array = block.variables[name], _array_name(block, name, catalogue)
        if isinstance(variable, TimedArray):
            return lambda *args: np.float64(variable.values.flat[0])
        if isinstance(variable, Function):
            if random_kind(variable):
                return lambda *args: np.float64(0.5)
            try:
                return variable.implementations["numpy"].get_code(block.runner.group)
            except KeyError:  # Brian2 takes the Python function then, too
                return variable.pyfunc
        if not isinstance(variable, ArrayVariable):
            return staged[array][0] if array in staged else np.asarray(variable.value)[()]
        values, index = staged.get(array, catalogue.values[array]), block.indices[name]
        if variable.scalar or index in ("_idx", "0"):
            return values
        return values[value_of(index)]

    known: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for statement in statements:
            text = str(statement.expr)
            if statement.inplace:
                text = f"{statement.var} {statement.op[:-1]} ({text})"
            for name in get_identifiers(text) & {*block.variables} - {*known}:
                known[name] = value_of(name)
                if not callable(known[name]) and np.isnan(known[name]).any():
                    return None
            code = NumpyNodeRenderer().render_expr(text)
            known[statement.var] = eval(code, {"logical_not": np.logical_not}, known)
            stored = isinstance(block.variables.get(statement.var), ArrayVariable)
            if stored and not np.isfinite(known[statement.var]).all():
                return statement.var
    return None
