"""Sort trained weights by the neurons whose rate they set."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from brian2 import Subgroup

from brainlearn.ir import Array
from brainlearn.model.calibration.weights import Weights
from brainlearn.model.inputs import in_hertz


@dataclass(frozen=True)
class Population:
    """Some ``neurons`` of a group, the weights that end on them alone, and a wanted rate in Hz."""

    weights: list[Weights]
    neurons: slice | list[int]
    rate: float

    @property
    def spikes(self) -> Array:
        return self.weights[0].spikes


def populations(found: list[Weights], rate: Any) -> dict[str, Population]:
    """By name. ``rate`` is one for all, or maps groups and subgroups to theirs."""
    if not found:
        raise ValueError(
            "nothing to calibrate: train= names no weights that add to a spiking group in "
            "proportion to their value, as w does in 'g += w'"
        )
    groups: dict[str, list[Weights]] = {}
    for weights in found:
        groups.setdefault(weights.spikes.name.owner, []).append(weights)
    if not isinstance(rate, Mapping):
        return {name: each for group in groups for name, each in _parts(group, groups[group], rate)}
    chosen = {}
    for key, own_rate in rate.items():
        name: Any = getattr(key, "name", key)
        onto, neurons = groups.get(name, []), slice(None)
        if isinstance(key, Subgroup):
            neurons = slice(key.start, key.stop)
            whole = groups.get(key.source.name, [])
            onto = [each for each in whole if each.sites or _ends_in(each, neurons)]
        if not onto:
            raise ValueError(f"no trained weights end on '{name}' alone; some end on {[*groups]}")
        chosen[name] = Population(onto, _firing(onto[0], neurons), in_hertz(own_rate))
    return chosen


def _firing(weights: Weights, neurons: slice) -> slice | list[int]:
    """Of a cell's compartments, only those count at which it can fire."""
    if not weights.sites:
        return neurons
    if not (sites := sorted({*weights.sites} & {*weights.targets[neurons]})):
        raise ValueError(
            f"'{weights.spikes.name.owner}' fires at compartments {[*weights.sites[:5]]}, and not "
            f"in its part [{neurons.start}:{neurons.stop}]: give the rate for the whole cell"
        )
    return sites


def _parts(group: str, onto: list[Weights], rate: Any) -> Iterator[tuple[str, Population]]:
    """Each part of a group that has weights of its own, as E and I cells in one group may."""
    spans: list[slice] = []
    for targets in sorted((each.targets for each in onto), key=lambda targets: targets.start):
        if spans and targets.start < spans[-1].stop:
            spans[-1] = slice(spans[-1].start, max(spans[-1].stop, targets.stop))
        else:
            spans.append(slice(targets.start, targets.stop))
    for span in spans:
        own = [each for each in onto if _ends_in(each, span)]
        name = group if len(spans) == 1 else f"{group}[{span.start}:{span.stop}]"
        yield name, Population(own, _firing(own[0], span), in_hertz(rate))


def _ends_in(weights: Weights, neurons: slice) -> bool:
    return neurons.start <= weights.targets.start and weights.targets.stop <= neurons.stop


def sources_first(groups: Mapping[str, Population]) -> list[str]:
    """An order in which, as far as loops allow, each group comes after those that drive it."""

    def waiting(name: str) -> float:
        sources = [each.source for each in groups[name].weights]
        others = {groups[other].spikes for other in groups if other not in order}
        return sum(source in others for source in sources) / len(sources)

    order: list[str] = []
    while len(order) < len(groups):
        order.append(min((name for name in groups if name not in order), key=waiting))
    return order
