"""Compile CUDA source with NVRTC, and launch it on torch's current stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from brainlearn.backends.cuda.source import KernelCode, Limits
from brainlearn.backends.kernels import SHARED_HEADERS, CompilerError, cached

# Takes the number of blocks, and the bytes of the kernel's one parameter.
Function = Callable[[int, np.ndarray], None]

HEADERS = Path(__file__).parent / "include", SHARED_HEADERS
# More would leave each thread under 128 registers.
MOST_WARPS = 16
_OLDEST_ARCHITECTURE = 70


@cache
def _bindings(name: str) -> Any:
    major = (torch.version.cuda or "13").partition(".")[0]
    advice = f"Install it with \"pip install 'cuda-bindings[all]=={major}.*'\"."
    try:
        module = import_module(f"cuda.bindings.{name}")
        if name == "driver":
            advice = "It comes with NVIDIA's driver, not from pip: see whether nvidia-smi runs."
        _call(module.nvrtcVersion if name == "nvrtc" else module.cuDriverGetVersion)
    except (ImportError, RuntimeError) as error:
        raise CompilerError(
            f"NVIDIA's {name} library does not load ({str(error).strip()}). {advice}"
        ) from error
    return module


def _refuse_newer_compiler() -> None:
    """A driver runs the code of any NVRTC of its own major version, and of no later one."""
    compiler = _call(_bindings("nvrtc").nvrtcVersion)[0]
    if compiler > (driver := _call(_bindings("driver").cuDriverGetVersion) // 1000):
        raise CompilerError(
            f"NVRTC is that of CUDA {compiler}, and the driver runs only CUDA {driver}. Update "
            f"the driver, or run \"pip install 'cuda-bindings[all]=={driver}.*'\"."
        )


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if int(status):
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def _headers() -> dict[bytes, bytes]:
    paths = (path for folder in HEADERS for path in sorted(folder.iterdir()))
    return {path.name.encode(): path.read_bytes() for path in paths}


def cubin(text: str, architecture: int, exact: bool) -> bytes:
    """Machine code, from the cache if it is there. ``exact`` forbids fused multiply-adds."""
    nvrtc = _bindings("nvrtc")
    flags = ["-std=c++17", "-w", "-default-device", "--ftz=true", f"-arch=sm_{architecture}"]
    flags.append(f"--fmad={str(not exact).lower()}")
    key = repr([_call(nvrtc.nvrtcVersion), flags, _headers(), text])
    return cached(key, ".cubin", lambda: _compiled(text, flags))


def _compiled(text: str, flags: list[str]) -> bytes:
    nvrtc, headers = _bindings("nvrtc"), _headers()
    includes = len(headers), [*headers.values()], [*headers]
    program = _call(nvrtc.nvrtcCreateProgram, text.encode(), b"kernel.cu", *includes)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(str.encode, flags)])
        if int(status):
            log = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            said = log.rstrip(b"\0").decode(errors="replace")[:2000]
            raise CompilerError(f"NVRTC failed. Use the CPU, or backend='torch'. It said:\n{said}")
        code = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Gpu:
    """One of torch's CUDA devices."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._driver = device, _bindings("driver")
        _refuse_newer_compiler()
        major, minor = torch.cuda.get_device_capability(device)
        self._architecture = 10 * major + minor
        known = _call(_bindings("nvrtc").nvrtcGetSupportedArchs)
        if self._architecture < _OLDEST_ARCHITECTURE or self._architecture not in known:
            raise CompilerError(
                f"its kernels do not compile for compute capability {major}.{minor}"
            )
        handle = _call(self._driver.cuDeviceGet, device.index)
        self._context = _call(self._driver.cuDevicePrimaryCtxRetain, handle)
        attributes = self._driver.CUdevice_attribute
        shared = attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.limits = Limits(MOST_WARPS, _call(self._driver.cuDeviceGetAttribute, shared, handle))
        self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The calling thread may be autograd's, or have another device selected."""
        _call(self._driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(self._driver.cuCtxPopCurrent)

    def load(self, source: KernelCode, exact: bool) -> Function:
        driver, code = self._driver, cubin(source.text, self._architecture, exact)
        size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            module = _call(driver.cuModuleLoadData, code)
            function = _call(driver.cuModuleGetFunction, module, b"run")
            _call(driver.cuFuncSetAttribute, function, size, source.shared_bytes)

        def launch(blocks: int, fields: np.ndarray) -> None:
            stream = torch.cuda.current_stream(self._device).cuda_stream
            shape = blocks, 1, 1, source.threads, 1, 1, source.shared_bytes
            parameters = np.array([fields.ctypes.data], dtype=np.uint64)
            arguments = function, *shape, stream, parameters.ctypes.data
            with self._current():
                if source.crew == 1:
                    _call(driver.cuLaunchKernel, *arguments, 0)
                else:  # its blocks wait for each other, so all must run at once
                    _call(driver.cuLaunchCooperativeKernel, *arguments)

        return launch

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def free_bytes(self) -> int:
        idle = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return torch.cuda.mem_get_info(self._device)[0] + idle
