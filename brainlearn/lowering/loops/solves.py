"""Take each solve out of its operation, into loops that eliminate the tree leaf by leaf.

They work in float64, which costs scalar code no more, and subtract nothing. Each node hands its
parent the shunt and the source that it presents through its resistance.
"""

from dataclasses import replace

from brainlearn.ir import (
    ELEMENT,
    ONE,
    ZERO,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    Tree,
    Varies,
    as_expr,
    convert,
    substitute,
    walk,
)
from brainlearn.lowering.loops.kinds import Loop


class Solves:
    """Names the scratch arrays of one plan."""

    def __init__(self) -> None:
        self._count = 0

    def _scratch(self, label: str, size: int, dtype: DType) -> Array:
        self._count += 1
        return Array(Name("", label, Kind.SCRATCH, f"solve {self._count}"), size, dtype, Role.STATE)

    def split(self, operation: Operation) -> tuple[Operation, list[Loop], Operation] | None:
        """What comes before the innermost solves, their own loops, and what comes after them."""
        late: set[Expr] = set()
        solves = []
        for node in walk(operation.expressions):
            if not late.isdisjoint(node.args):
                late.add(node)
            elif node.op == "solve":
                late.add(node)
                solves.append(node)
        if not solves:
            return None
        waiting = {store.array for store in operation.stores if store.value in late}
        before = [store for store in operation.stores if store.array not in waiting]
        after = replace(operation, stores=tuple(s for s in operation.stores if s.array in waiting))
        loops, moved = [], {}
        for node in solves:
            count = len(node.value.nodes) + 1
            shunt, source = (self._scratch(each, count, DType.WIDE) for each in ("shunt", "source"))
            own, voltage, current = (convert(arg, DType.WIDE) for arg in node.args)
            total = current if node.args[1].equals(0) else own * voltage + current
            before += [Store(shunt, ELEMENT, own), Store(source, ELEMENT, total)]
            loops += _elimination(operation, node.value, shunt, source)
            moved[node] = convert(source.at(ELEMENT), node.dtype)
        for node in _handed_over(before, after, set(solves)):
            place = self._scratch("value", operation.size, node.dtype)
            before.append(Store(place, ELEMENT, node))
            moved[node] = place.at(ELEMENT)
        after = after.rewritten(lambda roots: substitute(roots, moved))
        return replace(operation, stores=tuple(before)), loops, after


def _handed_over(before: list[Store], after: Operation, solves: set[Expr]) -> list[Expr]:
    """What the second part needs, and the first has computed already or is about to overwrite."""
    written, known = {store.array for store in before}, set(walk(s.value for s in before))

    def is_handed_over(node: Expr) -> bool:
        if node.op == "load":
            return node.array in written
        varies = Varies.ELEMENT in node.varies and not node.fixed
        return node in known and varies and node.op != "convert"

    reached = walk(after.expressions, stop=lambda node: node in solves or is_handed_over(node))
    return [*filter(is_handed_over, reached)]


def _elimination(operation: Operation, tree: Tree, shunt: Array, source: Array) -> list[Loop]:
    """Afterwards ``source`` holds the solution."""

    def loop(size: int, *stores: Store) -> Loop:
        return Loop(operation.action, operation.when, stores, size)

    edges, root, junction = len(tree.nodes), as_expr(tree.root), ELEMENT + tree.size
    node, parent, resistance = (table.at(ELEMENT) for table in tree.tables)
    share = ONE / (resistance * shunt.at(node) + 1)
    passed = share * source.at(node)
    towards_the_root = loop(
        edges,
        Store(shunt, parent, shunt.at(parent) + share * shunt.at(node)),
        Store(source, parent, source.at(parent) + passed),
        Store(shunt, node, share),
        Store(source, node, passed * resistance),
    )
    node, parent = (table.at(-ELEMENT + (edges - 1)) for table in tree.tables[:2])
    loops = [
        loop(edges + 1 - tree.size, Store(shunt, junction, ZERO), Store(source, junction, ZERO)),
        towards_the_root,
        loop(1, Store(source, root, source.at(root) / shunt.at(root))),
        loop(edges, Store(source, node, source.at(node) + shunt.at(node) * source.at(parent))),
    ]
    return [each for each in loops if each.columns]
