"""The mirrors inside a module, and the values in them that training leaves alone."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from brainlearn.brian import nameless_places
from brainlearn.ir import Name, variable_arrays
from brainlearn.model import Mirror

Summary = dict[str, Any]


def mirrors_in(model: nn.Module) -> dict[str, Mirror]:
    return {path: part for path, part in model.named_modules() if isinstance(part, Mirror)}


def fixed_values(model: nn.Module) -> dict[str, Summary]:
    """A summary of each value that decides what the mirrors do, and is not trained or an input."""
    summaries = {}
    for path, mirror in mirrors_in(model).items():
        places = nameless_places(mirror.origin.structure)
        for array, aspect, values in _fixed_arrays(mirror):
            # The owner's place stands for its name, as automatic ones change from build to build.
            owner, name = mirror.origin.place_of(array)
            place = f"{places.get(owner)}.{name}{aspect}".encode()
            label = f"{path}:" * bool(path) + f"{array}{aspect}"
            summaries[label] = _summary(place, np.asarray(values, "<f8"))
    return summaries


def _summary(place: bytes, values: np.ndarray) -> Summary:
    """Processors differ in the last bit of functions such as tanh, which no digest forgives.

    So there are also some random sums of the finite values, which such differences hardly move.
    """
    finite = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    signs = np.random.PCG64(0).random_raw(len(values)).astype("<u8").view("<i2").reshape(-1, 4)
    with np.errstate(all="ignore"):
        was_float32 = (finite == finite.astype(np.float32)).all() and (finite % 1).any()
        size = np.hypot.reduce(finite, initial=0)
        rest = np.nan_to_num(values - finite, nan=1)
    return {
        "digest": _digest(place + values.tobytes()),
        "place": _digest(place + rest.astype("<f8").tobytes()),
        "sums": [float(finite @ (column / 2**15)) for column in signs.T],
        "slack": float(size * (1e-6 if was_float32 else 1e-11)),
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _fixed_arrays(mirror: Mirror) -> Iterator[tuple[Name, str, Any]]:
    program = mirror.program
    live = [value.selection for value in mirror.trained]
    live += [given.selection for given in program.inputs]
    monitors = {member.name for member in program.members.values() if member.monitor}
    used = [name for name in mirror.origin.constants if name.owner not in monitors]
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


def differing(ours: dict[str, Summary], theirs: dict[str, Summary]) -> list[str]:
    """Those of our values that have no equal among theirs."""
    left, names = [*theirs.values()], []
    for name, own in ours.items():
        if equal := next((other for other in left if _agree(own, other)), None):
            left.remove(equal)
        else:
            names.append(name)
    return names


def _agree(own: Summary, other: Summary) -> bool:
    if own["place"] != other.get("place"):
        return own["digest"] == other["digest"]
    return np.allclose(own["sums"], other["sums"], rtol=0, atol=own["slack"])
