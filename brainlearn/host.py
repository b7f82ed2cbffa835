"""What this process may use of the machine, which a scheduler or a container may have limited."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit, the use, and the entry of memory.stat for caches that can go: in versions 2 and 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@contextmanager
def on_host() -> Iterator[None]:
    """Make tensors on the CPU unless told otherwise, whatever torch's default device is."""
    if torch.get_default_device().type == "cpu":  # a device context slows every call of torch
        yield
    else:
        with torch.device("cpu"):
            yield


def free_bytes() -> int:
    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available]
    for kind, use in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - getattr(used, use, 0))
    for folder in _cgroups("memory"):
        for limit_file, use_file, cache_entry in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or "max"
                left = int((folder / limit_file).read_text()) - int((folder / use_file).read_text())
                entries = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room.append(left + int(entries.get(cache_entry, 0)))
    return max(min(room), 0)


def usable_cores() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for folder in _cgroups("cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                counts += [math.ceil(quota / period)] * (quota > 0)
    return min(count or 1 for count in counts)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, whose limits hold too."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def keep_freed_memory() -> None:
    """Spare a loss on long records the fresh pages that it would take in every step.

    glibc hands back free memory beyond twice the largest block that it has freed, up to 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)  # torch's profiler would count a tensor as the model's
