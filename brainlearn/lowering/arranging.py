"""Give a convolution's pathway one kernel in place of a weight for each synapse.

The kernel is arranged by source. With a stride, a source meets only some of its entries, which
depend on its *phase*: its place modulo the stride. Those fill a *window* of neighbouring targets,
with the filters innermost. So a spike adds a few runs of whole vectors, if the targets are laid out
in the same way.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from brainlearn.gradients import fixed_weight
from brainlearn.ir import (
    ELEMENT,
    Array,
    Axis,
    Convolution,
    ConvolvingPathway,
    DType,
    Expr,
    Kind,
    Name,
    Role,
    Varies,
    Wired,
    apply,
    convert,
    derived,
    kernel_of,
    substitute,
    transform,
    walk,
)
from brainlearn.lowering.wiring import Wiring

_VECTOR = 8
_CHANNELS_PER_PANEL = 16  # as in backends/cpu/include/convolutions.h
# Dilation and groups fill a window with zeros. Past this many for each entry, lists are faster.
_MOST_PLACES_PER_ENTRY = 32


class Windows(NamedTuple):
    """Along one axis. ``padded`` counts the targets, with room for every window to overhang."""

    sources: int
    targets: int
    reach: int
    stride: int
    padding: int
    taps: int
    padded: int

    @classmethod
    def along(cls, axis: Axis) -> "Windows":
        reach = axis.dilation * (axis.size - 1) + 1
        taps = -(-reach // axis.stride)
        padded = max((axis.sources - 1 + axis.padding) // axis.stride + 1, axis.targets) + taps - 1
        return cls(axis.sources, axis.targets, reach, axis.stride, axis.padding, taps, padded)


@dataclass(frozen=True)
class Arrangement:
    """The sizes of a kernel as (channels, *phases, *taps, filters), and of its neurons' images."""

    convolution: Convolution

    @property
    def windows(self) -> list[Windows]:
        return [*map(Windows.along, self.convolution.axes)]

    @property
    def depth(self) -> int:
        """The filters, and zeros up to a whole vector."""
        return -(-self.convolution.filters // _VECTOR) * _VECTOR

    @property
    def panels(self) -> int:
        return -(-self.convolution.channels // _CHANNELS_PER_PANEL)

    @property
    def per_channel(self) -> int:
        return math.prod(each.stride * each.taps for each in self.windows) * self.depth

    @property
    def size(self) -> int:
        return self.convolution.channels * self.per_channel

    @property
    def size_in_panels(self) -> int:
        return self.panels * _CHANNELS_PER_PANEL * self.per_channel

    @property
    def target_image(self) -> int:
        return math.prod(each.padded for each in self.windows) * self.depth

    @property
    def source_image(self) -> int:
        return math.prod(each.sources for each in self.windows) * self.panels * _CHANNELS_PER_PANEL

    def place_of(self, entry: Expr) -> Expr:
        """Where an entry of torch's layout goes."""
        form = self.convolution
        number, channel, *offsets = _digits(entry, form.kernel_shape)
        group = apply("floordiv", number, form.filters // form.groups)
        phases, taps = [], []
        for axis, window, offset in zip(form.axes, self.windows, offsets, strict=True):
            steps, phase = _digits(offset * axis.dilation, (window.taps, axis.stride))
            phases.append((phase, axis.stride))
            taps.append((-steps + (window.taps - 1), window.taps))
        place = group * form.kernel_shape[1] + channel
        for digit, base in *phases, *taps, (number, self.depth):
            place = place * base + digit
        return place

    def in_panels(self, kernel: Array) -> Array:
        """An arranged kernel with its channels innermost, as the gradient to sources reads it."""
        shape = self.panels, self.per_channel, _CHANNELS_PER_PANEL
        panel, place, lane = _digits(ELEMENT, shape)
        channel = apply(
            "clip", panel * _CHANNELS_PER_PANEL + lane, 0, self.convolution.channels - 1
        )
        name, size = kernel.name.for_its(Kind.COEFFICIENT, "panels"), self.size_in_panels
        order = derived(
            name.for_its(Kind.COEFFICIENT, "order"), channel * self.per_channel + place, size
        )
        return derived(name, kernel.at(order.at(ELEMENT)), size)


def _digits(index: Expr, shape: tuple[int, ...]) -> list[Expr]:
    rests = (apply("floordiv", index, math.prod(shape[k + 1 :])) for k in range(len(shape)))
    return [apply("mod", rest, base) for rest, base in zip(rests, shape, strict=True)]


def arranged_places(wired: Wired) -> Expr:
    """The table of each synapse's place in the arranged kernel."""
    name = wired.weights.for_its(Kind.COEFFICIENT, "arranged")
    return derived(name, _places(wired).at(wired.entries), len(wired.entries.array)).at(ELEMENT)


def _places(wired: Wired) -> Array:
    name, form = wired.weights.for_its(Kind.COEFFICIENT, "places"), wired.convolution
    return derived(name, Arrangement(form).place_of(ELEMENT), math.prod(form.kernel_shape))


def through_kernel(pathway: ConvolvingPathway, wiring: Wiring) -> ConvolvingPathway | None:
    """None unless all that the pathway adds follows from one kernel."""
    wired, event = pathway.wired, pathway.event
    arrangement, entries = Arrangement(wired.convolution), math.prod(wired.convolution.kernel_shape)
    suits = len(wired.convolution.axes) == 2 and entries > 1 and pathway.size > 1
    if event is None or not suits or arrangement.size > _MOST_PLACES_PER_ENTRY * entries:
        return None
    if (kernel := _kernel(wired, entries, wiring)) is None:
        return None
    stores = []
    for number, store in enumerate(pathway.stores):
        weight, guard = fixed_weight(store, event) or (None, None)
        if weight is None or (values := _by_entry(weight, wired.weights, kernel)) is None:
            return None
        filled = apply("spread", values, _places(wired).at(ELEMENT), arrangement.size)
        name = Name(pathway.owner, f"kernel_{number}", Kind.COEFFICIENT)
        value = derived(name, filled, entries, arrangement.size).at(arranged_places(wired))
        value = value if guard is None else apply("where", guard, value, 0)
        stores.append(replace(store, value=apply(store.value.op, event, value, 0)))
    return replace(pathway, stores=tuple(stores))


def _kernel(wired: Wired, entries: int, wiring: Wiring) -> Array | None:
    """In torch's layout: what is trained, or else what fixed weights still have in common."""
    name, synapses = kernel_of(wired.weights), len(wired.entries.array)
    if not wiring.is_steady(trained := Array(name, entries, DType.WIDE, Role.SHARED)):
        return trained
    weights = Array(wired.weights, synapses, DType.WIDE, Role.SHARED).at(ELEMENT)
    if not wiring.is_steady(weights.array):
        return None
    kernel = derived(name, apply("spread", weights, wired.entries, entries), synapses, entries)
    return kernel if wiring.agree(kernel.at(wired.entries), weights, synapses) else None


def _by_entry(weight: Expr, weights: Name, kernel: Array) -> Expr | None:
    """What a synapse adds, for each entry of the kernel, if nothing else sets synapses apart."""

    def inlined(node: Expr) -> Expr:
        if node.op != "load" or node.index is not ELEMENT:
            return node
        if node.array.name == weights:
            return replace(kernel, dtype=node.dtype).at(ELEMENT)
        if (definition := node.array.definition) is None:
            return node
        return convert(transform([definition], inlined)[0], node.dtype)

    (value,) = transform([weight], inlined)
    own = {node for node in walk([value]) if node.op == "load" and node.array.name == kernel.name}
    (rest,) = substitute([value], {node: node.array.at(0) for node in own})
    return convert(value, DType.REAL) if own and Varies.ELEMENT not in rest.varies else None
