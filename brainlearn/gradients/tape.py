"""Choose what the forward pass keeps for the backward pass, which recomputes the rest."""

from collections.abc import Callable, Container

import networkx

from brainlearn.ir import DType, Expr, jumps, walk

_BITS = {DType.BOOL: 1, DType.EVENT: 1, DType.INT: 32, DType.REAL: 32, DType.WIDE: 64}


def cheapest_cut(
    roots: list[Expr],
    is_lost: Callable[[Expr], bool],
    is_gradient: Callable[[Expr], bool],
    too_costly: Container[str] = (),
) -> list[Expr]:
    """The fewest bits from which ``roots`` follow without the loads whose values will be lost.

    Among equal cuts it is the latest, which leaves the least to recompute. The operators that are
    ``too_costly`` are never recomputed.
    """
    nodes = walk(roots)
    lost: set[Expr] = set()
    late: set[Expr] = set()  # not known until the backward pass
    for node in nodes:
        if is_gradient(node) or not late.isdisjoint(node.args):
            late.add(node)
        elif is_lost(node) or not lost.isdisjoint(node.args):
            lost.add(node)
    if not lost:
        return []

    # Neither a solve nor its shunts can be recomputed in the loop that uses its result.
    solves = [node for node in nodes if node.op == "solve"]
    kept = {*solves, *(node.args[0] for node in solves)}
    kept |= {node for node in nodes if node.op in too_costly}
    graph = networkx.DiGraph()
    for node in nodes:
        if node in lost:
            graph.add_edge((node, "in"), (node, "out"), capacity=_BITS[node.dtype])
            if is_lost(node) or node in kept or _is_decision(node, lost):
                graph.add_edge("forward", (node, "in"))
        for arg in lost.intersection(node.args):
            graph.add_edge((arg, "out"), "backward" if node in late else (node, "in"))
    graph.add_edges_from(((root, "out"), "backward") for root in lost.intersection(roots))
    _, (before, after) = networkx.minimum_cut(graph, "forward", "backward")
    return [node for node in nodes if (node, "in") in before and (node, "out") in after]


def _is_decision(node: Expr, lost: set[Expr]) -> bool:
    """A recomputed number may round otherwise, which must not turn a spike into none."""
    rounds = (DType.REAL, DType.WIDE)
    return jumps(node) and any(arg in lost and arg.dtype in rounds for arg in node.args)
