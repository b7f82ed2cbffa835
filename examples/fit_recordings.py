"""Fit real cells by bl.fit_traces and by differential evolution, and score held-out sweeps.

    python examples/fit_recordings.py regular_spiking.npz fast_spiking.npz

Both methods get the same model, bounds, sweeps, error and one core. Brian2 scores both.

A file holds the arrays v_mV and i_pA, (sweeps, samples), and dt_ms. The defaults suit two cells
from the sample data of pyABF (Scott W Harden, MIT licence), at https://github.com/swharden/pyABF:
171116sh_0018.abf and 2019_07_24_0055_fsi.abf. pyABF calls the arrays' rows sweepY and sweepC.
"""

import argparse
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from brian2 import (
    Network,
    Quantity,
    StateMonitor,
    TimedArray,
    device,
    ms,
    mV,
    nS,
    pA,
    pF,
    set_device,
    uS,
)
from matplotlib.figure import Figure
from scipy.optimize import differential_evolution

import brainlearn as bl
from brainlearn.fitting import Distance, Range

MODEL, DT, WINDOW = bl.load_equations("cortical_hh"), 0.05 * ms, 200 * ms
BOUNDS = {
    "C_m": (10 * pF, 300 * pF),
    "g_Na": (0.1 * uS, 5 * uS),
    "g_K": (0.02 * uS, 2 * uS),
    "g_M": (1 * nS, 500 * nS),
    "g_l": (1 * nS, 30 * nS),
    "E_K": (-90 * mV, -40 * mV),
    "E_l": (-80 * mV, -45 * mV),
    "V_m": (-35 * mV, -15 * mV),
    "V_p": (-45 * mV, 0 * mV),
    "tau_h": (0.2 * ms, 3 * ms),
    "tau_n": (0.5 * ms, 10 * ms),
    "tau_p": (10 * ms, 500 * ms),
}


def by_fit_traces(currents, traces, rest, args):
    cell = MODEL.group(1, dt=DT)
    cell.v = rest
    options = {"steps": args.steps, "generations": args.search, "seed": args.seed}
    return bl.fit_traces(cell, currents, traces, BOUNDS, window=WINDOW, **options).parameters


def by_evolution(currents, traces, rest, args):
    """The program is compiled once, and runs a whole generation at a time."""
    error = windowed_error(traces)

    def values_at(points):
        pairs = zip(BOUNDS.items(), points, strict=True)
        return {name: Range(*bounds).at(fractions) for (name, bounds), fractions in pairs}

    with standalone(args.population * len(BOUNDS), currents, rest) as simulate:
        found = differential_evolution(
            lambda points: error(simulate(values_at(points))),
            [(0, 1)] * len(BOUNDS),
            popsize=args.population,
            maxiter=args.generations,
            seed=args.seed,
            polish=False,
            vectorized=True,
            updating="deferred",
            disp=args.verbose,
        )
    return values_at(found.x)


@contextmanager
def standalone(candidates, currents, rest):
    """A function from the candidates' values to traces in mV: (sweeps, samples, candidates)."""
    sweeps, samples = currents.shape
    with tempfile.TemporaryDirectory() as folder:
        set_device("cpp_standalone", build_on_run=False)
        names = {"current": TimedArray(currents.T, dt=DT), "candidates": candidates}
        cells = MODEL.group(sweeps * candidates, per_neuron=BOUNDS, namespace=names, dt=DT)
        cells.v = rest
        cells.run_regularly("I = current(t, i // candidates)")
        monitor = StateMonitor(cells, "v", record=True)
        network = Network(cells, monitor)
        network.run(samples * DT, namespace={})
        device.build(directory=folder, run=False, with_output=False)

        def simulate(values):
            given = {getattr(cells, name): np.tile(row, sweeps) for name, row in values.items()}
            device.run(run_args=given, with_output=False)
            volts = torch.from_numpy(monitor.v_.T).float()
            return 1e3 * volts.reshape(samples, sweeps, candidates).transpose(0, 1)

        yield simulate
        device.reinit()
        set_device("runtime")


def windowed_error(traces):
    distance = Distance(torch.tensor(traces / mV).float(), round(WINDOW / DT))
    return lambda simulated: distance(simulated).numpy()


def spike_counts(millivolts):
    return ((millivolts[:, :-1] <= 0) & (millivolts[:, 1:] > 0)).sum(1)


def compare_methods(file, args):
    with np.load(file) as data:
        if not np.isclose(data["dt_ms"], DT / ms):
            raise SystemExit(f"{file} has a sample every {data['dt_ms']} ms: set DT to that")
        span = slice(*(round(time * ms / DT) for time in args.span))
        currents = data["i_pA"][:, span].astype(float) * pA
        traces = data["v_mV"][:, span].astype(float) * mV
    fitted, held_out = slice(0, None, 2), slice(1, None, 2)
    rest = traces[fitted, 0].mean()
    found, seconds = {}, {}
    for name, method in ("fit_traces", by_fit_traces), ("evolution", by_evolution):
        began = np.array([time.perf_counter(), sum(os.times()[:4])])
        found[name] = method(currents[fitted], traces[fitted], rest, args)
        seconds[name] = [time.perf_counter(), sum(os.times()[:4])] - began

    with standalone(len(found), currents, rest) as simulate:
        both = {name: Quantity([each[name] for each in found.values()]) for name in BOUNDS}
        simulated = simulate(both)
    errors = [windowed_error(traces[part])(simulated[part]) for part in (fitted, held_out)]
    recorded, predicted = traces[held_out] / mV, simulated[held_out].numpy()
    print(f"\n{file.stem}: errors in mV, and spikes in the held-out sweeps")
    print(f"{'':10} wall s   CPU s  fitted  held out  plain RMS  spikes")
    for k, name in enumerate(found):
        plain = np.sqrt(np.mean((predicted[..., k] - recorded) ** 2))
        print(
            f"{name:10}{seconds[name][0]:7.1f}{seconds[name][1]:8.1f}{errors[0][k]:8.2f}"
            f"{errors[1][k]:10.2f}{plain:11.2f}  {spike_counts(predicted[..., k])}"
        )
    print(f"{'recorded':56}{spike_counts(recorded)}", flush=True)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        draw(recorded, predicted, [*found]).savefig(args.out / f"{file.stem}.png")


def draw(recorded, predicted, methods):
    figure = Figure(figsize=(13, 5), layout="constrained")
    sweeps = np.linspace(0, len(recorded) - 1, 3).round().astype(int)
    times = np.arange(recorded.shape[1]) * DT / ms
    for k, row in enumerate(figure.subplots(len(methods), 3, sharex=True, sharey="col")):
        for panel, sweep in zip(row, sweeps, strict=True):
            panel.plot(times, recorded[sweep], color="black", linewidth=0.7, label="held out")
            panel.plot(times, predicted[sweep, :, k], f"C{k}", linewidth=0.7, label=methods[k])
            panel.set(xlabel="time (ms)", ylabel="v (mV)")
        row[0].legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=200, help="of fit_traces' gradients")
    parser.add_argument("--search", type=int, default=200, help="generations of its search")
    parser.add_argument("--generations", type=int, default=100, help="of the evolution")
    parser.add_argument("--population", type=int, default=5, help="candidates per parameter")
    parser.add_argument("--span", type=float, nargs=2, default=(100, 750), help="of a sweep, in ms")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show each generation's error")
    parser.add_argument("--out", type=Path, help="a folder for figures")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for recording in arguments.files:
        compare_methods(recording, arguments)
