"""Pair the parts of two structures, and say where they differ."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from brainlearn.brian.sync.structure import Part, Structure
from brainlearn.ir import Name

_AUTOMATIC = re.compile(
    r"(neurongroup|synapses|poissongroup|poissoninput|spikegeneratorgroup|spatialneuron"
    r"|networkoperation|spikemonitor|eventmonitor|statemonitor|ratemonitor)(_\d+)?(_.*)?|.*_run_regularly(_\d+)?"
)
_FREE = "trained"
Label = Callable[[str, Part], object]


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _hashes_in_context(structure: Structure, label: Label, ordered: bool = False) -> dict[str, str]:
    """A hash of each part with all that surrounds it (by the Weisfeiler-Leman method)."""
    edges: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, part in structure.parts.items():
        for role, other in part.links.items():
            if other in structure.parts:
                edges[name].append((role, other))
                # What watches a part does not change it.
                edges[other] += [] if part.monitor else [(f"{role} of", name)]
    for first, second in structure.order if ordered else ():
        edges[first].append(("before", second))
        edges[second].append(("after", first))
    found = {name: _hash(label(name, part)) for name, part in structure.parts.items()}
    for _ in range(8):
        found = {
            name: _hash((digest, sorted((role, found[other]) for role, other in edges[name])))
            for name, digest in found.items()
        }
    return found


def _traits(name: str, part: Part) -> object:
    return part.kind, sorted(part.traits.items())


def _but_delays(name: str, part: Part) -> object:
    return part.kind, sorted(item for item in part.traits.items() if item[0] != "delays")


def _outline(name: str, part: Part) -> object:
    return part.kind, [part.traits.get(trait) for trait in ("size", "role", "event")]


def with_free_traits(structure: Structure, arrays: Collection[Name]) -> Structure:
    """Delays, and a PoissonInput's numbers, are no part of the structure once they are trained."""
    parts = dict(structure.parts)
    for name in arrays:
        part, trait = parts[name.owner], {"rate": "drive", "weight": "code"}.get(name.variable)
        kept = "".join(part.traits["drive"].partition(" at ")[:2]) if trait == "drive" else ""
        parts[name.owner] = replace(part, traits=part.traits | {trait or "delays": kept + _FREE})
    return replace(structure, parts=parts)


def nameless_places(structure: Structure) -> dict[str, str]:
    """For each part, a hash of what and where it is, which no name or monitor changes."""
    return _hashes_in_context(structure, _traits, ordered=True)


def fingerprint(structure: Structure, trained: list[list[tuple[str, str]]]) -> bytes:
    """A hash that no name or monitor changes. ``trained`` has each entry's (part, detail) pairs."""
    found = nameless_places(structure)
    parts = sorted(found[name] for name, part in structure.parts.items() if not part.monitor)
    entries = [sorted({(found[name], detail) for name, detail in entry}) for entry in trained]
    return bytes.fromhex(_hash((parts, entries)))


@dataclass(frozen=True)
class Pairing:
    """``names`` maps our parts to theirs. Structure could not tell the ``guessed`` ones apart."""

    names: dict[str, str]
    guessed: frozenset[str]


def pair(ours: Structure, theirs: Structure) -> Pairing:
    """Pair by name or, as a rebuilt network has new automatic names, by the closest structure."""
    namesakes = {
        name: name
        for name, part in ours.parts.items()
        if name in theirs.parts and theirs.parts[name].kind == part.kind
    }
    chosen = {name: name for name in namesakes if not _AUTOMATIC.fullmatch(name)}
    if not all(part.monitor or name in namesakes for name, part in ours.parts.items()):
        return _completed(ours, theirs, chosen)
    alike = {
        name: name
        for name in namesakes
        if not ours.parts[name].monitor or ours.parts[name] == theirs.parts[name]
    }
    by_name = _completed(ours, theirs, alike | chosen)
    if not (found := differences(ours, theirs, by_name.names)):
        return by_name
    by_structure = _completed(ours, theirs, chosen)
    closer = len(differences(ours, theirs, by_structure.names)) < len(found)
    return by_structure if closer and not by_structure.guessed else by_name


