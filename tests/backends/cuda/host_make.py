"""Stands in for `make` in a brian2cuda project, and builds it for the host with host_runtime.h."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NVIDIA_HEADER = r'#include\s*[<"](?:thrust/\w+|curand\w*|cuda|cuda_profiler_api)\.h[>"]'


def compile_with(*arguments):
    subprocess.run(["g++", "-std=c++17", "-w", "-fpermissive", "-I.", *arguments], check=True)


sources = [*Path().rglob("*.cu")]
for path in [*sources, *Path().rglob("*.h")]:
    text = re.sub(NVIDIA_HEADER, "", path.read_text())
    barriers = int("push_spikes" in path.name or "__syncthreads" in text)
    path.write_text(re.sub(r"(\w+)<<<(.*?)>>>", rf"host::launch(\1, {barriers}, \2)", text))
header = shutil.copy(Path(__file__).with_name("host_runtime.h"), ".")
compile_with(header)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(lambda path: compile_with("-include", header, "-c", "-xc++", path), sources))
compile_with(*Path().glob("*.o"), "-o", "main")
