"""Reverse-mode differentiation of expressions, by the rules of the operator table."""

import math
from collections.abc import Container, Iterable, Mapping

from brainlearn.ir import (
    FALSE,
    OPERATORS,
    TRUE,
    ZERO,
    Array,
    DType,
    Expr,
    Role,
    apply,
    convert,
    formula,
    loads,
    rebuild,
    solve,
    transform,
    walk,
)

_NO_EVENT = convert(FALSE, DType.EVENT)
_KEEP_INFINITIES = {"where", "gate", "convert", "neg", "mul", "add"}
_SINGULAR = {"pow", "sqrt", "exp", "expm1", "exprel", "sinh", "cosh"}
_SINGULAR |= {"log", "log10", "log1p", "arcsin", "arccos"}


def _rules(node: Expr) -> list[tuple[Expr, str]]:
    """Each argument that gets a share of the node's gradient, with the formula for it."""
    if not node.args or node.op == "load" or not node.dtype.differentiable:
        return []
    rules = ("g",) if node.op == "convert" else OPERATORS[node.op].derivatives
    return [(arg, rule) for arg, rule in zip(node.args, rules, strict=False) if rule]


def shares_of(node: Expr, vectors: Mapping[Expr, Expr]) -> list[Expr]:
    """What each argument that has one of the ``vectors`` adds to the node's tangent."""
    names = {"out": node, **dict(zip("abc", node.args, strict=False))}
    rules = ((vectors[arg], rule) for arg, rule in _rules(node) if arg in vectors)
    return [formula(rule, {"g": vector, **names}) for vector, rule in rules]


def influenced(roots: Iterable[Expr], arrays: Container[Array]) -> dict[Expr, None]:
    """The nodes that vary smoothly with ``arrays``, arguments first."""
    found: dict[Expr, None] = {}
    for node in walk(roots):
        if node.op == "load" and node.array in arrays:
            found[node] = None
        if any(arg in found for arg, _ in _rules(node)):
            found[node] = None
    return found


def backpropagate(seeds: list[tuple[Expr, Expr]], arrays: Container[Array]) -> dict[Expr, Expr]:
    """Given the gradient of each of some values, find that of each load from ``arrays``."""
    active = influenced((value for value, _ in seeds), arrays)
    gradients: dict[Expr, Expr] = {}
    widened: set[Expr] = set()  # values that float32 may not hold, and so nor their gradients
    for node in active:
        if node.dtype is DType.WIDE and (_widens(node) or not widened.isdisjoint(node.args)):
            widened.add(node)

    def add(node: Expr, share: Expr) -> None:
        if not share.equals(0):
            share = convert(share, DType.WIDE) if node in widened else share
            gradients[node] = gradients[node] + share if node in gradients else share

    for value, gradient in seeds:
        if value in active:
            add(value, gradient)
    for node in reversed(active):
        if node in gradients and node.op != "load":
            names = {"g": gradients.pop(node), "out": node}
            if node.op == "solve":
                names["g"] = solve(node.value, node.args[0], ZERO, names["g"])
            names.update(zip("abc", node.args, strict=False))
            for arg, rule in _rules(node):
                if arg in active:
                    add(arg, formula(rule, names))
    return gradients


def _widens(node: Expr) -> bool:
    if node.op == "load":
        return node.array.role is Role.STATE
    return node.op == "convert" and node.args[0].dtype is DType.REAL


def values_only(roots: list[Expr]) -> list[Expr]:
    """Drop what serves only to define derivatives."""

    def rule(node: Expr) -> Expr:
        if node.op == "fire":
            return convert(node.args[0], DType.EVENT)
        if node.op == "add" and node.args[1] is _NO_EVENT and node.args[0].dtype is node.dtype:
            return node.args[0]
        return node.args[0] if node.op == "detached" else node

    return transform(roots, rule)


def zero_with_slope(slope: Expr | float, along: Expr) -> Expr:
    """A value that is always zero, and yet has this derivative with respect to ``along``."""
    return apply("fire", FALSE, slope, along)


def has_poles(node: Expr) -> bool:
    """Whether some state could make an operator's value, or its slope, infinite or NaN."""
    if node.op == "pow" and node.args[1].op == "constant" and node.args[1].value in range(9):
        return False
    decisive = node.args[1:] if node.op == "div" else node.args if node.op in _SINGULAR else ()
    return any(load.array.role is Role.STATE for load in loads(decisive))


def harmless_unless(event: Expr, node: Expr) -> Expr:
    """``node``, which without ``event`` is finite and passes no gradient.

    What a silent element would have done, such as 1/(t - t_last), may be infinite. Its gradient of
    zero would then become NaN.
    """

    def on_event(value: Expr, otherwise: Expr) -> Expr:
        return apply("where", event, value, apply("detached", otherwise))

    args = (on_event(a, a) if a.dtype.differentiable and loads([a]) else a for a in node.args)
    node = rebuild(node, args)
    return on_event(node, apply("finite", node))


def finite_gate(event: Expr, taken: Expr, kept: Expr) -> Expr:
    """``gate``, but an infinite change passes no gradient to the event."""
    chosen = apply("where", event, taken, kept)
    if event is TRUE or not chosen.dtype.differentiable:
        return chosen
    nothing = zero_with_slope(apply("finite", taken - kept), event)
    return chosen + convert(nothing, chosen.dtype)


def may_be_set_infinite(value: Expr) -> bool:
    """Whether a value can be a literal infinity, which often stands for "never"."""
    parts = walk([value], stop=lambda node: node.op not in _KEEP_INFINITIES)
    return any(part.op == "constant" and math.isinf(part.value) for part in parts)


def as_if_silent(roots: list[Expr]) -> list[Expr]:
    """Take the event out of what `harmless_unless` made, where it matters only to infinities."""

    def rule(node: Expr) -> Expr:
        return node.args[2] if node.op == "where" and node.args[2].op == "detached" else node

    return transform(roots, rule)


def is_zero(value: Expr) -> bool:
    """Whether a value is zero by construction, so that only its gradient matters."""
    match value.op:
        case "mul":
            return any(map(is_zero, value.args))
        case "neg" | "convert" | "fire":
            return is_zero(value.args[0])
        case "where":
            return all(map(is_zero, value.args[1:]))
        case "load":
            return value.array.definition is not None and is_zero(value.array.definition)
    return value.equals(0)
