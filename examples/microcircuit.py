"""Tune a cortical microcircuit by gradient until its eight populations fire at chosen rates.

The model is that of Potjans and Diesmann (2014), Cerebral Cortex 24:785, tables 4 and 5, at a tenth
of its size: 7,717 neurons and 3 million synapses, each with a delay of its own. Its 8 external
drives and 64 pathway gains are trained. Every population is to fire at twice, or at half, the rate
at which it starts. Brian2 then runs the trained network by itself.
"""

import argparse
import time

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms, mV, pA, pF

import brainlearn as bl

NAMES = ["L23e", "L23i", "L4e", "L4i", "L5e", "L5i", "L6e", "L6i"]
SIZES = np.array([20683, 5834, 21915, 5479, 4850, 1065, 14395, 2948])
EXTERNAL_INPUTS = np.array([1600, 1500, 2100, 1900, 2000, 1900, 2900, 2100])  # each at 8 Hz
# To each row's population from each column's.
CONNECTIVITY = np.array(
    [
        [0.101, 0.169, 0.044, 0.082, 0.032, 0.0, 0.008, 0.0],
        [0.135, 0.137, 0.032, 0.052, 0.075, 0.0, 0.004, 0.0],
        [0.008, 0.006, 0.050, 0.135, 0.007, 0.0003, 0.045, 0.0],
        [0.069, 0.003, 0.079, 0.160, 0.003, 0.0, 0.106, 0.0],
        [0.100, 0.062, 0.051, 0.006, 0.083, 0.373, 0.020, 0.0],
        [0.055, 0.027, 0.026, 0.002, 0.060, 0.316, 0.009, 0.0],
        [0.016, 0.007, 0.021, 0.017, 0.057, 0.020, 0.040, 0.225],
        [0.036, 0.001, 0.003, 0.001, 0.028, 0.008, 0.066, 0.144],
    ]
)
WEIGHT, TAU_SYN = 87.8 * pA, 0.5 * ms
FULL_SCALE_RATES = [0.9, 3, 4.4, 5.9, 7.6, 8.6, 1.1, 7.8] * Hz
CHANGE = np.array([2, 2, 0.5, 0.5, 0.5, 2, 2, 0.5])

# The external spikes are so many that a noisy current with their mean and variance stands for them.
NEURON = """
dv/dt = (-65*mV - v)/(10*ms) + (I + bias + drive)/capacitance : volt (unless refractory)
dI/dt = -I/tau_syn + noise*sqrt(2/tau_syn)*xi : amp
bias : amp (constant)
noise : amp (constant)
drive : amp (linked)
"""


def build(scale):
    """The network, a group that holds what is trained, a counter and each neuron's population."""
    random, sizes = np.random.default_rng(0), np.round(SIZES * scale).astype(int)
    population, starts = np.repeat(range(8), sizes), np.r_[0, sizes.cumsum()]
    gains = [f"from_{name}" for name in NAMES]
    knobs = b2.NeuronGroup(8, "drive : amp\n" + "\n".join(f"{g} : 1" for g in gains), name="knobs")
    knobs.set_states(dict.fromkeys(gains, 1))
    cells = b2.NeuronGroup(
        len(population),
        NEURON,
        "euler",
        threshold="v > -50*mV",
        reset="v = -65*mV",
        refractory=2 * ms,
        namespace={"capacitance": 250 * pF, "tau_syn": TAU_SYN},
        name="cells",
    )
    cells.drive = b2.linked_var(knobs, "drive", index=population)
    cells.v = random.uniform(-70, -52, len(cells)) * mV

    # Fewer, larger weights keep the input's variance, and a constant current keeps its mean.
    weights = np.tile([1.0, -4], (8, 4)) * WEIGHT
    weights[0, 2] *= 2
    in_degrees = -np.log1p(-CONNECTIVITY) * SIZES
    missing = (1 - np.sqrt(scale)) * (in_degrees * weights * FULL_SCALE_RATES).sum(1)
    external = EXTERNAL_INPUTS * 8 * Hz
    cells.bias = ((external * WEIGHT + missing) * TAU_SYN)[population]
    cells.noise = (WEIGHT * np.sqrt(external * TAU_SYN / 2))[population]

    counter = b2.SpikeMonitor(cells, record=False, name="counter")
    net = b2.Network(knobs, cells, counter)
    for source, gain in enumerate(gains):
        onto = np.repeat(range(8), np.round(in_degrees[:, source] * scale * sizes).astype(int))
        i = random.integers(starts[source], starts[source + 1], len(onto))
        j = random.integers(starts[onto], starts[onto + 1])
        order = np.lexsort((j, i))
        model = "w : amp\ngain : 1 (linked)\nonto : integer (constant)"
        synapses = b2.Synapses(cells, cells, model, on_pre="I_post += w*gain")
        synapses.connect(i=i[order], j=j[order])
        synapses.onto = onto[order]
        synapses.gain = b2.linked_var(knobs, gain, index="onto")
        spread = random.normal(1, 0.1, len(onto))
        synapses.w = weights[onto[order], source] / np.sqrt(scale) * spread
        delay = 0.8 if source % 2 else 1.5
        synapses.delay = random.normal(delay, delay / 2, len(onto)).clip(0.1) * ms
        net.add(synapses)
    return net, knobs, counter, population


