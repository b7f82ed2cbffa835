"""Arrays, and the expressions over them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from brainlearn.ir.names import Name
from brainlearn.ir.operators import OPERATORS, Typing


class DType(Enum):
    BOOL = "bool"
    EVENT = "event"  # 0 or 1, and differentiable
    INT = "int"
    REAL = "real"  # the model's dtype
    WIDE = "wide"  # always float64: times, and whatever is known before the run

    @property
    def differentiable(self) -> bool:
        return self not in (DType.BOOL, DType.INT)

    def in_torch(self, real: torch.dtype) -> torch.dtype:
        return _TORCH_TYPES.get(self._value_, real)


_TORCH_TYPES = {"bool": torch.bool, "int": torch.int32, "wide": torch.float64}


class Varies(Flag):
    """What a value depends on."""

    NEVER = 0
    TIME = auto()
    TRIAL = auto()
    ELEMENT = auto()
    ROW = auto()


class Role(Enum):
    """How many copies of an array there are."""

    SHARED = "shared"  # one for all trials, constant during a call
    TRIAL = "trial"  # one for each trial, constant during a call
    STATE = "state"  # one for each trial, changed by operations
    TICK = "tick"  # one for each pass through the schedule
    SERIES = "series"  # one for each trial and step of a clock: input spikes and records
    TAPE = "tape"  # one for each trial and tick, kept for the backward pass
    LOG = "log"  # like the tape, but only for the rows that an event has triggered
    TOTAL = "total"  # a sum over all trials and ticks: the gradient of a shared array


_VARIATION = {Role.SHARED: Varies.NEVER, Role.TRIAL: Varies.TRIAL, Role.TICK: Varies.TIME}


_ARRAYS: WeakValueDictionary[tuple[object, ...], Array] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Array:
    """A named vector.

    A ``size`` of None is set by each call. An array with a ``definition`` is computed from other
    constants, over ``domain`` elements, before the run. A gradient knows what it is ``of``.
    """

    name: Name
    size: int | None
    dtype: DType
    role: Role
    clock: str | None = None
    definition: Expr | None = None
    domain: int = 1
    of: Array | None = None

    def __new__(
        cls,
        name: Name,
        size: int | None,
        dtype: DType,
        role: Role,
        clock: str | None = None,
        definition: Expr | None = None,
        domain: int = 1,
        of: Array | None = None,
    ) -> Array:
        # Equal arrays are one object, which makes the hundreds of look-ups in a call cheap.
        key = name, name.kind, size, dtype, role, clock, definition, domain, of
        return _ARRAYS.setdefault(key, super().__new__(cls))

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, tuple(vars(self).values())

    def __len__(self) -> int:
        assert self.size is not None
        return self.size

    def __bool__(self) -> bool:
        return True

    def at(self, index: Expr | int) -> Expr:
        return _node("load", (as_expr(index),), self)


class Expr:
    """A node of an expression graph. Equal expressions are one object, so ``is`` compares them."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "operand_types", "value", "varies")

    op: str
    args: tuple[Expr, ...]
    value: Any  # a constant's number, the array of a load, or the tree of a solve
    dtype: DType
    operand_types: tuple[DType, ...]  # what each argument is converted to
    varies: Varies

    @property
    def array(self) -> Array:
        assert self.op == "load"
        return self.value

    @property
    def index(self) -> Expr:
        return self.args[0]

    @property
    def fixed(self) -> bool:
        """Whether the value is known before the run."""
        return Varies.TIME not in self.varies

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number

    def __reduce__(self) -> tuple[Any, ...]:
        # Flat, since pickle would recurse as deep as the graph.
        place = {node: position for position, node in enumerate(walk([self]))}
        rows = [(node.op, [place[arg] for arg in node.args], node.value) for node in place]
        return _from_rows, (rows,)

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __repr__(self) -> str:
        return "; ".join(show([("", self)]))

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)


_NODES: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()
_LITERAL_TYPES = {bool: DType.BOOL, int: DType.INT, float: DType.WIDE}


