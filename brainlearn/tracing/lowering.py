"""Turn a graph into operations of the IR, with one loop for all the values of one form."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from scipy import sparse

from brainlearn.errors import UnsupportedError
from brainlearn.gradients import harmless_unless, has_poles
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    apply,
    as_expr,
    convert,
    formula,
    loads,
    rebuild,
    walk,
)
from brainlearn.tracing.formulas import FORMULAS, NUMBERS
from brainlearn.tracing.graph import LONG_CHAIN, Graph, Node, digest_of
from brainlearn.tracing.reductions import IDENTITIES

_FEW_RUNS, _MOST_OPERATIONS = 8, 400


class Lowering:
    """``load(key, index)`` reads what the callable was given.

    Attributes
    ----------
    operations
        What must run before the expressions that have been handed out.
    values
        Those of the tables and the scratch arrays.
    """

    def __init__(self, graph: Graph, owner: str, load: Callable[[int, Expr], Expr]) -> None:
        self._graph, self._owner, self._load = graph, owner, load
        self.operations: list[Operation] = []
        self.values: dict[str, np.ndarray] = {}
        self._known: dict[bytes, Expr] = {}
        self._tables: dict[bytes, Array] = {}

    def assign(self, writes: Mapping[Array, tuple[np.ndarray, np.ndarray]]) -> None:
        """Store values at rising places of each array, all in terms of the values before."""
        pending = []
        for array, (places, ids) in writes.items():
            runs = self._runs(ids, places)
            for run in runs if len(runs) <= _FEW_RUNS else [slice(None)]:
                value, index = self.value(ids[run]), self._index(places[run])
                size = len(ids[run])
                if any(x.array in writes and x is not array.at(index) for x in loads([value])):
                    value = self._held(value, size).at(ELEMENT)
                index = ELEMENT + int(places[run][0]) if size == 1 else index
                pending.append((size, Store(array, index, convert(value, array.dtype))))
        for size, store in pending:
            self._run(size, store)

    def value(self, ids: np.ndarray) -> Expr:
        """An expression whose ELEMENT counts through ``ids``."""
        ids = ids[:1] if (ids == ids[0]).all() else ids
        if (key := digest_of(ids)) not in self._known:
            self._known[key] = self._value(ids)
        return self._known[key]

    def _value(self, ids: np.ndarray) -> Expr:
        graph = self._graph
        nodes = graph.nodes_of(ids)
        node = nodes[0]
        if all(each.op == "constant" for each in nodes):
            values = graph.values(ids, np.result_type(*{each.values.dtype for each in nodes}))
            same = np.array_equal(values, np.full_like(values, values[0]), equal_nan=True)
            return as_expr(values[0].item()) if same else self._table(values).at(ELEMENT)
        if any(each.form != node.form for each in nodes):
            array, places = self._assembled(ids)
            return array.at(self._index(places))
        if node.op == "load":
            return self._load(node.detail, self._index(ids - node.start))
        if node.op == "linear":
            return self._whole(node).at(self._index(ids - node.start))
        distinct, places = np.unique(ids, return_inverse=True)
        if node.op.startswith("reduce_") or node.chain >= LONG_CHAIN:
            return self._reduced(distinct, nodes).at(self._index(places))
        if 2 * len(distinct) <= len(ids):
            return self._held(self.value(distinct), len(distinct)).at(self._index(places))
        if node.op == "take":
            return self._taken(node.args[1], self.value(graph.gathered(ids, lambda n: n.args[0])))
        args = [
            self.value(graph.gathered(ids, lambda each, k=k: each.args[k]))
            for k in range(len(node.args))
        ]
        return _applied(node.op, args, node.values.dtype.kind)

    def _runs(self, ids: np.ndarray, places: np.ndarray) -> list[slice]:
        """The stretches of one form, at places that follow each other."""
        forms = self._graph.gathered(ids, lambda node: node.form)
        ends = [0, *np.flatnonzero((np.diff(forms) != 0) | (np.diff(places) != 1)) + 1, len(ids)]
        return [*map(slice, map(int, ends), map(int, ends[1:]))]

    def _assembled(self, ids: np.ndarray) -> tuple[Array, np.ndarray]:
        """An array that holds values of any forms, and the place of each id in it."""
        places = np.arange(len(ids))
        if len(self._runs(ids, places)) > _FEW_RUNS:
            distinct, which = np.unique(ids, return_inverse=True)
            order = np.argsort(self._graph.gathered(distinct, lambda n: n.form), kind="stable")
            ids, places = distinct[order], np.argsort(order)[which]
        runs = self._runs(ids, np.arange(len(ids)))
        values = [self.value(ids[run]) for run in runs]
        array = self._scratch(len(ids), values)
        for run, value in zip(runs, values, strict=True):
            store = Store(array, ELEMENT + run.start, convert(value, array.dtype))
            self._run(run.stop - run.start, store)
        return array, places

    def _taken(self, table: np.ndarray, index: Expr) -> Expr:
        """Where NumPy would raise an IndexError, the index is negative and the value NaN."""
        place = apply("clip", apply("int", index), 0, len(table) - 1)
        if self._graph.are_constant(table).all():
            value = self._table(self._graph.values(table, float)).at(place)
        else:
            value = self._held(self.value(table), len(table)).at(place)
        return apply("where", apply("lt", index, 0), math.nan, value)

    def _whole(self, node: Node) -> Array:
        """The result of a product with a matrix."""
        if (key := str(node.start).encode()) not in self._tables:
            matrix, inputs = node.detail, self.value(node.args[0])
            if sparse.issparse(matrix):
                rows, columns, weights = matrix.row, matrix.col, matrix.data.astype(float)
            else:
                (rows, columns), weights = np.indices(matrix.shape).reshape(2, -1), matrix.ravel()
            self._tables[key] = total = self._scratch(node.size, [inputs * 1.0])
            self._run(node.size, Store(total, ELEMENT, as_expr(0.0)))
            if len(rows):
                source = self._held(inputs, len(node.args[0])).at(self._table(columns).at(ELEMENT))
                term = convert(self._table(weights).at(ELEMENT) * source, total.dtype)
                self._run(len(rows), Store(total, self._table(rows).at(ELEMENT), term, adds=True))
        return self._tables[key]

    def _terms(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The terms of reductions, and for each its place among the rising ``ids``."""
        for node, where, places in self._graph.parts(ids):
            own = np.arange(len(ids))[where]
            if node.chain:
                terms, link = [], node
                while link.chain:
                    terms.append(link.args[1][0])
                    first, link = link.args[0][0], self._graph.node_of(link.args[0][0])
                yield np.array([first, *terms[::-1]]), np.full(len(terms) + 1, own[0])
            else:
                place_of = np.full(node.size, -1)
                place_of[places] = own
                wanted = place_of[node.detail] >= 0
                yield node.args[0][wanted], place_of[node.detail][wanted]

    def _reduced(self, ids: np.ndarray, nodes: list[Node]) -> Array:
        if (key := b"reduced" + digest_of(ids)) in self._tables:
            return self._tables[key]
        op = nodes[0].op.removeprefix("reduce_")
        terms, segments = map(np.concatenate, zip(*self._terms(ids), strict=True))
        # A few sums get a loop each, which then vectorises.
        parts = (
            [segments == k for k in range(len(ids))] if len(ids) <= _FEW_RUNS else [segments >= 0]
        )
        parts = [part for part in parts if part.any()]
        values = [self.value(terms[part]) for part in parts]
        self._tables[key] = total = self._scratch(len(ids), [each * 1.0 for each in values])
        self._run(len(ids), Store(total, ELEMENT, as_expr(float(IDENTITIES[op]))))
        for part, value in zip(parts, values, strict=True):
            same = (segments[part] == segments[part][0]).all()
            index = as_expr(int(segments[part][0])) if same else self._table(segments).at(ELEMENT)
            value = convert(value, total.dtype)
            value = value if op == "add" else _applied(op, [total.at(index), value], "f")
            self._run(int(part.sum()), Store(total, index, value, adds=op == "add"))
        return total

    def _index(self, places: np.ndarray) -> Expr:
        if (places == places[0]).all():
            return as_expr(int(places[0]))
        counts = (np.diff(places) == 1).all()
        return ELEMENT + int(places[0]) if counts else self._table(places).at(ELEMENT)

    def _table(self, values: np.ndarray) -> Array:
        whole = values.dtype.kind in "biu" and np.abs(values.astype(float)).max() < 2**31
        values = values.astype(np.int32 if whole else float)
        if (key := digest_of(values)) not in self._tables:
            name = Name(self._owner, f"table_{len(self.values)}", Kind.COEFFICIENT)
            self.values[name] = values
            dtype = DType.INT if whole else DType.WIDE
            self._tables[key] = Array(name, len(values), dtype, Role.SHARED)
        return self._tables[key]

    def _scratch(self, size: int, values: list[Expr]) -> Array:
        dtypes = {DType.REAL if each.dtype.differentiable else DType.INT for each in values}
        timed = any(each.dtype is DType.WIDE and not each.fixed for each in values)
        dtype = DType.WIDE if timed else DType.INT if dtypes == {DType.INT} else DType.REAL
        name = Name(self._owner, f"value_{len(self.values)}", Kind.SCRATCH)
        self.values[name] = np.zeros(size)
        return Array(name, size, dtype, Role.STATE)

    def _held(self, value: Expr, size: int) -> Array:
        """An array with these values. It is a copy if later stores could change them."""
        whole = value.op == "load" and value.index is ELEMENT and value.array.size == size
        if whole and value.array.name.kind is Kind.SCRATCH:
            return value.array
        array = self._scratch(size, [value])
        self._run(size, Store(array, ELEMENT, convert(value, array.dtype)))
        return array

    def _run(self, size: int, store: Store) -> None:
        if len(self.operations) >= _MOST_OPERATIONS:
            raise UnsupportedError(
                f"it comes to more than {_MOST_OPERATIONS} loops. Work on whole arrays instead of "
                "looping over their elements."
            )
        self.operations.append(Operation(Action.STATEMENTS, self._owner, size, (store,)))


