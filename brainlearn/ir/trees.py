"""Solves: the one operator whose elements depend on each other.

``solve(shunt, voltage, current)`` is the ``x`` for which, at each element of a tree,

    shunt*(x - voltage) + sum((x - x[neighbour])/resistance) = current

That is an implicit step of the cable equation. The system is symmetric, so its gradient is one more
solve of the same tree.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, shortest_path

from brainlearn.ir.expr import Array, Expr, transform


@dataclass(frozen=True)
class Tree:
    """Its first ``size`` nodes are elements, and the others are junctions between them.

    ``nodes`` lists all but the ``root``, the deepest first, beside their ``parents`` and the
    ``resistances`` that lead to those.
    """

    size: int
    root: int
    nodes: Array
    parents: Array
    resistances: Array

    @property
    def tables(self) -> tuple[Array, Array, Array]:
        return self.nodes, self.parents, self.resistances


def from_the_centre(ends: np.ndarray) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """For edges of shape (2, count): the root, and for each other node its parent and its edge.

    A central root leaves the fewest levels, and a processor overlaps the nodes of one level.
    """
    count = ends.shape[1] + 1
    graph = coo_array((np.arange(1, count), ends.astype(np.int32)), (count, count)).tocsr()
    graph = graph + graph.T
    depths = [shortest_path(graph, unweighted=True, indices=0)]
    for _ in range(2):  # the two ends of a longest path
        depths.append(shortest_path(graph, unweighted=True, indices=depths[-1].argmax()))
    root = int(np.maximum(*depths[1:]).argmin())
    order, parents = breadth_first_order(graph, root)
    nodes = order[:0:-1]
    return root, nodes, parents[nodes], graph[nodes, parents[nodes]] - 1


def uncoupled(roots: Iterable[Expr]) -> list[Expr]:
    """What each element would come to without its neighbours."""

    def rule(node: Expr) -> Expr:
        return node.args[1] + node.args[2] / node.args[0] if node.op == "solve" else node

    return transform(roots, rule)
