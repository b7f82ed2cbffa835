"""Give each threshold its surrogate, at the place and the scale that its equations call for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import numpy as np
import torch
from torch import Tensor

from brainlearn.gradients.derivative import backpropagate, zero_with_slope
from brainlearn.gradients.gates import opening_voltage
from brainlearn.gradients.influence import regenerative_loop, variables_in
from brainlearn.gradients.onset import followed, landmarks, response_of
from brainlearn.gradients.scales import (
    VOLT,
    Neurons,
    at_threshold,
    drop_at_reset,
    usable,
    voltage_after_spike,
    way_from_the_start,
)
from brainlearn.gradients.surrogates import (
    Surrogate,
    as_event,
    default_slope,
    given_slope,
    tail_slope,
)
from brainlearn.ir import (
    ELEMENT,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Action,
    Array,
    Constants,
    DType,
    Expr,
    Kind,
    Name,
    Operation,
    Program,
    Role,
    Store,
    Threshold,
    Upstroke,
    apply,
    loads,
    substitute,
    transform,
)

# Rates of decay, per second. A variable that a spike kicks, and that is gone this soon, only shapes
# the spike. A gate that lasts this long adapts the rate.
_SHAPES_A_SPIKE, _ADAPTS = 200.0, 50.0
_LEAST_REACH_IN_VOLTS = 0.05


@dataclass(frozen=True)
class GradientChoices:
    """What the user chose, by the names of objects. ``changing`` arrays are trained or inputs."""

    surrogate: Surrogate | None = None
    surrogates: Mapping[str, Surrogate] = field(default_factory=dict)
    detached: frozenset[str] = frozenset()
    bypass_upstroke: bool = True
    sampling: float = 0
    changing: frozenset[Name] = frozenset()


def with_surrogates(
    program: Program,
    choices: GradientChoices,
    self_pathways: Mapping[str, Name],
    at_start: Constants,
) -> Program:
    """``self_pathways`` has those from each neuron to itself, soonest first, with their events."""
    for place, operation in enumerate(program.operations):
        if operation.action is Action.THRESHOLD:
            program = _Group(program, place, choices, self_pathways, at_start).rewritten()
    return program


class _Group:
    """One threshold operation, with the reset and the self-synapses that follow its events."""

    def __init__(
        self,
        program: Program,
        place: int,
        choices: GradientChoices,
        self_pathways: Mapping[str, Name],
        at_start: Constants,
    ) -> None:
        self._program, self._choices = program, choices
        self._operation = operation = program.operations[place]
        self._events = events = operation.stores[0].array
        self._surrogate = choices.surrogates.get(operation.owner, choices.surrogate)
        self._attached = operation.owner not in choices.detached
        self._neurons = Neurons(operation.size, at_start)
        resets = (each for each in program.operations if each.action is Action.RESET)
        self._resets = [each for each in resets if events in each.footprint.reads]
        pathways = {
            each.owner: each for each in program.operations if each.action is Action.PATHWAY
        }
        own = (name for name, source in self_pathways.items() if source == events.name)
        self._autapses = [pathways[name] for name in own if name in pathways]
        self._values: dict[str, np.ndarray] = {}
        self._found: dict[Expr, Threshold] = {}
        # What draws the spike, or ends it later. That cannot be done by a fraction of a spike.
        self._drawing: set[Array] = set()

    def rewritten(self) -> Program:
        operation, program = self._operation, self._program
        spike = as_event(operation.stores[0].value, self._slope)
        stores = [Store(self._events, ELEMENT, spike), *operation.stores[1:]]
        for each in self._found.values():
            if each.voltage in self._drawing and each.drop is not None:
                voltage = each.voltage.at(ELEMENT)
                stores.append(
                    Store(each.voltage, ELEMENT, voltage + zero_with_slope(-each.drop, spike))
                )

        def rewrite(other: Operation) -> Operation:
            if any(other is each for each in (*self._resets, *self._autapses)):
                return replace(other, stores=tuple(map(self._detached, other.stores)))
            return replace(other, stores=tuple(stores)) if other is operation else other

        thresholds = program.thresholds | {self._events.name: tuple(self._found.values())}
        return replace(
            program.with_each(rewrite), values=program.values | self._values, thresholds=thresholds
        )

    def _detached(self, store: Store) -> Store:
        def rule(node: Expr) -> Expr:
            return apply("where", *node.args) if node.op == "gate" else node

        if store.array not in self._drawing:
            return store
        return replace(store, value=transform([store.value], rule)[0])

    def _slope(self, comparison: Expr, distance: Expr) -> tuple[Expr, Expr]:
        own_scale = self._surrogate is not None and self._surrogate.scale is not None
        if not own_scale and (opening := opening_voltage(distance, self._program, self._neurons)):
            level = self._constant("opening", opening[1])
            self._neurons = self._neurons.with_values(level.array, opening[1][: len(level.array)])
            distance = opening[0] - level
        if distance not in self._found:
            self._found[distance] = self._analysed(distance)
        threshold, clock = self._found[distance], self._program.members[self._operation.owner].clock
        dt = next(each.dt for each in self._program.clocks if each.name == clock)
        condition, tail = self._operation.stores[0].value, ZERO
        sides = (substitute([condition], {comparison: side})[0] for side in (TRUE, FALSE))
        met, unmet = sides
        decides = met if unmet is FALSE else apply("ne", met, unmet)
        if self._surrogate is not None:
            slope = given_slope(self._surrogate, threshold, dt)
        else:
            slope = default_slope(threshold, comparison, dt)
            if (upstroke := threshold.upstroke) is not None:
                tail = apply("where", decides, tail_slope(threshold, upstroke.leak, dt), 0)
                threshold = replace(threshold, upstroke=replace(upstroke, tail=tail))
        size = apply("where", decides, apply("abs", slope), 0) + tail
        self._found[distance] = replace(threshold, nearness=size * threshold.scale)
        return slope, distance

    def _constant(self, label: str, values: Tensor) -> Expr:
        alike = torch.allclose(values, values[:1], rtol=1e-9, atol=0)
        name = self._events.name.for_its(Kind.SCALE, f"{label} {len(self._found)}")
        self._values[name] = stored = (values[:1] if alike else values).numpy().copy()
        return Array(name, len(stored), DType.WIDE, Role.SHARED).at(0 if alike else ELEMENT)

    def _analysed(self, distance: Expr) -> Threshold:
        neurons, program = self._neurons, self._program
        if (chosen := self._surrogate and self._surrogate.scale) is not None:
            return Threshold(
                distance, self._constant("scale", torch.tensor([chosen], dtype=torch.float64))
            )
        drop = drop_at_reset(distance, [s for each in self._resets for s in each.stores], neurons)
        fallback = way_from_the_start(distance, program, neurons)
        voltage, loop = self._voltage_in(distance)
        if voltage is None:
            return Threshold(distance, self._constant("scale", drop.where(drop > 0, fallback)))
        rise = neurons(backpropagate([(distance, ONE)], [voltage.array])[voltage])
        cutoff = neurons(at_threshold(distance, voltage))
        after_reset, after_all = (
            (cutoff - voltage_after_spike(voltage, cutoff, operations, neurons)) * rise
            for operations in (self._resets, self._resets + self._autapses)
        )
        rounding = 1e-6 * fallback
        ends_later = any(voltage.array in each.footprint.writes for each in self._autapses)
        if ends_later or (after_reset < -rounding).any():
            self._drawing |= {voltage.array, *self._short_lived()}
            # An excitatory synapse onto itself must not make a needle of a neuron's surrogate.
            drop = usable(after_all.where(after_all > rounding, 0)).maximum(drop / 2)
        scale = drop.where(drop > 0, fallback)
        bypassed = loop and self._choices.bypass_upstroke and voltage.array in program.equations
        if bypassed and (found := self._at_onset(distance, voltage, loop, cutoff, rise, scale)):
            return found
        draws = voltage.array in self._drawing and self._attached
        own_drop = self._constant("drop", scale / rise) if draws else None
        return Threshold(
            distance,
            self._constant("scale", scale),
            voltage.array,
            own_drop,
            self._attached and self._surrogate is None and bool((drop > 0).all()),
        )

    def _voltage_in(self, distance: Expr) -> tuple[Expr | None, list[Array]]:
        """The variable that crosses the threshold, and the loop through which it feeds itself."""
        stores = [store for each in self._program.operations for store in each.stores]
        written = {s.array for each in (*self._resets, *self._autapses) for s in each.stores}
        slopes = backpropagate([(distance, ONE)], variables_in([distance]))
        own = [load for load in loads([distance]) if load in slopes and load.index is ELEMENT]
        own = [load for load in own if len(load.array) == self._neurons.size]
        for load in own:
            if loop := regenerative_loop(load.array, stores):
                return load, loop
        return next((load for load in own if load.array in written), None), []

    def _short_lived(self) -> list[Array]:
        """The variables that the reset kicks only to bring a drawn spike down again."""
        found = []
        for array in {store.array for each in self._resets for store in each.stores}:
            rate = self._program.equations.get(array, ZERO)
            slope = backpropagate([(rate, ONE)], [array]).get(array.at(ELEMENT), ZERO)
            found += [array] * bool((self._neurons(slope) <= -_SHAPES_A_SPIKE).all())
        return found

    def _at_onset(
        self,
        distance: Expr,
        voltage: Expr,
        loop: list[Array],
        cutoff: Tensor,
        rise: Tensor,
        way: Tensor,
    ) -> Threshold | None:
        """For a neuron that sets its own upstroke going, on the ``way`` to its cut-off."""
        neurons, program = self._neurons, self._program
        response = response_of(program, voltage, loop, neurons.constants)
        in_volts = program.dimensions.get(voltage.array.name) == VOLT
        reach = (
            way.clamp(min=_LEAST_REACH_IN_VOLTS) if in_volts else way.maximum(cutoff.abs())
        ).max()
        found = landmarks(response.gain, voltage, cutoff, reach / rise, neurons.constants)
        lead, neutral, knee = (each * reach for each in found)
        if not lead.any():
            return None
        # Below the knee a voltage comes straight back, so a deeper reset adds nothing to its way.
        scale = (way.minimum(knee) - lead).maximum(2 * (neutral - lead).nan_to_num(0, 0, 0))
        scale, onset = scale.where((lead > 0) & (scale > 0), way), cutoff - lead / rise

        def at(voltages: Tensor, expression: Expr) -> Tensor:
            return neurons.with_values(voltage.array, voltages)(expression).nan_to_num(0, 0, 0)

        at_onset, drop = partial(at, onset), self._constant("drop", scale / rise)
        if variables_in([distance]).keys() - {voltage.array}:  # it moves with an adaptive threshold
            past = distance + self._constant("lead", lead)
        else:
            place = self._constant("onset", onset)
            constants = (each.array.name for each in loads([response.gain]) if each.fixed)
            if not self._choices.changing.isdisjoint(constants):
                level = self._constant("gain", at_onset(response.gain))
                place = followed(place, response.gain, voltage, level, drop)
            past = apply("clip", (voltage - place) * self._constant("rise", rise), distance, inf)
        upstroke = Upstroke(
            leak=self._constant("leak", -at(onset - 1.5 * scale / rise, response.gain)),
            accommodation=float(at_onset(response.accommodation).median().clamp(1, 10)),
            slow_gates=tuple(
                gate
                for gate, decay in response.decays.items()
                if self._opens(voltage, gate, decay) and (at_onset(decay) < _ADAPTS).all()
            ),
        )
        return Threshold(
            past,
            self._constant("scale", scale),
            voltage.array,
            drop if self._attached else None,
            upstroke=upstroke,
        )

    def _opens(self, voltage: Expr, gate: Array, decay: Expr) -> bool:
        """Whether a variable follows the voltage other than linearly."""
        slopes = backpropagate([(self._program.equations[gate], ONE)], [voltage.array])
        return voltage in loads([decay, *slopes.values()])
