"""Solve a tree of resistances with torch, many nodes at a time.

Each round replaces some nodes that have at most two neighbours by a direct link between those, so
there are about as many rounds as the logarithm of the size. Nothing is subtracted, and so nothing
cancels, however unequal the resistances. The kernels eliminate in another way, leaf by leaf.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad


class Contraction:
    """Each of ``nodes`` hangs on its parent by a resistance. Only the root is not among them."""

    def __init__(self, nodes: Tensor, parents: Tensor, resistances: Tensor) -> None:
        self._nowhere = nowhere = len(nodes) + 1  # stands for a missing neighbour
        self._links = resistances.new_zeros(1, nowhere + 1).index_copy(
            1, nodes.long(), 1 / resistances[None]
        )
        above = dict.fromkeys(range(nowhere), nowhere)
        above |= zip(nodes.tolist(), parents.tolist(), strict=True)
        self._rounds = [
            torch.tensor(each, device=nodes.device).T.contiguous() for each in self._plan(above)
        ]

    def _plan(self, above: dict[int, int]) -> Iterator[list[tuple[int, int, int]]]:
        """Each round's nodes, of which no two are neighbours, with their parent and child."""
        below: dict[int, set[int]] = {node: set() for node in range(self._nowhere + 1)}
        for node, parent in above.items():
            below[parent].add(node)
        while above:
            taken: list[tuple[int, int, int]] = []
            spared: set[int] = set()
            for node in [*above]:
                if node not in spared and len(below[node]) < 2:
                    parent, child = above.pop(node), next(iter(below[node]), self._nowhere)
                    taken.append((node, parent, child))
                    spared |= {parent, child}
                    below[parent].remove(node)
                    if child != self._nowhere:
                        above[child] = parent
                        below[parent].add(child)
            yield taken

    def __call__(self, shunts: Tensor, voltages: Tensor, currents: Tensor, size: int) -> Tensor:
        """The voltages of the first ``size`` nodes. The others take no current."""
        given = shunts.double(), shunts.double() * voltages + currents
        shape = max(map(len, given)), size
        shunt, source = (pad(each.expand(shape), (0, self._nowhere + 1 - size)) for each in given)
        links, removed = self._links, []
        for nodes, parents, children in self._rounds:
            up, down = links[:, nodes], links[:, children]
            own_shunt, own_source = shunt[:, nodes], source[:, nodes]
            total = own_shunt + up + down
            shares = up / total, down / total
            for neighbours, share in zip((parents, children), shares, strict=True):
                shunt = shunt.index_add(1, neighbours, share * own_shunt)
                source = source.index_add(1, neighbours, share * own_source)
            links = links.expand(shape[0], -1).index_copy(1, children, down * shares[0])
            removed.append((own_source / total, shares))
        solved = torch.zeros_like(source)
        for (nodes, parents, children), (own, shares) in zip(
            self._rounds[::-1], removed[::-1], strict=True
        ):
            value = own + shares[0] * solved[:, parents] + shares[1] * solved[:, children]
            solved = solved.index_copy(1, nodes, value)
        return solved[:, :size].to(shunts.dtype)
