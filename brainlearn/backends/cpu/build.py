"""Compile C++ into shared libraries, and load them."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from brainlearn.backends.kernels import SHARED_HEADERS, CompilerError, cached

_INCLUDE = Path(__file__).parent / "include", SHARED_HEADERS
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
# What packagers, conda among them, export so that a build runs anywhere. A kernel runs only here.
_PORTABLE = re.compile(r"-march=(nocona|core2|x86-64(-v2)?|armv8-a)|-mtune=.*")
_OLDEST = {"__clang_major__": 7, "__GNUC__": 8}


def compiler_command() -> tuple[str, ...]:
    """The compiler and its flags, with the conventional CXX and CXXFLAGS applied."""
    found = next(filter(shutil.which, ("g++", "clang++")), "c++")
    compiler = shlex.split(os.environ.get("CXX") or found)
    if shutil.which(compiler[0]) is None:
        raise CompilerError(f"no C++ compiler '{compiler[0]}' was found. {HOW_TO_GET_A_COMPILER}")
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    return (*compiler, *_FLAGS, *(flag for flag in extra if not _PORTABLE.fullmatch(flag)))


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
    headers = [path.read_text() for folder in _INCLUDE for path in sorted(folder.iterdir())]
    macros = _run([*command, "-E", "-dM", "-x", "c++", "-"], "")
    version = next(filter(None, (re.search(rf"({name}) (\d+)", macros) for name in _OLDEST)), None)
    if version is None or int(version[2]) < _OLDEST[version[1]]:
        raise CompilerError(
            f"the kernels need GCC 8 or Clang 7 at least, and '{command[0]}' is neither. "
            f"{HOW_TO_GET_A_COMPILER}"
        )
    return "\n".join([*command, macros, *headers])


def flags_for_loops(large: bool) -> tuple[str, ...]:
    """Large ones do without the passes that cost most and gain least, such as alias searches.

    In others GCC interleaves independent chains of arithmetic, as Clang does unasked.
    """
    is_gcc = "__clang_major__" not in toolchain(compiler_command())
    if not large:
        return ("-fschedule-insns", "-fsched-pressure") * is_gcc
    gccs = "-fno-tree-dse", "-fno-dse", "-fno-tree-pta", "-fstack-reuse=none"
    return "-DLARGE", "-O1", *gccs * is_gcc


def library(source: str, *flags: str) -> ctypes.CDLL:
    def build() -> bytes:
        # As -iquote, so that these headers never stand in for the system's.
        includes = (f"-iquote{folder}" for folder in _INCLUDE)
        with tempfile.TemporaryDirectory(prefix="brainlearn-") as folder:
            built = Path(folder, "kernel.so")
            _run(
                [*compiler_command(), *flags, *includes, "-x", "c++", "-", "-o", str(built)], source
            )
            return built.read_bytes()

    return _loaded(cached("\n".join([toolchain(compiler_command()), *flags, source]), ".so", build))


@cache
def _loaded(content: bytes) -> ctypes.CDLL:
    """From memory, since a folder may be noexec or, on NFS, refuse to go while a file is mapped."""
    with tempfile.TemporaryDirectory(prefix="brainlearn-") as folder, ExitStack() as stack:
        path = Path(folder, "kernel.so")  # the loader tells libraries apart by their paths
        if hasattr(os, "memfd_create"):
            stack.callback(os.close, handle := os.memfd_create(path.name))
            path.symlink_to(f"/proc/self/fd/{handle}")
        path.write_bytes(content)
        return ctypes.CDLL(str(path))
