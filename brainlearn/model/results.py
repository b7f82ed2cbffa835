"""What a run gives back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from brian2 import BrianObject, Quantity, Subgroup, second
from torch import Tensor

from brainlearn.backends import Outcome
from brainlearn.host import on_host
from brainlearn.ir import Array, DType, Evaluator, Member, Name, Program, Role, Schedule
from brainlearn.model.smoothing import smoothed
from brainlearn.model.spike_times import SpikeTimes
from brainlearn.model.to_neo import block_of
from brainlearn.model.torch_modes import is_differentiated, outside_transforms


@contextmanager
def _as_when_run(gradients: bool) -> Iterator[None]:
    """Values are made on first look, and one under no_grad must not cost them their gradient."""
    with on_host(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
        yield


class LazyValues(Mapping[Name, Tensor]):
    """Some values, and others that are made when they are first asked for."""

    def __init__(
        self, made: dict[Name, Tensor], later: Mapping[Name, Callable[[], Tensor]]
    ) -> None:
        self._names, self._made, self._later = [*made, *later], made, later
        self._gradients = torch.is_grad_enabled()

    def __getitem__(self, name: Name) -> Tensor:
        if name not in self._made:
            with _as_when_run(self._gradients):
                self._made[name] = self._later[name]()
        return self._made[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True)
class State:
    """Where a call ended. Pass it as ``state=`` to go on from there."""

    time: float
    values: Mapping[Name, Tensor]
    seed: Any = None

    def detach(self) -> "State":
        """The same state with no gradient history, for truncated backpropagation."""
        return replace(self, values={name: value.detach() for name, value in self.values.items()})


class Events(NamedTuple):
    """A monitor's events, in order of trial, step and neuron. Steps count from the run's start."""

    trial: np.ndarray
    step: np.ndarray
    neuron: np.ndarray


class Result:
    """The values at the end of a run, and its records. Look an object up as itself or by name.

    ``read`` gives an array as (1 or trials, size), and a record as (trials, samples, size).
    """

    def __init__(
        self,
        members: Mapping[str, Member],
        read: Callable[[Array], Tensor],
        trials: int,
        schedule: Schedule,
        state: State | None = None,
        outcome: Outcome | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.members, self.trials, self.schedule, self._state = members, trials, schedule, state
        # Other names and ids of members, from a copy of the network with other automatic names.
        self.aliases: Mapping[str, str] = {}
        # Repeats a mirror's call, without gradients, on a rewritten program.
        self.again: Callable[[Callable[[Program], Program]], Result]
        self._read, self._outcome, self.device = read, outcome or Outcome({}, {}), device
        self._gradients = torch.is_grad_enabled()
        self._known: dict[tuple[str, str], Tensor] = {}

    @property
    def state(self) -> State:
        # As state=None, its absence would start a call afresh in silence.
        if self._state is None:
            raise AttributeError("only a call of a mirror has a state to go on from")
        return self._state

    def __getitem__(self, key: Any) -> "Values":
        part = slice(None)
        if isinstance(key, Subgroup):
            key, part = key.source, slice(key.start, key.stop)
        return Values(self, self.member(key), part)

    def member(self, key: Any) -> Member:
        name = key if isinstance(key, str) else getattr(key, "name", "")
        name = self.aliases.get(str(getattr(key, "id", ""))) or self.aliases.get(name, name)
        if name not in self.members:
            raise KeyError(f"no results for {name or key!r}; there are some for {[*self.members]}")
        return self.members[name]

    def array(self, array: Array) -> Tensor:
        """One of the program's arrays as it is stored, which is not kept for a second look."""
        return self._read(array)

    def events(self, monitor: BrianObject | str) -> Events:
        """A spike or event monitor's record as indices, without the memory of ``.spikes``."""
        array = self._event_record(monitor)
        find = self._outcome.events.get(array.name, lambda: self._read(array).nonzero())
        with outside_transforms():
            return Events(*find().T.cpu().numpy())

    def at_events(self, monitor: BrianObject | str, variable: str) -> np.ndarray:
        """What a monitor recorded of a variable, in the order of `events`."""
        array = self.member(monitor).variables[variable].array
        if array.name in self._outcome.at_events:
            return self._outcome.at_events[array.name].cpu().numpy()
        return self._read(array).detach().cpu().numpy()[self.events(monitor)]

    def to_neo(self) -> Any:
        """The monitors' records as a ``neo.Block``, with a segment for each trial.

        Each neuron at a spike or event monitor gives a ``SpikeTrain``, and each variable at a state
        or rate monitor an ``AnalogSignal``. Their annotations name the ``monitor`` and ``index``.
        """
        return block_of(self)

    def dt_of(self, monitor: BrianObject | str) -> float:
        """The time between a monitor's samples or steps, in seconds."""
        member = self.member(monitor)
        dt = next(clock.dt for clock in self.schedule.clocks if clock.name == member.clock)
        if dt is None:
            raise ValueError(f"this needs a clock with a fixed time step in '{member.name}'")
        return dt

    def _event_record(self, monitor: BrianObject | str) -> Array:
        member = self.member(monitor)
        if not member.records_events:
            raise ValueError(f"'{member.name}' keeps no record of events")
        return member.variables["spikes"].array

    def value(self, member: Member, variable: str) -> Tensor:
        if (member.name, variable) not in self._known:
            with _as_when_run(self._gradients):
                self._known[member.name, variable] = self._evaluate(member, variable)
        return self._known[member.name, variable]

    def _evaluate(self, member: Member, variable: str) -> Tensor:
        load = member.variables[variable]
        array = load.array
        if array.role is Role.SERIES:
            record = self._read(array)
            return record[..., 0] if member.kind == "PopulationRateMonitor" else record
        if array.dtype is DType.WIDE and array.role is not Role.STATE:
            array = replace(array, dtype=DType.REAL)
        whole = self._read(array)
        select = Evaluator([array.at(load.index)], member.size, whole.dtype, whole.device)
        return select(self._read)[0].expand(self.trials, member.size)

    def __repr__(self) -> str:
        return f"<Result of {self.trials} trials for {', '.join(self.members)}>"


