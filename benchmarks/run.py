"""Run the benchmarks and print their tables as Markdown. Nothing else should be running."""

import argparse
import importlib
import os
import re
from pathlib import Path

PARTS = ("training", "accuracy", "cortex", "cables", "forward", "limits", "features")


def processor():
    text = Path("/proc/cpuinfo").read_text()
    name, family = (re.search(rf"{key}\s*: (.*)", text)[1] for key in ("model name", "cpu family"))
    return f"{name}, family {family}, {'AVX-512' if 'avx512f' in text else 'no AVX-512'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--chart", metavar="PNG", help="where to draw the training times")
    args = parser.parse_args()
    print(f"{processor()}, with {os.cpu_count()} cores")
    for part in [args.only] if args.only else PARTS:
        importlib.import_module(part).main(*[args.chart] * (part == "training"))
