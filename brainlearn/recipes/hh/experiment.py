"""Train the network, score it in Brian2, and load it again."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import brainlearn as bl
from brainlearn.recipes.hh.network import Circuit, duration_of, outputs_of, respond
from brainlearn.training import SELECTED

VALIDATION_EXAMPLES = 256

Examples = tuple[Tensor, Tensor]


def generator_for(part: str, seed: int) -> np.random.Generator:
    """The parts of the data are drawn independently, so the size of one changes no other."""
    return np.random.default_rng([seed, 1 + ["train", "validation", "test"].index(part)])


def errors_of(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Targets are for the last samples. The loss is the absolute error, rounded off near zero."""
    error = outputs[:, -targets.shape[1] :] - targets
    return {
        "loss": (error.square() + 0.01**2).sqrt().mean(),
        "mae": error.abs().mean(),
        "mse": error.square().mean(),
    }


def train(circuit: Circuit, examples: Examples, validation: Examples, args: Namespace) -> Any:
    """Leave the selected epoch in the mirror and the network, and return the history."""
    model = circuit.model.to(args.device)
    trainer = bl.Trainer(
        model,
        lambda model, inputs, targets: errors_of(respond(model, inputs), targets),
        torch.optim.Adam(model.parameters(), lr=0.03, betas=(0.9, 0.99)),
        out=args.out,
        schedule="cosine",
        clip=0.3,  # a cell that lingers at the edge of a spike makes a rare, huge gradient
        seed=args.seed,
    )
    history = trainer.fit(
        examples, validation, epochs=args.epochs, batch_size=16, resume=args.resume
    )
    model.cpu().to_brian(circuit.net, namespace={})
    return history


def restore(circuit: Circuit, args: Namespace) -> Circuit:
    bl.load_checkpoint(args.out / SELECTED, circuit.model)
    circuit.model.to_brian(circuit.net, namespace={})
    return circuit


def simulate(circuit: Circuit, inputs: Tensor, simulator: str) -> Tensor:
    options = {"duration": duration_of(inputs), "namespace": {}}
    return outputs_of(bl.simulate(circuit.net, {circuit.signal: inputs}, simulator, **options))


@dataclass(frozen=True)
class Score:
    """Brian2's outputs for every input, and the metrics on those that have targets."""

    outputs: Tensor
    metrics: dict[str, Any]


def score(circuit: Circuit, history: Any, inputs: Tensor, targets: Tensor, simulator: str) -> Score:
    """Run Brian2 beside the mirror, and again with no recurrence. ``targets`` may be fewer."""
    net, duration, tested = circuit.net, duration_of(inputs), slice(len(targets))
    print(f"Scoring {len(targets):,} test examples in Brian2 ({simulator})", flush=True)
    report = bl.compare(
        circuit.model, net, inputs, simulators=simulator, duration=duration, namespace={}
    )
    result = report.results[simulator]
    outputs, counts = outputs_of(result), result["spikes"].count[tested].double()
    weights = net["recurrence"].w[:].copy()
    net["recurrence"].w = 0 * weights
    unconnected = simulate(circuit, inputs[tested], simulator)
    net["recurrence"].w = weights
    errors = errors_of(outputs[tested], targets)
    metrics = {
        "test_mae": float(errors["mae"]),
        "test_mse": float(errors["mse"]),
        "test_mae_without_recurrence": float(errors_of(unconnected, targets)["mae"]),
        "rates_hz": (counts.mean(0) / float(duration)).tolist(),
        "upward_crossings": int(counts.sum()),
        "spikes_compared": report.spikes_compared,
        "spike_mismatches": report.spike_mismatches,
        "selected_epoch": history.selected.number,
        "validation_mae": history.selected.validation["mae"],
        "train_seconds": history.seconds,
        "simulator": simulator,
    }
    print(report)
    crossings = f"{metrics['upward_crossings']:,} upward crossings in the test examples"
    print(f"Each step above 0 mV counts as a spike there. There were {crossings}.")
    print("Firing rates, in Hz of neuron time:", *(f"{rate:.0f}" for rate in metrics["rates_hz"]))
    return Score(outputs, metrics)


def print_errors(metrics: dict[str, Any], others: dict[str, float]) -> None:
    rows = {
        "Hodgkin-Huxley network, in Brian2": metrics["test_mae"],
        "the same, with the recurrence removed": metrics["test_mae_without_recurrence"],
        **others,
    }
    print("Test MAE", *(f"  {error:.4f}  {name}" for name, error in rows.items()), sep="\n")
