"""What each feature costs: one recurrent network, small and large, changed in one way at a time."""

import subprocess
import sys
import time

import brian2 as b2
import torch
from brian2 import Hz, ms

import brainlearn as bl
from brainlearn.dbn.neuron import LIF, drive_of

STEPS = 200
FEATURES = (
    *("plain", "float64", "batch of 1", "noise", "trained time constants", "weights in mV"),
    *("sparse, 5 %", "uniform delay", "delay for each synapse", "trained delays"),
    *("summed variable", "gap junctions", "short-term plasticity", "STDP", "STDP, detached"),
)
SYNAPSES = {
    "STDP": {
        "model": "dA/dt = -A/(20*ms) : 1 (event-driven)\ndB/dt = -B/(20*ms) : 1 (event-driven)",
        "on_pre": "I += w; A += 1e-4; w = clip(w + B, -1, 1)",
        "on_post": "B -= 1e-4; w = clip(w + A, -1, 1)",
    },
    "short-term plasticity": {
        "model": "dx/dt = -x/(100*ms) : 1 (event-driven)",
        "on_pre": "I += w*(1 - x); x += 0.2*(1 - x)",
    },
    "summed variable": {"model": "J_post = w*tanh(v_pre) : 1 (summed)", "on_pre": None},
    "gap junctions": {"model": "J_post = w*(v_pre - v_post) : 1 (summed)", "on_pre": None},
    "uniform delay": {"delay": 5 * ms},
    "weights in mV": {"on_pre": "I += w*mV/(1e-3*volt)*gain", "namespace": {"gain": 1.0}},
}


def network(feature, size):
    b2.prefs.codegen.target, b2.defaultclock.dt = "numpy", 1 * ms
    b2.seed(0)
    noise = " + 0.1*xi/sqrt(tau)" if feature == "noise" else ""
    model = f"dv/dt = (I + J - v)/tau{noise} : 1\ndI/dt = -I/(5*ms) : 1\nJ : 1\ntau : second"
    cells = b2.NeuronGroup(size, model, threshold="v > 1", reset="v = 0", method="euler")
    cells.tau = 20 * ms
    source = b2.PoissonGroup(100, 20 * Hz)
    feed = b2.Synapses(source, cells, "w : 1", on_pre="I += w")
    options = {"model": "", "on_pre": "I += w", **SYNAPSES.get(feature.partition(",")[0], {})}
    loop = b2.Synapses(cells, cells, f"w : 1\n{options.pop('model')}", name="loop", **options)
    feed.connect()
    loop.connect(p=0.05 if feature.startswith("sparse") else 1)
    feed.w, loop.w = "0.24*rand()", "0.3*randn()/sqrt(N_pre)"
    train = [feed.w, loop.w, *[cells.tau] * (feature == "trained time constants")]
    if feature in ("delay for each synapse", "trained delays"):
        loop.delay = "10*ms*rand()"
        train += [loop.delay] * (feature == "trained delays")
    counts = b2.SpikeMonitor(cells, record=False)
    return b2.Network(source, cells, feed, loop, counts), train, counts


def best_ms(function, clock=time.perf_counter):
    times = []
    while len(times) < 2 or (len(times) < 9 and sum(times[1:]) < 0.5):
        start = clock()
        function()
        times.append(clock() - start)
    return 1000 * min(times)


def costs(feature, size, clock=time.perf_counter):
    net, train, counts = network(feature, size)
    dtype = torch.float64 if feature == "float64" else torch.float32
    detach = ["loop"] * feature.endswith("detached")
    model = bl.mirror(net, train=train, dtype=dtype, backend="cpp", detach=detach)
    trials = 1 if feature == "batch of 1" else 32

    def forward():
        return model(duration=STEPS * ms, trials=trials)[counts].count.square().mean()

    return best_ms(torch.no_grad()(forward), clock), best_ms(lambda: forward().backward(), clock)


def round_trip(size):
    net, train, _ = network("plain", size)
    model, options = bl.mirror(net, train=train), {"duration": STEPS * ms, "trials": 32}
    yield "to_brian", best_ms(lambda: model.to_brian(net))
    for simulator in ("numpy", "cpp_standalone"):
        yield (
            f"bl.simulate on {simulator}",
            best_ms(lambda s=simulator: bl.simulate(net, simulator=s, **options)),
        )
    yield (
        "bl.compare on cpp_standalone",
        best_ms(lambda: bl.compare(model, net, simulators=["cpp_standalone"], **options)),
    )


def siegert_rate():
    """In the deep belief network's first layer, on a batch of 100."""
    activations, weights = 0.01 * torch.rand(100, 784), 0.1 * torch.randn(784, 500)
    neuron, times = LIF(), []
    for _ in range(200):  # in turns, as in training
        start, drive = time.perf_counter(), drive_of(activations, weights)
        between, _ = time.perf_counter(), neuron.activation(drive)
        times.append([time.perf_counter() - between, between - start])
    return 1000 * torch.tensor(times).median(0).values


def main(sizes=(50, 300)):
    print(f"\nFeatures: ms forward, and forward with backward, for 32 trials of {STEPS} steps\n")
    print(f"| | {' | '.join(f'{size} neurons' for size in sizes)} |\n|---|{'---|' * len(sizes)}")
    for feature in FEATURES:
        cells = ("{:.1f}, {:.1f}".format(*costs(feature, size)) for size in sizes)
        print(f"| {feature} | {' | '.join(cells)} |", flush=True)
    for row in zip(*map(list, map(round_trip, sizes)), strict=True):
        print(f"| {row[0][0]} | {' | '.join(f'{time:.0f}' for _, time in row)} |", flush=True)
    print(
        "\nThe Siegert rate takes {:.2f} ms, and its two products {:.2f}.".format(*siegert_rate())
    )
    command = [sys.executable, "-m", "brainlearn.cli.main", "train", "--help"]
    start_up = best_ms(lambda: subprocess.run(command, check=True, capture_output=True))
    print(f"brainlearn train --help takes {start_up:.0f} ms.")
