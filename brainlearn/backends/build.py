"""Compile C++ into shared libraries, and keep those between runs."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

INCLUDE = Path(__file__).parent / "include"
HOW_TO_GET_A_COMPILER = (
    "Install one with 'apt install g++', 'conda install cxx-compiler' or 'xcode-select --install', "
    "or name it in the CXX environment variable."
)
# Not -ffast-math: it drops NaN checks, and linking with it changes the whole process.
_FLAGS = [
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-w", "-fopenmp-simd", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-exceptions"),
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
]
DIGEST_BYTES = 32


class CompilerError(RuntimeError):
    """The C++ compiler is missing or does not work."""


def cache_folder() -> Path:
    return Path(os.environ.get("BRAINLEARN_CACHE") or platformdirs.user_cache_dir("brainlearn"))


def compiler_command() -> tuple[str, ...]:
    """The compiler and its flags, with the conventional CXX and CXXFLAGS applied."""
    found = next(filter(shutil.which, ("g++", "clang++")), "c++")
    compiler = shlex.split(os.environ.get("CXX") or found)
    if shutil.which(compiler[0]) is None:
        raise CompilerError(f"no C++ compiler '{compiler[0]}' was found. {HOW_TO_GET_A_COMPILER}")
    return (*compiler, *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")))


def _run(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompilerError(
            f"the C++ compiler '{command[0]}' failed. Name another in the CXX variable, "
            f"or pass backend='torch'. It said:\n{done.stderr[:2000]}"
        )
    return done.stdout


@cache
def toolchain(command: tuple[str, ...]) -> str:
    """All else that decides a build. The predefined macros tell the compiler's version and CPU."""
    headers = [path.read_text() for path in sorted(INCLUDE.iterdir()) if "cuda" not in path.name]
    return "\n".join([*command, _run([*command, "-E", "-dM", "-x", "c++", "-"], ""), *headers])


def library(source: str, *flags: str) -> ctypes.CDLL:
    command = (*compiler_command(), *flags)
    key = hashlib.sha256("\n".join([toolchain(compiler_command()), *flags, source]).encode())
    kept = cache_folder() / f"{key.hexdigest()[:40]}.so"
    with suppress(OSError):
        if is_whole(kept.read_bytes()):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(prefix="brainlearn-") as folder:
        built = Path(folder) / kept.name
        _run([*command, "-I", str(INCLUDE), "-x", "c++", "-", "-o", str(built)], source)
        with suppress(OSError):  # a cache that is read-only or full costs only time
            keep(built.read_bytes(), kept)
        return ctypes.CDLL(str(built))


def is_whole(content: bytes) -> bool:
    """Loading a truncated library can crash the process, so each ends with its own digest."""
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def keep(content: bytes, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)  # atomic, so other processes see all of it or nothing
