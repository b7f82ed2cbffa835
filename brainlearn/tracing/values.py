"""Stand-ins for numbers and arrays, which note down what is done with them.

Tracing has a process to itself, and so one `TRACE`. Units play no part: values are in SI.
"""

import dis
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
from brian2.core.variables import VariableView
from brian2.units.fundamentalunits import DIMENSIONLESS
from numpy.lib.mixins import NDArrayOperatorsMixin

from brainlearn.tracing.graph import STALE_ID, ZERO_ID, Graph, Untraceable
from brainlearn.tracing.paths import Paths

_MOST_PAIRS, _FEW_PLACES = 2**14, 32
# NumPy, for the keys of tables: mypy would take minutes to join the overloads of its functions.
NP: Any = np


@dataclass
class Progress:
    """``changing`` are the keys of loads that differ from step to step.

    Any other load that has to be a real number is taken as it is now, and is then ``frozen``.
    """

    graph: Graph = field(default_factory=Graph)
    changing: frozenset[int] = frozenset()
    frozen: set[int] = field(default_factory=set)
    paths: Paths = field(init=False)
    guard: Any = None  # the condition under which the code is now run, if any
    made: list["weakref.ref[Traced]"] = field(default_factory=list)
    products: dict[bytes, np.ndarray] = field(default_factory=dict)
    # What a NumPy function does with stand-ins: the function, its arguments and its options.
    apply: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] = field(init=False)

    def forget(self) -> None:
        """Spoil what a call has computed, so that a later one cannot use it unnoticed."""
        self.made = [reference for reference in self.made if reference() is not None]
        for each in (reference() for reference in self.made):
            if each is not None and not each.is_constant:
                each.ids = np.where(self.graph.are_constant(each.ids), each.ids, STALE_ID)


TRACE = Progress()


class Symbolic(NDArrayOperatorsMixin):
    dim = dimensions = DIMENSIONLESS
    is_dimensionless = True
    __array_priority__ = 2000

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return TRACE.apply(function, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return TRACE.apply(function, args, options)

    def __format__(self, form: str) -> str:
        return repr(self)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name in ("real", "imag", "T"):
            return np.transpose(self) if name == "T" else getattr(np, name)(self)
        raise AttributeError(f"'.{name}' cannot be traced")

    def __contains__(self, value: Any) -> bool:
        return bool(np.isin(value, self))

    def concrete(self) -> Any:
        raise needs_a_number()


_METHODS = {
    *("sum", "mean", "std", "var", "max", "min", "prod", "any", "all", "argmax", "argmin"),
    *(
        "cumsum",
        "cumprod",
        "argsort",
        "dot",
        "clip",
        "round",
        "conj",
        "conjugate",
        "nonzero",
        "copy",
    ),
    *("ravel", "squeeze", "repeat", "take", "swapaxes", "diagonal"),
}


def needs_a_number() -> Untraceable:
    return Untraceable(
        "it needs a real number here, for a value that changes during the run. Compute with "
        "NumPy's arithmetic, np.where and sums instead, and index arrays rather than lists."
    )


def instruction_of(frame: FrameType) -> dis.Instruction:
    return [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti][-1]


class Traced(Symbolic):
    """A number. It is no sequence, so that NumPy makes arrays of objects from lists of them."""

    def __init__(self, ids: np.ndarray, dtype: Any) -> None:
        self.ids, self.dtype = ids, np.dtype(dtype)
        TRACE.made.append(weakref.ref(self))

    shape = property(lambda self: self.ids.shape)
    size = property(lambda self: self.ids.size)
    ndim = property(lambda self: self.ids.ndim)

    @property
    def example(self) -> np.ndarray:
        return TRACE.graph.values(self.ids, self.dtype)

    @property
    def is_constant(self) -> bool:
        return all(node.op == "constant" for node, *_ in TRACE.graph.parts(self.ids.ravel()))

    @property
    def is_steady(self) -> bool:
        return TRACE.changing.isdisjoint(TRACE.graph.sources(self.ids))

    def concrete(self) -> Any:
        if not self.is_steady:
            raise needs_a_number()
        TRACE.frozen |= TRACE.graph.sources(self.ids)
        return self.example[()]

    def astype(self, dtype: Any, **options: Any) -> "Traced":
        if np.dtype(dtype) == self.dtype:
            return of_ids(self.ids.copy(), dtype)
        return elementwise("cast", self.example.astype(dtype), self)

    def reshape(self, *shape: Any, **options: Any) -> "Traced":
        return of_ids(self.ids.reshape(*shape, **options), self.dtype)

    def transpose(self, *axes: Any) -> "Traced":
        return of_ids(self.ids.transpose(*axes), self.dtype)

    def flatten(self, *order: Any) -> "Traced":
        return of_ids(self.ids.flatten(*order), self.dtype)

    def item(self, *place: Any) -> Any:
        return settled(of_ids(self.ids.item(*place), self.dtype))

    def __bool__(self) -> bool:
        if self.is_steady:
            return bool(self.concrete())
        return TRACE.paths.decide(self.astype(bool).ids.item())

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def _number(self) -> Any:
        """Any will do for a message that is formatted with ``%``."""
        if not self.is_steady and instruction_of(sys._getframe(2)).argrepr == "%":
            return 0
        return self.concrete()

    def __index__(self) -> int:
        return self.concrete().__index__()

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __round__(self, digits: int | None = None) -> Any:
        return np.round(self, digits) if digits is not None else np.rint(self).astype(int)

    def __repr__(self) -> str:
        return "<traced>"


class _Number(Traced):
    """As with Python's numbers, ``x += 1`` makes a new one."""

    __hash__ = Traced.__hash__


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_Number, f"__i{_name}__", getattr(Traced, f"__{_name}__"))


