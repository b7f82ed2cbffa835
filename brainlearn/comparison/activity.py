"""A simulation with every group's spikes recorded, as the command line reports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from brian2 import Network
from torch import Tensor

from brainlearn.brian import Counterpart, Reading, events_of
from brainlearn.comparison.rasters import overlaid_rasters
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.comparison.report import table
from brainlearn.comparison.simulating import plan_run, run_simulator
from brainlearn.model import Mirror


@dataclass(frozen=True)
class Activity:
    """``watched`` maps each of the result's extra monitors to its (group, event)."""

    simulator: str
    result: RecordedResult
    watched: Mapping[str, tuple[str, str]]

    def to_dict(self) -> dict[str, Any]:
        result, groups = self.result, []
        for monitor, (group, event) in self.watched.items():
            size = result.member(monitor).size
            count = sum(map(len, result.recording.rows(f"{monitor}.i", range(result.trials))))
            rate = count / (size * result.trials * result.schedule.duration) if count else 0.0
            groups.append(
                {"group": group, "event": event, "size": size, "count": count, "rate": rate}
            )
        return {
            "simulator": self.simulator,
            "trials": result.trials,
            "duration": result.schedule.duration,
            "seconds": result.seconds,
            "groups": groups,
        }

    def _headline(self) -> str:
        result = self.result
        run = f"{result.trials:,} x {result.schedule.duration * 1e3:g} ms"
        return f"{self.simulator} ran {run} in {result.seconds:.2f} s"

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
        overlaid_rasters({self.simulator: self.result}, self.watched, 0, title, path=path)

    def save(self, path: Path) -> None:
        """Variables go under ``object.name``, and events under ``group.event.trial|t|i``."""
        result = self.result
        arrays: dict[str, np.ndarray] = {}
        for name, member in result.members.items():
            label = ".".join(self.watched.get(name, [name]))
            variables = {
                key: load
                for key, load in member.variables.items()
                if key != "lastspike" or load.array.name.owner == name
            }
            if member.records_events:
                events, times = result.events(name), result.schedule.times(member.clock)
                columns = {"trial": events.trial, "t": times[events.step], "i": events.neuron}
                for variable in variables.keys() - {"spikes", "count"}:
                    columns[variable] = result.at_events(name, variable)
                arrays |= {f"{label}.{key}": column for key, column in columns.items()}
                variables = {key: load for key, load in variables.items() if key == "count"}
            elif member.monitor:
                arrays[f"{label}.t"] = result.schedule.times(member.clock)
            arrays |= {f"{label}.{key}": result.value(member, key).numpy() for key in variables}
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def measure_activity(
    net: Network,
    model: Mirror | None,
    tensors: Sequence[Tensor],
    simulator: str,
    namespace: Mapping[str, Any],
    **options: Any,
) -> Activity:
    """``model`` only says what the ``tensors`` stand for. ``options`` are those of `plan_run`."""
    if model is None:
        reading, given = Reading(net, namespace), []
    else:
        network = Counterpart(model.origin, net, namespace)
        reading, namespace = network.reading, network.namespace
        given = [network.input(each) for each in model.program.inputs]
    clocks = tuple(reading.catalogue.clocks.values())
    schedule, keys = plan_run(given, clocks, reading.now, tensors, **options)
    inputs = list(zip(given, tensors, strict=True))
    watched = {f"brainlearn_events_{k}": source for k, source in enumerate(events_of(reading))}
    result = run_simulator(net, reading, namespace, simulator, inputs, schedule, keys, {}, watched)
    return Activity(simulator, result, watched)
