"""Fit five values of three cells to spike times, and score the fits on new currents, in Brian2.

    python benchmarks/fitting.py scores     # ten seeds
    python benchmarks/fitting.py peer       # against brian2modelfitting, which must be installed

Each process starts with nothing compiled, and ours has one thread. Imports are not timed.
"""

import argparse
import os
import tempfile
import time
from contextlib import contextmanager

import brian2 as b2
import numpy as np
import torch
from brian2 import Mohm, ms, mV, nS, pA, pF
from harness import alone
from scipy.signal import lfilter

import brainlearn as bl

DT, SWEEPS, SAMPLES, GOOD = 0.1 * ms, 4, 10_000, 0.9
# The mean and spread of the current, and the bounds. The true values are the equation file's.
CELLS = {
    "adaptive_lif": (
        (250 * pA, 200 * pA),
        {
            "tau": (5 * ms, 60 * ms),
            "R": (30 * Mohm, 300 * Mohm),
            "theta_step": (0.2 * mV, 10 * mV),
            "tau_theta": (20 * ms, 500 * ms),
            "V_reset": (-75 * mV, -52 * mV),
        },
    ),
    "adex": (
        (800 * pA, 500 * pA),
        {
            "C_m": (100 * pF, 600 * pF),
            "g_l": (10 * nS, 80 * nS),
            "a": (0 * nS, 20 * nS),
            "b": (10 * pA, 300 * pA),
            "tau_u": (20 * ms, 400 * ms),
        },
    ),
    "izhikevich": (
        (7 * mV / ms, 6 * mV / ms),
        {
            "a": (0.005 / ms, 0.2 / ms),
            "b": (0.1 / ms, 0.3 / ms),
            "c": (-75 * mV, -45 * mV),
            "d": (0.5 * mV / ms, 12 * mV / ms),
            "V_peak": (-20 * mV, 40 * mV),
        },
    ),
}


def in_brian(name, values, currents):
    """The spikes of a cell for each set of values and sweep, as (sets, sweeps) arrays of times."""
    sweeps, sets = len(currents), len(values)
    names = {"current": b2.TimedArray(currents.T, dt=DT), "sweeps": sweeps}
    model = bl.load_equations(name)
    cells = model.group(sets * sweeps, per_neuron=[*values[0]], namespace=names, dt=DT)
    for key in values[0]:
        setattr(cells, key, np.repeat(b2.Quantity([each[key] for each in values]), sweeps))
    cells.run_regularly("I = current(t, i % sweeps)")
    monitor = b2.SpikeMonitor(cells)
    b2.prefs.codegen.target = "numpy"
    with np.errstate(all="ignore"):
        b2.Network(cells, monitor).run(SAMPLES * DT, namespace={})
    trains = [*monitor.spike_trains().values()]
    return [trains[k * sweeps : (k + 1) * sweeps] for k in range(sets)]


def recordings(name, seeds):
    """Currents with a correlation time of 5 ms, and their spikes: held out, and for each seed."""
    (mean, spread), keep = CELLS[name][0], np.exp(-DT / (5 * ms))
    white = [np.random.default_rng(seed).normal(size=(SWEEPS, SAMPLES)) for seed in [999, *seeds]]
    currents = mean + spread * lfilter([np.sqrt(1 - keep**2)], [1, -keep], np.vstack(white))
    (trains,) = in_brian(name, [{}], currents)
    parts = (slice(k, k + SWEEPS) for k in range(0, len(trains), SWEEPS))
    return [(currents[part], trains[part]) for part in parts]


def scores(name, values, held_out):
    currents, trains = held_out
    found = in_brian(name, values, currents)
    window = (0 * ms, SAMPLES * DT)
    return np.array([bl.metrics.coincidence_factor(x, trains, window=window).mean() for x in found])


