"""Recover a Hodgkin-Huxley cell's three conductances from noisy traces that Brian2 made."""

import argparse
import time

import numpy as np
import torch
from brian2 import Network, StateMonitor, cm, ms, msiemens, mV, uA, volt

import brainlearn as bl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--seed", type=int, default=0, help="for the noise and the starts")
args = parser.parse_args()

squid, dt = bl.load_equations("hodgkin_huxley"), 0.025 * ms
amplitudes = [-4, 2, 7, 20] * uA / cm**2

true_cell = squid.group(1, dt=dt)
monitor = StateMonitor(true_cell, "v", record=0)
held = torch.tensor(np.asarray(amplitudes))[:, None]
clean = bl.simulate(Network(true_cell, monitor), [(true_cell.I, held)], "numpy", duration=50 * ms)
traces = clean[monitor].v[..., 0].numpy() * volt
traces += np.random.default_rng(args.seed).normal(size=traces.shape) * mV
currents = amplitudes[:, None] * np.ones(traces.shape)

unit = msiemens / cm**2
bounds = {
    "g_Na": (20 * unit, 400 * unit),
    "g_K": (5 * unit, 150 * unit),
    "g_l": (0.03 * unit, 2 * unit),
}
began = time.perf_counter()
fit = bl.fit_traces(squid.group(1, dt=dt), currents, traces, bounds, **vars(args))
print(f"Free-running error {fit.error / mV:.3f} mV, after {time.perf_counter() - began:.1f} s")

misses = np.array([abs(fit.starts[name] / squid.constants[name] - 1) for name in bounds])
for name, value in fit.parameters.items():
    print(f"{name}: {value / unit:.4g} mS/cm2, and truly {squid.constants[name] / unit:.4g}")
print(f"{(misses.max(0) < 0.05).sum()} of {misses.shape[1]} starts have all three within 5 %")
print(f"The worst value of any start is off by {misses.max():.1%}")