def rates_of(counts, population, duration):
    """The mean rate of each population, in Hz, from (trials, neurons) of counts."""
    totals = counts.new_zeros(8).index_add(0, torch.from_numpy(population), counts.mean(0))
    return totals / torch.tensor(np.bincount(population)) / float(duration)


def tune(model, population, targets, steps, window=60 * ms, measured=700 * ms):
    """Gauss-Newton steps on the rates' logarithms.

    Inhibition couples the rates so tightly that Adam, on one loss, would need thousands of steps.
    The simulation goes on from step to step, so that no window holds the first transient.
    """
    parameters, slopes = [*model.parameters()], None
    with torch.no_grad():
        state = model(duration=100 * ms, trials=2).state
    for step in range(steps):
        with torch.no_grad():
            out = model(duration=measured, state=model(duration=window, state=state).state)
        rates, state = rates_of(out["counter"].count, population, measured).clamp(0.05), out.state
        print(f"step {step:2}, rate over target:", (rates / targets).numpy().round(2))
        if step % 2 == 0:
            short = rates_of(
                model(duration=window, state=state)["counter"].count, population, window
            )
            rows = (
                torch.autograd.grad(each, parameters, retain_graph=True) for each in short / rates
            )
            found = torch.stack([torch.cat(row) for row in rows])
            slopes = found if slopes is None else (slopes + found) / 2
        misses = (targets / rates).log().float()
        move = slopes.T @ torch.linalg.solve(slopes @ slopes.T + 0.02 * torch.eye(8), misses)
        move *= min(0.6, 2.4 * (1 - step / steps), 0.3 / move.abs().max())
        with torch.no_grad():
            for parameter, change in zip(parameters, move.split(8), strict=True):
                parameter += change


def main(scale=0.1, steps=16, measured=3000 * ms, settling=200 * ms):
    torch.manual_seed(0)
    b2.seed(0)
    b2.prefs.codegen.target = "numpy"
    started = time.perf_counter()
    net, knobs, counter, population = build(scale)
    train = {f"knobs.from_{name}": bl.Trainable(bounds=(0.25, 4), scale=0.25) for name in NAMES}
    model = bl.mirror(net, train=train | {knobs.drive: bl.Trainable(scale=100 * pA)}, namespace={})
    with torch.no_grad():
        out = model(duration=measured, state=model(duration=settling, trials=2).state)
    first = rates_of(out["counter"].count, population, measured)
    targets = first * torch.tensor(CHANGE)
    tune(model, population, targets, steps)
    print(f"Built and tuned in {time.perf_counter() - started:.0f} s. Now in Brian2:")

    model.to_brian(net)
    net.run(settling, namespace={})
    before = counter.count[:].copy()
    net.run(measured, namespace={})
    reached = rates_of(torch.tensor(counter.count[:] - before)[None].double(), population, measured)
    for name, *rates in zip(NAMES, first, targets, reached, strict=True):
        print("{:5} started at {:5.2f} Hz, target {:5.2f}, reached {:5.2f}".format(name, *rates))
    print(f"The largest miss is {(worst := float((reached / targets - 1).abs().max())):.1%}.")
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=0.1, help="of the paper's neurons")
    parser.add_argument("--steps", type=int, default=16)
    main(**vars(parser.parse_args()))
