"""Decide how the threads of a block share a loop, and which loops can run side by side."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from brainlearn.backends.kernels import is_flags
from brainlearn.ir import (
    ELEMENT,
    ROW,
    DType,
    Expr,
    Footprint,
    Kind,
    Role,
    Store,
    Varies,
    loads,
    offset_of,
    substitute,
)
from brainlearn.lowering import Loop, is_distinct

WARP = 32
_LONGEST_OWN_ROW = 4096


def warps_for(threads: int, most: int) -> int:
    return max(min(-(-threads // WARP), most), 1)


class Access(Enum):
    """How a store reaches its place."""

    OWN = auto()  # no other thread has the same one
    FLAGS = auto()  # a warp's flags are neighbours
    ATOMIC = auto()
    IN_ORDER = auto()  # lanes with the same place take turns
    POSTED = auto()  # a later task adds up each place's terms, in order
    WARP_SUM = auto()  # all the lanes have the same place
    REGISTER = auto()  # all the threads have the same place throughout


def _counts(store: Store) -> bool:
    """Whole numbers add up to the same in any order."""
    value = store.value.args[0] if store.value.op == "convert" else store.value
    return store.array.name.kind is Kind.COUNT and value.dtype in (DType.BOOL, DType.EVENT)


class Sharing:
    """A loop's threads own its elements or, on a grid, its columns.

    Where several add to one place, the backward pass uses atomics. The forward pass must give the
    same spikes in every run, so it leaves such a loop to one warp or, ``in_crew``, posts the terms.
    ``in_order`` also forbids it to regroup a sum.
    """

    def __init__(self, loop: Loop, backward: bool, in_order: bool, in_crew: bool) -> None:
        self._loop, self._backward, self._in_order = loop, backward, in_order
        self._in_crew = in_crew
        self.is_grid = loop.starts is None and loop.rows > 1
        self.serial = any(not store.adds and not self._owns(store) for store in loop.stores)
        self.access = {store: self._access(store) for store in loop.stores}
        contested = (Access.IN_ORDER, Access.WARP_SUM)
        ordered = (s for s, access in self.access.items() if access in contested and not _counts(s))
        self.one_warp = self.serial or (not backward and any(ordered))

    def _is_own_cell(self, index: Expr) -> bool:
        """Whether the index differs for each row and column of a grid."""
        cell = ROW * self._loop.columns + ELEMENT
        (flat,) = substitute([index], {cell: ELEMENT})
        (still,) = substitute([index], {cell: ROW})
        return Varies.ELEMENT not in still.varies and is_distinct(flat)

    def _owns(self, store: Store) -> bool:
        if self._loop.columns == self._loop.rows == 1:
            return True
        return is_distinct(store.index) or (self.is_grid and self._is_own_cell(store.index))

    def _access(self, store: Store) -> Access:
        array, loop = store.array, self._loop
        if array.role is Role.TOTAL and store.index.op == "constant":
            return Access.REGISTER
        if not store.adds:
            together = loop.starts is None and not self.serial and offset_of(store.index)
            return Access.FLAGS if together and is_flags(array) else Access.OWN
        only_place = all(each.index is store.index for each in loop.stores if each.array == array)
        if self.serial or (self._owns(store) and only_place):
            # An atomic addition to global memory does not wait for the old value.
            return Access.OWN if array.role is Role.STATE else Access.ATOMIC
        whole = array.dtype is DType.INT
        by_warp = self._backward or loop.event is None if self._in_crew else loop.starts is None
        same_place = by_warp and Varies.ELEMENT not in store.index.varies
        if same_place and only_place and not whole and (_counts(store) or not self._in_order):
            return Access.WARP_SUM
        if self._backward or whole:
            return Access.ATOMIC
        return Access.POSTED if self._in_crew else Access.IN_ORDER

    @property
    def rows_are_independent(self) -> bool:
        return not self.one_warp and all(
            access in (Access.ATOMIC, Access.POSTED, Access.WARP_SUM, Access.REGISTER)
            or self._is_own_cell(store.index)
            for store, access in self.access.items()
        )

    @property
    def needs_no_list(self) -> bool:
        """Whether each warp of a crew can find its own events, and run their rows alone."""
        loop = self._loop
        if not self._in_crew or loop.event is None or self.one_warp:
            return False
        short = self.is_grid and loop.columns <= _LONGEST_OWN_ROW
        apart = self.rows_are_independent and Access.FLAGS not in self.access.values()
        return loop.starts is not None or (short and apart)

    @property
    def only_sums_rows(self) -> bool:
        """Whether each row just adds up its columns, as it does for the gradient of its event."""
        store, *others = self._loop.stores
        own_place = store.array.role is Role.STATE and offset_of(store.index, ROW) is not None
        read = any(load.array is store.array for load in loads([store.value]))
        sums = self.is_grid and self.access[store] is Access.WARP_SUM
        return sums and own_place and not (others or read or self.one_warp)

    @property
    def only_sums_columns(self) -> bool:
        """Whether each column just adds up its rows, so that many can be read at once."""
        stores = self._loop.stores
        read = {load.array for load in loads(store.value for store in stores)}
        return (
            self.is_grid
            and not self.serial
            and len({store.array for store in stores} - read) == len(stores)
            and all(
                store.adds and access is Access.OWN and offset_of(store.index)
                for store, access in self.access.items()
            )
            and not any(Varies.ROW in store.index.varies for store in stores)
        )


@dataclass(frozen=True)
class Task:
    """Statements for ``warps`` warps. What they read and write decides what they wait for."""

    comment: str
    lines: list[str]
    warps: int
    footprint: Footprint[object]


def in_waves(tasks: Iterable[Task]) -> list[list[Task]]:
    """Put each task in the earliest wave that it can run in. Barriers stand only between waves."""
    waves: list[list[Task]] = []
    for task in tasks:
        place = len(waves)
        while place and not any(
            task.footprint.conflicts(other.footprint) for other in waves[place - 1]
        ):
            place -= 1
        if place == len(waves):
            waves.append([])
        waves[place].append(task)
    return waves
