"""Turn data into input spikes: sparse tensors of shape (batch, steps, neurons).

Times are Brian2 quantities. ``dt`` is that of the input group, and by default ``defaultclock.dt``.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from brian2 import Hz, Quantity, defaultclock, have_same_dimensions, second
from torch import Tensor
from torch.utils.data import default_collate

# Brian2's allowance, in steps, for a time that rounding has put just before its step.
_SLACK = 1e-3


def poisson(
    rates: Any, duration: Any, dt: Any = None, generator: torch.Generator | None = None
) -> Tensor:
    """Spike in each step with probability ``rate*dt``, as a ``PoissonGroup`` does.

    Parameters
    ----------
    rates
        Shape (batch, neurons): a quantity, or a tensor in Hz.
    generator
        By default, torch's own.
    """
    if isinstance(rates, Quantity) and not have_same_dimensions(rates, Hz):
        raise ValueError(f"rates must be frequencies, not in {rates.get_best_unit()}")
    step = _step(dt)
    steps, chances = _steps(duration, step), _rows(rates, "rates") * step
    if not ((chances >= 0) & (chances <= 1 + 1e-6)).all():
        raise ValueError(f"rates must lie between 0 and one spike a step, {1 / step:g} Hz")
    # Drawing the gaps between spikes takes time in proportion to the spikes, not to the steps.
    trial, neuron = chances.nonzero(as_tuple=True)
    log_silence = (-chances[trial, neuron].clamp(max=1)).log1p()
    last, found = torch.full_like(log_silence, -1), [trial.new_zeros(3, 0)]
    while len(last):
        draw = torch.rand(len(last), dtype=last.dtype, device=last.device, generator=generator)
        last = last + 1 + ((-draw).log1p() / log_silence).floor()
        going = (last < steps).nonzero()[:, 0]
        trial, neuron, log_silence, last = (x[going] for x in (trial, neuron, log_silence, last))
        found.append(torch.stack([trial, last.long(), neuron]))
    return _spikes(torch.cat(found, 1), (len(chances), steps, chances.shape[1])).coalesce()


def latency(values: Any, duration: Any, dt: Any = None) -> Tensor:
    """One spike for each value in (0, 1], at ``(1 - value)*duration``. Zero gives none.

    ``values`` has shape (batch, neurons).
    """
    values, steps = _rows(values, "values"), _steps(duration, _step(dt))
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError("values must lie between 0 and 1")
    trial, neuron = values.nonzero(as_tuple=True)
    step = ((1 - values[trial, neuron]) * steps + _SLACK).long().clamp(max=steps - 1)
    shape = (len(values), steps, values.shape[1])
    return _spikes(torch.stack([trial, step, neuron]), shape).coalesce()


def events(
    recordings: Iterable[Any],
    size: int | Sequence[int],
    duration: Any = None,
    dt: Any = None,
    *,
    merge: bool = False,
    crop: bool = False,
) -> Tensor:
    """Put recorded events on the time grid. None is lost, unless you ask for that.

    A neuron can spike only once in a step, in Brian2 as here. So an event that finds its step
    taken moves to its neuron's next free step.

    Parameters
    ----------
    recordings
        Each is a pair ``(times, neurons)``, with times in Brian2's units, or a structured array
        like Tonic's, with ``t`` in microseconds, ``x``, and perhaps ``y`` and ``p``.
    size
        The number of neurons, or Tonic's ``sensor_size``, (width, height, polarities). Event
        ``(x, y, p)`` goes to neuron ``(p*height + y)*width + x``.
    duration
        By default, just long enough for every event.
    merge
        Make one spike of a neuron's events in a step, and move none.
    crop
        Drop the events that fall after ``duration``, which are otherwise an error.
    """
    step, sensor = _step(dt), (*np.atleast_1d(size).tolist(), 1, 1)[:3]
    neurons, found = math.prod(sensor), [np.zeros((3, 0), dtype=np.int64)]
    for trial, recording in enumerate(recordings):
        times, neuron = _times_and_neurons(recording, sensor)
        if not ((times >= 0) & (times < 2**31 * step)).all():
            raise ValueError(f"the times of recording {trial} must lie between 0 and 2**31 steps")
        due = (times / step + _SLACK).astype(np.int64)
        if not merge:
            due, neuron = _one_a_step(due, neuron)
        due, neuron = np.divmod(np.unique(due * neurons + neuron), neurons)
        found.append(np.stack([np.full_like(due, trial), due, neuron]))
    places = np.concatenate(found, 1)
    needed = int(places[1].max(initial=0)) + 1
    steps = needed if duration is None else _steps(duration, step)
    if needed > steps:
        inside = places[1] < steps
        if not crop:
            raise ValueError(
                f"{np.count_nonzero(~inside)} events fall after the duration: allow "
                f"{needed * step * second}, or pass crop=True to drop them"
            )
        places = places[:, inside]
    return _spikes(torch.from_numpy(places), (len(found) - 1, steps, neurons), ordered=True)


def collate(examples: Sequence[Sequence[Any]]) -> list[Any]:
    """A ``collate_fn`` for examples that hold sparse spikes, each of shape (1, steps, neurons).

    Shorter ones are followed by silence. Their other parts are collated as torch does.
    """
    return [
        _joined(parts) if getattr(parts[0], "is_sparse", False) else default_collate([*parts])
        for parts in zip(*examples, strict=True)
    ]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if any(part.dim() != 3 or part.shape[::2] != (1, parts[0].shape[-1]) for part in parts):
        shapes = sorted({tuple(part.shape) for part in parts})
        raise ValueError(f"each example's spikes need shape (1, steps, neurons), not {shapes}")
    parts = [part.coalesce() for part in parts]
    places = torch.cat([part.indices() for part in parts], 1)
    for trial, own in enumerate(places[0].split([len(part.values()) for part in parts])):
        own.fill_(trial)
    shape = (len(parts), max(part.shape[1] for part in parts), parts[0].shape[2])
    values = torch.cat([part.values() for part in parts])
    return _spikes(places, shape, ordered=True, values=values)


def _one_a_step(due: np.ndarray, neuron: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((due, neuron))
    due, neuron = due[order], neuron[order]
    # Each event comes at least a step after the one before. The offset keeps neurons apart.
    offset = neuron * (due.max(initial=0) + len(due) + 1) - np.arange(len(due))
    return np.maximum.accumulate(due + offset) - offset, neuron


def _times_and_neurons(recording: Any, sensor: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    fields = getattr(getattr(recording, "dtype", None), "names", None) or ()
    if "t" in fields and "x" in fields and recording.ndim == 1:
        times = recording["t"] * 1e-6
        # Tonic's audio recordings have one polarity, and call it 1.
        used = [name for name in "xyp" if name in fields and (name, sensor[2]) != ("p", 1)]
        if "p" in fields and "p" not in used and len(np.unique(recording["p"])) > 1:
            raise ValueError("these events have polarities: give size as (width, height, 2)")
        address = [recording[name] if name in used else 0 for name in "xyp"]
    elif isinstance(recording, tuple | list) and len(recording) == 2:
        if not have_same_dimensions(recording[0], second):
            raise ValueError("the times of events need units, as in times*ms")
        times, neurons = map(np.asarray, recording)
        address, sensor = [neurons], (math.prod(sensor),)
        if times.ndim != 1 or neurons.shape != times.shape:
            raise ValueError("a recording needs one neuron for each time")
    else:
        raise TypeError(
            "recordings is a list, of pairs (times, neurons) or of arrays with fields 't' and 'x'"
        )
    neuron = np.zeros(len(times), dtype=np.int64)
    for given, count in zip(map(np.asarray, address[::-1]), sensor[::-1], strict=True):
        if not ((given >= 0) & (given < count) & (given == given.astype(np.int64))).all():
            raise ValueError(f"an event's address is not a whole number within the size {sensor}")
        neuron = neuron * count + given.astype(np.int64)
    return times, neuron


def _spikes(
    places: Tensor, shape: tuple[int, int, int], ordered: bool = False, values: Tensor | None = None
) -> Tensor:
    values = torch.ones(places.shape[1], device=places.device) if values is None else values
    return torch.sparse_coo_tensor(
        places, values, shape, is_coalesced=ordered, check_invariants=False
    )


def _rows(values: Any, name: str) -> Tensor:
    rows = values.detach() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    if rows.dim() != 2:
        raise ValueError(f"{name} needs shape (batch, neurons), not {tuple(rows.shape)}")
    return rows.double()


def _seconds(time: Any, name: str) -> float:
    if not have_same_dimensions(time, second) or not 0 < float(time) < math.inf:
        raise ValueError(f"{name} must be a positive time, as in 1*ms, not {time!r}")
    return float(time)


def _step(dt: Any) -> float:
    return _seconds(defaultclock.dt if dt is None else dt, "dt")


def _steps(duration: Any, step: float) -> int:
    return max(math.ceil(_seconds(duration, "duration") / step - _SLACK), 1)
