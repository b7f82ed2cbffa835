"""Decide which nodes of a graph become groups, and which become the synapses between them."""

from dataclasses import dataclass, field, replace

import numpy as np

from brainlearn.errors import UnsupportedError
from brainlearn.exchange.graphs import about
from brainlearn.exchange.nodes import WIRES, Node
from brainlearn.ir import check_room_for

_FIRING = ("IF", "LIF", "CubaLIF", "Threshold")


@dataclass(eq=False)
class Layer:
    """A group. One of the kind ``"Sum"`` only adds up its ``feeds``, or repeats delayed spikes."""

    name: str
    kind: str
    size: int
    fires: bool = False
    node: Node | None = None
    feeds: list["Feed"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Feed:
    """Synapses from a layer: those of a linear ``node``, or else one to one, or between ``pairs``.

    Spikes can be delayed by some ``steps``, for each synapse. A ``late`` feed closes a loop.
    """

    source: Layer
    node: Node | None = None
    pairs: tuple[np.ndarray, np.ndarray] | None = None
    steps: np.ndarray | None = None
    late: bool = False

    @property
    def is_plain(self) -> bool:
        return self.node is None and self.pairs is None and self.steps is None

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        if self.node is not None and self.node.connections is not None:
            return self.node.connections[:2]
        return self.pairs or (np.arange(self.source.size),) * 2

    @property
    def bias(self) -> np.ndarray | None:
        return self.node.values.get("bias") if self.node else None


class Wiring:
    """The ``layers`` in the order of a step, and the one that each of the ``outputs`` shows.

    Every linear node becomes exactly one feed, so training keeps the graph's own weights. ``dt`` is
    in the graph's unit of time.
    """

    def __init__(self, nodes: list[Node], dt: float, spike_input: bool) -> None:
        self.layers: list[Layer] = []
        self.outputs: dict[str, Layer] = {}
        self._dt, self._spike_input = dt, spike_input
        self._given: dict[str, list[Feed]] = {}
        self._loops: list[tuple[Node, Layer]] = []
        for node in nodes:
            feeds = [f for s, closes in node.sources if not closes for f in self._given[s.name]]
            with about(node.title):
                feeds = self._through(node, feeds)
            if node.kind == "Output":
                layer = self._gathered(f"{node.name} input", node.size, feeds)
                layer.fires |= len(feeds) == 1 and feeds[0].source.fires and not feeds[0].node
                self.outputs[node.name], feeds = layer, [Feed(layer)]
            elif len(node.targets) > 1 and (len(feeds) > 1 or feeds[0].node):
                feeds = [Feed(self._gathered(f"{node.name} output", node.size, feeds))]
            self._given[node.name] = feeds
        for source, layer in self._loops:
            layer.feeds += [replace(feed, late=True) for feed in self._given[source.name]]

    def _add(self, layer: Layer) -> Layer:
        self.layers.append(layer)
        return layer

    def _gathered(self, name: str, size: int, feeds: list[Feed]) -> Layer:
        if len(feeds) == 1 and feeds[0].is_plain:
            return feeds[0].source
        return self._add(Layer(name, "Sum", size, feeds=feeds))

    def _through(self, node: Node, feeds: list[Feed]) -> list[Feed]:
        """What a node makes of the feeds that reach it within a step."""
        closing = [source for source, closes in node.sources if closes]
        is_group = node.connections is None and node.kind not in (*WIRES, "Delay")
        if is_group or closing:
            if is_group:
                fires = node.kind in _FIRING or (node.kind == "Input" and self._spike_input)
                layer = Layer(node.name, node.kind, node.size, fires, node, feeds)
            else:
                layer = Layer(f"{node.name} input", "Sum", node.inputs, feeds=feeds)
            self._loops += [(source, layer) for source in closing]
            feeds = [Feed(self._add(layer))]
        if node.kind == "Delay":
            return self._delayed(node, feeds)
        if node.connections is None:
            return feeds
        first = feeds[0]
        if len(feeds) > 1 or first.node or first.pairs:
            first = Feed(self._gathered(f"{node.name} input", node.inputs, feeds))
        steps = None if first.steps is None else first.steps[node.connections.sources]
        return [Feed(first.source, node, steps=steps)]

    def _delayed(self, node: Node, feeds: list[Feed]) -> list[Feed]:
        exact = node.values["delay"] / self._dt
        # A file's float32 moves a delay by a small part of itself.
        if (between := ~np.isclose(exact, exact.round(), rtol=1e-6, atol=1e-6)).any():
            raise UnsupportedError(
                f"it has a delay of {exact[between][0]:g} steps. Choose a dt that divides it."
            )
        check_room_for(exact.max())
        steps = exact.round().astype(int)
        if not steps.any():
            return feeds
        if all(feed.source.fires and (feed.bias is None or not feed.bias.any()) for feed in feeds):
            return [
                replace(feed, steps=steps[feed.ends[1]] + (0 if feed.steps is None else feed.steps))
                for feed in feeds
            ]
        # Brian2 delays only events. Other values move along a line of cells, by one in each step.
        check_room_for(steps.sum() + node.size)
        units, lasts = np.arange(node.size), np.cumsum(steps + 1) - 1
        source, firsts = self._gathered(f"{node.name} input", node.size, feeds), lasts - steps
        line = self._add(Layer(f"{node.name} line", "Sum", int(lasts[-1]) + 1))
        moving = np.setdiff1d(np.arange(line.size), lasts)
        line.feeds = [
            Feed(source, pairs=(units, firsts)),
            Feed(line, pairs=(moving, moving + 1), late=True),
        ]
        return [Feed(line, pairs=(lasts, units))]
