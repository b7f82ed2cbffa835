"""Take large products between layers out of the backward pass's time loop.

A block would read the whole matrix at every tick. If nothing leads back from a product's output to
its input, the steps before it can run all their ticks first. One matrix product then serves every
trial and tick, and the steps after it follow.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brainlearn.backends.cuda_sharing import written_by
from brainlearn.program.clocks import tick_array
from brainlearn.program.expr import ELEMENT, Array, DType, Role
from brainlearn.program.loops import Loop, Product, Step
from brainlearn.program.plan import Kernel
from brainlearn.program.program import Store
from brainlearn.program.torch_forms import PANEL

# A block reads a smaller matrix from its own cache.
SMALLEST_MATRIX = 2**15

# What passes between stages has a row for each tick of a launch. No Brian2 clock has this name.
_CLOCK = "this launch"
ROW_OF_TICK = tick_array(_CLOCK, "sample")


@dataclass(frozen=True)
class Bridge:
    """A product over all trials and ticks, from one stage's ``input`` to the next's ``output``."""

    input: Array
    matrix: Array
    output: Array

    def cross(self, arguments: dict[Array, Tensor]) -> None:
        panels = arguments[self.matrix].view(-1, len(self.input), PANEL)
        with torch.autocast(panels.device.type, enabled=False):
            arguments[self.output] = arguments[self.input] @ panels.transpose(0, 1).flatten(1)


def in_stages(kernel: Kernel) -> list[Kernel | Bridge]:
    """Kernels to run one after another on the same state, with a bridge between each two."""
    for place, step in enumerate(kernel.tick):
        if not kernel.backward or not isinstance(step, Product) or step.starts is not None:
            continue
        if len(step.matrix) < SMALLEST_MATRIX or (later := _downstream(kernel.tick, place)) is None:
            continue
        source, sink = (
            Array(f"{end}.{step.matrix.name}", span.size, DType.REAL, Role.SERIES, _CLOCK)
            for end, span in (("input", step.input), ("output", step.output))
        )
        given = Store(source, ELEMENT, step.input.array.at(ELEMENT + step.input.start))
        taken = Store(step.output.array, ELEMENT + step.output.start, sink.at(ELEMENT), adds=True)
        stages: tuple[list[Step], list[Step]] = [], []
        for position, other in enumerate(kernel.tick):
            if position == place:
                stages[0].append(Loop(step.name, step.when, (given,), len(source)))
                stages[1].append(Loop(step.name, step.when, (taken,), len(sink)))
            else:
                stages[position in later].append(other)
        return [
            *in_stages(replace(kernel, tick=tuple(stages[0]), end=())),
            Bridge(source, step.matrix, sink),
            *in_stages(replace(kernel, begin=(), tick=tuple(stages[1]))),
        ]
    return [kernel]


def _downstream(steps: tuple[Step, ...], place: int) -> set[int] | None:
    """The steps that depend on a product, unless they also share other changing arrays."""
    product = steps[place]
    assert isinstance(product, Product)
    others = {position: step for position, step in enumerate(steps) if position != place}
    reached, later = {product.output.array}, set[int]()
    while more := {k for k in others.keys() - later if not reached.isdisjoint(others[k].arrays)}:
        later |= more
        reached.update(*(written_by(others[k]) for k in more))
    earlier = frozenset().union(*(written_by(others[k]) for k in others.keys() - later))
    if product.input.array in reached or any(earlier.intersection(others[k].arrays) for k in later):
        return None
    return later
