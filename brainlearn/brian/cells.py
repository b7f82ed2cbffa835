"""Copy a single neuron into a group whose members can differ in some of its values."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from brian2 import Equations, Expression, NeuronGroup, SpatialNeuron, Subgroup, get_dimensions
from brian2.equations.equations import DIFFERENTIAL_EQUATION, PARAMETER, SingleEquation
from brian2.utils.stringtools import get_identifiers, word_substitute

from brainlearn.brian.logs import mark_as_used
from brainlearn.errors import UnsupportedError

_SHAPE = "diameter", "length", "distance", "volume", "r_length_1", "r_length_2"
_UPDATERS = "state_updater", "diffusion_state_updater"

_ALONE = {"i": "0", "N": "1"}  # which each copy of a lone neuron must go on seeing


def check_single_cell(cell: Any) -> None:
    """Refuse a group that does more than its equations, events and resets say."""
    if not isinstance(cell, NeuronGroup):
        raise TypeError(f"expected a NeuronGroup of one neuron, not {type(cell).__name__}")
    if len(cell) != 1 and not isinstance(cell, SpatialNeuron):
        raise ValueError(f"expected a NeuronGroup of one neuron, and '{cell.name}' has {len(cell)}")
    own = [
        cell.state_updater,
        cell.subexpression_updater,
        vars(cell).get("diffusion_state_updater"),
    ]
    own += [*cell.thresholder.values(), *cell.resetter.values()]
    extras = [obj.name for obj in cell.contained_objects if not any(obj is each for each in own)]
    extras += [name for name, each in cell.user_equations.items() if "linked" in each.flags]
    if extras:
        raise UnsupportedError(
            f"'{cell.name}' cannot be copied with {extras}. Write what run_regularly or a linked "
            "variable does into its equations."
        )


def is_integrated(cell: NeuronGroup, name: str) -> bool:
    if name == "v" and isinstance(cell, SpatialNeuron):
        return True
    return name in cell.equations and cell.equations[name].type == DIFFERENTIAL_EQUATION


def stored_names(cell: NeuronGroup) -> set[str]:
    return cell.equations.diff_eq_names | cell.equations.parameter_names


def names_used_by(cell: NeuronGroup) -> set[str]:
    """The identifiers in the cell's equations, conditions and resets."""
    texts = [*cell.events.values(), *cell.event_codes.values(), cell._refractory]
    texts.append(getattr(cell.subexpression_updater, "abstract_code", None))
    found = (get_identifiers(text) for text in texts if isinstance(text, str))
    return set(cell.user_equations.identifiers).union(cell.user_equations.names, *found)


def _events_matter(cell: NeuronGroup) -> bool:
    """A threshold that only counts spikes changes no value, and would cost time."""
    held = any("unless refractory" in each.flags for each in cell.user_equations.values())
    read = {"lastspike", "not_refractory"} & cell.user_equations.identifiers
    return bool(cell.event_codes or held or read)


def copies_of(
    cell: NeuronGroup,
    count: int,
    constants: Mapping[str, Any],
    inputs: Mapping[str, Any],
    namespace: Mapping[str, Any],
    with_spikes: bool = False,
) -> NeuronGroup:
    """``count`` neurons like ``cell``, under its name and in its state, at time 0.

    The names in ``constants`` and ``inputs`` become variables of each neuron, with the units of the
    values that they map to. ``namespace`` adds to the cell's own. A threshold that changes no
    value is kept only ``with_spikes``.
    """
    equations = dict(cell.user_equations.items())

    def declare(values: Mapping[str, Any], flags: Iterable[str]) -> None:
        for name, value in values.items():
            equations[name] = SingleEquation(
                PARAMETER, name, get_dimensions(value), flags=list(flags)
            )

    declare({k: v for k, v in constants.items() if not is_integrated(cell, k)}, ["constant"])
    declare(inputs, [])
    return _like(cell, partial(NeuronGroup, count), equations, namespace, with_spikes, _ALONE)


