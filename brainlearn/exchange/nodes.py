"""What each type of NIR node does, with its fields checked and its shape worked out."""

import math
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np
import torch

from brainlearn.errors import UnsupportedError
from brainlearn.exchange.graphs import Fields, about, step_order
from brainlearn.ir import Connections, Convolution, check_room_for, convolution, whole_numbers

Shape = tuple[int, ...]

_LEAKY, _CURRENT_BASED = ("tau", "r", "v_leak"), ("tau_syn", "tau_mem", "r", "v_leak", "w_in")
_FIRING = ("v_threshold", "v_reset")
# The fields that have a value for each unit.
_PER_UNIT = {
    "I": ("r",),
    "IF": ("r", *_FIRING),
    "LI": _LEAKY,
    "LIF": (*_LEAKY, *_FIRING),
    "CubaLI": _CURRENT_BASED,
    "CubaLIF": (*_CURRENT_BASED, *_FIRING),
    "Threshold": ("threshold",),
    "Scale": ("scale",),
    "Delay": ("delay",),
}
_DEFAULTS = {"w_in": 1.0, "v_reset": 0.0, "bias": 0.0, "groups": 1}
_CONVOLUTIONS, POOLS = {"Conv1d": 1, "Conv2d": 2}, ("SumPool2d", "AvgPool2d")
WIRES = ("Flatten", "Identity", "Output")
_TYPES = {*_PER_UNIT, *_CONVOLUTIONS, *POOLS, *WIRES, "Linear", "Affine", "Input"}


