"""Read a threshold on a gate, such as ``m > 0.5``, as one on the voltage that opens it.

A gate only marks a spike that the voltage has made, and synapses have next to no hold on it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from brainlearn.gradients.derivative import backpropagate
from brainlearn.gradients.influence import regenerative_loop, variables_in
from brainlearn.gradients.scales import Neurons
from brainlearn.ir import ELEMENT, ONE, ZERO, Expr, Program, loads, substitute

# Above the initial voltage, whether that is in volts or a bare number of millivolts.
_RISES = 2 ** torch.arange(-13, 9, 0.5, dtype=torch.float64, device="cpu")
_BISECTIONS = 12


def opening_voltage(
    distance: Expr, program: Program, neurons: Neurons
) -> tuple[Expr, Tensor] | None:
    """The voltage, and its value at which the gate's steady state meets the threshold."""
    watched = [*variables_in([distance])]
    if len(watched) != 1 or (rate := program.equations.get(watched[0])) is None:
        return None
    gate, stores = watched[0].at(ELEMENT), [s for each in program.operations for s in each.stores]
    slopes = backpropagate([(rate, ONE)], variables_in([rate]))
    decay = -slopes.get(gate, ZERO)
    curved = [load for load, slope in slopes.items() if load in loads([slope])]
    if len(curved) != 1 or curved[0] is gate or decay.equals(0):
        return None
    (voltage,) = curved
    if voltage.index is not ELEMENT or gate.array not in regenerative_loop(voltage.array, stores):
        return None
    (settled,) = substitute([distance], {gate: substitute([rate], {gate: ZERO})[0] / decay})
    level = _first_above(
        lambda at: neurons.with_values(voltage.array, at)(settled) > 0, neurons(voltage)
    )
    return None if level is None else (voltage, level)


def _first_above(holds: Callable[[Tensor], Tensor], start: Tensor) -> Tensor | None:
    """For each neuron, the least value from which something holds, searching up from the lowest."""
    low = start.min().expand_as(start).contiguous()
    if holds(low).any():
        return None
    high, origin = torch.full_like(low, torch.inf), low
    for rise in _RISES:
        open_, there = high.isinf(), holds(origin + rise)
        low, high = (
            (origin + rise).where(open_ & ~there, low),
            (origin + rise).where(open_ & there, high),
        )
        if high.isfinite().all():
            break
    else:
        return None
    for _ in range(_BISECTIONS):
        there = holds(middle := (low + high) / 2)
        low, high = low.where(there, middle), middle.where(there, high)
    return high
