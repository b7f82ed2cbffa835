"""All the Python objects that a callable's code names, and what it changes in them."""

import dis
import linecache
import random
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from brainlearn.tracing.draws import Drawing
from brainlearn.tracing.graph import digest_of
from brainlearn.tracing.values import TRACE, Traced, holds_symbols, instruction_of

_LIBRARIES = {"brainlearn", "brian2", "matplotlib", "numpy", "pandas", "scipy", "sympy", "torch"}
_LARGEST_CONTAINER = 10_000
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def is_users(module: str | None) -> bool:
    """Whether a module is the user's, or a package that is not known to keep no memory."""
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


@dataclass(frozen=True)
class Slot:
    """A place that holds an object: a key of a dictionary or list, or a closure's cell."""

    holder: Any
    key: Any
    label: str  # the name by which the code comes to it
    value: Any

    def look(self) -> Any:
        if isinstance(self.holder, dict | list):
            return self.holder[self.key]
        return getattr(self.holder, self.key) if isinstance(self.key, str) else self.value

    def assign(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        elif not isinstance(self.holder, tuple | set | frozenset | deque):
            setattr(self.holder, self.key, value)


class Reach:
    """Attributes and globals are followed only if some code has their name."""

    def __init__(self, root: Any) -> None:
        self.names: set[str] = {"__call__", "__getitem__", "__setitem__", "__next__", "pyfunc"}
        known = -1
        while known < len(self.names):
            known = len(self.names)
            self.slots: dict[tuple[int, Any], Slot] = {}
            self.objects: dict[int, Any] = {}
            self.codes: list[CodeType] = []
            pending = [(root, "")]
            while pending:
                value, label = pending.pop()
                if id(value) not in self.objects and not isinstance(value, _PLAIN):
                    self.objects[id(value)] = value
                    pending += self._children(value, label)
                elif isinstance(value, str):
                    self.names.add(value)

    def _held(self, holder: Any, entries: Any, label: str | None = None) -> list[tuple[Any, str]]:
        slots = [Slot(holder, key, label or str(key), value) for key, value in entries]
        self.slots |= {(id(holder), slot.key): slot for slot in slots}
        return [(slot.value, slot.label) for slot in slots]

    def _named(self, holder: Any, entries: Any) -> list[tuple[Any, str]]:
        return self._held(
            holder, [(name, entries[name]) for name in sorted(self.names & {*entries})]
        )

    def _children(self, value: Any, label: str) -> list[tuple[Any, str]]:
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, MethodType):
            return [(value.__func__, label), (value.__self__, label)]
        if isinstance(value, weakref.ref):
            return [(value(), label)]
        if isinstance(value, Drawing):
            return [(value.generator, label)]
        if isinstance(value, partial):
            return [(each, label) for each in (value.func, value.args, value.keywords)]
        if isinstance(value, property | staticmethod | classmethod):
            return [(getattr(value, "fget", None) or value.__func__, label)]  # type: ignore[union-attr]
        if isinstance(value, dict | list | tuple | set | frozenset | deque):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            return self._held(value, entries, label) if len(value) <= _LARGEST_CONTAINER else []
        if isinstance(value, ModuleType):
            return self._named(vars(value), vars(value)) if is_users(value.__name__) else []
        if isinstance(value, type):
            own = [each for each in value.__mro__ if is_users(each.__module__)]
            return [child for each in own for child in self._named(each, vars(each))]
        if isinstance(value, Traced | np.ndarray) or type(value).__module__.startswith(__package__):
            return []
        attributes = getattr(value, "__dict__", {})
        return [*self._named(attributes, attributes), (value.__class__, label)]

    def _of_function(self, function: FunctionType) -> list[tuple[Any, str]]:
        if function.__globals__.get("__package__") == __package__:
            return []  # a patch, whose closure must keep the original
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        children = []
        for name, cell in cells:
            if "empty" not in repr(cell):
                children += self._held(cell, [("cell_contents", cell.cell_contents)], name)
        if not is_users(function.__globals__.get("__name__")):  # it may wrap one of the user's
            return [child for child in children if callable(child[0])]
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        self.codes += codes
        used = {name for code in codes for name in code.co_names} & function.__globals__.keys()
        children += self._held(
            function.__globals__, [(name, function.__globals__[name]) for name in sorted(used)]
        )
        defaults = [(function.__defaults__, "a default"), (function.__kwdefaults__, "a default")]
        return children + defaults + self._named(vars(function), vars(function))

    def of_type(self, kinds: Any) -> list[Any]:
        return [each for each in self.objects.values() if isinstance(each, kinds)]

    def memory(self) -> dict[tuple[int, Any], Any]:
        """A token of what each slot holds."""
        return {place: token_of(slot.value) for place, slot in self.slots.items()}

    def changed_since(self, earlier: "Reach", memory: dict[tuple[int, Any], Any]) -> Slot | None:
        """A slot that has kept something. One that holds a stand-in shows when it is read again."""
        holders = {place[0] for place in memory}
        for place, slot in self.slots.items():
            old, token = earlier.slots.get(place), token_of(slot.value)
            if isinstance(token, np.ndarray) and old is not None and old.value is slot.value:
                if TRACE.graph.are_constant(token[token != memory[place]]).any():
                    return slot
            elif place[0] in holders and not _same(token, memory.get(place)):
                grown = old is not None and old.value is slot.value
                if grown or not holds_symbols(slot.value):
                    return slot
        return None

    def line_of(self, *names: str) -> str:
        """Where the code assigns to one of the names or, failing that, mentions it."""
        uses = [
            (not each.opname.startswith("STORE"), code.co_filename, each.positions.lineno)
            for code in self.codes
            for each in dis.get_instructions(code)
            if isinstance(each.argval, str) and each.argval in names and each.positions
            if each.positions.lineno
        ]
        starts = [(True, code.co_filename, code.co_firstlineno) for code in self.codes[:1]]
        return "".join(_line(*place[1:]) for place in sorted(uses)[:1] or starts)


def token_of(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.ids.copy()
    if isinstance(value, np.ndarray):
        return digest_of(np.asarray(value))
    if isinstance(value, GENERATORS):
        return repr(state_of(value))
    if isinstance(value, Iterator):
        return object()  # its place cannot be seen, so it counts as changed
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        return len(value), id(value) * (len(value) > _LARGEST_CONTAINER)
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and bool(np.all(first == second))


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    _, words, *rest = generator.get_state()
    return digest_of(words), rest


def _line(file: str, number: Any) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}, line {number}" + f": {text}" * bool(text)


def is_a_check(error: BaseException) -> bool:
    """Whether it comes from a ``raise`` or an ``assert`` of the user's."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_users(last.tb_frame.f_globals.get("__name__")):
        return False
    return isinstance(error, Exception) and instruction_of(last.tb_frame).opname == "RAISE_VARARGS"


def line_of_error(error: BaseException) -> str:
    """The innermost line of the user's that an error has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in frames if is_users(frame.f_globals.get("__name__"))]
    return "".join(_line(frame.f_code.co_filename, line) for frame, line in own[-1:])
