"""From a run's records to one differentiable number for each neuron, of shape (batch, neurons).

Traces hold SI values, so their readouts take a ``unit``: the change that is worth 1 to the loss.
"""

from typing import Any

import torch
from brian2 import BrianObject
from torch import Tensor

from brainlearn.gradients import with_dwelling
from brainlearn.model import Result


def rate(out: Result, monitor: BrianObject | str) -> Tensor:
    """The firing rates at a ``SpikeMonitor``, in Hz."""
    return out[monitor].count / out.schedule.duration


def first_spike_time(out: Result, monitor: BrianObject | str) -> Tensor:
    """The time to each neuron's first spike, in seconds, or the run's length if it has none.

    Its gradient needs the speed at which each neuron came to its threshold, which costs one more
    forward pass.
    """
    spikes, member = out[monitor].spikes, out.member(monitor)
    dt = next(clock.dt for clock in out.schedule.clocks if clock.name == member.clock)
    if dt is None:
        raise ValueError("the time to the first spike needs a clock with a fixed time step")
    still_silent = (1 - spikes).cumprod(1)
    times = still_silent.sum(1) * dt
    if not times.requires_grad:
        return times
    again = out.again(with_dwelling)[member.name]
    if not hasattr(again, "seconds_per_spike"):  # the spikes are given, or come by chance
        return times
    with torch.no_grad():
        # A near miss that became a spike would also save all the time that is still to wait.
        to_wait = times[:, None] - torch.arange(spikes.shape[1], device=times.device)[:, None] * dt
        worth = (to_wait + again.seconds_per_spike[:, None]) * (to_wait > -dt / 2)
    earlier = (spikes * worth).sum(1)
    return times.where(still_silent[:, -1] > 0, times.detach() - (earlier - earlier.detach()))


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
