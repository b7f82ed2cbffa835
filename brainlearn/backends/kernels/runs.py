"""One call, forward and backward: its buffers, checkpoints and launches."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from brainlearn.backends.call import Call
from brainlearn.backends.kernels.launch import Job, Target
from brainlearn.backends.kernels.memory import TapePool, refuse_if_too_large, segment_length
from brainlearn.backends.kernels.render import Names, flag_words
from brainlearn.gradients import gradient_of
from brainlearn.ir import Array, DType, Role
from brainlearn.lowering import LoopOrProduct, Plan, Product

# A launch covers about this many elements, a fraction of a second, so that Ctrl-C gets through.
_WORK_PER_LAUNCH = 2 * 10**9


def _work(loop: LoopOrProduct) -> int:
    if isinstance(loop, Product):
        return len(loop.matrix) // 16
    return loop.columns * (1 if loop.starts else loop.rows) // (16 if loop.event else 1)


class Compiled:
    """A plan's kernels, forward first."""

    def __init__(self, plan: Plan, target: Target, real: torch.dtype) -> None:
        self.plan, self.target = plan, target
        kernels = [kernel for kernel in (plan.forward, plan.backward) if kernel]
        names = [Names(plan, kernel, real.itemsize) for kernel in kernels]
        self.launches = target.compile(list(zip(kernels, names, strict=True)))
        self.arguments = [kernel.arguments for kernel in kernels]
        self.state_bytes = [each.state_bytes for each in names]
        self.tape_bytes = names[0].tape_bytes
        loops = [loop for kernel in kernels for loop in kernel.tick]
        matrices = sum(len(loop.matrix) for loop in loops if isinstance(loop, Product))
        # Sharing a matrix between trials pays only while their state is not the larger load.
        self.has_products = matrices * real.itemsize * 4 > max(self.state_bytes)
        self.work = 64 + sum(map(_work, loops))
        gradients = set(map(gradient_of, plan.varied))
        used = dict.fromkeys(array for arguments in self.arguments for array in arguments)
        self.inputs = [array for array in used if array not in gradients]


