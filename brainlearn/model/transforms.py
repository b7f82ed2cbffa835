"""A call of a mirror under ``torch.func``'s transforms, or in forward mode.

Those need a pure function of tensors that knows its own derivatives and how to be batched. So the
whole call becomes one. It keeps no tape: a derivative runs the call again, on the same noise.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from brainlearn.backends import Outcome
from brainlearn.ir import Name
from brainlearn.model.engine import Arguments, Engine
from brainlearn.model.inputs import check_values, noise_keys
from brainlearn.model.results import Result
from brainlearn.model.torch_modes import own_modes, transforms_are_active

Tensors = Sequence[Tensor]
Vectors = Sequence[Tensor | None]  # None stands for zeros
Form = tuple[torch.Size, torch.dtype]
_DTYPES = torch.float32, torch.float64


def run_transformable(
    engine: Engine, arguments: Arguments, seed: Any, in_float64: Callable[[], Engine]
) -> Result:
    # Results are read later, when a parameter may have moved.
    raws = {} if transforms_are_active() else engine.raws()
    values = [supply(engine.dtype) for k, supply in enumerate(arguments.values) if k not in raws]
    given = *values, *arguments.tensors, *arguments.carried.values()
    if transforms_are_active() or any(unpack_dual(each).tangent is not None for each in given):
        call = _PureCall(engine, arguments, in_float64, seed if arguments.keys is None else None)
        outcome = call.outcome_of(_Call.apply(call, *call.leaves()))
        return engine.result(arguments, outcome, seed)
    outcome, made = engine.run(replace(arguments, raws=raws), in_float64)
    return engine.result(arguments, outcome, seed, made)


@dataclass(frozen=True)
class _PureCall:
    """Its leaves are a seed, each trained value in both dtypes, the inputs and the carried state.

    With a ``seed``, the arguments have no keys yet. They hold ``copies`` of the same trials.
    """

    engine: Engine
    arguments: Arguments
    in_float64: Callable[[], Engine]
    seed: Tensor | None
    copies: int = 1

    @property
    def shared(self) -> int:
        """How many leaves come before those that have a row for each trial."""
        return 1 + len(_DTYPES) * len(self.arguments.values)

    def leaves(self) -> list[Tensor]:
        values = (supply(dtype) for supply in self.arguments.values for dtype in _DTYPES)
        seed = torch.zeros((), dtype=torch.int64) if self.seed is None else self.seed
        return [seed, *values, *self.arguments.tensors, *self.arguments.carried.values()]

    def _arguments(self, leaves: Tensors) -> Arguments:
        rest, own = iter(leaves[1:]), self.arguments
        keys = own.keys if self.seed is None else noise_keys(leaves[0], own.trials)
        keys = None if keys is None else np.tile(keys, (self.copies, 1))
        values = [{dtype: next(rest) for dtype in _DTYPES}.__getitem__ for _ in own.values]
        tensors, carried = [next(rest) for _ in own.tensors], {k: next(rest) for k in own.carried}
        return Arguments(values, tensors, carried, own.schedule, self.copies * own.trials, keys)

    def outcome_of(self, results: Tensors) -> Outcome:
        rest = iter(results)
        final, records, queues = ({k: next(rest) for k in names} for names in self.engine.outputs)
        events = {name: partial(_events, record) for name, record in records.items()}
        return Outcome(final, _as_functions(records), {**events}, queues=_as_functions(queues))

    def __call__(self, leaves: Tensors) -> tuple[Tensor, ...]:
        arguments, (final, records, queues) = self._arguments(leaves), self.engine.outputs
        check_values(self.engine.program.inputs, arguments.tensors)
        with own_modes(self.engine.device):
            outcome, _ = self.engine.run(arguments, self.in_float64)
            results = [outcome.final[name] for name in final]
            results += [outcome.records[name]() for name in records]
            results += [outcome.queues[name]() for name in queues]
            # Forward mode cannot give a view a tangent of another layout.
            return tuple(each.clone(memory_format=torch.contiguous_format) for each in results)

    def pull_back(
        self, wanted: Sequence[bool], leaves: Tensors, gradients: Sequence[Vectors]
    ) -> Iterable[Tensors]:
        """For each set of the results' gradients, those of the wanted leaves."""
        leaves = [x.detach().requires_grad_(want) for x, want in zip(leaves, wanted, strict=True)]
        sources = [leaf for leaf in leaves if leaf.requires_grad]
        with torch.enable_grad():
            results = self(leaves)
        for own in gradients:
            pairs = zip(results, own, strict=True)
            ends = [(end, given) for end, given in pairs if end.requires_grad and given is not None]
            if not ends:
                yield [*map(torch.zeros_like, sources)]
                continue
            outputs, seeds = zip(*ends, strict=True)
            yield torch.autograd.grad(outputs, sources, seeds, True, materialize_grads=True)

    def push_forward(
        self, forms: Sequence[Form], leaves: Tensors, tangents: Sequence[Vectors]
    ) -> Iterable[Tensors]:
        """For each set of the leaves' tangents, those of the results, which have ``forms``."""
        engine, arguments = self.engine, self._arguments(leaves)
        filling: list[tuple[Name, ...]] = [()]  # the arrays of each leaf
        filling += [each.selection.arrays for each in engine.trained for _ in _DTYPES]
        filling += [each.selection.arrays for each in engine.program.inputs]
        filling += [(name,) for name in arguments.carried]
        outputs = [name for section in engine.outputs for name in section]
        for own in tangents:
            given = list(zip(leaves, own, filling, strict=True))
            moved = (name for _, way, names in given if way is not None for name in names)
            ways = [torch.zeros_like(leaf) if way is None else way for leaf, way, _ in given]
            with own_modes(engine.device):
                found = engine.tangents(arguments, self._arguments(ways), frozenset(moved))
            nothing = torch.zeros((), device=engine.device)
            yield [
                found.get(name, nothing).to(dtype).expand(shape)
                for name, (shape, dtype) in zip(outputs, forms, strict=True)
            ]