@contextmanager
def from_scratch():
    """Gives a function for the seconds so far."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BRAINLEARN_CACHE"] = folder
        began = time.perf_counter()
        yield folder, lambda: time.perf_counter() - began


def ours(name, fitted, seeds):
    """The seconds and the values of each fit. Only the first has to compile."""
    fit_spikes, found = bl.fit_spikes, []
    with from_scratch() as (_, seconds):
        for sweeps, seed in zip(fitted, seeds, strict=True):
            cell, began = bl.load_equations(name).group(1, dt=DT), seconds()
            fit = fit_spikes(cell, *sweeps, CELLS[name][1], seed=seed, progress=False)
            found.append((seconds() - began, fit.parameters))
    return found


def theirs(name, fitted, seed, limit):
    """The seconds and the best values after each round of a SpikeFitter in standalone mode."""
    vars(np).update(NaN=np.nan, float=float, int=int)  # old names that the peer still uses
    from brian2modelfitting import GammaFactor, NevergradOptimizer, SpikeFitter

    bounds, history = CELLS[name][1], []
    cell = bl.load_equations(name).group(1, per_neuron=[*bounds], dt=DT)
    constants = {k: v for k, v in cell.namespace.items() if k not in bounds}
    equations = b2.Equations([each for key, each in cell.user_equations.items() if key != "I"])
    start = {key: getattr(cell, key)[0] for key in equations.diff_eq_names}
    b2.BrianLogger.suppress_name("unused_brian_object")  # the cell is only read
    rules = cell.event_codes["spike"], cell.events["spike"]
    options = {"refractory": cell._refractory, "method": cell.state_updater.method_choice}
    globals().update(constants)  # it takes no namespace
    np.random.seed(seed)
    with from_scratch() as (folder, seconds):

        def keep(_, __, best, error, ___):
            history.append((seconds(), best))
            return seconds() > limit or error < 1e-9

        b2.set_device("cpp_standalone", directory=folder)
        fitter = SpikeFitter(equations, *fitted, DT, *rules, param_init=start, **options)
        metric = GammaFactor(2 * ms, SAMPLES * DT)
        ranges = {key: [*pair] for key, pair in bounds.items()}
        fitter.fit(NevergradOptimizer(), metric, n_rounds=10**6, callback=keep, **ranges)
    return history


def score_table(args):
    print("| Cell | Seeds at 0.9 or more | Least | Median | First s | Median s | Most s |")
    print("|---" * 7 + "|")
    for name in args.cells:
        held_out, *fitted = recordings(name, seeds := args.seeds or range(10))
        seconds, values = zip(*alone(ours, name, fitted, seeds), strict=True)
        found = scores(name, values, held_out)
        print(
            f"| {name} | {(found >= GOOD).sum()} of {len(found)} | {found.min():.3f} | "
            f"{np.median(found):.3f} | {seconds[0]:.1f} | {np.median(seconds):.1f} | "
            f"{max(seconds):.1f} |",
            flush=True,
        )


def peer_table(args):
    print("| Cell | Seed | Score | s | Peer's s to 0.9 | Peer's s to that score | Peer's best |")
    print("|---" * 7 + "|")
    for name in args.cells:
        held_out, *every = recordings(name, seeds := args.seeds or [0])
        for seed, fitted in zip(seeds, every, strict=True):
            ((seconds, values),) = alone(ours, name, [fitted], [seed])
            times, found = zip(*alone(theirs, name, fitted, seed, args.limit), strict=True)
            own, *others = scores(name, [values, *found], held_out)
            reached = [np.array(times)[np.array(others) >= level] for level in (GOOD, own)]
            first = [f"{each[0]:.1f}" if len(each) else f"> {times[-1]:.0f}" for each in reached]
            print(
                f"| {name} | {seed} | {own:.3f} | {seconds:.1f} | {first[0]} | {first[1]} | "
                f"{max(others):.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tables = {"scores": score_table, "peer": peer_table}
    parser.add_argument("table", choices=tables)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=[*CELLS])
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--limit", type=float, default=40, help="of the peer's seconds")
    arguments = parser.parse_args()
    tables[arguments.table](arguments)
