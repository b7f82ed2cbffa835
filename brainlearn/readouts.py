"""From a run's records to one differentiable number for each neuron, of shape (batch, neurons).

Traces hold SI values, so their readouts take a ``unit``: the change that is worth 1 to the loss.
"""

from typing import Any

from brian2 import BrianObject
from torch import Tensor

from brainlearn.model import Result


def rate(out: Result, monitor: BrianObject | str) -> Tensor:
    """The firing rates at a ``SpikeMonitor``, in Hz."""
    return out[monitor].count / out.schedule.duration


def first_spike_time(out: Result, monitor: BrianObject | str) -> Tensor:
    """The time to each neuron's first spike, in seconds, or the run's length if it has none."""
    still_silent = (1 - out[monitor].spikes).cumprod(1)
    dt = next(clock.dt for clock in out.schedule.clocks if clock.name == out.member(monitor).clock)
    if dt is None:
        raise ValueError("the time to the first spike needs a clock with a fixed time step")
    return still_silent.sum(1) * dt


def mean(trace: Tensor, unit: Any = 1) -> Tensor:
    """The mean over time of a trace such as ``out[state_monitor].v``."""
    return _checked(trace).mean(1) / float(unit)


def peak(trace: Tensor, unit: Any = 1) -> Tensor:
    """The maximum over time of a trace."""
    return _checked(trace).amax(1) / float(unit)


def by_class(values: Tensor, classes: int) -> Tensor:
    """The mean of each of ``classes`` equal runs of neighbouring neurons."""
    if classes < 1 or values.shape[-1] % classes:
        raise ValueError(f"{values.shape[-1]} neurons cannot be shared among {classes} classes")
    return values.unflatten(-1, (classes, -1)).mean(-1)


def _checked(trace: Tensor) -> Tensor:
    if trace.dim() != 3:
        raise ValueError(f"a trace has shape (batch, samples, neurons), not {tuple(trace.shape)}")
    return trace
