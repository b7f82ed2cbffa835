"""Sort a network's callbacks into those that are traced and those that deliver a stimulus."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from brian2 import BrianObject

from brainlearn.brian.python.checking import Trace, agree, run_trace
from brainlearn.brian.python.noise import Noise
from brainlearn.brian.python.sandbox import tried_out
from brainlearn.brian.python.scope import Scope, root_of
from brainlearn.brian.python.stimuli import Plan, probe
from brainlearn.brian.python.views import TracedViews
from brainlearn.tracing import (
    APART,
    DRAWN,
    GENERATORS,
    TRACE,
    Draws,
    Reach,
    Refused,
    Untraceable,
    follow,
    is_a_check,
    random_state,
    refusal_for,
    seed_generators,
    with_guards,
)

_VALUES_CHECKED, _MOST_CASES = 2**22, 48


@dataclass
class _Attempt:
    trace: Trace | None = None
    noise: Noise | None = None
    draws: bool = False
    refusal: str = ""
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    frozen: set[int] = field(default_factory=set)
    turns: dict[int, set[float]] = field(default_factory=dict)


class Callbacks:
    """Each is known by its name, and each variable by its key in the ``scope``.

    Attributes
    ----------
    stimuli
        The variables that each may write. Of those, it has been seen to write the ``certain``.
    noise
        What each that is traced draws, if it does.
    frozen
        For each, the variables whose present values it has taken for constants.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope, changing = scope, scope.written | scope.times
        while True:
            (attempts,) = tried_out([partial(_attempts, scope, changing)])
            self._sort(attempts)
            written = self.traced_writes.union(*self.stimuli.values())
            if not any(attempts[name].frozen & (written - changing) for name in self.traces):
                break
            changing |= written
        self.refusals: dict[str, str] = {}
        if self.traces:
            check = partial(_checked, scope, self.traces, attempts, changing | written)
            for name, refusal in tried_out([check])[0].items():
                each = attempts[name]
                if each.reads <= scope.times or each.noise:  # it may still do as a stimulus
                    each.trace, each.refusal = None, refusal if each.noise else ""
                else:
                    self.refusals[name] = refusal
            self._sort(attempts)
        self.frozen = {name: attempts[name].frozen for name in self.traces}
        self.certain = {key for name in self.stimuli for key in attempts[name].writes}
        if self.stimuli or self.noise:
            self._probe(attempts)

    @property
    def traced_writes(self) -> frozenset[int]:
        return frozenset(key for each in self.traces.values() for key in each.writes)

    def _sort(self, attempts: dict[str, _Attempt]) -> None:
        scope, failed = self.scope, any(each.trace is None for each in attempts.values())
        self.noise: dict[str, Noise] = {}
        self.traces: dict[str, Trace] = {}
        self.stimuli: dict[str, frozenset[int]] = {}
        for name, each in attempts.items():
            # One that reads only the time may yet read what another stimulus keeps.
            if each.trace is None or (failed and each.reads <= scope.times):
                named = scope.named_by(Reach(root_of(scope.callbacks[name])))
                self.stimuli[name] = named.union(each.writes)
            else:
                self.traces[name] = each.trace
                self.noise |= {name: each.noise} if each.noise else {}

    def plan(self, chosen: frozenset[int] = frozenset()) -> Plan:
        """``chosen`` are trained or inputs. No stimulus reads them, or is taken to write them."""
        hidden = self.scope.written | self.traced_writes
        spared = chosen - hidden - self.certain
        targets = {name: keys - spared for name, keys in self.stimuli.items()}
        return Plan(targets, hidden | chosen, self.noise)

    def _probe(self, attempts: dict[str, _Attempt]) -> None:
        plan = self.plan()
        found = probe(self.scope, plan)
        for name in self.stimuli:
            each = attempts[name]
            self.frozen[name] = found.frozen
            if (each.reads - each.writes) & plan.hidden or (name == found.culprit and found.read):
                self.refusals[name] = each.refusal or found.refusal
            elif name == found.culprit:
                self.refusals[name] = found.refusal
        if found.culprit in self.noise:
            self.refusals[found.culprit] = found.refusal
        self.certain |= found.written


