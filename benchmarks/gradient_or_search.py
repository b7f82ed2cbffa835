"""When gradients beat a search and when they lose, and how far each metric's gradient holds."""

import argparse
import time
from functools import cache

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms
from fitting import CELLS, DT, recordings, scores

import brainlearn as bl

SEEDS, LEARNING_RATES = range(3), (0.01, 0.03, 0.1)


def by_adam(model, loss, tensors, steps, rate):
    """The least loss on the way, whose values stay in the model. ``loss`` takes the progress."""
    optimiser, least = torch.optim.Adam(model.parameters(), rate), np.inf
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        out = model(*tensors, seed=0)
        if (now := loss(out, 1).item()) < least:
            least, best = now, {k: v.clone() for k, v in model.state_dict().items()}
        optimiser.zero_grad()
        loss(out, step / steps).backward()
        optimiser.step()
        schedule.step()
    model.load_state_dict(best)
    return least


def rates_by_weights(inputs, neurons):
    """The relative error of each neuron's rate, for several patterns of input."""

    def task(seed):
        random = np.random.default_rng(seed)
        source = b2.SpikeGeneratorGroup(inputs, [], [] * ms, dt=1 * ms)
        rules = {"threshold": "v > 1", "reset": "v = 0", "dt": 1 * ms}
        cells = b2.NeuronGroup(neurons, "dv/dt = -v/(20*ms) : 1", "exact", **rules)
        links = b2.Synapses(source, cells, "w : 1", on_pre="v += w", dt=1 * ms)
        links.connect()
        net = b2.Network(source, cells, links, b2.SpikeMonitor(cells, name="spikes"))
        chances = 0.2 * random.random((16, 1, inputs)) ** 2
        x = torch.tensor(random.random((16, 500, inputs)) < chances).float().to_sparse()
        links.w = random.uniform(0, 4 / inputs, len(links))
        wanted = bl.readouts.rate(bl.mirror(net, source)(x), "spikes")
        links.w = 1 / inputs

        def loss(out, _=1):
            return (bl.readouts.rate(out, "spikes") - wanted).norm() / wanted.norm()

        model = bl.mirror(net, source, {links.w: bl.Trainable((0, 4 / inputs))})
        return model, loss, [x], lambda least: least

    return task


@cache
def adex_recordings():
    return recordings("adex", SEEDS)


def spike_times(seed):
    """The held-out coincidence factor of an AdEx cell, after a fit of the van Rossum distance."""
    held_out, *fitted = adex_recordings()
    currents, trains = fitted[seed]
    bounds, random = CELLS["adex"][1], np.random.default_rng(seed)
    start = {name: low + random.random() * (high - low) for name, (low, high) in bounds.items()}
    current = b2.TimedArray(currents[0], dt=DT)
    cell = bl.load_equations("adex").group(1, dt=DT, namespace={"current": current}, **start)
    cell.run_regularly("I = current(t)")
    train = {name: bl.Trainable(pair) for name, pair in bounds.items()}
    net = b2.Network(cell, b2.SpikeMonitor(cell, name="spikes"))
    model = bl.mirror(net, current, train, namespace={})

    def loss(out, progress=1):
        return bl.metrics.van_rossum(out["spikes"], trains, 100 * ms * 0.1**progress).mean()

    def score(_):
        return scores("adex", [{name: model.value(name) for name in bounds}], held_out)[0]

    return model, loss, [torch.tensor(np.asarray(currents))], score


TASKS = {
    "Rates, 4 weights (error)": (rates_by_weights(4, 1), 100, 30),
    "Rates, 100 weights (error)": (rates_by_weights(20, 5), 200, 40),
    "AdEx spike times, 5 values (coincidence factor)": (spike_times, 100, 60),
}