def _applied(op: str, args: list[Expr], kind: str) -> Expr:
    if kind == "f" and op != "where":  # so that no product of integers wraps
        args = [each if each.dtype.differentiable else each * 1.0 for each in args]
    if op == "where":
        taken = convert(args[0], DType.BOOL)
        args = [taken, _only_if(taken, *args[1:]), _only_if(apply("not", taken), *args[:0:-1])]
    value = formula(FORMULAS[op], NUMBERS | dict(zip("abc", args, strict=False)))
    if kind == "b":
        return convert(value, DType.BOOL)
    return (
        apply("trunc", value)
        if op == "cast" and kind != "f" and value.dtype.differentiable
        else value
    )


def _only_if(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """A side that is not taken may divide by zero, which must not reach any gradient.

    What both sides use is left alone, or each level of nesting would double it.
    """

    def is_discrete(node: Expr) -> bool:
        return not node.dtype.differentiable

    shared, done = {*walk([otherwise], is_discrete)}, dict[Expr, Expr]()
    for node in walk([value], lambda each: each in shared or is_discrete(each)):
        if node not in shared and not is_discrete(node):
            new = rebuild(node, (done.get(arg, arg) for arg in node.args))
            done[node] = harmless_unless(condition, new) if has_poles(new) else new
    return done.get(value, value)