def _completed(ours: Structure, theirs: Structure, known: Mapping[str, str]) -> Pairing:
    names = dict(known)
    guessed: set[str] = set()
    while ties := _pair_unique(ours, theirs, names):
        guessed.update(name for own, _ in ties for name in own if not ours.parts[name].monitor)
        own, other = ties[0]
        names[min(own, key=_creation_order)] = min(other, key=_creation_order)
    return Pairing(names, frozenset(guessed))


def _creation_order(name: str) -> tuple[int, str]:
    return len(name), name


def _pair_unique(
    ours: Structure, theirs: Structure, names: dict[str, str]
) -> list[tuple[list[str], list[str]]]:
    """Add the pairs that are the only ones of their kind. Returns the groups that still tie."""
    while len(names) < min(len(ours.parts), len(theirs.parts)):
        ties: list[tuple[list[str], list[str]]] = []
        for label, whole in _LEVELS:
            sides = (
                _classes(ours, {name: name for name in names}, label, whole),
                _classes(theirs, {other: name for name, other in names.items()}, label, whole),
            )
            shared = [(own, sides[1][key]) for key, own in sides[0].items() if key in sides[1]]
            if unique := {own[0]: other[0] for own, other in shared if len(own + other) == 2}:
                names |= unique
                break
            ties = ties or shared
        else:
            return ties
    return []


def _classes(
    structure: Structure, paired: Mapping[str, str], label: Label, whole: bool
) -> dict[str, list[str]]:
    """The unpaired parts, by what they look like in the ``whole`` network or on their own."""
    if whole:
        found = _hashes_in_context(
            structure, lambda name, part: paired.get(name) or label(name, part)
        )
    else:
        found = {
            name: _hash((label(name, part), [paired.get(other) for other in part.links.values()]))
            for name, part in structure.parts.items()
            if all(other in paired or other == name for other in part.links.values())
        }
    classes = defaultdict(list)
    for name, digest in found.items():
        # Monitors that differ record different things, so they pair only if they are alike.
        if name not in paired and (label is _traits or not structure.parts[name].monitor):
            classes[digest].append(name)
    return classes


_LEVELS: list[tuple[Label, bool]] = [
    (_traits, True),
    (_but_delays, True),
    (_traits, False),
    (_outline, True),
    (_outline, False),
    (lambda name, part: part.kind, False),
]


def differences(ours: Structure, theirs: Structure, names: Mapping[str, str]) -> list[str]:
    """How the network (``theirs``) differs from the model. Monitors do not count."""
    found = []
    for name, part in ours.parts.items():
        if part.monitor:
            continue
        if name not in names:
            found.append(f"the network has nothing like the model's {part.kind} '{name}'")
            continue
        other = theirs.parts[names[name]]
        for trait in part.traits | other.traits:
            own, their = part.traits.get(trait, "none"), other.traits.get(trait, "none")
            is_free = own.rpartition(" ")[2] == _FREE and their.startswith(own.removesuffix(_FREE))
            if own != their and not is_free:
                own, their = own.partition("#")[0].strip(), their.partition("#")[0].strip()
                detail = f": {own} in the model, {their} in the network" if own != their else ""
                found.append(f"'{names[name]}' differs in its {trait}{detail}")
        for role, linked in part.links.items():
            if linked in names and names[linked] != other.links.get(role):
                found.append(f"the {role} of '{names[name]}' should be '{names[linked]}'")
    paired = set(names.values())
    for name, part in theirs.parts.items():
        if name not in paired and not part.monitor and part.traits["active"] == "True":
            found.append(f"the model has nothing like the network's {part.kind} '{name}'")
    for first, second in sorted(ours.order):
        if (names.get(second), names.get(first)) in theirs.order:
            found.append(
                f"'{names[first]}' runs before '{names[second]}' in the model, but after it in "
                "the network (names break ties in the schedule, so set when or order)"
            )
    return found