def _node(op: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    key = (op, args, repr(value) if op == "constant" else value)
    if (known := _NODES.get(key)) is not None:
        return known
    node = Expr()
    node.op, node.args, node.value = op, args, value
    node.varies, node.operand_types = Varies.NEVER, ()
    for arg in args:
        node.varies |= arg.varies
    if op == "constant":
        node.dtype = _LITERAL_TYPES[type(value)]
    elif op == "counter":
        node.dtype, node.varies = DType.INT, value
    elif op == "load":
        node.dtype, node.operand_types = value.dtype, (DType.INT,)
        node.varies |= _VARIATION.get(value.role, Varies.TIME | Varies.TRIAL)
    elif op == "convert":
        node.dtype, node.operand_types = value, (value,)
    else:
        node.dtype, node.operand_types = _signature(OPERATORS[op].typing, args)
        node.varies |= Varies.ELEMENT if op == "solve" else Varies.NEVER
    return _NODES.setdefault(key, node)


def _from_rows(rows: list[tuple[str, list[int], Any]]) -> Expr:
    nodes: list[Expr] = []
    for op, args, value in rows:
        nodes.append(_node(op, tuple(nodes[arg] for arg in args), value))
    return nodes[-1]


def _float_type(args: tuple[Expr, ...]) -> DType:
    """Arithmetic on times and constants is float64 until it meets the state."""
    if any(arg.dtype in (DType.REAL, DType.EVENT) for arg in args):
        return DType.REAL
    timed = any(arg.dtype is DType.WIDE and not arg.fixed for arg in args)
    return DType.WIDE if timed or all(arg.fixed for arg in args) else DType.REAL


def _signature(typing: Typing, args: tuple[Expr, ...]) -> tuple[DType, tuple[DType, ...]]:
    values = args[1:] if typing in (Typing.CHOICE, Typing.GATE, Typing.FIRE) else args
    whole = not any(arg.dtype.differentiable for arg in values)
    number = DType.INT if whole else _float_type(args if typing is Typing.GATE else values)
    if typing in (Typing.COMPARISON, Typing.CHOICE, Typing.GATE) and any(
        arg.dtype is DType.WIDE and not arg.fixed for arg in values
    ):
        number = DType.WIDE
    match typing:
        case Typing.NUMBER:
            return number, (number,) * len(args)
        case Typing.FLOAT:
            return _float_type(args), (_float_type(args),) * len(args)
        case Typing.COMPARISON:
            return DType.BOOL, (number, number)
        case Typing.LOGIC:
            return DType.BOOL, (DType.BOOL,) * len(args)
        case Typing.CHOICE:
            if all(arg.dtype is DType.BOOL for arg in values):
                number = DType.BOOL
            elif not whole and all(arg.fixed for arg in values):
                number = _float_type(args)
            return number, (DType.BOOL, number, number)
        case Typing.GATE:
            number = DType.REAL if whole else number
            return number, (DType.EVENT, number, number)
        case Typing.FIRE:
            return DType.EVENT, (DType.BOOL, DType.REAL, DType.REAL)
        case Typing.TRUNCATE:
            return DType.INT, (number,)
        case Typing.INTEGER:
            return DType.INT, (DType.INT,) * len(args)
        case Typing.COUNT:
            return DType.INT, (DType.WIDE,) * len(args)


def as_expr(value: Expr | float) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.generic):  # as are the bounds of some of Brian2's subgroups
        value = value.item()
    if type(value) is int and abs(value) >= 2**31:
        value = float(value)
    return _node("constant", (), value)


ELEMENT = _node("counter", (), Varies.ELEMENT)
ROW = _node("counter", (), Varies.ROW)
ZERO, ONE, TRUE, FALSE = as_expr(0), as_expr(1), as_expr(True), as_expr(False)