def _events(record: Tensor) -> Tensor:
    while torch._C._functorch.is_gradtrackingtensor(record):
        record = torch._C._functorch.get_unwrapped(record)
    if torch._C._functorch.is_batchedtensor(record):
        raise NotImplementedError("vmap cannot stack lists of events: use out[monitor].spikes")
    return record.nonzero()


def _as_functions(values: dict[Name, Tensor]) -> dict[Name, Callable[[], Tensor]]:
    return {name: partial(values.__getitem__, name) for name in values}


def _one_by_one(
    apply: Callable[..., Tensors], count: int, axes: Sequence[int | None], tensors: Vectors
) -> tuple[tuple[Tensor, ...], int]:
    """The rule of ``vmap`` that serves anything."""
    pairs = list(zip(tensors, axes, strict=True))
    results = (
        apply(*(x if x is None or axis is None else x.select(axis, k) for x, axis in pairs))
        for k in range(count)
    )
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


def _merged(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    """With the axis of ``vmap``, or else copies, in front of the first and made one with it."""
    return torch.cat([tensor] * count) if axis is None else tensor.movedim(axis, 0).flatten(0, 1)


def _apart(tensors: Tensors, count: int) -> tuple[tuple[Tensor, ...], int]:
    return tuple(each.unflatten(0, (count, -1)) for each in tensors), 0


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(call: _PureCall, *leaves: Tensor) -> tuple[Tensor, ...]:
        return call([leaf.detach() for leaf in leaves])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, ctx.forms = inputs[0], [(each.shape, each.dtype) for each in output]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        found = iter(_derivative(partial(ctx.call.pull_back, wanted), ctx.saved_tensors, gradients))
        return None, *(next(found) if each else None for each in wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        push = partial(ctx.call.push_forward, ctx.forms)
        found = _derivative(push, ctx.saved_tensors, tangents)
        return tuple(each if each.is_floating_point() else None for each in found)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], call: _PureCall, *leaves: Tensor) -> Any:
        count, axes, shared = info.batch_size, axes[1:], call.shared
        if any(axis is not None for axis in axes[:shared]):
            return _one_by_one(partial(_Call.apply, call), count, axes, leaves)
        rows = (_merged(*pair, count) for pair in zip(leaves[shared:], axes[shared:], strict=True))
        return _apart(
            _Call.apply(replace(call, copies=count * call.copies), *leaves[:shared], *rows), count
        )


LinearMap = Callable[[Tensors, Sequence[Vectors]], Iterable[Tensors]]


def _derivative(linear: LinearMap, leaves: Tensors, vectors: Vectors) -> list[Tensor]:
    stacks = (None if each is None else each[None] for each in vectors)
    return [each[0] for each in _Derivative.apply(linear, len(leaves), 1, *leaves, *stacks)]


class _Derivative(torch.autograd.Function):
    """A linear map at some leaves, applied to ``height`` sets of vectors that come stacked."""

    @staticmethod
    def forward(linear: LinearMap, split: int, height: int, *tensors: Any) -> tuple[Tensor, ...]:
        leaves = [each.detach() for each in tensors[:split]]
        sets = [[x if x is None else x[k] for x in tensors[split:]] for k in range(height)]
        return tuple(map(torch.stack, zip(*linear(leaves, sets), strict=True)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to keep for a derivative that is refused."""

    @staticmethod
    def backward(ctx: Any, *vectors: Any) -> NoReturn:
        raise NotImplementedError("a mirror has no second derivative")

    jvp = backward

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], linear: LinearMap, split: int, height: int, *tensors: Any
    ) -> Any:
        count, axes = info.batch_size, axes[3:]
        if any(axis is not None for axis in axes[:split]):
            apply = partial(_Derivative.apply, linear, split, height)
            return _one_by_one(apply, count, axes, tensors)
        pairs = zip(tensors[split:], axes[split:], strict=True)
        stacks = (x if x is None else _merged(x, axis, count) for x, axis in pairs)
        results = _Derivative.apply(linear, split, count * height, *tensors[:split], *stacks)
        return _apart(results, count)