class Run:
    """Knows a call's sizes and holds none of its tensors, whose lifetime is autograd's business."""

    def __init__(
        self,
        compiled: Compiled,
        call: Call,
        outputs: list[Array],
        wanted: list[Array],
        pool: TapePool,
    ) -> None:
        self._compiled, self._wanted, self._pool = compiled, wanted, pool
        self.outputs, self.varied = outputs, compiled.plan.varied
        backward = compiled.arguments[1] if wanted else []
        self.read_later = [a for a in compiled.inputs if a not in outputs or a in backward]
        self.real, self.device, self._trials = call.real, call.device, call.trials
        self._samples = {clock: len(steps) for clock, steps in call.schedule.steps.items()}
        state = self._trials * compiled.state_bytes[0]
        tape_row = self._trials * compiled.tape_bytes if wanted else 0

        def length_of(ticks: int) -> int:
            return segment_length(ticks, tape_row, state)

        ticks = max(self._samples.values())  # a lower bound, which needs no tables
        needs = {
            "the state": self._trials * sum(compiled.state_bytes)
            + state * (ticks // length_of(ticks)),
            "the tape": tape_row * length_of(ticks),
            "results": sum(map(self._bytes, outputs)),
            "the gradient of input spikes": sum(
                self._bytes(gradient_of(array)) for array in wanted if array.role is Role.SERIES
            ),
            "the clocks": 64 * ticks * len(self._samples),
        }
        refuse_if_too_large(needs, compiled.target.free_bytes)
        ticks = len(call.schedule)
        self._length = length_of(ticks)
        self._tape_bytes = tape_row * self._length
        firsts = range(0, max(ticks, 1), self._length)
        self._segments = [(first, min(first + self._length, ticks)) for first in firsts]
        workers, tile = compiled.target.divide(
            self._trials, max(compiled.state_bytes), compiled.has_products
        )
        self._job = Job(workers=workers, tile=tile, trials=self._trials)

    def _shape(self, array: Array) -> tuple[int, ...]:
        size = flag_words(len(array)) if array.dtype is DType.EVENT else len(array)
        return (
            (self._trials, self._samples[array.clock], size)
            if array.clock
            else (self._trials, size)
        )

    def _dtype(self, array: Array) -> torch.dtype:
        return torch.int64 if array.dtype is DType.EVENT else array.dtype.in_torch(self.real)

    def _bytes(self, array: Array) -> int:
        return math.prod(self._shape(array)) * self._dtype(array).itemsize

    def _zeros(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def forward(self, arguments: dict[Array, Tensor]) -> list[Tensor]:
        """Add the outputs to ``arguments``. Returns the buffer of the tape and checkpoints."""
        for array in self.outputs:
            arguments[array] = torch.empty(
                self._shape(array), dtype=self._dtype(array), device=self.device
            )
        compiled, last = self._compiled, len(self._segments) - 1
        tensors = [_with_unit_stride(arguments[array]) for array in compiled.arguments[0]]
        states = self._zeros((self._trials, compiled.state_bytes[0]))
        if not self._wanted:
            self._launch(0, tensors, states, states, self._segments[0], begins=True, ends=True)
            return []
        checkpoints = (last + 1) * states.numel() if last else 0
        kept = self._pool.take(self._tape_bytes + checkpoints, self.device)
        if not last:
            self._launch(0, tensors, states, kept, self._segments[0], True, begins=True, ends=True)
            return [kept]
        self._launch(0, tensors, states, kept, (0, 0), begins=True)
        for number, segment in enumerate(self._segments):
            self._checkpoint(kept, number).copy_(states)
            self._launch(0, tensors, states, kept, segment, ends=number == last)
        return [kept]

    def _checkpoint(self, kept: Tensor, number: int) -> Tensor:
        return kept[self._tape_bytes :].view(len(self._segments), self._trials, -1)[number]

    def backward(
        self,
        arguments: dict[Array, Tensor],
        kept: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        shapes: list[torch.Size],
    ) -> list[Tensor]:
        """Given the outputs' gradients, find those of the wanted arrays, which have ``shapes``."""
        compiled, (tape,) = self._compiled, kept
        for array, gradient in zip(self.outputs, gradients, strict=True):
            if array in self.varied:
                given = self._zeros((1, len(array)), self.real) if gradient is None else gradient
                arguments[gradient_of(array)] = given.to(self.real)
        sums = []
        for array, shape in zip(map(gradient_of, self._wanted), shapes, strict=True):
            copies = self._job.workers if array.role is Role.TOTAL else self._trials
            arguments[array] = self._zeros((copies, *shape[1:]), self._dtype(array))
            sums.append(arguments[array])
        tensors = [_with_unit_stride(arguments[array]) for array in compiled.arguments[1]]
        states = self._zeros((self._trials, compiled.state_bytes[1]))
        replay = self._replay_arguments(arguments) if len(self._segments) > 1 else []
        replayed = self._zeros((self._trials if replay else 0, compiled.state_bytes[0]))
        for number, segment in reversed(list(enumerate(self._segments))):
            if replay:
                replayed.copy_(self._checkpoint(tape, number))
                self._launch(0, replay, replayed, tape, segment, True)
            first = number == len(self._segments) - 1
            self._launch(1, tensors, states, tape, segment, True, begins=first, ends=number == 0)
        return [
            total if len(total) == shape[0] else total.sum(0, keepdim=True)
            for total, shape in zip(sums, shapes, strict=True)
        ]

    def _replay_arguments(self, arguments: dict[Array, Tensor]) -> list[Tensor]:
        """A recomputed segment writes its records over one scrap row, not over the user's."""
        return [
            self._zeros((self._trials, self._shape(array)[-1]), self._dtype(array))
            if array in self.outputs
            else _with_unit_stride(arguments[array])
            for array in self._compiled.arguments[0]
        ]

    def _launch(
        self,
        direction: int,
        tensors: list[Tensor],
        states: Tensor,
        tape: Tensor,
        segment: tuple[int, int],
        taped: bool = False,
        begins: bool = False,
        ends: bool = False,
    ) -> None:
        """Run a segment. Unless it is ``taped``, every tick writes over one row of the tape."""
        stride = max(_WORK_PER_LAUNCH // (self._trials * self._compiled.work), 1)
        firsts = range(*segment, stride) or range(segment[0], segment[0] + 1)
        for done, first in enumerate(firsts[::-1] if direction else firsts):
            job = replace(
                self._job,
                begins=begins and done == 0,
                first_tick=first,
                end_tick=min(first + stride, segment[1]),
                ends=ends and done == len(firsts) - 1,
                states=states.data_ptr(),
                tape=tape.data_ptr(),
                tape_first_tick=segment[0],
                tape_ticks=self._length if taped else 1,
            )
            self._compiled.launches[direction](job, tensors)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    """Make the last axis contiguous, without writing out the axes that are only broadcast."""
    if tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor
    for axis in range(tensor.dim() - 1):
        if tensor.stride(axis) == 0 and tensor.shape[axis]:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor.contiguous()