def methods():
    """Adam has three learning rates, keeps the least loss, and is charged for that run alone."""
    print("| Task | Gradient | s | Search | s |\n|---|---|---|---|---|")
    for label, (task, steps, generations) in TASKS.items():
        rows = []
        for seed in SEEDS:
            tries = []
            for rate in LEARNING_RATES:
                model, loss, tensors, score = task(seed)
                began = time.process_time()
                least = by_adam(model, loss, tensors, steps, rate)
                tries.append((least, time.process_time() - began, score))
            least, seconds, score = min(tries, key=lambda each: each[0])
            row = [score(least), seconds]
            model, loss, tensors, score = task(seed)
            began = time.process_time()
            least = bl.search(model, loss, *tensors, generations=generations, progress=False).loss
            seconds = time.process_time() - began
            rows.append([*row, score(least), seconds])
        found, seconds = np.transpose(rows)[::2], np.median(rows, 0)[1::2]
        cells = (
            f"{', '.join(f'{x:.3f}' for x in a)} | {b:.1f}"
            for a, b in zip(found, seconds, strict=True)
        )
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def inhibitory_network(seed):
    names = {"mu": 1.0, "sigma": 0.35, "swing": 0.3, "J": 0.05, "tau": 10 * ms}
    model = """dv/dt = (drive - v)/tau + sigma*xi/sqrt(tau) : 1 (unless refractory)
               drive = mu + swing*sin(2*pi*20*Hz*t) : 1"""
    rules = {"threshold": "v > 1", "reset": "v = 0", "refractory": 2 * ms}
    cells = b2.NeuronGroup(100, model, "euler", namespace=names, dt=0.2 * ms, **rules)
    links = b2.Synapses(cells, cells, on_pre="v -= J", delay=2 * ms, namespace=names, dt=0.2 * ms)
    b2.seed(seed)
    links.connect(p=0.2)
    cells.v = "rand()"
    net = b2.Network(cells, links, b2.SpikeMonitor(cells, name="spikes"))
    return bl.mirror(net, train=["mu", "sigma", "swing", "J"])


def metric_ratios(seed):
    model, metrics = inhibitory_network(seed), bl.metrics

    def run(seed=None):
        return model(duration=300 * ms, trials=6, seed=seed)["spikes"]

    def psth_error(width):
        return (metrics.psth(run(), width) - metrics.psth(target, width)).mean(1).square().mean()

    with torch.no_grad():
        model.trained[0].raw *= 1.15
        target = run(1)
        model.trained[0].raw /= 1.15
    losses = {
        "`van_rossum`, 50 ms": lambda _: metrics.van_rossum(run(1), target, 50 * ms).mean(),
        "`van_rossum`, 5 ms": lambda _: metrics.van_rossum(run(1), target, 5 * ms).mean(),
        "`psth`, 10 ms": lambda _: psth_error(10 * ms),
        "`psth`, 2 ms": lambda _: psth_error(2 * ms),
        "`fano_factor`": lambda _: metrics.fano_factor(run(), 50 * ms).nanmean(),
        "`correlation`": lambda _: metrics.correlation(run(), 10 * ms).nanmean(),
        "`band_power`": lambda _: metrics.band_power(run(), 10 * Hz, 35 * Hz).mean(),
    }
    return {name: bl.check_gradient(model, loss, seed=seed).rows for name, loss in losses.items()}


def metric_gradients():
    print(
        "| Metric | Least ratio | Greatest | Wrong sign | Too noisy to tell |\n" + "|---" * 5 + "|"
    )
    reports = [*map(metric_ratios, SEEDS)]
    for name in reports[0]:
        rows = [row for report in reports for row in report[name]]
        ratios = [row.ratio for row in rows if row.verdict != "too noisy to tell"]
        unclear = len(rows) - len(ratios)
        wrong = sum(row.verdict == "wrong sign" for row in rows)
        print(f"| {name} | {min(ratios):.2f} | {max(ratios):.2f} | {wrong} | {unclear} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {"methods": methods, "metrics": metric_gradients}
    parser.add_argument("table", choices=tables)
    torch.set_num_threads(1)
    b2.prefs.codegen.target = "numpy"
    tables[parser.parse_args().table]()
