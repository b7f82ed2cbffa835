"""Pick the back end for a device."""

import warnings
from functools import cache

from brainlearn.backends.call import Backend
from brainlearn.backends.cpu import Cpu
from brainlearn.backends.cuda import Cuda
from brainlearn.backends.interpreter import Interpreter
from brainlearn.backends.kernels import CompilerError, KernelBackend, Target
from brainlearn.ir import Constants, Program

BACKENDS = ("auto", "torch", "cpp", "cuda")
_DEVICES = {"cpp": "cpu", "cuda": "cuda"}
_FASTEST = {device: name for name, device in _DEVICES.items()}


def make_backend(
    name: str, program: Program, constants: Constants, changing: frozenset[str]
) -> Backend:
    """``changing`` names the constants that are trained or inputs, and so differ between calls."""
    real, device = constants.real, constants.device
    chosen = name if name != "auto" else _FASTEST.get(device.type, "torch")
    if chosen == "torch":
        return Interpreter(program, constants, changing)
    if device.type != _DEVICES[chosen]:
        raise ValueError(
            f"backend='{name}' cannot run a model that is on {device}: move it with "
            f"model.to('{_DEVICES[chosen]}')"
        )
    try:
        target: Target = Cpu() if chosen == "cpp" else Cuda(real, device)
        return KernelBackend(program, constants, changing, target)
    except CompilerError as error:
        if name != "auto":
            raise
        _warn_once(f"brainlearn is using its much slower torch interpreter, because {error}")
        return Interpreter(program, constants, changing)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
