"""Turn one call of a mirror into one call of a back end."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends import Backend, Call, Outcome, make_backend
from brainlearn.brian import Stimuli
from brainlearn.host import on_host
from brainlearn.ir import (
    CALL_START,
    Array,
    Constants,
    DType,
    InputKind,
    Kind,
    Name,
    Program,
    Role,
    Schedule,
    Selection,
    Supplier,
    noise,
    row_count,
)
from brainlearn.lowering import is_resident, prepare
from brainlearn.model.divergence import FiniteCheck
from brainlearn.model.inputs import fit_spikes, noise_keys, own_spikes
from brainlearn.model.results import LazyValues, Result, State
from brainlearn.model.trainable import TrainedValue


@contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Inference mode would spoil tensors that later calls reuse, and autocast the precision."""
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), ExitStack() as stack:
        stack.enter_context(on_host())
        if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


class Engine:
    """What runs a program in one dtype on one device."""

    def __init__(
        self,
        program: Program,
        trained: Sequence[TrainedValue],
        backend: str,
        dtype: torch.dtype,
        device: torch.device,
        stimuli: Stimuli | None,
    ) -> None:
        self._stimuli = stimuli
        self._program, self._trained, self.dtype, self.device = program, trained, dtype, device
        bounds = _bounds(program, trained)
        prepared = prepare(program, dtype is torch.float32, bounds)
        self.state = prepared.state
        self._carried = [array for array in self.state if array.name.kind is not Kind.COUNT]
        queues = filter(is_resident, self.state)
        self._empty = {array.name for array in queues if not prepared.values[array.name].any()}
        self._samples = noise.SAMPLE_KEY.name in prepared.values
        self._check_finite = FiniteCheck(program)
        self.constants = Constants(prepared.values, dtype, device)
        self.backend: Backend = make_backend(backend, prepared, self.constants, frozenset(bounds))
        self._schedule: Schedule | None = None

    def _reuse(self, schedule: Schedule) -> Schedule:
        """Keep the last schedule's tables, since most calls are alike."""
        last = self._schedule  # read once, since another thread may replace it
        self._schedule = schedule = last if last is not None and last == schedule else schedule
        return schedule

    def _stored(self, name: Name, dtype: torch.dtype) -> Tensor:
        return self.constants.reader({})(Array(name, None, DType.WIDE, Role.SHARED)).to(dtype)

    def carried(self, state: State) -> dict[str, Tensor]:
        sizes = {array.name: array.size for array in self._carried}
        if {name: value.shape[1] for name, value in state.values.items()} != sizes:
            raise ValueError("this state comes from another network")
        return {name: value.to(self.constants.device) for name, value in state.values.items()}

    def _call(
        self,
        tensors: Sequence[Tensor],
        schedule: Schedule,
        trials: int,
        keys: np.ndarray | None,
        carried: Mapping[str, Tensor],
    ) -> Call:
        program, schedule = self._program, self._reuse(schedule)
        live = self._live_values(tensors, carried, schedule, keys)
        if self._samples:
            own = noise_keys(torch.initial_seed(), trials) if keys is None else keys
            live[noise.SAMPLE_KEY.name] = partial(
                _as_rows, torch.tensor(own[:, 0], device=self.device)
            )
        constant = self.constants.reader(live)
        empty = self._empty - carried.keys()
        start = {array.name: constant(array) for array in self.state if array.name not in empty}
        trains = {
            train.array.name: own_spikes(train, schedule.steps[str(train.array.clock)]).to(
                self.device
            )
            for train in program.spike_trains
        }
        for given, tensor in zip(program.inputs, tensors, strict=True):
            if given.kind is InputKind.SPIKES:
                steps = schedule.steps[program.members[given.selection.name].clock]
                trains[given.selection.arrays[0]] = fit_spikes(tensor, len(steps))
        return Call(trials, schedule, constant, start, trains, self.dtype, self.device)

    def run(
        self,
        tensors: Sequence[Tensor],
        schedule: Schedule,
        trials: int,
        keys: np.ndarray | None,
        carried: Mapping[str, Tensor],
        seed: Any,
        in_float64: Callable[[], "Engine"],
    ) -> Result:
        def again_in_float64() -> Outcome:
            other = in_float64()
            return other.backend.run(other._call(tensors, schedule, trials, keys, carried))

        call = self._call(tensors, schedule, trials, keys, carried)
        program, schedule, constant = self._program, call.schedule, call.constant
        outcome = self.backend.run(call)
        self._check_finite(call, outcome, self.backend.run, again_in_float64)

        def read(array: Array) -> Tensor:
            if array.role is Role.SERIES:
                if array.name in outcome.records:
                    return outcome.records[array.name]()
                samples = len(schedule.steps[str(array.clock)])
                return torch.zeros(trials, samples, 0, dtype=self.dtype, device=self.device)
            if array.name in outcome.final:
                return outcome.final[array.name].to(array.dtype.in_torch(self.dtype))
            return constant(array).clone()  # later calls reuse it, and the user may edit this one

        kept = {
            each.name: outcome.final[each.name] for each in self._carried if not is_resident(each)
        }
        end = State(schedule.start + schedule.duration, LazyValues(kept, outcome.queues), seed)
        return Result(program.members, read, trials, schedule, end, outcome, self.device)

    def _live_values(
        self,
        tensors: Sequence[Tensor],
        carried: Mapping[str, Tensor],
        schedule: Schedule,
        keys: np.ndarray | None,
    ) -> dict[str, Supplier]:
        """The arrays whose values belong to this call."""
        live: dict[str, Supplier] = {}

        def number(array: Array, value: Any) -> None:
            live[array.name] = partial(_as_rows, torch.as_tensor(value, device=self.device))

        def cover(selection: Selection, source: Supplier) -> None:
            for name in selection.arrays:
                size = len(self._program.values[name])
                if selection.stop - selection.start == size:
                    live[name] = source
                else:
                    rest = live.get(name, partial(self._stored, name))
                    live[name] = partial(_spliced, rest, source, selection)

        for value in self._trained:
            source = cache(partial(_trained_rows, value))
            source(self.dtype)  # results are read later, when the parameter may have moved
            cover(value.selection, source)
        live |= {name: partial(_as_rows, value) for name, value in carried.items()}
        for given, tensor in zip(self._program.inputs, tensors, strict=True):
            # A variable that changes takes its input only as an initial value.
            if given.kind is InputKind.VARIABLE and given.selection.arrays[0] not in carried:
                # A copy, since results are read later, when the user may have edited the tensor.
                cover(given.selection, partial(_as_rows, tensor.clone()))
            elif given.kind is InputKind.TIMED:
                number(CALL_START, torch.tensor([schedule.start], dtype=torch.float64))
                for name in given.selection.arrays:
                    live[name] = partial(_as_rows, tensor)
                    number(row_count(name), [tensor.shape[1]])
        if keys is not None:
            for name, table in (self._stimuli(schedule, keys) if self._stimuli else {}).items():
                live[name] = partial(_as_rows, torch.as_tensor(table, device=self.device))
                number(row_count(name), [table.shape[1]])
            for array, key in zip(noise.KEYS, keys.T, strict=True):
                number(array, key.copy())
        return live


def _bounds(program: Program, trained: Sequence[TrainedValue]) -> dict[str, tuple[float, float]]:
    """The arrays that differ between calls, with the least and greatest values they can take."""
    spans = [(value.selection, value.low, value.high) for value in trained]
    spans += [(given.selection, -math.inf, math.inf) for given in program.inputs]
    bounds = dict.fromkeys(map(str, program.stimuli), (-math.inf, math.inf))
    for selection, low, high in spans:
        for name in selection.arrays:
            known = bounds.get(name, (low, high))
            bounds[name] = min(low, known[0]), max(high, known[1])
    return bounds


def _as_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to_dense().reshape(len(tensor), -1).to(dtype)


def _trained_rows(value: TrainedValue, dtype: torch.dtype) -> Tensor:
    return value(dtype)[None]


def _spliced(whole: Supplier, part: Supplier, selection: Selection, dtype: torch.dtype) -> Tensor:
    outer, inner = whole(dtype), part(dtype)
    pieces = outer[:, : selection.start], inner, outer[:, selection.stop :]
    return torch.cat([piece.expand(max(len(outer), len(inner)), -1) for piece in pieces], 1)