def _attempts(scope: Scope, changing: frozenset[int]) -> dict[str, _Attempt]:
    TRACE.changing, attempts = changing, {}
    views = TracedViews(scope)
    for name, callback in scope.callbacks.items():
        attempts[name] = first = _attempt(views, callback, Draws())
        if first.refusal:
            with_guards(Reach(root_of(callback)))
            second = _attempt(views, callback, Draws())
            second.reads |= first.reads
            if second.trace is not None and not second.reads <= scope.times:
                attempts[name] = second
                continue
        if first.draws and (first.refusal or first.reads <= scope.times):
            # It may be a stimulus. Real numbers show what that touches, and leave no stand-ins.
            attempts[name] = real = _attempt(views, callback, None)
            real.trace, real.refusal = None, first.refusal or real.refusal
            real.reads |= first.reads
            real.writes |= first.writes
    return attempts


def _attempt(views: TracedViews, callback: BrianObject, draws: Draws | None) -> _Attempt:
    attempt, scope = _Attempt(), views.scope
    views.reads, views.writes = attempt.reads, attempt.writes
    views.frozen = TRACE.frozen = attempt.frozen

    def call() -> dict[int, np.ndarray]:
        views.current = {}
        scope.call(callback, callback.clock.t_[:])
        return views.current

    try:
        outputs = dict(follow(root_of(callback), call, views.untouched, scope.times, draws))
    except Refused as refusal:
        attempt.refusal = str(refusal)
        return attempt
    finally:
        attempt.draws = bool(draws and draws.width)
    if draws is not None:
        choice = outputs.pop(DRAWN)
        chosen = Trace(TRACE.graph.pruned([choice]), {DRAWN: (np.arange(1), choice)})
        attempt.noise = Noise(draws, chosen) if draws.width else None
    places = {key: np.flatnonzero(ids != views.untouched(key)) for key, ids in outputs.items()}
    writes = {key: (own, outputs[key][own]) for key, own in places.items() if len(own)}
    attempt.trace = Trace(TRACE.graph.pruned(ids for _, ids in writes.values()), writes)
    attempt.turns = TRACE.paths.turns
    return attempt


def _checked(
    scope: Scope, traces: dict[str, Trace], attempts: dict[str, _Attempt], changing: frozenset[int]
) -> dict[str, str]:
    """Why each trace that differs from its callback is refused."""
    refusals, present = {}, [array.copy() for array in scope.arrays]
    for name, trace in traces.items():
        callback, attempt = scope.callbacks[name], attempts[name]
        reach = Reach(root_of(callback))
        varied = changing.union(attempt.reads) - attempt.frozen - scope.times - scope.records
        try:
            times = _times(scope, callback, attempt)
            _check(scope, callback, trace, attempt.noise, varied, times, present)
        except (Exception, Untraceable) as error:
            refusals[name] = str(refusal_for(error, reach))
    return refusals


def _times(scope: Scope, callback: BrianObject, attempt: _Attempt) -> list[float]:
    """Ticks of its clock: around each time at which it decides otherwise, and far apart."""
    clock, generator = scope.clocks[callback.clock], np.random.default_rng(0)
    steps = []
    for own in scope.clocks:
        for name, unit in ("t", 1), ("timestep", scope.clocks[own].dt or 0):
            (key,) = scope.keys_of([own.variables[name]])
            turns = attempt.turns.get(key, ())
            steps += [clock.first_step_from(turn * unit) + k for turn in turns for k in (-1, 0, 1)]
    first = clock.first_step_from(scope.now)
    last = len(clock.times) - 1 if clock.dt is None else 2**31
    steps = [first, *generator.permutation(steps), *(first + 3**k for k in range(8))]
    return clock.time_of(np.clip(steps, min(first, last), last).astype(int)).tolist()