@dataclass
class Node:
    """A node whose output has ``shape``.

    A linear map has ``connections``, with ``weights`` for each. ``values`` are flat, with one for
    each unit. ``sources`` has the nodes that feed it, and whether each one's edge closes a loop.
    """

    name: str
    kind: str
    fields: Fields
    shape: Shape = ()
    inputs: int = 0
    values: dict[str, np.ndarray] = field(default_factory=dict)
    connections: Connections | None = None
    weights: np.ndarray | None = None
    convolution: Convolution | None = None
    sources: list[tuple["Node", bool]] = field(default_factory=list, repr=False)
    targets: list["Node"] = field(default_factory=list, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def title(self) -> str:
        return f"the {self.kind} node {self.name!r}"

    def given(self, name: str) -> Any:
        value = self.fields.get(name)
        if value is None and name not in _DEFAULTS:
            raise ValueError(f"it has no {name}")
        return _DEFAULTS[name] if value is None else value

    def numbers(self, name: str) -> np.ndarray:
        value = self.given(name)
        values = np.asarray(value.detach().cpu().double() if torch.is_tensor(value) else value)
        if values.dtype.kind not in "biuf" or not values.size:
            raise ValueError(f"its {name} holds no real numbers")
        # A threshold may be out of reach, and a time constant endless.
        may_be_infinite = "threshold" in name or name.startswith("tau")
        if np.isnan(values).any() or (np.isinf(values).any() and not may_be_infinite):
            raise ValueError(f"its {name} holds NaN or infinity")
        return values.astype(float)


def nodes_in_order(graph: nx.DiGraph) -> list[Node]:
    """The nodes of a flat graph, in the order of a step."""
    nodes = {name: Node(name, each["type"], each) for name, each in graph.nodes(data="fields")}
    if unknown := [node.title for node in nodes.values() if node.kind not in _TYPES]:
        raise UnsupportedError(f"NIR 1.0 does not define the type of {', '.join(unknown)}")
    # By name, since a file does not keep the order of its nodes.
    places = step_order(graph, sorted(nodes, key=lambda name: (nodes[name].kind != "Input", name)))
    ordered = [nodes[name] for name in places]
    for source, target in graph.edges:
        nodes[target].sources.append((nodes[source], places[target] <= places[source]))
        nodes[source].targets.append(nodes[target])
    for node in ordered:
        with about(node.title):
            earlier = [source.shape for source, closes in node.sources if not closes]
            _settle(node, earlier[0] if earlier else _declared_input(node))
    for node in ordered:
        for source, _ in node.sources:
            if source.size != node.inputs:
                raise ValueError(
                    f"{node.title} takes {node.inputs} values, but {source.title} gives the shape "
                    f"{source.shape}"
                )
    return ordered


def _declared_input(node: Node) -> Shape:
    """The shape that a node's own fields ask for."""
    if (shape := node.fields.get("shape")) is not None:
        return tuple(whole_numbers("shape", shape, np.size(shape)))
    if node.kind == "Input" and node.targets:
        with about(node.targets[0].title):
            return _declared_input(node.targets[0])
    if node.kind in _PER_UNIT:
        return max((node.numbers(name).shape for name in _PER_UNIT[node.kind]), key=math.prod)
    if node.kind in ("Linear", "Affine"):
        shape = node.numbers("weight").shape
        return (*shape[:-2], *shape[-1:])
    if node.kind in _CONVOLUTIONS:
        extents = whole_numbers("input_shape", node.given("input_shape"), _CONVOLUTIONS[node.kind])
        return (_kernel(node).shape[1] * _groups(node), *extents)
    raise ValueError("nothing gives its shape")


def _settle(node: Node, incoming: Shape) -> None:
    node.shape, node.inputs = incoming, math.prod(incoming)
    check_room_for(node.inputs)
    if node.kind in _PER_UNIT:
        _settle_units(node, incoming)
    elif node.kind in ("Linear", "Affine"):
        _settle_matrix(node, incoming)
    elif node.kind in _CONVOLUTIONS:
        _settle_convolution(node, incoming)
    elif node.kind in POOLS:
        _settle_pool(node, incoming)
    elif node.kind == "Flatten":
        node.shape = _flattened(node, incoming)
    elif node.fields.get("shape") is not None:
        node.inputs = math.prod(_declared_input(node))
    if node.connections is not None:
        node.shape = node.connections.shape


def _spread(node: Node, name: str, shape: Shape) -> np.ndarray:
    """Exporters differ on axes of length 1, and some write one value for a whole layer."""
    values = node.numbers(name)
    if values.size == math.prod(shape):
        return values.ravel()
    try:
        return np.broadcast_to(values, shape).flatten()
    except ValueError:
        raise ValueError(f"its {name} has the shape {values.shape}, and needs {shape}") from None


def _settle_units(node: Node, incoming: Shape) -> None:
    own = _declared_input(node)
    node.shape = own if math.prod(own) == node.inputs and len(own) > len(incoming) else incoming
    node.values = {name: _spread(node, name, node.shape) for name in _PER_UNIT[node.kind]}
    for name, values in node.values.items():
        if (name.startswith("tau") and values.min() <= 0) or (name == "delay" and values.min() < 0):
            raise ValueError(f"its {name} cannot be {values.min():g}")
    if node.kind == "Scale":
        units = np.arange(node.size)
        node.connections = Connections(units, units, units, node.shape)
        node.weights = node.values.pop("scale")


def _settle_matrix(node: Node, incoming: Shape) -> None:
    """As in torch, a matrix acts on the last axis. One that fits the whole input takes that."""
    weight = node.numbers("weight")
    if weight.ndim < 2:
        raise ValueError(f"its weight has the shape {weight.shape}, and is no matrix")
    *leading, rows, columns = weight.shape
    if not leading and incoming[-1:] == (columns,):
        leading = list(incoming[:-1])
    node.inputs = math.prod(leading) * columns
    check_room_for(node.inputs * rows)
    sources, row = np.indices((node.inputs, rows)).reshape(2, -1)
    targets = sources // columns * rows + row
    entries = (targets * columns + sources % columns) % weight.size
    node.connections = Connections(sources, targets, entries, (*leading, rows))
    node.weights = weight.ravel()[entries]
    if node.kind == "Affine":
        node.values["bias"] = _spread(node, "bias", node.connections.shape)


def _kernel(node: Node) -> np.ndarray:
    if (weight := node.numbers("weight")).ndim != _CONVOLUTIONS[node.kind] + 2:
        raise ValueError(f"its weight has the shape {weight.shape}, and is no such kernel")
    return weight


def _groups(node: Node) -> int:
    return whole_numbers("groups", node.given("groups"), 1)[0]


def _settle_convolution(node: Node, incoming: Shape) -> None:
    weight = _kernel(node)
    if node.fields.get("input_shape") is not None:
        incoming = _declared_input(node)
    while len(incoming) >= weight.ndim and incoming[0] == 1:  # an exporter's batch axis
        incoming = incoming[1:]
    node.inputs = math.prod(incoming)
    stride, padding, dilation = map(node.given, ("stride", "padding", "dilation"))
    form = convolution(incoming or (1,), weight.shape, stride, padding, dilation, _groups(node))
    node.convolution, found = form, form.connections()
    node.connections, node.weights = found, weight.ravel()[found.entries]
    node.values["bias"] = _spread(node, "bias", found.shape[:1]).repeat(math.prod(found.shape[1:]))


def _settle_pool(node: Node, incoming: Shape) -> None:
    if len(incoming) < 2:
        raise ValueError(f"it needs images, but its input has the shape {incoming}")
    window = whole_numbers("kernel_size", node.given("kernel_size"), 2)
    channels, stride, padding = (
        math.prod(incoming[:-2]),
        node.given("stride"),
        node.given("padding"),
    )
    found = convolution(
        (channels, *incoming[-2:]), (channels, 1, *window), stride, padding, groups=channels
    ).connections()
    node.connections = found._replace(shape=(*incoming[:-2], *found.shape[1:]))
    share = 1 / math.prod(window) if node.kind == "AvgPool2d" else 1.0
    node.weights = np.full(len(found.sources), share)


def _flattened(node: Node, incoming: Shape) -> Shape:
    count = max(len(incoming), 1)
    first, last = (
        whole_numbers(name, node.given(name), 1, least=-count)[0]
        for name in ("start_dim", "end_dim")
    )
    first, stop = first + count * (first < 0), last + count * (last < 0) + 1
    if first >= min(stop, count):
        return incoming
    return (*incoming[:first], math.prod(incoming[first:stop]), *incoming[stop:])
