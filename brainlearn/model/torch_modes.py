"""Keep the modes that a user has put torch in away from a mirror's own work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from importlib import import_module
from types import FunctionType
from typing import Any, cast

import torch
from brian2 import Quantity, Unit
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.forward_ad import unpack_dual

from brainlearn.host import on_host


@contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Inference mode would spoil tensors that later calls reuse, and autocast the precision."""
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), ExitStack() as stack:
        stack.enter_context(on_host())
        if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def transforms_are_active() -> bool:
    """Whether this runs inside one of ``torch.func``'s transforms."""
    return torch._C._are_functorch_transforms_active()


def is_differentiated(tensor: Tensor) -> bool:
    """``requires_grad`` is false in forward mode, and for what ``vmap`` has wrapped."""
    backward = tensor.requires_grad and torch.is_grad_enabled()
    return backward or transforms_are_active() or unpack_dual(tensor).tangent is not None


def outside_transforms() -> AbstractContextManager[Any]:
    """Inside one, even a new tensor is a wrapper that has no memory and must not outlive it."""
    return temporarily_clear_interpreter_stack() if transforms_are_active() else nullcontext()


def untraced[Function: Callable[..., Any]](function: Function) -> Function:
    """As ``torch.compiler.disable``, which would import the compiler whether it is used or not."""

    @torch._disable_dynamo
    def hidden(*args: Any, **options: Any) -> Any:
        _hide_package()
        return function(*args, **options)

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        in_use = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (hidden if in_use else function)(*args, **options)

    return cast(Function, call)


@cache
def _hide_package() -> None:
    """Results are made when they are read, and the backward pass is entered from torch."""
    for package in "brainlearn", "brian2":
        import_module("torch._dynamo.trace_rules").add(package)


@cache
def hide_quantities() -> None:
    """The compiler crashes on making one, as in ``duration=20*ms``, before a mirror is called."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in *vars(Quantity).values(), *vars(Unit).values(), Quantity.__new__:
        if isinstance(method, FunctionType):
            frames.set_code_exec_strategy(method.__code__, skip)
