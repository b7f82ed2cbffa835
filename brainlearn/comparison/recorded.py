"""A result whose values lie in a recording, and become tensors only when they are asked for."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from brainlearn.brian import Recording
from brainlearn.ir import Array, Input, InputKind, Member, Role, Schedule
from brainlearn.model import Events, Result


class RecordedResult(Result):
    """A `Result` in float64 that cannot be differentiated or continued.

    Attributes
    ----------
    seconds
        The wall-clock time of the run, compilation included.
    """

    def __init__(
        self,
        members: Mapping[str, Member],
        recording: Recording,
        constants: Mapping[str, np.ndarray],
        inputs: list[tuple[Input, Tensor]],
        trials: int,
        schedule: Schedule,
        seconds: float,
    ) -> None:
        super().__init__(members, partial(self._rows, range(trials)), trials, schedule)
        self.recording, self.seconds, self._constants = recording, seconds, constants
        self._inputs = [pair for pair in inputs if pair[0].kind is InputKind.VARIABLE]

    def events(self, monitor: object, trials: range | None = None) -> Events:
        """A monitor's events, in all trials or only in some."""
        self._event_record(monitor)
        events = self._events(member := self.member(monitor), trials or range(self.trials))
        order = self._order(member, events)
        return Events(*(column[order] for column in events))

    def at_events(self, monitor: object, variable: str) -> np.ndarray:
        """What a monitor recorded of a variable, in the order of `events`."""
        member, trials = self.member(monitor), range(self.trials)
        values = np.concatenate(self.recording.rows(f"{member.name}.{variable}", trials))
        return values[self._order(member, self._events(member, trials))]

    def in_trials(self, array: Array, trials: range) -> np.ndarray:
        """One array in some trials, as (trials, size) or (trials, samples, size)."""
        values = self._rows(trials, array).numpy()
        return np.broadcast_to(values, (len(trials), *values.shape[1:]))

    def _events(self, monitor: Member, trials: range) -> Events:
        neurons = self.recording.rows(f"{monitor.name}.i", trials)
        times = np.concatenate(self.recording.rows(f"{monitor.name}.t", trials))
        ticks = self.schedule.times(monitor.clock)
        steps = np.searchsorted((ticks[1:] + ticks[:-1]) / 2, times)
        return Events(np.repeat(trials, [*map(len, neurons)]), steps, np.concatenate(neurons))

    def _order(self, monitor: Member, events: Events) -> np.ndarray:
        """What sorts a record, in which a GPU leaves the events of a step in any order."""
        ticks = len(self.schedule.steps[monitor.clock])
        keys = (events.trial * ticks + events.step) * monitor.size + events.neuron
        return np.argsort(keys, kind="stable")

    def _rows(self, trials: range, array: Array) -> Tensor:
        if array.role is Role.SERIES:
            values = self._series(trials, array)
        elif array.name in self.recording:
            values = np.stack(self.recording.rows(array.name, trials))
        else:
            values = self._unchanged(trials, array)
        return torch.from_numpy(values).to(array.dtype.in_torch(torch.float64))

    def _unchanged(self, trials: range, array: Array) -> np.ndarray:
        values = np.array(self._constants[array.name][None])
        for given, tensor in self._inputs:
            if array.name in given.selection.arrays:
                values = np.array(np.broadcast_to(values, (len(trials), len(array))))
                part = tensor.detach().cpu().to_dense()[trials.start : trials.stop]
                values[:, given.selection.start : given.selection.stop] = part.double().numpy()
        return values

    def _series(self, trials: range, array: Array) -> np.ndarray:
        name, variable = array.name.owner, array.name.variable
        shape = len(trials), len(self.schedule.steps[str(array.clock)]), len(array)
        if not self.members[name].records_events:
            return np.stack(self.recording.rows(array.name, trials)).reshape(shape)
        events, dense = self._events(self.members[name], trials), np.zeros(shape)
        dense[events.trial - trials.start, events.step, events.neuron] = (
            1 if variable == "spikes" else np.concatenate(self.recording.rows(array.name, trials))
        )
        return dense
