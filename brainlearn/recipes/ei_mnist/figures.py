"""The figures of a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from brainlearn.datasets.mnist import CLASSES, SIDE
from brainlearn.recipes.ei_mnist.presets import MAX_RATE_HZ, Preset

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#666666"
_BAR = "-[,widthB=0.5,lengthB=0"


def topology(preset: Preset) -> Figure:
    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    panel = figure.subplots()
    panel.set(xlim=(-0.35, 2.35), ylim=(-1.3, 0.35), title="All connections are all-to-all")
    panel.set_axis_off()

    def group(x: float, y: float, text: str, colour: str) -> Any:
        box = {"boxstyle": "round,pad=0.7", "facecolor": colour, "edgecolor": _GREY}
        return panel.text(x, y, text, ha="center", va="center", bbox=box)

    def arrow(source: Any, target: Any, colour: str, head: str = "-|>", bend: float = 0) -> None:
        ends = {"patchA": source.get_bbox_patch(), "patchB": target.get_bbox_patch()}
        style = {"arrowstyle": head, "color": colour, "connectionstyle": f"arc3,rad={bend}"}
        panel.annotate(
            "", target.get_position(), source.get_position(), arrowprops=ends | style, zorder=4
        )

    pixels = group(0, 0, f"{SIDE * SIDE} pixels\nPoisson, 0-{MAX_RATE_HZ:g} Hz", "#eeeeee")
    exc = group(1, 0, f"{preset.excitatory:,} excitatory\nconductance LIF", "#cfe6f5")
    inh = group(1, -1, f"{preset.inhibitory:,} inhibitory\nconductance LIF", "#f8dcc6")
    readout = group(2, 0, f"{CLASSES} readout units\nmean voltage", "#eeeeee")
    arrow(pixels, exc, _BLUE)
    arrow(exc, readout, _BLUE)
    if preset.input_inhibition is not None:
        arrow(pixels, exc, _BLUE, head=_BAR, bend=0.45)
        panel.text(0.4, -0.42, "inhibits (trained)", ha="center", color=_BLUE)
    arrow(exc, inh, _GREY, bend=0.4)
    arrow(inh, exc, _GREY, head=_BAR, bend=0.4)
    for x in 0.5, 1.5:
        panel.text(x, 0.05, "trained", ha="center", color=_BLUE)
    panel.text(0.86, -0.6, "excites (fixed)", ha="right", color=_GREY)
    panel.text(1.14, -0.6, "inhibits (fixed)", color=_GREY)
    return figure


def learning_curves(history: Any) -> Figure:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    loss, accuracy, rates = figure.subplots(1, 3)
    epochs = [epoch.number for epoch in history]
    for panel, metric, chance in (loss, "loss", np.log(CLASSES)), (accuracy, "accuracy", 0.1):
        for part, colour in ("train", _BLUE), ("validation", _ORANGE):
            values = [getattr(epoch, part)[metric] for epoch in history]
            panel.plot(epochs, values, ".-", color=colour, label=part)
        panel.axhline(chance, color=_GREY, linestyle="--", label="chance")
    for group, colour in ("excitatory", "#009e73"), ("inhibitory", "#cc79a7"):
        values = [epoch.validation.rates[f"{group[:3]}_spikes"] for epoch in history]
        rates.plot(epochs, values, ".-", color=colour)
    loss.set(ylabel="cross-entropy")
    accuracy.set(ylabel="accuracy", ylim=(0, 1))
    rates.set(ylabel="rate on validation digits (Hz)", ylim=(0, None))
    for panel in loss, accuracy, rates:
        panel.axvline(history.selected.number, color=_GREY, linestyle=":", label="selected")
        panel.set(xlabel="epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(*loss.get_legend_handles_labels(), loc="outside lower left", ncols=4)
    rates.legend(rates.lines[:2], ["excitatory", "inhibitory"])
    return figure


def outputs(logits: Mapping[str, np.ndarray], labels: np.ndarray) -> Figure:
    """Each checkpoint's readout for the same digits, sorted by class, and on the same spikes."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels, order = figure.subplots(1, len(logits), sharey=True), np.argsort(labels)
    centred = {name: each - each.mean(1, keepdims=True) for name, each in logits.items()}
    limit = max(np.abs(each).max() for each in centred.values()) or 1
    for panel, (name, values) in zip(panels, reversed(centred.items()), strict=True):
        image = panel.imshow(values[order].T, "RdBu_r", aspect="auto", vmin=-limit, vmax=limit)
        chosen = values[order].argmax(1)
        right = chosen == labels[order]
        for which, marker, label in (right, "k.", "right answer"), (~right, "kx", "wrong answer"):
            panel.plot(np.flatnonzero(which), chosen[which], marker, markersize=4, label=label)
        panel.set(
            title=f"{name}, {right.sum()} of {len(right)} right",
            xlabel="validation digits, by class",
            yticks=range(CLASSES),
        )
        classes, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
        panel.set_xticks(starts + (counts - 1) / 2, classes)
    panels[0].set(ylabel="readout unit")
    figure.colorbar(image, ax=panels, label="mean voltage, less the digit's average")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
