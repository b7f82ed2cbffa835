"""Run callbacks that read no changing state ahead of a call, and note what they write."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from brian2 import Quantity
from brian2.codegen.translation import get_identifiers_recursively
from brian2.core.variables import VariableView
from brian2.units.fundamentalunits import fail_for_dimension_mismatch

from brainlearn.brian.python.noise import Noise
from brainlearn.brian.python.sandbox import tried_out
from brainlearn.brian.python.scope import Scope, root_of, seed_callbacks
from brainlearn.brian.python.views import Views
from brainlearn.ir import Schedule
from brainlearn.tracing import (
    DRAWN,
    GENERATORS,
    Reach,
    Untraceable,
    random_state,
    refusal_for,
    token_of,
)

_TICKS_PROBED = 20


@dataclass(frozen=True)
class Plan:
    """``targets`` are the variables that each may write, and none may read the ``hidden``.

    Traced callbacks draw their ``noise`` in turn with these, from the same generators.
    """

    targets: Mapping[str, frozenset[int]]
    hidden: frozenset[int]
    noise: Mapping[str, Noise]


class Series:
    """What one callback does to one variable: a row to ``set`` and one to ``add`` at each tick.

    NaN sets nothing. ``rows`` picks one of the distinct rows, of which the first changes nothing.
    """

    def __init__(self, size: int) -> None:
        self.rows: list[int] = []
        self.set, self.add = [np.full(size, np.nan)], [np.zeros(size)]

    def note(self, new: np.ndarray | None = None, added: np.ndarray | None = None) -> None:
        if new is not None and not (
            np.array_equal(new, self.set[-1], equal_nan=True)
            and (added is None or np.array_equal(added, self.add[-1]))
        ):
            self.set.append(new.astype(float))
            self.add.append(self.add[0] if added is None else added)
        self.rows.append(0 if new is None else len(self.set) - 1)


@dataclass
class Ahead:
    """One trial. If a callback has failed, it is the ``culprit``, perhaps since it ``read``."""

    series: dict[tuple[str, int], Series]
    is_random: bool = False
    frozen: set[Any] = field(default_factory=set)
    culprit: str = ""
    refusal: str = ""
    read: bool = False

    @property
    def written(self) -> set[int]:
        return {key for (_, key), series in self.series.items() if any(series.rows)} - {DRAWN}


class _Reads(Untraceable):
    pass


class _Shifted:
    """Part of a hidden variable, plus a known amount. It can only be written back."""

    __array_ufunc__ = None

    def __init__(self, view: VariableView, places: np.ndarray, error: _Reads, by: Any = 0) -> None:
        self.view, self.places, self.by, self._error = view, places, by, error
        self.dim = view.dim or Quantity(1, force_quantity=True).dim

    def __add__(self, other: Any) -> "_Shifted":
        fail_for_dimension_mismatch(self.dim, other, f"Incorrect unit for '{self.view.name}'")
        return _Shifted(self.view, self.places, self._error, self.by + np.asarray(other))

    def __sub__(self, other: Any) -> "_Shifted":
        return self + -other

    def __len__(self) -> int:
        return self.places.size

    def _read(self, *args: Any, **options: Any) -> Any:
        raise self._error

    __radd__ = __add__
    __getattr__ = __array__ = __bool__ = __float__ = __int__ = __getitem__ = __eq__ = _read
    __lt__ = __le__ = __gt__ = __ge__ = __ne__ = __neg__ = __abs__ = __pow__ = __rsub__ = _read
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = _read


class _StimulusViews(Views):
    """``changes`` has what this call has set in, and added to, each hidden variable."""

    def __init__(self, scope: Scope, hidden: frozenset[int], frozen: set[Any]) -> None:
        super().__init__(scope, hidden, frozen)
        self.changes: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def unreadable(self, key: int) -> _Reads:
        if key in self.scope.records:
            return _Reads(*super().unreadable(key).args)
        return _Reads(
            f"it reads '{self.scope.label(key)}', which changes or is trained, and does more than "
            "a trace can follow. Read that in a network_operation of its own."
        )

    def get(self, view: VariableView, item: Any, namespace: Mapping[str, Any]) -> Any:
        key = self.scope.key_of(view.variable)
        if key is None or key not in self.hidden - self.scope.records or isinstance(item, str):
            return self.get_for_real(view, item, namespace=namespace)
        return _Shifted(view, self._places(view, key, item), self.unreadable(key))

    def _places(self, view: VariableView, key: int, item: Any) -> np.ndarray:
        with self.lending(key, np.arange(len(self.scope.arrays[key]))):
            return np.asarray(view.get_with_index_array(item))

    def set(self, view: VariableView, item: Any, value: Any, namespace: Mapping[str, Any]) -> None:
        if (key := self.scope.key_of(view.variable)) is None:
            return self.set_for_real(view, item, value, namespace=namespace)
        if key not in self.hidden:
            with self.lending(key, self.scope.arrays[key]):
                return self.set_for_real(view, item, value, namespace=namespace)
        size = len(self.scope.arrays[key])
        new, added = self.changes.setdefault(key, (np.full(size, np.nan), np.zeros(size)))
        value = value[:] if isinstance(value, VariableView) else value
        if isinstance(value, _Shifted):
            places = self._places(view, key, item)
            if value.view.variable is not view.variable or not np.array_equal(places, value.places):
                value._read()
            added[places] += value.by
            return None
        codes = [each for each in (item, value) if isinstance(each, str)]
        names = get_identifiers_recursively(codes, view.group.variables)
        if any(view.group.variables.get(name) is view.variable for name in names):
            raise self.unreadable(key)
        with self.lending(key, fresh := np.full(size, np.nan)):
            self.set_for_real(view, item, value, namespace=namespace)
        written = ~np.isnan(fresh)
        new[written], added[written] = fresh[written].astype(view.variable.dtype), 0
        return None


def run_ahead(scope: Scope, plan: Plan, end: float, key: int, most: int | None = None) -> Ahead:
    """From the network's present time to ``end``, or for the ``most`` ticks of each callback."""
    found = Ahead(
        {
            (name, target): Series(len(scope.arrays[target]))
            for name, targets in plan.targets.items()
            for target in sorted(targets)
        }
    )
    every = seed_callbacks(scope.objects, key)
    drawn, shared = random_state(every), _shared_slots(scope, plan)
    ticks, generators, sequences = _ticks(scope, plan, end, most), every.of_type(GENERATORS), {}
    for name, noise in plan.noise.items():
        found.series[name, DRAWN] = Series(noise.draws.width)
        sequences[name] = iter(noise.sequences_at(scope, [t for t, own in ticks if own == name]))
    views = _StimulusViews(scope, plan.hidden, found.frozen)
    last = [array.copy() for array in scope.arrays]
    try:
        for found.culprit in plan.targets:
            reach = Reach(root_of(scope.callbacks[found.culprit]))
            for aliased in scope.aliased_in(reach) & views.hidden:
                raise Views.unreadable(views, aliased)
        for time, name in ticks:
            found.culprit, views.changes = name, {}
            if name in plan.noise:
                row = plan.noise[name].draws.row(next(sequences[name]), generators)
                found.series[name, DRAWN].note(row)
                continue
            scope.set_time(time)
            scope.call(scope.callbacks[name], time)
            for target in plan.targets[name]:
                series, now = found.series[name, target], scope.arrays[target]
                if target in plan.hidden:
                    series.note(*views.changes.pop(target, ()))
                elif np.array_equal(now, last[target], equal_nan=True):
                    series.note()
                else:
                    series.note(np.where(now != last[target], now, np.nan))
                    last[target][...] = now
            _refuse_unforeseen(scope, [*views.changes])
            if any(not np.all(token_of(look()) == token) for look, token in shared):
                raise Untraceable(
                    "it changes an object that another network_operation reads. Hand the value "
                    "over in a variable of a group."
                )
        arrays = enumerate(zip(scope.arrays, last, strict=True))
        changed = (k for k, pair in arrays if not np.array_equal(*pair, equal_nan=True))
        _refuse_unforeseen(scope, [each for each in changed if each not in scope.times])
        found.culprit = ""
    except (Exception, Untraceable, SystemExit) as error:
        found.refusal = str(refusal_for(error, Reach(root_of(scope.callbacks[found.culprit]))))
        found.read = isinstance(error, _Reads)
    found.is_random = random_state(every) != drawn
    return found


