"""Accuracy as one condition varies. The mirror runs these: it has Brian2's spikes, sooner."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from typing import Any

from brian2 import Hz, ms

from brainlearn.datasets import Digits
from brainlearn.dbn import DBN, ROUNDINGS, Precision, Response, build_network, present
from brainlearn.recipes.dbn import training

INPUT_RATES = (100, 200, 400, 1000, 1500)
INTEGER_BITS, FRACTIONAL_BITS = 3, (1, 2, 4, 8)
NOISES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MISMATCHES = (0.0, 0.1, 0.2, 0.4, 0.8)


def measure(dbn: DBN, train: Digits, digits: Digits, args: Namespace) -> dict[str, Any]:
    """The sweeps that ``args`` asks for. Each maps its conditions to their results."""

    def accuracy(network: DBN, **conditions: Any) -> float:
        return _respond(network, digits, args, **conditions).accuracy(digits.labels)

    found: dict[str, Any] = {}
    if "input-rate" in args.sweeps:
        responses = {hz: _respond(dbn, digits, args, input_rate=hz * Hz) for hz in INPUT_RATES}
        found["input_rate"] = {hz: each.accuracy(digits.labels) for hz, each in responses.items()}
        found["latency_ms"] = {hz: each.mean_latency_ms for hz, each in responses.items()}
    if "noise" in args.sweeps:
        found["noise"] = {noise: accuracy(dbn, noise=noise) for noise in NOISES}
    if "mismatch" in args.sweeps:
        found["mismatch"] = {cv: accuracy(dbn.mismatched(cv, args.seed)) for cv in MISMATCHES}
    if "bits" in args.sweeps:
        found["bits"] = {rounding: {} for rounding in ROUNDINGS}
        for precision, network in _rounded_networks(train, args):
            found["bits"][precision.rounding][str(precision)] = accuracy(network)
    return found


def _rounded_networks(train: Digits, args: Namespace) -> Iterator[tuple[Precision, DBN]]:
    """Two of the roundings need a network for each width, so all train for a third as long."""
    epochs = [max(1, count // 3) for count in args.epochs or training.default_epochs(len(train))]
    unrounded = training.contrastive(args, train, None, epochs)
    for rounding, bits in product(ROUNDINGS, FRACTIONAL_BITS):
        precision = Precision((INTEGER_BITS, bits), rounding)
        if rounding == "post-hoc":
            yield precision, unrounded.rounded(precision.bits)
        else:
            yield precision, training.contrastive(args, train, precision, epochs)


def _respond(dbn: DBN, digits: Digits, args: Namespace, **conditions: Any) -> Response:
    inputs = dbn.encode(digits.images, **conditions)
    return present(build_network(dbn, args.units), inputs, args.duration * ms, "mirror", args.seed)
