"""A network as its callbacks find it."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
from brian2 import (
    BrianObject,
    EventMonitor,
    Group,
    Network,
    NetworkOperation,
    PopulationRateMonitor,
    StateMonitor,
    magic_network,
)
from brian2.core.variables import ArrayVariable, VariableView

from brainlearn.brian.python.sandbox import kept_inside
from brainlearn.ir import Clock
from brainlearn.tracing import Reach, Untraceable, seed_generators

MONITORS = (EventMonitor, StateMonitor, PopulationRateMonitor)


def runs_python(obj: BrianObject) -> bool:
    return obj.active and type(obj).run is not BrianObject.run


def root_of(callback: BrianObject) -> Any:
    return callback.function if type(callback).run is NetworkOperation.run else callback.run


def seed_callbacks(objects: Iterable[BrianObject], key: int) -> Reach:
    """Give a trial's callbacks their random numbers, alike for the mirror and for Brian2."""
    reach = Reach([root_of(obj) for obj in objects if runs_python(obj)])
    seed_generators(reach, key % 2**32)
    return reach


class Scope:
    """Each stored variable of the network has a key, which is its place in ``variables``.

    ``written`` are those that Brian2's own code changes.
    """

    def __init__(
        self,
        objects: list[BrianObject],
        clock_of: Callable[[Any], Clock],
        written: Iterable[ArrayVariable],
        now: float,
    ) -> None:
        self.objects, self.now = objects, now
        self.callbacks = {obj.name: obj for obj in objects if runs_python(obj)}
        self.clocks: Mapping[Any, Clock] = {obj.clock: clock_of(obj.clock) for obj in objects}
        found = {id(each): each for owner in (*self.clocks, *objects) for each in _stored(owner)}
        self.variables: list[ArrayVariable] = [*found.values()]
        self._keys = {own: key for key, own in enumerate(found)}
        self.arrays = [variable.get_value() for variable in self.variables]
        self.written = self.keys_of(written)
        self.times = self.keys_of(
            c.variables[name] for c in self.clocks for name in ("t", "timestep")
        )
        monitors = (obj for obj in objects if isinstance(obj, MONITORS))
        self.records = self.keys_of(
            each
            for monitor in monitors
            for each in _stored(monitor)
            if not each.constant and getattr(each.owner, "name", "") == monitor.name
        )
        self._networks = [magic_network, *filter(None, (net() for net in Network.__instances__()))]

    def key_of(self, variable: Any) -> int | None:
        return self._keys.get(id(variable))

    def keys_of(self, variables: Iterable[Any]) -> frozenset[int]:
        return frozenset(key for key in map(self.key_of, variables) if key is not None)

    def label(self, key: int) -> str:
        return f"{self.variables[key].owner.name}.{self.variables[key].name}"

    def named_by(self, reach: Reach) -> frozenset[int]:
        """The variables that some code has both the name and the group of, or else an alias."""
        groups = self.objects if reach.of_type(Network) else reach.of_type(Group)
        names = reach.names | {name.removesuffix("_") for name in reach.names}
        found = [group.variables.get(name) for group in groups for name in names if _stored(group)]
        found += [view.variable for view in reach.of_type(VariableView)]
        found += reach.of_type(ArrayVariable)
        keys = self.keys_of(found) | self.aliased_in(reach)
        return frozenset(key for key in keys if not self.variables[key].read_only)

    def aliased_in(self, reach: Reach) -> set[int]:
        """The variables whose own memory some code holds as an array."""
        pairs = product(reach.of_type(np.ndarray), enumerate(self.arrays))
        return {key for alias, (key, array) in pairs if np.may_share_memory(alias, array)}

    def set_time(self, time: float) -> None:
        for own, clock in self.clocks.items():
            step = clock.first_step_from(time)
            for name, value in ("timestep", step), ("t", clock.time_of(np.array(step))):
                self.arrays[self._keys[id(own.variables[name])]][0] = value

    def call(self, callback: BrianObject, time: Any) -> None:
        """``time`` is what a Network is to show."""
        for network in self._networks:
            network.t_, network._stopped = time, False
        Network._globally_stopped, active = False, [obj.active for obj in self.objects]
        with kept_inside():
            callback.run()
        if Network._globally_stopped or any(network._stopped for network in self._networks):
            raise Untraceable("it stops the run. Give the run a fixed duration instead.")
        if active != [obj.active for obj in self.objects]:
            raise Untraceable("it switches an object on or off. Scale its effect by a variable.")


def _stored(owner: Any) -> list[ArrayVariable]:
    variables = vars(owner).get("variables", {})
    return [each for each in variables.values() if isinstance(each, ArrayVariable)]
