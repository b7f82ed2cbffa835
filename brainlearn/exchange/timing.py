"""Fit a network's timing to NIR's, in which only the edge that closes a loop takes a step.

Brian2's default schedule takes a step from each layer to the next. A Delay node for each would be
exact, but few libraries read those. Instead a layer may *lead*: do everything some steps earlier.
"""

from dataclasses import replace

import networkx as nx
import numpy as np

from brainlearn.errors import UnsupportedError
from brainlearn.exchange.forms import ONE, Form, Signal
from brainlearn.exchange.graphs import step_order
from brainlearn.exchange.units import Units, graph_of


def wired(layers: list[Units], inputs: list[Signal]) -> nx.DiGraph:
    """Each edge says whether it ``closes`` a loop. The first input feeds what no input reaches."""
    graph = graph_of(sorted(layers, key=lambda layer: layer.is_output))  # Norse needs those last
    graph.add_nodes_from(inputs)
    reached = set(inputs).union(*(nx.descendants(graph, each) for each in inputs))
    for signal in step_order(graph, inputs):
        if signal not in reached:
            graph.add_edge(inputs[0], signal)
            reached |= nx.descendants(graph, signal)
    places = step_order(graph, inputs)
    for source, target, edge in graph.edges(data=True):
        edge["closes"] = places[target] <= places[source]
    nx.set_node_attributes(graph, places, "place")
    return graph


def retimed(
    layers: list[Units], graph: nx.DiGraph, may_lead: bool
) -> tuple[list[Units], dict[Signal, int]]:
    """The layers as NIR runs them, and their leads. They lead only if that saves every Delay."""
    drives, start = {layer.signal: layer.drive for layer in layers}, object()
    spare = nx.DiGraph()  # the steps that an edge has left for a Delay
    for source, target, closes in graph.edges(data="closes"):
        spare.add_edge(source, target, weight=min(drives[target].ages(source), default=0) - closes)

    def greatest_leads(fixed: list[Signal]) -> dict[Signal, int]:
        bounded = spare.copy()
        bounded.add_edges_from(((start, each) for each in fixed), weight=0)
        try:
            return nx.single_source_bellman_ford_path_length(bounded, start)
        except nx.NetworkXUnbounded:
            raise UnsupportedError(_too_tangled(graph)) from None

    for fixed in [[each for each in graph if each not in drives]] * may_lead:
        leads = greatest_leads(fixed)
        moved = [found for layer in layers if (found := _leading(layer, leads))]
        if len(moved) == len(layers) and all(
            age == graph[source][layer.signal]["closes"]
            for layer in moved
            for source, age in layer.drive.without([ONE]).terms
        ):
            return moved, leads
    leads = greatest_leads(list(graph))
    moved = [found for layer in layers if (found := _leading(layer, leads))]
    if len(moved) < len(layers):
        raise UnsupportedError(_too_tangled(graph))
    return moved, leads


def _too_tangled(graph: nx.DiGraph) -> str:
    names = sorted({target.label for _, target, closes in graph.edges(data="closes") if closes})
    return f"NIR cannot hold this network: the loops through {names} take fewer steps than NIR's."


def _leading(layer: Units, leads: dict[Signal, int]) -> Units | None:
    """The layer some steps ahead, if it shows nothing in the steps that it skips."""
    lead, size = leads[layer.signal], layer.signal.size
    drive = Form(size)
    for (source, age), matrix in layer.drive.terms.items():
        moved = max(age - lead, 0) if source is ONE else age + leads[source] - lead
        drive += Form(size, {(source, moved): matrix})
    if layer.is_output:
        return replace(layer, drive=drive)

    decay, current_decay = (
        0 if each is None else each for each in (layer.decay, layer.current_decay)
    )
    v = current = bias = highest = np.zeros(size)
    for step in range(lead):
        bias = bias + layer.drive.bias(step)
        current = current_decay * current + bias
        v = decay * v + current
        highest = np.maximum(highest, v)
    if lead and layer.threshold is not None and (highest > layer.threshold).any():
        return None
    if not (v.any() or current.any()):
        return replace(layer, drive=drive)
    if layer.threshold is None or (layer.reset is None and layer.decay is not None):
        return None  # its voltage, or the amount that it subtracts, must stay as it is
    # NIR starts from zero, so measure v from where it has got to, and feed in what the current has.
    leak, carried = Form.constant((decay - 1) * v), Form.constant(current_decay * current)
    drive += leak - leak.aged(1) * current_decay + carried - carried.aged(1)
    reset = None if layer.reset is None else layer.reset - v
    return replace(layer, drive=drive, threshold=layer.threshold - v, reset=reset)
