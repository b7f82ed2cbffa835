"""From a run's records to one differentiable number for each neuron, of shape (batch, neurons).

Traces hold SI values, so their readouts take a ``unit``: the change that is worth 1 to the loss.

A ``window`` is ``(start, stop)`` on the network's clock, without its stop. Each end is a time, an
array with one for each trial, a tensor of seconds, or None for the run's own.
"""

from typing import Any

import numpy as np
import torch
from brian2 import BrianObject
from torch import Tensor

from brainlearn.gradients import with_dwelling
from brainlearn.model import Result, Window, is_differentiated, is_within, window_edges


def rate(out: Result, monitor: BrianObject | str, window: Window | None = None) -> Tensor:
    """The firing rates at a ``SpikeMonitor``, in Hz."""
    if window is None:
        return out[monitor].count / out.schedule.duration
    spikes = out[monitor].spike_times().within(window)
    return spikes.counts()[:, 0] / spikes.tensor(spikes.durations)[:, None]


def first_spike_time(
    out: Result, monitor: BrianObject | str, window: Window | None = None
) -> Tensor:
    """The seconds from the window's start to each neuron's first spike in it, or else to its end.

    Its gradient needs the speed at which each neuron came to its threshold, which costs one more
    forward pass.
    """
    spikes, member, dt = out[monitor].spikes, out.member(monitor), out.dt_of(monitor)
    watched = spikes.new_ones(1, spikes.shape[1], 1)
    if window is not None:
        watched = _during(window, out.schedule.times(member.clock), dt, spikes).to(spikes.dtype)
        spikes = spikes * watched
    still_silent = (1 - spikes).cumprod(1)
    times = (still_silent if window is None else still_silent * watched).sum(1) * dt
    if not is_differentiated(times):
        return times
    again = out.again(with_dwelling)[member.name]
    if not hasattr(again, "seconds_per_spike"):  # the spikes are given, or come by chance
        return times
    with torch.no_grad():
        # A near miss that became a spike would also save all the time that is still to wait.
        to_wait = times[:, None] - (watched.cumsum(1) - 1) * dt
        worth = (to_wait + again.seconds_per_spike[:, None]) * (to_wait > -dt / 2)
    earlier = (spikes * worth.detach()).sum(1)
    return times.where(still_silent[:, -1] > 0, times.detach() - (earlier - earlier.detach()))


def mean(
    trace: Tensor, unit: Any = 1, window: Window | None = None, t: Tensor | None = None
) -> Tensor:
    """The mean over time of a trace such as ``out[state_monitor].v``.

    A ``window`` needs the times of the samples: ``t=out[state_monitor].t``.
    """
    trace = trace if trace.is_floating_point() else trace.to(torch.get_default_dtype())
    if (kept := _samples(trace, window, t)) is None:
        return trace.mean(1) / float(unit)
    return trace.where(kept, 0).sum(1) / kept.sum(1) / float(unit)


def peak(
    trace: Tensor, unit: Any = 1, window: Window | None = None, t: Tensor | None = None
) -> Tensor:
    """The maximum over time of a trace. The options are those of `mean`."""
    kept = _samples(trace, window, t)
    return (trace if kept is None else trace.where(kept, -torch.inf)).amax(1) / float(unit)


def by_class(values: Tensor, classes: int) -> Tensor:
    """The mean of each of ``classes`` equal runs of neighbouring neurons."""
    if classes < 1 or values.shape[-1] % classes:
        raise ValueError(f"{values.shape[-1]} neurons cannot be shared among {classes} classes")
    return values.unflatten(-1, (classes, -1)).mean(-1)


def _samples(trace: Tensor, window: Window | None, t: Tensor | None) -> Tensor | None:
    if trace.dim() != 3:
        raise ValueError(f"a trace has shape (batch, samples, neurons), not {tuple(trace.shape)}")
    if window is None:
        return None
    if not isinstance(t, Tensor) or t.shape != trace.shape[1:2] or len(t) < 2:
        raise ValueError("a window needs the times of the trace's samples: give t=out[monitor].t")
    times = np.array(t.tolist())  # under torch.func a tensor has no memory to share
    return _during(window, times, times[-1] - times[-2], trace)


def _during(window: Window, times: np.ndarray, dt: float, record: Tensor) -> Tensor:
    """Which samples lie in the window, as (batch, samples, 1)."""
    # A run need not start or end on a sample.
    first, end = (np.full(len(record), edge) for edge in (times[0] - dt, times[-1] + dt))
    start, stop = window_edges(window, first, end)
    kept = is_within(times, start[:, None], stop[:, None])
    for trial in np.flatnonzero(~kept.any(1))[:1]:
        raise ValueError(f"the window of trial {trial} holds no sample")
    return torch.as_tensor(kept[..., None], device=record.device)
