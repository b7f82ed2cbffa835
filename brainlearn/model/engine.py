"""Turn one call of a mirror into one call of a back end."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends import Backend, Call, Outcome, make_backend
from brainlearn.brian import Stimuli
from brainlearn.gradients import tangent_name, with_tangents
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
    kernel_of,
    noise,
    row_count,
)
from brainlearn.lowering import is_resident, prepare
from brainlearn.model.codings import Coding
from brainlearn.model.divergence import FiniteCheck
from brainlearn.model.inputs import check_values, fit_spikes, noise_keys, own_spikes
from brainlearn.model.results import LazyValues, Result, State
from brainlearn.model.torch_modes import outside_transforms
from brainlearn.model.trainable import TrainedValue

_FEW = 4096


@dataclass(frozen=True)
class Arguments:
    """Those of one call: the trained ``values``, the inputs, the state, and each trial's noise.

    ``raws`` has, by position, the parameters that the device turns into values by itself.
    """

    values: Sequence[Supplier]
    tensors: Sequence[Tensor]
    carried: Mapping[Name, Tensor]
    schedule: Schedule
    trials: int
    keys: np.ndarray | None
    raws: Mapping[int, Tensor] = field(default_factory=dict)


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
        self.program, self.trained, self.dtype, self.device = program, trained, dtype, device
        self._stimuli, self._backend_name = stimuli, backend
        bounds = _bounds(program, trained)
        self._load(prepare(program, dtype is torch.float32, bounds), frozenset(bounds))
        self._carried = [array for array in self.state if array.name.kind is not Kind.COUNT]
        self._check_finite = FiniteCheck(program)
        self._schedule: Schedule | None = None
        self._own_trains: tuple[Schedule | None, dict[Name, Tensor]] = None, {}
        self._variables = {array.name for array in program.state if array.dtype is DType.REAL}
        self._coding = cache(lambda position, log: Coding(trained[position]))
        self._with_tangents: dict[frozenset[Name], Engine] = {}

    def _load(self, prepared: Program, changing: frozenset[str]) -> None:
        self._prepared, self._changing, self.state = prepared, changing, prepared.state
        queues = filter(is_resident, self.state)
        self._empty = {array.name for array in queues if not prepared.values[array.name].any()}
        self.constants = Constants(prepared.values, self.dtype, self.device)
        self.backend: Backend = make_backend(self._backend_name, prepared, self.constants, changing)

    @property
    def checks_late(self) -> bool:
        """Whether inputs are checked with the results, so that the host waits only once."""
        return self.backend.name == "cuda"

    @cached_property
    def outputs(self) -> tuple[list[Name], list[Name], list[Name]]:
        """The names in an outcome's ``final``, ``records`` and ``queues``."""
        final = [array.name for array in self.state if not is_resident(array)]
        queues = [array.name for array in self.state if is_resident(array)]
        return final, [array.name for array in self._prepared.records], queues

    def _reuse(self, schedule: Schedule) -> Schedule:
        """Keep the last schedule's tables, since most calls are alike."""
        last = self._schedule  # read once, since another thread may replace it
        self._schedule = schedule = last if last is not None and last == schedule else schedule
        return schedule

    def _stored(self, name: Name, dtype: torch.dtype) -> Tensor:
        return self._read_stored(Array(name, None, DType.WIDE, Role.SHARED)).to(dtype)

    def _read_stored(self, array: Array) -> Tensor:
        with outside_transforms():
            return self.constants.reader({})(array)

    def carried(self, state: State) -> dict[Name, Tensor]:
        sizes = {array.name: array.size for array in self._carried}
        if {name: value.shape[1] for name, value in state.values.items()} != sizes:
            raise ValueError("this state comes from another network")
        return {name: value.to(self.constants.device) for name, value in state.values.items()}

    def raws(self) -> dict[int, Tensor]:
        """On a GPU, torch's calls to decode a parameter would cost more than the arithmetic."""
        if self.backend.name != "cuda" or self.dtype is not torch.float32:
            return {}
        found = {}
        for position, value in enumerate(self.trained):
            whole = len(value.origin) == len(self.program.values[value.selection.arrays[0]])
            if whole and (raw := value.plain_parameter()) is not None and raw.dtype is self.dtype:
                found[position] = raw
        return found

    def _call(self, arguments: Arguments, more: Mapping[str, Supplier] | None = None) -> Call:
        schedule, formulas = self._reuse(arguments.schedule), dict[Any, Array]()
        live = {**self._given(arguments, self._stored), **self._numbers(arguments), **(more or {})}
        for position, raw in arguments.raws.items():
            value = self.trained[position]
            coding, numbers = (
                self._coding(position, value.log),
                [value.scale, value.low, value.high],
            )
            rows = (partial(_as_rows, each[None]) for each in (raw, value.origin))
            live |= zip(coding.sources, [*rows, self._number([numbers])], strict=True)
            formulas |= {k: v for k, v in coding.formulas.items() if k[0] not in arguments.carried}
        constant = self.constants.reader(live, formulas)
        empty = self._empty - arguments.carried.keys()
        start = {array.name: constant(array) for array in self.state if array.name not in empty}
        trains = self._generated_spikes(schedule) | self._input_spikes(arguments)
        return Call(arguments.trials, schedule, constant, start, trains, self.dtype, self.device)

    def _generated_spikes(self, schedule: Schedule) -> dict[Name, Tensor]:
        last, trains = self._own_trains  # read once, since another thread may replace them
        if last is not schedule:
            trains = {}
            for train in self.program.spike_trains:
                spikes = own_spikes(train, schedule.steps[str(train.array.clock)])
                trains[train.array.name] = spikes.coalesce().to(self.device)
            self._own_trains = schedule, trains
        return trains

    def _input_spikes(self, arguments: Arguments) -> dict[Name, Tensor]:
        members, steps = self.program.members, arguments.schedule.steps
        return {
            given.selection.arrays[0]: fit_spikes(
                tensor, len(steps[members[given.selection.name].clock])
            )
            for given, tensor in zip(self.program.inputs, arguments.tensors, strict=True)
            if given.kind is InputKind.SPIKES
        }

    def run(self, arguments: Arguments, in_float64: Callable[[], "Engine"]) -> tuple[Outcome, Call]:
        def again_in_float64() -> Outcome:
            other = in_float64()
            return other.backend.run(other._call(replace(arguments, raws={})))

        call = self._call(arguments)
        outcome = self.backend.run(call)
        watched, inputs = self._check_finite.watched(call, outcome), self.program.inputs
        pairs = zip(inputs, arguments.tensors, strict=True) if self.checks_late else ()
        unchecked = [tensor for given, tensor in pairs if given.kind is not InputKind.SPIKES]
        if not outcome.seem_finite([*watched, *unchecked], self.dtype):
            check_values(inputs, arguments.tensors)
            if watched:
                self._check_finite(call, outcome, self.backend.run, again_in_float64)
        return outcome, call

    def tangents(
        self, arguments: Arguments, directions: Arguments, moved: frozenset[Name]
    ) -> dict[Name, Tensor]:
        """Those of the outputs that have any. Only the ``moved`` arrays have ``directions``."""
        if moved not in self._with_tangents:
            other, names = copy(self), frozenset(map(tangent_name, moved))
            other._load(with_tangents(self._prepared, moved), self._changing | names)
            self._with_tangents[moved] = other
        other = self._with_tangents[moved]
        given = self._given(directions, lambda *which: torch.zeros_like(self._stored(*which)))
        live: dict[str, Supplier] = {tangent_name(k): given[k] for k in moved & given.keys()}
        for name, train in self._input_spikes(directions).items():
            live[tangent_name(name)] = partial(_as_rows, train)
            live[row_count(tangent_name(name)).name] = self._number([train.shape[1]])
        outcome = other.backend.run(other._call(arguments, live))
        found = outcome.final | {name: record() for name, record in outcome.records.items()}
        pairs = ((name, tangent_name(name)) for names in self.outputs for name in names)
        return {name: found[tangent] for name, tangent in pairs if tangent in found}

    def result(
        self, arguments: Arguments, outcome: Outcome, seed: Any, call: Call | None = None
    ) -> Result:
        """Without the ``call`` that gave the outcome, constants are read from the arguments."""
        trials, schedule = arguments.trials, self._reuse(arguments.schedule)
        given = {} if call else self._given(arguments, self._stored)

        def read(array: Array) -> Tensor:
            dtype = array.dtype.in_torch(self.dtype)
            if array.role is Role.SERIES:
                if array.name in outcome.records:
                    return outcome.records[array.name]()
                samples = len(schedule.steps[str(array.clock)])
                return torch.zeros(trials, samples, 0, dtype=self.dtype, device=self.device)
            if array.name in outcome.final:  # which would keep all the others in memory
                return outcome.final[array.name].to(dtype, copy=True)
            # Copies, since later calls reuse these, and the user may edit them.
            if array.name in given:
                return given[array.name](dtype).clone()
            return (call.constant if call else self._read_stored)(array).clone()

        kept = {
            each.name: outcome.final[each.name] for each in self._carried if not is_resident(each)
        }
        end = State(schedule.start + schedule.duration, LazyValues(kept, outcome.queues), seed)
        return Result(self.program.members, read, trials, schedule, end, outcome, self.device)

    def _given(
        self, arguments: Arguments, stored: Callable[[Name, torch.dtype], Tensor]
    ) -> dict[str, Supplier]:
        """The arrays that a call's tensors fill, in whole or else with the ``stored`` rest."""
        live: dict[str, Supplier] = {}

        def cover(selection: Selection, source: Supplier) -> None:
            for name in selection.arrays:
                size = len(self.program.values[name])
                if selection.stop - selection.start == size:
                    live[name] = source
                else:
                    rest = live.get(name, partial(stored, name))
                    live[name] = partial(_spliced, rest, source, selection)

        for value, supply in zip(self.trained, arguments.values, strict=True):
            source: Supplier = cache(partial(_one_row, supply, value.spread))
            if value.selection.arrays[0] in self._variables:  # even if it is then held in float64
                source = partial(_by_way_of, self.dtype, source)
            cover(value.selection, source)
            if value.entries is not None:
                live[kernel_of(value.selection.arrays[0])] = partial(_one_row, supply, torch.ravel)
        live |= {name: partial(_as_rows, value) for name, value in arguments.carried.items()}
        for given, tensor in zip(self.program.inputs, arguments.tensors, strict=True):
            names = given.selection.arrays
            # A variable that changes takes its input only as an initial value.
            if given.kind is InputKind.VARIABLE and names[0] not in arguments.carried:
                if tensor.shape[1] != given.selection.stop - given.selection.start:
                    raise ValueError(f"'{given.selection.name}' has another size than its input")
                # A copy, since results are read later, when the user may have edited the tensor.
                cover(given.selection, partial(_as_rows, tensor.clone()))
            elif given.kind is InputKind.TIMED:
                live |= dict.fromkeys(names, partial(_as_rows, tensor))
        return live

    def _number(self, value: Any) -> Supplier:
        value = np.asarray(value)
        if value.size > _FEW:
            return partial(_as_rows, torch.as_tensor(value, device=self.device))
        return partial(_on_device, value.tobytes(), value.dtype, len(value), self.device)

    def _numbers(self, arguments: Arguments) -> dict[str, Supplier]:
        """The other arrays that belong to a call: its start, its lengths and its noise."""
        schedule, keys, values = arguments.schedule, arguments.keys, dict[str, Any]()
        for given, tensor in zip(self.program.inputs, arguments.tensors, strict=True):
            if given.kind is InputKind.TIMED:
                values[CALL_START.name] = np.array([schedule.start], dtype=float)
                values |= {row_count(k).name: [tensor.shape[1]] for k in given.selection.arrays}
        if keys is not None:
            for name, table in (self._stimuli(schedule, keys) if self._stimuli else {}).items():
                values |= {name: table, row_count(name).name: [table.shape[1]]}
            values |= {each.name: key.copy() for each, key in zip(noise.KEYS, keys.T, strict=True)}
        if noise.SAMPLE_KEY.name in self._prepared.values:
            own = noise_keys(torch.initial_seed(), arguments.trials) if keys is None else keys
            values[noise.SAMPLE_KEY.name] = own[:, 0].copy()
        return {name: self._number(value) for name, value in values.items()}


