"""Run a runner's statements symbolically, to find what each element stores."""

from functools import partial, reduce

import numpy as np
from brian2 import TimedArray
from brian2.codegen.permutation_analysis import OrderDependenceError, check_for_order_independence
from brian2.codegen.statements import Statement
from brian2.core.functions import DEFAULT_FUNCTIONS, Function
from brian2.core.variables import ArrayVariable, Variable
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.read.calls import Calls, as_float
from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.brian.read.runners import RunnerCode
from brainlearn.brian.read.timed_inputs import Shifter
from brainlearn.brian.rewrite import without_poles
from brainlearn.errors import UnsupportedError
from brainlearn.gradients import finite_gate, harmless_unless, may_be_set_infinite
from brainlearn.ir import (
    CALL_START,
    TRUE,
    ZERO,
    Constants,
    DType,
    Expr,
    Role,
    Store,
    Varies,
    apply,
    convert,
    loads,
    offset_of,
    parse,
    rebuild,
    substitute,
    walk,
)

_COMPOUND = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod"}
_COMPOUND["**"] = "pow"
_SINGULAR = {"pow", "sqrt", "exp", "expm1", "exprel", "sinh", "cosh"}
_SINGULAR |= {"log", "log10", "log1p", "arcsin", "arccos"}


class Execution:
    """The effect of a code, in terms of the values from before it.

    Every write waits for ``event``. If that is ``attached``, gradients flow to the event too.
    """

    def __init__(
        self,
        code: RunnerCode,
        catalogue: Catalogue,
        stream: int,
        event: Expr = TRUE,
        attached: bool = True,
    ) -> None:
        self._code, self._catalogue = code, catalogue
        self._event, self._attached = event, attached
        self._calls = Calls(code, catalogue, stream)
        inputs = [
            name
            for name, variable in code.variables.items()
            if isinstance(variable, TimedArray)
            and catalogue.timed_array(code, name).role is Role.TRIAL
        ]
        self._shifted = Shifter(code, code.scalar + code.vector, catalogue, inputs, "_call_start")
        self.temporaries: dict[str, Expr] = {"_call_start": CALL_START.at(0)}
        self._current: dict[Expr, Expr] = {}
        self._writers: dict[Expr, str] = {}
        self._additions: list[Store] = []
        for statement in code.scalar:
            self._execute(statement)
        shared = len(self._current)
        for statement in code.vector:
            self._execute(statement)
        stores = [Store(load.array, load.index, value) for load, value in self._current.items()]
        self.scalar_stores = _by_name(stores[:shared])
        self.stores = (*_by_name(stores[shared:]), *self._additions)

    def _resolve(self, name: str, written: bool = False) -> Expr:
        if name in self.temporaries:
            return self.temporaries[name]
        value = self._catalogue.value(self._code, name)
        if value.op == "load" and _is_too_long(self._catalogue.values.get(value.array.name)):
            raise UnsupportedError(f"'{name}' holds integers beyond 2**53, which would be rounded")
        if self._writers.get(value, name) == name:
            return self._current.get(value, value)
        through = self._code.indices[name]
        if written or not (through == "_idx" or _is_unique(self._code, through)):
            raise UnsupportedError(
                f"'{name}' and '{self._writers[value]}' are one variable, and Brian2's targets "
                "disagree on whether a write to one shows in the other. Use one name."
            )
        return value  # Brian2 reads each name once, before the first statement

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
            value = harmless_unless(self._event, value) if _has_poles(value) else value
        if not stored:
            self.temporaries[name] = _as_declared(value, statement)
            return
        target, old = self._catalogue.value(self._code, name), self._resolve(name, written=True)
        value = _as_stored(value, variable)
        if not (value.dtype.differentiable and target.dtype.differentiable):
            value = convert(value, target.dtype)
        self._current[target] = convert(self._guarded(variable, target, value, old), target.dtype)
        self._writers[target] = name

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
                done[node] = harmless_unless(event, safe) if _has_poles(safe) else safe
        return done[value]

    def _only_adds(self, name: str) -> bool:
        """Whether elements share the variable's places, and do nothing but add to them."""
        target = self._catalogue.value(self._code, name)
        if self._code.variables[name].scalar or offset_of(target.index) is not None:
            return False
        dtype = np.dtype(self._code.variables[name].dtype)
        if (dtype.kind in "iu" and dtype != np.int32) or _has_alias(self._code, name):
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
            allowed = self._catalogue.value(self._code, guard.name)
            allowed = self._current.get(allowed, allowed)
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


