"""Hodgkin-Huxley cells with dendrites, beside Jaxley and Brian2's cpp_standalone.

The sodium and potassium densities of every compartment are trained on the soma's voltage.
"""

import os
import runpy
import tempfile
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import alone, contender, megabytes, race

DT, REST = 0.025, {"m": 0.0529, "h": 0.5961, "n": 0.3177}  # ms, and the gates at -65 mV


def random_cell(branches, seed=0):
    """Each branch as (parent, length, diameter, compartments), in um. The first is the soma."""
    random, cell, tips = np.random.default_rng(seed), [(-1, 20.0, 20.0, 1)], [0]
    while len(cell) < branches:
        parent = tips.pop(random.integers(len(tips)))
        for length in random.uniform(20, 140, 2):
            tips.append(len(cell))
            cell.append((parent, length, min(max(0.7 * cell[parent][2], 0.6), 3), int(length / 18)))
    return cell


def job(branches, trials, steps):
    """Currents in nA, and the voltage that is wanted, in mV."""
    levels = np.linspace(0.3, 1, trials)[:, None] * branches**0.5 / 5
    wave = np.sin(np.arange(steps) * DT / 3 + levels)
    cell = random_cell(branches)
    size = sum(branch[3] for branch in cell)
    return SimpleNamespace(cell=cell, size=size, currents=levels * (1 + wave / 2), wanted=wave - 55)


def in_brian(c, currents):
    import brian2 as b2

    sections = [b2.Cylinder(width * b2.um, n, length * b2.um) for _, length, width, n in c.cell]
    for number, (parent, *_) in enumerate(c.cell[1:], 1):
        sections[parent][f"child{number}"] = sections[number]
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dendrites.py"))
    equations, density = example["EQUATIONS"].replace("-60*mV", "-54.3*mV"), example["DENSITY"]
    stimulus = b2.TimedArray(currents * b2.nA, DT * b2.ms)
    cell = b2.SpatialNeuron(
        sections[0],
        equations,
        Cm=1 * b2.uF / b2.cm**2,
        Ri=100 * b2.ohm * b2.cm,
        method="exponential_euler",
        namespace={"stimulus": stimulus, "g_leak": 0.3 * density},
        dt=stimulus.dt * b2.second,
    )
    cell.set_states({"v": -65 * b2.mV, "g_na": 120 * density, "g_k": 36 * density, **REST})
    cell.electrode = np.arange(len(cell)) == 0
    soma = b2.StateMonitor(cell, "v", 0, when="end")
    return b2.Network(cell, soma), cell, stimulus, soma


def ours(c, trains=True):
    import brian2 as b2
    import torch

    import brainlearn as bl

    b2.prefs.codegen.target = "numpy"
    net, cell, stimulus, soma = in_brian(c, c.currents[0])
    currents, wanted = (torch.tensor(each).float() for each in (c.currents * 1e-9, c.wanted))
    torch.optim.Adam([currents])  # whose first use imports much of torch
    mirror = bl.mirror  # which imports the rest of brainlearn

    @cache
    def built():
        model = mirror(net, stimulus, [cell.g_na, cell.g_k], {})
        return model, torch.optim.Adam(model.parameters(), 1e-8)

    def step():
        model, optimiser = built()
        with torch.set_grad_enabled(trains):
            loss = (model(currents)[soma].v[..., 0] * 1e3 - wanted).square().mean()
        if trains:
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return loss.item()

    return step


def brians(c):
    """One cell runs all the trials in a row."""
    import brian2 as b2
    from forward import in_standalone

    def build():
        net = in_brian(c, c.currents.ravel())[0]
        return net, SimpleNamespace(count=np.zeros(1)), c.currents.size * DT * b2.ms, {}

    return in_standalone(build, 0)


def jaxleys(c):
    from peer_jaxley import training_step

    return training_step(c, DT)


def first_use(make, c):
    """The seconds of a first step with a cold cache, the MB that it adds, and the peak."""
    with tempfile.TemporaryDirectory() as os.environ["BRAINLEARN_CACHE"]:
        step = make(c)
        before, start = megabytes("VmRSS"), time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    peak = megabytes("VmHWM")
    return f"{seconds:.1f} s, {peak - before:.0f} of {peak:.0f} MB"


def main():
    print(
        "\n| Compartments | Trials | Steps | Step, ms | Jaxley | Ratio | Forward, times Brian2",
        end="",
    )
    print(" | First step | Jaxley's |\n" + "|---" * 9 + "|")
    for sizes in (23, 12, 1500), (251, 6, 800):
        c = job(*sizes)
        own = {"step": contender(ours, c), "forward": contender(ours, c, False)}
        peers = {"Jaxley": contender(jaxleys, c), "Brian2": contender(brians, c)}
        times = race(own | peers, rounds=3, repeats=2)
        step, forward, jaxley, brian = times.values()
        assert abs(step.first / jaxley.first - 1) < 0.01, "the two solve different problems"
        cells = [c.size, *sizes[1:], round(step.ms), round(jaxley.ms)]
        cells += [f"{jaxley.ms / step.ms:.1f}", f"{brian.ms / forward.ms:.1f}"]
        cells += [alone(first_use, make, c) for make in (ours, jaxleys)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("\n| Compartments | Step of 4 trials of 400 steps, ms | First step |\n|---|---|---|")
    for c in (job(branches, 4, 400) for branches in (25, 251, 2511)):
        step = race({"step": contender(ours, c)}, rounds=2)["step"]
        print(f"| {c.size:,} | {step.ms:.0f} | {alone(first_use, ours, c)} |", flush=True)
