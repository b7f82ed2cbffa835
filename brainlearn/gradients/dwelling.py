"""Measure how long each neuron stays near its threshold before its first spike.

A surrogate says by what fraction of a spike a change would put a neuron ahead. A neuron that creeps
up to its threshold gains much time by that fraction, and one that rushes past it gains little.
"""

from dataclasses import replace

import numpy as np

from brainlearn.gradients.surrogates import MS, WIDTH, fast_sigmoid
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    DType,
    Kind,
    Operation,
    Program,
    Role,
    Store,
    Threshold,
    apply,
)


def with_dwelling(program: Program) -> Program:
    """The same run, in which the monitors of thresholds also have ``seconds_per_spike``."""
    operations: list[Operation] = []
    totals: dict[Array, Array] = {}
    values, steps = dict(program.values), {clock.name: clock.dt for clock in program.clocks}
    for operation in program.operations:
        operations.append(operation)
        events = operation.stores[0].array
        if operation.action is Action.THRESHOLD and program.thresholds.get(events.name):
            dt = steps[program.members[operation.owner].clock] or MS
            stores = _summing(events, program.thresholds[events.name][0], dt)
            operations.append(replace(operation, action=Action.STATEMENTS, stores=stores))
            values |= {store.array.name: np.zeros(len(events)) for store in stores}
            totals[events] = stores[0].array
    members = dict(program.members)
    for operation in (each for each in operations if each.action is Action.RECORD):
        for event in (load for load in operation.reads if load.array in totals):
            member = members[operation.owner]
            seconds = totals[event.array].at(event.index)
            variables = member.variables | {"seconds_per_spike": seconds}
            members[operation.owner] = replace(member, variables=variables)
    return replace(program, operations=tuple(operations), values=values, members=members)


def _summing(events: Array, threshold: Threshold, dt: float) -> tuple[Store, ...]:
    """A neuron that rises steadily, by one scale in a time T, dwells for ``WIDTH*T``.

    With that in ms, the share ``exp(-dwelling)`` of a change is left when it fires.
    """
    seconds, total, count = (
        Array(events.name.for_its(Kind.COUNT, note), events.size, DType.REAL, Role.STATE)
        for note in ("seconds", "dwelling", "so far")
    )
    width = WIDTH * (1.5 if threshold.upstroke else 1)  # it may still turn back past its onset
    nearness = fast_sigmoid(width).slope(threshold.distance / threshold.scale, MS) * (dt / MS)
    dwelling = total.at(ELEMENT) + apply("where", apply("gt", count.at(ELEMENT), 0), 0, nearness)
    lost = min(dt / MS, 1) if threshold.takes_the_rest else 1
    share = -apply("expm1", -dwelling) * lost + (1 - lost)
    return (
        Store(seconds, ELEMENT, apply("finite", dwelling / share * (MS / WIDTH))),
        Store(total, ELEMENT, dwelling),
        Store(count, ELEMENT, count.at(ELEMENT) + events.at(ELEMENT)),
    )
