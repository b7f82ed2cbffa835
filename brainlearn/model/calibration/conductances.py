"""Find the values that act as conductances, whatever their unit.

A conductance multiplies a driving force: raising it pulls a variable harder towards some level, as
``g`` does in ``g*(E - v)``. So does a weight that is added to one, directly or through a filter.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brainlearn.gradients import backpropagate, values_only
from brainlearn.ir import (
    ELEMENT,
    ONE,
    TRUE,
    Array,
    DType,
    Expr,
    Probe,
    Program,
    Role,
    initial_values,
    loads,
    substitute,
    uncoupled,
)

_POWERS = 10.0 ** np.arange(-12, 5)
_LEVELS = torch.from_numpy(np.r_[-_POWERS[::-1], _POWERS])[:, None]


@dataclass(frozen=True)
class _Change:
    """What changes a variable: its rate, or the amount that an event or a sum adds."""

    target: Expr
    amount: Expr
    size: int


def conductance_signs(program: Program) -> dict[str, int]:
    """By array name, 1 for a conductance and -1 for one that is written with the other sign."""
    return _Search(program).signs()


class _Search:
    def __init__(self, program: Program) -> None:
        self._constants = initial_values(program)
        self._changes: dict[Array, list[_Change]] = defaultdict(list)
        self._passes_on = set(program.equations)  # a plastic weight does not: its steps are free
        for array, rate in program.equations.items():
            self._changes[array].append(_Change(array.at(ELEMENT), rate, len(array)))
        for operation in program.operations:
            for store in operation.stores:
                if store.array.dtype is not DType.REAL or store.array.role is not Role.STATE:
                    continue
                if operation.event is None and not store.adds:
                    if store.value.fixed or store.target not in loads([store.value]):
                        self._passes_on.add(store.array)
                    if store.array in program.equations or store.array not in self._passes_on:
                        continue
                (value,) = substitute(
                    uncoupled(values_only([store.value])), {operation.event or TRUE: TRUE}
                )
                amount = value if store.adds else value - store.target
                self._changes[store.array].append(_Change(store.target, amount, operation.size))

    def signs(self) -> dict[str, int]:
        found: dict[Array, int] = {}
        # Each change, with the variable that it may pull or, if it feeds a conductance, None.
        pending: list[tuple[_Change, Any, int]] = [
            (each, each.target, 1) for own in self._changes.values() for each in own
        ]
        seen = set()
        while pending:
            change, pulled, sign = pending.pop()
            for load, gain in self._linear_in(change).items():
                sources = self._changes.get(load.array, []) if load.array in self._passes_on else []
                if pulled is None or pulled not in loads([gain]):
                    own = sign * self._sign(gain, change.size)
                else:
                    own = sign * self._pull(gain, pulled, change.size)
                is_conductance = pulled is None or pulled in loads([gain])
                if not own or (load.array, is_conductance) in seen:
                    continue
                seen.add((load.array, is_conductance))
                if is_conductance:
                    found[load.array] = own
                    pending += [(source, None, own) for source in sources]
                elif load.index is pulled.index:
                    # A current, whose own terms may hold the driving force.
                    pending += [(s, pulled.array.at(s.target.index), own) for s in sources]
        return {array.name: sign for array, sign in found.items()}

    @staticmethod
    def _linear_in(change: _Change) -> dict[Expr, Expr]:
        """The loads to which the change is proportional, but for other terms, with their gains."""
        arrays = {load.array for load in loads([change.amount]) if load.dtype.differentiable}
        gains = backpropagate([(change.amount, ONE)], arrays - {change.target.array})
        return {load: gain for load, gain in gains.items() if load not in loads([gain])}

    def _gains(self, gain: Expr, size: int, given: dict[Expr, Tensor]) -> Tensor:
        """With every gate half open, and every neuron awake."""
        probe = Probe([gain], size, self._constants)
        open_gates = {
            leaf: torch.full_like(value, 0.5 if leaf.dtype.differentiable else 1)
            for leaf, value in probe.initial.items()
            if leaf.op == "load" and _is_gate(leaf, value)
        }
        return probe(open_gates | given)[0].double().nan_to_num(0).sign()

    def _sign(self, gain: Expr, size: int) -> int:
        return _common(self._gains(gain, size, {}))

    def _pull(self, gain: Expr, variable: Expr, size: int) -> int:
        """1 if the gain turns from positive to negative as the variable rises, and only once."""
        pulls = []
        for signs in self._gains(gain, size, {variable: _LEVELS}).T:
            turns = signs[signs != 0].unique_consecutive()
            pulls += [int(turns[0]) if len(turns) == 2 else 2] if len(turns) else []
        return 0 if 2 in pulls else _common(torch.tensor(pulls))


def _is_gate(load: Expr, initial: Tensor) -> bool:
    if load.array.role is Role.STATE:
        return load.dtype in (DType.REAL, DType.BOOL)
    return load.array.role is Role.TRIAL and load.dtype.differentiable and not initial.any()


def _common(signs: Tensor) -> int:
    return int((signs > 0).any()) - int((signs < 0).any())
