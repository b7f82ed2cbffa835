"""Stop training at an integration that blows up, which would otherwise look like silence."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import Tensor

from brainlearn.backends.call import Backend, Call
from brainlearn.errors import DivergenceError
from brainlearn.program.clocks import Schedule
from brainlearn.program.derivative import may_be_set_infinite
from brainlearn.program.expr import Array, DType
from brainlearn.program.program import Program

_ALWAYS = ContextVar("always check", default=False)


@contextmanager
def always_checked() -> Iterator[None]:
    """Without gradients a mirror otherwise passes NaN on, as Brian2 does."""
    token = _ALWAYS.set(True)
    try:
        yield
    finally:
        _ALWAYS.reset(token)


def must_stay_finite(program: Program, state: Sequence[Array]) -> list[str]:
    """All real variables but times, and those that the code makes infinite on purpose."""
    stores = (store for operation in program.operations for store in operation.stores)
    spared = {store.array.name for store in stores if may_be_set_infinite(store.value)}
    return [each.name for each in state if each.dtype is DType.REAL and each.name not in spared]


def check_finite(
    backend: Backend, call: Call, final: Mapping[str, Tensor], names: Sequence[str]
) -> None:
    """Raise a DivergenceError for the first of the named values to stop being finite."""
    if not (_ALWAYS.get() or any(value.requires_grad for value in final.values())):
        return
    sums = [final[name].detach().sum() for name in names]
    if not sums or torch.stack(sums).isfinite().all() or not _broken(call, final, names):
        return
    schedule = call.schedule
    dt = min(clock.dt for clock in schedule.clocks if clock.dt)

    def broken_after(steps: int) -> list[tuple[str, int, int]]:
        shorter = Schedule(schedule.clocks, schedule.start, min(steps * dt, schedule.duration))
        with torch.no_grad():
            return _broken(call, backend.run(replace(call, schedule=shorter)).final, names)

    candidates = range(int(schedule.duration / dt) + 2)
    steps = bisect_left(candidates, True, key=lambda steps: bool(broken_after(steps)))
    name, trial, element = (broken_after(steps) or _broken(call, final, names))[0]
    group, _, variable = name.partition(".")
    milliseconds = (schedule.start + (steps - 1) * dt) * 1e3
    wider = " If Brian2 stays finite, use dtype=torch.float64." * (call.real is torch.float32)
    raise DivergenceError(
        f"the integration of '{group}' blew up: '{variable}' of element {element} is not finite "
        f"after the step at t = {milliseconds:.6g} ms in trial {trial}. Try a smaller dt, a more "
        f"stable method, bounds on what is trained, or a lower learning rate.{wider}"
    )


def _broken(
    call: Call, final: Mapping[str, Tensor], names: Sequence[str]
) -> list[tuple[str, int, int]]:
    found = []
    for name in names:
        places = (~final[name].isfinite() & call.start[name].isfinite()).nonzero()
        if len(places):
            found.append((name, int(places[0, 0]), int(places[0, 1])))
    return found
