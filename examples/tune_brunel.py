"""Tune a Brunel network to a rate, a CV of intervals and a frequency, and check it in Brian2.

    python examples/tune_brunel.py --rate 30 --cv 0.7 --frequency 60

The network is model A of Brunel (2000), smaller, and with its input as white noise. A CV has no
useful gradient, and nor has the place of a spectrum's peak, so the values are searched for.
"""

import argparse
import time

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms, mV

import brainlearn as bl

DT, TRANSIENT = 0.25 * ms, 100 * ms
INPUTS = 100  # the synapses onto each neuron, of which a fifth inhibit
BOUNDS = {
    "J": (0.1 * mV, 1.5 * mV),
    "g": (4, 10),
    "mu": (15 * mV, 150 * mV),
    "sigma": (0.5 * mV, 15 * mV),
}
DELAYS = (1 * ms, 12 * ms)


def brunel(size, random):
    values = {"J": 0.5 * mV, "g": 6.0, "mu": 40 * mV, "sigma": 4 * mV}
    names = values | {"tau": 20 * ms, "excitatory": size * 4 // 5}
    cells = b2.NeuronGroup(
        size,
        "dv/dt = (mu - v)/tau + sigma*xi/sqrt(tau) : volt (unless refractory)",
        threshold="v > 20*mV",
        reset="v = 10*mV",
        refractory=2 * ms,
        method="euler",
        namespace=names,
        dt=DT,
    )
    cells.v = random.uniform(0, 20, size) * mV
    effect = "v += J*(1 - (1 + g)*int(i >= excitatory))"
    links = b2.Synapses(cells, cells, on_pre=effect, delay=2 * ms, namespace=names, dt=DT)
    split = names["excitatory"]
    sources = np.c_[
        random.integers(0, split, (size, INPUTS * 4 // 5)),
        random.integers(split, size, (size, INPUTS // 5)),
    ]
    links.connect(i=sources.ravel(), j=np.repeat(np.arange(size), INPUTS))
    return b2.Network(cells, links, b2.SpikeMonitor(cells, name="spikes")), links


def statistics(spikes):
    """The rate, the mean CV and the frequency, and the share of the power that is near that."""
    window = (TRANSIENT, None)
    rate = bl.metrics.population_rate(spikes, 1 * ms, window).mean()
    frequencies, power = bl.metrics.spectrum(spikes, resolution=5 * Hz, window=window)
    power = power.mean(0)
    near = power * ((frequencies - frequencies[power.argmax()]).abs() < 11)
    frequency = (near * frequencies).sum() / near.sum()
    cv = bl.metrics.cv(spikes, window).nanmean()
    return torch.stack([rate, cv, frequency]), near.sum() / power.sum()


def main(args):
    began, wanted = time.perf_counter(), torch.tensor([args.rate, args.cv, args.frequency])
    net, links = brunel(args.neurons, np.random.default_rng(args.seed))
    train = {name: bl.Trainable(bounds, log=True) for name, bounds in BOUNDS.items()}
    model = bl.mirror(net, train=train | {links.delay: bl.Trainable(DELAYS, log=True)})

    def loss(out):
        found, sharpness = statistics(out["spikes"])
        # Even a flat spectrum has a highest point, so ask for a peak that stands out.
        return (found / wanted).log().norm() + (0.4 - sharpness).relu()

    options = {"generations": args.generations, "candidates": 12, "seed": args.seed}
    print(bl.search(model, loss, duration=args.duration * ms, enough=0.03, **options))
    model.to_brian(net)
    check = bl.simulate(net, simulator=args.simulator, duration=args.check * ms, seed=args.seed + 1)
    found, sharpness = statistics(check["spikes"])
    print(f"In Brian2, on new noise, with {sharpness:.0%} of the power in the peak:")
    for name, ours, target in zip(("rate", "CV", "frequency"), found, wanted, strict=True):
        print(f"{name:10}{ours:8.3g} for {target:.3g} ({ours / target - 1:+.1%})")
    print(f"{time.perf_counter() - began:.0f} s in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rate", type=float, default=30, help="in Hz")
    parser.add_argument("--cv", type=float, default=0.7)
    parser.add_argument("--frequency", type=float, default=60, help="in Hz")
    parser.add_argument("--neurons", type=int, default=1000)
    parser.add_argument("--duration", type=float, default=900, help="of a candidate's run, in ms")
    parser.add_argument("--check", type=float, default=2100, help="of Brian2's run, in ms")
    parser.add_argument("--generations", type=int, default=40)
    parser.add_argument("--simulator", default="cpp_standalone")
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
