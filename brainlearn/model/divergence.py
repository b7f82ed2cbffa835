"""Stop at a NaN or an infinity that is not Brian2's own, or that would spoil training."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from brainlearn.backends import Call, Outcome
from brainlearn.errors import DivergenceError
from brainlearn.gradients import may_be_set_infinite
from brainlearn.ir import DType, Kind, Name, Program, Schedule
from brainlearn.lowering import is_resident

_CHECKED: ContextVar[bool | None] = ContextVar("checked", default=None)


@contextmanager
def _checked(wanted: bool) -> Iterator[None]:
    token = _CHECKED.set(wanted)
    try:
        yield
    finally:
        _CHECKED.reset(token)


# Without gradients a mirror otherwise passes on a NaN that Brian2 gives too, and no other.
always_checked, never_checked = partial(_checked, True), partial(_checked, False)


def _trains(outcome: Outcome) -> bool:
    return _CHECKED.get() or any(value.requires_grad for value in outcome.final.values())


class FiniteCheck:
    """Watches all real variables and records, but times and what is made infinite on purpose."""

    def __init__(self, program: Program) -> None:
        stores = (store for operation in program.operations for store in operation.stores)
        spared = {store.array for store in stores if may_be_set_infinite(store.value)}
        spared |= {*filter(is_resident, program.state), *program.records_at_events}
        spared |= {array for array in program.state if array.name.kind is Kind.SCRATCH}
        self._variables, self._records = (
            [each.name for each in arrays if each.dtype is DType.REAL and each not in spared]
            for arrays in (program.state, program.records)
        )

    def watched(self, call: Call, outcome: Outcome) -> list[Tensor]:
        """What must be looked into, unless it all seems finite."""
        if _CHECKED.get() is False or not (_trains(outcome) or call.real is torch.float32):
            return []
        return [*self._values(call, outcome).values()]

    def _values(self, call: Call, outcome: Outcome) -> dict[Name, Tensor]:
        records = self._records if call.real is torch.float32 else []
        finals = {name: outcome.final[name] for name in self._variables}
        return finals | {name: outcome.records[name]() for name in records}

    def __call__(
        self,
        call: Call,
        outcome: Outcome,
        run: Callable[[Call], Outcome],
        in_float64: Callable[[], Outcome],
    ) -> None:
        """``run`` gave the ``outcome`` of ``call``, which ``in_float64`` makes again."""
        training = _trains(outcome)
        with torch.no_grad():
            if not (broken := self._broken(call, outcome, call.real)):
                return
            brians = broken
            if call.real is torch.float32:
                brians = self._broken(call, in_float64(), torch.float64)
            own = broken | {name: broken[name] & ~brians[name] for name in broken.keys() & brians}
            own = {name: places for name, places in own.items() if places.any()}
            if own:
                cause = "In float64, as in Brian2, it stays finite: use dtype=torch.float64."
            elif training and (own := {k: v for k, v in broken.items() if k in self._variables}):
                cause = (
                    "Try a smaller dt, a more stable method, bounds on what is trained, or a lower "
                    "learning rate."
                )
            else:
                return
            raise DivergenceError(f"{self._first(call, own, run)} {cause}")

    def _broken(self, call: Call, outcome: Outcome, real: torch.dtype) -> dict[Name, Tensor]:
        """The (trials, elements) at which each value is not finite, if there are any."""
        values = {name: value.to(real) for name, value in self._values(call, outcome).items()}
        found = {
            name: ~value.isfinite() & call.start[name].isfinite()
            if name in call.start
            else ~value.isfinite().all(1)
            for name, value in values.items()
        }
        return {name: places for name, places in found.items() if places.any()}

    def _first(self, call: Call, among: dict[Name, Tensor], run: Callable[[Call], Outcome]) -> str:
        """Say where and when the first of some values stops being finite."""
        schedule = call.schedule
        dt = min((clock.dt for clock in schedule.clocks if clock.dt), default=schedule.duration)

        def broken_after(steps: int) -> dict[Name, Tensor]:
            shorter = Schedule(schedule.clocks, schedule.start, min(steps * dt, schedule.duration))
            found = self._broken(call, run(replace(call, schedule=shorter)), call.real)
            common = {name: places & among[name] for name, places in found.items() if name in among}
            return {name: places for name, places in common.items() if places.any()}

        candidates = range(int(schedule.duration / dt) + 2 if dt else 0)
        steps = bisect_left(candidates, True, key=lambda steps: bool(broken_after(steps)))
        name, places = next(iter((broken_after(steps) or among).items()))
        trial, element = places.nonzero()[0].tolist()
        milliseconds = (schedule.start + (steps - 1) * dt) * 1e3
        return (
            f"the integration of '{name.owner}' blew up: '{name.variable}' of element {element} "
            f"is not finite after the step at t = {milliseconds:.6g} ms in trial {trial}."
        )
