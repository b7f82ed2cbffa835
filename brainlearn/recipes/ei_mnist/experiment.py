"""Train the classifier, sync it, and score it in Brian2."""

from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import torch
from brian2 import Network, ms
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy

import brainlearn as bl
from brainlearn.datasets import Digits, load_mnist
from brainlearn.model import Mirror
from brainlearn.recipes import digit_options, runs
from brainlearn.recipes.ei_mnist import figures
from brainlearn.recipes.ei_mnist.network import build_network, mirror_of, rates_of
from brainlearn.recipes.ei_mnist.presets import PRESETS, SUBSET_SEED, Preset
from brainlearn.training import FINAL, SELECTED, History

_EXAMPLES = 32


def train_and_score(args: Namespace) -> dict[str, Any]:
    for option, least in ("epochs", 1), ("seed", 0):
        if (value := getattr(args, option)) is not None and value < least:
            raise ValueError(f"--{option} must be at least {least}, not {value}")
    preset = PRESETS[args.preset]
    preset = preset if args.epochs is None else replace(preset, epochs=args.epochs)
    train, validation, test = _load_digits(args, preset)
    net = build_network(preset, args.seed)
    model = mirror_of(net, preset).to(args.device)
    if runs.is_first_process():
        print(
            f"Training {preset.excitatory:,} E + {preset.inhibitory:,} I cells on {len(train):,} "
            f"digits, with {len(validation):,} for validation, on the {model.backend} back end"
        )
    history = make_trainer(model, preset, out=args.out, seed=args.seed).fit(
        (train.images, train.labels),
        (validation.images, validation.labels),
        epochs=preset.epochs,
        batch_size=preset.batch_size,
        validation_draws=preset.validation_draws,
        resume=args.resume,
    )
    if not runs.is_first_process():
        return {}
    runs.save_figure(args.out / "topology.png", figures.topology(preset))
    runs.save_figure(args.out / "learning_curves.png", figures.learning_curves(history))
    _draw_outputs(model, validation, history, preset, args)

    chosen = history.selected
    print(
        f"Scoring epoch {chosen.number} on {len(test):,} test digits in Brian2 ({args.simulator})"
    )
    model.to_brian(net, namespace={})
    return {
        **_score_in_brian(model, net, test, preset, args),
        "train_seconds": history.seconds,
        "backend": model.backend,
        "selected_epoch": chosen.number,
        "validation_loss": chosen.validation["loss"],
        "validation_accuracy": chosen.validation["accuracy"],
        "train_images": len(train),
        "preset": {"name": args.preset, **asdict(preset)},
        "history": [asdict(epoch) for epoch in history],
    }


def load_trained(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    preset = PRESETS[args.preset]
    net = build_network(preset, args.seed)
    model = mirror_of(net, preset)
    bl.load_checkpoint(args.out / SELECTED, model)
    model.to_brian(net, namespace={})
    examples = rates_of(load_mnist()[1].images[:_EXAMPLES])
    return net, model, (examples,), {"duration": preset.duration_ms * ms}


def make_trainer(model: Mirror, preset: Preset, **options: Any) -> Any:
    def loss(model: Mirror, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        out = _present(model, images, preset)
        logits = out["readout"].v_mean
        error = cross_entropy(logits, labels)
        if model.training and preset.spike_cost:
            error = error + preset.spike_cost * out["exc_spikes"].count.mean()
        return {"loss": error, "accuracy": logits.argmax(1) == labels}

    optimiser = torch.optim.AdamW(
        model.parameters(), preset.learning_rate, weight_decay=preset.weight_decay
    )
    return bl.Trainer(model, loss, optimiser, schedule=preset.schedule, clip=1.0, **options)


def _present(model: Mirror, images: ArrayLike, preset: Preset, seed: int | None = None) -> Any:
    return model(rates_of(images).to(model.device), duration=preset.duration_ms * ms, seed=seed)


def _load_digits(args: Namespace, preset: Preset) -> tuple[Digits, Digits, Digits]:
    """The digits for training, validation and the test. The seed of the run has no say in them."""
    if preset.images is None and args.data is None and not args.download:
        raise ValueError(f"--preset {args.preset} needs all of MNIST: add --download or --data DIR")
    train, test = digit_options.chosen(args, SUBSET_SEED)
    if len(train) < (needed := preset.images or 2 * preset.validation_images):
        raise ValueError(
            f"--preset {args.preset} needs {needed:,} training digits; the data has {len(train):,}"
        )
    if preset.images is not None:
        train, _ = train.split(preset.images, SUBSET_SEED)
    validation, train = train.split(preset.validation_images, SUBSET_SEED)
    return train, validation, test


@torch.no_grad()
def _draw_outputs(
    model: Mirror, validation: Digits, history: History, preset: Preset, args: Namespace
) -> None:
    digits, _ = validation.split(100, SUBSET_SEED)
    outputs = {}
    # The selected weights come last, and so stay in the model.
    for name, epoch in (FINAL, history[-1]), (SELECTED, history.selected):
        bl.load_checkpoint(args.out / name, model)
        title = f"{name.partition('.')[0]}: epoch {epoch.number}"
        outputs[title] = (
            _present(model, digits.images, preset, args.seed)["readout"].v_mean.cpu().numpy()
        )
    runs.save_figure(args.out / "outputs.png", figures.outputs(outputs, digits.labels))


def _score_in_brian(
    model: Mirror, net: Network, test: Digits, preset: Preset, args: Namespace
) -> dict[str, Any]:
    call = {"duration": preset.duration_ms * ms, "seed": args.seed, "namespace": {}}
    report = bl.compare(model, net, rates_of(test.images), simulators=args.simulator, **call)
    result = report.results[args.simulator]
    accuracy = float((result["readout"].v_mean.argmax(1).numpy() == test.labels).mean())
    exc, inh = (
        float(result[monitor].count.mean()) / result.schedule.duration
        for monitor in ("exc_spikes", "inh_spikes")
    )
    report.plot(args.out / "raster.png")
    print(report if not report.matches else report.to_dict()["summary"])
    print(f"Test accuracy in Brian2: {accuracy:.2%}, with E at {exc:.1f} Hz and I at {inh:.1f} Hz")
    return {
        "test_accuracy": accuracy,
        "test_images": len(test),
        "simulator": args.simulator,
        "matches": report.matches,
        "spikes_compared": report.spikes_compared,
        "spike_mismatches": report.spike_mismatches,
        "excitatory_rate_hz": exc,
        "inhibitory_rate_hz": inh,
        "compare_seconds": report.seconds,
    }
