"""What every back end takes and gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from brainlearn.ir import Array, Name, Schedule


@dataclass(frozen=True)
class Call:
    """One batch of trials. A tensor that all trials share has 1 for its first dimension.

    ``constant`` reads the arrays that do not change, as (trials, size). ``start`` has the state
    likewise, and ``trains`` the input spikes, dense or sparse, as (trials, steps, neurons).
    A queue that ``start`` lacks is empty.
    """

    trials: int
    schedule: Schedule
    constant: Callable[[Array], Tensor]
    start: Mapping[Name, Tensor]
    trains: Mapping[Name, Tensor]
    real: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Outcome:
    """The final state, and for each record a function that gives it as (trials, samples, size).

    ``events`` may have, for a record of events, a cheaper function for where it is not zero, and
    ``at_events`` what its monitor recorded there. ``queues`` are the rest of the final state.
    """

    final: dict[Name, Tensor]
    records: dict[Name, Callable[[], Tensor]]
    events: dict[Name, Callable[[], Tensor]] = field(default_factory=dict)
    at_events: dict[Name, Tensor] = field(default_factory=dict)
    queues: dict[Name, Callable[[], Tensor]] = field(default_factory=dict)


class Backend(Protocol):
    name: str

    def run(self, call: Call) -> Outcome: ...


def not_spikes(group: str) -> ValueError:
    return ValueError(
        f"the spikes for '{group}' must be 0 or 1: as in Brian2, a neuron "
        "fires at most once in a step"
    )
