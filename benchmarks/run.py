"""Run the benchmarks and print their tables as Markdown. Nothing else should be running."""

import argparse
import importlib

PARTS = ("training", "forward", "limits", "features")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--chart", metavar="PNG", help="where to draw the training times")
    args = parser.parse_args()
    for part in [args.only] if args.only else PARTS:
        importlib.import_module(part).main(*[args.chart] * (part == "training"))
