"""The processes of a run under ``torchrun``. Without it there is one."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed


def join(device: torch.device) -> tuple[int, int]:
    """Meet the other processes. Returns this one's rank, and their number."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    return (distributed.get_rank(), distributed.get_world_size()) if _several() else (0, 1)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _several() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def gather[T](value: T) -> list[T]:
    """Every process's value, in order of rank."""
    if not _several():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def on_first[T](work: Callable[[], T]) -> T:
    """Let the first process do something, and give all of them its result."""
    return gather(None if _several() and distributed.get_rank() else work())[0]  # type: ignore[return-value]
