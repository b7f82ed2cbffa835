"""Time a training step of each workload beside JAX and Spyx."""

import statistics

from harness import contender, race, training_step
from tasks import ODD_SIZES, TASKS, task


def contenders(c):
    ours = {
        "brainlearn": contender(training_step, "workloads", c),
        "full gradient": contender(training_step, "workloads", c, sampling=0),
    }
    peers = {"JAX": contender(training_step, "peer_jax", c)}
    if c.key in ("W2", "W4"):
        peers["Spyx"] = contender(training_step, "peer_jax", c, spyx=True)
    return ours, peers


def table(title, tasks):
    """Print a row for each task, and return their times."""
    print(f"\n{title}, ms for a training step\n")
    print("| | brainlearn | JAX | Spyx | ratio | with the full gradient | first losses |")
    print("|---" * 7 + "|")
    rows, ratios = {}, []
    for c in tasks:
        ours, peers = contenders(c)
        times = race(ours | peers)
        fastest = min(times[name].ms for name in peers)
        ratios.append([fastest / times[name].ms for name in ours])
        cells = [f"{times[n].ms:.1f}" if n in times else "" for n in ("brainlearn", "JAX", "Spyx")]
        cells += [f"{ratio:.1f}" for ratio in ratios[-1]]
        cells.append(", ".join(f"{times[name].first[0]:.4f}" for name in ("brainlearn", "JAX")))
        print(f"| {c.key} | {' | '.join(cells)} |", flush=True)
        rows[c.key] = {name: each.ms for name, each in times.items()}
    means = [f"{statistics.geometric_mean(column):.1f}" for column in zip(*ratios, strict=True)]
    print(f"| geometric mean | | | | {' | '.join(means)} | |")
    return rows


def input_forms():
    c = task("W1")
    forms = {
        f"{form} input": contender(training_step, "workloads", c, form=form)
        for form in ("dense", "rates")
    }
    times = race(forms | {"JAX": contender(training_step, "peer_jax", c, form="dense")})
    print(f"\nW1 beside JAX with dense input, which takes {times['JAX'].ms:.1f} ms\n")
    for name in forms:
        print(f"- {name}: {times[name].ms:.1f} ms, ratio {times['JAX'].ms / times[name].ms:.1f}")


def chart(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.2), layout="constrained")
    colours = {"brainlearn": "#1f77b4", "JAX": "#999999", "Spyx": "#cccccc"}
    titles = {"W1": "E-I MNIST", "W2": "recurrent LIF", "W3": "Hodgkin-Huxley", "W4": "wide"}
    for axes, (key, times) in zip(figure.subplots(1, len(rows)), rows.items(), strict=True):
        names = [name for name in colours if name in times]
        bars = axes.bar(
            names, [times[name] for name in names], color=[colours[name] for name in names]
        )
        axes.bar_label(bars, fmt="%.1f")
        axes.set(title=f"{key}: {titles[key]}", yticks=[], ymargin=0.2)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supylabel("ms for a training step", fontsize="medium")
    figure.savefig(path, dpi=110)


def main(chart_path=None):
    rows = table("The usual sizes", [task(key) for key in TASKS])
    if chart_path:
        chart(rows, chart_path)
    table("Sizes that are no multiple of a vector", [task(key, **ODD_SIZES[key]) for key in TASKS])
    input_forms()
