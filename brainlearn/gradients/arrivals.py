"""Let a delayed spike find its gradient when it is sent, in a ring of its targets' gradients.

Otherwise each source would be visited once for every step of the longest delay. The ring holds
zeros, whose only use is their derivative, so the forward pass never touches it.
"""

from dataclasses import replace

import numpy as np

from brainlearn.gradients.derivative import zero_with_slope
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    Delays,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Program,
    Role,
    Store,
    Varies,
    apply,
    substitute,
)

_LARGEST_RING = 2**30


def fixed_weight(store: Store, event: Expr) -> tuple[Expr, Expr | None] | None:
    """The weight, and any guard on the target, of a store that adds a shared weight on an event."""
    value, guard = store.value, None
    if not store.adds or value.dtype is not DType.REAL or value.op not in ("gate", "where"):
        return None
    if value.args[0] is not event or not value.args[2].equals(0):
        return None
    weight = value.args[1]
    if weight.op == "where" and weight.args[0].op == "load" and weight.args[2].equals(0):
        guard, weight = weight.args[:2]
    if weight.varies & (Varies.TIME | Varies.TRIAL) or (guard and guard.index is not store.index):
        return None
    return weight, guard


def through_rings(program: Program) -> Program:
    """The same values, for the pathways that add fixed weights after delays that differ."""
    rings: dict[str, list[Operation]] = {}
    for each in program.operations:
        delays = program.delays.get(each.owner)
        if each.action is Action.PATHWAY and delays and _suits(each, delays):
            rings[each.owner] = _ring_operations(each, delays)
    operations = []
    for each in program.operations:
        if each.owner in rings and each.event is None:  # it enters events in the window
            stores = (replace(s, value=apply("detached", s.value)) for s in each.stores)
            operations.append(replace(each, stores=tuple(stores)))
        else:
            operations.append(each)
            operations += rings.get(each.owner, []) if each.action is Action.PATHWAY else []
    arrays = (store.array for own in rings.values() for store in own[0].stores)
    values = {array.name: np.zeros(len(array)) for array in arrays}
    return replace(program, operations=tuple(operations), values=program.values | values)


def _suits(pathway: Operation, delays: Delays) -> bool:
    return all(
        pathway.event is not None
        and store.value.op == "gate"
        and fixed_weight(store, pathway.event)
        and not store.index.varies & (Varies.TIME | Varies.TRIAL)
        and delays.window.length * len(store.array) <= _LARGEST_RING
        for store in pathway.stores
    )


def _ring_operations(pathway: Operation, delays: Delays) -> list[Operation]:
    """One that sends into the rings, and for each ring one that takes out what has arrived."""
    assert pathway.event is not None
    sent, taken = [], []
    for number, store in enumerate(pathway.stores):
        weight, guard = fixed_weight(store, pathway.event) or (store.value, None)
        targets = len(store.array)
        size, now = delays.window.length * targets, delays.window.slot * targets
        name = Name(pathway.owner, f"arriving_{number}", Kind.QUEUE)
        ring = Array(name, size, DType.REAL, Role.STATE)
        place = apply("wrap", (delays.age * targets + store.index) + now, size)
        sent.append(Store(ring, place, zero_with_slope(weight, delays.source), adds=True))
        due = ring.at(now + ELEMENT)
        arrived = zero_with_slope(1, due)
        if guard is not None:
            arrived = apply("where", *substitute([guard], {store.index: ELEMENT}), arrived, 0)
        emptied = Store(ring, due.index, zero_with_slope(-1, due), adds=True)
        stores = Store(store.array, ELEMENT, arrived, adds=True), emptied
        taken.append(Operation(Action.QUEUE, pathway.owner, targets, stores, pathway.when))
    return [replace(pathway, stores=tuple(sent), event=delays.source), *taken]
