"""Work round what brian2cuda gets wrong, or else refuse it."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import EventMonitor, Network, SpikeGeneratorGroup, SpikeMonitor, Subgroup
from brian2.core.variables import ArrayVariable
from brian2.groups.neurongroup import Thresholder
from brian2.synapses.synapses import SynapticPathway
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.read import RunnerCode
from brainlearn.brian.simulate.setup import Setup
from brainlearn.brian.simulate.standalone import waiting_synapses
from brainlearn.errors import UnsupportedError

# The lines of a pathway's template that use its own counter, which is called j.
_COUNTER_LINE = r".*(?:for ?\(int j = |\[j\];|\.at\(j\);|_vectorisation_idx = j;).*"
_RING_STEP = r"brian::(?:previous|current)_idx(\w+) = .*;"


def refuse_unsupported(setup: Setup) -> None:
    if waiting := waiting_synapses(setup.net):
        raise UnsupportedError(
            f"cuda_standalone cannot start with spikes on their way along {sorted(waiting)}. Run "
            "until those have arrived, or restore the network."
        )
    for code in setup.codes:
        if (names := _updated_shared_variables(code)) and len(code.runner.group) > 1:
            raise UnsupportedError(
                f"cuda_standalone cannot run '{code.runner.name}', which reads the shared "
                f"{sorted(names)} and then changes it: every thread would do so. Keep the variable "
                "in a group of one neuron and link to it, or use cpp_standalone."
            )


def _updated_shared_variables(code: RunnerCode) -> set[str]:
    read, written = set[str](), set[str]()
    for statement in code.scalar:
        names = get_identifiers(str(statement.expr)) | {*[statement.var] * statement.inplace}
        read |= names - written
        written.add(statement.var)
    return {name for name in read & written if isinstance(code.variables[name], ArrayVariable)}


def needs_a_process_for_each_trial(net: Network) -> bool:
    """Unequal delays go through queues on the GPU, which only a new process can empty."""
    return any(
        len(np.unique(obj.variables["delay"].get_value())) > 1
        for obj in net.sorted_objects
        if isinstance(obj, SynapticPathway)
    )


def patch_objects(net: Network) -> None:
    """brian2cuda declares some of the arrays that its templates use only for certain classes."""
    for obj in net.sorted_objects:
        if isinstance(obj, SpikeGeneratorGroup):  # which may stand in for a PoissonGroup
            obj.variables["_spikespace"].owner = obj
        elif isinstance(obj, EventMonitor) and isinstance(obj.source, Subgroup):
            obj.__class__ = SpikeMonitor


def patch_sources(net: Network, folder: Path) -> None:
    loop = (folder / "network.cu").read_text()
    (folder / "network.cu").write_text(re.sub(_RING_STEP, "", loop))
    for source in folder.glob("code_objects/before_run_*_push_spikes.cu"):
        # The Thrust of CUDA 13.2 and later does not declare this name along with its algorithms.
        # Only pathways whose delays may differ use it, and one that is missed does not compile.
        source.write_text(source.read_text().replace("thrust::pair<itr, itr>", "auto"))
    for obj in net.sorted_objects:
        if obj.active and isinstance(obj, SynapticPathway | Thresholder | SpikeGeneratorGroup):
            source = folder / "code_objects" / f"{obj.codeobj.name}.cu"
            if isinstance(obj, SynapticPathway):
                source.write_text(_patched_pathway(source.read_text(), obj.clock.name))
            else:
                source.write_text(_stepping_its_ring(source.read_text(), obj.codeobj.name, loop))


def _patched(pattern: str, replacement: Any, text: str) -> str:
    text, count = re.subn(pattern, replacement, text)
    if not count:
        raise _unknown_code(pattern)
    return text


def _unknown_code(pattern: str) -> RuntimeError:
    return RuntimeError(
        f"this brian2cuda's code has nothing like {pattern!r}, which must be corrected for its "
        "results to be right. Install the release that brainlearn's cuda extra names."
    )


def _patched_pathway(text: str, clock: str) -> str:
    # The first delay is waited out on defaultclock, which a network may not use.
    text = _patched(r"\b\w+(?=\.timestep\[0\])", clock, text)
    # The counter clashes with a synapse's own j.
    return _patched(_COUNTER_LINE, lambda line: re.sub(r"\bj\b", "_j", line[0]), text)


def _stepping_its_ring(text: str, name: str, loop: str) -> str:
    """Let a source of events step its own ring of past ones, just before it fills it.

    The network's loop does so after every tick of any clock, which cuts delays short, and hides the
    last events from whatever runs before their source.
    """
    steps = [step[0] for step in re.finditer(_RING_STEP, loop) if f"current_idx{step[1]}]" in text]
    if not steps:
        raise _unknown_code(_RING_STEP)
    opening = rf"void _run_{name}\(\)\s*{{"
    return _patched(opening, lambda found: "\n".join([found[0], *steps]), text)