class Values:
    """One object's results, as attributes. Tensors hold SI values."""

    def __init__(self, result: Result, member: Member, part: slice) -> None:
        self._result, self._member, self._part = result, member, part

    def __dir__(self) -> list[str]:
        return [*self._member.variables, *["t"] * self._member.monitor]

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        member = self._member
        if name == "t" and member.monitor:
            times = self._result.schedule.times(member.clock)
            return torch.as_tensor(times, device=self._result.device)
        if name not in member.variables:
            hint = ". out.events(monitor) gives each event's trial, step and neuron"
            hint *= member.records_events
            raise AttributeError(
                f"'{member.name}' has no result '{name}'; it has {dir(self)}{hint}"
            )
        value = self._result.value(member, name)
        return value if self._part == slice(None) else value[:, self._part]

    def spike_trains(self, trial: int | None = None) -> dict[int, Quantity]:
        """Each neuron's spike times in one trial, as from Brian2's ``SpikeMonitor``."""
        trials = self._result.trials
        if trial is None and trials > 1:
            raise ValueError(f"there are {trials} trials: say which, as in spike_trains(0)")
        if not -trials <= (trial := trial or 0) < trials:
            raise IndexError(f"there is no trial {trial} among {trials}")
        trains = self.spike_times().trains(trial % trials)
        return {neuron: times * second for neuron, times in enumerate(trains)}

    def spike_times(self) -> SpikeTimes:
        """The spikes of all trials, as `brainlearn.metrics` works on them."""
        result, member = self._result, self._member
        trial, step, neuron = result.events(member.name)
        times, run, count = result.schedule.times(member.clock), result.schedule, self.count
        start, stop = (np.full(result.trials, run.start + each) for each in (0, run.duration))
        like, wanted = count.new_zeros(()), is_differentiated(count)
        dense = (lambda: (times, self.spikes)) if wanted else None
        return SpikeTimes(trial, neuron, times[step], member.size, start, stop, like, dense)

    def smooth_rate(self, window: Any = "gaussian", width: Quantity | None = None) -> Tensor:
        """A population's rate in Hz, ``(batch, steps)``, as from Brian2's method of this name.

        ``window`` is ``"gaussian"`` or ``"flat"``, with a ``width``, or an odd number of weights.
        This serves a ``SpikeMonitor`` as well as a ``PopulationRateMonitor``.
        """
        member, dt = self._member, self._result.dt_of(self._member.name)
        if member.kind == "PopulationRateMonitor":
            return smoothed(self.rate, dt, window, width)
        counts = self.spike_times().counts(dt, by_neuron=False)[..., 0]
        return smoothed(counts / (member.size * dt), dt, window, width)

    def __repr__(self) -> str:
        return f"<{self._member.name}: {', '.join(dir(self))}>"
