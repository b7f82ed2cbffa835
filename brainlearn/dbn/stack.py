"""A deep belief network: RBMs stacked greedily, with the labels joined at the top."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from brian2 import Hz, Quantity, ms
from brian2.units.fundamentalunits import fail_for_dimension_mismatch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from brainlearn.dbn.neuron import LIF, drive_of
from brainlearn.dbn.rbm import RBM, Contrastive, Precision
from brainlearn.model import round_to_bits

_CUE = 0.2  # a label unit's activation when it drives the network top-down
_TYPICAL = 10  # samples of a class that its label is made to evoke
_MOST_IN_COMMON = 0.7  # MNIST has 0.4
_CHUNK = 500  # samples whose intermediate values fit in the cache


@dataclass(frozen=True, eq=False)
class DBN:
    """A trained network. Get one from `train_dbn`.

    Attributes
    ----------
    weights
        For each layer above the input, (sources, targets), in units of threshold minus reset.
    generative
        The same for the way down, from the labels to the input.
    neuron
        The units of every layer above the input.
    input_rate
        The spikes per second of a whole sample.
    bits
        The Qm.f format of ``weights``, if they have one.
    drops_background
        Whether `encode` first takes each sample's background away: see `without_background`.
    """

    weights: tuple[Tensor, ...]
    generative: tuple[Tensor, ...]
    neuron: LIF = field(default_factory=LIF)
    input_rate: Quantity = field(default_factory=lambda: 1500 * Hz)
    bits: tuple[int, int] | None = None
    drops_background: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return len(self.weights[0]), *(weights.shape[1] for weights in self.weights)

    def encode(
        self, data: ArrayLike, input_rate: Quantity | None = None, noise: float = 0.0
    ) -> Tensor:
        """Input rates in Hz: see `input_rates`. By default at the rate used in training."""
        total = self.input_rate if input_rate is None else input_rate
        return input_rates(data, self.sizes[0], total, noise, self.drops_background)

    def rates(self, inputs: Tensor) -> list[Tensor]:
        """The Siegert rates of every layer above the input, from the input's. All are in Hz."""
        period = float(self.neuron.refractory)
        layers = [inputs * period]
        for weights in self.weights:
            layers.append(_upward(self.neuron, layers[-1], weights.to(inputs)))
        return [layer / period for layer in layers[1:]]

    def top_down(self) -> "DBN":
        """The same network from the labels to the input. Its data are one-hot labels."""
        label_rate = _CUE / self.neuron.refractory
        return DBN(self.generative, self.weights, self.neuron, label_rate)

    def rounded(self, bits: tuple[int, int]) -> "DBN":
        """With weights rounded to Qm.f, post hoc."""
        weights = tuple(round_to_bits(each, Precision(bits).bits) for each in self.weights)
        return replace(self, weights=weights, bits=bits)

    def mismatched(self, variation: float, seed: int = 0) -> "DBN":
        """With each weight drawn once from a Gaussian about it, of this relative spread."""
        generator = torch.Generator().manual_seed(seed)
        weights = tuple(
            each * (1 + variation * torch.randn(each.shape, generator=generator))
            for each in self.weights
        )
        return replace(self, weights=weights, bits=None)


def input_rates(
    data: ArrayLike,
    features: int,
    total: Quantity,
    noise: float = 0.0,
    drop_background: bool = False,
) -> Tensor:
    """Share ``total`` among each sample's features, in proportion to their values.

    ``noise`` is the part of the spikes that goes to uniformly random features instead. A sample
    of zeros has no other spikes. Returns Hz, with shape (samples, features).
    """
    fail_for_dimension_mismatch(total, Hz, "the input rate needs units, as in 1500*Hz")
    if not (total > 0 and 0 <= noise <= 1):
        raise ValueError("the input rate must be positive, and the noise from 0 to 1")
    values = torch.as_tensor(data).float()
    if values.dim() < 2 or not len(values) or values[0].numel() != features:
        raise ValueError(f"expected samples of {features} values, not shape {tuple(values.shape)}")
    values = values.flatten(1)
    if not (values.sum().isfinite() and values.min() >= 0):
        raise ValueError("the data become spike rates, so they must be finite and not negative")
    values = without_background(values) if drop_background else values
    sums = values.sum(1, keepdim=True)
    shares = values / torch.where(sums > 0, sums, 1)
    return shares.mul_((1 - noise) * float(total)).add_(noise * float(total) / features)


def without_background(values: Tensor) -> Tensor:
    """How far each feature stands out from its sample's median, on the side where most does.

    Units have no biases, so they cannot ignore what all samples share. This makes a dark digit on
    white a light one on black, and leaves a sample that is mostly zero as it is.
    """
    if not (lit := _has_background(values)).any():
        return values
    samples = values[lit]
    offsets = samples - samples.median(1, keepdim=True).values
    figures = (offsets * offsets.sum(1, keepdim=True).sign()).clamp_(min=0)
    return values.index_put((lit,), figures.where(figures.any(1, keepdim=True), samples))


def _has_background(values: Tensor) -> Tensor:
    return 2 * values.count_nonzero(1) > values.shape[1]


