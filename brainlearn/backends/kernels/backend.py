"""Run a Program on generated kernels, as one differentiable torch operation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from brainlearn.backends.call import Call, Outcome
from brainlearn.backends.kernels.compiled import Compiled
from brainlearn.backends.kernels.launch import Checks, Target
from brainlearn.backends.kernels.memory import Pool, is_within_budget
from brainlearn.backends.kernels.records import InPlaceOf, set_bits, spread_out, unpacked
from brainlearn.backends.kernels.runs import Run
from brainlearn.ir import Array, Constants, DType, Program, Role, Schedule, refuse_second_derivative
from brainlearn.lowering import Planner, boundary, is_resident


class KernelBackend:
    """Compiles a pair of kernels for each set of gradients that calls ask for."""

    def __init__(
        self, program: Program, constants: Constants, changing: frozenset[str], target: Target
    ) -> None:
        self.name, self._target, self._pool = target.name, target, Pool()
        self._planner = Planner(program, constants, changing, for_cpu=target.name == "cpp")
        self._starts = {boundary(array, "start"): array for array in self._planner.state}
        self._as_held = {k: replace(array, dtype=k.dtype) for k, array in self._starts.items()}
        self._ends = {boundary(array, "end"): array for array in self._planner.state}
        self._outputs = [*self._ends, *program.records]
        self._at_events = program.records_at_events
        self._inputs = [
            array
            for array in self._planner.arrays
            if array.role in (Role.SHARED, Role.TRIAL, Role.SERIES) and array not in self._outputs
        ]
        self._compiled: dict[tuple[frozenset[Array], bool], Compiled] = {}
        self._tick_tables: tuple[Schedule | None, dict[Array, Tensor]] = None, {}

    def run(self, call: Call) -> Outcome:
        empty = {start for start, array in self._starts.items() if array.name not in call.start}
        known = [each for each in self._inputs if each.dtype.differentiable and each not in empty]
        self._target.fetch(call.constant, [each for each in known if not each.clock])
        given = {array: self._given(array, call) for array in known}
        wanted = [
            a for a, value in given.items() if value.requires_grad and torch.is_grad_enabled()
        ]
        compiled = self._compiled_for(wanted, call)
        run = Run(compiled, call, self._outputs, self._at_events, wanted, self._pool)
        checks, needed = (
            self._target.checks(),
            [a for a in compiled.inputs if a not in self._outputs],
        )
        with torch.no_grad():
            self._target.fetch(call.constant, [each for each in needed if not each.clock])
            arguments = {array: self._argument(array, call, checks) for array in needed}
            for start, array in self._starts.items():
                if array.dtype is DType.EVENT and is_resident(array) and start in given:
                    arguments[start] = checks.pack(array.name, given[start][:, None])[:, 0]
        leaves = (given[array].to_dense() for array in wanted)
        results = dict(zip(self._outputs, _Simulate.apply(run, arguments, *leaves), strict=True))
        return self._outcome(results, arguments, call.real, checks)

    def _compiled_for(self, wanted: list[Array], call: Call) -> Compiled:
        """A lean tape costs less than running the forward pass twice."""
        rows = call.trials * max(map(len, call.schedule.steps.values()))
        for lean in False, True:
            if (key := (frozenset(wanted), lean)) not in self._compiled:
                plan = self._planner.plan(wanted, lean)
                self._compiled[key] = Compiled(plan, self._target, call.real)
            if is_within_budget(rows * self._compiled[key].tape_bytes):
                break
        return self._compiled[key]

    def _outcome(
        self,
        results: dict[Array, Tensor],
        held: dict[Array, Tensor],
        real: torch.dtype,
        checks: Checks,
    ) -> Outcome:
        def lazily(array: Array, make: Callable[..., Tensor], *args: Any) -> Callable[[], Tensor]:
            return partial(InPlaceOf.apply, results[array], partial(make, held[array], *args))

        outcome = Outcome({}, {}, seem_finite=checks.seem_finite)
        for end, array in self._ends.items():
            if not is_resident(array):
                outcome.final[array.name] = (
                    _as_flags(results[end]) if array.dtype is DType.BOOL else results[end]
                )
            elif end in held:
                outcome.queues[array.name] = lazily(end, unpacked, len(array), real)
            else:  # nothing has written to it
                outcome.queues[array.name] = partial(results.__getitem__, end)
        for array in (each for each in self._outputs if each.role is Role.SERIES):
            name = array.name
            if array.dtype is DType.EVENT:
                outcome.records[name] = lazily(array, unpacked, len(array), real)
                outcome.events[name] = partial(set_bits, held[array], len(array))
            elif (events := self._at_events.get(array)) is not None:
                outcome.records[name] = lazily(array, spread_out, held[events], len(array))
                outcome.at_events[name] = held[array]
            else:
                outcome.records[name] = partial(results.__getitem__, array)
        return outcome

    def _given(self, array: Array, call: Call) -> Tensor:
        if array in self._starts:
            return call.constant(self._as_held[array])
        return call.trains[array.name] if array.role is Role.SERIES else call.constant(array)

    def _argument(self, array: Array, call: Call, checks: Checks) -> Tensor:
        if array.role is Role.SERIES:
            return checks.pack(array.name.owner, call.trains[array.name].detach())
        if array.role is not Role.TICK:
            value = self._given(array, call)
            return value.detach() if value.requires_grad else value
        schedule, tables = self._tick_tables  # read once, since another thread may replace them
        if schedule is not call.schedule:
            tables = {}
            self._tick_tables = call.schedule, tables
        if array not in tables:
            with torch.inference_mode(False):
                table = torch.as_tensor(call.schedule.tables[array.name], device=call.device)
                tables[array] = table.to(array.dtype.in_torch(call.real))
        return tables[array]


@cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _as_flags(whole_numbers: Tensor) -> Tensor:
    """Their lowest bytes, with no copy."""
    return whole_numbers.view(torch.bool)[:, :: whole_numbers.element_size()]


@dataclass(frozen=True)
class _Saved:
    run: Run
    arrays: list[Array]
    leaves: list[tuple[torch.Size, torch.dtype]]


class _Simulate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Run, arguments: dict[Array, Tensor], *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        kept = run.forward(arguments)
        inputs = {array: arguments[array] for array in run.read_later}
        ctx.saved = _Saved(run, list(inputs), [(leaf.shape, leaf.dtype) for leaf in leaves])
        if leaves:
            ctx.save_for_backward(*inputs.values(), *kept)
        ctx.set_materialize_grads(False)
        results = {}
        for array in run.outputs:
            if run.is_lazy(array):  # this stands in for it in the graph
                results[array] = _zero(run.real, run.device).expand(run.shape(array)).data
            else:
                results[array] = arguments[array]
        ctx.mark_non_differentiable(*(results[a] for a in results if a not in run.varied))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved: _Saved = ctx.saved
        tensors, count = ctx.saved_tensors, len(saved.arrays)
        arguments = dict(zip(saved.arrays, tensors, strict=False))
        shapes = [shape for shape, _ in saved.leaves]
        found = saved.run.backward(arguments, tensors[count:], gradients, shapes)
        typed = (each.to(dtype) for each, (_, dtype) in zip(found, saved.leaves, strict=True))
        return None, None, *typed
