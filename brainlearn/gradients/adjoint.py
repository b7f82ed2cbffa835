"""Derive the operations of the backward pass from those of the forward pass."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from brainlearn.gradients.derivative import (
    as_if_silent,
    backpropagate,
    influenced,
    is_zero,
    values_only,
)
from brainlearn.gradients.sampling import is_plastic, sample_of
from brainlearn.gradients.tape import cheapest_cut
from brainlearn.ir import (
    ELEMENT,
    FALSE,
    TRUE,
    ZERO,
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
    derived,
    loads,
    place_and_shift,
    substitute,
    transform,
)


@lru_cache(1024)  # since every call of a mirror asks
def gradient_of(array: Array) -> Array:
    role = Role.TOTAL if array.role is Role.SHARED else array.role
    # One number that sums a term from every neuron, step and trial needs the wider type.
    # So does a coefficient that has it, since float32 may hold neither it nor its gradient.
    wide = array.dtype is DType.WIDE and array.definition is not None
    dtype = DType.WIDE if wide or (role is Role.TOTAL and array.size == 1) else DType.REAL
    return Array(array.name.for_its(Kind.GRADIENT), array.size, dtype, role, array.clock, of=array)


def varied_arrays(operations: Iterable[Operation], wanted: Iterable[Array]) -> frozenset[Array]:
    """The wanted arrays, and all that they come to influence."""
    varied = set(wanted)
    stores = [s for each in operations for s in each.stores if s.array.dtype.differentiable]
    while True:
        active = influenced((store.value for store in stores), varied)
        more = {store.array for store in stores if store.value in active} - varied
        if not more:
            return frozenset(varied)
        varied |= more


def rewound_arrays(operations: list[Operation], varied: frozenset[Array]) -> list[Array]:
    """Large state of which a tick changes little, and that every tick of the backward pass reads.

    That is synaptic state that only events change, and windows of recent events. The pass keeps its
    own copy and undoes the changes, which spares taping all of it each tick.
    """
    read = dict.fromkeys(
        load.array
        for each in operations
        if each.event is not None and each.event.array in varied
        for load in each.reads
        if load.array.role is Role.STATE and load.index is ELEMENT
    )
    for each in operations:
        for store in each.stores:
            if each.event is None or each.serial or store.index is not ELEMENT:
                read.pop(store.array, None)
    windows = (op.event.array for op in operations if op.event and _reads_a_window(op, varied))
    stored = {store.array for each in operations for store in each.stores}
    flags = (each for window in windows for each in (window, sample_of(window)) if each in stored)
    return [*dict.fromkeys([*read, *flags])]


def _reads_a_window(operation: Operation, varied: frozenset[Array]) -> bool:
    slides = operation.event is not None and place_and_shift(operation.event)[1] is not ZERO
    return slides and any(store.array in varied for store in operation.stores)


def on_events(operation: Operation) -> Operation:
    """A pathway as its triggered elements see it."""
    if operation.event is None:
        return operation
    event = operation.event
    triggered = operation.rewritten(lambda roots: substitute(roots, {event: TRUE}))
    return replace(triggered, event=event)


def in_order_of_events(operation: Operation) -> Operation:
    """A serial pathway as one in which every element runs, triggered or not."""
    if operation.event is None:
        return operation
    keys = apply("sort_order", place_and_shift(operation.event)[0])
    order = derived(Name(operation.owner, "order", Kind.COEFFICIENT), keys, operation.size).at(
        ELEMENT
    )
    operation = replace(operation, event=None)
    return operation.rewritten(lambda roots: substitute(roots, {ELEMENT: order}))


def _if_fired(operation: Operation, event: Expr) -> Operation:
    return on_events(replace(operation, event=event))


def _if_silent(operation: Operation, event: Expr) -> Operation:
    """Most rows are, and knowing so spares them the work of a spike."""
    stores = []
    for store in operation.stores:
        (value,) = transform(substitute([store.value], {event: FALSE}), _without_zero_terms)
        stores.append(replace(store, value=apply("where", apply("not", event), value, 0)))
    return replace(operation, stores=tuple(stores))


def _fired_in_one_pass(parts: list[Operation], event: Expr) -> list[Operation]:
    """They read the same synapses and share most of their arithmetic. Only the last overwrites."""
    stores = tuple(store for part in parts if part.event is event for store in part.stores)
    others = [part for part in parts if part.event is not event]
    return [*others, replace(parts[-1], stores=stores)]


def _without_zero_terms(node: Expr) -> Expr:
    return as_expr(0.0) if node.op == "mul" and is_zero(node) else node


def _without_zeros(operation: Operation) -> Operation:
    stores = (store for store in operation.stores if not (store.adds and is_zero(store.value)))
    return replace(operation, stores=tuple(stores))


class Adjoint:
    """Turns operations, in order, into forward ones that fill a tape and backward ones."""

    def __init__(
        self,
        varied: frozenset[Array],
        rewound: Container[Array] = (),
        state: Container[Array] = (),
        too_costly: Container[str] = (),
    ) -> None:
        self._too_costly = too_costly
        self._varied, self._rewound, self._state = varied, rewound, state
        self._gradients = {gradient_of(array) for array in varied}
        self._snapshots: dict[tuple[Array, Expr], Array] = {}
        self._tapes = 0

    def __call__(self, operations: Iterable[Operation]) -> tuple[list[Operation], list[Operation]]:
        forward: list[Operation] = []
        backward: list[Operation] = []
        for operation in operations:
            taping, undoing = self._differentiate(operation)
            forward += map(_without_zeros, taping)
            backward = undoing + backward
            written = {store.array for store in operation.stores}
            self._snapshots = {
                key: tape for key, tape in self._snapshots.items() if key[0] not in written
            }
        return forward, backward

    def _differentiate(self, operation: Operation) -> tuple[list[Operation], list[Operation]]:
        if operation.serial and any(store.array in self._varied for store in operation.stores):
            return self._serial(operation)
        triggered, event = on_events(operation), operation.event
        parts = [self._reverse(triggered, self._varied)]
        if event is not None and event.array in self._varied:
            parts = [*self._to_events(operation, event), *parts]
            if not operation.entangled:
                parts = _fired_in_one_pass(parts, event)
        saves, restores = [], []
        for store in operation.stores:
            if store.array in self._rewound:
                tape = self._tape(store.array.name, operation.size, store.array.dtype)
                saves.append(Store(tape, ELEMENT, store.target))
                restores.append(Store(store.array, store.index, tape.at(ELEMENT)))
        undo = replace(triggered, stores=tuple(restores))
        return self._with_tape(
            replace(triggered, stores=(*triggered.stores, *saves)), [undo, *parts]
        )

    def _to_events(self, operation: Operation, event: Expr) -> Iterator[Operation]:
        """Silent synapses take part only here: what they would have done is their gradient."""
        kept = sample_of(event.array).at(event.index)
        sampled = kept.array in self._state
        for plastic in False, True:
            own = tuple(
                each for each in operation.stores if (sampled and is_plastic(each)) == plastic
            )
            stores = self._reverse(replace(operation, stores=own), {event.array}).stores
            adding = tuple(store for store in stores if store.adds)
            part = replace(operation, stores=adding, event=kept if sampled else None)
            part = part.rewritten(as_if_silent)
            if sampled and event in loads(store.value for store in part.stores):
                yield from (_if_fired(part, event), _if_silent(part, event))
            else:
                yield part

    def _serial(self, operation: Operation) -> tuple[list[Operation], list[Operation]]:
        """Every element runs, in Brian2's order, and the backward pass undoes them in reverse."""
        operation = in_order_of_events(operation)
        forward, backward = self._with_tape(operation, [self._reverse(operation, self._varied)])
        mirrored = {ELEMENT: -ELEMENT + (operation.size - 1)}
        return forward, [
            each.rewritten(lambda roots: substitute(roots, mirrored)) for each in backward
        ]

    def _reverse(self, operation: Operation, arrays: Container[Array]) -> Operation:
        stores = [store for store in operation.stores if store.array in self._varied]
        entangled = operation.entangled
        seeds, replaced = [], [s for s in stores if not s.adds and s.array.role is Role.STATE]
        for place, store in enumerate(stores):
            seed = gradient_of(store.array).at(store.index)
            for later in stores[place + 1 :] if entangled else ():
                if later.array is store.array and not later.adds:  # which may overwrite it
                    seed = apply("where", apply("eq", later.index, store.index), 0, seed)
            seeds.append((store.value, seed))
        gradients, results = backpropagate(seeds, arrays), []
        for store in replaced:
            rest = ZERO if entangled else gradients.pop(store.target, ZERO)
            results.append(Store(gradient_of(store.array), store.index, rest))
        results += [
            Store(gradient_of(load.array), load.index, gradient, adds=True)
            for load, gradient in gradients.items()
        ]
        changes = tuple(store for store in results if store.adds or store.value is not store.target)
        return replace(operation, stores=changes)

    def _is_gradient(self, node: Expr) -> bool:
        return node.op == "load" and node.array in self._gradients

    def _is_lost(self, node: Expr) -> bool:
        if node.op != "load" or node.array.role is not Role.STATE:
            return False
        return node.array not in self._gradients and node.array not in self._rewound

    def _tape(self, name: Name, size: int, dtype: DType) -> Array:
        self._tapes += 1
        return Array(name.for_its(Kind.TAPE, f"tape {self._tapes}"), size, dtype, Role.TAPE)

    def _with_tape(
        self, forward: Operation, parts: list[Operation]
    ) -> tuple[list[Operation], list[Operation]]:
        forward = forward.rewritten(values_only)
        parts = [part.rewritten(values_only) for part in parts if part.stores]
        copies = []
        kept: dict[Expr, Expr] = {}
        for load in self._worth_a_snapshot(forward, parts):
            array = load.array
            if (array, forward.when) not in self._snapshots:
                tape = self._tape(array.name, len(array), array.dtype)
                self._snapshots[array, forward.when] = tape
                copy = Store(tape, ELEMENT, array.at(ELEMENT))
                copies.append(
                    Operation(Action.COPY, array.name.owner, len(array), (copy,), forward.when)
                )
            (index,) = substitute([load.index], kept)
            kept[load] = self._snapshots[array, forward.when].at(index)
        parts = [part.rewritten(lambda roots: substitute(roots, kept)) for part in parts]

        needed = [root for part in parts for root in part.expressions]
        cut = cheapest_cut(needed, self._is_lost, self._is_gradient, self._too_costly)
        taped = {
            node: self._tape(Name(forward.owner, "value"), forward.size, node.dtype).at(ELEMENT)
            for node in cut
        }
        saves = (Store(place.array, ELEMENT, node) for node, place in taped.items())
        parts = [part.rewritten(lambda roots: substitute(roots, taped)) for part in parts]
        return [*copies, replace(forward, stores=(*forward.stores, *saves))], parts

    def _worth_a_snapshot(self, forward: Operation, parts: list[Operation]) -> list[Expr]:
        """Loads whose whole array is kept, rather than a value for each element that runs."""
        changing = {store.array for store in forward.stores} if forward.serial else set()
        chosen = []
        for part in parts:
            beyond_events = forward.event is not None and part.event is not forward.event
            for load in filter(self._is_lost, loads(part.expressions)):
                small = len(load.array) < forward.size
                if load.array not in changing and (small or beyond_events or load is part.event):
                    chosen.append(load)
        return chosen