def _refuse_unforeseen(scope: Scope, keys: list[int]) -> None:
    if keys:
        raise Untraceable(
            f"it writes '{scope.label(keys[0])}', which is trained, or which its code does not "
            "name. Write group.variable within the function, to one that is not trained."
        )


def _ticks(scope: Scope, plan: Plan, end: float, most: int | None) -> list[tuple[float, str]]:
    """In the order of time, and then of the schedule."""
    ticks = []
    for position, name in enumerate(scope.callbacks):
        if name not in plan.targets and name not in plan.noise:
            continue
        clock = scope.clocks[scope.callbacks[name].clock]
        steps = Schedule((clock,), scope.now, end - scope.now).steps[clock.name][:most]
        ticks += [(round(t, 11), position, t, name) for t in clock.time_of(np.array(steps, int))]
    return [(float(time), name) for *_, time, name in sorted(ticks)]


def _shared_slots(scope: Scope, plan: Plan) -> list[tuple[Any, Any]]:
    """What both a stimulus and a traced callback reach: a way to look at each, and its token."""
    stimuli, traced = (
        Reach(
            [
                root_of(each)
                for name, each in scope.callbacks.items()
                if (name in plan.targets) is kind
            ]
        )
        for kind in (True, False)
    )
    slots = (
        slot
        for place, slot in traced.slots.items()
        if place in stimuli.slots
        or (isinstance(slot.value, np.ndarray) and id(slot.value) in stimuli.objects)
    )
    return [
        (slot.look, token_of(slot.value))
        for slot in slots
        if slot.key != "t_" and not isinstance(slot.value, GENERATORS)
    ]


def probe(scope: Scope, plan: Plan) -> Ahead:
    """The first few ticks, which must come out the same twice."""
    steps = (clock.dt or max(clock.times, default=0) for clock in scope.clocks.values())
    end = scope.now + _TICKS_PROBED * max(steps)
    first, second = tried_out([partial(run_ahead, scope, plan, end, 0, _TICKS_PROBED)] * 2)
    for (name, key), series in first.series.items() if not first.culprit else ():
        other = second.series[name, key]
        if key != DRAWN and not all(
            np.array_equal(a, b, equal_nan=True)
            for a, b in zip(vars(series).values(), vars(other).values(), strict=True)
        ):
            first.culprit = name
            first.refusal = (
                f"what it writes to '{scope.label(key)}' cannot be repeated. Draw from np.random, "
                "or from a generator that is made outside the function."
            )
    return first
