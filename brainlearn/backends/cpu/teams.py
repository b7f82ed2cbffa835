"""Decide how the threads of a team share one trial's loops, and where they wait for each other.

Each thread keeps to the same neurons throughout, and is the only one to add to them. So sums keep
Brian2's order, and a neuron's state stays in one core's cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from brainlearn.backends.kernels import is_flags
from brainlearn.ir import ELEMENT, ROW, Array, Expr, Role, Store, Varies, loads, offset_of
from brainlearn.lowering import Loop, LoopOrProduct, is_distinct

_WORD = 64


class Split(Enum):
    COLUMNS = auto()
    ROWS = auto()
    TARGETS = auto()  # each thread walks every list, and adds only to its own neurons
    NONE = auto()  # the first thread does it all


def split_of(loop: LoopOrProduct) -> Split:
    if not isinstance(loop, Loop) or loop.serial or loop.log:
        return Split.NONE
    stores = [store for store in loop.stores if store.array.role is not Role.TOTAL]
    adding = {(store.array, store.index) for store in stores if store.adds}
    if len(adding) > len({array for array, _ in adding}):
        return Split.NONE
    if loop.starts is None and loop.columns > _WORD and all(map(_is_in_its_column, stores)):
        return Split.COLUMNS
    if loop.rows > _WORD and all(_is_in_its_row(store, loop) for store in stores):
        return Split.ROWS
    if not all(store.adds for store in stores):
        return Split.NONE
    places = {(len(store.array), store.index) for store in stores}
    delivers = loop.starts is not None and len(stores) == len(loop.stores) and len(places) == 1
    return Split.TARGETS if delivers else Split.NONE


def _is_in_its_column(store: Store) -> bool:
    offset = offset_of(store.index)
    return offset is not None and (not is_flags(store.array) or _starts_a_word(offset))


def _is_in_its_row(store: Store, loop: Loop) -> bool:
    if is_flags(store.array):
        return False
    if Varies.ELEMENT in store.index.varies:
        return loop.starts is not None and is_distinct(store.index)
    return offset_of(store.index, ROW) is not None


def _starts_a_word(offset: Expr) -> bool:
    if offset.op in ("add", "mul"):
        return (all if offset.op == "add" else any)(map(_starts_a_word, offset.args))
    return offset.op == "constant" and offset.value % _WORD == 0


@dataclass(frozen=True)
class _Access:
    """Accesses with the same ``owners`` never come to one place from two threads."""

    array: Array
    writes: bool
    owners: object

    def races(self, other: "_Access") -> bool:
        shared = self.owners is None or self.owners != other.owners
        return self.array is other.array and (self.writes or other.writes) and shared


def _accesses(loop: LoopOrProduct) -> Iterator[_Access]:
    split, written = split_of(loop), loop.footprint.writes
    if split is Split.NONE or not isinstance(loop, Loop):
        yield from (_Access(array, array in written, Split.NONE) for array in loop.arrays)
        return
    targets = [store.target for store in loop.stores]
    values = [store.value for store in loop.stores]
    for place in loads([*targets, *values, *filter(None, [loop.event])]):
        owners = loop.columns if split is Split.COLUMNS and place.index is ELEMENT else None
        if split is Split.TARGETS and place in targets:
            owners = len(place.array)
        yield _Access(place.array, place.array in written, owners)


def barriers_of(loops: Sequence[LoopOrProduct]) -> set[int]:
    """The loops before which the team meets, given that the last is followed by the first."""
    barriers: set[int] = set()
    pending: list[_Access] = []
    for number, loop in 2 * [*enumerate(loops)]:
        own = list(_accesses(loop))
        if number in barriers or any(each.races(earlier) for each in own for earlier in pending):
            barriers.add(number)
            pending = []
        pending += own
    return barriers
