"""A restricted Boltzmann machine of Siegert units, trained by contrastive divergence."""

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from brian2 import Quantity, ms
from torch import Tensor

from brainlearn.dbn.neuron import LIF, Drive, drive_of
from brainlearn.model import round_to_bits

Rounding = Literal["post-hoc", "iterative", "dual-copy"]
ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)


@dataclass(frozen=True)
class Precision:
    """Qm.f weights, in units of threshold minus reset, and the way to them.

    ``post-hoc`` rounds once, after training. ``iterative`` rounds after every update.
    ``dual-copy`` computes with rounded weights, and adds the updates to a full-precision copy.
    """

    bits: tuple[int, int]
    rounding: Rounding = "dual-copy"

    def __post_init__(self) -> None:
        if self.rounding not in ROUNDINGS:
            raise ValueError(f"rounding must be one of {ROUNDINGS}, not {self.rounding!r}")
        if not (self.bits[0] >= 1 and self.bits[1] >= 0 and 2 <= sum(self.bits) <= 24):
            raise ValueError(f"{self} needs a sign bit, and from 2 to 24 bits in all")

    def __str__(self) -> str:
        return f"Q{self.bits[0]}.{self.bits[1]}"

    @property
    def step(self) -> float:
        return 2.0 ** -self.bits[1]


