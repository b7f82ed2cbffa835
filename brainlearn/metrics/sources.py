"""Read spikes, and other values with units, from the forms in which users hold them."""

import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from brian2 import DimensionMismatchError, EventMonitor, PopulationRateMonitor, Quantity, second
from brian2.units.fundamentalunits import get_or_create_dimension
from torch import Tensor

from brainlearn.model import TOLERANCE, SpikeTimes, Values, plain, step_of


def is_neo(given: Any, kind: str) -> bool:
    """Whoever holds one of Neo's objects has imported it."""
    return isinstance(given, getattr(sys.modules.get("neo"), kind, ()))


def with_brian_units(given: Any) -> Quantity:
    """From Brian2's quantities, Neo's or plain numbers."""
    if isinstance(given, Tensor):  # whose method dim Brian2 would take for its units
        given = given.detach().cpu().numpy()
    if not hasattr(given, "dimensionality"):
        return Quantity(given, dtype=float, force_quantity=True)
    unit = given.units.simplified
    powers = {base.symbol: power for base, power in unit.dimensionality.items()}
    values = np.asarray(given.magnitude, dtype=float) * float(unit.magnitude)
    return Quantity(values, dim=get_or_create_dimension(**powers), force_quantity=True)


def loaded(given: Any) -> Any:
    """Neo's lazy readers give stand-ins for signals and spike trains."""
    return given.load() if hasattr(given, "proxy_for") else given


def times_of(train: Any) -> np.ndarray:
    """One train's times in seconds, in order. NaN is padding."""
    times = with_brian_units(train)
    if times.size and times.dim != second.dim:
        raise DimensionMismatchError("spike times need units of time, as in [12, 30]*ms")
    if times.ndim > 1 or np.isinf(times).any():
        raise ValueError("a spike train must be a flat array of finite times")
    return np.sort(np.asarray(times)[~np.isnan(times)])


def is_flat(given: Any) -> bool:
    """Whether this holds numbers, and not arrays of them."""
    if isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.dtype(object):
        return all(np.isscalar(x) or getattr(x, "shape", None) == () for x in given[:1])
    return hasattr(given, "shape") and len(given.shape) < 2


def _trials_of(given: Any) -> list[list[Any]]:
    """Trains by trial and neuron."""
    if isinstance(given, str) or not (isinstance(given, Iterable) or _is_one_trial(given)):
        raise TypeError(
            f"expected spikes, such as out[monitor] or arrays of times, not {type(given).__name__}"
        )
    trials = [given] if _is_one_trial(given) else given
    return [[*map(loaded, _trains_in(trial))] for trial in trials]


def _is_one_trial(given: Any) -> bool:
    of_a_segment = hasattr(given, "multiplexed")  # its list of trains
    return of_a_segment or isinstance(given, Mapping) or is_neo(given, "Segment") or is_flat(given)


def _trains_in(trial: Any) -> Any:
    if is_neo(trial, "Segment"):
        return trial.spiketrains
    if isinstance(trial, Mapping):  # one that was filled spike by spike has them in any order
        numbered = all(isinstance(key, Integral) for key in trial)
        return [trial[key] for key in (sorted(trial) if numbered else trial)]
    return [trial] if is_flat(trial) else trial


def _span(trains: list[Any]) -> tuple[float, float]:
    if not all(is_neo(train, "SpikeTrain") for train in trains):
        return -np.inf, np.inf
    start = max(float(with_brian_units(train.t_start)) for train in trains)
    return start, min(float(with_brian_units(train.t_stop)) for train in trains)


def _from_trains(trials: list[list[Any]]) -> SpikeTimes:
    sizes = {*map(len, trials)}
    if len(sizes) != 1 or not (neurons := min(sizes)):
        raise ValueError(f"every trial needs the same number of trains, not {sorted(sizes)}")
    trains = [times_of(train) for trial in trials for train in trial]
    trial, neuron = np.divmod(np.repeat(np.arange(len(trains)), [*map(len, trains)]), neurons)
    start, stop = np.array([*map(_span, trials)], dtype=float).T
    return SpikeTimes(trial, neuron, np.concatenate(trains), neurons, start, stop, _float64())


def _from_monitor(monitor: EventMonitor) -> SpikeTimes:
    if not monitor.record:
        raise ValueError(f"'{monitor.name}' keeps no record of events")
    neuron, stop = np.array(monitor.i[:], dtype=int), np.array([float(monitor.clock.t_[:])])
    size, time = len(monitor.source), np.array(monitor.t_[:])
    return SpikeTimes(0 * neuron, neuron, time, size, np.zeros(1), stop, _float64())


def _from_tensor(spikes: Tensor) -> SpikeTimes:
    if (dt := step_of(spikes)) is None or spikes.dim() not in (2, 3):
        raise ValueError(
            "this tensor does not say how long its steps are, as an encoder's does. Give "
            "out[monitor] itself, not its .spikes, or arrays of times."
        )
    spikes = plain(spikes if spikes.dim() == 3 else spikes.unsqueeze(0)).detach()
    sparse = spikes.to_sparse().coalesce()
    trial, step, neuron = sparse.indices()[:, sparse.values() != 0].cpu().numpy()
    trials, steps, neurons = spikes.shape
    start, stop = np.zeros(trials), np.full(trials, steps * dt)
    like = torch.zeros((), device=spikes.device)
    return SpikeTimes(trial, neuron, step * dt, neurons, start, stop, like)


def _float64() -> Tensor:
    return torch.zeros((), dtype=torch.float64, device="cpu")


def spike_times_of(given: Any) -> SpikeTimes:
    if isinstance(given, SpikeTimes):
        return given
    if isinstance(given, Values):
        return given.spike_times()
    if isinstance(given, EventMonitor):
        return _from_monitor(given)
    if isinstance(given, Tensor):
        return _from_tensor(given)
    return _from_trains(_trials_of(given.segments if is_neo(given, "Block") else given))


def population_of(given: Any) -> SpikeTimes:
    """Spikes that are only to be counted over all neurons, which a rate monitor can give too."""
    if isinstance(given, PopulationRateMonitor):
        return _from_rates(np.array(given.t_[:]), torch.tensor(given.rate_[:], device="cpu")[None])
    # A state monitor's variable of that name has an axis for neurons.
    if isinstance(given, Values) and dir(given) == ["rate", "t"] and given.rate.dim() == 2:
        return _from_rates(np.array(given.t.tolist()), given.rate)  # as torch.func allows
    return spike_times_of(given)


def _from_rates(times: np.ndarray, rates: Tensor) -> SpikeTimes:
    """One neuron that stands for the mean, with a fraction of a spike in each step."""
    if len(times) < 2 or np.ptp(np.diff(times)) > TOLERANCE:
        raise ValueError("a rate monitor must have run for some steps, with one dt and no pause")
    dt, none = np.ptp(times) / (len(times) - 1), np.zeros(0, int)
    start, stop = (np.full(len(rates), edge) for edge in (times[0], times[-1] + dt))
    like, dense = rates.new_zeros(()), lambda: (times, rates[..., None] * dt)
    return SpikeTimes(none, none, times[:0], 1, start, stop, like, dense)
