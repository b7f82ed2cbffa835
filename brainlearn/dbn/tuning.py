"""Train the Brian2 network itself, by surrogate gradients through its mirror."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from brian2 import Quantity, ms
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy

from brainlearn.dbn.network import DT, SpikingDBN, build_network, check_rates
from brainlearn.dbn.rbm import Precision
from brainlearn.dbn.stack import DBN, checked_labels
from brainlearn.model import Mirror, Trainable, mirror
from brainlearn.training import Trainer

_LOGIT_PER_SPIKE = 0.3


def mirror_of(dbn: DBN, spiking: SpikingDBN, bits: tuple[int, int] | None = None) -> Mirror:
    """A mirror that takes the input rates, and trains every weight, at Qm.f if given ``bits``."""
    options = Trainable(scale=dbn.neuron.gap, bits=bits)
    train = {f"{synapses.name}.w": options for synapses in spiking.synapses}
    return mirror(spiking.net, spiking.source.rates, train, namespace={})


@torch.no_grad()
def _spread_within_steps(model: Mirror, step: float) -> None:
    """From the middle of its step, no rounded weight would move until late in a short run."""
    generator = torch.Generator().manual_seed(0)
    for weights in model.parameters():
        weights.add_(torch.empty_like(weights).uniform_(-0.49, 0.49, generator=generator) * step)


def finetune(
    dbn: DBN,
    data: ArrayLike,
    labels: ArrayLike,
    *,
    epochs: int = 5,
    duration: Quantity = 100 * ms,
    input_rate: Quantity | None = None,
    dt: Quantity = DT,
    batch_size: int = 64,
    learning_rate: float | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    **options: Any,
) -> DBN:
    """Minimise the cross-entropy of the output's spike counts, with LIF units.

    The Brian2 network is mirrored, trained with Adam and synced, and the result has its weights.
    Those of a network with ``bits`` stay in that format. The generative weights do not change.

    Parameters
    ----------
    duration, input_rate
        Of a training trial. By default the rate is three times the network's own, as far as
        ``dt`` allows, so that a short trial holds enough spikes to be like a long one.
    learning_rate
        In units of threshold minus reset. It falls to zero along a cosine. By default 0.0015, or
        a two-hundredth of the step between rounded weights if that is more.
    resume, options
        For `brainlearn.Trainer`: ``out``, ``seed`` and ``progress``, for example.
    """
    spiking, rates = build_network(dbn, dt=dt), dbn.encode(data, input_rate)
    check_rates(rates, dt)
    if input_rate is None and rates.any():
        rates *= min(3, 1 / float(dt) / float(rates.max()))
    labels = checked_labels(labels, len(rates), dbn.sizes[-1])
    model = mirror_of(dbn, spiking, dbn.bits)
    if dbn.bits:
        _spread_within_steps(model, Precision(dbn.bits).step)
    model.to(device)
    if learning_rate is None:
        learning_rate = max(1.5e-3, Precision(dbn.bits).step / 200 if dbn.bits else 0)

    def loss(model: Mirror, rates: Tensor, labels: Tensor) -> dict[str, Tensor]:
        counts = model(rates, duration=duration)[spiking.monitors[-1]].count
        return {
            "loss": cross_entropy(_LOGIT_PER_SPIKE * counts, labels),
            "accuracy": counts.argmax(1) == labels,
        }

    optimiser = torch.optim.Adam(model.parameters(), lr=learning_rate, fused=True)
    trainer = Trainer(model, loss, optimiser, schedule="cosine", **options)
    trainer.fit((rates, labels), epochs=epochs, batch_size=batch_size, resume=resume)
    model.to_brian(spiking.net, namespace={})
    weights = tuple(
        torch.tensor(np.asarray(synapses.w[:] / dbn.neuron.gap), dtype=old.dtype).view(old.shape)
        for synapses, old in zip(spiking.synapses, dbn.weights, strict=True)
    )
    return replace(dbn, weights=weights)
