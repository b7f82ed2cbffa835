"""Surrogate derivatives, and the events that they make of threshold conditions."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, pi

from brainlearn.ir import ELEMENT, ONE, DType, Expr, Threshold, apply, convert, formula, wrong_arity

MS, WIDTH = 1e-3, 0.1
# Each step near the threshold adds to the gradient, so shorter steps must each add less.
_HEIGHT = "clip(dt/ms, 0, 1)"
# A leaky integrator at rest turns about this share of a change into spikes, and loses the rest.
_SHARE_OF_LEAK, _HIGHEST_TAIL = 0.15, 0.05
# In scales. Without an end to it, training would push a silent neuron down for ever.
_REACH_OF_TAIL = 10


@dataclass(frozen=True)
class Surrogate:
    """The derivative that a spike has going backward.

    Parameters
    ----------
    derivative
        A formula in ``x``, the signed distance from the threshold divided by ``scale``. Its value
        is divided by ``scale`` too, so it should be at most about 1. It may also use ``dt``, the
        group's time step, and ``ms``.
    scale
        A quantity in the threshold's units. By default it is the threshold minus the reset or,
        with no such reset, the distance from the initial value to the threshold.
    """

    derivative: str
    scale: float | None = None

    def __post_init__(self) -> None:
        try:
            if fault := wrong_arity([self.slope(convert(ELEMENT, DType.REAL), MS)]):
                raise ValueError(fault)
        except (SyntaxError, ValueError, TypeError) as error:
            raise ValueError(f"bad surrogate derivative {self.derivative!r}: {error}") from None
        if self.scale is not None:
            object.__setattr__(self, "scale", _positive("scale", self.scale))

    def slope(self, distance: Expr, dt: float) -> Expr:
        return formula(self.derivative, {"x": distance, "dt": dt, "ms": MS, "pi": pi})


def _positive(name: str, value: float) -> float:
    if not 0 < float(value) < inf:
        raise ValueError(f"a surrogate's {name} must be positive, not {value}")
    return float(value)


def fast_sigmoid(width: float = WIDTH, scale: float | None = None) -> Surrogate:
    """The default surrogate, ``h/(1 + |x|/width)**2``, with height ``h = min(1, dt/ms)``."""
    return Surrogate(f"{_HEIGHT}/(1 + abs(x)*{1 / _positive('width', width)!r})**2", scale)


def arctan(width: float = 0.064, scale: float | None = None) -> Surrogate:
    """``h/(1 + (x/width)**2)``. The default width gives it the default surrogate's area."""
    return Surrogate(f"{_HEIGHT}/(1 + (x*{1 / _positive('width', width)!r})**2)", scale)


def triangle(width: float = 0.2, scale: float | None = None) -> Surrogate:
    """``h*max(0, 1 - |x|/width)``. Neurons further from the threshold get no gradient."""
    steepness = 1 / _positive("width", width)
    return Surrogate(f"{_HEIGHT}*clip(1 - abs(x)*{steepness!r}, 0, 1)", scale)


def distance_of(comparison: Expr) -> Expr | None:
    """How far an inequality between real values is past its threshold."""
    if comparison.op not in ("gt", "ge", "lt", "le"):
        return None
    above, below = comparison.args if comparison.op in ("gt", "ge") else comparison.args[::-1]
    distance = above - below
    return distance if distance.dtype.differentiable else None


def given_slope(surrogate: Surrogate, threshold: Threshold, dt: float | None) -> Expr:
    """The derivative of a spike by its distance. ``dt`` is None if the ticks are irregular."""
    inverse = ONE / threshold.scale
    return surrogate.slope(threshold.distance * inverse, dt or MS) * inverse


def default_slope(threshold: Threshold, fired: Expr, dt: float | None) -> Expr:
    slope = given_slope(fast_sigmoid(), threshold, dt)
    if threshold.takes_the_rest:
        # A fast neuron passes its threshold too quickly for short steps to have taken much.
        return slope + apply("where", fired, (ONE - _height(dt)) / threshold.scale, 0)
    return slope


def tail_slope(threshold: Threshold, leak: Expr, dt: float | None) -> Expr:
    """What synapses are worth even where they hold a neuron far below its onset.

    A strong leak wipes a change out long before the surrogate has turned any of it into spikes.
    """
    share = apply("clip", leak * (_SHARE_OF_LEAK * MS), 0, _HIGHEST_TAIL)
    far = threshold.distance * (ONE / (threshold.scale * _REACH_OF_TAIL))
    slope = share * _height(dt) / threshold.scale / ((far * far) * (far * far) + 1)
    return apply("where", apply("lt", threshold.distance, 0), slope, 0)


def _height(dt: float | None) -> float:
    return min((dt or MS) / MS, 1)


def as_event(condition: Expr, slope_of: Callable[[Expr, Expr], tuple[Expr, Expr]]) -> Expr:
    """Give a condition its surrogate derivative.

    ``slope_of(comparison, distance)`` gives the slope, and the distance by which that is taken.
    """
    if condition.op in ("and", "or", "not"):
        parts = [as_event(part, slope_of) for part in condition.args]
        if all(part.dtype is DType.BOOL for part in parts):
            return condition
        rule = {"and": "a*b", "or": "a + b - a*b", "not": "1 - a"}[condition.op]
        return apply("fire", condition, ONE, formula(rule, dict(zip("ab", parts, strict=False))))
    if (distance := distance_of(condition)) is None:
        return condition
    if any(side.op == "fraction" for side in condition.args):
        # Against a uniform draw, the distance is the event's probability but for a constant.
        # A hazard such as exp(v) can pass 1 by far, and there counts by its logarithm.
        hazard = next((s for s in condition.args if s.op != "fraction" and not s.fixed), ONE)
        return apply("fire", condition, ONE / apply("clip", hazard, 1, inf), distance)
    if distance.dtype is not DType.REAL:
        return condition
    return apply("fire", condition, *slope_of(condition, distance))
