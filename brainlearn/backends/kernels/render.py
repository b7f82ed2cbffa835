"""Write a loop's statements as C, for the CPU and for CUDA alike.

The headers overload every function for scalars and for vectors, so one text serves both.
"""

import math
from enum import IntEnum

from brainlearn.backends.kernels.names import C_TYPES, Names, is_flags
from brainlearn.ir import (
    ELEMENT,
    OPERATORS,
    Array,
    DType,
    Expr,
    Role,
    Store,
    Varies,
    offset_of,
    walk,
)
from brainlearn.lowering import Loop


class Level(IntEnum):
    """How deep in nested loops a statement stands."""

    TICK = 0
    TRIAL = 1
    ROW = 2
    ELEMENT = 3


def _level_of(varies: Varies) -> Level:
    return max(
        (level for level in list(Level)[1:] if Varies[level.name] in varies), default=Level.TICK
    )


class Body:
    """A loop's statements, each at the outermost level at which it can stand.

    ``opening[level]`` runs on entering a level, and ``closing[level]`` on leaving it. If the loop
    is ``vectorised``, each pass covers ``lanes`` elements from ``element`` on.
    """

    def __init__(self, loop: Loop, names: Names, vectorised: bool) -> None:
        self.opening: dict[Level, list[str]] = {level: [] for level in Level}
        self.closing: dict[Level, list[str]] = {level: [] for level in Level}
        self._loop, self._names = loop, names
        self._vectorised = vectorised
        self._written = {store.array for store in loop.stores}
        self._texts: dict[Expr, str] = {}
        self._levels: dict[Expr, Level] = {}
        self._pointers: set[Array] = set()
        self.when = self.value(loop.when, DType.BOOL)
        self.guard, self.opening[Level.TICK] = self.opening[Level.TICK], []

    def write_stores(self, add: str = "add") -> None:
        """``add`` is the function with which a scalar loop adds."""
        # All values come before all stores.
        statements = {store: self._store(store, add) for store in self._loop.stores}
        texts = [statements[store] for store in self._loop.stores]
        fired = dict.fromkeys(map(_as_condition, self._events_found()))
        for event in fired:
            if rare := [each for each in self._loop.stores if _changes_only_on(each) is event]:
                # Most vectors hold no spike, and then spare these their trip to memory.
                texts = [text for text in texts if text not in map(statements.get, rare)]
                test = f"if (bits_of({self.value(event, DType.BOOL)}))"
                texts[:0] = braced(test, [statements[store] for store in rare])
        self.opening[Level.ELEMENT] += texts

    def _events_found(self) -> list[Expr]:
        stores = self._loop.stores if self._loop.starts is None else ()
        found = (each.value for each in stores if each.array.dtype is DType.EVENT)
        return [*filter(self._is_vector, found)]

    def pointer(self, array: Array) -> str:
        if array not in self._pointers and array.role is not Role.LOG:  # which each row finds
            self._pointers.add(array)
            line = f"auto* const {self._names(array)} = {self._names.pointer(array)};"
            self.opening[_pointer_level(array)].append(line)
        return self._names(array)

    def _is_vector(self, node: Expr) -> bool:
        return self._vectorised and Varies.ELEMENT in node.varies

    def _run_of(self, node: Expr) -> Expr | None:
        """The offset of a load that is a run of neighbouring values."""
        lies_in_a_row = node.op == "load" and node.array not in self._names.strides
        return offset_of(node.index) if lies_in_a_row and self._is_vector(node) else None

    def _spaced(self, array: Array, index: str, vector: bool) -> str:
        if (stride := self._names.strides.get(array)) is None:
            return index
        return f"{index} * {f'splat({stride})' if vector else stride}"

    def value(self, root: Expr, dtype: DType, as_vector: bool = False) -> str:
        for node in walk([root], stop=lambda node: node in self._texts or bool(self._run_of(node))):
            if node not in self._texts:
                self._define(node)
        return self._converted(root, dtype, as_vector)

    def _converted(self, node: Expr, dtype: DType, as_vector: bool) -> str:
        text = self._texts[node]
        if node.op == "constant":
            text = _literal(node.value, dtype)
        elif C_TYPES[node.dtype] != C_TYPES[dtype]:
            text = f"to<{C_TYPES[dtype]}>({text})"
        return f"splat({text})" if as_vector and not self._is_vector(node) else text

    def _define(self, node: Expr) -> None:
        vector, level = self._is_vector(node), _level_of(node.varies)
        if node.op in ("constant", "counter"):
            counter = (
                "row" if node is not ELEMENT else "count_from(element)" if vector else "element"
            )
            self._texts[node], self._levels[node] = counter, level
            return
        if node.op == "load":
            text = self._load(node)
            level = Level.ELEMENT if node.array in self._written else level
        else:
            pairs = zip(node.args, node.operand_types, strict=True)
            operands = [self._converted(arg, dtype, vector) for arg, dtype in pairs]
            form = "{0}" if node.op == "convert" else OPERATORS[node.op].c_form
            assert form is not None, f"'{node.op}' runs before the kernel"
            text = form.format(*operands)
        level = max([level, *(self._levels.get(arg, level) for arg in node.args)])
        name = f"x{len(self._texts)}"
        self._texts[node], self._levels[node] = name, level
        self.opening[level].append(
            f"const {'auto' if vector else C_TYPES[node.dtype]} {name} = {text};"
        )

    def _from(self, offset: Expr) -> str:
        return "element" if offset.equals(0) else f"{self.value(offset, DType.INT)} + element"

    def _fetch_ahead(self, array: Array) -> None:
        """The tape streams from main memory, in pieces too short for the hardware to foresee."""
        flat = self._loop.rows == 1 and self._loop.event is None
        if array.role is Role.TAPE and flat and not is_flags(array):
            self.opening[Level.ELEMENT].append(f"fetch_ahead(at, {self._names(array)} + element);")

    def _starts_a_vector(self, array: Array, offset: Expr) -> bool:
        """Whether every pass falls on a whole vector of a padded array."""
        padded = array.role in (Role.STATE, Role.TAPE)
        return padded and offset.equals(0) and self._loop.starts is None

    def _load(self, node: Expr) -> str:
        pointer = self.pointer(node.array)
        if offset := self._run_of(node):
            self._fetch_ahead(node.array)
            padded = self._starts_a_vector(node.array, offset)
            return f"load({pointer}, {self._from(offset)}, {'LANES' if padded else 'lanes'})"
        index = self._converted(node.index, DType.INT, False)
        index = self._spaced(node.array, index, self._is_vector(node))
        return (
            f"gather({pointer}, {index}, lanes)"
            if self._is_vector(node)
            else f"load({pointer}, {index})"
        )

    def _store(self, store: Store, add: str) -> str:
        array, pointer = store.array, self.pointer(store.array)
        verb = add if store.adds else "store"
        if not self._vectorised:
            value = self.value(store.value, array.dtype)
            index = self._spaced(array, self.value(store.index, DType.INT), False)
            return f"{verb}({pointer}, {index}, {value});"
        if offset := self._run_of(store.target):
            self._fetch_ahead(array)
            whole = self._starts_a_vector(array, offset) and not is_flags(array)
            whole = whole and self._loop.columns == array.size
            value = self.value(store.value, array.dtype, as_vector=True)
            lanes = "LANES" if whole else "lanes"
            return f"{verb}({pointer}, {self._from(offset)}, {value}, {lanes});"
        if self._is_vector(store.index) or self._names.in_order or array in self._names.strides:
            value = self.value(store.value, array.dtype, as_vector=True)
            index = self._spaced(array, self.value(store.index, DType.INT, as_vector=True), True)
            return f"scatter_{verb}({pointer}, {index}, {value}, lanes);"
        # All elements add to one place, so their sum waits in a vector until that place changes.
        narrow = array.role is Role.TOTAL and store.value.dtype is not DType.WIDE
        dtype = DType.REAL if narrow else array.dtype
        value = self.value(store.value, dtype, as_vector=True)
        index = self.value(store.index, DType.INT)
        level = max(self._levels[store.index], _pointer_level(array))
        name = f"sum{self._loop.stores.index(store)}_{sum(map(len, self.closing.values()))}"
        self.opening[level].append(
            f"Sum<{C_TYPES[dtype]}, {4 if level is Level.ROW else 1}> {name};"
        )
        self.closing[level].append(
            f"add({pointer}, {index}, to<{C_TYPES[array.dtype]}>({name}.total()));"
        )
        return f"{name}.add(first_lanes({value}, lanes));"


def _as_condition(event: Expr) -> Expr:
    return _as_condition(event.args[0]) if event.op == "convert" else event


def _changes_only_on(store: Store) -> Expr | None:
    """The condition without which a store leaves a number as it is."""
    value = store.value
    if store.adds or is_flags(store.array) or offset_of(store.index) is None:
        return None
    if value.op in ("where", "gate") and value.args[2] is store.target:
        return _as_condition(value.args[0])
    counts = value.op == "add" and value.args[0] is store.target
    return _as_condition(value.args[1]) if counts else None


def _pointer_level(array: Array) -> Level:
    return Level.TICK if array.role in (Role.SHARED, Role.TICK, Role.TOTAL) else Level.TRIAL


def _literal(value: float, dtype: DType) -> str:
    if C_TYPES[dtype] == "bool":
        return "true" if value else "false"
    if dtype is DType.INT:
        return f"int({int(value)})"
    if math.isfinite(value):
        return f"{C_TYPES[dtype]}({float(value)!r})"
    name = "NOT_A_NUMBER" if math.isnan(value) else "INFINITE" if value > 0 else "-INFINITE"
    return f"{C_TYPES[dtype]}({name})"


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def braced(header: str, lines: list[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *indented(lines), "}"]
