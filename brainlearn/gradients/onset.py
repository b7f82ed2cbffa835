"""Find where a neuron's own upstroke starts, from its equations.

That is the voltage above which a small excursion grows faster than ``GROWTH``. From there on the
spike is all but certain, wherever its cut-off lies.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from brainlearn.gradients.derivative import backpropagate
from brainlearn.ir import (
    ELEMENT,
    ONE,
    ZERO,
    Array,
    Constants,
    Expr,
    Probe,
    Program,
    apply,
    as_expr,
    loads,
    substitute,
)

GROWTH = 400.0  # per second
# Distances below the cut-off, in units of the search's reach.
_FAR, _NEAR = (
    2 ** torch.arange(*ends, -1 / 8, dtype=torch.float64, device="cpu")
    for ends in ((4, 1), (1, -6))
)
_BISECTIONS = 14
_NEURONS_AT_ONCE = 512


@dataclass(frozen=True)
class Response:
    """How a neuron answers a small excursion of its voltage, with its gates at their steady state.

    Each is a function of the voltage and of constants.

    Attributes
    ----------
    gain
        The rate at which the excursion grows. A gate that feeds it counts as far as it can follow
        at ``GROWTH``, so that none has to be called fast or slow.
    accommodation
        By what factor the gates that oppose a lasting input weaken it.
    decays
        The rate at which each gate relaxes.
    """

    gain: Expr
    accommodation: Expr
    decays: dict[Array, Expr]


def response_of(
    program: Program, voltage: Expr, loop: list[Array], constants: Constants
) -> Response:
    slopes = backpropagate([(program.equations[voltage.array], ONE)], loop)
    passive, feeding, opposing = slopes.get(voltage, ZERO), ZERO, ZERO
    steady, decays = {}, {}
    for gate in (array.at(ELEMENT) for array in loop if array in program.equations):
        rate = program.equations[gate.array]
        of_gate = backpropagate([(rate, ONE)], loop)
        decay = -of_gate.get(gate, ZERO)
        if gate is voltage or decay.equals(0) or gate in loads([decay]):
            continue
        steady[gate], decays[gate.array] = substitute([rate], {gate: ZERO})[0] / decay, decay
        feedback = slopes.get(gate, ZERO) * of_gate.get(voltage, ZERO)
        feeding += apply("clip", feedback / (decay + GROWTH), 0, math.inf)
        opposing += apply("clip", -feedback / decay, 0, math.inf)
    roots = [passive + feeding, opposing / apply("clip", -passive, GROWTH, math.inf) + 1]
    roots = substitute([*roots, *decays.values()], steady)
    # What else changes, such as a synaptic conductance, is taken at its usual initial value.
    others = (each for each in loads(roots) if not each.fixed and each is not voltage)
    usual = {each: _median(each, len(voltage.array), constants) for each in others}
    gain, accommodation, *rates = substitute(roots, usual)
    return Response(gain, accommodation, dict(zip(decays, rates, strict=True)))


def _median(load: Expr, size: int, constants: Constants) -> Expr:
    values = constants.evaluate(load, size)
    return as_expr(values.double().median().to(values.dtype).item())


def landmarks(
    gain: Expr, voltage: Expr, cutoff: Tensor, reach: Tensor, constants: Constants
) -> tuple[Tensor, Tensor, Tensor]:
    """How far before its cut-off each neuron's gain is ``GROWTH``, zero and ``-GROWTH``.

    The distances are in units of ``reach``. A gain that never comes so high counts at its peak.
    The first is zero with no upstroke before the cut-off. One that is never reached is infinite.
    """
    probe = Probe([gain], len(cutoff), constants, elements=torch.arange(len(cutoff)))
    leaves = [leaf for leaf in probe.initial if leaf is not voltage]
    rows = torch.cat(
        [cutoff[None], reach[None], *(probe.initial[each].double() for each in leaves)]
    )
    distinct, which = rows.nan_to_num().unique(dim=1, return_inverse=True)

    def gain_at(neurons: Tensor, distance: Tensor) -> Tensor:
        given: Mapping[Expr, Tensor] = dict(zip(leaves, neurons[2:, None], strict=True))
        return probe({**given, voltage: neurons[0] - distance * neurons[1]})[0].nan_to_num(
            -math.inf
        )

    found = [_search(partial(gain_at, some)) for some in distinct.split(_NEURONS_AT_ONCE, 1)]
    onset, neutral, knee = torch.cat(found, 1)[:, which]
    return onset, neutral, knee


def _search(gain_at: Callable[[Tensor], Tensor]) -> Tensor:
    """The distances at which the gain, on its way down from its peak, passes the three levels."""
    grid = torch.cat([_FAR, _NEAR, torch.zeros(1)])
    gains = gain_at(grid[:, None])
    peak, top = gains[len(_FAR) :].max(0)  # further out, gates show what no neuron ever does
    levels = torch.stack([peak.clamp(max=GROWTH), 0 * peak, 0 * peak - GROWTH])
    places = torch.arange(len(grid))[:, None]
    below = (gains < levels[:, None]) & (places < top + len(_FAR))
    last = torch.where(below, places, -1).amax(1)
    far, near = grid[last], grid[last + 1]
    for _ in range(_BISECTIONS):
        middle = (far + near) / 2
        is_below = gain_at(middle) < levels
        far, near = middle.where(is_below, far), near.where(is_below, middle)
    distances = near.where((last >= 0) & (peak > 0), math.inf)
    distances[0].nan_to_num_(posinf=0)
    return distances


def followed(onset: Expr, gain: Expr, voltage: Expr, level: Expr, span: Expr) -> Expr:
    """Where the onset has gone, within a signed ``span``, as the gain's constants changed."""
    constants = (each for each in loads([gain]) if each.fixed and each.dtype.differentiable)
    (gain,) = substitute([gain], {each: apply("detached", each) for each in constants})
    level = level + 1e-6 * GROWTH  # or rounding would decide, until the constants have moved
    for halvings in range(1, 5):
        step = span * 0.5**halvings
        past = apply("gt", substitute([gain], {voltage: onset})[0], level)
        onset = onset + apply("where", past, -step, step)
    return onset
