"""Make Brian2's spike queues explicit, as arrays of recent events."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from brian2 import Clock as BrianClock
from brian2.synapses.synapses import SynapticPathway

from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.errors import UnsupportedError
from brainlearn.gradients import zero_with_slope
from brainlearn.ir import (
    ELEMENT,
    TRUE,
    Action,
    Array,
    Delays,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Role,
    Store,
    Window,
    apply,
    formula,
    substitute,
)

# Rows of events start on a word, so that kernels can move and scan them a word at a time.
_WORD = 64
_MAX_HISTORY = 2**31 - 1


def whole_steps(delay: np.ndarray, dt: float) -> np.ndarray:
    """Brian2 rounds halves up."""
    return (delay / dt + 0.5).astype(np.int64)


@dataclass(frozen=True)
class Queue:
    """What runs ``before`` a pathway, so that ``event`` triggers each synapse."""

    event: Expr
    before: tuple[Operation, ...] = ()
    # For trained delays: events a step later and earlier, each with its weight in the difference.
    neighbours: tuple[tuple[Expr, Expr], ...] = ()
    delays: Delays | None = None


def queue_of(
    pathway: SynapticPathway, catalogue: Catalogue, now: float, longest: float | None
) -> Queue:
    """The pathway's queue. ``longest`` is the upper bound of delays that vary between calls."""
    scope, name = pathway.synapses.variables, pathway.name
    clock = catalogue.clock(pathway.clock)
    events = catalogue.array_of(pathway.variables[pathway.eventspace_name])
    source = catalogue.read(f"_synaptic_{pathway.prepost}", scope, scope.indices)
    first, count = pathway.spikes_start, pathway.spikes_stop - pathway.spikes_start
    stride = -(-count // _WORD) * _WORD

    delays = catalogue.array_of(pathway.variables["delay"])
    if delays.role is Role.STATE:  # Brian2 reads delays when a run starts, whatever code writes
        delays = catalogue.add(
            Name(name, "first_delay", Kind.QUEUE), catalogue.values[delays.name], DType.WIDE
        )
    if not (catalogue.values[delays.name] >= 0).all():
        raise ValueError(f"the delays of '{name}' must be numbers, and not negative")
    sources = catalogue.values[catalogue.name_of(pathway.synapse_sources)] - first
    steps = np.broadcast_to(
        whole_steps(catalogue.values[delays.name], pathway.clock.dt_), len(sources)
    )
    depth = int(steps.max())
    if longest is not None:
        if len(queued_events(pathway)[1]):
            raise UnsupportedError(
                "its delays cannot be trained while spikes are on their way, since Brian2 would "
                "keep those spikes' old delays. Mirror the network before it runs."
            )
        # A delay that a mask leaves out may lie beyond the bound.
        depth = max(depth, int(whole_steps(np.array(longest), pathway.clock.dt_))) + 1
    if 2 * (depth + 1) * stride > _MAX_HISTORY:
        raise ValueError(f"'{name}' delays {count} sources by {depth} steps, which is too many")
    ages, waiting = _waiting_events(pathway, sources, steps)
    sent = clock.first_step_from(now) - ages
    if depth == 0:
        return Queue(events.at(source))

    def state(part: str, rows: int, period: int = 0) -> Array:
        """With a ``period``, it starts with the events that are on their way."""
        values = np.zeros((rows, stride), dtype=bool)
        for start in range(0, rows, period) if period else ():
            values[start + sent % period, waiting] = True
        return catalogue.add(Name(name, part, Kind.QUEUE), values.ravel(), DType.EVENT, Role.STATE)

    def copy(size: int, *moves: tuple[Expr, Expr]) -> Operation:
        stores = tuple(Store(target.array, target.index, value) for target, value in moves)
        return Operation(Action.QUEUE, name, size, stores)

    fresh = events.at(ELEMENT + first)
    if longest is None and steps.min() == depth:
        ring, arriving = state("waiting", depth, depth), state("arriving", 1)
        due = ring.at(apply("int", apply("mod", clock.read("step"), depth)) * stride + ELEMENT)
        turn = copy(count, (arriving.at(ELEMENT), due), (due, fresh))
        return Queue(arriving.at(source - first), before=(turn,))

    window = Window(state("recent", 2 * (depth + 1), depth + 1), stride, clock.read("step"))
    delay = delays.at(ELEMENT if len(delays) > 1 else 0)
    age = formula("int(delay/dt + 0.5)", {"delay": delay, "dt": pathway.clock.dt_})

    def event_of(age: Expr) -> Expr:
        return window.event(apply("clip", age, 0, depth), source - first)

    neighbours: tuple[tuple[Expr, Expr], ...] = ()
    if longest is not None:
        earlier = apply("clip", age - 1, 0, depth)
        nudge = zero_with_slope(1, delay / ((age + 1 - earlier) * pathway.clock.dt_))
        neighbours = ((event_of(age + 1), nudge), (event_of(earlier), -nudge))
    entry = copy(count, *((place, fresh) for place in window.newest))
    own = Delays(window, events.at(source), apply("clip", age, 0, depth))
    return Queue(event_of(age), (entry,), neighbours, own)


def delay_probes(operation: Operation, queue: Queue, synapses: str) -> list[Operation]:
    """Operations that add zeros, whose gradient is the effect of a later or earlier arrival."""
    # Where each synapse has a target of its own, its addition is an ordinary assignment.
    additions = [
        store if store.adds else replace(store, value=store.value - store.target, adds=True)
        for store in operation.stores
        if store.array.dtype is DType.REAL
        and (store.adds or not (operation.serial or store.array.name.owner == synapses))
    ]
    if queue.neighbours and not additions:
        raise UnsupportedError(
            "delays are trained through what a pathway adds to its target, and this one adds "
            "nothing. Use a statement such as 'ge += w'."
        )
    amounts = substitute([store.value for store in additions], {queue.event: TRUE})
    probes = []
    for event, nudge in queue.neighbours:
        stores = tuple(
            replace(store, value=apply("where", event, amount * nudge, 0))
            for store, amount in zip(additions, amounts, strict=True)
        )
        probes.append(Operation(Action.QUEUE, operation.owner, operation.size, stores, event=event))
    return probes


def queued_events(pathway: SynapticPathway) -> tuple[np.ndarray, np.ndarray]:
    """The steps left until each spike on its way arrives, and its synapse."""
    state: Any = pathway.queue._full_state() if pathway.queue is not None else (0, [])
    stretch = _last_dt(pathway.clock) / pathway.clock.dt_  # the next run will respace the queue
    if len(state) == 3:  # the pure Python queue
        return whole_steps(state[1][:, 0] * stretch, 1.0), state[1][:, 1]
    offset, bins = state
    # Where two bins fall on one new step, Brian2 keeps the later and loses the other.
    due = dict(
        zip(
            whole_steps(np.arange(len(bins)) * stretch, 1.0),
            bins[offset:] + bins[:offset],
            strict=True,
        )
    )
    remaining = np.repeat(np.array([*due], dtype=int), [*map(len, due.values())])
    return remaining, np.array([synapse for each in due.values() for synapse in each], dtype=int)


def _last_dt(clock: BrianClock) -> float:
    """The dt of the clock's last run. Brian2 itself keeps only the last one that was set."""
    steps = int(clock.variables["timestep"].get_value()[0])
    if not steps:
        return clock.dt_
    measured = float(clock.variables["t"].get_value()[0]) / steps
    known = (dt for dt in (clock.dt_, clock._old_dt) if dt and abs(dt / measured - 1) < 1e-12)
    return next(known, measured)


def _waiting_events(
    pathway: SynapticPathway, sources: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ages and sources of the past events that explain the queue of a network that has run."""
    remaining, synapses = queued_events(pathway)
    if not len(synapses):
        return remaining, synapses
    ages, span = steps[synapses] - remaining, int(steps.max()) + 1
    if (ages > 0).all():
        firsts = sources.astype(np.int64) * span
        events = np.unique(firsts[synapses] + ages)
        # Each synapse must still await all its source's events that are not older than its delay.
        awaited = np.searchsorted(events, firsts + steps, "right") - np.searchsorted(events, firsts)
        if awaited.sum() == len(synapses):
            return events % span, events // span
    raise UnsupportedError(
        "its delays, synapses or dt changed while spikes were on their way. Run until those have "
        "arrived, or restore the network, before mirroring."
    )
