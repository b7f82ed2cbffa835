"""Run a runner's statements symbolically, to find what each element stores."""

from collections.abc import Container, Iterable
from functools import partial, reduce

import numpy as np
from brian2 import TimedArray
from brian2.codegen.statements import Statement
from brian2.core.variables import ArrayVariable, Variable
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.read.calls import Calls, as_float
from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.brian.read.targets import other_names
from brainlearn.brian.read.timed_inputs import Shifter
from brainlearn.brian.rewrite import without_poles
from brainlearn.errors import UnsupportedError
from brainlearn.gradients import finite_gate, harmless_unless, has_poles, may_be_set_infinite
from brainlearn.ir import (
    CALL_START,
    TRUE,
    ZERO,
    Array,
    DType,
    Expr,
    Role,
    Store,
    Varies,
    apply,
    convert,
    offset_of,
    parse,
    rebuild,
    substitute,
    walk,
)

_COMPOUND = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod"}
_COMPOUND["**"] = "pow"


class Execution:
    """The effect of a code, in terms of the values from before it.

    Every write waits for ``event``. If that is ``attached``, gradients flow to the event too.
    As in compiled code, each name has a copy of its own. No store adds to an ``entangled`` array.
    """

    def __init__(
        self,
        code: RunnerCode,
        catalogue: Catalogue,
        stream: int,
        event: Expr = TRUE,
        attached: bool = True,
        entangled: Container[Array] = (),
    ) -> None:
        self._code, self._catalogue = code, catalogue
        self._event, self._attached, self._entangled = event, attached, entangled
        self._calls = Calls(code, catalogue, stream)
        inputs = [
            name
            for name, variable in code.variables.items()
            if isinstance(variable, TimedArray)
            and catalogue.timed_array(code, name).role is Role.TRIAL
        ]
        self._shifted = Shifter(code, code.scalar + code.vector, catalogue, inputs, "_call_start")
        self.temporaries: dict[str, Expr] = {"_call_start": CALL_START.at(0)}
        self._current: dict[str, Expr] = {}
        self._additions: list[Store] = []
        for statement in code.scalar:
            self._execute(statement)
        shared = {*self._current}
        for statement in code.vector:
            self._execute(statement)
        self.scalar_stores = self._stores(shared)
        self.stores = (*self._stores(self._current.keys() - shared), *self._additions)

    def _stores(self, names: Iterable[str]) -> tuple[Store, ...]:
        """Brian2 writes in the order of the names, so the last one for a place decides."""
        values: dict[Expr, Expr] = {}
        for name in sorted(names):
            values.pop(target := self._catalogue.value(self._code, name), None)
            values[target] = self._current[name]
        stores = (Store(place.array, place.index, value) for place, value in values.items())
        return tuple(sorted(stores, key=lambda store: store.array.name.variable))

    def _resolve(self, name: str) -> Expr:
        if name in self.temporaries:
            return self.temporaries[name]
        value = self._catalogue.value(self._code, name)
        if value.op == "load" and _is_too_long(self._catalogue.values.get(value.array.name)):
            raise UnsupportedError(f"'{name}' holds integers beyond 2**53, which would be rounded")
        return self._current.get(name, value)

    def _execute(self, statement: Statement) -> None:
        name, op = statement.var, statement.op
        try:
            text = without_poles(self._shifted(statement.expr), self._code.variables)
            value = parse(text, self._resolve, partial(self._calls.translate, statement))
        except UnsupportedError as error:
            raise UnsupportedError(f"in '{name} {op} {statement.expr}', {error}") from None
        # Brian2's own temporaries hold event-driven decays, which are finite without an event too.
        value = self._made_safe(value, TRUE if name.startswith("_") else self._event)
        variable: Variable = self._code.variables.get(name)
        stored = isinstance(variable, ArrayVariable)
        if stored and self._only_adds(name):
            target = self._catalogue.value(self._code, name)
            value = convert(-value if op == "-=" else value, target.dtype)
            value = self._guarded(variable, target, value, ZERO)
            self._additions.append(Store(target.array, target.index, value, adds=True))
            return
        if op not in ("=", ":="):
            value = apply(_COMPOUND[op[:-1]], self._resolve(name), value)
            value = harmless_unless(self._event, value) if has_poles(value) else value
        if not stored:
            self.temporaries[name] = _as_declared(value, statement)
            return
        target, old = self._catalogue.value(self._code, name), self._resolve(name)
        value = _as_stored(value, variable)
        if not (value.dtype.differentiable and target.dtype.differentiable):
            value = convert(value, target.dtype)
        self._current[name] = convert(self._guarded(variable, target, value, old), target.dtype)

    def _made_safe(self, value: Expr, event: Expr) -> Expr:
        """Guard a statement's own arithmetic, and so no index, against overflow."""
        earlier = {*self.temporaries.values(), *self._current.values()}

        def is_given(node: Expr) -> bool:
            return node.op == "load" or node in earlier

        done: dict[Expr, Expr] = {}
        for node in walk([value], stop=is_given):
            done[node] = node
            if not is_given(node):
                safe = _without_overflow(rebuild(node, map(done.__getitem__, node.args)))
                done[node] = harmless_unless(event, safe) if has_poles(safe) else safe
        return done[value]

    def _only_adds(self, name: str) -> bool:
        """Whether elements share the variable's places, and do nothing but add to them."""
        target = self._catalogue.value(self._code, name)
        if self._code.variables[name].scalar or offset_of(target.index) is not None:
            return False
        dtype = np.dtype(self._code.variables[name].dtype)
        if (dtype.kind in "iu" and dtype != np.int32) or target.array in self._entangled:
            return False
        indices = self._code.indices
        if any(indices[other] == indices[name] for other in other_names(self._code, name)):
            return False
        return all(
            name not in get_identifiers(str(statement.expr))
            and (statement.var != name or statement.op in ("+=", "-="))
            for statement in self._code.vector
        )

    def _guarded(self, variable: Variable, target: Expr, value: Expr, otherwise: Expr) -> Expr:
        guard = variable.conditional_write
        if guard is not None and guard.name not in (
            self._code.runner.override_conditional_write or ()
        ):
            allowed = self._resolve(guard.name)
            value = apply("where", allowed, *substitute([value], {allowed: TRUE}), otherwise)
        # The time of the last update is bookkeeping, with no effect of its own to differentiate.
        real = np.dtype(variable.dtype).kind == "f"
        smooth = self._attached and real and variable.name != "lastupdate"
        start = self._catalogue.values[target.array.name]
        if smooth and (
            target.dtype is DType.WIDE or not np.isfinite(start).all() or may_be_set_infinite(value)
        ):
            return finite_gate(self._event, value, otherwise)
        return apply("gate" if smooth else "where", self._event, value, otherwise)


