"""Find the three products of a convolution: its delivery, and the gradients of its two factors."""

import math
from dataclasses import dataclass, field
from enum import Enum

from brainlearn.ir import (
    ELEMENT,
    ZERO,
    Array,
    ConvolvingPathway,
    DType,
    Expr,
    InvalidProgram,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    apply,
    convert,
    substitute,
)
from brainlearn.lowering.arranging import Arrangement, arranged_places
from brainlearn.lowering.loops.kinds import Loop, LoopOrProduct, Product, Span
from brainlearn.lowering.loops.products import Factor, factors_of, is_plain, multiply, terms_of
from brainlearn.lowering.wiring import Wiring, through


class Towards(Enum):
    """What a product adds to."""

    TARGETS = "targets"
    KERNEL = "kernel"
    SOURCES = "sources"


@dataclass(frozen=True)
class ConvolutionProduct(Product):
    """A product whose ``matrix`` is an arranged kernel, for the sources that have ``events``.

    Going backward, ``input`` is the gradient of the targets. ``images`` is scratch space for the
    neurons' values with the channels innermost, and ``panels`` is the kernel in that order.
    """

    towards: Towards = field(kw_only=True)
    arrangement: Arrangement = field(kw_only=True)
    events: Span | None = field(kw_only=True)
    images: Array = field(kw_only=True)
    panels: Array | None = field(kw_only=True)

    @property
    def arrays(self) -> list[Array]:
        events = self.events.array if self.events else None
        return [*super().arrays, *filter(None, (events, self.images, self.panels))]

    @property
    def work(self) -> int:
        pixels = math.prod(window.padded for window in self.arrangement.windows)
        return pixels * self.arrangement.size

    def verify(self, title: str) -> None:
        sizes, form = self.arrangement, self.arrangement.convolution
        sources, targets = math.prod(form.source_shape), math.prod(form.target_shape)
        given, written = {
            Towards.TARGETS: (sources, targets),
            Towards.KERNEL: (targets, sizes.size),
            Towards.SOURCES: (targets, sources),
        }[self.towards]
        needs = [(self.input, given), (self.output, written), (self.events, sources)]
        needs += [(_whole(self.matrix), sizes.size), (_whole(self.images), sizes.target_image)]
        if self.panels:
            needs.append((_whole(self.images), sizes.target_image + sizes.source_image))
            needs.append((_whole(self.panels), sizes.size_in_panels))
        for span, size in needs:
            if span and not 0 <= span.start <= len(span.array) - size:
                raise InvalidProgram(f"{title}: {span.array.name} does not fit its convolution")


def _is_to_events(store: Store) -> bool:
    return store.array.of is not None and store.array.of.dtype is DType.EVENT


def _whole(array: Array) -> Span:
    return Span(array, 0, len(array))


class Convolutions:
    """Lays out what `through_kernel` and the adjoint have made of pathways."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._count = wiring, 0

    def of(self, operation: Operation) -> list[LoopOrProduct] | None:
        """The loops that carry out an operation, or None unless it is all convolution."""
        if not isinstance(operation, ConvolvingPathway):
            return None
        # Stores that meet at one array take turns synapse by synapse, which decides the rounding.
        forward = [store.array for store in operation.stores if store.array.of is None]
        if len(set(forward)) < len(forward) or not all(store.adds for store in operation.stores):
            return None
        found = [
            self._loops(operation, store, term)
            for store in operation.stores
            for term in terms_of(store.value)
        ]
        return [loop for each in found for loop in each or ()] if all(found) else None

    def _scratch(self, size: int) -> Array:
        self._count += 1
        name = Name("", "scratch", Kind.SCRATCH, f"convolution {self._count}")
        return Array(name, size, DType.REAL, Role.STATE)

    def _span(self, place: Expr, wired: Expr, first: int, size: int) -> Span | None:
        """What ``place`` reaches, if it follows a table that has ``size`` values from ``first``."""
        count = len(wired.array)
        own, theirs = (self._wiring.values(table, count) for table in (place.index, wired))
        if own is None or theirs is None or len((shifts := own - theirs)[shifts != shifts[0]]):
            return None
        return Span(place.array, first + int(shifts[0]), size)

    def _loops(
        self, pathway: ConvolvingPathway, store: Store, term: Expr
    ) -> list[LoopOrProduct] | None:
        wired, places = pathway.wired, arranged_places(pathway.wired)
        sizes, form = Arrangement(wired.convolution), wired.convolution
        sources = wired.sources, wired.first_source, math.prod(form.source_shape)
        targets = wired.targets, wired.first_target, math.prod(form.target_shape)
        factors = factors_of(term)
        of_target = through(wired.targets, [each for each, _ in factors])
        at_target = [factor for factor in factors if factor[0] in of_target]
        kernels = [each for each, _ in factors if each not in of_target]
        if len(kernels) != (store.index is not places):
            return None
        if kernels and (kernels[0].op != "load" or kernels[0].index is not places):
            return None
        events = None if pathway.event is None else self._span(pathway.event, *sources)
        if pathway.event is not None and events is None:
            return None

        def product(towards: Towards, output: Span, given: Span, kernel: Array) -> Product:
            dense = towards is Towards.SOURCES
            return ConvolutionProduct(
                pathway.action,
                pathway.when,
                output,
                given,
                kernel,
                towards=towards,
                arrangement=sizes,
                events=events,
                images=self._scratch(sizes.target_image + sizes.source_image * dense),
                panels=sizes.in_panels(kernel) if dense else None,
            )

        def each_target(*stores: Store) -> Loop:
            return Loop(pathway.action, pathway.when, stores, targets[2])

        own = ELEMENT + wired.first_target
        at_target = [(substitute([x], {wired.targets: own})[0], kind) for x, kind in at_target]
        if store.index is wired.targets:
            if events is None or not all(condition for _, condition in at_target):
                return None
            sink, before, after = self._sink(store.array.at(own), at_target, *targets[1:])
            delivery = product(Towards.TARGETS, sink, events, kernels[0].array)
            return [*map(each_target, before), delivery, *map(each_target, after)]

        value, before = multiply(at_target), []
        if is_plain(value) and value.index is own:
            given = Span(value.array, *targets[1:])
        else:
            given = _whole(self._scratch(targets[2]))
            before.append(Store(given.array, ELEMENT, value))
        if store.index is places and events and store.array.of and store.array.dtype is DType.REAL:
            found = product(Towards.KERNEL, _whole(store.array), given, store.array.of)
        elif _is_to_events(store) and (to := self._span(store.target, *sources)):
            found = product(Towards.SOURCES, to, given, kernels[0].array)
        else:
            return None
        return [*map(each_target, before), found]

    def _sink(
        self, place: Expr, guards: list[Factor], first: int, size: int
    ) -> tuple[Span, list[Store], list[Store]]:
        """What a delivery adds to, with the stores that fill it before and empty it after."""
        if is_plain(place) and not guards:
            return Span(place.array, first, size), [], []
        scratch = self._scratch(size)
        # A sum that starts from the variable rounds as Brian2's does, unless that is the wider.
        narrow = place.dtype is DType.REAL
        value = scratch.at(ELEMENT) if narrow else place + convert(scratch.at(ELEMENT), place.dtype)
        for guard, _ in guards:
            value = apply("where", guard, value, place)
        before = Store(scratch, ELEMENT, place if narrow else ZERO)
        return _whole(scratch), [before], [Store(place.array, place.index, value)]
