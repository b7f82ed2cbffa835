"""The simulated side of a fit: copies of the cell, each with its own values, in one mirror."""

from typing import Any

import numpy as np
import torch
from brian2 import Clock, Group, Network, Quantity, SpikeMonitor, StateMonitor, TimedArray, second
from torch import Tensor

from brainlearn.brian import copies_of
from brainlearn.fitting.problem import Problem
from brainlearn.model import Values, always_checked, mirror, never_checked

_MONITOR = "brainlearn_fit"


def deliver(problem: Problem, electrode: Group, clock: Clock) -> None:
    """Set the input ahead of what is constant over dt, which may read it."""
    code, order = f"{problem.input} = brainlearn_current(t)", problem.cell.order - 1
    electrode.run_regularly(code, clock=clock, when="before_start", order=order)


class Copies:
    """``count`` copies of the cell as it is now. Sweeps are the trials.

    Signals are ``(sweeps, ticks)``. A ``tick``, in seconds, is a whole number of the cell's steps.
    Copies that are ``guided`` take two more signals: a recording, and the fraction of the way that
    the output is moved toward it.
    """

    def __init__(
        self,
        problem: Problem,
        current_units: Quantity,
        count: int,
        tick: float,
        guided: bool = False,
        **options: Any,
    ) -> None:
        self.problem, self.count, self.tick = problem, count, tick
        output, dt = problem.output, tick * second
        units = {"brainlearn_current": current_units}
        if guided:
            units |= {"brainlearn_recorded": problem.output_units, "brainlearn_pull": 1}
        signals = {name: TimedArray(np.zeros(1) * unit, dt=dt) for name, unit in units.items()}
        values = problem.values_at(np.full((count, len(problem.ranges)), 0.5))
        inputs = {problem.input: current_units}
        group = copies_of(problem.cell, count, values, inputs, signals, with_spikes=output is None)
        for name, value in values.items():
            setattr(group, name, value)
        if output is None:
            monitor = SpikeMonitor(group, name=_MONITOR)
        else:
            clock = {"clock": group.clock} if tick == problem.dt else {"dt": dt}
            monitor = StateMonitor(group, output, record=True, name=_MONITOR, **clock)
        deliver(problem, group, monitor.clock)
        if guided:  # after the monitor, so that each sample is predicted before it is seen
            pull = f"{output} += brainlearn_pull(t)*(brainlearn_recorded(t) - {output})"
            group.run_regularly(pull, clock=monitor.clock, when="before_groups")
        self.model = mirror(
            Network(group, monitor),
            inputs=[*signals.values()],
            train={f"{group.name}.{name}": problem.ranges[name].trainable for name in values},
            namespace={k: v for k, v in problem.namespace.items() if k not in group.variables},
            **options,
        )
        self._name, self._integrated = group.name, sorted(group.equations.diff_eq_names)

    def run(
        self, points: np.ndarray, *signals: Tensor, checked: bool = False
    ) -> tuple[Values, Tensor]:
        """The record of a copy at each point, and whether each stayed finite.

        Any copies that are left over repeat these. If ``checked``, one that blows up is an error.
        """
        every = np.resize(points, (self.count, points.shape[1]))
        values = self.problem.values_at(every).values()
        for trained, own in zip(self.model.trained, values, strict=True):
            trained.assign(np.asarray(own))
        with (always_checked if checked else never_checked)():
            out = self.model(*signals, seed=0)
        ends = torch.stack([getattr(out[self._name], name).detach() for name in self._integrated])
        return out[_MONITOR], ends.isfinite().flatten(0, 1).all(0)

    def traces(self, record: Values) -> Tensor:
        """``(sweeps, ticks, copies)``."""
        return getattr(record, str(self.problem.output))

    def slopes(self, total: Tensor) -> np.ndarray:
        """The gradient of a sum over the copies, as (copies, parameters), in points' units."""
        parameters = [*self.model.parameters()]
        gradients = torch.stack(torch.autograd.grad(total, parameters, materialize_grads=True), 1)
        spans = [each.span for each in self.problem.ranges.values()]
        return gradients.nan_to_num(0, 0, 0).double().numpy() * spans
