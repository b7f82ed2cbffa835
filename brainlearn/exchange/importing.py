"""``bl.from_nir``: from a NIR graph to an ordinary Brian2 network."""

import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from brian2 import Network, Quantity, second

from brainlearn.brian import mark_as_used
from brainlearn.errors import UnsupportedError
from brainlearn.exchange.building import RESETS, Builder
from brainlearn.exchange.graphs import about, flat_graph, is_path
from brainlearn.exchange.nodes import POOLS, Node, nodes_in_order
from brainlearn.exchange.wiring import Wiring
from brainlearn.model import in_seconds


@dataclass(frozen=True, repr=False)
class ImportedNetwork:
    """A Brian2 network, with its parts under the names of the graph's nodes.

    Attributes
    ----------
    inputs
        What `mirror` and `simulate` take as ``inputs``. Each one's tensor is (batch, steps, n).
    outputs
        A ``SpikeMonitor`` where an output is spikes, and otherwise a ``StateMonitor`` of ``v``.
    nodes
        The group, synapses or monitor that stands for a node. Flatten and Delay nodes have none.
    shapes
        The shape of each node's output. Brian2 has its units in that order, flattened.
    weights
        The weights and biases of the linear nodes, without pooling, as `mirror` takes ``train``.
    """

    net: Network
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    nodes: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    weights: list[Any]

    @property
    def input(self) -> Any:
        return _only(self.inputs, "inputs")

    @property
    def output(self) -> Any:
        return _only(self.outputs, "outputs")

    def __repr__(self) -> str:
        rows = (
            f"  {name!r}: {type(obj).__name__} '{obj.name}', to the shape {self.shapes[name]}"
            for name, obj in self.nodes.items()
        )
        return "\n".join(["A Brian2 network with these nodes of a NIR graph:", *rows])


def _only(found: dict[str, Any], attribute: str) -> Any:
    if len(found) != 1:
        raise ValueError(f"the graph has the {attribute} {[*found]}, so look in .{attribute}")
    return next(iter(found.values()))


def from_nir(
    graph_or_path: Any,
    dt: Quantity,
    *,
    reset: str | None = None,
    time_unit: Quantity = second,
    spike_input: bool = False,
    loop_bias_at_start: bool = False,
) -> ImportedNetwork:
    """Build the Brian2 network for a NIR graph.

    It takes forward Euler steps from a state of zero. A value or a spike passes through all layers
    within one step, and the edge that closes a loop delays by one.

    Parameters
    ----------
    graph_or_path
        A ``nir.NIRGraph``, or its file.
    dt
        The time step. A graph has none, but a spike's effect depends on it, so give the exporter's.
    reset
        ``"zero"``, ``"subtract"`` to take the threshold off, or ``"subtract_after_leak"`` to do so
        in the next step, as snnTorch does. By default the graph's ``v_reset``. A file that has none
        is reset to zero, with a warning.
    time_unit
        What a time of 1 in the graph stands for. Sinabs counts in steps, so give it ``dt``.
    spike_input
        Make each input a ``SpikeGeneratorGroup``, which is faster but takes only 0 and 1. By
        default it is a ``TimedArray``, which takes any values.
    loop_bias_at_start
        Add the bias of a node that closes a loop in the first step too, as snnTorch does.

    Raises
    ------
    ValueError
        If the graph is damaged.
    UnsupportedError
        If a node has an unknown type, or a delay is no whole number of steps.
    """
    step, unit = in_seconds(dt, "dt"), in_seconds(time_unit, "time_unit")
    if reset not in [*RESETS]:
        raise ValueError(f"reset must be one of {[*RESETS]}, not {reset!r}")
    with about(os.fspath(graph_or_path) if is_path(graph_or_path) else "in the NIR graph"):
        nodes = nodes_in_order(flat_graph(graph_or_path))
        wiring = Wiring(nodes, step / unit, spike_input)
        if reset == "subtract_after_leak":
            _refuse_full_leak(nodes, step / unit)
    resets = {node.name: reset or _noted_reset(node) for node in nodes if "v_reset" in node.values}
    for doubt in _doubts(nodes, step / unit, resets):
        warnings.warn(doubt, stacklevel=2)
    built = Builder(wiring.layers, step, unit, resets, loop_bias_at_start)
    outputs = {name: built.monitor(name, layer) for name, layer in wiring.outputs.items()}
    net = Network(*built.objects)
    mark_as_used(net.sorted_objects)
    linear = [node.name for node in nodes if node.connections and node.kind not in POOLS]
    return ImportedNetwork(
        net,
        dict(sorted(built.inputs.items())),
        dict(sorted(outputs.items())),
        {node.name: built.nodes[node.name] for node in nodes if node.name in built.nodes},
        {node.name: node.shape for node in nodes},
        [*(built.nodes[name].w for name in linear), *built.biases.values()],
    )


def _refuse_full_leak(nodes: list[Node], dt: float) -> None:
    for node in (each for each in nodes if each.kind in ("LIF", "CubaLIF")):
        if np.isclose(node.values.get("tau_mem", node.values.get("tau", 0)) / dt, 1).any():
            raise UnsupportedError(
                f"{node.title} keeps nothing from step to step, so no reset can act after its leak"
            )


def _noted(node: Node, key: str, kind: type) -> Any:
    """What `to_nir` notes in a node's metadata, for lack of a field."""
    metadata = node.fields.get("metadata")
    noted = metadata.get(key) if isinstance(metadata, dict) else None
    return noted if isinstance(noted, kind) else None


def _noted_reset(node: Node) -> str | None:
    return "subtract" if _noted(node, "reset", str) == "subtract" else None


def _doubts(nodes: list[Node], dt: float, resets: dict[str, str | None]) -> Iterator[str]:
    """What the graph leaves open, and signs that it was made for other steps than ``dt``."""
    firing = [node for node in nodes if node.name in resets and not resets[node.name]]
    if names := [node.name for node in firing if node.fields.get("v_reset") is None]:
        yield (
            f"the file does not say how {names} reset, so they are reset to zero. Files of its age "
            "may mean a subtraction. Set reset to 'zero' or 'subtract'."
        )
    for noted in {_noted(node, "dt", float) for node in nodes} - {None}:
        if not math.isclose(noted, dt):
            yield f"the graph was made for a dt of {noted:g} s, and fires other spikes at {dt:g}."
    taus = [(node, v) for node in nodes for key, v in node.values.items() if key.startswith("tau")]
    if names := sorted({node.name for node, values in taus if values.min() < dt * (1 - 1e-5)}):
        yield (
            f"{names} have time constants below dt, so their steps overshoot. Check dt and "
            "time_unit against the exporter's."
        )
    unit_gain = (n for n in nodes if n.kind in ("I", "IF") and np.all(n.values["r"] == 1))
    if (names := [node.name for node in unit_gain]) and not math.isclose(dt, 1):
        yield (
            f"{names} have r = 1, so an input of 1 adds {dt:g} to v. If it should add 1, as in "
            "Sinabs and Norse, set time_unit to dt."
        )
