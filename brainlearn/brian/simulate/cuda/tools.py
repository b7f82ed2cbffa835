"""Find what ``cuda_standalone`` needs, and set brian2cuda up to use it."""

import os
import shutil
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from brian2 import BrianLogger, TimedArray, prefs


def check_cuda() -> None:
    missing = []
    if find_spec("brian2cuda") is None:
        missing.append("the cuda extra (pip install '.[cuda]' in brainlearn's checkout)")
    if not shutil.which(nvcc := _toolkit() / "bin" / "nvcc"):
        missing.append(f"nvcc (not in {nvcc.parent}: install the CUDA toolkit, or set CUDA_PATH)")
    elif complaint := _complaint_of(nvcc):
        missing.append(f"cuRAND or a compiler that {nvcc} accepts ({complaint})")
    if not capabilities():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        reason = "lists none" + f" that CUDA_VISIBLE_DEVICES={visible!r} shows" * (
            visible is not None
        )
        missing.append(f"an NVIDIA GPU (nvidia-smi {reason})")
    if missing:
        raise RuntimeError(f"cuda_standalone cannot run here. Missing: {'; '.join(missing)}.")


def _toolkit() -> Path:
    """The folder that brian2cuda will settle on."""
    if chosen := prefs.get("devices.cuda_standalone.cuda_backend.cuda_path"):
        return Path(chosen).expanduser()
    nvcc, usual = shutil.which("nvcc"), "/usr/local/cuda"
    folders = os.environ.get("CUDA_PATH"), nvcc and Path(nvcc).parents[1], usual, "/opt/cuda"
    return Path(next((each for each in folders if each and Path(each).exists()), usual))


def _complaint_of(nvcc: Path) -> str | None:
    command = [str(nvcc), "--preprocess", "-x", "cu", "-include", "curand.h", os.devnull]
    tried = subprocess.run(command, capture_output=True, text=True)
    return f"it says: {tried.stderr.strip()[:200]}" if tried.returncode else None


def capabilities() -> list[float]:
    """Of the cards as CUDA numbers them. It asks another process, since CUDA cannot fork."""
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", "--query-gpu=index,uuid,compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(command, capture_output=True, text=True)
    cards = [] if listed.returncode else [line.split(", ") for line in listed.stdout.splitlines()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    found = []
    for entry in [card[0] for card in cards] if visible is None else visible.split(","):
        entry = entry.strip()
        own = [card for card in cards if entry == card[0] or _names_card(entry, card[1])]
        if not own:  # CUDA stops at the first that it does not know
            break
        found.append(float(own[0][2]))
    return found


def _names_card(entry: str, uuid: str) -> bool:
    """A slice of a card has an identifier of its own, which this list lacks."""
    return entry.startswith("MIG-") or (entry.startswith("GPU-") and uuid.startswith(entry))


def load_brian2cuda() -> None:
    import_module("brian2cuda")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # which is nvidia-smi's
    # It gives CUDA code only to the timed arrays that are made from now on.
    for timed in filter(None, (reference() for reference in list(TimedArray.__instances__()))):
        (timed._init_1d if timed.values.ndim == 1 else timed._init_2d)()
    BrianLogger.log_level_warn()  # it lists all its preferences at every build
    backend = prefs.devices.cuda_standalone.cuda_backend
    # CUDA 13's Thrust needs C++17, and the default flags ask for C++11 and fast math.
    backend.extra_compile_args_nvcc = ["-w", "-std=c++17", "--fmad=false"]
    prefs.codegen.cpp.extra_compile_args_gcc = ["-w", "-O2", "-std=c++17"]
    # Its own detection needs a sample program that CUDA no longer comes with.
    backend.detect_gpus, backend.gpu_id = False, backend.gpu_id or 0
    if backend.compute_capability is None:
        backend.compute_capability = capabilities()[backend.gpu_id]
