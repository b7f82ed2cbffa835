"""Leave out of the forward pass what exists only for a gradient, unless the tape needs it."""

from dataclasses import replace

from brainlearn.ir import Array, Kind, Operation, Role, Store, loads

_FOR_GRADIENTS = Kind.WITHOUT_UPSTROKE, Kind.SAMPLE


def without_unused(operations: list[Operation]) -> list[Operation]:
    stores = [store for each in operations for store in each.stores]
    used: set[Array] = set()

    def is_needed(store: Store) -> bool:
        optional = store.array.role is Role.STATE and store.array.name.kind in _FOR_GRADIENTS
        return not optional or store.array in used

    while more := {load.array for load in loads(s.value for s in stores if is_needed(s))} - used:
        used |= more
    return [replace(each, stores=tuple(filter(is_needed, each.stores))) for each in operations]
