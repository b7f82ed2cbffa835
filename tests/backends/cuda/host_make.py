"""Stands in for `make` in a brian2cuda project, and builds it for the host with host_runtime.h."""

import re
import shutil
import subprocess
import sys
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
together = [word[5:].split() for word in sys.argv if word.startswith("SRCS=")]
if not together:
    sys.exit("the files did not build as one unit")
compile_with("-include", header, "-xc++", *together[0], "-o", "main")
