"""Turn data into input spikes: sparse tensors of shape (batch, steps, neurons).

Times are Brian2 quantities. ``dt`` is that of the input group, and by default ``defaultclock.dt``.
The spikes remember it, and a group with another time step refuses them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from brian2 import Hz, Quantity, defaultclock, have_same_dimensions, second
from torch import Tensor
from torch.utils.data._utils import collate as collating

from brainlearn.host import on_host
from brainlearn.model import clocked, common_step, in_seconds, plain

# Brian2's allowance, in steps, for a time that rounding has put just before its step.
_SLACK = 1e-3
_MICROSECOND = 1e-6


@on_host()
def poisson(
    rates: Any,
    duration: Quantity,
    dt: Quantity | None = None,
    generator: torch.Generator | None = None,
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
    shape = len(chances), steps, chances.shape[1]
    return clocked(_spikes(torch.cat(found, 1), shape).coalesce(), step)


@on_host()
def latency(values: Any, duration: Quantity, dt: Quantity | None = None) -> Tensor:
    """One spike for each value in (0, 1], at ``(1 - value)*duration``. Zero gives none.

    ``values`` has shape (batch, neurons).
    """
    values, steps = _rows(values, "values"), _steps(duration, _step(dt))
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError("values must lie between 0 and 1")
    trial, neuron = values.nonzero(as_tuple=True)
    step = ((1 - values[trial, neuron]) * steps + _SLACK).long().clamp(max=steps - 1)
    shape = (len(values), steps, values.shape[1])
    return clocked(_spikes(torch.stack([trial, step, neuron]), shape).coalesce(), _step(dt))


def events(
    recordings: Iterable[Any],
    size: int | Sequence[int],
    duration: Quantity | None = None,
    dt: Quantity | None = None,
    *,
    merge: bool = False,
    crop: bool = False,
    unit: Any = None,
    start: Any = None,
) -> Tensor:
    """Put recorded events on the time grid. None is lost, unless you ask for that.

    A neuron can spike only once in a step, in Brian2 as here. So an event that finds its step
    taken moves to its neuron's next free step.

    Parameters
    ----------
    recordings
        Each is a pair ``(times, neurons)``, with times in Brian2's units, or a structured array
        like Tonic's, with ``t`` in microseconds, ``x``, and perhaps ``y`` and ``p``. Polarities
        are 0 and 1, or -1 and 1.
    size
        The number of neurons, or Tonic's ``sensor_size``, (width, height, polarities). Event
        ``(x, y, p)`` goes to neuron ``(p*height + y)*width + x``.
    duration
        By default, just long enough for every event.
    merge
        Make one spike of a neuron's events in a step, and move none.
    crop
        Drop the events that fall after ``duration``, which are otherwise an error.
    unit
        That of a structured array's ``t``, such as ``second``. Without it, times that do not look
        like microseconds are an error.
    start
        The time of step 0, or ``"first"`` for each recording's first event. Without it, a
        structured array that starts late, as on a camera's own clock, is an error.
    """
    step, sensor = _step(dt), (*np.atleast_1d(size).tolist(), 1, 1)[:3]
    neurons, found = math.prod(sensor), [np.zeros((3, 0), dtype=np.int64)]
    for trial, recording in enumerate(recordings):
        times, neuron = _times_and_neurons(recording, sensor)
        if isinstance(recording, tuple | list):
            times = _from_start(times, 1.0, start)
        else:
            tick = _tick(times, step, trial) if unit is None else in_seconds(unit, "unit")
            times = _from_start(times, tick, start)
            if start is None:
                _refuse_late_start(times, duration, trial)
        if not ((times > -_SLACK * step) & (times < 2**31 * step)).all():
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
    shape = len(found) - 1, steps, neurons
    return clocked(_spikes(torch.from_numpy(places), shape, ordered=True), step)


def collate(examples: Sequence[Any]) -> Any:
    """A ``collate_fn`` for examples that hold sparse spikes, of shape (1, steps, neurons).

    The leading 1 may be left out. Shorter ones are followed by silence. The examples' other parts
    are collated as torch does.
    """
    rules = {**collating.default_collate_fn_map, Tensor: _joined}
    return collating.collate([*examples], collate_fn_map=rules)


def _joined(parts: Sequence[Tensor], **options: Any) -> Tensor:
    step, parts = common_step(parts), [*map(plain, parts)]
    if not parts[0].is_sparse:
        return clocked(collating.collate_tensor_fn(parts), step)
    if parts[0].dim() == 1:
        return torch.stack(parts)
    parts = [part.unsqueeze(0) if part.dim() == 2 else part for part in parts]
    if any(part.dim() != 3 or part.shape[::2] != (1, parts[0].shape[-1]) for part in parts):
        shapes = sorted({tuple(part.shape) for part in parts})
        raise ValueError(f"each example's spikes need shape (1, steps, neurons), not {shapes}")
    parts = [part.coalesce() for part in parts]
    places = torch.cat([part.indices() for part in parts], 1)
    for trial, own in enumerate(places[0].split([len(part.values()) for part in parts])):
        own.fill_(trial)
    shape = (len(parts), max(part.shape[1] for part in parts), parts[0].shape[2])
    values = torch.cat([part.values() for part in parts])
    return clocked(_spikes(places, shape, ordered=True, values=values), step)


def _tick(times: np.ndarray, step: float, trial: int) -> float:
    """A microsecond, unless the times look like seconds or milliseconds."""
    span = float(times.max()) - float(times.min()) if len(times) else 0
    fractional = span < 10_000 and (times % 1).any()
    if fractional or (span < max(1000, step / _MICROSECOND) and len(np.unique(times)) >= 20):
        raise ValueError(
            f"in microseconds, recording {trial} would last only {span * _MICROSECOND * second}. "
            "Say what its times are in, with unit=second, unit=ms or unit=us."
        )
    return _MICROSECOND


def _from_start(times: np.ndarray, tick: float, start: Any) -> np.ndarray:
    """In seconds and float64. A clock's count may have more digits than that, so it goes first."""
    times = times if times.dtype.kind in "iu" else times.astype(float)
    if isinstance(start, str) and start == "first":
        return (times - times.min()) * tick if len(times) else times * tick
    if start is not None and (isinstance(start, str) or not have_same_dimensions(start, second)):
        raise ValueError(f"start must be a time or 'first', not {start!r}")
    return times * tick - float(start or 0)