def copy_with_dendrites(
    cell: SpatialNeuron, inputs: Mapping[str, Any], namespace: Mapping[str, Any]
) -> SpatialNeuron:
    """As `copies_of`, but one, whose trials can differ instead."""
    bare = SpatialNeuron(cell.morphology, "Im = 0*amp/meter**2 : amp/meter**2")
    mark_as_used([bare])
    added = bare.user_equations.names - {"Im"}  # by Brian2, which would add them again
    equations = {name: each for name, each in cell.user_equations.items() if name not in added}
    for name, value in inputs.items():
        equations[name] = SingleEquation(PARAMETER, name, get_dimensions(value))
    copy = _like(cell, partial(SpatialNeuron, cell.morphology), equations, namespace, False, {})
    if (held := cell.subexpression_updater) is not None:  # which the equations no longer show
        lines = held.abstract_code.splitlines()
        if kept := [line for line in lines if line.partition("=")[0].strip() not in inputs]:
            copy.run_regularly("\n".join(kept), when=held.when, order=held.order)
    return copy


def _like(
    cell: NeuronGroup,
    make: Callable[..., Any],
    equations: Mapping[str, SingleEquation],
    namespace: Mapping[str, Any],
    with_spikes: bool,
    words: Mapping[str, str],
) -> Any:
    def reworded(code: Any) -> Any:
        return word_substitute(code, words) if isinstance(code, str) else code

    def rewritten(old: SingleEquation) -> SingleEquation:
        expression = old.expr and Expression(reworded(old.expr.code))
        return SingleEquation(old.type, old.varname, old.dim, old.var_type, expression, old.flags)

    mark_as_used([cell])
    own = {k: v for k, v in (cell.namespace or {}).items() if k not in equations}
    events = {event: reworded(text) for event, text in cell.events.items()}
    events = events if with_spikes or _events_matter(cell) else {}
    group = make(
        Equations(list(map(rewritten, equations.values()))),
        method=cell.state_updater.method_choice,
        method_options=cell.state_updater.method_options,
        threshold=events.get("spike"),
        reset=reworded(cell.event_codes.get("spike")),
        refractory=reworded(cell._refractory) if events else False,
        events={event: text for event, text in events.items() if event != "spike"},
        namespace=own | dict(namespace),
        dt=cell.clock.dt,
        order=cell.order,
        name=cell.name,
    )
    for event, code in cell.event_codes.items():
        if event != "spike":
            group.run_on_event(event, reworded(code))
    pairs = [(vars(group)[kind], vars(cell)[kind]) for kind in _UPDATERS if kind in vars(group)]
    for kind in ("thresholder", "resetter"):
        pairs += [(own, getattr(cell, kind)[event]) for event, own in getattr(group, kind).items()]
    for copy, runner in pairs:
        copy.when, copy.order, copy.active = runner.when, runner.order, runner.active
    for name in stored_names(cell) & stored_names(group):
        group.variables[name].set_value(cell.variables[name].get_value())
    if "lastspike" in group.variables:
        group.lastspike_ = cell.lastspike_[:] - float(cell.clock.t_[:])
    return group


def part_of(cell: NeuronGroup, name: str) -> tuple[slice, str]:
    """For a name such as ``axon.g_na``, the compartments of that sub-tree, and the variable."""
    *path, variable = name.split(".")
    part = cell
    for step in path:
        whole, part = part, None
        if isinstance(cell, SpatialNeuron):
            with suppress(KeyError):  # which Brian2 raises for names such as 'LR' and '12'
                part = getattr(whole, step, None)
        if not isinstance(part, Subgroup):
            raise ValueError(f"'{cell.name}' has no sub-tree '{'.'.join(path)}'{_choices(whole)}")
    if isinstance(cell, SpatialNeuron) and variable in _SHAPE:
        raise ValueError(f"'{variable}' is part of the morphology, which cannot be fitted")
    if path and (variable not in stored_names(cell) or cell.variables[variable].scalar):
        raise ValueError(f"'{variable}' is no variable with a value in each compartment")
    return slice(part.start, part.stop) if path else slice(None), variable


def _choices(part: Any) -> str:
    if "morphology" not in vars(part):
        return ""
    children = part.morphology.children
    names = [children.name(each) or str(k) for k, each in enumerate(children, 1)]
    return f". The choices there are {['main', *names]}"


def compartment_of(cell: SpatialNeuron, site: Any) -> int:
    """``site`` is a number, or one compartment of the cell or of its morphology."""
    if isinstance(site, Subgroup):
        found = [*range(site.start, site.stop)] * (site.source.id == cell.id)
    else:
        found = np.ravel(site.indices[:] if hasattr(site, "indices") else site).tolist()
    if len(found) != 1 or not isinstance(found[0], int) or not 0 <= found[0] < len(cell):
        raise ValueError(
            f"a site is one of the {len(cell)} compartments of '{cell.name}', not {site!r}"
        )
    return found[0]
