"""Recover the channel densities along a reconstructed cell from noisy voltages at five sites.

The cell has 353 compartments. Its sodium channels thin out away from the soma, and its potassium
channels crowd. Brian2 makes the recordings. The fit starts from even densities, and knows only that
each depends on the distance from the soma. Brian2 then runs the fitted cell on a new stimulus.
"""

import argparse
import time
from pathlib import Path

import brian2 as b2
import numpy as np
import torch
from brian2 import cm, ms, msiemens, mV, nA, ohm, um
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

import brainlearn as bl

CELL = Path(__file__).with_name("morphologies") / "mp_ma_40984_gc2.CNG.swc"
EQUATIONS = """
Im = g_na*m**3*h*(50*mV - v) + g_k*n**4*(-77*mV - v) + g_leak*(-60*mV - v) : amp/meter**2
I = electrode*stimulus(t) : amp (point current)
dm/dt = (1 - m)/exprel(-(v + 40*mV)/(10*mV))/ms - 4*m*exp(-(v + 65*mV)/(18*mV))/ms : 1
dh/dt = 0.07*(1 - h)*exp(-(v + 65*mV)/(20*mV))/ms - h/(1 + exp(-(v + 35*mV)/(10*mV)))/ms : 1
dn/dt = 0.1*(1 - n)/exprel(-(v + 55*mV)/(10*mV))/ms - 0.125*n*exp(-(v + 65*mV)/(80*mV))/ms : 1
g_na : siemens/meter**2 (constant)
g_k : siemens/meter**2 (constant)
electrode : 1 (constant)
"""
DT, STEPS, NOISE, DENSITY = 0.025 * ms, 480, 1 * mV, msiemens / cm**2
TRUE = {
    "g_na": lambda distance: 30 + 110 * np.exp(-distance / (90 * um)),
    "g_k": lambda distance: 20 + 25 * distance / (300 * um),
}
GUESS = {"g_na": 70.0, "g_k": 30.0}


class Profile(torch.nn.Module):
    """A density whose logarithm runs straight between a few distances."""

    def __init__(self, distance: np.ndarray, start: float, knots: int = 5) -> None:
        super().__init__()
        places = np.linspace(0, distance.max(), knots)
        shares = [np.interp(distance, places, one) for one in np.eye(knots)]
        self.register_buffer("shares", torch.tensor(np.array(shares), dtype=torch.float32))
        self.levels = torch.nn.Parameter(torch.full([knots], np.log(start)))

    def forward(self) -> torch.Tensor:
        return (self.levels @ self.shares).exp()


def build():
    stimulus = b2.TimedArray([0] * nA, DT)
    cell = b2.SpatialNeuron(
        b2.Morphology.from_file(str(CELL)),
        EQUATIONS,
        Ri=100 * ohm * cm,
        method="exponential_euler",
        namespace={"stimulus": stimulus, "g_leak": 0.3 * DENSITY},
        dt=DT,
    )
    cell.set_states({"v": -65 * mV, "m": 0.05, "h": 0.6, "n": 0.32})
    cell.electrode[0] = 1
    for name, density in TRUE.items():
        setattr(cell, name, density(cell.distance[:]) * DENSITY)
    wanted = np.linspace(0, 1, 5) * cell.distance[:].max()
    sites = [int(abs(cell.distance[:] - distance).argmin()) for distance in wanted]
    electrodes = b2.StateMonitor(cell, "v", sites)
    return b2.Network(cell, electrodes), cell, stimulus, electrodes


def pulses(amplitudes):
    """Each sweep is a pulse of 2 ms, in nA."""
    during = (torch.arange(STEPS) * float(DT / ms) - 2).abs() < 1
    return torch.tensor(amplitudes)[:, None] * during * float(nA)


def draw(path, cell, fitted, electrodes, recorded, traces):
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplot_mosaic([["g_na", "g_k", "sweep"], ["g_na along", "g_k along", "sweep"]])
    flat, order = cell.flat_morphology, np.argsort(cell.distance[:])
    ends = np.array([[flat.start_x, flat.start_y], [flat.end_x, flat.end_y]]).transpose(2, 0, 1)
    for name, density in fitted.items():
        lines = LineCollection(ends / float(um), array=density, linewidths=2.5)
        axes[name].add_collection(lines)
        axes[name].plot(*(ends[electrodes.record, 1] / float(um)).T, "r^", label="electrodes")
        axes[name].set(title=f"fitted {name}", aspect="equal", xlabel="µm")
        figure.colorbar(lines, label="mS/cm²")
        along, distance = axes[f"{name} along"], cell.distance[:][order]
        along.plot(distance / um, TRUE[name](distance), "k--", label="true")
        along.plot(distance / um, density[order], label="fitted")
        along.set(xlabel="distance from the soma, µm", ylabel=f"{name}, mS/cm²")
    times = np.arange(STEPS) * DT / ms
    axes["sweep"].plot(times, recorded / float(mV), color="0.7")
    axes["sweep"].plot(times, traces / float(mV))
    axes["sweep"].set(title="a new sweep, fitted", xlabel="ms", ylabel="mV")
    axes["g_na"].legend(loc="lower left", frameon=False, fontsize=8)
    axes["g_na along"].legend()
    figure.savefig(path, dpi=90)


def main(plot=None, iterations=60):
    """Returns each density's mean relative error, and the new sweep's error in mV."""
    started = time.perf_counter()
    torch.manual_seed(0)
    b2.prefs.codegen.target = "numpy"
    net, cell, stimulus, electrodes = build()
    currents = pulses([-1.0, 0.1, 0.8, 2.0, 1.2])
    clean = bl.simulate(net, {stimulus: currents}, "cpp_standalone")[electrodes].v.float()
    recorded = clean + float(NOISE) * torch.randn_like(clean)

    train = {
        getattr(cell, name): bl.Trainable(through=Profile(cell.distance_[:], start), scale=DENSITY)
        for name, start in GUESS.items()
    }
    model = bl.mirror(net, inputs=stimulus, train=train)
    optimiser = torch.optim.LBFGS(
        model.parameters(), max_iter=iterations, line_search_fn="strong_wolfe"
    )

    def loss():
        optimiser.zero_grad()
        error = (model(currents[:-1])[electrodes].v - recorded[:-1]) / float(NOISE)
        value = torch.nn.functional.huber_loss(error, torch.zeros_like(error), delta=2)
        value.backward()
        return value

    optimiser.step(loss)
    model.to_brian(net)
    report = bl.compare(model, net, currents[-1:])
    assert report.matches, report
    traces = report.results["cpp_standalone"][electrodes].v[0]

    fitted = {name: getattr(cell, name)[:] / DENSITY for name in TRUE}
    errors = {k: float(np.mean(abs(v / TRUE[k](cell.distance[:]) - 1))) for k, v in fitted.items()}
    misfit = float((traces - clean[-1]).square().mean().sqrt() / float(mV))
    for name, error in errors.items():
        print(f"{name} is recovered to within {error:.1%} on average")
    print(f"In Brian2, a new sweep is {misfit:.2f} mV from the true cell's; the noise is {NOISE}")
    print(f"{time.perf_counter() - started:.0f} s in all")
    if plot:
        draw(plot, cell, fitted, electrodes, recorded[-1], traces)
    return errors, misfit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="dendrites.png", help="where to draw the fit")
    main(parser.parse_args().plot)
