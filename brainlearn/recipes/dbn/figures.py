"""The deep belief network's figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

_SIDE = 28
_VARIED = {
    "input_rate": "input spikes/s",
    "latency_ms": "input spikes/s",
    "noise": "share of input spikes at random pixels",
    "mismatch": "coefficient of variation of each weight",
    "bits": "weight format",
}


def over_time(times_ms: np.ndarray, accuracies: np.ndarray, rate_accuracy: float) -> Figure:
    """How the answers improve as a trial goes on."""
    figure = Figure(figsize=(5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(times_ms, accuracies, label="spikes in Brian2")
    axes.axhline(rate_accuracy, color="grey", linestyle="--", label="Siegert rates")
    axes.legend(loc="lower right")
    _label_accuracy(axes, "time (ms)")
    return figure


def digits(generated: Tensor, first_weights: Tensor) -> Figure:
    """What each label evokes at the input, over the weights of some first hidden units."""
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False).flat
    top.suptitle("Input spikes, running top-down from each label")
    bottom.suptitle("Weights onto the first hidden units (red excites)")
    for axes, image in zip(top.subplots(1, len(generated)), generated, strict=True):
        axes.imshow(image.reshape(_SIDE, _SIDE), cmap="gray_r", vmin=0)
    for axes, image in zip(bottom.subplots(1, len(generated)), first_weights.T, strict=False):
        limit = float(image.abs().max()) or 1.0
        axes.imshow(image.reshape(_SIDE, _SIDE), cmap="RdBu_r", vmin=-limit, vmax=limit)
    for axes in figure.axes:
        axes.set(xticks=[], yticks=[])
    return figure


def sweeps(found: Mapping[str, Any]) -> Figure:
    """A panel for each sweep."""
    figure = Figure(figsize=(max(3.3 * len(found), 5), 3.2), layout="constrained")
    panels = figure.subplots(1, len(found), squeeze=False)[0]
    for axes, (name, points) in zip(panels, found.items(), strict=True):
        if name == "bits":
            for (rounding, by_format), marker in zip(points.items(), "s^o", strict=True):
                axes.plot([*by_format], [*by_format.values()], marker=marker, label=rounding)
            axes.legend(loc="lower right")
        else:
            axes.plot([*map(float, points)], np.array([*points.values()], float), "o-")
        if name == "latency_ms":
            axes.set(xlabel=_VARIED[name], ylabel="mean latency (ms)", ylim=(0, None))
            axes.grid(alpha=0.3)
        else:
            _label_accuracy(axes, _VARIED[name])
    return figure


def _label_accuracy(axes: Any, xlabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel="accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
