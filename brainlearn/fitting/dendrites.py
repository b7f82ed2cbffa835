"""Copies of a cell with dendrites. A SpatialNeuron is one cell, so here the copies are trials."""

from typing import Any

import numpy as np
import torch
from brian2 import Network, Quantity, StateMonitor, TimedArray, second
from torch import Tensor

from brainlearn.brian import copy_with_dendrites, part_of
from brainlearn.fitting.copies import Copies, deliver
from brainlearn.fitting.problem import Problem
from brainlearn.model import always_checked, mirror, never_checked


class DendriticCopies(Copies):
    """Signals and traces have all the sweeps for one recording site, and then for the next."""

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
        (injected, *self._sites), output, dt = problem.sites, problem.output, tick * second
        signals = {"brainlearn_current": TimedArray(np.zeros(1) * current_units, dt)}
        pulls = []
        if guided:
            for name, unit in {"recorded": problem.output_units, "pull": 1}.items():
                signals[f"brainlearn_{name}"] = TimedArray(
                    np.zeros((1, len(self._sites))) * unit, dt
                )
            pull = "{0} += brainlearn_pull(t, {1})*(brainlearn_recorded(t, {1}) - {0})"
            pulls = [(site, pull.format(output, k)) for k, site in enumerate(self._sites)]

        middle = problem.values_at(np.full((1, len(problem.ranges)), 0.5))
        self._parts = {name: part_of(problem.cell, name) for name in middle}
        constants = {
            k: v[0] for k, v in middle.items() if self._parts[k][1] not in problem.cell.variables
        }
        cell = copy_with_dendrites(
            problem.cell, {problem.input: current_units}, signals | constants
        )
        clock = {"clock": cell.clock} if tick == problem.dt else {"dt": dt}
        monitor = StateMonitor(cell, output, self._sites, **clock)
        # A constant or a shared variable is the same everywhere: the equations say where it acts.
        given = problem.cell.variables.get(problem.input)
        electrode = cell[:] if given is None or given.scalar else cell[injected : injected + 1]
        deliver(problem, electrode, monitor.clock)
        parts = [cell[site : site + 1] for site, _ in pulls]
        for part, (_, code) in zip(parts, pulls, strict=True):
            part.run_regularly(code, clock=monitor.clock, when="before_groups")
        self._unfitted = {
            name: torch.tensor(
                np.array([0.0] if name in constants else cell.variables[name].get_value())
            )
            for _, name in self._parts.values()
        }
        fitted = (name if name in constants else f"{cell.name}.{name}" for name in self._unfitted)
        namespace = {k: v for k, v in problem.namespace.items() if k not in cell.variables}
        net = Network(cell, electrode, parts, monitor)
        self.model = mirror(
            net, [*signals.values(), *fitted], None, namespace | constants, **options
        )
        self._name, self._monitor = cell.name, monitor.name

    def run(
        self, points: np.ndarray, *signals: Tensor, checked: bool = False
    ) -> tuple[Any, Tensor]:
        every = np.resize(points, (self.count, points.shape[1]))
        values = np.array([*map(np.asarray, self.problem.values_at(every).values())])
        self._values = torch.tensor(values, requires_grad=torch.is_grad_enabled())
        fitted = {name: each.repeat(self.count, 1) for name, each in self._unfitted.items()}
        for (part, name), value in zip(self._parts.values(), self._values, strict=True):
            fitted[name][:, part] = value[:, None]
        current, *guide = (each.unflatten(0, (len(self._sites), -1)) for each in signals)
        by_sweep = current[0], *(each.permute(1, 2, 0) for each in guide)
        tensors = [each.repeat_interleave(self.count, 0) for each in by_sweep]
        tensors += [each.repeat(len(current[0]), 1) for each in fitted.values()]
        with (always_checked if checked else never_checked)():
            out = self.model(*tensors, seed=0)
        finite = out[self._name].v.detach().isfinite().all(1)
        return out[self._monitor], finite.view(-1, self.count).all(0)

    def traces(self, record: Any) -> Tensor:
        by_sweep = super().traces(record).unflatten(0, (-1, self.count))
        return by_sweep.permute(3, 0, 2, 1).flatten(0, 1)

    def slopes(self, total: Tensor) -> np.ndarray:
        if not total.requires_grad:  # as for a refractory period, which is left to the search
            return np.zeros(self._values.shape[::-1])
        (slopes,) = torch.autograd.grad(total, self._values, materialize_grads=True)
        rates = [
            value * each.span if each.log else torch.full_like(value, float(each.high - each.low))
            for value, each in zip(self._values.detach(), self.problem.ranges.values(), strict=True)
        ]
        return (slopes * torch.stack(rates)).T.nan_to_num(0, 0, 0).numpy()
