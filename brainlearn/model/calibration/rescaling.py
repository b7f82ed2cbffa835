"""Rescale trained weights until their targets fire at a chosen rate."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from brian2 import Hz, Quantity
from torch import Tensor

from brainlearn.host import on_host
from brainlearn.ir import ELEMENT, Action, Array, DType, Kind, Operation, Role, Store
from brainlearn.model.calibration.populations import Population, populations, sources_first
from brainlearn.model.calibration.weights import Weights, find_weights

_SWEEPS, _TRIES, _STRIDE, _LEAST_FACTOR = 4, 24, 3.0, 1e-4
# A common factor stops early: large conductances of both kinds only cancel each other.
_GREATEST_FACTOR = {"common": 10.0, "opposed": 1e4}
_FOR_CURRENTS = 30.0


@on_host()
def calibrate(
    model: Any, *tensors: Tensor, rate: Any, tolerance: float = 0.1, **options: Any
) -> dict[str, Quantity]:
    """Rescale the trained weights onto each spiking group, so that it fires at ``rate``.

    The weights onto a group share one factor, unless they end on separate parts of it. Where none
    will do, excitation is raised and inhibition lowered, or the reverse. Weights that are all zero
    are first drawn at random, from torch's generator. Masks and bounds hold. Call this before
    training, since scales change.

    Parameters
    ----------
    model
        A mirror.
    tensors
        A typical batch of its inputs.
    rate
        The mean rate over a group's neurons, such as ``20*Hz``, or a mapping from groups or
        subgroups to rates. With a mapping, other weights are left alone. A SpatialNeuron's rate
        is that at its threshold's location.
    tolerance
        The fraction by which a rate may miss.
    options
        ``duration``, ``trials`` and ``seed``, as in a call of the model.

    Returns
    -------
    dict
        The rate of each calibrated group, by name.

    Raises
    ------
    ValueError
        If a rate cannot be reached. The weights are then left as they were.
    """
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}")
    groups = populations(find_weights(model.program, model.trained), rate)
    rates = partial(_rate_meter(model, groups), tensors, {"seed": 0} | options)

    def ratio(name: str) -> float:
        return rates()[name] / groups[name].rate

    def misses() -> dict[str, float]:
        return {k: hz for k, hz in rates().items() if abs(hz / groups[k].rate - 1) > tolerance}

    before = copy.deepcopy(model.trained.state_dict())
    try:
        for group in groups.values():
            for weights in group.weights:
                _fill_if_zero(weights)
        for _ in range(_SWEEPS):
            for name in sources_first(groups):
                if name in misses():
                    _adjust(groups[name].weights, partial(ratio, name), tolerance)
            if not (missed := misses()):
                return {name: reached * Hz for name, reached in rates().items()}
        name = next(iter(missed))
        raise ValueError(
            f"no rescaling of its weights makes '{name}' fire at {groups[name].rate:.3g} Hz: the "
            f"nearest is {missed[name]:.3g} Hz. Check that its sources spike and that bounds and "
            "refractoriness allow this rate, or use a larger batch or tolerance."
        )
    except BaseException:
        model.trained.load_state_dict(before)
        raise


def _rate_meter(model: Any, groups: Mapping[str, Population]) -> Callable[..., dict[str, float]]:
    """Runs a model that shares these weights and counts spikes, with or without monitors."""
    counts = {
        each.spikes: Array(
            each.spikes.name.for_its(Kind.COUNT), len(each.spikes), DType.REAL, Role.STATE
        )
        for each in groups.values()
    }
    operations = []
    for operation in model.program.operations:
        operations.append(operation)
        for spikes, count in counts.items():
            if any(store.array == spikes for store in operation.stores):
                tally = Store(count, ELEMENT, count.at(ELEMENT) + spikes.at(ELEMENT))
                operations.append(
                    Operation(Action.RECORD, count.name.owner, len(count), (tally,), operation.when)
                )
    values = model.program.values | {each.name: np.zeros(len(each)) for each in counts.values()}
    counting = copy.copy(model)
    counting.replace_program(replace(model.program, operations=tuple(operations), values=values))

    def measure(tensors: Sequence[Tensor], options: dict[str, Any]) -> dict[str, float]:
        with torch.no_grad():
            out = counting(*tensors, **options)
        if not out.schedule.duration:
            raise ValueError("rates cannot be measured in a run of no duration")
        return {
            name: float(out.array(counts[each.spikes])[:, each.neurons].mean())
            / out.schedule.duration
            for name, each in groups.items()
        }

    return measure


def _present(weights: Weights) -> np.ndarray:
    return weights.value().detach().cpu().numpy().copy()


def _trained_part(weights: Weights, values: np.ndarray) -> np.ndarray:
    mask = weights.value.mask
    return values if mask is None else values[mask.cpu().numpy()]


def _size(weights: Weights, values: np.ndarray) -> float:
    part = _trained_part(weights, values)
    return math.sqrt(np.mean(part**2)) if len(part) else 0


def _set(weights: Weights, values: np.ndarray) -> None:
    value = weights.value
    values = values.clip(value.low, value.high)
    if value.mask is not None:
        values = np.where(value.mask.cpu().numpy(), values, value.origin.cpu().numpy())
    value.assign(values, _size(weights, values) * weights.accommodation)


def _fill_if_zero(weights: Weights) -> None:
    value = weights.value
    if not _size(weights, _present(weights)):
        draw = torch.randn(len(value.raw), dtype=torch.float64).numpy()
        if value.negative is not None:
            draw = np.abs(draw) * np.where(value.negative.cpu().numpy(), -1, 1)
        elif value.low >= 0 or value.high <= 0 or len(draw) == 1:
            draw = np.abs(draw) * (-1 if value.high <= 0 else 1)
        _set(weights, draw * abs(weights.natural or value.scale))


def _adjust(group: list[Weights], ratio: Callable[[], float], tolerance: float) -> None:
    """Bring ``ratio``, a group's rate over the wanted one, as near to 1 as its weights can."""
    bases = [_present(weights) for weights in group]
    excess = [
        _size(weights, base) / abs(weights.natural)
        for weights, base in zip(group, bases, strict=True)
        if weights.natural
    ]
    # From a modest size, since far too much drive can silence a neuron as well.
    bases = [base / (max(excess, default=0) or 1) for base in bases]

    def apply(way: str, factor: float) -> float:
        for weights, base in zip(group, bases, strict=True):
            inhibits = (way == "opposed") & (base * (weights.natural or 1) < 0)
            _set(weights, base * np.where(inhibits, 1 / factor, factor))
        return ratio()

    tried: dict[tuple[str, float], float] = {}
    currents = all(weights.value.low < 0 < weights.value.high for weights in group)
    for way, greatest in (
        _GREATEST_FACTOR | {"common": _FOR_CURRENTS} if currents else _GREATEST_FACTOR
    ).items():
        low, high, factor = 0.0, math.inf, 1.0
        for _ in range(_TRIES):
            reached = apply(way, factor)
            tried[way, factor] = abs(reached - 1)
            if abs(reached - 1) <= tolerance / 2:
                return
            low, high = (factor, high) if reached < 1 else (low, factor)
            bracketed = low > 0 and high < math.inf
            factor = math.sqrt(low * high) if bracketed else low * _STRIDE or high / _STRIDE
            if not _LEAST_FACTOR < factor < greatest:
                break
        if min(tried.values()) <= tolerance:
            break
    apply(*min(tried, key=tried.__getitem__))
