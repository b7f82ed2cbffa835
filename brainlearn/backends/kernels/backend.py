"""Run a Program on generated kernels, as one differentiable torch operation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from brainlearn.backends.call import Call, Outcome
from brainlearn.backends.kernels.launch import Target
from brainlearn.backends.kernels.memory import TapePool
from brainlearn.backends.kernels.runs import Compiled, Run
from brainlearn.ir import (
    Array,
    Constants,
    DType,
    Name,
    Program,
    Role,
    Schedule,
    refuse_second_derivative,
)
from brainlearn.lowering import Planner, boundary


class KernelBackend:
    """Compiles a pair of kernels for each set of gradients that calls ask for."""

    def __init__(
        self, program: Program, constants: Constants, changing: frozenset[str], target: Target
    ) -> None:
        self.name, self._target, self._pool = target.name, target, TapePool()
        self._planner = Planner(program, constants, changing)
        self._starts = {boundary(array, "start"): array for array in self._planner.state}
        self._ends = {boundary(array, "end"): array for array in self._planner.state}
        self._outputs = [*self._ends, *program.records]
        self._inputs = [
            array
            for array in self._planner.arrays
            if array.role in (Role.SHARED, Role.TRIAL, Role.SERIES) and array not in self._outputs
        ]
        self._compiled: dict[frozenset[Array], Compiled] = {}
        self._tick_tables: tuple[Schedule | None, dict[Array, Tensor]] = None, {}

    def run(self, call: Call) -> Outcome:
        given = {a: self._given(a, call) for a in self._inputs if a.dtype.differentiable}
        wanted = [
            a for a, value in given.items() if value.requires_grad and torch.is_grad_enabled()
        ]
        key = frozenset(wanted)
        if key not in self._compiled:
            self._compiled[key] = Compiled(self._planner.plan(wanted), self._target, call.real)
        compiled = self._compiled[key]
        run = Run(compiled, call, self._outputs, wanted, self._pool)
        with torch.no_grad():
            arguments = {
                array: self._argument(array, call)
                for array in compiled.inputs
                if array not in self._outputs
            }
        leaves = (given[array].to_dense() for array in wanted)
        results = dict(zip(self._outputs, _Simulate.apply(run, arguments, *leaves), strict=True))

        final = {
            array.name: results[end].to(array.dtype.in_torch(call.real))
            for end, array in self._ends.items()
        }
        records: dict[Name, Callable[[], Tensor]] = {
            array.name: partial(_Unpack.apply, results[array], arguments[array])
            if array.dtype is DType.EVENT
            else partial(results.__getitem__, array)
            for array in self._outputs
            if array.role is Role.SERIES
        }
        packed = (array for array in self._outputs if array.dtype is DType.EVENT)
        events = {array.name: partial(_set_bits, arguments[array], len(array)) for array in packed}
        return Outcome(final, records, {**events})

    def _given(self, array: Array, call: Call) -> Tensor:
        if array in self._starts:
            return call.start[self._starts[array].name].to(array.dtype.in_torch(call.real))
        return call.trains[array.name] if array.role is Role.SERIES else call.constant(array)

    def _argument(self, array: Array, call: Call) -> Tensor:
        if array.role is Role.SERIES:
            return self._target.pack(array.name.owner, call.trains[array.name].detach())
        if array.role is not Role.TICK:
            return self._given(array, call).detach()
        schedule, tables = self._tick_tables  # read once, since another thread may replace them
        if schedule is not call.schedule:
            tables = {}
            self._tick_tables = call.schedule, tables
        if array not in tables:
            with torch.inference_mode(False):
                table = torch.as_tensor(call.schedule.tables[array.name], device=call.device)
                tables[array] = table.to(array.dtype.in_torch(call.real))
        return tables[array]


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
            results[array] = arguments[array]
            if array.dtype is DType.EVENT:
                # Spikes stay packed until they are asked for. This stands in for them in the graph.
                nothing = torch.zeros((), dtype=run.real, device=run.device)
                results[array] = nothing.expand(*arguments[array].shape[:2], len(array))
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


def _set_bits(words: Tensor, neurons: int) -> Tensor:
    """What ``nonzero`` would give for the unpacked record."""
    trial, step, word = words.nonzero().T
    packed = words[trial, step, word].view(torch.uint8).view(-1, 8)
    row, byte = packed.nonzero().T
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    found, bit = (packed[row, byte, None] >> shifts & 1).nonzero().T
    row = row[found]
    places = torch.stack([trial[row], step[row], word[row] * 64 + byte[found] * 8 + bit], 1)
    return places[places[:, 2] < neurons]  # the rest of a row's last word is never written


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, words: Tensor) -> Tensor:
        counting = torch.arange(256, device=words.device)
        bits = (counting[:, None] >> counting[:8] & 1).to(stand_in.dtype)
        trials, steps, neurons = stand_in.shape
        packed = words.view(torch.uint8)[..., : -(-neurons // 8)]
        spikes = bits.index_select(0, packed.reshape(-1).int())
        return spikes.view(trials, steps, 8 * packed.shape[2])[..., :neurons].contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
