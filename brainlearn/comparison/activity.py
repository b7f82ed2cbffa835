"""A simulation with every group's spikes recorded, as the command line reports it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import Network
from torch import Tensor

from brainlearn.brian import Counterpart, Reading, check_simulator, default_simulator, events_of
from brainlearn.comparison.rasters import overlaid_rasters
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.comparison.report import table
from brainlearn.comparison.simulating import plan_run, run_simulator
from brainlearn.model import Mirror

Watched = Mapping[str, tuple[str, str]]  # the (group, event) of each extra monitor


@dataclass(frozen=True)
class Activity:
    """Each of the ``passes`` through a protocol has some trials, and a result for each run."""

    simulator: str
    passes: Sequence[Sequence[tuple[RecordedResult, Watched]]]

    def to_dict(self) -> dict[str, Any]:
        runs = [run for each in self.passes for run in each]
        groups: dict[tuple[str, str], dict[str, Any]] = {}
        exposures: dict[tuple[str, str], float] = defaultdict(float)
        for result, watched in runs:
            for monitor, (group, event) in watched.items():
                size, rows = (
                    result.member(monitor).size,
                    result.recording.rows(f"{monitor}.i", range(result.trials)),
                )
                own = groups.setdefault(
                    (group, event), {"group": group, "event": event, "size": size, "count": 0}
                )
                own["count"] += sum(map(len, rows))
                exposures[group, event] += size * result.trials * result.schedule.duration
                own["rate"] = own["count"] / exposures[group, event] if own["count"] else 0.0
        return {
            "simulator": self.simulator,
            "trials": sum(each[0][0].trials for each in self.passes),
            "runs": len(self.passes[0]),
            "duration": sum(result.schedule.duration for result, _ in self.passes[0]),
            "seconds": sum(result.seconds for result, _ in runs),
            "groups": [*groups.values()],
        }

    def _headline(self) -> str:
        total = self.to_dict()
        run = f"{total['trials']:,} x {total['duration'] * 1e3:g} ms"
        run += f" in {total['runs']} runs," * (total["runs"] > 1)
        return f"{self.simulator} ran {run} in {total['seconds']:.2f} s"

    def __str__(self) -> str:
        rows = [
            [each["group"], each["event"], *(f"{each[key]:,}" for key in ("size", "count"))]
            + [f"{each['rate']:.2f}"]
            for each in self.to_dict()["groups"]
        ]
        header = ["group", "event", "neurons", "count", "rate (Hz)"]
        return f"{self._headline()}\n\n{table([header, *rows]) if rows else 'No group can spike.'}"

    def plot(self, path: Path) -> None:
        title = f"{self._headline()} (trial 0 shown)"
        runs = [({self.simulator: result}, watched) for result, watched in self.passes[0]]
        overlaid_rasters(runs, 0, title, path=path)

    def save(self, path: Path) -> None:
        """Variables go under ``object.name``, and events under ``group.event.trial|t|i``."""
        passes = [_in_sequence(runs, number) for number, runs in enumerate(self.passes)]
        arrays: dict[str, np.ndarray] = {}
        for name, (axis, _) in {k: v for each in passes for k, v in each.items()}.items():
            parts = [each[name][1] for each in passes if name in each]
            arrays |= {name: parts[0]} if axis == "time" else _joined(name, parts, 0, "trial")
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def _joined(name: str, parts: list[np.ndarray], axis: int, what: str) -> dict[str, np.ndarray]:
    """Parts that do not fit together keep a name each."""
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
        return {name: np.concatenate(parts, axis)}
    return {f"{name}.{what}_{number}": part for number, part in enumerate(parts)}


def _in_sequence(
    runs: Sequence[tuple[RecordedResult, Watched]], first_trial: int
) -> dict[str, tuple[str, np.ndarray]]:
    """Each array of some runs, after what it runs over. Variables are as the last run left them."""
    pieces: dict[tuple[str, str], list[np.ndarray]] = {}
    for number, (result, watched) in enumerate(runs):
        for name, kind, values in _arrays(
            result, watched, first_trial, number if len(runs) > 1 else None
        ):
            pieces.setdefault((name, kind), []).append(values)
    found: dict[str, tuple[str, np.ndarray]] = {}
    for (name, kind), parts in pieces.items():
        parts = parts[-1:] if kind == "final" else parts
        if kind == "count" and len({part.shape for part in parts}) == 1:
            parts = [np.sum(parts, 0)]
        found |= {
            k: (kind, v) for k, v in _joined(name, parts, int(kind == "record"), "run").items()
        }
    return found


def _arrays(
    result: RecordedResult, watched: Watched, first_trial: int, run: int | None
) -> Iterator[tuple[str, str, np.ndarray]]:
    for name, member in result.members.items():
        label = ".".join(watched.get(name, [name]))
        variables = [
            key
            for key, load in member.variables.items()
            if key != "lastspike" or load.array.name.owner == name
        ]
        if member.records_events:
            events, times = result.events(name), result.schedule.times(member.clock)
            columns = {
                "trial": events.trial + first_trial,
                "t": times[events.step],
                "i": events.neuron,
            }
            columns |= {} if run is None else {"run": np.full(len(events.trial), run)}
            for variable in {*variables} - {"spikes", "count"}:
                columns[variable] = result.at_events(name, variable)
            yield from ((f"{label}.{key}", "events", column) for key, column in columns.items())
            variables = [key for key in variables if key == "count"]
        elif member.monitor:
            yield f"{label}.t", "time", result.schedule.times(member.clock)
        for key in variables:
            kind = "final" if not member.monitor else "count" if key == "count" else "record"
            yield f"{label}.{key}", kind, result.value(member, key).numpy()


def measure_activity(
    net: Network,
    model: Mirror | None,
    tensors: Sequence[Tensor],
    simulator: str | None,
    namespace: Mapping[str, Any],
    only: int | None = None,
    **options: Any,
) -> Activity:
    """``model`` only says what the ``tensors`` stand for. ``options`` are those of `plan_run`.

    With ``only``, just that one of the trials runs.
    """
    if model is None:
        reading, given = Reading(net, namespace), []
    else:
        network = Counterpart(model.origin, net, namespace)
        reading, namespace = network.reading, network.namespace
        given = [network.input(each) for each in model.program.inputs]
    clocks = tuple(reading.catalogue.clocks.values())
    schedule, keys = plan_run(given, clocks, reading.now, tensors, **options)
    keys, simulator = (
        keys if only is None else keys[only, None],
        simulator or default_simulator(reading),
    )
    check_simulator(simulator)
    inputs = list(zip(given, tensors, strict=True))
    watched = {f"brainlearn_events_{k}": source for k, source in enumerate(events_of(reading))}
    result = run_simulator(net, reading, namespace, simulator, inputs, schedule, keys, {}, watched)
    return Activity(simulator, [[(result, watched)]])