def _is_too_long(values: np.ndarray | None) -> bool:
    if values is None or values.dtype not in (np.int64, np.uint64):
        return False
    return bool(((values > 2**53) | (values < -(2**53))).any())


def _without_overflow(node: Expr) -> Expr:
    """Multiply whole constants in float64, and turn a/(b*exprel(x)) into a/b/exprel(x)."""
    if node.op == "mul" and node.dtype is DType.INT and node.varies is Varies.NEVER:
        return as_float(node.args[0]) * node.args[1]
    if node.op != "div":
        return node
    divisors, pending = [], [node.args[1]]
    while pending:
        factor = pending.pop()
        if factor.op == "mul":
            pending.extend(factor.args)
        else:
            divisors.append(factor)
    if all(divisor.op != "exprel" for divisor in divisors):
        return node
    return reduce(Expr.__truediv__, divisors, node.args[0])


def _as_stored(value: Expr, variable: Variable) -> Expr:
    """Integers other than int32 are computed in float64 or int32, and take their own range here."""
    dtype = np.dtype(variable.dtype)
    if dtype.kind not in "iu" or dtype == np.int32:
        return value
    value = apply("trunc", value) if value.dtype.differentiable else value
    if dtype.itemsize == 8:
        return value
    least = int(np.iinfo(dtype).min)
    return apply("mod", value - least, 256**dtype.itemsize) + least


def _as_declared(value: Expr, statement: Statement) -> Expr:
    kind = np.dtype(statement.dtype).kind
    if not statement.subexpression:
        return value
    if kind == "f":
        return as_float(value)
    return convert(value, DType.BOOL if kind == "b" else DType.INT)