class TracedArray(Traced):
    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.concrete().astype(dtype or self.dtype)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))

    def __index__(self) -> int:
        raise TypeError("only a single integer is an index")

    def __getitem__(self, key: Any) -> Any:
        key = as_key(key)
        if mask := _mask_in(key, self.shape):
            return Masked(self, mask)
        if holds_symbols(key):
            return self._looked_up(key if isinstance(key, tuple) else (key,))
        return settled(of_ids(self.ids[key], self.dtype))

    def _looked_up(self, key: tuple[Any, ...]) -> Traced:
        """With indices that change. Each is moved by where the other indices put its zero."""
        places = np.arange(self.size).reshape(self.shape)
        moving = {axis: part for axis, part in enumerate(key) if isinstance(part, Symbolic)}
        if any(part is None or part is Ellipsis for part in key) or not all(
            isinstance(part, Traced) and part.dtype.kind in "iu" for part in moving.values()
        ):
            raise needs_a_number()
        zeros = [np.zeros(np.shape(p), int) if a in moving else p for a, p in enumerate(key)]
        index: Any = places[tuple(zeros)]
        for axis, part in moving.items():
            if part.ndim and part.shape != np.shape(index):
                raise needs_a_number()
            length = self.shape[axis]
            inside = (part >= -length) & (part < length)
            step = np.where(part < 0, part + length, part) * (places.strides[axis] // 8)
            index = np.where(inside & (index >= 0), index + step, -1)
        example = self.example.ravel()[index.example]
        return of_ids(TRACE.graph.add("take", example, index.ids, self.ids), self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = as_key(key), stored(value)
        if isinstance(key, Traced) and key.dtype.kind in "iu" and not key.ndim:
            key = np.arange(len(self)) == np.where(key < 0, key + len(self), key)
        if mask := _mask_in(key, self.shape):
            (whole,) = Masked(self, mask).alike([value])
            self.ids[...] = traced(np.where(mask.flags, whole, self)).astype(self.dtype).ids
        elif holds_symbols(key):
            self.ids[...] = self._scattered(key, value).astype(self.dtype).ids
        else:
            self.ids[key] = traced(value).astype(self.dtype).ids

    def _scattered(self, key: Any, value: Any) -> Traced:
        """With indices that change. Each place looks for the last that names it."""
        places = traced(traced(np.arange(self.size).reshape(self.shape))[key])
        if places.size * self.size > max(_MOST_PAIRS, _FEW_PLACES * self.size):
            raise Untraceable("it writes at too many places that change. Pick them with a mask.")
        named = np.arange(self.size)[:, None] == places.flatten()
        last = np.max(np.where(named, np.arange(places.size), -1), 1).reshape(self.shape)
        new = np.broadcast_to(traced(value), places.shape).flatten()
        return traced(np.where(last < 0, self, new[last]))

    def sort(self, *args: Any, **options: Any) -> None:
        self[...] = np.sort(self, *args, **options)

    def fill(self, value: Any) -> None:
        self[...] = value

    def tolist(self) -> list[Any]:
        return [each.tolist() if isinstance(each, TracedArray) else each for each in self]


@dataclass(frozen=True)
class Mask:
    """With an ``axis``, it picks whole rows or columns."""

    flags: Traced
    axis: int | None = None

    def along(self, axis: int | None) -> int | None:
        """The axis of a reduction, after which the number of values has to be known."""
        if axis is None or self.axis is None:
            return None
        if axis % self.flags.ndim != self.axis:
            raise needs_a_number()
        return axis


class Masked(Symbolic):
    """Those of some values that a changing condition picks, so that their number is unknown.

    With ``positions`` they are the indices at which it holds.
    """

    def __init__(self, whole: Any, mask: Mask, positions: bool = False) -> None:
        self.whole, self.mask, self.positions = traced(whole).copy(), mask, positions
        self.dtype = self.whole.dtype
        if self.whole.shape != mask.flags.shape:
            raise needs_a_number()

    size = property(lambda self: np.sum(self.mask.flags))
    ndim = property(lambda self: len(self.shape))

    @property
    def shape(self) -> tuple[Any, ...]:
        axis, whole = self.mask.axis, self.whole.shape
        if axis is None:
            return (self.size,)
        return *whole[:axis], self.size // (self.whole.size // whole[axis]), *whole[axis + 1 :]

    def alike(self, values: Any) -> list[Any]:
        """Operands as whole arrays. Each must be one number, or be picked by the same mask."""
        for each in values:
            picked = isinstance(each, Masked)
            same = picked and np.array_equal(each.mask.flags.ids, self.mask.flags.ids)
            if not same and (picked or np.size(each) != 1):
                raise needs_a_number()
        return [each.whole if isinstance(each, Masked) else each for each in values]

    def __len__(self) -> int:
        raise needs_a_number()

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise needs_a_number()

    __getitem__ = __iter__ = __array__


def _mask_in(key: Any, shape: tuple[int, ...]) -> Mask | None:
    parts = enumerate(key if isinstance(key, tuple) else (key,))
    picking = [(axis, x) for axis, x in parts if not (isinstance(x, slice) and x == slice(None))]
    axis, part = picking[0] if len(picking) == 1 else (0, None)
    flags = part.mask.flags if isinstance(part, Masked) and part.positions else part
    if not isinstance(flags, TracedArray) or flags.dtype != bool:
        return None
    if len(shape) == 1 or flags.ndim > 1:
        return Mask(flags.copy())
    ids = np.broadcast_to(flags.ids.reshape(-1, *[1] * (len(shape) - 1 - axis)), shape)
    return Mask(of_ids(ids.copy(), bool), axis)


def stored(value: Any) -> Any:
    """As an array of real numbers takes it: NumPy drops an imaginary part."""
    return np.real(value) if isinstance(value, Symbolic) and value.dtype.kind == "c" else value


def of_ids(ids: Any, dtype: Any) -> Traced:
    return (TracedArray if np.ndim(ids) else _Number)(np.asarray(ids), dtype)


def settled(value: Traced) -> Any:
    """A constant number as itself. Arrays stay stand-ins, since they may yet be assigned to."""
    return value.example[()] if not value.ndim and value.is_constant else value


def each_leaf(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(each_leaf(function, each) for each in value)
    if type(value) is dict:
        return {name: each_leaf(function, each) for name, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return each_leaf(function, value.tolist())
    return function(value[:] if isinstance(value, VariableView) else value)


def symbols_in(value: Any) -> list[Any]:
    found: list[Any] = []
    each_leaf(found.append, value)
    return [each for each in found if isinstance(each, Symbolic)]


def holds_symbols(value: Any) -> bool:
    """Whether anything in a value is not a constant."""
    return any(not (isinstance(each, Traced) and each.is_constant) for each in symbols_in(value))


def concrete(value: Any) -> Any:
    return each_leaf(lambda each: each.concrete() if isinstance(each, Symbolic) else each, value)


def as_key(key: Any) -> Any:
    """An index, with real numbers for all that does not change."""
    if isinstance(key, slice):
        return slice(*concrete((key.start, key.stop, key.step)))
    if isinstance(key, tuple):
        return tuple(map(as_key, key))
    if not symbols_in(key):
        return key[:] if isinstance(key, VariableView) else key
    key = key if isinstance(key, Masked) else traced(key)
    return key.concrete() if isinstance(key, Traced) and key.is_steady else key


def traced(value: Any) -> Any:
    """A `Traced`, which NumPy's functions take though their types do not say so."""
    if isinstance(value, VariableView):
        value = value[:]
    if isinstance(value, Traced):
        return value
    if isinstance(value, Symbolic):
        raise needs_a_number()
    if symbols_in(value):
        parts = [traced(each) for each in each_leaf(lambda each: each, value)]
        dtype = np.result_type(*{part.dtype for part in parts})
        return of_ids(np.stack([part.astype(dtype).ids for part in parts]), dtype)
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        raise Untraceable(f"it computes with {values.dtype} values, which are no real numbers.")
    if not values.any() and values.dtype == float and not np.signbit(values).any():
        return of_ids(np.full(values.shape, ZERO_ID), float)
    return of_ids(TRACE.graph.add("constant", values), values.dtype)


def elementwise(op: str, example: Any, *operands: Any) -> Traced:
    """``example`` is the result for the present state."""
    example, parts = np.asarray(example), [traced(each) for each in operands]
    if all(part.is_constant for part in parts):
        return traced(example)
    ids = (np.broadcast_to(part.ids, example.shape) for part in parts)
    return of_ids(TRACE.graph.add(op, example, *ids), example.dtype)
