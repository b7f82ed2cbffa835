"""The torch forms of the operators that torch lacks, or defines otherwise than Brian2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

PANEL = 32


def refuse_second_derivative() -> None:
    """For a ``backward`` that autograd cannot differentiate, and would take for a constant."""
    if torch.is_grad_enabled():
        raise NotImplementedError("a mirror has no second derivative: drop create_graph=True")


class Gate(torch.autograd.Function):
    """Select exactly, so that a NaN on the side that is not taken stays out of the value."""

    @staticmethod
    def forward(ctx: Any, event: Tensor, taken: Tensor, kept: Tensor) -> Tensor:
        fired = event != 0
        ctx.save_for_backward(fired, taken - kept if ctx.needs_input_grad[0] else None)
        return torch.where(fired, taken, kept)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        refuse_second_derivative()
        fired, change = ctx.saved_tensors
        to_event = None if change is None else gradient * change
        return to_event, gradient.where(fired, 0), gradient.where(~fired, 0)


class Fire(torch.autograd.Function):
    """A condition as 0 or 1, with a given slope along a given value."""

    @staticmethod
    def forward(ctx: Any, condition: Tensor, slope: Tensor, along: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return torch.broadcast_tensors(condition, slope, along)[0].to(along.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        refuse_second_derivative()
        return None, None, gradient * ctx.saved_tensors[0]


class _FiniteGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0, 0, 0)


def steep(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Pass no gradient to the first argument where the slope is infinite: 0*inf would be NaN."""
    return lambda a, *rest: function(_FiniteGradient.apply(a) if a.requires_grad else a, *rest)


def stepwise(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Cut a piecewise constant function out of the graph: it passes no gradient, not even 0*inf."""
    return lambda a: function(a.detach())


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.floor(a / b).detach()
    return torch.floor_divide(a, b.where(b != 0, 1)) * (b != 0)


def modulo(a: Tensor, b: Tensor) -> Tensor:
    return torch.remainder(a, b if a.is_floating_point() else b.where(b != 0, 1))


def clip(a: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.where(a < low, low, torch.where(a > high, high, a))


def exprel(a: Tensor) -> Tensor:
    """(exp(a) - 1)/a. Autograd differentiates the series near zero, where the quotient cancels."""
    near = a.abs() < 0.04
    small, large = a.where(near, 0), a.where(~near, 1)
    series = torch.ones_like(a)
    for order in range(9, 1, -1):
        series = 1 + series * small / order
    return torch.where(near, series, torch.expm1(large) / large)


def inverse_exprel(a: Tensor) -> Tensor:
    """a/(exp(a) - 1), written so that no intermediate overflows."""
    positive = a > 0
    return torch.exp(-a.where(positive, 0)) / exprel(torch.where(positive, -a, a))


def fraction(word: Tensor) -> Tensor:
    """Map a non-negative 31-bit integer into the open interval from 0 to 1."""
    return ((word + 0.5) * 2.0**-31).clamp(max=1 - torch.finfo(word.dtype).eps / 2)


def sort_order(keys: Tensor) -> Tensor:
    return torch.argsort(keys, dim=1, stable=True).to(torch.int32)


def run_starts(keys: Tensor, count: Tensor) -> Tensor:
    """Where each of the keys 0 to ``count`` would start, were they sorted."""
    return torch.bincount(keys[0] + 1, minlength=int(count) + 1).cumsum(0)[None].to(torch.int32)


def spread(values: Tensor, positions: Tensor, size: Tensor) -> Tensor:
    """Put ``values`` at ``positions`` in an array of zeros."""
    values = values.expand_as(positions)
    return values.new_zeros(1, int(size)).index_copy(1, positions[0].long(), values)


def panels(matrix: Tensor, outputs: Tensor, outputs_are_rows: Tensor) -> Tensor:
    """Lay a matrix out as (outputs/PANEL, inputs, PANEL), the order in which a product reads it."""
    count = int(outputs)
    by_output = matrix.reshape(count, -1) if outputs_are_rows else matrix.reshape(-1, count).T
    if count % PANEL:
        by_output = torch.nn.functional.pad(by_output, (0, 0, 0, -count % PANEL))
    return by_output.unflatten(0, (-1, PANEL)).transpose(1, 2).reshape(1, -1)
