"""Find the trained weights onto spiking neurons, and how large they must be to matter."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch

from brainlearn.gradients import (
    backpropagate,
    influenced,
    is_threshold,
    sources_of,
    upstream,
    variables_in,
)
from brainlearn.ir import (
    ONE,
    TRUE,
    Action,
    Array,
    Constants,
    Evaluator,
    Expr,
    Kind,
    Operation,
    Program,
    Store,
    apply,
    loads,
    substitute,
    uncoupled,
    walk,
)
from brainlearn.model.calibration.conductances import conductance_signs
from brainlearn.model.trainable import TrainedValue

_HORIZON, _MOST_STEPS = 0.05, 2000  # for a postsynaptic potential to reach its peak
_FAR_TOO_SMALL = 1 / 8


@dataclass(frozen=True)
class Weights:
    """A trained value that sets the strength of synapses onto a group that emits ``spikes``.

    ``targets`` spans the neurons that they end on, or all of a cell that fires at some ``sites``.
    ``natural`` is the size at which a random volley from all of a neuron's synapses moves it by
    half its threshold's scale. It is negative if positive values inhibit, and None if unknown.
    A neuron that resists lasting input needs weights ``accommodation`` times as large to span its
    range of rates as to fire at all.
    """

    value: TrainedValue
    source: Array | None
    spikes: Array
    targets: range
    natural: float | None
    accommodation: float = 1.0
    sites: tuple[int, ...] = ()


def keep_conductances_signs(program: Program, trained: Sequence[TrainedValue]) -> None:
    if free := [value for value in trained if value.takes_default_sign]:
        signs = conductance_signs(program)
        for value in free:
            if len(found := {signs.get(name, 0) for name in value.selection.arrays} - {0}) == 1:
                value.keep_sign(found.pop())


def enlarge_small_scales(program: Program, trained: Sequence[TrainedValue]) -> None:
    """Weights that start at zero, or far too small, do not show the size that they need."""
    for weights in find_weights(program, trained):
        # Once to fire under lasting input, and once more to span the rates.
        value, size = weights.value, abs(weights.natural or 0) * weights.accommodation**2
        size = min(size, max(abs(value.low), abs(value.high)))
        present = value.origin.numpy()
        if not value.log and math.sqrt(np.mean(present**2)) < _FAR_TOO_SMALL * size:
            value.assign(present, size)


def find_weights(program: Program, trained: Sequence[TrainedValue]) -> list[Weights]:
    found = (next(_uses_of(value, trained, program), None) for value in trained)
    return [weights for weights in found if weights is not None]


def _uses_of(
    value: TrainedValue, trained: Sequence[TrainedValue], program: Program
) -> Iterator[Weights]:
    if value.selection.name.kind is Kind.DELAY:
        return
    thresholds = [
        store
        for operation in program.operations
        for store in operation.stores
        if is_threshold(store) and store.array.name.variable == "spike"
    ]
    sources = sources_of(store for each in program.operations for store in each.stores)
    for pathway in program.operations:
        for store in pathway.stores:
            gain = _gain(pathway, store, value)
            if gain is None or _yields_to_a_weight(pathway, value, trained):
                continue
            for spike in thresholds:
                watched = variables_in([spike.value.args[0]])
                if any(store.array in (each, *upstream(each, sources)) for each in watched):
                    yield _weights(value, program, pathway, store, gain, spike)


def _weights(
    value: TrainedValue,
    program: Program,
    pathway: Operation,
    delivery: Store,
    gain: Expr,
    spike: Store,
) -> Weights:
    source = None if pathway.event is None else pathway.event.array
    if not _are_parts_of_one_neuron(delivery.array, spike.array):
        return Weights(value, source, spike.array, range(len(spike.array)), None)
    ends = _Start(program).constants.evaluate(delivery.index, pathway.size)[0].numpy()
    natural, sites = None, _sites_of_spikes(program, spike)
    if source is not None:
        natural = _natural_size(program, delivery.array, ends, gain, spike, sites)
    upstrokes = (each.upstroke for each in program.thresholds.get(spike.array.name, ()))
    accommodation = max((each.accommodation for each in upstrokes if each), default=1.0)
    targets = range(len(spike.array)) if sites else range(ends.min(), ends.max() + 1)
    return Weights(value, source, spike.array, targets, natural, accommodation, sites)


def _solve_of(program: Program, group: str) -> Expr | None:
    own = (store for each in program.operations if each.owner == group for store in each.stores)
    return next((store.value for store in own if store.value.op == "solve"), None)


def _sites_of_spikes(program: Program, spike: Store) -> tuple[int, ...]:
    """If a group is one cell, the compartments that its threshold's location leaves to fire."""
    if _solve_of(program, spike.array.name.owner) is None:
        return ()
    parts = walk([spike.value.args[0]], stop=lambda node: node.op != "and")
    where = reduce(partial(apply, "and"), (each for each in parts if each.fixed), TRUE)
    size = len(spike.array)
    sites = _Start(program).constants.evaluate(where, size)[0].expand(size).nonzero()
    return tuple(sites.flatten().tolist() or range(size))


def _are_parts_of_one_neuron(first: Array, second: Array) -> bool:
    return first.name.owner == second.name.owner and len(first) == len(second)


