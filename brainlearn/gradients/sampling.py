"""Take the gradient of spikes through the synapses of a sample of the neurons, without bias.

A silent neuron has a gradient too, so the backward pass would visit every synapse at every step.
But most neurons are far from their threshold, where the surrogate is small. One whose slope ``s``
is below ``q`` is kept with probability ``s/q``, as if its slope were ``q``. The draws are
independent, so the mean over seeds is the full gradient, also along paths that loop.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from brainlearn.gradients.derivative import influenced, values_only
from brainlearn.ir import (
    ELEMENT,
    ONE,
    Action,
    Array,
    ConvolvingPathway,
    DType,
    Expr,
    Kind,
    Operation,
    Program,
    Store,
    apply,
    convert,
    noise,
    place_and_shift,
    transform,
    walk,
)

# Below this many synapses in all, or for each neuron, the full gradient costs no more.
MANY_SYNAPSES, _LEAST_FAN_OUT = 2**15, 8
LEAST_FAN_OUT_OF_KERNEL = 100  # since a convolution's weights stay in the cache
# A plastic synapse costs about this much more. So what a silent neuron would have done to its
# synapses is worked out for only one in so many of those that are kept.
_COST_OF_PLASTICITY = 32


def sample_of(events: Array) -> Array:
    """The flags of the sources that are kept, if these events are sampled."""
    return replace(events, name=events.name.for_its(Kind.SAMPLE))


def is_plastic(store: Store) -> bool:
    return store.index is ELEMENT and not store.adds


def sample_silent_neurons(program: Program) -> Program:
    thresholds = [each for each in program.operations if each.action is Action.THRESHOLD]
    for stream, operation in enumerate(thresholds):
        spike = operation.stores[0]
        by_chance = any(node.op == "fraction" for node in walk([spike.value]))
        if by_chance or not program.thresholds.get(spike.array.name):
            continue
        pathways = dict(_pathways_from(spike.array, program))
        if sum(pathways.values()) >= MANY_SYNAPSES:
            program = _sampled(program, operation, set(pathways), stream)
    return program


def _pathways_from(events: Array, program: Program) -> Iterator[tuple[str, int]]:
    """The pathways that pass a gradient to the events, with their cost in plain synapses."""
    for operation in program.operations:
        if operation.action is not Action.PATHWAY or operation.event is None or operation.serial:
            continue
        carriers = _carriers(events, operation.owner, program)
        active = influenced((store.value for store in operation.stores), carriers)
        stores = [store for store in operation.stores if store.value in active]
        plastic = any(map(is_plastic, stores))
        cost = operation.size * (_COST_OF_PLASTICITY if plastic else 1)
        convolves = isinstance(operation, ConvolvingPathway) and not plastic
        least = LEAST_FAN_OUT_OF_KERNEL if convolves else _LEAST_FAN_OUT
        if stores and operation.size >= least * _used(operation, len(events), program):
            yield operation.owner, cost


def _used(pathway: Operation, sources: int, program: Program) -> int:
    """How many of the sources have synapses, as far as a subgroup's range tells."""
    assert pathway.event is not None
    if (index := pathway.event.index).op == "load":
        return int(np.ptp(program.values[index.array.name])) + 1
    return min(sources, pathway.size // _LEAST_FAN_OUT)


def _carriers(events: Array, pathway: str, program: Program) -> set[Array]:
    """The events, and the parts of a pathway's queue through which their gradient goes back."""
    found = {events}
    own = [each for each in program.operations if each.owner == pathway and each.event is None]
    stores = [store for each in own for store in each.stores if store.array.dtype is DType.EVENT]
    for store in 2 * stores:
        if store.value in influenced([store.value], found):
            found.add(store.array)
    return found


def _sampled(program: Program, threshold: Operation, pathways: set[str], stream: int) -> Program:
    events, spike = threshold.stores[0].array, threshold.stores[0].value
    weighted = replace(events, name=events.name.for_its(Kind.EVENTS, "weighted"))
    clock = program.members[threshold.owner].clock
    step = next(each for each in program.clocks if each.name == clock).read("step")
    nearness = reduce(Expr.__add__, (each.nearness for each in program.thresholds[events.name]))
    odds = apply("detached", nearness * (1 / program.sampling))
    kept = apply(
        "lt", noise.sample_draw(noise.site_of(stream, "", "sample", 0), step, ELEMENT), odds
    )
    weight = apply("where", kept, ONE / apply("clip", odds, 0, 1), 0)
    fired = convert(values_only([spike])[0], DType.BOOL)
    added = (
        Store(weighted, ELEMENT, apply("fire", fired, weight, spike)),
        Store(sample_of(weighted), ELEMENT, kept),
    )

    def rewrite(operation: Operation) -> Operation:
        if operation is threshold:
            return replace(operation, stores=(*operation.stores, *added))
        if operation.owner not in pathways:
            return operation
        carriers = _carriers(events, operation.owner, program) - {events}
        operation = _renamed(operation, {events: weighted})
        if operation.event is not None:
            return _thinned(operation, step, noise.site_of(stream, "", "thin", order(operation)))
        flags = _renamed(operation, {each: sample_of(each) for each in {weighted, *carriers}})
        beside = (store for store in flags.stores if store.array.name.kind is Kind.SAMPLE)
        return replace(operation, stores=(*operation.stores, *beside))

    def order(operation: Operation) -> int:
        return [each.owner for each in program.operations].index(operation.owner)

    program = program.with_each(rewrite)
    new = (each for each in program.state if each.name not in program.values)
    values = {each.name: np.zeros(len(each), bool) for each in new}
    values[noise.SAMPLE_KEY.name] = np.zeros(1, int)
    values[weighted.name] = program.values[events.name]
    return replace(program, values=program.values | values)


def _renamed(operation: Operation, arrays: dict[Array, Array]) -> Operation:
    def rule(node: Expr) -> Expr:
        return (
            arrays[node.array].at(node.index)
            if node.op == "load" and node.array in arrays
            else node
        )

    stores = (replace(each, array=arrays.get(each.array, each.array)) for each in operation.stores)
    return replace(operation, stores=tuple(stores)).rewritten(lambda roots: transform(roots, rule))


def _thinned(pathway: Operation, step: Expr, site: int) -> Operation:
    event = pathway.event
    assert event is not None
    draw = noise.sample_draw(site, step, place_and_shift(event)[0])
    fired = convert(event, DType.BOOL)
    chosen = apply("or", fired, apply("lt", draw, 1 / _COST_OF_PLASTICITY))
    weight = apply("where", chosen, apply("where", fired, 1.0, float(_COST_OF_PLASTICITY)), 0)
    thinned = apply("fire", fired, weight, event)

    def rule(node: Expr) -> Expr:
        if node.op in ("gate", "fire") and event in node.args:
            return apply(node.op, *(thinned if arg is event else arg for arg in node.args))
        return node

    stores = (
        replace(store, value=transform([store.value], rule)[0]) if is_plastic(store) else store
        for store in pathway.stores
    )
    return replace(pathway, stores=tuple(stores))
