"""Draw several results of one network on top of each other."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from brainlearn.comparison.recorded import RecordedResult

_MOST_PANELS = 8
# A wide, pale stroke lies under narrow ones, so a spike that one side lacks stands out.
_STYLES: list[dict[str, Any]] = [
    {"marker": "o", "color": "#8ec7ec", "markersize": 1.0, "markeredgewidth": 0},
    {"marker": "|", "color": "#111111", "markersize": 0.8, "markeredgewidth": 0.7},
    {"marker": "_", "color": "#d55e00", "markersize": 0.8, "markeredgewidth": 0.7},
    {"marker": "x", "color": "#009e73", "markersize": 0.6, "markeredgewidth": 0.5},
    {"marker": ".", "color": "#cc79a7", "markersize": 0.4, "markeredgewidth": 0},
]


def overlaid_rasters(
    runs: Sequence[tuple[Mapping[str, RecordedResult], Mapping[str, tuple[str, str]]]],
    trial: int,
    title: str,
    mark: tuple[str, float, int] | None = None,
    path: str | Path | None = None,
) -> Figure:
    """Each run has every side's result, and its watched (group, event)s, which get a panel each.

    Runs are laid end to end. ``mark`` is a (group, time, neuron) to point at.
    """
    first = next(iter(runs[0][0].values()))
    if not 0 <= trial < first.trials:
        raise IndexError(f"there is no trial {trial}; the run has {first.trials}")
    spikes: dict[tuple[str, str], dict[str, list[np.ndarray]]] = {}
    size_of, end = {}, first.schedule.start
    for results, watched in runs:
        for side, result in results.items():
            for name, source in watched.items():
                times, neurons = (result.recording.row(f"{name}.{x}", trial) for x in "ti")
                found = np.stack([times + (end - result.schedule.start), neurons])
                spikes.setdefault(source, {}).setdefault(side, []).append(found)
                size_of[source] = result.member(name).size
        end += result.schedule.duration
    shown = sorted(spikes, key=lambda source: not mark or source[0] != mark[0])
    shown = [source for source in spikes if source in shown[:_MOST_PANELS]]
    sizes, sides = [size_of[source] for source in shown] or [1], {x: 0 for r, _ in runs for x in r}
    heights = np.clip(np.sqrt(sizes) / 4, 1, 3.5).tolist()
    figure = _new_figure(path is not None, figsize=(9, 1.1 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(sizes), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    styles = dict(zip(sides, _STYLES if len(sides) > 1 else _STYLES[1:], strict=False))
    for panel, (group, event), size, height in zip(panels, shown, sizes, heights, strict=False):
        points = float(np.clip(120 * height / size, 3.5, 7))
        for side, parts in spikes[group, event].items():
            (times, neurons), style = np.hstack(parts), styles[side]
            sized = style | {"markersize": points * style["markersize"]}
            panel.plot(times * 1e3, neurons, linestyle="", rasterized=True, **sized)
        if mark and mark[0] == group:
            panel.plot(mark[1] * 1e3, mark[2], "o", color="red", fillstyle="none", markersize=14)
        panel.set(
            ylabel=group if event == "spike" else f"{group}\n{event}", ylim=(-0.7, size - 0.3)
        )
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    if not shown:
        panels[0].text(0.5, 0.5, "no group can spike", ha="center", transform=panels[0].transAxes)
        panels[0].set_yticks([])
    start, duration = first.schedule.start * 1e3, (end - first.schedule.start) * 1e3 or 1
    panels[-1].set(xlabel="time (ms)", xlim=(start, start + duration))
    handles = [
        Line2D([], [], linestyle="", label=side, **style | {"markersize": 8 * style["markersize"]})
        for side, style in styles.items()
    ]
    if mark:
        ring = {"marker": "o", "color": "red", "fillstyle": "none", "linestyle": ""}
        handles.append(Line2D([], [], label="first divergence", **ring))  # type: ignore[arg-type]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    hidden = len(spikes) - len(shown)
    figure.suptitle(title + f"; {hidden} more groups not shown" * bool(hidden), fontsize=11)
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def _new_figure(saved: bool, **options: Any) -> Figure:
    """A figure that is only saved stays out of pyplot, which would keep it for good."""
    if saved:
        return Figure(**options)
    from matplotlib import pyplot

    return pyplot.figure(**options)
