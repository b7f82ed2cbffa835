"""Run a Program step by step with torch operations. Autograd gives its gradients."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from brainlearn import host
from brainlearn.backends.call import Call, Outcome, not_spikes
from brainlearn.backends.kernels import refuse_if_too_large
from brainlearn.gradients import fixed_weight
from brainlearn.ir import (
    TRUE,
    Array,
    Constants,
    DType,
    Evaluator,
    Expr,
    Name,
    Operation,
    Program,
    Role,
    Store,
    Varies,
    Verifier,
    extent_of,
    place_and_shift,
    start_of,
    tick_array,
)
from brainlearn.lowering import is_resident

# Past this many synapses, autograd's copy of every trial's events at every synapse is too large.
_MANY_SYNAPSES = 4096
_MOST_PLACES_PER_SYNAPSE = 64


class Interpreter:
    """Works on any device, needs no compiler, and is the oracle for the generated kernels."""

    name = "torch"

    def __init__(self, program: Program, constants: Constants, changing: frozenset[str]) -> None:
        Verifier(program, constants, changing).operations(program.operations)
        self._program = program

    def run(self, call: Call) -> Outcome:
        if call.device.type == "cpu":  # elsewhere torch's own error comes in good time
            refuse_if_too_large(self._needs(call), host.free_bytes)
        run = _Run(self._program, call)
        operations = [_ReadyOperation(operation, run) for operation in self._program.operations]
        for run.tick in range(len(call.schedule)):
            for operation in operations:
                if operation.due[run.tick]:
                    operation()
        final = {name: value.expand(call.trials, -1) for name, value in run.state.items()}
        records = {array.name: partial(run.record, array) for array in run.rows}
        queues = (array.name for array in self._program.state if is_resident(array))
        return Outcome(final, {**records}, queues={k: final.pop(k).clone for k in queues})

    def _needs(self, call: Call) -> dict[str, int]:
        """Without what autograd keeps. A record is held row by row, and then stacked."""

        def size(arrays: Iterable[Array]) -> int:
            return call.trials * sum(
                len(array)
                * (len(call.schedule.steps[array.clock]) if array.clock else 1)
                * call.real.itemsize
                for array in arrays
                if array.dtype is not DType.EVENT
            )

        return {
            "the state": 2 * size(self._program.state),
            "results": 2 * size(self._program.records),
        }


class _Run:
    """The arrays of one call."""

    def __init__(self, program: Program, call: Call) -> None:
        self.call, self.tick = call, 0
        self.state = {
            array.name: call.start[array.name].clone()
            if array.name in call.start
            else torch.zeros(1, len(array), dtype=call.real, device=call.device)
            for array in program.state
        }
        self.rows: dict[Array, list[Tensor]] = {array: [] for array in program.records}
        self._tables: dict[str, Tensor] = {}
        self._trains = {name: self._steps_of(name, train) for name, train in call.trains.items()}

    def _steps_of(self, name: Name, train: Tensor) -> tuple[Tensor, ...]:
        train = train.to_dense()
        if train.dtype is not torch.bool and ((train != 0) & (train != 1)).any():
            raise not_spikes(name.owner)
        return train.unbind(1)

    def read(self, array: Array) -> Tensor:
        if array.role is Role.STATE:
            return self.state[array.name]
        dtype, tables = array.dtype.in_torch(self.call.real), self.call.schedule.tables
        if array.role is Role.SERIES:
            return self._trains[array.name][
                tables[tick_array(str(array.clock), "sample").name][self.tick]
            ].to(dtype)
        if array.role is not Role.TICK:
            return self.call.constant(array)
        if array.name not in self._tables:
            table = torch.as_tensor(tables[array.name], device=self.call.device)
            self._tables[array.name] = table.to(dtype)[:, None, None]
        return self._tables[array.name][self.tick]

    def write(self, store: Store, size: int, index: Tensor, value: Tensor, whole: bool) -> None:
        array = store.array
        value = value.to(array.dtype.in_torch(self.call.real)).expand(self.call.trials, size)
        if array.role is Role.SERIES:
            plain = array.dtype is DType.EVENT and not value.requires_grad
            self.rows[array].append(value.bool() if plain else value)
            return
        old = self.state[array.name].expand(self.call.trials, -1)
        if whole and size == len(array) and start_of(store.index) == 0:
            self.state[array.name] = old + value if store.adds else value
            return
        index = index.long().expand(self.call.trials, size)
        self.state[array.name] = (old.scatter_add if store.adds else old.scatter)(1, index, value)

    def record(self, array: Array) -> Tensor:
        dtype = array.dtype.in_torch(self.call.real)
        if not self.rows[array]:
            return torch.zeros(
                self.call.trials, 0, len(array), dtype=dtype, device=self.call.device
            )
        return torch.stack([row.to(dtype) for row in self.rows[array]], 1)


class _ReadyOperation:
    """One operation, ready to run at each tick of a call."""

    def __init__(self, operation: Operation, run: _Run) -> None:
        self._operation, self._run = operation, run
        self._evaluate = self._evaluator(operation.expressions)
        self.due = np.ones(len(run.call.schedule), dtype=bool)
        if operation.when is not TRUE:
            self.due = run.call.schedule.tables[operation.when.args[0].array.name]
        self._rounds = self._schedule_elements()
        self._matrices = self._as_matrices()

    def _evaluator(self, roots: list[Expr]) -> Evaluator:
        return Evaluator(roots, self._operation.size, self._run.call.real, self._run.call.device)

    def _per_element(self, expression: Expr) -> Tensor:
        return self._evaluator([expression])(self._run.read)[0][0].expand(self._operation.size)

    def _schedule_elements(self) -> list[Tensor | None]:
        """Sets of elements that can run together, in Brian2's order. None stands for all."""
        operation = self._operation
        order = torch.arange(operation.size, device=self._run.call.device)
        if operation.event is not None:
            order = torch.argsort(
                self._per_element(place_and_shift(operation.event)[0]), stable=True
            )
        if not operation.serial:
            return [None] if (order.diff() > 0).all() else [order[None].int()]
        written = {store.array for store in operation.stores}
        writes = dict.fromkeys(store.target for store in operation.stores)
        reads = [load for load in operation.reads if load.array in written and load not in writes]
        if not all(
            place.index.fixed and Varies.TRIAL not in place.index.varies
            for place in (*writes, *reads)
        ):
            return list(order.int()[:, None, None])
        # An element waits for all that write what it uses, or still read what it writes.
        tables = {place: self._per_element(place.index).tolist() for place in (*writes, *reads)}
        earliest: dict[tuple[Array, int], int] = {}
        last_read: dict[tuple[Array, int], int] = {}
        rounds: dict[int, list[int]] = {}
        for element in order.tolist():
            own, others = (
                [(place.array, tables[place][element]) for place in each]
                for each in (writes, reads)
            )
            turn = max(
                *(earliest.get(key, 0) for key in own + others),
                *(last_read.get(key, 0) for key in own),
            )
            earliest.update(dict.fromkeys(own, turn + 1))
            last_read.update({key: max(turn, last_read.get(key, 0)) for key in others})
            rounds.setdefault(turn, []).append(element)
        return [order.new_tensor([rounds[turn]], dtype=torch.int32) for turn in sorted(rounds)]

    def _as_matrices(self) -> list[tuple[Store, Tensor, Expr | None]] | None:
        """A large, dense pathway of fixed weights as (store, matrix, guard on the target)."""
        operation, matrices = self._operation, []
        if operation.event is None or operation.size < _MANY_SYNAPSES:
            return None
        sources = self._per_element(place_and_shift(operation.event)[0]).long()
        for store in operation.stores:
            found = fixed_weight(store, operation.event)
            shape = math.prod(extent_of(operation.event)), len(store.array)
            sparse = shape[0] * shape[1] > _MOST_PLACES_PER_SYNAPSE * operation.size
            if found is None or sparse or store.index.varies & Varies.TRIAL:
                return None
            weight, guard = found
            values = self._per_element(weight).to(self._run.call.real)
            places = sources, self._per_element(store.index).long()
            matrix = values.new_zeros(shape).index_put(places, values, accumulate=True)
            matrices.append((store, matrix, guard))
        return matrices

    def __call__(self) -> None:
        if self._matrices is None:
            self._apply_elementwise()
            return
        run, event = self._run, self._operation.event
        assert event is not None
        shift = int(self._per_element(place_and_shift(event)[1])[0])
        events = run.read(event.array).narrow(1, shift, math.prod(extent_of(event)))
        results: dict[Name, Tensor] = {}
        for store, matrix, guard in self._matrices:
            change = (events if store.value.op == "gate" else events.detach()) @ matrix
            if guard is not None:
                change = change.where(run.read(guard.array), 0)
            name = store.array.name
            results[name] = results.get(name, run.state[name]) + change
        if run.call.real is torch.float64:
            # A product adds in another order than Brian2, which can decide a tie at a threshold.
            with torch.no_grad():
                self._apply_elementwise()
            results = {
                name: run.state[name] + (new - new.detach()) for name, new in results.items()
            }
        run.state.update(results)

    def _apply_elementwise(self) -> None:
        for elements in self._rounds:
            size = self._operation.size if elements is None else elements.shape[1]
            values = iter(self._evaluate(self._run.read, elements))
            for store in self._operation.stores:
                self._run.write(store, size, next(values), next(values), elements is None)
