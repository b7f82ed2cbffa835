"""``bl.to_nir``: from a Brian2 network to the NIR graph that fires the same spikes."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np
from brian2 import (
    Group,
    Network,
    PoissonGroup,
    PopulationRateMonitor,
    SpikeGeneratorGroup,
    Subgroup,
    TimedArray,
)

from brainlearn.brian import Reading, as_list, callers_namespace, mark_as_used
from brainlearn.errors import UnsupportedError
from brainlearn.exchange.forms import Form, Signal, is_diagonal
from brainlearn.exchange.graphs import nir_package
from brainlearn.exchange.stepping import Step
from brainlearn.exchange.timing import retimed, wired
from brainlearn.exchange.units import (
    AFTER_RESETS,
    Units,
    graph_of,
    losing_input,
    recognised,
    refuse_hidden_sources,
    repeater,
    with_currents,
    with_loops_joined,
)
from brainlearn.exchange.writing import Writer
from brainlearn.host import on_host
from brainlearn.ir import Input, Program, Role, events_name


def to_nir(
    net: Network,
    inputs: Any = None,
    outputs: Any = None,
    namespace: Mapping[str, Any] | None = None,
    *,
    reset: str | None = None,
    keep_timing: bool = False,
) -> Any:
    """The ``nir.NIRGraph`` that fires a network's spikes, when run with the network's ``dt``.

    Neurons are recognised from their equations, whatever their names, units and method. The graph
    starts from the network's present state, and the network is left as it is.

    Parameters
    ----------
    inputs
        Variables that are inputs, such as ``G.I``. Every ``SpikeGeneratorGroup``, ``PoissonGroup``
        and ``TimedArray`` is one anyway.
    outputs
        Groups, for their spikes, variables or monitors. By default the last of the monitored
        groups, or of all groups.
    namespace
        Where names resolve, as in ``run``. By default, around this call.
    reset
        ``"subtract"`` writes neurons that subtract their threshold as NIR's spiking nodes, for a
        library that is then told to subtract. By default they are built from other nodes.
    keep_timing
        Brian2 takes a step from one layer to the next, and NIR takes none. So by default an output
        may come earlier, by its ``metadata["steps_early"]``. This keeps the steps, as Delay nodes.

    Raises
    ------
    UnsupportedError
        With each part that NIR cannot hold.
    """
    nir = nir_package()
    if reset not in (None, "subtract"):
        raise ValueError(f"reset must be 'subtract' or None, not {reset!r}")
    reading = Reading(net, callers_namespace(namespace))
    mark_as_used(reading.objects)
    with on_host(), np.errstate(all="ignore"):  # what is not finite is refused
        program = reading.program(_inputs(reading, inputs))
        step = Step(reading, program, subtracts=reset == "subtract")
        shown = as_list(outputs) or _possible_outputs(reading, step, program)
        layers = _layers(step, _outputs(reading, step, shown), only_last=outputs is None)
    used = {source for layer in layers for source in layer.drive.sources}
    sources = sorted(filter(used.__contains__, step.inputs), key=lambda each: each.node_name)
    graph = wired(layers, sources or [Signal("input", 1)])  # libraries need one to start from
    layers, leads = retimed(layers, graph, may_lead=not (keep_timing or step.has_delays))
    written = Writer(layers, graph, leads, step.dt)
    return nir.NIRGraph(written.nodes, written.edges)


def _inputs(reading: Reading, chosen: Any) -> tuple[Input, ...]:
    values = (external.value for external in reading.catalogue.externals.values())
    timed = {id(each): each for each in values if isinstance(each, TimedArray)}
    groups = [obj for obj in reading.objects if isinstance(obj, SpikeGeneratorGroup | PoissonGroup)]
    given = reading.inputs(as_list(chosen))
    return tuple(dict.fromkeys([*given, *reading.inputs([*groups, *timed.values()])]))


def _possible_outputs(reading: Reading, step: Step, program: Program) -> list[Any]:
    """Spikes, and the variables of groups without spikes: those that are monitored, or else all."""
    objects, firing = reading.catalogue.objects, [spikes.owner for spikes in step.firings]
    monitors = [
        name
        for name, records in step.records.items()
        if ("" in records) == (_whole(objects[name].source).name in firing)
        and not isinstance(objects[name], PopulationRateMonitor)
    ]
    integrated = [array.name for array in program.equations if array.name.owner not in firing]
    return monitors or [*firing, *integrated]


def _whole(group: Group) -> Group:
    return group.source if isinstance(group, Subgroup) else group


def _outputs(reading: Reading, step: Step, chosen: list[Any]) -> dict[Signal, Form]:
    found: dict[Signal, Form] = {}
    for item in chosen:
        for (name, variable), form in _shown_by(item, reading, step).items():
            if isinstance(form, UnsupportedError):
                step.problems.add(name, f"'{variable}' {form}")
            else:
                found[Signal(name, form.size, variable)] = form
    return found


def _shown_by(item: Any, reading: Reading, step: Step) -> Mapping[tuple[str, str], Any]:
    catalogue = reading.catalogue
    item = catalogue.objects.get(item, item) if isinstance(item, str) else item
    if not isinstance(item, Group):
        chosen = catalogue.select(item)
        array = catalogue.array(chosen.arrays[0])
        if array.role is not Role.STATE:
            raise ValueError(f"'{chosen.name}' never changes, and so is no output")
        form = step.value(array).at(np.arange(chosen.start, chosen.stop))
        return {(f"{array.name.owner}_output", array.name.variable): form}
    if item.name in step.records:
        return {(item.name, key): form for key, form in step.records[item.name].items()}
    name = events_name(reading.name_of(_whole(item)), "spike")
    if name not in catalogue.values:
        raise ValueError(f"'{item.name}' has no spikes. Give one of its variables as the output.")
    places = getattr(item, "start", 0) + np.arange(len(item))
    return {(f"{item.name}_output", ""): step.value(catalogue.array(name)).at(places)}


def _layers(step: Step, outputs: dict[Signal, Form], only_last: bool) -> list[Units]:
    """The layers that lead to the outputs, ready to be written."""
    layers = recognised(step, outputs)
    refuse_hidden_sources(step, layers)
    step.problems.raise_any()
    layers = with_loops_joined(with_currents(_leading_to_outputs(layers, only_last)))
    if not layers:
        raise ValueError("the network has no neurons that change, and so nothing to export")

    written = []
    for layer in layers:
        with step.problems.about(layer.signal.owner, "a neuron"):
            written += losing_input(layer) if layer.loses else _as_spikes(layer)
    step.problems.raise_any()
    if losing := [layer.signal.owner for layer in layers if layer.loses]:
        warnings.warn(
            f"{losing} lose the spikes that arrive in the step of their reset, which takes two "
            f"layers each in NIR. To get one: {AFTER_RESETS}",
            stacklevel=3,
        )
    return written


def _leading_to_outputs(layers: list[Units], only_last: bool) -> list[Units]:
    graph = graph_of(layers)
    outputs = [layer for layer in layers if layer.is_output]
    before = {layer: nx.ancestors(graph, layer.signal) for layer in outputs}
    if only_last:
        outputs = [each for each in outputs if not any(before[each] < b for b in before.values())]
    needed = {each.signal for each in outputs}.union(*(before[each] for each in outputs))
    return [layer for layer in layers if layer.signal in needed]


def _as_spikes(layer: Units) -> list[Units]:
    """An output of some of a layer's spikes gets neurons of its own, so that it is spikes too."""
    matrices = layer.drive.terms.values()
    if not layer.is_output or layer.signal.variable or all(map(is_diagonal, matrices)):
        return [layer]
    part = Signal(f"{layer.signal.owner}_spikes", layer.signal.size)
    return [repeater(part, layer.drive), replace(layer, drive=Form.of(part))]
