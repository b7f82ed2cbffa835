"""The synapses that make up a convolution, and the pathways that run along them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from brainlearn.host import free_bytes
from brainlearn.ir.expr import Expr
from brainlearn.ir.names import Kind, Name
from brainlearn.ir.program import Operation

# What Brian2 and a mirror keep for each synapse, and the tables that list them.
_BYTES_PER_SYNAPSE = 100


class Connections(NamedTuple):
    """For each synapse, the flat index of its source, its target and its entry of the weights.

    ``shape`` is that of the targets.
    """

    sources: np.ndarray
    targets: np.ndarray
    entries: np.ndarray
    shape: tuple[int, ...]


def check_room_for(synapses: float) -> None:
    if synapses >= 2**31 or synapses * _BYTES_PER_SYNAPSE > free_bytes():
        raise ValueError(f"it takes {synapses:,.0f} units or synapses, which is too many to hold")


class Axis(NamedTuple):
    """A convolution along one dimension. ``padding`` is what comes before the first source."""

    sources: int
    targets: int
    size: int
    stride: int
    dilation: int
    padding: int


@dataclass(frozen=True)
class Convolution:
    """Torch's convolution, in any number of dimensions."""

    channels: int
    filters: int
    groups: int
    axes: tuple[Axis, ...]

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return self.filters, self.channels // self.groups, *(axis.size for axis in self.axes)

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.channels, *(axis.sources for axis in self.axes)

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self.filters, *(axis.targets for axis in self.axes)

    def connections(self) -> Connections:
        """Ordered by source, and then by target."""
        filters, depth, *sizes = self.kernel_shape
        check_room_for(math.prod([depth, *self.target_shape, *sizes]))
        # Channels first. Each axis then pairs what is there with its own (source, target, entry).
        entries = np.arange(filters * depth)
        targets = entries // depth
        sources = targets // (filters // self.groups) * depth + entries % depth
        for axis in self.axes:
            target, entry = np.indices((axis.targets, axis.size)).reshape(2, -1)
            source = target * axis.stride + entry * axis.dilation - axis.padding
            inside = (source >= 0) & (source < axis.sources)
            sources = np.add.outer(sources * axis.sources, source[inside]).ravel()
            targets = np.add.outer(targets * axis.targets, target[inside]).ravel()
            entries = np.add.outer(entries * axis.size, entry[inside]).ravel()
        order = np.argsort(sources, kind="stable")
        return Connections(sources[order], targets[order], entries[order], self.target_shape)


@dataclass(frozen=True)
class Wired:
    """Synapses that form a convolution, with a table for each column of its `Connections`.

    Neurons count from the start of their whole groups, so the ``first`` of a subgroup is not zero.
    """

    convolution: Convolution
    weights: Name
    sources: Expr
    targets: Expr
    entries: Expr
    first_source: int
    first_target: int


@dataclass(frozen=True)
class ConvolvingPathway(Operation):
    """A pathway of such synapses, or what a pass has made of one. It means what any other does."""

    wired: Wired = field(kw_only=True)


def kernel_of(weights: Name) -> Name:
    """What a call supplies besides the weights, if they are trained as one kernel."""
    return weights.for_its(Kind.COEFFICIENT, "kernel")


def convolution(
    shape: Sequence[int],
    kernel_shape: Sequence[int],
    stride: ArrayLike = 1,
    padding: ArrayLike = 0,
    dilation: ArrayLike = 1,
    groups: int = 1,
) -> Convolution:
    """``shape`` is the input's (channels, *extents), and ``kernel_shape`` is (output channels,
    channels/groups, *sizes). ``padding`` may also be ``"same"`` or ``"valid"``.

    >>> line = convolution((1, 3), (1, 1, 2)).connections()
    >>> [each.tolist() for each in line[:3]], line.shape
    ([[0, 1, 1, 2], [0, 0, 1, 1], [0, 1, 0, 1]], (1, 2))
    """
    (channels, *extents), (filters, depth, *sizes) = shape, kernel_shape
    if len(extents) != len(sizes) or groups < 1 or depth * groups != channels or filters % groups:
        raise ValueError(
            f"a kernel of shape {tuple(kernel_shape)} with groups = {groups} does not fit an "
            f"input of shape {tuple(shape)}"
        )
    strides = whole_numbers("stride", stride, len(sizes))
    dilations = whole_numbers("dilation", dilation, len(sizes))
    reaches = [gap * (size - 1) for gap, size in zip(dilations, sizes, strict=True)]
    added = _padding(padding, reaches, strides)
    counts = [
        (extent + both_sides - reach - 1) // step + 1
        for extent, both_sides, reach, step in zip(extents, added, reaches, strides, strict=True)
    ]
    if min(counts) < 1:
        raise ValueError(
            f"a kernel of size {tuple(sizes)} is larger than its input, {tuple(shape)}"
        )
    before = [both_sides // 2 for both_sides in added]
    axes = map(Axis, extents, counts, sizes, strides, dilations, before)
    return Convolution(channels, filters, groups, tuple(axes))


def whole_numbers(name: str, given: ArrayLike, count: int, least: int = 1) -> list[int]:
    """``count`` numbers, for which a single one may stand."""
    values = np.ravel(given)
    usable = values.dtype.kind in "iuf" and len(values) in (1, count)
    if not usable or not ((values >= least) & (values < 2**31) & (values == values.round())).all():
        what = "a whole number" if count == 1 else f"1 or {count} whole numbers"
        raise ValueError(f"its {name} must be {what} of at least {least}, not {values.tolist()}")
    return np.broadcast_to(values, count).astype(int).tolist()


def _padding(padding: ArrayLike, reaches: list[int], strides: list[int]) -> list[int]:
    """What is added along each axis, on both sides together."""
    if not isinstance(padding, str):
        return [2 * each for each in whole_numbers("padding", padding, len(reaches), least=0)]
    if padding not in ("same", "valid"):
        raise ValueError(f"its padding must be 'same', 'valid' or whole numbers, not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ValueError("the padding 'same' needs a stride of 1")
    return reaches if padding == "same" else [0] * len(reaches)
