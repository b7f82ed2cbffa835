"""Regroup float32 arithmetic so that its constants meet."""

from functools import reduce

from brainlearn.ir import ONE, ZERO, DType, Expr, apply, convert, transform, walk


def is_rounded(node: Expr) -> bool:
    """Whether a node is a float32 value to begin with."""
    return node.dtype is DType.REAL and node.op in ("load", "fraction")


def gather_coefficients(roots: list[Expr]) -> list[Expr]:
    """Regroup products and sums so that their constants meet, and can be hoisted together.

    Besides saving divisions, this keeps products such as (1 pF)**4 out of float32.
    """

    def regroup(node: Expr) -> Expr:
        if node.op == "ge":
            return _without_counting_steps(node)
        if node.op == "exp" and node.dtype is DType.WIDE and not node.fixed:
            if any(map(is_rounded, walk([node]))):
                return node  # it has been widened on purpose
            # A difference of times needs float64, but the decay over it does not.
            power = node.args[0]
            if power.op == "div" and power.args[1].fixed:
                power = power.args[0] * (ONE / power.args[1])
            return apply("exp", convert(power, DType.REAL))
        if node.dtype is not DType.REAL or node.fixed:
            return node
        if node.op in ("mul", "div", "neg"):
            return _product(node)
        return _sum(node) if node.op in ("add", "sub") else node

    return transform(roots, regroup)


def _without_counting_steps(node: Expr) -> Expr:
    """Refractoriness, timestep(t - last, dt) >= steps, as one comparison for each neuron.

    Brian2 adds a thousandth of a step before it truncates, which keeps rounding far from a tie.
    """
    count, steps = node.args
    if count.op != "trunc" or count.args[0].op != "div" or not steps.fixed:
        return node
    span, dt = count.args[0].args
    if dt.op != "load" or dt.array.name.variable != "dt" or span.op != "add":
        return node
    elapsed, margin = span.args
    if elapsed.op != "sub" or elapsed.dtype is not DType.WIDE or not margin.fixed:
        return node
    whole = apply("ceil", steps)
    least = apply("where", apply("gt", whole, 0), whole, whole - 1) * dt  # it truncates towards 0
    return apply("ge", elapsed.args[0] + (margin - least), elapsed.args[1])


def _split(node: Expr) -> tuple[Expr, Expr]:
    """A regrouped node as its constant factor and the rest."""
    if node.fixed:
        return node, ONE
    if node.op == "mul" and node.args[0].fixed and node.dtype is DType.REAL:
        return node.args[0], node.args[1]
    return ONE, node


def _product(node: Expr) -> Expr:
    if node.op == "neg":
        factor, rest = _split(node.args[0])
        return -factor * rest
    (factor, rest), (other_factor, other_rest) = map(_split, node.args)
    if node.op == "div" and not node.args[1].fixed:
        # The divisor keeps its factor, which may be what holds it within float32's range.
        return node if rest is ONE else factor * (rest / node.args[1])
    if ONE not in (rest, other_rest) and ONE not in (factor, other_factor):
        return factor * (rest * node.args[1])
    return apply(node.op, factor, other_factor) * (rest * other_rest)


def _sum(node: Expr) -> Expr:
    factors: dict[Expr, Expr] = {}
    count = 0
    pending = [(node, False)]
    while pending:
        term, negated = pending.pop()
        if term.op in ("add", "sub") and term.dtype is DType.REAL and not term.fixed:
            pending += [(term.args[1], negated != (term.op == "sub")), (term.args[0], negated)]
            continue
        factor, rest = _split(term)
        factors[rest] = factors.get(rest, ZERO) + (-factor if negated else factor)
        if (count := count + 1) > 64:
            return node
    if len(factors) == count:
        return node
    return reduce(Expr.__add__, (factor * rest for rest, factor in factors.items()))
