"""When two pieces of work must keep their order."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint[T: Hashable]:
    """What some work touches. ``adds`` are only added to, in an order that does not matter."""

    reads: frozenset[T] = frozenset()
    writes: frozenset[T] = frozenset()
    adds: frozenset[T] = frozenset()

    @classmethod
    def of(
        cls, reads: Iterable[T] = (), writes: Iterable[T] = (), adds: Iterable[T] = ()
    ) -> "Footprint[T]":
        return cls(frozenset(reads), frozenset(writes), frozenset(adds))

    def __or__(self, other: "Footprint[T]") -> "Footprint[T]":
        return Footprint(
            self.reads | other.reads, self.writes | other.writes, self.adds | other.adds
        )

    def conflicts(self, other: "Footprint[T]") -> frozenset[T]:
        """All that one of the two changes, and the other would notice."""
        return self._noticed_by(other) | other._noticed_by(self)

    def _noticed_by(self, other: "Footprint[T]") -> frozenset[T]:
        return self.writes & (other.reads | other.writes | other.adds) | self.adds & other.reads
