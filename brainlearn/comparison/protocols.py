"""Follow a script through all its runs, in Brian2 alone or beside a mirror of each."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from brian2 import second

from brainlearn.brian import Run, ScriptError, advance, results_of, runs_of_script
from brainlearn.comparison.activity import Activity, measure_activity
from brainlearn.comparison.comparing import compare
from brainlearn.comparison.rasters import overlaid_rasters
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.comparison.report import MIRROR, Comparison
from brainlearn.model import mirror, noise_keys


@dataclass
class Protocol:
    """A script with its arguments. It is stopped once it has run for the ``limit``, in seconds.

    If it fails after a run, the ``failure`` is kept, since the runs before it still count.
    """

    path: Path
    arguments: Sequence[str] = ()
    limit: float | None = None
    seed: int = 0
    failure: ScriptError | None = None

    def runs(self) -> Iterator[tuple[Run, dict[str, Any], Callable[..., None]]]:
        """Each run, the options for it, and a function that takes its result back to the script."""
        left, number = np.inf if self.limit is None else self.limit, 0
        try:
            with closing(runs_of_script(self.path, self.arguments)) as runs:
                for number, run in enumerate(runs, 1):
                    duration = min(float(run.duration), left)
                    seed = self._seed_of(number)
                    ends = (left := left - duration) <= 1e-9 * duration
                    options = {
                        "duration": duration * second,
                        "namespace": run.namespace,
                        "seed": seed,
                    }
                    yield run, options, (lambda *args: None) if ends else partial(_go_on, run, seed)
                    if ends:
                        return
        except ScriptError as error:
            if not number:
                raise
            self.failure = error

    def _seed_of(self, number: int) -> int:
        """A run that follows ``restore`` covers the same steps, and must not repeat their noise."""
        later = int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])
        return self.seed if number == 1 else later


def _go_on(
    run: Run, seed: int, simulator: str, result: RecordedResult, watched: Any, trial: int = 0
) -> None:
    keys = noise_keys(seed, trial + 1)[trial]
    advance(
        run.original, run.namespace, result.schedule, keys, simulator, result.recording, watched
    )


@dataclass
class Comparisons:
    """One for each run."""

    runs: list[Comparison] = field(default_factory=list)

    @property
    def matches(self) -> bool:
        """A run in which nothing happens is no mismatch, if something happens in another."""
        return any(self.runs) and not any(each.differs for each in self.runs)

    def summary(self) -> str:
        spikes = sum(each.spikes_compared for each in self.runs)
        if wrong := [number for number, each in enumerate(self.runs, 1) if each.differs]:
            return f"MISMATCH in {len(wrong)} of {len(self.runs)} runs, first in run {wrong[0]}"
        if spikes:
            return f"Match in all {len(self.runs)} runs: all {spikes:,} spikes are the same"
        return f"No spikes in {len(self.runs)} runs, so nothing was compared but the values"

    def to_json(self, path: Path) -> None:
        """As for the run that decides the outcome, but with the totals and every run's report."""
        runs = [each.to_dict() for each in self.runs]
        report = next(
            (own for own, each in zip(runs, self.runs, strict=True) if each.differs), runs[0]
        )
        if len(runs) > 1:
            counts = "duration", "spikes_compared", "spike_mismatches", "values_compared"
            report = report | {name: sum(each[name] for each in runs) for name in counts}
            report |= {"matches": self.matches, "summary": self.summary(), "runs": runs}
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")

    def plot(self, path: Path) -> None:
        shown = next((each for each in self.runs if each.differs), None)
        if shown is not None or len(self.runs) == 1:
            (self.runs[0] if shown is None else shown).plot(path)
            return
        runs = [(each.results, each.watched) for each in self.runs]
        overlaid_rasters(runs, 0, f"{self.summary()} (trial 0 shown)", path=path)


def compare_runs(
    protocol: Protocol, simulators: Sequence[str] | None, trials: int | None
) -> Iterator[Comparison]:
    """The script goes on from the first trial of the first simulator."""
    for run, options, go_on in protocol.runs():
        model = mirror(run.net, namespace=run.namespace)
        report = compare(model, run.net, simulators=simulators, trials=trials, **options)
        yield report
        simulator = next(name for name in report.results if name != MIRROR)
        go_on(simulator, report.results[simulator], report.watched)


def simulate_runs(protocol: Protocol, simulator: str | None, trials: int | None) -> Activity:
    """A script of one run has its trials in one batch. One of several runs anew for each trial."""
    threads = torch.get_num_threads()

    def followed(trial: int | None) -> tuple[Activity | None, ScriptError | None]:
        torch.set_num_threads(threads)  # a fork starts with one, and they count the workers
        parts: list[Activity] = []
        for run, options, go_on in protocol.runs():
            if parts and trial is None and (trials or 1) > 1:
                return None, None
            part = measure_activity(
                run.net, None, (), simulator, trials=trials, only=trial, **options
            )
            go_on(part.simulator, *part.passes[0][0], trial or 0)
            parts.append(part)
        return Activity(parts[0].simulator, [[p.passes[0][0] for p in parts]]), protocol.failure

    def apart(trial: int | None) -> Any:
        return results_of([partial(followed, trial)])[0]

    activity, protocol.failure = followed(None) if (trials or 1) == 1 else apart(None)
    if activity is not None:
        return activity
    passes, failures = zip(*map(apart, range(trials or 1)), strict=True)
    protocol.failure = next(filter(None, failures), None)
    return Activity(passes[0].simulator, [each.passes[0] for each in passes])
