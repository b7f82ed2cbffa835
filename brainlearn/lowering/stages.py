"""Take large products out of the backward pass's time loop.

Between layers, a block would read the whole matrix at every tick. If nothing leads back from a
product's output to its input, the loops before it can run all their ticks first. One matrix product
then serves every trial and tick, and the loops after it follow.

The gradient of dense weights leaves the loop too. Each tick keeps its events and what they would
add, and one product at the end sums those over all trials and ticks.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from torch import Tensor

from brainlearn.ir import (
    ELEMENT,
    PANEL,
    ROW,
    TRUE,
    Array,
    DType,
    Footprint,
    Kind,
    Role,
    Store,
    Varies,
    apply,
    convert,
    loads,
    substitute,
    tick_array,
)
from brainlearn.lowering.loops import Loop, LoopOrProduct, Product
from brainlearn.lowering.plan import Kernel

# A block reads a smaller matrix from its own cache.
SMALLEST_MATRIX = 2**15

# What passes between stages has a row for each tick of a launch. No Brian2 clock has this name.
_CLOCK = "this launch"
ROW_OF_TICK = tick_array(_CLOCK, "sample")


@dataclass(frozen=True)
class ProductOfAllTicks:
    """A product over all trials and ticks, from one stage's ``input`` to the next's ``output``."""

    input: Array
    matrix: Array
    output: Array

    @property
    def kept(self) -> tuple[Array, ...]:
        return (self.input,)

    def run(self, arguments: dict[Array, Tensor]) -> None:
        panels = arguments[self.matrix].view(-1, len(self.input), PANEL)
        given = arguments[self.input]
        product = given.flatten(0, 1) @ panels.transpose(0, 1).flatten(1)
        arguments[self.output] = product.unflatten(0, given.shape[:2])


@dataclass(frozen=True)
class WeightGradient:
    """Adds the outer products of ``events`` and ``gradients``, over all trials and ticks."""

    events: Array
    gradients: Array
    total: Array

    @property
    def kept(self) -> tuple[Array, ...]:
        return self.events, self.gradients

    def run(self, arguments: dict[Array, Tensor]) -> None:
        events, gradients = (arguments[each].flatten(0, 1) for each in self.kept)
        arguments[self.total].view(events.shape[1], -1).addmm_(events.T, gradients)


def without_weight_gradients(kernel: Kernel) -> tuple[Kernel, list[WeightGradient]]:
    tick: list[LoopOrProduct] = []
    products: list[WeightGradient] = []
    for loop in kernel.tick:
        if not isinstance(loop, Loop) or loop.event is None:
            tick.append(loop)
            continue
        outer = [store for store in loop.stores if _is_outer_product(store, loop)]
        for store in outer:
            sides = (
                (substitute([loop.event], {ROW: ELEMENT})[0], loop.rows),
                (store.value, loop.columns),
            )
            kept: list[Array] = []
            for value, size in sides:
                kept.append(_for_each_tick(store.array, f"{len(products)} {len(kept)}", size))
                value = apply("where", loop.when, convert(value, DType.REAL), 0)
                tick.append(Loop(loop.action, TRUE, (Store(kept[-1], ELEMENT, value),), size))
            products.append(WeightGradient(kept[0], kept[1], store.array))
        if rest := tuple(store for store in loop.stores if store not in outer):
            tick.append(replace(loop, stores=rest))
    return replace(kernel, tick=tuple(tick)), products


def _is_outer_product(store: Store, loop: Loop) -> bool:
    size, array = loop.rows * loop.columns, store.array
    large = size >= SMALLEST_MATRIX and min(loop.rows, loop.columns) ** 2 >= SMALLEST_MATRIX / 32
    if (
        not large
        or loop.starts
        or (array.role, array.dtype, array.size) != (Role.TOTAL, DType.REAL, size)
    ):
        return False
    written = loop.footprint.writes.intersection(load.array for load in loads([store.value]))
    own_cell = store.index is ROW * loop.columns + ELEMENT
    return own_cell and Varies.ROW not in store.value.varies and not written


def _for_each_tick(owner: Array, note: str, size: int) -> Array:
    return Array(owner.name.for_its(Kind.SCRATCH, note), size, DType.REAL, Role.SERIES, _CLOCK)


def split_at_products(kernel: Kernel) -> list[Kernel | ProductOfAllTicks]:
    """Kernels to run one after another on the same state, with a product between each two."""
    for place, loop in enumerate(kernel.tick):
        if not kernel.backward or not isinstance(loop, Product) or loop.starts is not None:
            continue
        if len(loop.matrix) < SMALLEST_MATRIX or (later := _downstream(kernel.tick, place)) is None:
            continue
        source = _for_each_tick(loop.matrix, "input", loop.input.size)
        sink = _for_each_tick(loop.matrix, "output", loop.output.size)
        given = Store(source, ELEMENT, loop.input.array.at(ELEMENT + loop.input.start))
        taken = Store(loop.output.array, ELEMENT + loop.output.start, sink.at(ELEMENT), adds=True)
        stages: tuple[list[LoopOrProduct], list[LoopOrProduct]] = [], []
        for position, other in enumerate(kernel.tick):
            if position == place:
                stages[0].append(Loop(loop.action, loop.when, (given,), len(source)))
                stages[1].append(Loop(loop.action, loop.when, (taken,), len(sink)))
            else:
                stages[position in later].append(other)
        return [
            *split_at_products(replace(kernel, tick=tuple(stages[0]), end=())),
            ProductOfAllTicks(source, loop.matrix, sink),
            *split_at_products(replace(kernel, begin=(), tick=tuple(stages[1]))),
        ]
    return [kernel]


def _downstream(loops: tuple[LoopOrProduct, ...], place: int) -> set[int] | None:
    """The loops that depend on a product, unless they also share other changing arrays."""
    product = loops[place]
    assert isinstance(product, Product)
    others = {k: loop.footprint for k, loop in enumerate(loops) if k != place}
    after, later = Footprint.of(writes=[product.output.array]), set[int]()
    while more := {k for k in others.keys() - later if others[k].reads & after.writes}:
        later |= more
        after = reduce(or_, (others[k] for k in more), after)
    before = reduce(
        or_, (others[k] for k in others.keys() - later), Footprint.of([product.input.array])
    )
    return None if before.conflicts(after) else later
