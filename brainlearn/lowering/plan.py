"""The loops of a forward and a backward kernel."""

from dataclasses import dataclass

from brainlearn.ir import (
    ELEMENT,
    PANEL,
    ROW,
    Array,
    DType,
    InvalidProgram,
    Kind,
    Role,
    Store,
    Verifier,
    tick_array,
)
from brainlearn.lowering.loops import ConvolutionProduct, LoopOrProduct, Product


@dataclass(frozen=True)
class Kernel:
    """One direction of a run: loops to ``begin`` it, for each ``tick``, and to ``end`` it.

    Its state starts with the ``resident`` arrays, which the caller reads and writes in place.
    Each group of ``interleaved`` arrays is laid out element by element.
    """

    begin: tuple[LoopOrProduct, ...]
    tick: tuple[LoopOrProduct, ...]
    end: tuple[LoopOrProduct, ...]
    backward: bool = False
    resident: tuple[Array, ...] = ()
    interleaved: tuple[tuple[Array, ...], ...] = ()

    @property
    def arrays(self) -> list[Array]:
        used = [array for loop in (*self.begin, *self.tick, *self.end) for array in loop.arrays]
        samples = [tick_array(array.clock, "sample") for array in used if array.clock]
        return list(dict.fromkeys([*used, *samples]))

    @property
    def arguments(self) -> list[Array]:
        """The arrays that the caller supplies. The kernel lays out the state and the tape."""
        return [each for each in self.arrays if each.role not in (Role.STATE, Role.TAPE, Role.LOG)]


@dataclass(frozen=True)
class Plan:
    """``varied`` are the arrays that gradients pass through. With none, there is no backward."""

    forward: Kernel
    backward: Kernel | None
    varied: frozenset[Array]

    @property
    def tape(self) -> list[Array]:
        return [array for array in self.forward.arrays if array.role is Role.TAPE]


def is_resident(array: Array) -> bool:
    """Queues grow with the longest delay and are seldom looked at, so no call copies them."""
    return array.name.kind in (Kind.QUEUE, Kind.SAMPLE)


def boundary(array: Array, side: str) -> Array:
    """A state array as the caller holds it at the ``start`` or the ``end``."""
    dtype = {DType.BOOL: DType.INT, DType.EVENT: DType.REAL}.get(array.dtype, array.dtype)
    return Array(array.name.for_its(Kind.BOUNDARY, side), array.size, dtype, Role.TRIAL)


def verify_plan(plan: Plan, verifier: Verifier) -> None:
    for kernel in filter(None, (plan.forward, plan.backward)):
        for loop in (*kernel.begin, *kernel.tick, *kernel.end):
            title = f"a loop of a {loop.action.value}"
            if isinstance(loop, ConvolutionProduct):
                loop.verify(title)
                continue
            if isinstance(loop, Product):
                _verify_product(title, loop, verifier)
                continue
            counters = {ELEMENT: (0, loop.columns - 1), ROW: (0, loop.rows - 1)}
            verifier.stores(title, loop.stores, counters, loop.when, loop.event)
            if loop.starts is not None:
                verifier.loads(title, [loop.starts.at(loop.list_of_row + 1)], counters)
                verifier.table(title, loop.starts, loop.rows + 1, loop.columns)


def _verify_product(title: str, product: Product, verifier: Verifier) -> None:
    for span in product.output, product.input:
        store = Store(span.array, ELEMENT + span.start, product.matrix.at(0), adds=True)
        verifier.stores(title, [store], {ELEMENT: (0, span.size - 1)}, product.when)
    if product.starts and product.columns:
        verifier.table(title, product.starts, product.output.size + 1, len(product.matrix))
        verifier.table(title, product.columns, len(product.matrix), product.input.size - 1)
    elif len(product.matrix) != -(-product.output.size // PANEL) * PANEL * product.input.size:
        raise InvalidProgram(f"{title}: its matrix does not fit its input and output")
