"""One call, forward and backward: its buffers, checkpoints and launches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from brainlearn.backends.call import Call
from brainlearn.backends.kernels.compiled import Compiled
from brainlearn.backends.kernels.launch import with_unit_stride
from brainlearn.backends.kernels.memory import (
    Form,
    Pool,
    Segments,
    refuse_if_too_large,
    zeros_together,
)
from brainlearn.backends.kernels.names import flag_words, is_flags
from brainlearn.backends.kernels.records import ValuesAtEvents
from brainlearn.backends.kernels.waiting import paced
from brainlearn.gradients import gradient_of
from brainlearn.ir import Array, DType, Role
from brainlearn.lowering import boundary

# For each core, the instructions of a launch that is sure to be short, even if every neuron fires.
_WORK_PER_LAUNCH = 2 * 10**9
_LOG_HEADER, _NO_LOG = 64, torch.empty(0, 0, device="cpu")


class Run:
    """Knows a call's sizes and holds none of its tensors, whose lifetime is autograd's business.

    ``at_events`` has the record of events for each output that is kept only at those.
    """

    def __init__(
        self,
        compiled: Compiled,
        call: Call,
        outputs: list[Array],
        at_events: Mapping[Array, Array],
        wanted: list[Array],
        pool: Pool,
    ) -> None:
        self._compiled, self._wanted, self._pool = compiled, wanted, pool
        self.outputs, self.varied, self._at_events = outputs, compiled.plan.varied, at_events
        self._queues = {boundary(array, "end"): array for array in compiled.plan.forward.resident}
        backward = [*compiled.arguments[1], *compiled.resident[1]] if wanted else []
        self.read_later = [a for a in compiled.inputs if a not in outputs or a in backward]
        self.read_later += [end for end, array in self._queues.items() if array in backward]
        self.real, self.device, self._trials = call.real, call.device, call.trials
        self._samples = {clock: len(steps) for clock, steps in call.schedule.steps.items()}
        self._refuse_if_too_large(max(self._samples.values()))  # a bound that needs no tables
        self._ticks = len(call.schedule)
        self._segments = self._segments_for(self._ticks)
        self._new_values = partial(ValuesAtEvents, at_events, call.schedule, call.trials)
        self._jobs = compiled.target.divide(
            self._trials, max(compiled.state_bytes), compiled.has_products, compiled.usual_work
        )
        self._launches = compiled.launches(self._jobs)

    def _segments_for(self, ticks: int) -> Segments:
        compiled = self._compiled
        tape, log = (compiled.tape_bytes, compiled.log_rate) if self._wanted else (0, 0)
        return Segments(ticks, self._trials, compiled.state_bytes[0], tape, log)

    def _refuse_if_too_large(self, ticks: int) -> None:
        segments, trains = self._segments_for(ticks), (a for a in self._wanted if a.clock)
        needs = {
            "the state": self._trials * sum(self._compiled.state_bytes) + segments.checkpoint_bytes,
            "the tape": segments.tape_bytes,
            "results": sum(self._bytes(array) for array in self.outputs if not self.is_lazy(array)),
            "spikes": sum(self._bytes(a) for a in self.outputs if a.dtype is DType.EVENT),
            "the gradient of input spikes": sum(
                self._bytes(gradient_of(array)) for array in trains
            ),
            "the clocks": 64 * ticks * len(self._samples),
        }
        refuse_if_too_large(needs, self._compiled.target.free_bytes)

    def is_lazy(self, output: Array) -> bool:
        """Whether an output is held in a smaller form than that in which it is given."""
        return output.dtype is DType.EVENT or output in self._at_events or output in self._queues

    def shape(self, array: Array) -> tuple[int, ...]:
        samples = [self._samples[array.clock]] if array.clock else []
        return self._trials, *samples, len(array)

    def _held_shape(self, array: Array) -> tuple[int, ...]:
        size = flag_words(len(array)) if array.dtype is DType.EVENT else len(array)
        return *self.shape(array)[:-1], size

    def _dtype(self, array: Array) -> torch.dtype:
        return torch.int64 if array.dtype is DType.EVENT else array.dtype.in_torch(self.real)

    def _bytes(self, array: Array) -> int:
        return math.prod(self._held_shape(array)) * self._dtype(array).itemsize

    def _with_states(
        self, direction: int, forms: dict[Array, Form]
    ) -> tuple[Tensor, dict[Array, Tensor]]:
        """Zeros for the state of a kernel, and for some arrays besides."""
        own = (self._trials, self._compiled.state_bytes[direction]), torch.uint8
        allocate = partial(self._pool.zero_bytes, f"state {direction}")
        found = zeros_together({None: own} | forms, self.device, allocate)
        return found[None], {array: found[array] for array in forms}

    def _resident(self, states: Tensor, direction: int, array: Array) -> Tensor | None:
        if (place := self._compiled.resident[direction].get(array)) is None:
            return None
        return states[:, place].view(torch.int64 if is_flags(array) else self.real)

    def forward(self, arguments: dict[Array, Tensor]) -> list[Tensor]:
        """Add the outputs to ``arguments``. Returns the tape with its checkpoints, and the log."""
        while (kept := self._attempt(arguments)) is None:
            self._segments = self._segments_for(self._ticks)
        return kept

    def _attempt(self, arguments: dict[Array, Tensor]) -> list[Tensor] | None:
        """None if there were more events than the log had room for. Their number is now known."""
        compiled, segments, values = self._compiled, self._segments, self._new_values()
        finals: dict[Array, Form] = {}
        for array in (each for each in self.outputs if each not in self._queues):
            shape = self._held_shape(array)
            shape = (shape[0], values.ticks, shape[2]) if array in self._at_events else shape
            if array.clock:
                arguments[array] = torch.empty(shape, dtype=self._dtype(array), device=self.device)
            else:
                finals[array] = shape, self._dtype(array)
        states, ends = self._with_states(0, finals)
        arguments |= ends
        tensors = [with_unit_stride(arguments[array]) for array in compiled.arguments[0]]
        for array in self._queues.values():
            place, start = self._resident(states, 0, array), boundary(array, "start")
            if place is not None and start in arguments:
                place.copy_(arguments[start])
        kept = states
        if self._wanted:
            kept = self._pool.take(
                "tape", segments.tape_bytes + segments.checkpoint_bytes, self.device
            )
        log, scrap = self._log(segments.log_capacity if self._wanted else 0), _NO_LOG
        launch = partial(self._launch, 0, tensors, states, kept)
        if len(segments) > 1:
            launch(scrap := self._log(0), (0, 0), begins=True)
        logged = []
        for number, segment in enumerate(segments):
            if len(segments) > 1:
                segments.checkpoint(kept, number).copy_(states)
            last = number == len(segments) - 1
            own, taped = log if last else scrap, last and bool(self._wanted)
            launch(own, segment, taped, len(segments) == 1, last, (values, arguments))
            logged.append(int(_counts(own).max()) if len(own) else 0)
        compiled.log_rate, self._most_logged = sum(logged) // max(self._ticks, 1), max(logged)
        self._holds_last = self._most_logged <= segments.log_capacity
        if not segments.can_hold(self._most_logged):
            compiled.log_rate = self._most_logged // segments.length + 1
            return None
        arguments |= values.in_order()
        for end, array in self._queues.items():
            if (place := self._resident(states, 0, array)) is not None:
                arguments[end] = place
        return [kept, log] if self._wanted else []

    def _log(self, capacity: int) -> Tensor:
        """For each trial a count of bytes, on a cache line of its own, and then the blocks."""
        if not (block := self._compiled.largest_block):
            return _NO_LOG
        size = (capacity + block) // 64 * 64 + 2 * _LOG_HEADER
        return self._pool.take("log", self._trials * size, self.device).view(self._trials, size)

    def backward(
        self,
        arguments: dict[Array, Tensor],
        kept: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        shapes: list[torch.Size],
    ) -> list[Tensor]:
        """Given the outputs' gradients, find those of the wanted arrays, which have ``shapes``."""
        compiled, segments, (tape, log) = self._compiled, self._segments, kept
        starts = {boundary(array, "start"): array for array in self._queues.values()}
        forms: dict[Array, Form] = {}
        for array, gradient in zip(self.outputs, gradients, strict=True):
            if array in self.varied and array not in self._queues:
                if gradient is None:
                    forms[gradient_of(array)] = (1, len(array)), self.real
                else:
                    arguments[gradient_of(array)] = gradient.to(self.real)
        for total, shape in zip(map(gradient_of, self._wanted), shapes, strict=True):
            copies = self._jobs[1].workers if total.role is Role.TOTAL else self._trials
            forms[total] = (copies, *shape[1:]), self._dtype(total)
        states, zeroed = self._with_states(1, forms)
        arguments |= zeroed
        for array, gradient in zip(self.outputs, gradients, strict=True):
            if (queue := self._queues.get(array)) is not None:
                for own, value in (queue, arguments.get(array)), (gradient_of(queue), gradient):
                    if value is not None and (place := self._resident(states, 1, own)) is not None:
                        place.copy_(value)
        sums = []
        for array in self._wanted:
            place = self._resident(states, 1, gradient_of(starts.get(array, array)))
            sums.append(zeroed[gradient_of(array)] if place is None else place)
        tensors = [with_unit_stride(arguments[array]) for array in compiled.arguments[1]]
        if len(segments) > 1:
            replay, like = self._replay_arguments(arguments), segments.checkpoint(tape, 0)
            replayed = self._pool.take("replay", like.numel(), self.device).view_as(like)
            if self._most_logged > segments.log_capacity:
                log = self._log(self._most_logged)
        for number, segment in reversed(list(enumerate(segments))):
            last = number == len(segments) - 1
            if not (last and self._holds_last):
                self._holds_last = False  # should there be a second backward pass
                replayed.copy_(segments.checkpoint(tape, number))
                self._launch(0, replay, replayed, tape, log, segment, True)
            self._launch(1, tensors, states, tape, log, segment, True, last, ends=number == 0)
        return [
            total if len(total) == shape[0] else total.sum(0, keepdim=True)
            for total, shape in zip(sums, shapes, strict=True)
        ]

    def _replay_arguments(self, arguments: dict[Array, Tensor]) -> list[Tensor]:
        """A recomputed segment writes its records over one scrap row, not over the user's."""
        return [
            torch.empty(
                self._trials,
                self._held_shape(array)[-1],
                dtype=self._dtype(array),
                device=self.device,
            )
            if array in self.outputs
            else with_unit_stride(arguments[array])
            for array in self._compiled.arguments[0]
        ]

    def _launch(
        self,
        direction: int,
        tensors: list[Tensor],
        states: Tensor,
        tape: Tensor,
        log: Tensor,
        segment: tuple[int, int],
        taped: bool = False,
        begins: bool = False,
        ends: bool = False,
        values: tuple[ValuesAtEvents, Mapping[Array, Tensor]] | None = None,
    ) -> None:
        """Run a segment. Unless it is ``taped``, every tick writes over one row of the tape."""
        budget = _WORK_PER_LAUNCH * self._compiled.target.speed
        safe = max(budget // (self._trials * self._compiled.work), 1)
        spans = paced(*segment, safe, values[0].ticks if values else self._ticks, bool(direction))
        start, finish = segment[::-1] if direction else segment
        if len(log) and not direction:
            _counts(log).zero_()
        for first, end in spans:
            job = replace(
                self._jobs[direction],
                begins=begins and start in (first, end),
                first_tick=first,
                end_tick=end,
                ends=ends and finish in (first, end),
                states=states.data_ptr(),
                tape=tape.data_ptr(),
                tape_first_tick=segment[0],
                tape_ticks=self._segments.length if taped else 1,
                log=log.data_ptr(),
                log_stride=log.shape[1],
                log_capacity=log.shape[1] - _LOG_HEADER - self._compiled.largest_block,
                first_rows=values[0].first_rows(values[1], first) if values else {},
            )
            self._launches[direction](job, tensors)
            if values:
                values[0].keep(values[1], first, end)


def _counts(log: Tensor) -> Tensor:
    return log.data[:, :8].view(torch.int64)
