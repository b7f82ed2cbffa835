"""The mirrors inside a module, and the values in them that training leaves alone."""

import hashlib
from collections import Counter

from torch import nn

from brainlearn.model.module import Mirror


def mirrors_in(model: nn.Module) -> dict[str, Mirror]:
    return {path: part for path, part in model.named_modules() if isinstance(part, Mirror)}


def fixed_values(model: nn.Module) -> dict[str, str]:
    """A digest of each variable and constant, less the parts that are trained or inputs."""
    digests = {}
    for path, mirror in mirrors_in(model).items():
        program = mirror.program
        live = [value.selection for value in mirror.trained]
        live += [given.selection for given in program.inputs]
        groups = [member for member in program.members.values() if not member.monitor]
        variables = [load.array.name for group in groups for load in group.variables.values()]
        for name in [*variables, *mirror.origin.constants]:
            values = program.values[name].astype("<f8")
            for selection in live:
                if name in selection.arrays:
                    values[selection.start : selection.stop] = 0
            # The owner's name is left out, as automatic ones change from build to build.
            content = name.rpartition(".")[2].encode() + values.tobytes()
            digests[f"{path}:{name}".removeprefix(":")] = hashlib.sha256(content).hexdigest()[:16]
    return digests


def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Those of our values that have no equal among theirs."""
    mine, other = Counter(ours.values()), Counter(theirs.values())
    return [name for name, digest in ours.items() if mine[digest] > other[digest]]
