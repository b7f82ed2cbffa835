"""Run kernels on the CPU, on as many threads as torch uses."""

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brainlearn import host
from brainlearn.backends.call import not_spikes, seem_finite
from brainlearn.backends.cpu.build import (
    compiler_command,
    flags_for_loops,
    library,
    toolchain,
)
from brainlearn.backends.cpu.source import cpp_source
from brainlearn.backends.kernels import Job, Launch, Names, flag_words
from brainlearn.ir import Array, Reader
from brainlearn.lowering import Kernel

_FIRST_CACHE_BYTES = 32 * 1024
_LARGEST_TILE = 16
# In lines. The compiler's time grows faster than a loop's length.
_LARGE_LOOP = 1000
# With less to do in a tick, a thread would spend more time at barriers than it saves.
WORK_PER_MEMBER = 40_000


@cache
def _torch_runtime() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


@cache
def _torch_threads() -> Any:
    """OpenMP's fork and join in torch's own runtime, or None if torch was built without one.

    Its threads spin for a while after each torch operation, so threads of ours would fight them.
    """
    return getattr(_torch_runtime(), "GOMP_parallel", None)


def _in_parallel(function: Any, fields: np.ndarray, threads: int) -> None:
    address = ctypes.c_void_p(fields.ctypes.data)
    if threads == 1:
        function(address)
    elif fork := _torch_threads():
        fork(function, address, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(function, [address] * threads))


class _Teams:
    """Once a team has found its cores taken, launches do without teams for a while."""

    RESPITE = 0.5  # seconds
    next_try = 0.0

    @classmethod
    def launch(cls, function: Any, job: Job, tensors: list[Tensor]) -> None:
        lines = torch.zeros(job.workers, 8, dtype=torch.int64, device="cpu")
        alone = time.monotonic() < cls.next_try
        fields = replace(job, alone=alone, barriers=lines.data_ptr()).with_arguments(tensors)
        _in_parallel(function, fields, job.trials if alone else job.workers)
        if lines[:, 1].any():
            cls.next_try = time.monotonic() + cls.RESPITE


def _launch(function: Any, job: Job, tensors: list[Tensor]) -> None:
    if job.members > 1:
        _Teams.launch(function, job, tensors)
    else:
        threads = min(job.workers, torch.get_num_threads())
        _in_parallel(function, job.with_arguments(tensors), threads)


def _threads_for_teams() -> int:
    """A team's members wait for each other, so each must be sure of a thread and a core."""
    threads = min(torch.get_num_threads(), host.usable_cores())
    if not _torch_threads():
        return threads
    runtime = _torch_runtime()
    return 1 if runtime.omp_get_dynamic() else min(threads, runtime.omp_get_thread_limit())


def _longest_function(source: str) -> int:
    return max(function.count("\n") for function in source.split("\n\n"))


def _packer(real: str) -> ctypes.CDLL:
    head = f"typedef {real} real;\nconstexpr int ARGUMENTS = 0;\nconstexpr bool BACKWARD = false;"
    return library(f'{head}\n#include "pack.h"\n')


class Cpu:
    name, speed = "cpp", 1
    seem_finite = staticmethod(seem_finite)

    def __init__(self) -> None:
        toolchain(compiler_command())  # raises now if there is no working compiler
        self._packer = cache(_packer)
        host.keep_freed_memory()

    def compile(self, kernels: list[tuple[Kernel, Names]], members: Sequence[int]) -> list[Launch]:
        def build(kernel: Kernel, names: Names, size: int) -> Launch:
            contraction = f"-ffp-contract={'off' if names.in_order else 'fast'}"
            source = cpp_source(kernel, names, team=size > 1)
            flags = flags_for_loops(large=_longest_function(source) > _LARGE_LOOP)
            return partial(_launch, library(source, contraction, *flags).run)

        with ThreadPoolExecutor(host.usable_cores()) as pool:
            return list(pool.map(build, *zip(*kernels, strict=True), members))

    def divide(
        self, trials: int, state_bytes: int, has_products: bool, work: list[int]
    ) -> list[Job]:
        threads = torch.get_num_threads()
        spare = _threads_for_teams() // trials if 2 * trials <= threads else 1
        # A tile's trials hide each other's latency and share a product's weights, but also a cache.
        fitting = _LARGEST_TILE if has_products else _FIRST_CACHE_BYTES // state_bytes
        tile = min(max(fitting, 1), _LARGEST_TILE, -(-trials // threads))
        sizes = (max(min(each // WORK_PER_MEMBER, spare), 1) for each in work)
        return [Job(0, min(trials, threads) * size, tile, trials, members=size) for size in sizes]

    def checks(self) -> "Cpu":
        return self

    def fetch(self, read: Reader, arrays: Sequence[Array]) -> None:
        """Torch's own calls cost little here."""

    def pack(self, name: str, spikes: Tensor) -> Tensor:
        flags, faults = self._packed(spikes)
        if faults == 1 and spikes.is_sparse and not spikes.is_coalesced():
            flags, faults = self._packed(spikes.coalesce())
        if faults == 2:
            raise IndexError(f"the sparse spikes for '{name}' have indices outside their shape")
        if faults:
            raise not_spikes(name)
        return flags

    def _packed(self, spikes: Tensor) -> tuple[Tensor, int]:
        values = spikes._values() if spikes.is_sparse else spikes
        as_bytes = not spikes.is_sparse and values.dtype in (torch.bool, torch.uint8)
        if not as_bytes and values.dtype is not torch.float64:
            values = values.float()
        packer = self._packer("double" if values.dtype is torch.float64 else "float")
        shape = (*spikes.shape[:2], flag_words(spikes.shape[2]))
        if spikes.is_sparse:
            values, places = values.contiguous(), spikes._indices().contiguous()
            if len(places) != 3:
                return self._packed(spikes.to_dense())
            flags = spikes._indices().new_zeros(shape)
            function, workers, tail = packer.pack_sparse, 1, [0, 0, places.data_ptr(), len(values)]
        else:
            values = values if values.stride(2) == 1 else values.contiguous()
            flags = values.new_empty(shape, dtype=torch.int64)
            function = packer.pack_bytes if as_bytes else packer.pack_reals
            workers, tail = torch.get_num_threads(), [*values.stride()[:2], 0, 0]
        fields = np.array(
            [0, workers, 0, flags.data_ptr(), values.data_ptr(), *spikes.shape, *tail]
        )
        _in_parallel(function, fields, workers)
        return flags, int(fields[2])

    def free_bytes(self) -> int:
        return host.free_bytes()
