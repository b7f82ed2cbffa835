"""The fuzzy controller: train it, score it and draw it."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from brainlearn.model import Mirror
from brainlearn.recipes import runs
from brainlearn.recipes.hh import experiment, mamdani, network

# In samples: the inputs are injected, and then the network runs free until it is read.
_INJECTED, _FREE = 4, 2
_AXIS = np.linspace(-1, 1, 21)
_STYLES: dict[str, dict[str, Any]] = {
    "Mamdani teacher": {"color": "black", "linewidth": 2.5},
    "network": {"color": "C1"},
}


def _circuit(args: Namespace) -> network.Circuit:
    return network.build(channels=2, limit=mamdani.LIMIT, seed=args.seed)


def _points(part: str, count: int, args: Namespace) -> np.ndarray:
    return experiment.generator_for(part, args.seed).uniform(-1, 1, (count, 2))


def _as_inputs(points: np.ndarray) -> Tensor:
    envelope = np.arange(_INJECTED + _FREE) < _INJECTED
    return torch.tensor(points[:, None] * envelope[:, None])


def _decide(model: Mirror, points: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return network.respond(model, _as_inputs(points))[:, -1].numpy()


def run(args: Namespace) -> dict[str, Any]:
    circuit, teacher = _circuit(args), mamdani.teacher()

    def examples(part: str, count: int) -> experiment.Examples:
        points = _points(part, count, args)
        return _as_inputs(points), torch.tensor(teacher(points)[:, None]).float()

    validation = examples("validation", experiment.VALIDATION_EXAMPLES)
    history = experiment.train(circuit, examples("train", args.train_examples), validation, args)
    if not runs.is_first_process():
        return {}

    # The mirror closes the loop. Brian2 then gets the points that it visited, in the test's batch.
    positions, visited, actions = mamdani.step_response(partial(_decide, circuit.model.double()))
    test_inputs, targets = examples("test", args.test_examples)
    grid = np.stack(np.meshgrid(_AXIS, _AXIS), -1).reshape(-1, 2)
    inputs = torch.cat([test_inputs, _as_inputs(grid), _as_inputs(visited)])
    score = experiment.score(circuit, history, inputs, targets, args.simulator)
    surface, replayed = np.split(score.outputs[len(targets) :, -1].numpy(), [len(grid)])

    wanted_positions, _, wanted_actions = mamdani.step_response(teacher)
    responses = (wanted_positions, wanted_actions), (positions, replayed)
    runs.save_figure(args.out / "surfaces.png", _surfaces(teacher(grid), surface))
    runs.save_figure(args.out / "step-response.png", _responses(responses))
    share = score.metrics["test_mae"] / (2 * mamdani.LIMIT)
    experiment.print_errors(score.metrics, {"zero": float(targets.abs().mean())})
    print(f"The network's error is {share:.2%} of the output range.")
    return score.metrics | {
        "test_mae_fraction_of_range": share,
        "loop_largest_position_gap": float(np.abs(positions - wanted_positions).max()),
        "loop_largest_mirror_gap": float(np.abs(replayed - actions).max()),
    }


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    circuit, inputs = experiment.restore(_circuit(args), args), _as_inputs(_points("test", 8, args))
    return circuit.net, circuit.model, (inputs,), {"duration": network.duration_of(inputs)}


def _surfaces(wanted: np.ndarray, learned: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    gap = learned - wanted
    shown = {
        "Mamdani teacher": (wanted, mamdani.LIMIT),
        "network, in Brian2": (learned, mamdani.LIMIT),
        "network minus teacher": (gap, np.abs(gap).max()),
    }
    for panel, (title, (values, reach)) in zip(figure.subplots(1, 3), shown.items(), strict=True):
        image = panel.pcolormesh(
            _AXIS, _AXIS, values.reshape(len(_AXIS), -1), cmap="RdBu_r", vmin=-reach, vmax=reach
        )
        panel.set(title=title, xlabel="error", ylabel="rate of the error", aspect="equal")
        figure.colorbar(image, label="control")
    return figure


def _responses(responses: tuple[tuple[np.ndarray, np.ndarray], ...]) -> Figure:
    figure = Figure(figsize=(7, 5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    upper.axhline(1, color="0.7", linestyle="--", label="set point")
    for (label, style), (positions, actions) in zip(_STYLES.items(), responses, strict=True):
        time = np.arange(len(positions)) * mamdani.CONTROL_PERIOD
        upper.plot(time, positions, label=label, **style)
        lower.step(time, actions, where="post", **style)
    upper.set_ylabel("position")
    upper.legend(loc="lower right")
    lower.set(xlabel="plant time (s)", ylabel="control")
    return figure
