"""Run kernels on an NVIDIA GPU, a block of threads for each trial."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends.call import not_spikes
from brainlearn.backends.cuda_driver import Function, Gpu
from brainlearn.backends.cuda_sharing import WARP
from brainlearn.backends.cuda_source import Source, cuda_source
from brainlearn.backends.cuda_stages import ROW_OF_TICK, Bridge, in_stages
from brainlearn.backends.launch import Job, Launch
from brainlearn.backends.render import Names, flag_words
from brainlearn.host import usable_cores
from brainlearn.program.loops import Product
from brainlearn.program.plan import Kernel, Plan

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
def _loaded(gpu: Gpu, source: Source, exact: bool = False) -> Function:
    """Code stays on the GPU until the process ends, so equal kernels share one copy."""
    return gpu.load(source, exact)


class _Launcher:
    """Runs a kernel, whose stages are ``functions`` that take the arguments of ``whole``."""

    def __init__(
        self,
        kernel: Kernel,
        whole: Kernel,
        functions: list[Function],
        bridges: list[Bridge],
        far_bytes: int,
        real: torch.dtype,
    ) -> None:
        self._given, self._taken = kernel.arguments, whole.arguments
        self._matrices = [step.matrix for step in whole.tick if isinstance(step, Product)]
        self._functions, self._bridges = functions, bridges
        self._far_bytes, self._real = far_bytes, real

    def __call__(self, job: Job, tensors: list[Tensor]) -> None:
        arguments, device = dict(zip(self._given, tensors, strict=True)), tensors[0].device
        for matrix in self._matrices:
            if arguments[matrix].data_ptr() % _WIDEST_READ:
                arguments[matrix] = arguments[matrix].clone()
        ticks = job.end_tick - job.first_tick
        if self._bridges:
            rows = torch.arange(-job.first_tick, ticks, dtype=torch.int32, device=device)
            arguments[ROW_OF_TICK] = rows
        for bridge in self._bridges:
            shape = job.trials, ticks, len(bridge.input)
            arguments[bridge.input] = torch.empty(shape, dtype=self._real, device=device)
        scratch = torch.empty(job.trials * self._far_bytes, dtype=torch.uint8, device=device)
        for function, onward in zip(self._functions, [*self._bridges, None], strict=True):
            # Only the last stage ends the run. Each of the others hands its state on.
            own = replace(job, ends=job.ends and not onward)
            used = [arguments.get(array, scratch) for array in self._taken]
            function(job.trials, own.with_arguments([*used, scratch]))
            if onward:
                onward.cross(arguments)


class Cuda:
    name = "cuda"

    def __init__(self, real: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._gpu = real, device, _gpu(device)

    def compile(self, kernels: list[tuple[Kernel, Names]]) -> list[Launch]:
        plan = Plan(kernels[0][0], None, frozenset())
        with ThreadPoolExecutor(usable_cores()) as pool:
            built = [self._build(plan, kernel, pool) for kernel, _ in kernels]
        return [finish() for finish in built]

    def _build(self, plan: Plan, kernel: Kernel, pool: Executor) -> Callable[[], Launch]:
        parts = in_stages(kernel)
        stages = [part for part in parts if isinstance(part, Kernel)]
        # The stages share one layout of the state, and one list of arguments.
        whole = replace(kernel, tick=tuple(step for stage in stages for step in stage.tick))
        names = Names(plan, whole, self._dtype.itemsize)
        # A fused multiply-add rounds once where Brian2's abstract code rounds twice.
        exact = self._dtype is torch.float64 and not kernel.backward
        sources = [cuda_source(s, names, _C_TYPES[self._dtype], self._gpu.limits) for s in stages]
        functions = pool.map(lambda source: _loaded(self._gpu, source, exact), sources)
        bridges = [part for part in parts if isinstance(part, Bridge)]
        far_bytes = max(source.far_bytes for source in sources)
        return lambda: _Launcher(kernel, whole, [*functions], bridges, far_bytes, self._dtype)

    def divide(self, trials: int, state_bytes: int, has_products: bool) -> tuple[int, int]:
        return 1, 1  # all blocks add to one copy of each total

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
        text = f'typedef {_C_TYPES[values.dtype]} Value;\n#include "cuda_pack.h"\n'
        source = Source(text, self._gpu.limits.warps * WARP)
        addresses = (tensor.data_ptr() for tensor in (faults, flags, values))
        fields = np.array([*addresses, trials, steps, neurons, 2 * words, *tail], dtype=np.int64)
        blocks = min(-(-threads // source.threads), _MOST_PACKING_BLOCKS)
        _loaded(self._gpu, source)(blocks, fields)
        return flags, int(faults)

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()