def _refuse_late_start(times: np.ndarray, duration: Quantity, trial: int) -> None:
    first = times.min(initial=math.inf)
    latest = math.inf if duration is None else in_seconds(duration, "duration")
    if len(times) and (first >= latest or first > max(1, times.max() - first)):
        raise ValueError(
            f"the first event of recording {trial} comes only at {first * second}, as on a "
            "camera's own clock. Pass start='first' to begin there, or the time at which to begin."
        )


def _one_a_step(due: np.ndarray, neuron: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((due, neuron))
    due, neuron = due[order], neuron[order]
    # Each event comes at least a step after the one before. The offset keeps neurons apart.
    offset = neuron * (due.max(initial=0) + len(due) + 1) - np.arange(len(due))
    return np.maximum.accumulate(due + offset) - offset, neuron


def _times_and_neurons(recording: Any, sensor: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    fields = getattr(getattr(recording, "dtype", None), "names", None) or ()
    if "t" in fields and "x" in fields and recording.ndim == 1:
        times = recording["t"]
        # Tonic's audio recordings have one polarity, and call it 1.
        used = [name for name in "xyp" if name in fields and (name, sensor[2]) != ("p", 1)]
        if "p" in fields and "p" not in used and len(np.unique(recording["p"])) > 1:
            raise ValueError("these events have polarities: give size as (width, height, 2)")
        address = [recording[name] if name in used else 0 for name in "xyp"]
        if "p" in used and (np.abs(recording["p"].astype(float)) == 1).all():
            address[2] = recording["p"] > 0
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
        places, values, shape, device=places.device, is_coalesced=ordered, check_invariants=False
    )


def _rows(values: Any, name: str) -> Tensor:
    rows = values.detach() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    if rows.dim() != 2:
        raise ValueError(f"{name} needs shape (batch, neurons), not {tuple(rows.shape)}")
    return rows.double()


def _step(dt: Quantity) -> float:
    return in_seconds(defaultclock.dt if dt is None else dt, "dt")


def _steps(duration: Quantity, step: float) -> int:
    return max(math.ceil(in_seconds(duration, "duration") / step - _SLACK), 1)
