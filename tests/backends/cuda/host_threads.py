"""A stand-in for a GPU that compiles each kernel for sm_90, and then runs it on host threads."""

import ctypes
import multiprocessing
import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from brainlearn.backends.cpu.build import library
from brainlearn.backends.cuda.driver import HEADERS, cubin
from brainlearn.backends.cuda.source import Limits

HEADER = (Path(__file__).parent / "host_threads.h").read_text()
ENTRY = """
extern "C" void launch(const void* fields, int blocks, int threads, int shared_bytes, int crew) {
    host::launch(run, fields, blocks, threads, shared_bytes, crew);
}
"""
UNDER_THREAD_SANITIZER = hasattr(ctypes.CDLL(None), "__tsan_init")
# The compilers would crawl under it, so NVRTC too gets a process without it.
os.environ.pop("LD_PRELOAD", None)
NVRTC = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def hash_of_headers():
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(HEADERS[0].iterdir())))


class HostThreads:
    limits, multiprocessors = Limits(warps=3, shared_bytes=48 * 1024), 1

    def load(self, source, exact):
        machine_code = NVRTC.submit(cubin, source.text, 90, exact)
        flags = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-pthread"]
        flags += ["-fsanitize=thread", "-g1"] * UNDER_THREAD_SANITIZER
        flags += [f"-iquote{folder}" for folder in HEADERS]
        flags += [f"-DHEADERS={hash_of_headers()}"]  # which the cache knows nothing of
        launch = library(HEADER + source.text + ENTRY, *flags).launch
        assert machine_code.result().startswith(b"\x7fELF")

        def function(blocks, fields):
            shape = blocks, source.threads, source.shared_bytes, source.crew
            launch(ctypes.c_void_p(fields.ctypes.data), *shape)

        return function

    def is_capturing(self):
        return False

    def free_bytes(self):
        return 2**32