@dataclass(frozen=True)
class Contrastive:
    """How one RBM learns.

    Parameters
    ----------
    epochs, batch_size
        Passes over the data, and the samples in an update.
    learning_rate
        It is divided by the data's mean squared norm, so it does not depend on their scale. It
        falls to zero over the second half of training.
    momentum, decay
        The share of the last update that is kept, and the weight decay.
    steps, persistent
        The k of CD-k, and whether the chain goes on from the last batch instead of from the data.
    sparsity, sparsity_cost
        The mean activation towards which each hidden unit is pulled, and how hard.
    window
        The chain sees a hidden rate with the noise of a spike count over this time.
    feedback
        Top-down weights are the bottom-up ones times this. A smaller value gives larger weights.
    label
        In an RBM with labels, the activation of the right label's unit.
    conditional
        In an RBM with labels, the weight of a second chain, which holds the data and has to
        fill in the label. At zero, the RBM learns the joint distribution alone.
    """

    epochs: int = 3
    batch_size: int = 100
    learning_rate: float = 0.4
    momentum: float = 0.9
    decay: float = 0.0
    steps: int = 1
    persistent: bool = False
    sparsity: float = 0.012
    sparsity_cost: float = 0.5
    window: Quantity = field(default_factory=lambda: 30 * ms)
    feedback: float = 0.1
    label: float = 0.2
    conditional: float = 0.0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "steps", "window", "feedback"):
            if not 0 < float(getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        if not 0 < self.label < 1:
            raise ValueError(f"label is an activation between 0 and 1, not {self.label}")
        for name in ("momentum", "decay", "sparsity", "sparsity_cost", "conditional"):
            limit = 1 if name in ("momentum", "sparsity") else math.inf
            if not 0 <= getattr(self, name) < limit:
                raise ValueError(f"{name} must lie in [0, {limit}), not {getattr(self, name)}")


class RBM:
    """Symmetric weights between visible and hidden units, with no biases.

    The last ``labels`` of the ``visible`` units stand for a label. Their weights are the same in
    both directions, since the top-down pass to them is the classifier's output.
    """

    def __init__(
        self,
        visible: int,
        hidden: int,
        neuron: LIF,
        rule: Contrastive,
        generator: torch.Generator,
        labels: int = 0,
        precision: Precision | None = None,
    ) -> None:
        self.neuron, self.rule, self.precision = neuron, rule, precision
        self._generator, self._features = generator, visible - labels
        self._rounding = precision.rounding if precision else None
        spread = 0.02 / math.sqrt(rule.feedback)
        if precision and self._rounding != "post-hoc":
            spread = max(spread, 0.35 * precision.step)  # or every weight would round to zero
        self._copy = spread * self._normal(visible, hidden)
        self._velocity = torch.zeros_like(self._copy)
        self._feedback = self._copy.new_ones(visible)
        self._feedback[: self._features] = rule.feedback
        self._chain: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """Shape (visible, hidden), as the units see them in training."""
        if self.precision is None or self._rounding == "post-hoc":
            return self._copy
        return round_to_bits(self._copy, self.precision.bits)

    def fit(self, data: Tensor) -> list[float]:
        """Learn from activations (samples, visible). Returns each epoch's reconstruction error.

        That is the squared distance from the data to the chain's end, over their squared norm.
        """
        rule = self.rule
        norm = float(data[:, : self._features].square().sum(1).mean())
        updates = rule.epochs * math.ceil(len(data) / rule.batch_size)
        schedule = iter(torch.linspace(2, 0, updates + 1).clamp(max=1).tolist())
        errors = []
        for _ in range(rule.epochs):
            order = torch.randperm(len(data), generator=self._generator, device=data.device)
            error = 0.0
            for batch in order.split(rule.batch_size):
                step = rule.learning_rate * next(schedule) * len(batch) / rule.batch_size
                error += self._update(data[batch], step, norm)
            errors.append(error / len(data) / norm)
        return errors

    def _update(self, data: Tensor, step: float, norm: float) -> float:
        rule, weights, features = self.rule, self.weights, self._features
        unlabelled = drive_of(data[:, :features], weights[:features])
        hidden = self._with_label(unlabelled, data[:, features:], weights)
        dreamt, dreamt_hidden = self._run_chain(hidden, weights)

        pulled = hidden - rule.sparsity_cost * (hidden.mean(0) - rule.sparsity)
        gradient = dreamt.T @ dreamt_hidden / -len(dreamt)
        if rule.conditional and features < len(weights):
            unprompted = self._sample(self.neuron.activation(unlabelled))
            guess = self.neuron.activation(drive_of(unprompted, weights[features:].T))
            prompted = self._with_label(unlabelled, guess, weights)
            pulled += rule.conditional * (hidden - prompted)
            wrong = (data[:, features:] - guess).T @ prompted
            gradient[features:] += rule.conditional / len(data) * wrong
        gradient.addmm_(data.T, pulled, alpha=1 / len(data))
        # The labels read the hidden layer, whose squared norm is 1/feedback times the data's.
        gradient[features:] *= rule.feedback

        self._velocity.mul_(rule.momentum).add_(gradient, alpha=step / norm)
        self._velocity.add_(self._copy, alpha=-step * rule.decay)
        self._copy += self._velocity
        if self._rounding == "iterative":
            self._copy = self.weights
        elif self.precision and self._rounding == "dual-copy":
            limit = 2.0 ** (self.precision.bits[0] - 1)
            self._copy.clamp_(-limit, limit)
        return float((data - dreamt[: len(data)])[:, :features].square().sum())

    def _down(self, hidden: Tensor, weights: Tensor) -> Tensor:
        mean, variance = drive_of(hidden, weights.T)
        return self.neuron.activation((mean * self._feedback, variance * self._feedback**2))

    def _run_chain(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self._chain is not None:
            hidden = _revived(self._chain, hidden)
        for _ in range(self.rule.steps):
            visible = self._down(self._sample(hidden), weights)
            hidden = self.neuron.activation(drive_of(visible, weights))
        if self.rule.persistent:
            self._chain = hidden
        return visible, hidden

    def _with_label(self, unlabelled: Drive, label: Tensor, weights: Tensor) -> Tensor:
        if not label.numel():
            return self.neuron.activation(unlabelled)
        mean, variance = drive_of(label, weights[self._features :])
        return self.neuron.activation((mean + unlabelled[0], variance + unlabelled[1]))

    def _sample(self, activation: Tensor) -> Tensor:
        """Add a Poisson count's variance. A Gaussian draw is several times the cheaper."""
        spread = (activation * float(self.neuron.refractory / self.rule.window)).sqrt()
        return torch.addcmul(activation, spread, self._normal(*activation.shape)).clamp_(min=0)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)


def _revived(chain: Tensor, hidden: Tensor) -> Tensor:
    """Give each persistent chain the total activity of a sample, or restart it from that sample.

    Without biases, silence is a state that a chain falls into and never leaves.
    """
    hidden = hidden[torch.arange(len(chain)) % len(hidden)]
    total, wanted = chain.sum(1, keepdim=True), hidden.sum(1, keepdim=True)
    return torch.where(total > 0.01 * wanted, chain * (wanted / total), hidden)
