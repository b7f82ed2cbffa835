"""What the standalone simulators share: moving a network to their device, and building it."""

import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import Network, Synapses, get_device, prefs, set_device
from brian2.core.variables import ArrayVariable, DynamicArrayVariable
from brian2.synapses.synapses import SynapticPathway

from brainlearn.brian.python import runs_python
from brainlearn.brian.read import queued_events
from brainlearn.errors import UnsupportedError
from brainlearn.host import usable_cores


def move_to_device(net: Network, name: str) -> dict[Any, np.ndarray]:
    """Declare every array on a new device. Returns their values, for the caller to load.

    This changes the network's objects for good, so call it in a forked process only.
    """
    owners: list[Any] = []
    for obj in net.sorted_objects:
        if runs_python(obj):
            raise UnsupportedError(
                f"'{obj.name}' runs Python code, which {name} cannot. Use numpy or cython."
            )
        owners += [obj, obj.clock]
        owners += [vars(obj).get(role) for role in ("group", "source", "target")]
    values = {
        variable: np.array(variable.get_value())
        for owner in owners
        for variable in getattr(owner, "variables", {}).values()
        if isinstance(variable, ArrayVariable)
    }
    set_device(name, build_on_run=False)
    get_device().reinit()
    set_device(name, build_on_run=False)
    device = get_device()
    for variable, array in values.items():
        try:
            variable.owner.name  # noqa: B018
        except ReferenceError:  # a subgroup that nothing holds any more
            variable.owner = net
        variable.device = device
        device.add_array(variable)
        if not isinstance(variable, DynamicArrayVariable):
            device.init_with_zeros(variable, variable.dtype)
        device.array_cache[variable] = array
    device.synapses |= {obj for obj in net.sorted_objects if isinstance(obj, Synapses)}
    return values


def waiting_synapses(net: Network) -> dict[str, list[np.ndarray]]:
    """For each pathway with spikes on their way, the synapses that are due at each coming step."""
    waiting = {}
    for obj in net.sorted_objects:
        if isinstance(obj, SynapticPathway) and obj.active:
            remaining, synapses = queued_events(obj)
            if len(synapses):
                steps = range(remaining.max() + 1)
                waiting[obj.name] = [synapses[remaining == k].astype(np.int32) for k in steps]
    return waiting


def make(simulator: str, folder: Path, *attempts: list[str]) -> None:
    """Run Brian2's makefile with each list of options, until one of them builds."""
    command = shlex.split(prefs.devices.cpp_standalone.make_cmd_unix)
    for given in attempts:
        options = [f"-j{usable_cores()}" if option == "-j" else option for option in given]
        built = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
        if built.returncode == 0:
            return
    raise RuntimeError(f"{simulator} could not compile the network:\n{built.stderr[:3000]}")


def refreshing_macro(cables: Iterable[Any]) -> str:
    """Code objects get their names in ``run``, by when a trial's own lines must have been given."""
    calls = "".join(f" _before_run_{cable.name}();" for cable in cables)
    return f"\n#define BRAINLEARN_REFRESH_CABLES{calls}\n"


def as_one_unit(folder: Path, name: str) -> list[str]:
    """Options for `make` with which the headers are read once, not for each of Brian2's files.

    The support code of users' functions may clash in one unit, and then needs Brian2's own way.
    """
    sources = sorted(get_device().writer.source_files)
    own = [each for each in sources if not Path(each).is_absolute() and (folder / each).exists()]
    (folder / name).write_text(_one_translation_unit(folder, own))
    return ["SRCS=" + " ".join([name, *sorted({*sources} - {*own})]), "DEPS="]


def _one_translation_unit(folder: Path, sources: Sequence[str]) -> str:
    headers: dict[str, None] = {}
    parts, kernels = [], dict[str, int]()
    for position, name in enumerate(sorted(sources, key=lambda name: "after_run" in name)):
        text = (folder / name).read_text()
        if not name.startswith("brianlib/"):  # which names its headers from its own folder
            headers |= dict.fromkeys(re.findall(r"^\s*(#include.*)$", text, re.MULTILINE))
        if not name.startswith("code_objects/"):
            parts.append(f'#include "{name}"')
            continue
        # Every code object has its own copy of the support code.
        # But what follows a run on a GPU launches a kernel of the code object that it belongs to.
        own = re.findall(r"__global__ void\s+(_reset_\w+)", text)
        borrowed = "".join(f"using unit_{at}::{k};" for k, at in kernels.items() if k in text)
        kernels |= dict.fromkeys(own, position)
        parts.append(f'namespace unit_{position} {{{borrowed}\n#include "{name}"\n}}')
        macros = re.findall(r"^\s*#define\s+(\w+)", text, re.MULTILINE)
        parts += [f"#undef {macro}" for macro in macros]
        for function in re.findall(r"^void (_\w+)\(\)", text, re.MULTILINE):
            parts.append(f"void {function}() {{ unit_{position}::{function}(); }}")
    return "\n".join([*headers, *parts, ""])
