"""Run kernels on an NVIDIA GPU, a block of threads for each trial."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends.call import not_spikes
from brainlearn.backends.cuda.driver import Function, Gpu
from brainlearn.backends.cuda.sharing import WARP
from brainlearn.backends.cuda.source import KernelCode, cuda_source
from brainlearn.backends.kernels import Job, Launch, Names, flag_words
from brainlearn.host import usable_cores
from brainlearn.lowering import ROW_OF_TICK, Kernel, Plan, Product, ProductOfAllTicks, for_gpu

_C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
}
_WIDEST_READ = 16
_MOST_PACKING_BLOCKS = 4096
_NOT_A_SPIKE, _OUTSIDE = 1, 2


@cache
def _gpu(device: torch.device) -> Gpu:
    return Gpu(device)


@cache
def _loaded(gpu: Gpu, source: KernelCode, exact: bool = False) -> Function:
    """Code stays on the GPU until the process ends, so equal kernels share one copy."""
    return gpu.load(source, exact)


class _Launcher:
    """Runs a kernel, whose stages are ``functions`` that take the arguments of ``whole``."""

    def __init__(
        self,
        kernel: Kernel,
        whole: Kernel,
        functions: list[Function],
        between: list[ProductOfAllTicks],
        scratch_bytes: int,
        real: torch.dtype,
    ) -> None:
        self._given, self._taken = kernel.arguments, whole.arguments
        self._matrices = [loop.matrix for loop in whole.tick if isinstance(loop, Product)]
        self._functions, self._between = functions, between
        self._scratch_bytes, self._real = scratch_bytes, real

    def __call__(self, job: Job, tensors: list[Tensor]) -> None:
        arguments, device = dict(zip(self._given, tensors, strict=True)), tensors[0].device
        for matrix in self._matrices:
            if arguments[matrix].data_ptr() % _WIDEST_READ:
                arguments[matrix] = arguments[matrix].clone()
        ticks = job.end_tick - job.first_tick
        if self._between:
            rows = torch.arange(-job.first_tick, ticks, dtype=torch.int32, device=device)
            arguments[ROW_OF_TICK] = rows
        for product in self._between:
            shape = job.trials, ticks, len(product.input)
            arguments[product.input] = torch.empty(shape, dtype=self._real, device=device)
        scratch = torch.empty(job.trials * self._scratch_bytes, dtype=torch.uint8, device=device)
        for function, onward in zip(self._functions, [*self._between, None], strict=True):
            # Only the last stage ends the run. Each of the others hands its state on.
            own = replace(job, ends=job.ends and not onward)
            used = [arguments.get(array, scratch) for array in self._taken]
            function(job.trials, own.with_arguments([*used, scratch]))
            if onward:
                onward.run(arguments)


class Cuda:
    name = "cuda"

    def __init__(self, real: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._gpu = real, device, _gpu(device)

    def compile(self, kernels: list[tuple[Kernel, Names]], teams: Sequence[bool]) -> list[Launch]:
        plan = Plan(kernels[0][0], None, frozenset())
        with ThreadPoolExecutor(usable_cores()) as pool:
            built = [self._build(plan, kernel, pool) for kernel, _ in kernels]
        return [finish() for finish in built]

    def _build(self, plan: Plan, kernel: Kernel, pool: Executor) -> Callable[[], Launch]:
        parts = for_gpu(kernel)
        stages = [part for part in parts if isinstance(part, Kernel)]
        # The stages share one layout of the state, and one list of arguments.
        whole = replace(kernel, tick=tuple(loop for stage in stages for loop in stage.tick))
        names = Names(plan, whole, self._dtype.itemsize)
        sources = [cuda_source(stage, names, self._gpu.limits) for stage in stages]
        functions = pool.map(lambda source: _loaded(self._gpu, source, names.in_order), sources)
        between = [part for part in parts if isinstance(part, ProductOfAllTicks)]
        scratch_bytes = max(source.scratch_bytes for source in sources)
        return lambda: _Launcher(kernel, whole, [*functions], between, scratch_bytes, self._dtype)

    def divide(
        self, trials: int, state_bytes: int, has_products: bool, work: list[int]
    ) -> list[Job]:
        return [Job(trials=trials) for _ in work]  # all blocks add to one copy of each total

    def pack(self, name: str, spikes: Tensor) -> Tensor:
        if spikes.is_sparse and spikes.dense_dim():
            spikes = spikes.to_dense()
        flags, faults = self._packed(spikes)
        if faults & _OUTSIDE:
            raise IndexError(f"the sparse spikes for '{name}' have indices outside their shape")
        if faults and spikes.is_sparse and not spikes.is_coalesced():
            flags, faults = self._packed(spikes.coalesce())
        if faults:
            raise not_spikes(name)
        return flags

    def _packed(self, spikes: Tensor) -> tuple[Tensor, int]:
        values = spikes._values().contiguous() if spikes.is_sparse else spikes
        values = values if values.dtype in _C_TYPES else values.float()
        (trials, steps, neurons), words = spikes.shape, flag_words(spikes.shape[2])
        buffer = torch.zeros(trials * steps * words + 1, dtype=torch.int64, device=self._device)
        flags, faults = buffer[:-1].view(trials, steps, words), buffer[-1]
        if not values.numel():
            return flags, 0
        if spikes.is_sparse:
            places = spikes._indices().contiguous()
            threads, tail = len(values), [0, 0, 0, places.data_ptr(), len(values)]
        else:
            threads, tail = trials * steps * WARP, [*values.stride(), 0, 0]
        text = f'typedef {_C_TYPES[values.dtype]} Value;\n#include "pack.h"\n'
        source = KernelCode(text, self._gpu.limits.warps * WARP)
        addresses = (tensor.data_ptr() for tensor in (faults, flags, values))
        fields = np.array([*addresses, trials, steps, neurons, 2 * words, *tail], dtype=np.int64)
        blocks = min(-(-threads // source.threads), _MOST_PACKING_BLOCKS)
        _loaded(self._gpu, source)(blocks, fields)
        return flags, int(faults)

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()
