"""A window that slides over the recent events of some sources, without moving any of them.

Its array has a row for each of the last ``length`` steps, twice over, so that they can always be
read as one run: oldest first, which is Brian2's order of delivery.
"""

from dataclasses import dataclass

from brainlearn.ir.expr import ELEMENT, ZERO, Array, Expr, Varies, apply


@dataclass(frozen=True)
class Window:
    """``stride`` is the size of a row, and ``step`` counts the steps of the window's clock."""

    array: Array
    stride: int
    step: Expr

    @property
    def length(self) -> int:
        return len(self.array) // (2 * self.stride)

    @property
    def slot(self) -> Expr:
        return apply("int", apply("mod", self.step, self.length))

    @property
    def newest(self) -> tuple[Expr, Expr]:
        """The two places of each source's event of this step."""
        first, second = ((self.slot + rows) * self.stride for rows in (0, self.length))
        return self.array.at(first + ELEMENT), self.array.at(second + ELEMENT)

    def event(self, age: Expr, source: Expr) -> Expr:
        place = (-age + (self.length - 1)) * self.stride + source
        return self.array.at(place + (self.slot + 1) * self.stride)


def place_and_shift(event: Expr) -> tuple[Expr, Expr]:
    """An event's index as the part that orders the elements, and what each tick adds to it."""
    index = event.index
    if index.op == "add" and index.args[1].varies is Varies.TIME:
        return index.args[0], index.args[1]
    return index, ZERO


def extent_of(event: Expr) -> tuple[int, int]:
    """How many steps the places of an event cover, and how many sources."""
    if (shift := place_and_shift(event)[1]) is ZERO:
        return 1, len(event.array)
    stride = shift.args[1].value
    return len(event.array) // (2 * stride), stride
