"""Terms for a loss that keep firing rates in check.

Each is dimensionless, and a mean over the neurons at a ``SpikeMonitor``. A neuron's rate is its
mean over the batch, so that it stays free to answer some inputs and not others.
"""

from brian2 import BrianObject, Quantity
from torch import Tensor

from brainlearn import readouts
from brainlearn.model import Result, in_hertz


def rate_target(out: Result, monitor: BrianObject | str, rate: Quantity) -> Tensor:
    """``(r/rate - 1)**2``, where ``r`` is a neuron's rate."""
    return rate_range(out, monitor, rate, rate)


def rate_range(
    out: Result,
    monitor: BrianObject | str,
    low: Quantity | None = None,
    high: Quantity | None = None,
) -> Tensor:
    """``(r/low - 1)**2`` below ``low``, ``(r/high - 1)**2`` above ``high``, and zero between."""
    rates = readouts.rate(out, monitor).mean(0)
    below = 0 * rates if low is None else (1 - rates / in_hertz(low)).relu()
    above = 0 * rates if high is None else (rates / in_hertz(high) - 1).relu()
    if low is not None and high is not None and low > high:
        raise ValueError(f"the low rate, {low}, is above the high one, {high}")
    return (below + above).square().mean()
