"""Move each trained value both ways, on shared noise, and see how the loss changes."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brainlearn.checking.verdicts import GradientReport, Row, judged, slope_of
from brainlearn.errors import DivergenceError
from brainlearn.model import TrainedValue

# In the parameter's own units, which are of order 1. The first that gives a clear answer is used.
_STEPS = (0.01, 0.04, 0.16)
_CLEAR = 0.15  # as a relative error


def check_gradient(
    model: nn.Module, loss: Callable[[Any], Tensor], *, samples: int = 6, seed: int = 0
) -> GradientReport:
    """Compare each trained value's gradient with central differences of the loss.

    Both ends of a difference see the same noise. Steps grow until they move enough spikes to give
    a clear answer. The model, its ``.grad`` and the random generators are left as they were.

    Parameters
    ----------
    model
        A mirror, or a module that holds some.
    loss
        ``loss(model)`` runs the model and gives a scalar.
    samples
        How many directions are tried for each value, each on noise of its own.
    seed
        Fixes those directions and that noise.
    """
    if samples < 2:
        raise ValueError(f"an uncertainty needs at least 2 samples, not {samples}")
    trained = [
        (" ".join([value.selection.name, *name.split(".", 1)[1:]]), parameter)
        for value in model.modules()
        if isinstance(value, TrainedValue)
        for name, parameter in value.named_parameters()  # a module's are through.weight and so on
        if parameter.requires_grad
    ]
    if not trained:
        raise ValueError("the model trains nothing: name some values in bl.mirror's train=")

    def loss_on(sample: int) -> Tensor:
        with _seeded(seed * samples + sample):
            result = loss(model)
        if not isinstance(result, Tensor) or result.numel() != 1:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise TypeError(f"loss(model) must give a tensor with one element, not {found}")
        return result

    parameters = [parameter for _, parameter in trained]
    with _restored([*model.parameters(), *model.buffers()]):
        gradients = [_gradients(loss_on, sample, parameters) for sample in range(samples)]
        draws = torch.Generator().manual_seed(seed)
        rows = [
            _row(*pair, own, loss_on, draws)
            for pair, own in zip(trained, zip(*gradients, strict=True), strict=True)
        ]
    return GradientReport(tuple(rows))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A loss may draw its batch, and its input spikes, from any of the usual generators."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng():
        try:
            for set_seed in random.seed, np.random.seed, torch.manual_seed:
                set_seed(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def _restored(tensors: list[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, old in zip(tensors, saved, strict=True):
            tensor.data.copy_(old)


@torch.enable_grad()
def _gradients(
    loss_on: Callable[[int], Tensor], sample: int, parameters: list[nn.Parameter]
) -> list[Tensor]:
    if not (value := loss_on(sample)).isfinite():
        raise ValueError(f"the loss is {value.item()} at the model's present values")
    if not value.requires_grad:
        return [torch.zeros_like(each) for each in parameters]
    return list(torch.autograd.grad(value, parameters, materialize_grads=True))


def _direction(gradient: Tensor, sample: int, draws: torch.Generator) -> Tensor:
    """The gradient, and by turns a random half of it. If there is none, any direction."""
    chance = torch.rand(gradient.shape, generator=draws, device="cpu").to(gradient.device)
    if not gradient.any():
        return chance + 0.5
    half = gradient * (chance < 0.5)
    chosen = (half if sample % 2 and half.any() else gradient).double()
    return (chosen / chosen.square().mean().sqrt()).clamp(-3, 3)


@torch.no_grad()
def _row(
    name: str,
    parameter: nn.Parameter,
    gradients: tuple[Tensor, ...],
    loss_on: Callable[[int], Tensor],
    draws: torch.Generator,
) -> Row:
    if not all(gradient.isfinite().all() for gradient in gradients):
        return judged(name, np.array([math.inf]), np.zeros(1))

    def at(move: Tensor, sample: int) -> np.ndarray:
        """The loss as the gradient predicts it, but for a constant, and as it is."""
        with _restored([parameter]):
            parameter.data += move.to(parameter.dtype)
            try:
                measured = loss_on(sample).item()
            except DivergenceError:
                measured = math.nan
            # The call has put the parameter back within its bounds.
            return np.array([(gradients[sample].double() * parameter).sum().item(), measured])

    tries = []
    for step in _STEPS:
        # Steps of several lengths, so that one spike that jumps does not look like a slope.
        lengths = step * np.geomspace(0.5, 2, len(gradients))
        moves = (_direction(g, k, draws) * lengths[k] for k, g in enumerate(gradients))
        changes = np.array([(at(m, k) - at(-m, k)) / lengths[k] for k, m in enumerate(moves)])
        predicted, measured = changes[np.isfinite(changes[:, 1])].T
        slope, error = slope_of(predicted, measured)
        doubt = error / abs(slope) if abs(slope) > 0 else math.inf
        tries.append((doubt, -step, judged(name, predicted, measured)))
        if doubt < _CLEAR or (measured.any() and not predicted.any()):
            break
    return min(tries)[2]