def _gain(pathway: Operation, store: Store, value: TrainedValue) -> Expr | None:
    """How much a synapse adds for each unit of ``value``, if it adds in proportion."""
    if pathway.event is None and not store.adds:
        return None
    (amount,) = substitute([store.value], {pathway.event or TRUE: TRUE})
    arrays = {load.array for load in loads([amount]) if load.array.name in value.selection.arrays}
    gains = list(backpropagate([(amount, ONE)], arrays).values())
    if len(gains) != 1 or store.array in arrays or gains[0] in influenced(gains, arrays):
        return None
    return gains[0]


def _yields_to_a_weight(
    pathway: Operation, value: TrainedValue, trained: Sequence[TrainedValue]
) -> bool:
    """Whether a value also changes its synapse, as a release probability does, and another not."""

    def changes_the_synapse(candidate: TrainedValue) -> bool:
        own = candidate.selection.arrays
        updates = (s.value for s in pathway.stores if not s.adds and s.array.name not in own)
        return any(load.array.name in own for load in loads(updates))

    plain = (other for other in trained if not changes_the_synapse(other))
    return changes_the_synapse(value) and any(
        _gain(pathway, store, other) for other in plain for store in pathway.stores
    )


class _Start:
    """Evaluates expressions at the start of a run, for one element."""

    def __init__(self, program: Program) -> None:
        # Clocks and noise have no stored values, and do not matter here.
        self.values = defaultdict(lambda: np.ones(1), program.values)
        self.move()

    def move(self, array: Array | None = None, amount: float = 0) -> None:
        if array is not None:
            self.values[array.name] = self.values[array.name] + amount
        self.constants = Constants(self.values, torch.float64, torch.device("cpu"))

    def __call__(self, expression: Expr, element: int) -> float:
        evaluator = Evaluator([expression], 1, torch.float64, self.constants.device)
        elements = torch.tensor([[element]], dtype=torch.int32)
        return float(evaluator(self.constants.reader({}), elements)[0])


def _natural_size(
    program: Program,
    delivered: Array,
    targets: np.ndarray,
    gain: Expr,
    spike: Store,
    sites: tuple[int, ...],
) -> float | None:
    group = spike.array.name.owner
    dt = next(clock.dt for clock in program.clocks if clock.name == program.members[group].clock)
    found = program.thresholds.get(spike.array.name, ())
    threshold = next((each for each in found if variables_in([each.distance])), None)
    if dt is None or threshold is None:
        return None
    start = _Start(program)
    neuron, fan_in = int(targets[0]), len(targets) / int(np.count_nonzero(np.bincount(targets)))
    site, share = neuron, 1.0
    if sites and (cable := _solve_of(program, group)):
        # As if the cell had one voltage, so that a charge spreads over all of it.
        shunts = start.constants.evaluate(cable.args[0], len(spike.array))[0]
        site, share, fan_in = sites[0], float(shunts[neuron] / shunts.sum()), len(targets)
    distance, scale = threshold.distance, start(threshold.scale, site)

    # Halfway to the threshold, where no driving force is zero by the chance of an initial value.
    # Before an upstroke, the leak fades: so there, at the start of the way.
    voltage = threshold.voltage or next(iter(variables_in([distance])))
    below = scale if threshold.upstroke else scale / 2
    rise = _slopes(distance, [voltage], start, site)[0]
    if not rise or _is_a_gate(program, voltage, delivered):
        return None
    start.move(voltage, (-below - start(distance, site)) / rise)
    updates = {
        store.array: uncoupled([store.value])[0]
        for operation in program.operations
        if (operation.action, operation.owner) == (Action.UPDATE, group)
        for store in operation.stores
        if not store.adds
    }
    variables = list({voltage: None, delivered: None, **variables_in(updates.values())})
    step = np.array(
        [_slopes(updates.get(each, each.at(0)), variables, start, neuron) for each in variables]
    )
    step[1:, 0], step[0, 0] = 0, np.clip(step[0, 0], -1, 1)  # a passive membrane
    change, peak = np.eye(len(variables))[variables.index(delivered)], 0.0
    for _ in range(min(int(_HORIZON / dt) + 2, _MOST_STEPS)):
        peak, change = max(peak, change[0], key=abs), step @ change
    effect = float(peak * rise) * share * start(gain, 0) / scale
    return 0.5 / effect / math.sqrt(fan_in) if effect and math.isfinite(effect) else None


def _is_a_gate(program: Program, watched: Array, delivered: Array) -> bool:
    """Whether synapses reach a threshold only through a voltage that opens it, as for ``m > 0.5``.

    Its distance then says nothing of how far the membrane has to go.
    """
    if (rate := program.equations.get(watched)) is None:
        return False
    sources = sources_of(store for each in program.operations for store in each.stores)
    fed_back = [each for each in variables_in([rate]) if watched in upstream(each, sources)]
    slopes = backpropagate([(rate, ONE)], set(fed_back) - {watched})
    opening = {load.array for load, slope in slopes.items() if load in loads([slope])}
    others = {array: own.keys() - opening for array, own in sources.items()}
    return delivered not in (watched, *upstream(watched, others))


def _slopes(value: Expr, variables: list[Array], start: _Start, element: int) -> np.ndarray:
    slopes = np.zeros(len(variables))
    for load, slope in backpropagate([(value, ONE)], variables).items():
        slopes[variables.index(load.array)] += start(slope, element)
    return slopes
