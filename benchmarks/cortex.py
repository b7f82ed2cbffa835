"""One trial of a sparse cortical network, with every default, beside Brian2's cpp_standalone."""

import brian2 as b2
import numpy as np
import torch
from brian2 import ms, mV
from forward import CUBA, DURATION, in_standalone
from harness import contender, race

import brainlearn as bl

CELLS, FAN_OUT = 5000, 200
STATIC = {"model": "w : volt", "on_pre": "ge += w"}
STDP = {
    "model": """w : volt
    dbefore/dt = -before/(17*ms) : volt (event-driven)
    dafter/dt = -after/(34*ms) : volt (event-driven)""",
    "on_pre": "ge += w; before += 0.002*mV; w = clip(w - after, 0*mV, 4*mV)",
    "on_post": "after += 0.001*mV; w = clip(w + before, 0*mV, 4*mV)",
}


def network(kind, size=CELLS):
    random = np.random.default_rng(0)
    spiking = {"threshold": "v > -50*mV", "reset": "v = -60*mV", "refractory": 2 * ms}
    cells = b2.NeuronGroup(size, CUBA.replace("49*mV", "45*mV"), "exact", **spiking)
    cells.v = random.uniform(-60, -50, size) * mV
    split = size * 4 // 5
    links = [
        b2.Synapses(cells[:split], cells, **(STDP if kind == "STDP" else STATIC)),
        b2.Synapses(cells[split:], cells, "w : volt", on_pre="gi -= w"),
    ]
    for link, weight in zip(links, [0.6, 3.2] * mV, strict=True):
        possible = len(link.source) * size
        pairs = np.sort(random.integers(possible, size=len(link.source) * FAN_OUT))
        i, j = np.divmod(pairs, size)
        link.connect(i=i, j=j)
        link.w = weight
        if kind == "delays":
            link.delay = random.uniform(0.1, 4, len(i)) * ms
    counts = b2.SpikeMonitor(cells)
    return b2.Network(cells, links, counts), counts, links


def brians(kind, threads, size=CELLS, device="cpp_standalone"):
    return in_standalone(lambda: (*network(kind, size)[:2], DURATION, {}), threads, device)


def ours(kind, trains, size=CELLS, device="cpu", **options):
    b2.prefs.codegen.target = "numpy"
    net, counts, links = network(kind, size)
    model = bl.mirror(net, train=[link.w for link in links], namespace={}, **options).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-6)

    def step():
        with torch.set_grad_enabled(trains):
            count = model(duration=DURATION)[counts].count
        if trains:
            optimiser.zero_grad()
            (count - 2).square().mean().backward()
            optimiser.step()
        return count.mean().item() / float(DURATION)

    return step


def main():
    print(f"\n{CELLS:,} cells with {FAN_OUT} synapses each, one trial of {DURATION}, in ms\n")
    print("| | Hz | Brian2 | forward | times as fast | step | in runs | full gradient, in runs |")
    print("|---" * 8 + "|")
    for kind in "plain", "delays", "STDP":
        theirs = {threads: contender(brians, kind, threads) for threads in (0, 2)}
        own = {"forward": contender(ours, kind, False), "step": contender(ours, kind, True)}
        times = race(own | theirs, rounds=3, repeats=2)
        full = race({"step": contender(ours, kind, True, sampling=0)}, rounds=1, repeats=1)["step"]
        brian, forward, step = min(times[k].ms for k in theirs), times["forward"], times["step"]
        cells = f"{brian:.0f} | {forward.ms:.0f} | {brian / forward.ms:.1f} | {step.ms:.0f}"
        runs = f"{step.ms / brian:.1f} | {full.ms / brian:.0f}"
        print(f"| {kind} | {forward.first:.0f} | {cells} | {runs} |", flush=True)