def _bounds(program: Program, trained: Sequence[TrainedValue]) -> dict[str, tuple[float, float]]:
    """The arrays that differ between calls, with the least and greatest values they can take."""
    spans = [(value.selection, value.low, value.high) for value in trained]
    spans += [(given.selection, -math.inf, math.inf) for given in program.inputs]
    bounds = dict.fromkeys(map(str, program.stimuli), (-math.inf, math.inf))
    for selection, low, high in spans:
        for name in selection.arrays:
            known = bounds.get(name, (low, high))
            bounds[name] = min(low, known[0]), max(high, known[1])
    kernels = (value.selection.arrays[0] for value in trained if value.entries is not None)
    return bounds | {kernel_of(name): bounds[name] for name in kernels}


def _as_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to_dense().reshape(len(tensor), -1).to(dtype)


@lru_cache(256)
def _on_device(
    content: bytes, given: np.dtype, rows: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Most calls have the same few numbers, which then need not be sent again."""
    return torch.tensor(np.frombuffer(content, given).reshape(rows, -1), device=device).to(dtype)


def _by_way_of(rounded: torch.dtype, supply: Supplier, dtype: torch.dtype) -> Tensor:
    return supply(rounded).to(dtype)


def _one_row(supply: Supplier, shaped: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
    return shaped(supply(dtype))[None]


def _spliced(whole: Supplier, part: Supplier, selection: Selection, dtype: torch.dtype) -> Tensor:
    outer, inner = whole(dtype), part(dtype)
    pieces = outer[:, : selection.start], inner, outer[:, selection.stop :]
    return torch.cat([piece.expand(max(len(outer), len(inner)), -1) for piece in pieces], 1)
