"""How well each neuron model learns with the default gradients, and with each default undone.

    python benchmarks/defaults.py

The task is 900 bundled digits at 8x8 pixels, as Poisson spikes of up to 100 Hz for 100 ms. The
network has 32 hidden and 10 output neurons of one model, calibrated to 20 Hz from weights of zero.
Adam at 0.03 takes 200 batches of 16 from 700 digits, and the other 200 are scored by spike counts.
"""

import argparse

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy

import brainlearn as bl
from brainlearn.datasets import load_mnist

FULL_HEIGHT = {"full height": {"surrogate": "1/(1 + 10*abs(x))**2"}}
NO_BYPASS = {"no bypass": {"bypass_upstroke": False}}
MODELS = dict.fromkeys(["current_lif", "conductance_lif", "adaptive_lif"], FULL_HEIGHT)
MODELS |= dict.fromkeys(["adex", "izhikevich", "hodgkin_huxley"], NO_BYPASS)


def build(name, **options):
    equations = bl.load_equations(name)
    pixels = b2.SpikeGeneratorGroup(64, [], [] * ms, name="pixels")
    hidden, output = equations.group(32, name="hidden"), equations.group(10, name="output")
    links = [
        equations.synapses(source, target, kind, name=f"{target.name}_{kind}")
        for source, target in [(pixels, hidden), (hidden, output)]
        for kind in equations.synapse_kinds
    ]
    for link in links:
        link.connect()
    spikes = b2.SpikeMonitor(output, record=False, name="spikes")
    net = b2.Network(pixels, hidden, output, *links, spikes)
    return bl.mirror(net, pixels, [link.w for link in links], namespace={}, **options)


def learn(model, rates, labels, first_rate):
    """The accuracy on the held-out digits, and the largest norm of the gradient on the way."""

    def spikes(rows):
        return bl.encoders.poisson(rates[rows], 100 * ms)

    model.calibrate(spikes(slice(16)), rate=first_rate)
    optimiser, largest = torch.optim.Adam(model.parameters(), lr=0.03), 0
    for rows in torch.randint(700, (200, 16)):
        optimiser.zero_grad()
        cross_entropy(model(spikes(rows))["spikes"].count, labels[rows]).backward()
        gradient = torch.cat([each.grad for each in model.parameters()])
        largest = max(largest, float(gradient.double().norm()))
        optimiser.step()
    counts = model(spikes(slice(700, 900)))["spikes"].count
    return float((counts.argmax(1) == labels[700:900]).float().mean()), largest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--dt", nargs="+", type=float, default=[1, 0.1], help="in ms")
    parser.add_argument("--rate", type=float, default=20, help="to calibrate to, in Hz")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--only-defaults", action="store_true")
    args = parser.parse_args()
    digits = load_mnist()[0][np.random.default_rng(0).permutation(5000)[:900]]
    images = torch.tensor(digits.images).reshape(-1, 28, 28)[:, 4:24, 4:24] / 255
    rates, labels = 100 * adaptive_avg_pool2d(images, 8).flatten(1), torch.tensor(digits.labels)
    for name in args.models:
        for dt in args.dt * ms:
            b2.defaultclock.dt = dt
            others = {} if args.only_defaults else MODELS[name]
            for label, options in {"default": {}, **others}.items():
                runs = []
                for seed in range(args.seeds):
                    torch.manual_seed(seed)
                    runs.append(learn(build(name, **options), rates, labels, args.rate * Hz))
                accuracy, largest = np.mean(runs, 0)[0], np.max(runs, 0)[1]
                print(f"{name:16} {dt!s:8} {label:12} {accuracy:.1%}  gradient {largest:.2g}")


if __name__ == "__main__":
    main()