def _by_name(stores: list[Store]) -> tuple[Store, ...]:
    """Brian2's order changes from process to process, which would change the kernels' source."""
    return tuple(sorted(stores, key=lambda store: store.array.name.variable))


def _is_too_long(values: np.ndarray | None) -> bool:
    if values is None or values.dtype not in (np.int64, np.uint64):
        return False
    return bool(((values > 2**53) | (values < -(2**53))).any())


def _is_unique(code: RunnerCode, index: str) -> bool:
    return bool(getattr(code.variables.get(index), "unique", False))


def _has_alias(code: RunnerCode, name: str) -> bool:
    """Whether the runner uses another name for the same place, as v_post is for v."""
    return any(
        code.variables.get(other) is code.variables[name]
        and code.indices[other] == code.indices[name]
        for other in _used_names(code) - {name}
    )


def _has_poles(node: Expr) -> bool:
    """Whether some state could make an operator's value, or its slope, infinite or NaN."""
    if node.op == "pow" and node.args[1].op == "constant" and node.args[1].value in range(9):
        return False
    decisive = node.args[1:] if node.op == "div" else node.args if node.op in _SINGULAR else ()
    return any(load.array.role is Role.STATE for load in loads(decisive))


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


def refuse_order_dependence(
    code: RunnerCode, stores: tuple[Store, ...], size: int, constants: Constants
) -> None:
    """Refuse code whose result depends on whether elements run together or in turn.

    Brian2's numpy target does the first where it can, and its compiled targets do the second.
    """

    def places(index: Expr) -> np.ndarray:
        return constants.evaluate(index, size)[0].expand(size).numpy()

    def refuse(reason: str) -> UnsupportedError:
        text = "; ".join(f"{line.var} {line.op} {line.expr}" for line in code.vector)
        return UnsupportedError(
            f"Brian2's own targets disagree on '{text}', since {reason}. Add the events up in a "
            "variable of their own, and apply that in the target's equations or run_regularly."
        )

    touched = [store.target for store in stores] + loads(store.value for store in stores)
    for store in stores:
        for other in dict.fromkeys(touched):
            if other.array != store.array or other.index is store.index:
                continue
            moves = not (_is_settled(store.index) and _is_settled(other.index))
            if moves or np.isin(places(store.index), places(other.index)).any():
                raise refuse(f"'{store.array.name}' is written by one element and used by another")

    shared = [store for store in stores if offset_of(store.index) is None]
    if all(store.adds for store in shared) or all(
        _is_settled(store.index) and len(np.unique(places(store.index))) == size for store in shared
    ):
        return
    for name in {line.var for line in code.vector if code.indices[line.var] != "_idx"}:
        if _has_alias(code, name):
            raise refuse(f"'{name}' is also used by another name, or through a subexpression")
        ops = {line.op for line in code.vector if line.var == name}
        if ops & {"+=", "-="} and ops & {"*=", "/="} and "=" not in ops:
            raise refuse(f"'{name}' is both added to and scaled")
    used = _used_names(code)
    # A counter-based draw has no state, so it is as independent of order as exp is.
    variables = {
        name: DEFAULT_FUNCTIONS["exp"] if isinstance(variable, Function) else variable
        for name, variable in code.variables.items()
        if name in used
    }
    try:
        check_for_order_independence(code.vector, variables, code.indices.copy())
    except OrderDependenceError:
        raise refuse("the result depends on the order of events within a step") from None


def _is_settled(index: Expr) -> bool:
    return not index.varies & (Varies.TIME | Varies.TRIAL)


def _used_names(code: RunnerCode) -> set[str]:
    names = {line.var for line in code.vector}
    names = names.union(*(get_identifiers(str(line.expr)) for line in code.vector))
    while more := {code.indices[name] for name in names} - names - {"_idx", "0"}:
        names |= more
    return names
