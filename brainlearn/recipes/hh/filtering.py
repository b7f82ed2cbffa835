"""The low-pass filter: train it, score it, draw it and use it."""

from argparse import Namespace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from brainlearn.recipes import runs
from brainlearn.recipes.hh import experiment, network
from brainlearn.recipes.hh.signals import AMPLITUDE, SAMPLE_RATE, baselines, square_waves

_SHOWN = 4


def _circuit(args: Namespace) -> network.Circuit:
    return network.build(channels=1, limit=AMPLITUDE, seed=args.seed)


def _examples(part: str, count: int, args: Namespace) -> experiment.Examples:
    return square_waves(count, experiment.generator_for(part, args.seed))


def run(args: Namespace) -> dict[str, Any]:
    circuit, train = _circuit(args), _examples("train", args.train_examples, args)
    validation = _examples("validation", experiment.VALIDATION_EXAMPLES, args)
    history = experiment.train(circuit, train, validation, args)
    if not runs.is_first_process():
        return {}
    test = _examples("test", args.test_examples, args)
    score = experiment.score(circuit, history, *test, args.simulator)
    others = baselines(train, test, args.seed)
    experiment.print_errors(score.metrics, others)
    runs.save_figure(args.out / "filter.png", _figure(*test, score.outputs))
    return score.metrics | {"baseline_mae": others}


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    circuit, (inputs, _) = experiment.restore(_circuit(args), args), _examples("test", _SHOWN, args)
    options = {"duration": network.duration_of(inputs)}
    return circuit.net, circuit.model, (inputs,), options


def filter_signal(folder: str | PathLike[str], signal: Any, simulator: str | None) -> np.ndarray:
    signal = np.asarray(signal, float)
    if signal.ndim not in (1, 2) or not signal.size:
        raise ValueError(f"the signal needs shape (samples,) or (signals, samples): {signal.shape}")
    if not np.isfinite(signal).all():
        raise ValueError("the signal holds NaN or infinity")
    args = runs.read_settings(Path(folder))
    if args.recipe != "hh-filter":
        raise ValueError(f"{folder} holds a run of {args.recipe}, not of hh-filter")
    circuit = experiment.restore(_circuit(args), args)
    inputs = torch.tensor(np.atleast_2d(signal.clip(-AMPLITUDE, AMPLITUDE))[..., None])
    with torch.no_grad():
        if simulator is None:
            outputs = network.respond(circuit.model.double(), inputs)
        else:
            outputs = experiment.simulate(circuit, inputs, simulator)
    return outputs.numpy().reshape(signal.shape)


def _figure(inputs: Tensor, targets: Tensor, outputs: Tensor) -> Figure:
    shown = min(_SHOWN, len(inputs))
    figure = Figure(figsize=(8, 1 + 1.6 * shown), layout="constrained")
    panels = figure.subplots(shown, sharex=True, squeeze=False)[:, 0]
    time = np.arange(targets.shape[1]) / SAMPLE_RATE
    for row, panel in enumerate(panels):
        panel.plot(time, inputs[row], ".-", color="0.7", linewidth=0.8, label="input")
        panel.plot(time, targets[row], color="black", linewidth=2.5, label="target")
        panel.plot(time, outputs[row], color="tab:orange", label="output, in Brian2")
        panel.set(ylim=(-0.9, 0.9), ylabel=f"test {row + 1}")
    panels[-1].set_xlabel("signal time (s)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
