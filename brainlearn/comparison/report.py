"""What a comparison found."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import Quantity
from brian2.units.fundamentalunits import get_or_create_dimension

from brainlearn.comparison.recorded import RecordedResult

MIRROR = "mirror"
_NUMPY_DIFFERS = (
    "The cause is that Brian2's numpy target differs from its compiled ones, which the mirror "
    "follows. Compare with cython or cpp_standalone:"
)


def with_units(value: float, dimensions: Sequence[float]) -> str:
    if not any(dimensions) or value == 0:
        return f"{value:.6g}"
    quantity = Quantity(value, dim=get_or_create_dimension(tuple(dimensions)))
    unit = quantity.get_best_unit()
    return f"{value / float(unit):.6g} {unit}"


@dataclass(frozen=True)
class Divergence:
    """A place at which a simulator and the mirror differ. Numbers are in SI units.

    For an event, ``variable`` is its name (``"spike"``), and each value is 1 on the side that has
    it. ``distance`` is how far above its threshold the mirror had the neuron, if it has one.
    """

    simulator: str
    trial: int
    time: float
    object: str
    neuron: int
    variable: str
    mirror_value: float
    brian_value: float
    is_event: bool = False
    distance: float | None = None
    dimensions: tuple[float, ...] = (0,) * 7
    distance_dimensions: tuple[float, ...] = (0,) * 7

    def __str__(self) -> str:
        text = f"trial {self.trial}, t = {self.time * 1e3:.9g} ms, '{self.object}' "
        if self.is_event:
            side = "the mirror" if self.mirror_value else self.simulator
            text += f"neuron {self.neuron}: only {side} has the {self.variable}"
        else:
            own, their = (
                with_units(each, self.dimensions) for each in (self.mirror_value, self.brian_value)
            )
            text += f"element {self.neuron}: {self.variable} is {own} in the mirror and "
            text += f"{their} in {self.simulator}"
        if self.distance is not None:
            size = with_units(abs(self.distance), self.distance_dimensions)
            text += f"; the mirror is {size} {'above' if self.distance > 0 else 'below'} threshold"
        return text


@dataclass(frozen=True)
class VariableError:
    """The largest difference among ``count`` values, whose largest magnitude is ``scale``."""

    largest: float
    scale: float
    count: int

    @property
    def relative(self) -> float:
        return self.largest / self.scale if self.scale else self.largest


@dataclass(frozen=True)
class Verdict:
    """One simulator against the mirror. ``errors`` is by ``object.variable``."""

    spikes_compared: int
    spike_mismatches: int
    errors: dict[str, VariableError]
    first_divergence: Divergence | None
    first_spike_divergence: Divergence | None


@dataclass(frozen=True)
class Rounding:
    """A float32 model against its float64 copy.

    ``moved_spikes`` are those that only one of them has. ``drifts`` says what differs by more than
    rounding and a few moved spikes explain.
    """

    moved_spikes: int
    drifts: list[str]


def earliest(divergences: Iterable[Divergence | None]) -> Divergence | None:
    found = [each for each in divergences if each is not None]
    return min(found, key=lambda each: (round(each.time, 9), not each.is_event), default=None)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The report of `brainlearn.compare`. It prints as a table, and is true if it matches.

    Attributes
    ----------
    verdicts
        By simulator.
    results
        The `Result` of each simulator, and of ``"mirror"``.
    differences
        How the network differed from the model before the run, in structure or values.
    unmatched
        The groups and variables that one side lacks or has in another shape.
    rounding
        How the model fares in float32, or None if it is a float64 one.
    numpy_faults
        If numpy's target has diverged, the code that it computes otherwise than the compiled ones.
    """

    verdicts: dict[str, Verdict]
    results: dict[str, RecordedResult]
    differences: list[str]
    unmatched: list[str]
    tolerance: float
    seed: Any
    # The extra monitors, each with the (group, event) that it watches.
    watched: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    rounding: Rounding | None = None
    numpy_faults: list[str] = field(default_factory=list)

    @property
    def spikes_compared(self) -> int:
        """Spikes that the mirror or a simulator fired, given ones aside. Each counts once."""
        return max(verdict.spikes_compared for verdict in self.verdicts.values())

    @property
    def spike_mismatches(self) -> int:
        """Spikes that only one side fired, with the simulator that differs most."""
        return max(verdict.spike_mismatches for verdict in self.verdicts.values())

    @property
    def values_compared(self) -> int:
        counts = (sum(e.count for e in each.errors.values()) for each in self.verdicts.values())
        return max(counts) if self.results[MIRROR].schedule.duration else 0

    @property
    def first_divergence(self) -> Divergence | None:
        return earliest(verdict.first_divergence for verdict in self.verdicts.values())

    @property
    def first_spike_divergence(self) -> Divergence | None:
        return earliest(verdict.first_spike_divergence for verdict in self.verdicts.values())

    @property
    def drifts(self) -> list[str]:
        return self.rounding.drifts if self.rounding else []

    @property
    def matches(self) -> bool:
        """The same spikes, values within ``tolerance`` of each variable's scale, and no drift."""
        return bool(self.spikes_compared or self.values_compared) and not self.differs

    @property
    def differs(self) -> bool:
        return self.first_divergence is not None or bool(self.unmatched or self.drifts)

    @property
    def seconds(self) -> dict[str, float]:
        """Each side's wall-clock time, compilation included."""
        return {name: result.seconds for name, result in self.results.items()}

    def __bool__(self) -> bool:
        return self.matches

    def _headline(self) -> str:
        schedule = self.results[MIRROR].schedule
        run = f"{self.results[MIRROR].trials:,} x {schedule.duration * 1e3:g} ms"
        if self.first_divergence is not None or self.unmatched:
            spikes = f"{self.spike_mismatches:,} of {self.spikes_compared:,} spikes differ"
            return f"MISMATCH in {run}: {spikes}"
        if self.drifts:
            return f"MISMATCH in {run}: the model agrees with Brian2 in float64, but not in float32"
        if self.spikes_compared:
            return f"Match in {run}: all {self.spikes_compared:,} spikes are the same"
        if not self.values_compared:
            return f"In {run} nothing was compared: there was no spike, and no value that changes"
        return f"No spikes in {run}, so nothing was compared but the values, which agree"

    def __str__(self) -> str:
        sides = [["", "spikes", "differing", "seconds"]]
        sides.append([MIRROR, "", "", f"{self.seconds[MIRROR]:.2f}"])
        for name, verdict in self.verdicts.items():
            counts = (f"{count:,}" for count in (verdict.spikes_compared, verdict.spike_mismatches))
            sides.append([name, *counts, f"{self.seconds[name]:.2f}"])
        errors = [[f"largest error / scale (limit {self.tolerance:g})", *self.verdicts]]
        for name in next(iter(self.verdicts.values())).errors:
            errors.append(
                [name, *(f"{v.errors[name].relative:.1e}" for v in self.verdicts.values())]
            )
        sections = [self._headline(), table(sides), *[table(errors)] * (len(errors) > 1)]
        first, spike = self.first_divergence, self.first_spike_divergence
        if first is not None:
            later = f"\nFirst differing spike: {spike}" if spike and not first.is_event else ""
            sections.append(f"First divergence: {first}{later}")
        if self.rounding and self.rounding.moved_spikes and not self.drifts:
            moved = f"{self.rounding.moved_spikes:,} spikes differ from those in float64"
            sections.append(f"In float32, {moved}, which rounding explains.")
        lists = {"The model and the network differ:": self.differences}
        lists[_NUMPY_DIFFERS] = self.numpy_faults
        lists["These could not be compared:"] = self.unmatched
        lists["In float32 the model drifts, so mirror it with dtype=torch.float64:"] = self.drifts
        sections += ["\n- ".join([title, *lines]) for title, lines in lists.items() if lines]
        return "\n\n".join(sections)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with SI values. A number that is not finite becomes None."""
        first = self.first_divergence
        summary = {
            "matches": self.matches,
            "summary": self._headline(),
            "trials": self.results[MIRROR].trials,
            "duration": self.results[MIRROR].schedule.duration,
            "seed": self.seed,
            "tolerance": self.tolerance,
            "spikes_compared": self.spikes_compared,
            "spike_mismatches": self.spike_mismatches,
            "values_compared": self.values_compared,
            "first_divergence": first and asdict(first),
            "differences": self.differences,
            "unmatched": self.unmatched,
            "numpy_faults": self.numpy_faults,
            "rounding": self.rounding and asdict(self.rounding),
            "seconds": self.seconds,
            "simulators": {name: asdict(verdict) for name, verdict in self.verdicts.items()},
        }
        text = json.dumps(summary, default=lambda values: np.asarray(values).tolist())
        return json.loads(text, parse_constant=lambda name: None)

    def to_json(self, path: str | Path | None = None) -> str:
        """The report as JSON, which is also written to ``path`` if one is given."""
        text = json.dumps(self.to_dict(), indent=2) + "\n"
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def plot(self, path: str | Path | None = None, trial: int | None = None) -> Any:
        """Overlay each side's raster, and return the matplotlib figure. Save it if given a path.

        By default this shows the trial of the first divergence, or the first one.
        """
        from brainlearn.comparison.rasters import overlaid_rasters

        first = self.first_spike_divergence or self.first_divergence
        if trial is None:
            trial = first.trial if first else 0
        mark = (first.object, first.time, first.neuron) if first and first.trial == trial else None
        title = f"{self._headline()} (trial {trial} shown)"
        return overlaid_rasters([(self.results, self.watched)], trial, title, mark, path)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Names on the left, and numbers on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
    return "\n".join(lines)
