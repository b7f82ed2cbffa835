"""Time forward runs beside Brian2's cpp_standalone, in float32, without compilation."""

import atexit
import os
import shutil
import tempfile
from types import SimpleNamespace

import brian2 as b2
import numpy as np
import torch
import workloads
from brian2 import ms, mV, nS, pF
from harness import contender, race
from tasks import make_data, task

import brainlearn as bl

DURATION = 200 * ms

# Benchmarks 2 and 3 of Brette et al. 2007, J. Comput. Neurosci. 23:349.
CUBA = """
dv/dt = (ge + gi - 49*mV - v)/(20*ms) : volt (unless refractory)
dge/dt = -ge/(5*ms) : volt
dgi/dt = -gi/(10*ms) : volt
"""
COBAHH = """
dv/dt = (10*nS*(-60*mV - v) - ge*v + gi*(-80*mV - v)
         + 20000*nS*m**3*h*(50*mV - v) + 6000*nS*n**4*(-90*mV - v))/capacitance : volt
dm/dt = (1.28*(1 - m)/exprel((13 - u)/4) - 1.4*m/exprel((u - 40)/5))/ms : 1
dh/dt = (0.128*exp((17 - u)/18)*(1 - h) - 4*h/(1 + exp((40 - u)/5)))/ms : 1
dn/dt = (0.16*(1 - n)/exprel((15 - u)/5) - 0.5*exp((10 - u)/40)*n)/ms : 1
dge/dt = -ge/(5*ms) : siemens
dgi/dt = -gi/(10*ms) : siemens
u = v/mV + 63 : 1
"""


def balanced_network(kind, size=4000):
    """The same cells and synapses on every device, and a monitor that counts their spikes."""
    rng = np.random.default_rng(0)
    if kind == "CUBA":
        options = {"threshold": "v > -50*mV", "reset": "v = -60*mV", "refractory": 5 * ms}
        cells = b2.NeuronGroup(size, CUBA, method="exact", **options)
        cells.v = rng.uniform(-60, -50, size) * mV
        effects = "ge += 1.62*mV", "gi -= 9*mV"
    else:
        options = {"threshold": "v > -20*mV", "refractory": 3 * ms, "method": "exponential_euler"}
        cells = b2.NeuronGroup(size, COBAHH, namespace={"capacitance": 200 * pF}, **options)
        cells.v = rng.normal(-65, 5, size) * mV
        cells.ge, cells.gi = rng.normal(40, 15, size) * nS, rng.normal(200, 120, size) * nS
        effects = "ge += 6*nS", "gi += 67*nS"
    counts = b2.SpikeMonitor(cells, record=False)
    net = b2.Network(cells, counts)
    for sources, effect in zip(
        (cells[: size * 4 // 5], cells[size * 4 // 5 :]), effects, strict=True
    ):
        synapses = b2.Synapses(sources, cells, on_pre=effect)
        i, j = np.nonzero(rng.random((len(sources), size), dtype=np.float32) < 80 / size)
        synapses.connect(i=i, j=j)
        net.add(synapses)
    return net, counts


def w1_end_to_end():
    """W1's trials one after another, which is Brian2's fastest way to run them."""
    c = task("W1")
    data = make_data(c)
    b2.defaultclock.dt = c.dt * ms
    step, trial, unit = np.nonzero(data.x)
    source = b2.SpikeGeneratorGroup(c.n_in, unit, (step + trial * c.steps) * c.dt * ms)
    parts = workloads.w1(c, data, source)
    kept = [each for each in parts.objects if not isinstance(each, b2.StateMonitor)]
    for group in kept[1:3]:
        group.run_regularly("v = e_leak; ge = 0; gi = 0", dt=c.steps * c.dt * ms)
    counts = b2.SpikeMonitor(parts.hidden, record=False)
    namespace = {name: value for name, value in vars(c).items() if name != "dt"}
    return b2.Network(kept, counts), counts, c.batch * c.steps * c.dt * ms, namespace


def standalone(kind, threads):
    b2.prefs.core.default_float_dtype = np.float32
    if kind == "W1":
        return in_standalone(w1_end_to_end, threads)
    return in_standalone(lambda: (*balanced_network(kind), DURATION, {}), threads)


def in_standalone(build, threads, device="cpp_standalone"):
    """``build`` gives a network, its spike counter, a duration and a namespace."""
    b2.set_device(device, build_on_run=False)
    b2.prefs.devices.cpp_standalone.openmp_threads = threads
    b2.prefs.devices.cpp_standalone.extra_make_args_unix = [f"-j{os.cpu_count()}"]
    b2.BrianLogger.log_level_error()
    net, counts, duration, namespace = build()
    net.run(duration, namespace=namespace)
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    b2.device.build(directory=folder, run=False, with_output=False)

    def run():
        b2.device.run(with_output=False)
        return SimpleNamespace(seconds=b2.get_device()._last_run_time, spikes=counts.count[:].sum())

    return run


def mirrored(kind, trials=None):
    b2.prefs.codegen.target = "numpy"
    if kind == "W1":
        c = task("W1")
        parts = workloads.build(c, make_data(c))
        model, counts, tensors, options = parts.model, parts.counts, [parts.x], {}
    else:
        net, counts = balanced_network(kind)
        model, tensors, options = bl.mirror(net), [], {"duration": DURATION, "trials": trials}

    @torch.no_grad()
    def run():
        return SimpleNamespace(spikes=model(*tensors, **options)[counts].count.sum().item())

    return run


def main():
    print("\nForward only, ms. Brian2's time is the better of one thread and two\n")
    print("| | trials | brainlearn | Brian2 | ratio | spikes in a trial, ours and Brian2's |")
    print("|---|---|---|---|---|---|")
    for kind, batches in ("W1", [64]), ("CUBA", [1, 16]), ("COBAHH", [1, 16]):
        ours = {trials: contender(mirrored, kind, trials) for trials in batches}
        theirs = {f"{threads} threads": contender(standalone, kind, threads) for threads in (0, 2)}
        times = race(ours | theirs, rounds=3, repeats=2)
        brian = min((times[name] for name in theirs), key=lambda each: each.ms)
        for trials in batches:
            runs = 1 if kind == "W1" else trials
            mine, total = times[trials], brian.ms * runs
            spikes = f"{mine.first.spikes / trials:.0f}, {brian.first.spikes * runs / trials:.0f}"
            cells = f"{mine.ms:.1f} | {total:.1f} | {total / mine.ms:.1f} | {spikes}"
            print(f"| {kind} | {trials} | {cells} |", flush=True)
