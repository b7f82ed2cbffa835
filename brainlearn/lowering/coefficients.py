"""Loops that work out a call's coefficients all at once, and carry their gradients back.

On a GPU each of torch's calls costs more than the arithmetic that it does. Here every definition is
written out down to the given tensors, so that no loop waits for another.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from brainlearn.gradients import backpropagate, gradient_of, values_only
from brainlearn.ir import (
    ELEMENT,
    OPERATORS,
    PANEL,
    TRUE,
    Action,
    Array,
    DType,
    Expr,
    Kind,
    Role,
    Store,
    apply,
    convert,
    derived,
    loads,
    substitute,
    transform,
    walk,
)
from brainlearn.lowering.loops import Loop


@dataclass(frozen=True)
class Coefficients:
    """``values`` has the value at each ELEMENT of some arrays, in terms of the ``given`` ones."""

    values: dict[Array, Expr]

    @classmethod
    def of(cls, arrays: Iterable[Array], opened: Callable[[Array], Array | None]) -> "Coefficients":
        """``opened`` gives the array whose definition may stand for one, if there is any."""

        def value_of(array: Array) -> Expr | None:
            whole = opened(array)
            if whole is None or (value := _by_element(whole)) is None:
                return None
            return convert(transform([value], written_out)[0], array.dtype)

        def written_out(node: Expr) -> Expr:
            if node.op != "load":
                return node
            if (value := value_of(node.array)) is not None:
                return substitute([value], {ELEMENT: node.index})[0]
            if node.dtype is DType.BOOL:  # kernels keep their own booleans as bits
                return apply("ne", replace(node.array, dtype=DType.INT).at(node.index), 0)
            return node

        return cls({array: value for array in arrays if (value := value_of(array)) is not None})

    @cached_property
    def given(self) -> list[Array]:
        return [*dict.fromkeys(load.array for load in loads(self.values.values()))]

    def forward(self) -> tuple[Loop, ...]:
        pairs = zip(self.values, values_only([*self.values.values()]), strict=True)
        return tuple(_loop(array, [Store(array, ELEMENT, value)]) for array, value in pairs)

    def backward(self, wanted: Sequence[Array]) -> dict[Array, Loop]:
        """For each array that depends on a ``wanted`` one. Its gradient comes in its own dtype."""
        loops = {}
        for array, value in self.values.items():
            shares = backpropagate([(value, gradient_given(array).at(ELEMENT))], wanted)
            stores = [
                Store(gradient_given(load.array), load.index, values_only([share])[0], adds=True)
                for load, share in shares.items()
            ]
            if stores:
                loops[array] = _loop(array, stores)
        return loops


def gradient_given(array: Array) -> Array:
    """Laid out as the array's own tensor is, with a row for each trial or one for all."""
    return replace(gradient_of(array), dtype=array.dtype, role=Role.TRIAL)


def _loop(array: Array, stores: list[Store]) -> Loop:
    return Loop(Action.COPY, TRUE, tuple(stores), len(array))


def _by_element(array: Array) -> Expr | None:
    """A definition in which each element finds its own value, if it can be put so."""
    value = array.definition
    assert value is not None
    if value.op == "panels":
        matrix, outputs, by_rows = value.args[0], value.args[1].value, value.args[2].value
        inputs = array.domain // outputs
        output = apply("floordiv", ELEMENT, inputs * PANEL) * PANEL + apply("mod", ELEMENT, PANEL)
        source = apply("mod", apply("floordiv", ELEMENT, PANEL), inputs)
        inside = apply("clip", output, 0, outputs - 1)
        place = inside * inputs + source if by_rows else source * outputs + inside
        value = apply(
            "where", apply("lt", output, outputs), *substitute([matrix], {ELEMENT: place}), 0
        )
    elif value.op == "spread":
        numbered = apply("spread", convert(ELEMENT + 1, DType.WIDE), *value.args[1:])
        name = array.name.for_its(Kind.COEFFICIENT, "sources")
        number = convert(derived(name, numbered, array.domain, len(array)).at(ELEMENT), DType.INT)
        place = apply("clip", number - 1, 0, array.domain - 1)
        value = apply(
            "where", apply("gt", number, 0), *substitute(value.args[:1], {ELEMENT: place}), 0
        )
    whole_arrays = (
        each.op in OPERATORS and not OPERATORS[each.op].c_form for each in walk([value])
    )
    return None if any(whole_arrays) else value
