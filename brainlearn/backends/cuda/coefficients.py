"""Work out a call's coefficients in one launch, and their gradients in another."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from brainlearn.backends.cuda.sharing import WARP
from brainlearn.backends.cuda.source import KernelCode
from brainlearn.backends.kernels import (
    C_TYPES,
    Body,
    Job,
    Level,
    Names,
    braced,
    with_unit_stride,
    zeros_together,
)
from brainlearn.ir import Array, DType, Reader, Role, Varies, refuse_second_derivative
from brainlearn.lowering import Coefficients, Kernel, Loop, Plan, gradient_given

# Takes a kernel's text, its one parameter, and how many threads could have something to do.
Start = Callable[[KernelCode, Any, int], None]


class _Loops:
    """Independent loops, whose elements all the threads of a grid share."""

    def __init__(self, loops: Sequence[Loop], real: torch.dtype, warps: int) -> None:
        kernel = Kernel(tuple(loops), (), ())
        names = Names(Plan(kernel, None, frozenset()), kernel, real.itemsize)
        self.arguments, self._size = kernel.arguments, max(loop.columns for loop in loops)
        lines = ["using namespace brainlearn;", "const Place<State, Tape> at{job};"]
        lines += [line for loop in loops for line in braced("", _over_the_grid(loop, names))]
        entry = 'extern "C" __global__ void run(const __grid_constant__ brainlearn::Job job)'
        text = [f"constexpr int WARPS = {warps};", *names.preamble("block.h"), "}"]
        self._code = KernelCode("\n".join([*text, *braced(entry, lines), ""]), warps * WARP)

    def __call__(self, start: Start, trials: int, tensors: dict[Array, Tensor]) -> None:
        used = [with_unit_stride(tensors[array]) for array in self.arguments]
        start(self._code, Job(trials=trials).with_arguments(used), self._size * trials)


def _over_the_grid(loop: Loop, names: Names) -> list[str]:
    body, stores, sums = Body(loop, names, vectorised=False), [], list[str]()
    each_trial = any(_varies_by_trial(each) for each in loop.arrays)
    for store in loop.stores:
        array, kind = store.array, C_TYPES[store.array.dtype]
        value, index = body.value(store.value, array.dtype), body.value(store.index, DType.INT)
        if store.adds and store.index.op == "constant" and not _varies_by_trial(array):
            stores.append(f"sum{len(sums)} += {value};")
            add = f"add_atomically({names.pointer(array)}, {index}, {kind}(sum));"
            sums.append(f"if (const double sum = warp_sum(sum{len(sums)}); !lane()) {add}")
        elif store.adds:
            stores.append(f"add_atomically({body.pointer(array)}, {index}, {value});")
        else:  # a shared array is constant to every other kernel
            stores.append(f"store(({kind}*){body.pointer(array)}, {index}, {value});")
    count = f"{'job.trials' if each_trial else 'Long(1)'} * {loop.columns}"
    place = f"const int trial = place / {loop.columns}, element = place % {loop.columns};"
    statements = [place, *(line for level in Level for line in body.opening[level]), *stores]
    header = f"for (Long place = thread_in_grid(); place < {count}; place += threads_in_grid())"
    opening = [f"double sum{number} = 0;" for number in range(len(sums))]
    return [*opening, "const int trial = 0;", *braced(header, statements), *sums]


def _varies_by_trial(array: Array) -> bool:
    return (array.of or array).role is Role.TRIAL


class _Pair:
    """The two kernels for some coefficients, given which of their sources want a gradient."""

    def __init__(
        self, found: Coefficients, wanted: list[Array], real: torch.dtype, warps: int
    ) -> None:
        self.values, self.given, self.wanted = found.values, found.given, wanted
        self.forward, self.real = _Loops(found.forward(), real, warps), real
        self.undoing, self._warps = found.backward(wanted), warps

    @cached_property
    def backward(self) -> _Loops:
        return _Loops([*self.undoing.values()], self.real, self._warps)


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _Pair, start: Start, *given: Tensor) -> tuple[Tensor, ...]:
        tensors, trials = dict(zip(pair.given, given, strict=True)), max(map(len, given))
        forms = {
            array: (
                (trials if Varies.TRIAL in value.varies else 1, len(array)),
                array.dtype.in_torch(pair.real),
            )
            for array, value in pair.values.items()
        }
        results = zeros_together(forms, given[0].device)
        pair.forward(start, trials, tensors | results)
        ctx.mark_non_differentiable(*(v for k, v in results.items() if k not in pair.undoing))
        ctx.set_materialize_grads(False)
        if pair.undoing:
            ctx.kept = [array for array in pair.backward.arguments if array in tensors]
            ctx.save_for_backward(*(tensors[array] for array in ctx.kept))
            ctx.pair, ctx.start, ctx.trials = pair, start, trials
            ctx.forms = {each: (tensors[each].shape, tensors[each].dtype) for each in pair.wanted}
            ctx.own_forms, ctx.device = forms, given[0].device
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        pair: _Pair = ctx.pair
        known = {k: v for k, v in zip(pair.values, gradients, strict=True) if v is not None}
        unused = {array: ctx.own_forms[array] for array in pair.undoing if array not in known}
        found = zeros_together(ctx.forms | unused, ctx.device)
        tensors = {gradient_given(array): each for array, each in (found | known).items()}
        tensors |= zip(ctx.kept, ctx.saved_tensors, strict=True)
        pair.backward(ctx.start, ctx.trials, tensors)
        return None, None, *map(found.get, pair.given)


class Fetcher:
    """Keeps the kernels of one back end."""

    def __init__(self, start: Start, real: torch.dtype, warps: int) -> None:
        self._start, self._real, self._warps = start, real, warps
        self._found: dict[object, Coefficients] = {}
        self._pairs: dict[object, _Pair] = {}

    def __call__(self, read: Reader, arrays: Sequence[Array]) -> None:
        def opened(array: Array) -> Array | None:
            array = read.resolved(array)
            unknown = array.definition and array not in read.known and read.is_live(array)
            return array if unknown else None

        # Results may ask for a trained value later, when its parameter has moved.
        trained = (each for each in read.formulas.values() if each.dtype is DType.REAL)
        if not (due := tuple(dict.fromkeys(filter(None, map(opened, [*arrays, *trained]))))):
            return
        key = due, frozenset(read.known), frozenset(read.formulas)
        if key not in self._found:
            self._found[key] = Coefficients.of(due, opened)
        if not (found := self._found[key]).values:
            return
        given = {array: read(array) for array in found.given}
        wanted = [k for k, each in given.items() if each.requires_grad and torch.is_grad_enabled()]
        if (pair := self._pairs.get((key, *wanted))) is None:
            pair = self._pairs[key, *wanted] = _Pair(found, wanted, self._real, self._warps)
        results = _Evaluate.apply(pair, self._start, *given.values())
        read.known |= zip(found.values, results, strict=True)
