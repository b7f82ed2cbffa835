"""What a run gives back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from brian2 import BrianObject, Subgroup
from torch import Tensor

from brainlearn.backends import Outcome
from brainlearn.host import on_host
from brainlearn.ir import Array, DType, Evaluator, Member, Name, Program, Role, Schedule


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
        return Events(*find().T.cpu().numpy())

    def at_events(self, monitor: BrianObject | str, variable: str) -> np.ndarray:
        """What a monitor recorded of a variable, in the order of `events`."""
        array = self.member(monitor).variables[variable].array
        if array.name in self._outcome.at_events:
            return self._outcome.at_events[array.name].cpu().numpy()
        return self._read(array).detach().cpu().numpy()[self.events(monitor)]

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

    def __repr__(self) -> str:
        return f"<{self._member.name}: {', '.join(dir(self))}>"
