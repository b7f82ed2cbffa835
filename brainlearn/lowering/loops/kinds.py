"""The loops that a kernel is made of. They say how to walk over an operation's elements."""

from dataclasses import dataclass

from brainlearn.ir import Action, Array, Expr, Footprint, Role, Store, loads


@dataclass(frozen=True)
class Loop:
    """Run ``stores`` for each ROW up to ``rows`` and, within it, each ELEMENT up to ``columns``.

    With an ``event``, a load at a constant offset from ROW, only the triggered rows run. With
    ``starts``, ELEMENT runs from ``starts[ROW]`` to ``starts[ROW + 1]`` instead.
    """

    action: Action
    when: Expr
    stores: tuple[Store, ...]
    columns: int
    rows: int = 1
    event: Expr | None = None
    starts: Array | None = None

    @property
    def serial(self) -> bool:
        """Whether the elements of a row must run one after another."""
        return any(store.may_overwrite_another for store in self.stores)

    @property
    def arrays(self) -> list[Array]:
        roots = [part for store in self.stores for part in (store.target, store.value)]
        roots += [self.when, *([self.event] if self.event else [])]
        return [load.array for load in loads(roots)] + ([self.starts] if self.starts else [])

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