def convert(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else _node("convert", (value,), dtype)


def solve(tree: Any, shunt: Expr, voltage: Expr, current: Expr) -> Expr:
    """See `brainlearn.ir.trees`."""
    return _node("solve", (shunt, voltage, current), tree)


def apply(op: str, *operands: Expr | float) -> Expr:
    """Apply an operator, with those simplifications that change no value."""
    args = tuple(as_expr(operand) for operand in operands)
    node = _node(op, args)
    if all(arg.op == "constant" for arg in args) and OPERATORS[op].c_form and op != "fire":
        # Literals are Python's numbers in Brian2, so a product such as N*N must not wrap.
        types = {DType.BOOL: torch.bool, DType.INT: torch.int64}
        tensors = [
            torch.tensor(arg.value, dtype=types.get(dtype, torch.float64), device="cpu")
            for arg, dtype in zip(args, node.operand_types, strict=True)
        ]
        return as_expr(OPERATORS[op].torch_form(*tensors).item())
    simpler = _simplified(op, args)
    if simpler is None:
        return node
    keeps_type = simpler.dtype.differentiable == node.dtype.differentiable
    if simpler.op == "constant" and not keeps_type:
        return as_expr(float(simpler.value))
    return simpler if keeps_type else node


def _simplified(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in ("where", "gate") and (a.op == "constant" or args[1] is b):
        return b if a.equals(0) else args[1]
    if op in ("and", "or") and "constant" in (a.op, b.op):
        known, other = (a, b) if a.op == "constant" else (b, a)
        return other if bool(known.value) == (op == "and") else as_expr(op == "or")
    if op == "fire" and a.op == b.op == "constant":
        return a
    if op == "neg" and a.op == "neg":
        return a.args[0]
    if op == "int" and a.dtype is DType.INT:
        return a
    if (op in ("add", "sub") and b.equals(0)) or (op in ("mul", "div", "pow") and b.equals(1)):
        return a
    if (op == "add" and a.equals(0)) or (op == "mul" and a.equals(1)):
        return b
    if op == "div" and b.op == "exprel":
        return a * apply("inverse_exprel", b.args[0])
    if op == "pow" and b.equals(2):
        return a * a
    return None


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node under ``roots`` once, arguments first, without descending where ``stop`` holds."""
    seen: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if node in seen:
            continue
        if ready or not node.args or (stop is not None and stop(node)):
            seen[node] = None
        else:
            pending.append((node, True))
            pending.extend((arg, False) for arg in reversed(node.args))
    return list(seen)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in walk(roots) if node.op == "load"]


def rebuild(node: Expr, args: Iterable[Expr]) -> Expr:
    args = tuple(args)
    if args == node.args:
        return node
    if node.op == "convert":
        return convert(args[0], node.value)
    if node.op == "solve":
        return solve(node.value, *args)
    return node.array.at(args[0]) if node.op == "load" else apply(node.op, *args)


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace nodes. The replacements themselves are taken as they are."""
    roots, done = list(roots), dict(replacements)
    for node in walk(roots, stop=replacements.__contains__):
        if node not in done:
            done[node] = rebuild(node, (done[arg] for arg in node.args))
    return [done[root] for root in roots]


def transform(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply ``rule`` to every node, arguments first."""
    roots = list(roots)
    done: dict[Expr, Expr] = {}
    for node in walk(roots):
        done[node] = rule(rebuild(node, (done[arg] for arg in node.args)))
    return [done[root] for root in roots]


def offset_of(index: Expr, counter: Expr = ELEMENT) -> Expr | None:
    """The ``offset`` for which ``index`` is ``offset + counter``, if there is one."""
    if index is counter:
        return ZERO
    if index.op == "add":
        for moving, still in (index.args, index.args[::-1]):
            if not still.varies & counter.varies and (rest := offset_of(moving, counter)):
                return rest + still
    return None


def derived(name: Name, definition: Expr, domain: int, size: int | None = None) -> Array:
    """An array that is computed before the run, by default with one value for each element."""
    role = Role.TRIAL if Varies.TRIAL in definition.varies else Role.SHARED
    domain = domain if Varies.ELEMENT in definition.varies else 1
    size = domain if size is None else size
    return Array(name, size, definition.dtype, role, definition=definition, domain=domain)


def jumps(node: Expr) -> bool:
    """Whether rounding an argument can change the result by far more than that."""
    return not node.dtype.differentiable or node.op in ("floor", "ceil", "trunc", "floordiv", "mod")


def show(results: Sequence[tuple[str, Expr]]) -> list[str]:
    """A line for each value after its prefix, and before them one for each shared node."""
    nodes = walk(value for _, value in results)
    uses = dict.fromkeys(nodes, 0)
    for arg in [*(value for _, value in results), *(arg for node in nodes for arg in node.args)]:
        uses[arg] += 1
    text: dict[Expr, str] = {}
    lines: list[str] = []
    for node in nodes:
        args = ", ".join(text[arg] for arg in node.args)
        if node.op == "constant":
            text[node] = repr(node.value)
        elif node.op == "counter":
            text[node] = node.value.name.lower()
        elif node.op == "load":
            text[node] = f"{node.array.name}[{args}]"
        else:
            text[node] = f"{node.dtype.value if node.op == 'convert' else node.op}({args})"
            if uses[node] > 1:
                lines.append(f"_{len(lines)} = {text[node]}")
                text[node] = f"_{len(lines) - 1}"
    return lines + [prefix + text[node] for prefix, node in results]
