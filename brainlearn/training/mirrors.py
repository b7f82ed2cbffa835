"""The mirrors inside a module, and the values in them that training leaves alone."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from brainlearn.brian.structure_matching import nameless_places
from brainlearn.model.module import Mirror
from brainlearn.program.program import variable_arrays


def mirrors_in(model: nn.Module) -> dict[str, Mirror]:
    return {path: part for path, part in model.named_modules() if isinstance(part, Mirror)}


def fixed_values(model: nn.Module) -> dict[str, str]:
    """A digest of each thing that decides what the mirrors do, and is neither trained nor input."""
    digests = {}
    for path, mirror in mirrors_in(model).items():
        places = nameless_places(mirror.origin.structure)
        for array, aspect, values in _fixed_arrays(mirror):
            # The owner's place stands for its name, as automatic ones change from build to build.
            owner, name = mirror.origin.place_of(array)
            content = f"{places.get(owner)}.{name}{aspect}".encode()
            content += np.asarray(values, "<f8").tobytes()
            label = f"{path}:{array}{aspect}".removeprefix(":")
            digests[label] = hashlib.sha256(content).hexdigest()[:16]
    return digests


def _fixed_arrays(mirror: Mirror) -> Iterator[tuple[str, str, Any]]:
    program = mirror.program
    live = [value.selection for value in mirror.trained]
    live += [given.selection for given in program.inputs]
    monitors = {member.name for member in program.members.values() if member.monitor}
    used = [name for name in mirror.origin.constants if name.partition(".")[0] not in monitors]
    for name in [*variable_arrays(program.members.values()), *used]:
        values = program.values[name].astype(float)
        for selection in live:
            if name in selection.arrays:
                values[selection.start : selection.stop] = 0
        yield name, "", values
    for train in program.spike_trains:
        yield train.array.name, "", train.numbers
    for value in mirror.trained:
        name, first = value.selection.arrays[0], value.selection.start
        yield name, f"[{first}:].bits", value.grid
        if value.mask is not None:
            frozen = value.origin.masked_fill(value.mask, math.inf).cpu()
            yield name, f"[{first}:].masked", frozen


def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Those of our values that have no equal among theirs."""
    mine, other = Counter(ours.values()), Counter(theirs.values())
    return [name for name, digest in ours.items() if mine[digest] > other[digest]]
