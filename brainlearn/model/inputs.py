"""Check a call's tensors, and find its batch size and duration."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from brian2 import Hz, Quantity, have_same_dimensions, second
from brian2.units.fundamentalunits import fail_for_dimension_mismatch
from torch import Tensor

from brainlearn.ir import Clock, Input, InputKind, Schedule, SpikeTrain, noise
from brainlearn.model.clocked_spikes import step_of


def _expected_shape(given: Input) -> str:
    rows = {InputKind.SPIKES: ["steps"], InputKind.TIMED: ["rows"], InputKind.VARIABLE: []}
    return f"({', '.join(['batch', *rows[given.kind], *map(str, given.row_shape)])})"


def check_tensors(inputs: Sequence[Input], tensors: Sequence[Any], values: bool = True) -> None:
    """Under ``vmap``, their ``values`` cannot be looked at yet."""
    if len(tensors) != len(inputs):
        wanted = ", ".join(f"'{each.selection.name}' {_expected_shape(each)}" for each in inputs)
        raise ValueError(
            f"expected {len(inputs)} tensors, got {len(tensors)}: [{wanted}]. Give one for each of "
            "mirror's inputs; options go by name, as in duration=100*ms."
        )
    for given, tensor in zip(inputs, tensors, strict=True):
        name = given.selection.name
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"'{name}' takes a tensor in SI units, not {type(tensor).__name__}. "
                "torch.tensor(x) makes one of an array, with or without units."
            )
        leading = 1 if given.kind is InputKind.VARIABLE else 2
        if tensor.dim() < leading or tuple(tensor.shape[leading:]) != given.row_shape:
            raise ValueError(
                f"'{name}' takes shape {_expected_shape(given)}, not {tuple(tensor.shape)}"
            )
        if given.dt and not math.isclose(
            step := step_of(tensor) or given.dt, given.dt, rel_tol=1e-6
        ):
            raise ValueError(
                f"the spikes for '{name}' were encoded with dt = {step * second}, but it has dt = "
                f"{given.dt * second}: give the encoder that dt"
            )
        if tensor.is_complex():
            raise TypeError(f"'{name}' takes real numbers, not {tensor.dtype}")
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"'{name}' takes a dense or sparse_coo tensor, not {tensor.layout}")
        if given.kind is InputKind.TIMED and not 0 < math.prod(tensor.shape[1:]) < 2**31:
            raise ValueError(f"'{name}' needs at least one row, and under 2**31 values a trial")
    if values:
        check_values(inputs, tensors)


def check_values(inputs: Sequence[Input], tensors: Sequence[Tensor]) -> None:
    for given, tensor in zip(inputs, tensors, strict=True):
        # A sum is quick, and is finite unless a value is not or the values are huge.
        suspect = given.kind is not InputKind.SPIKES and not tensor.detach().sum().isfinite()
        if suspect and tensor.isnan().any():
            raise ValueError(f"the input for '{given.selection.name}' holds NaN")


def batch_size(tensors: Sequence[Tensor], trials: int | None) -> int:
    if trials is not None and not isinstance(trials, Integral):
        raise TypeError(f"trials must be a whole number, not {trials!r}")
    sizes = {len(tensor) for tensor in tensors} | ({trials} if trials is not None else set())
    if len(sizes) > 1:
        raise ValueError(
            f"the inputs, state and trials disagree on the batch size: {sorted(sizes)}"
        )
    size = sizes.pop() if sizes else 1
    if size < 1:
        raise ValueError("the batch is empty")
    return int(size)


def in_hertz(rate: Any) -> float:
    if not have_same_dimensions(rate, Hz) or np.ndim(rate) or not 0 < float(rate) < math.inf:
        raise ValueError(f"a rate must be one positive frequency, as in 20*Hz, not {rate!r}")
    return float(rate)


def noise_keys(seed: Any, trials: int) -> np.ndarray:
    seed = seed.tolist() if isinstance(seed, Tensor | np.ndarray) else seed
    seeds = seed if isinstance(seed, list | tuple | range) else [seed]
    if not all(isinstance(each, Integral) and 0 <= int(each) < 2**64 for each in seeds):
        raise ValueError("seed takes a whole number from 0 to 2**64 - 1, or one for each trial")
    return noise.trial_keys(seed, trials)


def schedule_of(
    inputs: Sequence[Input],
    clocks: tuple[Clock, ...],
    tensors: Sequence[Tensor],
    start: float,
    duration: Quantity,
) -> Schedule:
    """A call's ticks. Without a ``duration``, it lasts as long as its inputs."""
    timed = [
        (given, tensor.shape[1], given.dt)
        for given, tensor in zip(inputs, tensors, strict=True)
        if given.dt is not None
    ]
    if duration is not None:
        fail_for_dimension_mismatch(duration, second, "duration needs units of time, as in 100*ms")
        if np.size(duration) != 1:
            raise ValueError("all trials have one duration, so give a single time")
        return Schedule(clocks, start, float(duration))
    if not timed:
        raise ValueError("no input has a time axis, so give a duration, as in duration=100*ms")
    lengths = {given.selection.name: rows * dt for given, rows, dt in timed}
    longest = max(lengths.values())
    if min(lengths.values()) < longest * (1 - 1e-9):
        raise ValueError(f"the inputs differ in length, {lengths} s, so give a duration")
    return Schedule(clocks, start, longest)


def fit_spikes(spikes: Tensor, steps: int) -> Tensor:
    """Cut input spikes to a call's length, or let silence follow them."""
    if spikes.shape[1] == steps:
        return spikes
    if spikes.requires_grad:  # torch cannot go back through a sparse cut, and kernels densify it
        spikes = spikes.to_dense()
    if spikes.shape[1] > steps:
        return spikes.narrow_copy(1, 0, steps) if spikes.is_sparse else spikes[:, :steps]
    silence = torch.zeros(
        (len(spikes), steps - spikes.shape[1], spikes.shape[2]),
        dtype=spikes.dtype,
        layout=spikes.layout,
        device=spikes.device,
    )
    return torch.cat([spikes, silence], 1)


def own_spikes(train: SpikeTrain, steps: range) -> Tensor:
    """A generator's own spikes during some steps, sparse, with shape (1, steps, neurons)."""
    times, neurons = train.steps, train.neurons
    if train.period:
        cycles = np.arange(steps.start // train.period, steps.stop // train.period + 1)
        times = (cycles[:, None] * train.period + times).reshape(-1)
        neurons = np.tile(neurons, len(cycles))
    step, overdue = train.overdue
    times, neurons = np.r_[times, np.full(len(overdue), step)], np.r_[neurons, overdue]
    during = (steps.start <= times) & (times < steps.stop)
    places = np.stack([np.zeros(during.sum(), int), times[during] - steps.start, neurons[during]])
    shape = (1, len(steps), len(train.array))
    ones = torch.ones(places.shape[1])
    return torch.sparse_coo_tensor(torch.from_numpy(places), ones, shape, check_invariants=False)
