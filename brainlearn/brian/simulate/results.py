"""What a simulation of a network returns. This also serves networks that cannot be mirrored."""

from collections.abc import Mapping

import numpy as np
from brian2 import BrianObject, EventMonitor, StateMonitor

from brainlearn.brian.python import MONITORS, runs_python
from brainlearn.brian.read import (
    Choices,
    Reading,
    Translator,
    finds_events,
    has_own_variables,
    monitor_member,
    parent_of,
)
from brainlearn.brian.simulate.setup import recorded_variables
from brainlearn.ir import ELEMENT, Array, DType, Kind, Member, Name, Role, variable_arrays


def noise_streams(reading: Reading) -> dict[str, int]:
    """The streams that a mirror of the network would have."""
    return Translator(reading.codes, reading.catalogue, Choices(), reading.now).noise_streams


def events_of(reading: Reading) -> list[tuple[str, str]]:
    """Each (group, event) that a run can detect."""
    return [
        (code.runner.group.name, vars(code.runner).get("event", "spike"))
        for code in reading.codes
        if finds_events(code)
    ]


def changing_arrays(reading: Reading, members: Mapping[str, Member]) -> list[Name]:
    """The arrays that a run may change. Code that cannot be read may change any variable."""
    written = sorted(name for name in reading.catalogue.written if name.kind is not Kind.EVENTS)
    known = reading.is_complete and not any(map(runs_python, reading.objects))
    return [*dict.fromkeys(written + ([] if known else variable_arrays(members.values())))]


def members_of(reading: Reading, watched: Mapping[str, tuple[str, str]]) -> dict[str, Member]:
    members = {}
    for obj in reading.objects:
        if isinstance(obj, MONITORS) and obj.active:
            members[obj.name] = _monitor(obj)
        elif has_own_variables(obj):
            members[obj.name] = reading.member(obj, None)
    for name, (group, _) in watched.items():
        members[name] = watcher(name, members[group])
    return members


def recorded_element(obj: BrianObject, column: int) -> tuple[str, int]:
    """The group and element behind a column of an object's results."""
    if not isinstance(obj, StateMonitor | EventMonitor):
        return obj.name, column
    element = int(obj.record[column]) if isinstance(obj, StateMonitor) else column
    return parent_of(obj.source).name, element + getattr(obj.source, "start", 0)


def dimensions_of(obj: BrianObject, variable: str) -> tuple[float, ...]:
    return tuple(obj.variables[variable].dim._dims)


def watcher(name: str, group: Member) -> Member:
    """An extra monitor of all a group's events."""
    spikes = Array(
        Name(name, "spikes", Kind.RECORD), group.size, DType.EVENT, Role.SERIES, group.clock
    )
    variables = {"spikes": spikes.at(ELEMENT)}
    return Member(name, "EventMonitor", group.size, group.clock, variables, monitor=True)


def _monitor(monitor: BrianObject) -> Member:
    size, clock = 1, monitor.clock.name
    dtypes = {
        name: DType.REAL if np.dtype(variable.dtype).kind == "f" else DType.INT
        for name, variable in recorded_variables(monitor).items()
    }
    arrays = {}
    if isinstance(monitor, StateMonitor):
        size = len(monitor.record)
    elif isinstance(monitor, EventMonitor):
        size = len(monitor.source)
        dtypes = {name: dtype for name, dtype in dtypes.items() if name not in ("i", "t", "count")}
        dtypes = dtypes | {"spikes": DType.EVENT} if monitor.record else {}
        arrays["count"] = Array(
            Name(monitor.name, "count", Kind.COUNT), size, DType.REAL, Role.STATE
        )
    for name, dtype in dtypes.items():
        arrays[name] = Array(Name(monitor.name, name, Kind.RECORD), size, dtype, Role.SERIES, clock)
    variables = {name: array.at(ELEMENT) for name, array in arrays.items()}
    return monitor_member(monitor, type(monitor).__name__, size, variables)
