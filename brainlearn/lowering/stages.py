"""Take large products between layers out of the backward pass's time loop.

A block would read the whole matrix at every tick. If nothing leads back from a product's output to
its input, the loops before it can run all their ticks first. One matrix product then serves every
trial and tick, and the loops after it follow.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from brainlearn.ir import ELEMENT, PANEL, Array, DType, Footprint, Kind, Role, Store, tick_array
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

    def run(self, arguments: dict[Array, Tensor]) -> None:
        panels = arguments[self.matrix].view(-1, len(self.input), PANEL)
        with torch.autocast(panels.device.type, enabled=False):
            arguments[self.output] = arguments[self.input] @ panels.transpose(0, 1).flatten(1)


def split_at_products(kernel: Kernel) -> list[Kernel | ProductOfAllTicks]:
    """Kernels to run one after another on the same state, with a product between each two."""
    for place, loop in enumerate(kernel.tick):
        if not kernel.backward or not isinstance(loop, Product) or loop.starts is not None:
            continue
        if len(loop.matrix) < SMALLEST_MATRIX or (later := _downstream(kernel.tick, place)) is None:
            continue
        source, sink = (
            Array(
                loop.matrix.name.for_its(Kind.SCRATCH, end),
                span.size,
                DType.REAL,
                Role.SERIES,
                _CLOCK,
            )
            for end, span in (("input", loop.input), ("output", loop.output))
        )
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
