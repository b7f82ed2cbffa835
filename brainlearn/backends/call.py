"""What every back end takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from brainlearn.ir import Name, Reader, Schedule


@dataclass(frozen=True)
class Call:
    """One batch of trials. A tensor that all trials share has 1 for its first dimension.

    ``constant`` reads the arrays that do not change, as (trials, size). ``start`` has the state
    likewise, and ``trains`` the input spikes, dense or sparse, as (trials, steps, neurons).
    A queue that ``start`` lacks is empty.
    """

    trials: int
    schedule: Schedule
    constant: Reader
    start: Mapping[Name, Tensor]
    trains: Mapping[Name, Tensor]
    real: torch.dtype
    device: torch.device


def seem_finite(tensors: Sequence[Tensor], real: torch.dtype) -> bool:
    """A sum is quick, and is finite unless a value is not or the values are huge."""
    sums = [each.detach().sum() for each in tensors]
    return not sums or bool(torch.stack(sums).to(real).isfinite().all())


@dataclass(frozen=True)
class Outcome:
    """The final state, and for each record a function that gives it as (trials, samples, size).

    ``events`` may have, for a record of events, a cheaper function for where it is not zero, and
    ``at_events`` what its monitor recorded there. ``queues`` are the rest of the final state.
    Every call must end with ``seem_finite``, which on a GPU also raises the faults of its spikes.
    """

    final: dict[Name, Tensor]
    records: dict[Name, Callable[[], Tensor]]
    events: dict[Name, Callable[[], Tensor]] = field(default_factory=dict)
    at_events: dict[Name, Tensor] = field(default_factory=dict)
    queues: dict[Name, Callable[[], Tensor]] = field(default_factory=dict)
    seem_finite: Callable[[Sequence[Tensor], torch.dtype], bool] = seem_finite


class Backend(Protocol):
    name: str

    def run(self, call: Call) -> Outcome: ...


def not_spikes(group: str) -> ValueError:
    return ValueError(
        f"the spikes for '{group}' must be 0 or 1: as in Brian2, a neuron "
        "fires at most once in a step"
    )
