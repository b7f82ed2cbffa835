"""A network's structure as plain data: what must agree before values move between two copies."""

import ast
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from brian2 import (
    BrianObject,
    CodeRunner,
    PoissonInput,
    Quantity,
    SpatialNeuron,
    Subgroup,
    Synapses,
)
from brian2.core.variables import ArrayVariable, Subexpression
from brian2.groups.neurongroup import Resetter, Thresholder
from brian2.synapses.synapses import SummedVariableUpdater, SynapticPathway
from brian2.utils.stringtools import deindent

from brainlearn.brian.python import MONITORS, root_of, runs_python
from brainlearn.brian.read import (
    Catalogue,
    RunnerCode,
    footprint_of,
    kind_of,
    parent_of,
    whole_steps,
)


@dataclass(frozen=True)
class Part:
    """One Brian2 object. No trait depends on a name; ``links`` maps roles to other parts."""

    kind: str
    traits: dict[str, str]
    links: dict[str, str]
    monitor: bool = False


@dataclass(frozen=True)
class Structure:
    """``order`` has each pair of parts, first then second, whose operations do not commute."""

    parts: dict[str, Part]
    order: frozenset[tuple[str, str]] = field(default_factory=frozenset)


def describe(
    objects: list[BrianObject], codes: list[RunnerCode], catalogue: Catalogue
) -> Structure:
    """The values of variables and constants are no part of the structure, but delays are."""
    parts = {obj.name: _part(obj, catalogue) for obj in objects if not isinstance(obj, Subgroup)}
    return Structure(parts, frozenset(_ordered_pairs(objects, codes)))


def _digest(*arrays: Any) -> str:
    data = (np.asarray(array, "<i8").tobytes() for array in arrays)
    return "#" + hashlib.sha256(b"".join(data)).hexdigest()[:16]


def _code(text: Any) -> str:
    """Code without its comments and layout."""
    if not isinstance(text, str):
        return repr(float(f"{float(text):.12g}")) if isinstance(text, Quantity) else str(text)
    lines = (line.partition("#")[0] for line in deindent(text).splitlines())
    statements = (statement.strip() for line in lines for statement in line.split(";"))
    return "; ".join(ast.unparse(ast.parse(statement)) for statement in statements if statement)


def _sub_trees(cell: SpatialNeuron) -> str:
    """Their names in order, without which an axon's values could go to a dendrite of its size."""
    sections = [cell.morphology]
    for section in sections:
        sections += section.children
    names = [section.children.name(child) for section in sections for child in section.children]
    return _digest([*repr(names).encode()])


def _part(obj: BrianObject, catalogue: Catalogue) -> Part:
    own, clock = vars(obj), catalogue.clock(obj.clock)
    kind = kind_of(obj)
    traits = {"dt": f"{clock.dt:.12g} s" if clock.dt else str([*map(float, clock.times)])}
    traits["active"] = str(obj.active)
    links: dict[str, str] = {}

    def link(role: str, other: Any) -> None:
        links[role] = parent_of(other).name
        if isinstance(other, Subgroup):
            traits[f"part of its {role}"] = f"[{other.start}:{other.stop}]"

    if isinstance(obj, MONITORS):
        link("source", obj.source)
        traits["event"] = own.get("event", "")
        traits["variables"] = str(sorted(own.get("record_variables", ())))
        traits["record"] = _digest(own.get("record", ()))
        traits["slot"] = f"{obj.when} {obj.order}"
        return Part(kind, traits, links, monitor=True)
    if type(obj).run is not BrianObject.run:
        root = root_of(obj)
        return Part(kind, traits | {"role": getattr(root, "__name__", type(root).__name__)}, links)
    if isinstance(obj, CodeRunner) and obj.group.name != obj.name:
        link("group", obj.group)
        return Part(kind, traits | _runner_traits(obj), links)

    traits["size"] = str(len(obj))
    if isinstance(obj, Synapses):
        link("source", obj.source)
        link("target", obj.target)
        ends = (obj.variables[f"_synaptic_{end}"].get_value() for end in ("pre", "post"))
        traits["connectivity"] = _digest(*ends)
    if isinstance(obj, SpatialNeuron):
        traits["branches"] = _digest(obj.flat_morphology.starts, obj.flat_morphology.morph_parent_i)
        traits["sub-trees' names or order"] = _sub_trees(obj)
    for equations in (own.get("equations"), own.get("event_driven")):
        for name, equation in (equations or {}).items():
            expression = "" if equation.expr is None else f" {_code(equation.expr.code)}"
            kinds = (
                sorted(equation.flags),
                equation.var_type,
                [power + 0.0 for power in map(float, equation.dim._dims)],
            )
            traits[f"definition of '{name}'"] = f"{equation.type}{expression} #{kinds}"
            variable = obj.variables.get(name)
            if "linked" in equation.flags and variable is not None:
                link(f"link for '{name}'", variable.owner)
                index = obj.variables.get(obj.variables.indices[name])
                fixed = isinstance(index, ArrayVariable) and index.name.startswith("_")
                places = _digest(index.get_value()) if fixed else ""
                traits[f"link for '{name}'"] = f"{variable.name}{places}"
    if isinstance(rates := obj.variables.get("rates"), Subexpression):
        traits["rates"] = _code(rates.expr)
    if "_refractory" in own:
        traits["refractory period"] = _code(obj._refractory)
    return Part(kind, traits, links)


def _runner_traits(runner: CodeRunner) -> dict[str, str]:
    if isinstance(runner, SynapticPathway):
        delays = np.broadcast_to(runner.variables["delay"].get_value(), len(runner.synapses))
        return {
            "role": f"{runner.prepost} {runner.objname} {runner.event}",
            "code": _code(runner.code),
            "delays": _digest(whole_steps(delays.astype(float), runner.clock.dt_)),
        }
    if isinstance(runner, Thresholder | Resetter):
        codes = runner.group.events if isinstance(runner, Thresholder) else runner.group.event_codes
        return {"role": runner.event, "code": _code(codes[runner.event])}
    if isinstance(runner, SummedVariableUpdater):
        return {"role": runner.target_varname, "code": _code(runner.expression.code)}
    if isinstance(runner, PoissonInput):
        drive = f"{runner.N} at {float(runner.rate)!r} Hz"
        return {"role": runner.target_var, "code": _code(runner.weight), "drive": drive}
    if hasattr(runner, "method_choice"):
        method = runner.method_choice
        return {"method": re.sub(r" at 0x\w+", "", getattr(method, "__name__", str(method)))}
    code = _code(runner.abstract_code)
    # Statements that Brian2 has gathered itself come in no fixed order.
    return {"code": code if type(runner) is CodeRunner else "; ".join(sorted(code.split("; ")))}


def _ordered_pairs(
    objects: list[BrianObject], codes: list[RunnerCode]
) -> Iterator[tuple[str, str]]:
    """A callback may touch anything."""
    acting = (code for code in codes if not isinstance(code.runner, MONITORS))
    footprints = {code.runner.name: footprint_of(code) for code in acting}
    names = (obj.name for obj in objects if obj.name in footprints or runs_python(obj))
    for first, second in combinations(names, 2):
        known = first in footprints and second in footprints
        if not known or footprints[first].conflicts(footprints[second]):
            yield first, second