def _check(
    scope: Scope,
    callback: BrianObject,
    trace: Trace,
    noise: Noise | None,
    varied: frozenset[int],
    times: list[float],
    present: list[np.ndarray],
) -> None:
    generator, reach, rows = np.random.default_rng(1), Reach(root_of(callback)), []
    used = [key for key in trace.reads.union(trace.writes) if key > DRAWN]
    sequences = noise.sequences_at(scope, times[:_MOST_CASES]) if noise else []
    size = sum(len(scope.arrays[key]) for key in {*varied, *used})
    before: dict[int, list[np.ndarray]] = {key: [] for key in used}
    after: dict[int, list[np.ndarray]] = {key: [] for key in trace.writes}
    for case, time in enumerate(times[: np.clip(_VALUES_CHECKED // (size + 1), 2, _MOST_CASES)]):
        for key, (variable, array) in enumerate(zip(scope.variables, scope.arrays, strict=True)):
            own = present[key]
            array[...] = _shaken(variable.name, own, case, generator) if key in varied else own
        scope.set_time(time)
        start = [array.copy() for array in scope.arrays]
        seed_generators(reach, case)
        row = noise.draws.row(sequences[case], reach.of_type(GENERATORS)) if noise else None
        drawn = random_state(reach)
        seed_generators(reach, case)
        try:
            scope.call(callback, time)
        except Exception as error:  # a random state may lie outside an array, or a domain
            outside = isinstance(error, IndexError | ValueError | ArithmeticError)
            if case and (outside or is_a_check(error)):
                continue
            raise
        if random_state(reach) != drawn:
            raise Untraceable(f"it draws other random numbers than its trace. {APART}")
        rows += [] if row is None else [row]
        for key, (old, new) in enumerate(zip(start, scope.arrays, strict=True)):
            if key in before:
                is_events = scope.variables[key].name == "_spikespace"
                before[key].append(
                    np.isin(np.arange(len(old) - 1), old[: old[-1]]) if is_events else old
                )
            if key in after:
                after[key].append(new.copy())
            elif not np.array_equal(old, new, equal_nan=True):
                raise _differs(scope.label(key))
    if not trace.writes:
        return
    cases = {key: np.stack(each) for key, each in before.items()}
    cases |= noise.draws.loads(np.stack(rows)) if noise else {}
    for key, ours in run_trace(trace, cases).items():
        real = np.stack(after[key])
        scale = np.abs(real.astype(float)).max(1, keepdims=True, initial=0, where=np.isfinite(real))
        if not agree(ours, real, np.maximum(scale, np.median(scale))):
            raise _differs(scope.label(key))


def _differs(label: str) -> Untraceable:
    return Untraceable(
        f"what it does to '{label}' differs from its trace. Read and write variables as "
        "group.variable within the function, not through arrays that were taken before, and "
        "compute in float64."
    )


def _shaken(name: str, values: np.ndarray, case: int, generator: np.random.Generator) -> np.ndarray:
    """Random values of about the present size or, from zeros, of a size that the case decides."""
    if name.startswith("_") and name.endswith("space"):
        fired = np.flatnonzero(generator.random(len(values) - 1) < 0.3)
        return np.r_[fired, np.zeros(len(values) - 1 - len(fired), int), len(fired)]
    if not case:
        return values
    if values.dtype.kind != "f":
        return generator.integers(0, 2 if values.dtype == bool else 2 + case, values.shape)
    size = np.abs(values).max(initial=0, where=np.isfinite(values)) or 1e-3 ** (case % 5)
    noise = generator.random(values.shape) if case % 2 else generator.standard_normal(values.shape)
    return np.nan_to_num(values, posinf=0, neginf=0) + size * noise
