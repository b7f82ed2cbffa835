"""What a Python callable computes, as a graph in which every single value has a number.

An array of those ids can be sliced, joined and assigned to by NumPy itself, so the graph holds
only arithmetic.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

ZERO_ID, STALE_ID = 0, 1
_MOST_NODES, _DEEPEST = 100_000, 120
# A sum that a loop builds up term by term counts as one sum from this length on.
LONG_CHAIN = 6


class Untraceable(BaseException):
    """No ``except Exception`` of the user's must catch this."""


@dataclass(frozen=True, eq=False)
class Node:
    """A run of values with the ids from ``start`` on. ``values`` are those of the present state.

    Each of ``args`` has ids. ``sources`` are the keys of the loads beneath it. Nodes of one
    ``form`` differ only in their constants and places, so one loop can compute them all.
    """

    op: str
    start: int
    size: int
    values: np.ndarray
    args: tuple[np.ndarray, ...] = ()
    detail: Any = None
    sources: frozenset[int] = frozenset()
    form: int = 0
    depth: int = 0
    chain: int = 0

    @property
    def ids(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.size)


def digest_of(*arrays: np.ndarray) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for array in arrays:
        digest.update(f"{array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.digest()


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._starts: list[int] = []
        self._known: dict[Hashable, Node] = {}
        self._forms: dict[Hashable, int] = {}
        self.add("constant", np.zeros(1))
        self.add("stale", np.zeros(1))

    def add(self, op: str, values: np.ndarray, *args: np.ndarray, detail: Any = None) -> np.ndarray:
        """The ids of new values, in their shape. The ``detail`` of a load is its key."""
        shape, values = np.shape(values), np.ravel(values)
        args = tuple(arg.flatten() for arg in args)
        if op == "constant":
            key: Hashable = digest_of(values)
        elif op == "linear":
            key = len(self.nodes)
        else:
            known = digest_of(detail) if isinstance(detail, np.ndarray) else detail
            key = op, values.dtype, len(values), known, digest_of(*args)
        if key not in self._known and len(values):
            self._known[key] = node = self._new(op, values.copy(), args, detail)
            self.nodes.append(node)
            self._starts.append(node.start)
        return self._known[key].ids.reshape(shape) if len(values) else np.zeros(shape, int)

    def _new(self, op: str, values: np.ndarray, args: tuple[np.ndarray, ...], detail: Any) -> Node:
        beneath = [self.nodes_of(arg) for arg in args]
        every = [node for nodes in beneath for node in nodes]
        sources = frozenset([detail] if op == "load" else ()).union(*(n.sources for n in every))
        chain = beneath[0][0].chain + 1 if op == "add" and len(values) == 1 else 0
        depth = 1 + max((node.depth for node in every), default=0)
        parts: Hashable = tuple(frozenset(node.form for node in nodes) for nodes in beneath)
        if chain >= LONG_CHAIN:
            depth, parts = max(beneath[0][0].depth, beneath[1][0].depth + 1), beneath[1][0].form
        if depth > _DEEPEST or len(self.nodes) > _MOST_NODES:
            raise Untraceable(
                "it takes too many steps, one after another. Work on whole arrays instead of "
                "looping over their elements."
            )
        own = {"load": detail, "linear": len(self.nodes)}.get(op)
        own = digest_of(args[1]) if op == "take" else own
        form = self._forms.setdefault((op, values.dtype.kind, own, parts), len(self._forms))
        start = self.nodes[-1].start + self.nodes[-1].size if self.nodes else 0
        return Node(op, start, len(values), values, args, detail, sources, form, depth, chain)

    def node_of(self, one: int) -> Node:
        return self.nodes[bisect_right(self._starts, one) - 1]

    def parts(self, ids: np.ndarray) -> Iterator[tuple[Node, Any, np.ndarray]]:
        """Each node that flat ``ids`` fall in, where in them, and at which of its own places."""
        if not len(ids):
            return
        node = self.node_of(int(ids.min()))
        if ids.max() < node.start + node.size:
            yield node, slice(None), ids - node.start
            return
        numbers = np.searchsorted(self._starts, ids, "right") - 1
        order = np.argsort(numbers, kind="stable")
        for where in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            node = self.nodes[numbers[where[0]]]
            yield node, where, ids[where] - node.start

    def nodes_of(self, ids: np.ndarray) -> list[Node]:
        nodes = [node for node, _, _ in self.parts(ids.ravel())]
        if any(node.op == "stale" for node in nodes):
            raise Untraceable(
                "it uses what an earlier call left behind, and so has a memory. Keep that in a "
                "variable of a group."
            )
        return nodes

    def gathered(self, ids: np.ndarray, pick: Any, dtype: Any = int) -> np.ndarray:
        """For each id, its entry of the array or the one number that ``pick`` finds in a node."""
        found = np.empty(ids.size, dtype)
        for node, where, places in self.parts(ids.ravel()):
            own = pick(node)
            found[where] = own[places] if np.ndim(own) else own
        return found.reshape(ids.shape)

    def values(self, ids: np.ndarray, dtype: Any) -> np.ndarray:
        return self.gathered(ids, lambda node: node.values, dtype)

    def are_constant(self, ids: np.ndarray) -> np.ndarray:
        return self.gathered(ids, lambda node: node.op == "constant", bool)

    def sources(self, ids: np.ndarray) -> frozenset[int]:
        return frozenset().union(*(node.sources for node in self.nodes_of(ids)))

    def pruned(self, roots: Iterable[np.ndarray]) -> "Graph":
        """Only what ``roots`` follow from, and no values but those of constants."""
        needed = {node for root in roots for node in self.nodes_of(root)}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(each for arg in node.args for each in self.nodes_of(arg))
        graph = Graph()
        graph.nodes = [
            node if node.op == "constant" else replace(node, values=node.values[:0].copy())
            for node in self.nodes
            if node in needed
        ]
        graph._starts = [node.start for node in graph.nodes]
        return graph
