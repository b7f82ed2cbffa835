"""Run many candidates for a mirror's trained values as one batch, on shared noise."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from brian2 import Quantity
from torch import Tensor

from brainlearn.backends import Outcome
from brainlearn.ir import Array, Expr, Input, InputKind, Kind, Name, Program, Role, transform
from brainlearn.model import Mirror, Result, TrainedValue, never_checked

_BATCH_BYTES = 2**28


def _as_inputs(program: Program, trained: Sequence[TrainedValue]) -> Program:
    """The program with a copy of these values for each trial, and nothing to differentiate."""
    names = {name for value in trained for name in value.selection.arrays}

    def rule(node: Expr) -> Expr:
        if node.op == "load" and node.array.name in names and node.array.role is Role.SHARED:
            return replace(node.array, role=Role.TRIAL).at(node.index)
        return node

    selections = (each.selection for each in trained)
    added = (Input(InputKind.VARIABLE, x, None, (x.stop - x.start,)) for x in selections)
    return replace(
        program.with_each(lambda each: each.rewritten(lambda roots: transform(roots, rule))),
        inputs=(*program.inputs, *added),
        thresholds={},
        delays={},
        bypasses_upstrokes=False,
    )


def _take(value: TrainedValue, rows: Mapping[Tensor, Tensor], candidate: int) -> None:
    for parameter in value.parameters():
        parameter.copy_(rows[parameter][candidate])


def _decoded(value: TrainedValue, rows: Mapping[Tensor, Tensor], count: int) -> Tensor:
    """The values of each candidate, as (candidates, size)."""
    if [name for name, _ in value.named_parameters()] == ["raw"]:
        return torch.func.functional_call(value, {"raw": rows[value.raw]}, ())
    found = []
    for candidate in range(count):  # a user's module need not take a batch
        _take(value, rows, candidate)
        with torch.random.fork_rng(devices=[]):  # its noise is shared too
            found.append(value())
    return torch.stack(found)


class Candidates:
    """Each candidate gets the same ``tensors``, trials and noise."""

    def __init__(
        self,
        model: Mirror,
        tensors: Sequence[Tensor],
        duration: Quantity | None,
        trials: int | None,
        seed: int,
    ) -> None:
        self._schedule, self._trials, self._keys, _ = model.checked(
            tensors, duration, trials, None, seed
        )
        self._model, self._tensors = model, tensors
        # Trials share their delays, so candidates for those run one at a time.
        self._delays = [each for each in model.trained if each.selection.name.kind is Kind.DELAY]
        self._others = [each for each in model.trained if each not in self._delays]
        program = _as_inputs(model.program, self._others)
        self._batched = model.variant(program, model.dtype, trained=self._delays)
        size = sum(map(len, program.state)) + sum(each[0].numel() for each in tensors)
        size += sum(len(a) * len(self._schedule.steps[str(a.clock)]) for a in program.records)
        # Each trial gets its own copy of the values, in float64 and again as the call's input.
        size += 4 * sum(x.selection.stop - x.selection.start for x in self._others)
        self._at_once = 1 if self._delays else max(_BATCH_BYTES // (4 * self._trials * size + 1), 1)

    def results(self, rows: Mapping[Tensor, Tensor]) -> Iterator[Result | None]:
        """``rows`` has each parameter's candidates. One that blew up gives None."""
        for parts in zip(*(each.split(self._at_once) for each in rows.values()), strict=True):
            count, some = len(parts[0]), dict(zip(rows, parts, strict=True))
            values = [
                value.spread(_decoded(value, some, count)).repeat_interleave(self._trials, 0)
                for value in self._others
            ]
            for value in self._delays:
                _take(value, some, 0)
            tensors = [torch.cat([each] * count) for each in self._tensors]
            keys = None if self._keys is None else np.tile(self._keys, (count, 1))
            with never_checked():
                out = self._batched.run_checked(
                    [*tensors, *values], self._schedule, count * self._trials, keys
                )
            yield from self._apart(out, count)

    def _apart(self, out: Result, count: int) -> Iterator[Result | None]:
        finite = torch.ones(out.trials, dtype=torch.bool, device=out.device)
        for array in self._model.program.state:
            if array.name.kind is Kind.VARIABLE and array.dtype.differentiable:
                start = torch.from_numpy(~np.isfinite(self._model.program.values[array.name]))
                finite &= (out.array(array).isfinite() | start.to(out.device)).all(1)
        whole, events = cache(out.array), cache(out.events)

        def rows(first: int, array: Array) -> Tensor:
            values = whole(array)
            return values if len(values) == 1 else values[first : first + self._trials]

        def own_events(first: int, monitor: str) -> Tensor:
            part = slice(*np.searchsorted(events(monitor).trial, [first, first + self._trials]))
            trial, step, neuron = (column[part] for column in events(monitor))
            return torch.from_numpy(np.stack([trial - first, step, neuron], 1))

        monitors = [each for each in out.members.values() if each.records_events]
        for number, sound in enumerate(finite.view(count, -1).all(1).tolist()):
            first = number * self._trials
            found: dict[Name, Callable[[], Tensor]] = {
                each.variables["spikes"].array.name: partial(own_events, first, each.name)
                for each in monitors
            }
            read, outcome = partial(rows, first), Outcome({}, {}, found)
            own = Result(out.members, read, self._trials, out.schedule, None, outcome, out.device)
            own.aliases = out.aliases
            yield own if sound else None
