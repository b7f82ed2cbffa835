"""Hold the default gradient of spikes against central differences, on cells of many kinds.

Each figure is the gradient over the central difference on the same noise, for 256 cells and 500 ms.
The first three are those of the mean rate, by the drive, a synapse and the leak. The last is that
of the mean time to the first spike, by the drive.
"""

import argparse
import sys
from dataclasses import dataclass

import brian2 as b2
import torch
from brian2 import ms
from cells import CELLS

import brainlearn as bl

FACTOR = 3
# The ratios that are known to lie outside it. docs/gradients.md says why.
KNOWN = {
    "LIF, fast": {"drive", "weight", "leak"},
    "AdEx, bursting": {"drive", "leak", "latency"},
    "Izhikevich": {"latency"},
    "Izhikevich, fast spiking": {"leak", "latency"},
    "Hodgkin-Huxley": {"leak"},
    "Morris-Lecar": {"latency"},
}


@dataclass(frozen=True)
class Ratios:
    rate: float
    drive: float
    weight: float
    leak: float
    latency: float

    def __str__(self) -> str:
        rate, *ratios = vars(self).values()
        return f"{rate:4.0f} Hz" + "".join(f"{each:8.2g}" for each in ratios)


def ratios_of(cell, drive, sd, dt, duration=500 * ms):
    model = bl.mirror(cell.network(drive, sd, dt), ["drive", "weight", "leak"], namespace={})

    def measures(values):
        out = model(*values[:, None, None].expand(3, 4, 1), duration=duration, seed=1)
        readouts = bl.readouts.rate, bl.readouts.first_spike_time
        return torch.stack([readout(out, "spikes").mean() for readout in readouts])

    values = torch.tensor([float(drive), 0, 1], requires_grad=True)
    steps = torch.tensor([0.3 * sd, 0.3 * sd, 0.06])
    means = measures(values)
    slopes = torch.stack([torch.autograd.grad(m, values, retain_graph=True)[0] for m in means], 1)
    with torch.no_grad():
        changes = [measures(values + step) - measures(values - step) for step in steps.diag()]
    ratios = 2 * slopes * steps[:, None] / torch.stack(changes)
    return Ratios(means[0].item(), *ratios[:, 0].tolist(), ratios[0, 1].item())


def outliers(ratios):
    held = "drive", "weight", "leak", "latency"
    return [each for each in held if not 1 / FACTOR <= getattr(ratios, each) <= FACTOR]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cells whose names hold one of these")
    parser.add_argument("--dt", type=float, help="in ms; by default each cell's extremes")
    options = parser.parse_args()
    b2.prefs.codegen.target = "numpy"
    print(f"{'cell':28}{'dt':>5} {'driven by':13}{'rate':>7}   drive synapse    leak latency")
    misses = failures = 0
    for name, cell in CELLS.items():
        if not any(part in name for part in options.only or [""]):
            continue
        for dt in [min(options.dt, cell.steps[1])] if options.dt else cell.steps:
            for regime, drive in zip(["fluctuations", "the mean"], cell.drives, strict=True):
                ratios = ratios_of(cell, *drive, dt)
                misses += len(outside := outliers(ratios))
                failures += len({*outside} - KNOWN.get(name, set()))
                note = f"  OUTSIDE: {', '.join(outside)}" * bool(outside)
                print(f"{name:28}{dt:5} {regime:13}{ratios}{note}", flush=True)
    print(f"{misses} ratios are outside a factor of {FACTOR}, and {failures} of those are new")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
