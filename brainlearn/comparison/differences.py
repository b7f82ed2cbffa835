"""Find where two recorded results differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from brainlearn.comparison.recorded import RecordedResult
from brainlearn.comparison.report import Divergence, VariableError
from brainlearn.ir import Array, DType, Member, Role

_CHUNK_VALUES = 2**22


def in_chunks(trials: int, size: int) -> Iterator[range]:
    step = max(_CHUNK_VALUES // max(size, 1), 1)
    return (range(first, min(first + step, trials)) for first in range(0, trials, step))


@dataclass(frozen=True)
class SpikeDifference:
    """``total`` counts the spikes that either side has, and ``mismatches`` those of one alone."""

    total: int
    mismatches: int
    first: Divergence | None


def compare_events(
    ours: RecordedResult, theirs: RecordedResult, monitor: str, group: str, event: str, other: str
) -> SpikeDifference:
    """``other`` is the simulator's name."""
    total, mismatches, first = 0, 0, None
    for trial in range(ours.trials):
        times, neurons = (
            [side.recording.row(f"{monitor}.{name}", trial) for side in (ours, theirs)]
            for name in "ti"
        )
        if np.array_equal(neurons[0], neurons[1]) and np.array_equal(times[0], times[1]):
            total += len(neurons[0])
            continue
        # Nanoseconds, since the two sides may even have different time steps.
        own, their = (
            np.round(t * 1e9).astype(np.int64) + 1j * i for t, i in zip(times, neurons, strict=True)
        )
        lonely = np.setxor1d(own, their)
        total, mismatches = (
            total + (len(own) + len(their) + len(lonely)) // 2,
            mismatches + len(lonely),
        )
        if len(lonely) and (first is None or lonely[0].real / 1e9 < first.time):
            fired = float(lonely[0] in own)
            time, neuron = float(lonely[0].real) / 1e9, int(lonely[0].imag)
            first = Divergence(other, trial, time, group, neuron, event, fired, 1 - fired, True)
    return SpikeDifference(total, mismatches, first)


def shared_variables(
    ours: RecordedResult, theirs: RecordedResult, names: Mapping[str, str]
) -> Iterator[tuple[Member, str, Array, Array]]:
    """Each variable or record that both sides have, and that the run may have changed."""
    for name, member in ours.members.items():
        other = theirs.members.get(names.get(name, ""))
        for variable, load in member.variables.items() if other else ():
            assert other is not None
            compared_as_events = load.dtype is DType.EVENT or variable == "lastspike"
            if variable not in other.variables or compared_as_events:
                continue
            own, their = load.array, other.variables[variable].array
            linked = own.name.owner != name
            if not linked and (own.name in ours.recording or their.name in theirs.recording):
                yield other, variable, own, their


def _samples(result: RecordedResult, array: Array) -> int:
    return len(result.schedule.steps[str(array.clock)]) if array.role is Role.SERIES else 1


def same_shape(ours: RecordedResult, theirs: RecordedResult, own: Array, their: Array) -> bool:
    return (len(own), _samples(ours, own)) == (len(their), _samples(theirs, their))


def compare_variable(
    ours: RecordedResult,
    theirs: RecordedResult,
    arrays: tuple[Array, Array],
    label: tuple[str, str, str],
    tolerance: float,
    initial: np.ndarray | None,
) -> tuple[VariableError, Divergence | None]:
    """``label`` is (simulator, object, variable). ``initial`` values count towards the scale."""
    own, their = arrays
    at_events = own.role is Role.SERIES and ours.members[own.name.owner].records_events
    chunks = partial(_at_events if at_events else _everywhere, ours, theirs, own, their)
    largest, scale, count = 0.0, 0.0 if initial is None else _size(initial), 0
    for chunk in chunks():
        largest = max(largest, float(chunk.error().max(initial=0)))
        scale, count = max(scale, _size(chunk.ours), _size(chunk.theirs)), count + chunk.ours.size
    first, schedule = None, ours.schedule
    end = [schedule.start + schedule.duration]
    times = schedule.times(str(own.clock)) if own.role is Role.SERIES else end
    for chunk in chunks() if largest > tolerance * scale else ():
        if not (wrong := chunk.error() > tolerance * scale).any():
            continue
        place = int(wrong.argmax())
        sample, trial, element = map(int, np.unravel_index(chunk.places[place], chunk.shape))
        if first is None or times[sample] < first.time:
            simulator, obj, variable = label
            values = float(chunk.ours[place]), float(chunk.theirs[place])
            trial, time = chunk.trials[trial], float(times[sample])
            first = Divergence(simulator, trial, time, obj, element, variable, *values)
    return VariableError(largest, scale, count), first


@dataclass(frozen=True)
class _Chunk:
    """Both sides' values at some rising ``places`` of a (samples, trials, size) array."""

    trials: range
    shape: tuple[int, int, int]
    places: range | np.ndarray
    ours: np.ndarray
    theirs: np.ndarray

    def error(self) -> np.ndarray:
        a, b = self.ours, self.theirs
        with np.errstate(invalid="ignore"):
            error = np.abs(a - b)
        if not np.isfinite(error).all():
            error[np.isnan(error)] = np.inf
            error[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        return error


def _everywhere(
    ours: RecordedResult, theirs: RecordedResult, own: Array, their: Array
) -> Iterator[_Chunk]:
    samples = _samples(ours, own)
    for trials in in_chunks(ours.trials, samples * len(own)):
        a, b = (
            side.in_trials(array, trials).reshape(len(trials), samples, len(own)).swapaxes(0, 1)
            for side, array in ((ours, own), (theirs, their))
        )
        values = (each.astype(float, order="C").ravel() for each in (a, b))
        yield _Chunk(trials, (samples, len(trials), len(own)), range(a.size), *values)


def _at_events(
    ours: RecordedResult, theirs: RecordedResult, own: Array, their: Array
) -> Iterator[_Chunk]:
    """Where only one side has an event, the other's value is zero."""
    shape, sides = (_samples(ours, own), ours.trials, len(own)), []
    for side, array in (ours, own), (theirs, their):
        trial, step, neuron = side.events(array.name.owner)
        found = np.ravel_multi_index((step, trial, neuron), shape)
        sides.append((found, side.at_events(array.name.owner, array.name.variable)))
    places = np.union1d(sides[0][0], sides[1][0])
    values = np.zeros((2, len(places)))
    for row, (found, recorded) in zip(values, sides, strict=True):
        row[np.searchsorted(places, found)] = recorded
    yield _Chunk(range(ours.trials), shape, places, *values)


def _size(values: np.ndarray) -> float:
    return float(np.abs(values.astype(float)).max(initial=0, where=np.isfinite(values)))
