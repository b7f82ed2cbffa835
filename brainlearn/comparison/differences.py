"""Find where two recorded results differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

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
    samples = _samples(ours, own)

    def chunks() -> Iterator[tuple[range, np.ndarray, np.ndarray, np.ndarray]]:
        for trials in in_chunks(ours.trials, samples * len(own)):
            shape = len(trials), samples, len(own)
            a = ours.in_trials(own, trials).reshape(shape).astype(float)
            b = theirs.in_trials(their, trials).reshape(shape).astype(float)
            with np.errstate(invalid="ignore"):
                error = np.abs(a - b)
            if not np.isfinite(error).all():
                error[np.isnan(error)] = np.inf
                error[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
            yield trials, a, b, error

    largest, scale = 0.0, 0.0 if initial is None else _size(initial)
    for _, a, b, error in chunks():
        largest, scale = max(largest, float(error.max(initial=0))), max(scale, _size(a), _size(b))
    summary = VariableError(largest, scale, ours.trials * samples * len(own))
    first, schedule = None, ours.schedule
    end = [schedule.start + schedule.duration]
    times = schedule.times(str(own.clock)) if own.role is Role.SERIES else end
    for trials, a, b, error in chunks() if largest > tolerance * scale else ():
        wrong = (error > tolerance * scale).transpose(1, 0, 2)
        sample, trial, element = map(int, np.unravel_index(wrong.argmax(), wrong.shape))
        if wrong.any() and (first is None or times[sample] < first.time):
            simulator, obj, variable = label
            values = float(a[trial, sample, element]), float(b[trial, sample, element])
            time = float(times[sample])
            first = Divergence(simulator, trials[trial], time, obj, element, variable, *values)
    return summary, first


def _size(values: np.ndarray) -> float:
    return float(np.abs(values.astype(float)).max(initial=0, where=np.isfinite(values)))