def default_rules(precision: Precision | None = None) -> tuple[Contrastive, Contrastive]:
    """The rules for the lower RBMs and for the top one.

    Coarse weights are trained larger, and towards a stronger label, so that one step of a weight
    matters less.
    """
    lower = Contrastive()
    top = Contrastive(epochs=6, learning_rate=0.1, window=200 * ms, conditional=30.0)
    if precision is not None and precision.rounding != "post-hoc" and precision.step >= 0.5:
        lower = replace(lower, epochs=2, feedback=0.05, learning_rate=0.3, sparsity_cost=0.4)
        top = replace(
            top, epochs=4, feedback=0.07, learning_rate=0.02, sparsity_cost=1.5, label=0.5
        )
    return lower, top


def train_dbn(
    data: ArrayLike,
    labels: ArrayLike,
    sizes: Sequence[int],
    *,
    neuron: LIF | None = None,
    input_rate: Quantity = 1500 * Hz,
    lower: Contrastive | None = None,
    top: Contrastive | None = None,
    precision: Precision | None = None,
    seed: int = 0,
    report: Callable[[int, list[float]], None] | None = None,
) -> DBN:
    """Train a deep belief network by contrastive divergence alone, on the device of ``data``.

    Parameters
    ----------
    data, labels
        Values that are not negative, (samples, ...), and their classes, (samples,).
    sizes
        The layers, from the input to the classes, such as ``(784, 500, 500, 10)``.
    neuron, input_rate
        The units, and the spikes per second of a whole sample, in training and simulation alike.
    lower, top
        The rules for the RBMs without labels and for the one with them: see `default_rules`.
    precision
        Limits the weights to Qm.f.
    seed
        Fixes the initial weights, the order of the samples and the chains' noise.
    report
        Is given each RBM's number, from 1, and its reconstruction errors when it is done.
    """
    if len(sizes) < 3 or min(sizes) < 1:
        raise ValueError(f"sizes needs an input, a hidden and a label layer, not {tuple(sizes)}")
    neuron, usual = neuron or LIF(), default_rules(precision)
    visible = input_rates(data, sizes[0], input_rate)
    # Dense data that share little have no background: there, every value counts as it is.
    drops_background = not _has_background(visible).any() or _share_a_baseline(visible)
    if drops_background and _has_background(visible).any():
        visible = input_rates(data, sizes[0], input_rate, drop_background=True)
    visible.mul_(float(neuron.refractory))
    targets = one_hot(checked_labels(labels, len(visible), sizes[-1]), sizes[-1]).to(visible)
    rules = [lower or usual[0]] * (len(sizes) - 3) + [top or usual[1]]
    generator = torch.Generator(visible.device).manual_seed(seed)
    weights: list[Tensor] = []
    generative: list[Tensor] = []
    for layer, rule in enumerate(rules, 1):
        if not visible.any():
            raise ValueError(f"layer {layer - 1} is silent for every sample: nothing can be learnt")
        classes = sizes[-1] if layer == len(rules) else 0
        joined = torch.cat([visible, rule.label * targets], 1) if classes else visible
        rbm = RBM(joined.shape[1], sizes[layer], neuron, rule, generator, classes, precision)
        errors = rbm.fit(joined)
        if report:
            report(layer, errors)
        upward, of_labels = rbm.weights.split([sizes[layer - 1], classes])
        weights += [upward, of_labels.T] if classes else [upward]
        generative.insert(0, rule.feedback * upward.T)
        if not classes:
            visible = _upward(neuron, visible, upward)
    generative.insert(0, _evoking(neuron, _upward(neuron, _prototypes(visible, targets), upward)))
    up, down = (tuple(each.cpu().contiguous() for each in way) for way in (weights, generative))
    dbn = DBN(up, down, neuron, input_rate, drops_background=drops_background)
    return dbn if precision is None else dbn.rounded(precision.bits)


def _share_a_baseline(visible: Tensor) -> bool:
    common = float(visible.mean(0).square().sum() / visible.norm(dim=1).square().mean())
    return common > _MOST_IN_COMMON


def _prototypes(activations: Tensor, targets: Tensor) -> Tensor:
    """For each class, the mean of its most typical samples. That of all is too blurred to evoke."""
    likeness = normalize(activations) @ (targets.T @ activations).T * targets
    typical = likeness.topk(min(_TYPICAL, len(targets)), 0).indices
    chosen = targets * torch.zeros_like(targets).scatter(0, typical, 1)
    return normalize(chosen.T, p=1) @ activations


def _evoking(neuron: LIF, activations: Tensor) -> Tensor:
    """The weights through which one label unit gives its targets these activations, by bisection.

    The output weights will not do: they hold what tells the classes apart, not what each is like.
    """
    weights = torch.zeros_like(activations)
    for power in range(2, -12, -1):
        trial = weights + 2.0**power
        evoked = neuron.activation((_CUE * trial, _CUE * trial**2))
        weights = torch.where(evoked <= activations, trial, weights)
    return weights


def _upward(neuron: LIF, activations: Tensor, weights: Tensor) -> Tensor:
    chunks = activations.split(_CHUNK)
    return torch.cat([neuron.activation(drive_of(chunk, weights)) for chunk in chunks])


def checked_labels(labels: ArrayLike, samples: int, classes: int) -> Tensor:
    labels = torch.as_tensor(labels)
    if labels.shape != (samples,) or labels.is_floating_point():
        raise ValueError(
            f"expected {samples} integer labels, not {labels.dtype} of shape {tuple(labels.shape)}"
        )
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"the last layer has {classes} units, so labels go from 0 to {classes - 1}"
        )
    return labels.long()
