"""Run kernels on an NVIDIA GPU, a block of threads or a crew of blocks for each trial."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends.cuda.checks import DeviceChecks
from brainlearn.backends.cuda.coefficients import Fetcher
from brainlearn.backends.cuda.driver import Function, Gpu
from brainlearn.backends.cuda.sharing import WARP
from brainlearn.backends.cuda.source import KernelCode, cuda_source
from brainlearn.backends.kernels import Job, Launch, Names, zeros_together
from brainlearn.host import usable_cores
from brainlearn.ir import Array, Reader
from brainlearn.lowering import (
    ROW_OF_TICK,
    Kernel,
    Plan,
    Product,
    ProductOfAllTicks,
    WeightGradient,
    for_gpu,
)

_WIDEST_READ = 16
_BLOCKS_PER_MULTIPROCESSOR = 4
# A crew has a block for each so many bytes of a trial's state. Its barriers are slow, and it does
# without shared memory, so a smaller one is for states that would not fit there anyway.
STATE_PER_BLOCK, _SMALLEST_GAINFUL_CREW = 4096, 16
_MOST_KEPT_BYTES = 2**30  # of what a launch keeps at each tick, for the products that follow it


@cache
def _gpu(device: torch.device) -> Gpu:
    return Gpu(device)


@cache
def _loaded(gpu: Gpu, source: KernelCode, exact: bool = False) -> Function:
    """Code stays on the GPU until the process ends, so equal kernels share one copy."""
    return gpu.load(source, exact)


def _start(gpu: Gpu, source: KernelCode, fields: np.ndarray, threads: int) -> None:
    """Launch a kernel whose threads stride over the whole grid."""
    blocks = min(-(-threads // source.threads), _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)
    _loaded(gpu, source, True)(max(blocks, 1), fields)


class _Launcher:
    """Runs a kernel as ``steps``: products, and functions that take the arguments of ``whole``."""

    def __init__(
        self,
        kernel: Kernel,
        whole: Kernel,
        steps: list[Function | ProductOfAllTicks | WeightGradient],
        scratch_bytes: int,
        real: torch.dtype,
    ) -> None:
        self._given, self._taken = kernel.arguments, whole.arguments
        self._matrices = [loop.matrix for loop in whole.tick if isinstance(loop, Product)]
        self._steps, self._last = steps, max(n for n, step in enumerate(steps) if callable(step))
        self._kept = [array for step in steps if not callable(step) for array in step.kept]
        self._scratch_bytes, self._real, self._counting = scratch_bytes, real, torch.zeros(0)

    def __call__(self, job: Job, tensors: list[Tensor]) -> None:
        arguments = dict(zip(self._given, tensors, strict=True))
        for matrix in self._matrices:
            if arguments[matrix].data_ptr() % _WIDEST_READ:
                arguments[matrix] = arguments[matrix].clone()
        per_tick = job.trials * sum(map(len, self._kept)) * self._real.itemsize
        most = max(_MOST_KEPT_BYTES // per_tick, 1) if per_tick else sys.maxsize
        # Only the backward pass keeps anything, so the parts go from the last tick down.
        ends = range(job.end_tick, job.first_tick, -most) or [job.end_tick]
        for end in ends:
            part = replace(job, first_tick=max(end - most, job.first_tick), end_tick=end)
            part.begins, part.ends = job.begins and end == ends[0], job.ends and end == ends[-1]
            self._run(part, dict(arguments))

    def _run(self, job: Job, arguments: dict[Array, Tensor]) -> None:
        scratch = next(iter(arguments.values()))  # any address will do if none is needed
        device, ticks = scratch.device, job.end_tick - job.first_tick
        if self._kept:
            if len(self._counting) < 2 * job.end_tick + 1:
                reach = job.end_tick
                self._counting = torch.arange(-reach, reach + 1, dtype=torch.int32, device=device)
            rows = self._counting[
                len(self._counting) // 2 - job.first_tick :
            ]  # 0 at the first tick
            forms = {array: ((job.trials, ticks, len(array)), self._real) for array in self._kept}
            arguments |= zeros_together(forms, device) | {ROW_OF_TICK: rows}
        if job.members > 1:
            barriers = torch.zeros(job.trials, WARP, dtype=torch.int32, device=device)
            job.barriers = barriers.data_ptr()
        if self._scratch_bytes:
            make = torch.zeros if job.members > 1 else torch.empty  # as mailboxes must start
            scratch = make(job.trials * self._scratch_bytes, dtype=torch.uint8, device=device)
        for number, step in enumerate(self._steps):
            if not callable(step):
                with torch.autocast(device.type, enabled=False):
                    step.run(arguments)
                continue
            # Only the last stage ends the run. Each of the others hands its state on.
            own = replace(job, ends=job.ends and number == self._last)
            used = [arguments.get(array, scratch) for array in self._taken]
            step(job.trials * job.members, own.with_arguments([*used, scratch]))


class Cuda:
    name, speed = "cuda", 32

    def __init__(self, real: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device, self._gpu = real, device, _gpu(device)
        self._start = partial(_start, self._gpu)
        self._fetch = Fetcher(self._start, real, self._gpu.limits.warps)
        self._alarm = torch.zeros((), dtype=torch.int64, device=device)

    def compile(self, kernels: list[tuple[Kernel, Names]], members: Sequence[int]) -> list[Launch]:
        plan = Plan(kernels[0][0], None, frozenset())
        with ThreadPoolExecutor(usable_cores()) as pool:
            built = [
                self._build(plan, kernel, crew, pool)
                for (kernel, _), crew in zip(kernels, members, strict=True)
            ]
        return [finish() for finish in built]

    def _build(self, plan: Plan, kernel: Kernel, crew: int, pool: Executor) -> Callable[[], Launch]:
        parts = for_gpu(kernel)
        stages = [part for part in parts if isinstance(part, Kernel)]
        # The stages share one layout of the state, and one list of arguments.
        whole = replace(kernel, tick=tuple(loop for stage in stages for loop in stage.tick))
        names = Names(plan, whole, self._dtype.itemsize)
        sources = [cuda_source(stage, names, self._gpu.limits, crew) for stage in stages]
        functions = pool.map(lambda source: _loaded(self._gpu, source, names.in_order), sources)
        scratch_bytes = max(source.scratch_bytes for source in sources)

        def finish() -> Launch:
            steps = [next(functions) if isinstance(part, Kernel) else part for part in parts]
            return _Launcher(kernel, whole, steps, scratch_bytes, self._dtype)

        return finish

    def divide(
        self, trials: int, state_bytes: int, has_products: bool, work: list[int]
    ) -> list[Job]:
        most = max(min(self._gpu.multiprocessors // trials, state_bytes // STATE_PER_BLOCK), 1)
        crew = 1 << most.bit_length() - 1  # since each size needs its own compilation
        if crew < _SMALLEST_GAINFUL_CREW and state_bytes <= self._gpu.limits.shared_bytes:
            crew = 1
        return [Job(trials=trials, members=crew) for _ in work]  # all add to one copy of a total

    def checks(self) -> DeviceChecks:
        threads = self._gpu.limits.warps * WARP
        return DeviceChecks(self._start, threads, self._alarm, self._gpu.is_capturing)

    def fetch(self, read: Reader, arrays: Sequence[Array]) -> None:
        self._fetch(read, arrays)

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()
