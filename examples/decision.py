"""Train a decision network until its choices follow a given psychometric curve.

The model is that of Wang (2002), Neuron 36:955, at a quarter of its size, without its synaptic
latency and under a stronger stimulus. Two pools of excitatory cells compete through shared
inhibition, and the one that fires more is the choice. As is usual for this model, the recurrent
input is pooled in a network_operation, which the mirror traces. The stimulus's gain and bias, and
the strength within each pool, are trained. Brian2 then runs the result itself.
"""

import argparse
import time

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms, nF, nS

import brainlearn as bl

EXCITATORY, INHIBITORY, SELECTIVE = 400, 100, 0.15
POOL, LARGER = round(SELECTIVE * EXCITATORY), 1600 / EXCITATORY
COHERENCES = torch.tensor([-0.2, -0.05, 0.1, 0.25, 0.4])
DURATION, DT = 600 * ms, 0.25 * ms
CELL = """
dv/dt = -((g_leak + g_gaba*S_gaba)*(v + 70*mV) + excitation*v)/C : volt (unless refractory)
excitation = g_ext*s_ext + g_ampa*S_ampa + g_nmda*S_nmda/(1 + exp(-0.062*v/mV)/3.57) : siemens
ds_ext/dt = -s_ext/(2*ms) : 1
S_ampa : 1
S_nmda : 1
S_gaba : 1 (shared)
"""
GLUTAMATE = """
ds_ampa/dt = -s_ampa/(2*ms) : 1
ds_nmda/dt = -s_nmda/(100*ms) + 0.5/ms*s_ampa*(1 - s_nmda) : 1
w_plus : 1 (shared)
"""


def wanted(coherence):
    """The chance of choosing pool A: an observer who leans towards B."""
    return torch.sigmoid((coherence - 0.1) / 0.1)


def cells(size, own, reset, refractory, capacitance, leak, external, *recurrent):
    names = {"C": capacitance, "g_leak": leak * nS, "g_ext": external * nS}
    for name, g in zip(("g_ampa", "g_nmda", "g_gaba"), recurrent, strict=True):
        names[name] = g * LARGER * nS
    group = b2.NeuronGroup(
        size, CELL + own, "euler", threshold="v > -50*mV", reset=f"v = -55*mV; {reset} += 1",
        refractory=refractory, namespace=names, dt=DT,
    )  # fmt: skip
    group.v, group.s_ext = "-55*mV + 4*mV*rand()", 4.8
    return group


def build():
    exc = cells(EXCITATORY, GLUTAMATE, "s_ampa", 2 * ms, 0.5 * nF, 25, 2.1, 0.05, 0.165, 1.3)
    gaba = "ds_gaba/dt = -s_gaba/(5*ms) : 1"
    inh = cells(INHIBITORY, gaba, "s_gaba", 1 * ms, 0.2 * nF, 20, 1.62, 0.04, 0.13, 1.0)
    exc.w_plus, exc.s_nmda, inh.s_gaba = 1.7, 0.1, 0.04
    pools = exc[:POOL], exc[POOL : 2 * POOL], exc[2 * POOL :]

    @b2.network_operation(dt=DT)
    def pooling():
        w_plus = exc.w_plus[:]
        w_minus = 1 - SELECTIVE * (w_plus - 1) / (1 - SELECTIVE)
        weights = np.array([[w_plus, w_minus, w_minus], [w_minus, w_plus, w_minus], [1, 1, 1]])
        for kind in "ampa", "nmda":
            totals = weights @ np.array([np.sum(getattr(pool, f"s_{kind}")) for pool in pools])
            setattr(exc, f"S_{kind}", np.repeat(totals, [len(pool) for pool in pools]))
            setattr(inh, f"S_{kind}", totals[2])
        exc.S_gaba = inh.S_gaba = np.sum(inh.s_gaba)

    rates = f"70*Hz*(1 + (1 - 2*int(i >= {POOL}))*(gain*coherence + bias))"
    names = {"gain": 1.0, "bias": 0.0, "coherence": 0.0}
    stimulus = b2.PoissonGroup(2 * POOL, rates, namespace=names, dt=DT)
    evidence = b2.Synapses(stimulus, exc, on_pre="s_ext += 1", dt=DT)
    evidence.connect(j="i")
    background = [b2.PoissonInput(group, "s_ext", 1000, 2.4 * Hz, 1) for group in (exc, inh)]
    spikes = b2.SpikeMonitor(exc[: 2 * POOL], record=False, name="spikes")
    return b2.Network(exc, inh, pooling, stimulus, evidence, background, spikes), exc


def lead_of_a(out):
    """In Hz, as (coherences, repeats)."""
    rates = bl.readouts.by_class(bl.readouts.rate(out, "spikes"), 2)
    return (rates[:, 0] - rates[:, 1]).view(len(COHERENCES), -1)


def trials(repeats):
    return COHERENCES.repeat_interleave(repeats)[:, None]


def choices(out):
    return (lead_of_a(out) > 0).float().mean(1)


@torch.no_grad()
def curve(model, repeats):
    return choices(model(trials(repeats), duration=DURATION, seed=2))


def mirrored():
    torch.manual_seed(0)
    b2.seed(0)
    b2.prefs.codegen.target = "numpy"
    net, exc = build()
    train = {"gain": bl.Trainable(scale=1), "bias": bl.Trainable(scale=0.2)}
    train[exc.w_plus] = bl.Trainable(bounds=(1.6, 1.9), scale=0.05)
    return net, bl.mirror(net, inputs="coherence", train=train, namespace={})


def fit(model, steps, repeats):
    optimiser = torch.optim.Adam(model.parameters(), 0.1, betas=(0.5, 0.95))
    slower = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
    for step in range(steps):
        out = model(trials(repeats), duration=DURATION)
        misses = choices(out) - wanted(COHERENCES)
        optimiser.zero_grad()
        # A choice has no gradient, so each miss pushes on the leads that made it.
        (misses * lead_of_a(out).mean(1)).sum().backward()
        optimiser.step()
        slower.step()
        values = (f"{np.ravel(model.value(k))[0]:.3f}" for k in range(3))
        print(f"step {step:2}: off by {misses.abs().mean():.2f}; gain, bias and w+", *values)


def main(steps=24, repeats=12, tested=200, confirmed=10):
    started, (net, model) = time.perf_counter(), mirrored()
    before = curve(model, tested)
    fit(model, steps, repeats)
    after = curve(model, tested)
    print(f"Trained and tested in {time.perf_counter() - started:.0f} s. Now in Brian2:")

    model.to_brian(net)
    coherences = trials(confirmed)
    report = bl.compare(model, net, coherences, duration=DURATION, seed=range(len(coherences)))
    print(report)
    print(f"\ncoherence  wanted  before  after ({tested} trials)  Brian2 ({confirmed} trials)")
    columns = COHERENCES, wanted(COHERENCES), before, after, choices(report.results["numpy"])
    for row in zip(*columns, strict=True):
        print("{:9.2f}  {:6.2f}  {:6.2f}  {:18.2f}  {:18.2f}".format(*row))
    return report, *(float((each - wanted(COHERENCES)).abs().mean()) for each in (before, after))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--confirmed", type=int, default=10, help="trials at each coherence")
    main(**vars(parser.parse_args()))
