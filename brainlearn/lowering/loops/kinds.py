"""The loops that a kernel is made of. They say how to walk over an operation's elements."""

from dataclasses import dataclass

from brainlearn.ir import (
    ROW,
    Action,
    Array,
    DType,
    Expr,
    Footprint,
    Role,
    Store,
    Varies,
    loads,
    offset_of,
)


def is_distinct(index: Expr) -> bool:
    """Whether no two elements have the same index, in whichever rows they are."""
    if index.op == "load" and (definition := index.array.definition) is not None:
        return definition.op == "sort_order" and is_distinct(index.index)
    offset = offset_of(index)
    return offset is not None and Varies.ROW not in offset.varies


@dataclass(frozen=True)
class Log:
    """Each row that runs has a block of these ``arrays``. The tape's ``mark`` finds the first."""

    mark: Array
    arrays: tuple[Array, ...]
    longest_row: int


@dataclass(frozen=True)
class Loop:
    """Run ``stores`` for each ROW up to ``rows`` and, within it, each ELEMENT up to ``columns``.

    With an ``event``, a load at an offset from ROW, only the triggered rows run. With ``starts``,
    ELEMENT runs from ``starts[list_of_row]`` to the next start instead.
    """

    action: Action
    when: Expr
    stores: tuple[Store, ...]
    columns: int
    rows: int = 1
    event: Expr | None = None
    starts: Array | None = None
    list_of_row: Expr = ROW
    lists: int = 1  # about how many are not empty
    log: Log | None = None

    @property
    def serial(self) -> bool:
        """Whether the elements of a row must run one after another."""
        return any(s.may_overwrite_another and not is_distinct(s.index) for s in self.stores)

    @property
    def is_for_spikes(self) -> bool:
        """Whether it gives nothing but the gradient of events."""
        return all(store.array.of and store.array.of.dtype is DType.EVENT for store in self.stores)

    @property
    def arrays(self) -> list[Array]:
        roots = [part for store in self.stores for part in (store.target, store.value)]
        roots += [self.when, *([self.event] if self.event else [])]
        others = self.starts, self.log.mark if self.log else None
        return [*(load.array for load in loads(roots)), *filter(None, others)]

    @property
    def footprint(self) -> Footprint[Array]:
        """Totals do not count as written, since they are only ever added to, and atomically."""
        written = (store.array for store in self.stores if store.array.role is not Role.TOTAL)
        return Footprint.of(self.arrays, written)


@dataclass(frozen=True)
class Span:
    """``size`` values of a state array, from ``start``."""

    array: Array
    start: int
    size: int


@dataclass(frozen=True)
class Product:
    """``output += matrix @ input`` in every trial, with a matrix that all trials share.

    A dense ``matrix`` is in panels. A sparse one has the ``starts`` of its rows, and the
    ``columns`` of its values.
    """

    action: Action
    when: Expr
    output: Span
    input: Span
    matrix: Array
    starts: Array | None = None
    columns: Array | None = None

    @property
    def arrays(self) -> list[Array]:
        own = self.output.array, self.input.array, self.matrix, self.starts, self.columns
        return [*(load.array for load in loads([self.when])), *filter(None, own)]

    @property
    def footprint(self) -> Footprint[Array]:
        return Footprint.of(self.arrays, [self.output.array])


LoopOrProduct = Loop | Product
