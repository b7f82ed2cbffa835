"""Train the deep belief network, and score it in Brian2."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch
from brian2 import Hz, ms, second

import brainlearn as bl
from brainlearn.datasets import Digits, load_mnist
from brainlearn.dbn import DBN, build_network, generate, load_dbn, mirror_of, present
from brainlearn.dbn.network import check_rates
from brainlearn.dbn.stack import input_rates
from brainlearn.recipes import digit_options, runs
from brainlearn.recipes.dbn import figures, sweeps, training

_COMPARED, _SWEPT = 32, 1000  # digits whose every spike is compared, and digits in a sweep
_TIMES_MS = (20, 50, 100, 200, 500, 1000)
_GENERATION = 5 * second


def run(args: Namespace) -> dict[str, Any]:
    train, validation, test = _load_digits(args)
    for shown in [test, *[train] * args.finetune]:
        check_rates(input_rates(shown.images, shown.images.shape[1], args.input_rate * Hz, 0, True))
    dbn, seconds = training.trained_network(args, train)
    if not runs.is_first_process():
        return {}
    metrics = {
        "train_seconds": seconds,
        "train_images": len(train),
        "sizes": dbn.sizes,
        "bits": dbn.bits,
        "units": args.units,
        "validation_rate_accuracy": _accuracy(dbn.rates(dbn.encode(validation.images)), validation),
        **_compare(dbn, test, args),
        **_score_in_brian(dbn, test, args),
    }
    labels = range(training.CLASSES)
    drawn = generate(dbn, labels, _GENERATION, args.units, args.simulator)
    runs.save_figure(args.out / "digits.png", figures.digits(drawn, dbn.weights[0]))
    if args.sweeps:
        swept, _ = test.split(min(_SWEPT, len(test)), 0)
        metrics["sweeps"] = sweeps.measure(dbn, train, swept, args)
        runs.save_figure(args.out / "sweeps.png", figures.sweeps(metrics["sweeps"]))
    return metrics


def rebuild(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    dbn = load_dbn(training.last_checkpoint(args.out))
    return _mirrored(dbn, load_mnist()[1], args)


def _mirrored(
    dbn: DBN, digits: Digits, args: Namespace
) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    spiking = build_network(dbn, args.units)
    examples = dbn.encode(digits.images[:_COMPARED])
    return spiking.net, mirror_of(dbn, spiking), (examples,), {"duration": args.duration * ms}


def _load_digits(args: Namespace) -> tuple[Digits, Digits, Digits]:
    """The digits for training, validation and the test. The seed of the run has no say in them."""
    train, test = digit_options.chosen(args, seed=0)
    if len(train) < 12:
        raise ValueError(f"training needs at least 12 digits; the data has {len(train)}")
    validation, train = train.split(len(train) // 12, 0)
    return train, validation, test


def _accuracy(rates: list[torch.Tensor], digits: Digits) -> float:
    return float(np.mean(rates[-1].argmax(1).numpy() == digits.labels))


def _compare(dbn: DBN, test: Digits, args: Namespace) -> dict[str, Any]:
    net, model, examples, call = _mirrored(dbn, test, args)
    report = bl.compare(
        model, net, *examples, simulators=args.simulator, seed=args.seed, namespace={}, **call
    )
    report.plot(args.out / "raster.png")
    print(report if not report.matches else report.to_dict()["summary"])
    return {
        "matches": report.matches,
        "spikes_compared": report.spikes_compared,
        "spike_mismatches": report.spike_mismatches,
    }


def _score_in_brian(dbn: DBN, test: Digits, args: Namespace) -> dict[str, Any]:
    print(f"Scoring {len(test):,} test digits in Brian2 ({args.simulator})", flush=True)
    inputs, spiking = dbn.encode(test.images), build_network(dbn, args.units)
    response = present(spiking, inputs, args.duration * ms, args.simulator, args.seed)
    expected, curve = dbn.rates(inputs), response.accuracy_over_time(test.labels)
    names, step_ms = [layer.name for layer in spiking.layers], response.dt * 1e3
    rate_accuracy = _accuracy(expected, test)
    figure = figures.over_time(step_ms * np.arange(1, len(curve) + 1), curve, rate_accuracy)
    runs.save_figure(args.out / "accuracy.png", figure)
    print(f"Test accuracy in Brian2: {curve[-1]:.2%}. As Siegert rates: {rate_accuracy:.2%}")
    return {
        "test_accuracy": float(curve[-1]),
        "test_rate_accuracy": rate_accuracy,
        "test_images": len(test),
        "simulator": args.simulator,
        "latency_ms": response.mean_latency_ms,
        "silent_fraction": float((response.predictions < 0).double().mean()),
        "accuracy_after_ms": {
            time: curve[round(time / step_ms) - 1] for time in _TIMES_MS if time <= args.duration
        },
        "layers": {
            name: {"siegert_hz": rates.mean(), "spiking_hz": measured.mean(), "rate_error": error}
            for name, rates, measured, error in zip(
                names, expected, response.rates, response.rate_errors(expected), strict=True
            )
        },
    }
