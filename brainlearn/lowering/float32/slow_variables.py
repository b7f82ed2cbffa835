"""Find the variables that float32 would freeze or let drift.

Each write rounds a variable by up to 6e-8 of its size. One that forgets a fraction ``f`` of its
past in each step is thus off by at most 6e-8/f. Unless ``f`` is large enough for every value that
training or an input can give its coefficients, the variable is kept in float64.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from brainlearn.gradients import values_only
from brainlearn.ir import (
    TRUE,
    Array,
    Constants,
    DType,
    Expr,
    Kind,
    Operation,
    Probe,
    Program,
    Role,
    Store,
    loads,
    start_of,
    substitute,
    transform,
    walk,
)

# By array name, the least and the greatest value of what is trained or an input.
Bounds = Mapping[str, tuple[float, float]]

_LEAST_FORGETTING = 2.0**-11  # a time constant of 2,048 steps, and an error of at most 1.2e-4
_STATE_FACTORS = (1.0, 0.0, 0.5, 0.75, 1.25, 1.5)
_FAR = 1e6


def slow_variables(program: Program, bounds: Bounds, constants: Constants) -> frozenset[Array]:
    on_ticks: dict[Array, list[tuple[bool, float]]] = defaultdict(list)
    on_events: dict[Array, list[float]] = defaultdict(list)
    shortest_step: dict[Array, float] = defaultdict(lambda: math.inf)
    for operation in program.operations:
        stores = [store for store in operation.stores if _accumulates_rounding(store)]
        dt = _step_of(operation, program)
        for store, fraction in _forgetting(operation, stores, dt, bounds, constants).items():
            shortest_step[store.array] = min(shortest_step[store.array], dt)
            if operation.event is not None or _events_in(store.value):
                on_events[store.array].append(fraction)
            else:
                whole = not store.adds and operation.size == len(store.array)
                on_ticks[store.array].append((whole, fraction / dt))

    def forgets(array: Array) -> float:
        if array not in on_ticks:
            return min(on_events[array])
        return max(on_ticks[array])[1] * shortest_step[array]

    return frozenset(array for array in shortest_step if forgets(array) < _LEAST_FORGETTING)


def _accumulates_rounding(store: Store) -> bool:
    """A monitor's counts are whole numbers, which float32 adds exactly, and rings hold zeros."""
    array = store.array
    real_state = array.role is Role.STATE and array.dtype is DType.REAL
    return real_state and array.name.kind not in (Kind.COUNT, Kind.QUEUE)


def _step_of(operation: Operation, program: Program) -> float:
    used = loads([operation.when])
    own = [clock for clock in program.clocks if not used or clock.read("active") in used]
    return min(clock.dt or 1.0 for clock in own)


def _events_in(value: Expr) -> list[Expr]:
    choices = (node for node in walk([value]) if node.op in ("gate", "where"))
    return [node.args[0] for node in choices if node.args[0].dtype is DType.EVENT]


def _as_written(stores: list[Store]) -> list[Expr]:
    """The stores' values where they are not held, as they are between events and at a bound."""
    targets = {store.target for store in stores}
    values = values_only([store.value for store in stores])
    values = substitute(values, {event: TRUE for each in values for event in _events_in(each)})

    def rule(node: Expr) -> Expr:
        if node.op == "where" and node.args[2] in targets:
            return node.args[1]
        return node.args[0] if node.op == "clip" and node.dtype is DType.REAL else node

    return transform(values, rule)


def _forgetting(
    operation: Operation, stores: list[Store], dt: float, bounds: Bounds, constants: Constants
) -> dict[Store, float]:
    """The least fraction of its old value that each store is seen to forget."""
    fractions = {store: 0.0 if store.adds else 1.0 for store in stores}
    assigning = [store for store in stores if not store.adds]
    looped = dict(zip(assigning, _as_written(assigning), strict=True))
    for _ in assigning:  # in "v = a; a = 0", a is read only by what is itself no part of a loop
        read = set(loads(looped.values()))
        looped = {store: value for store, value in looped.items() if store.target in read}
    if not looped:
        return fractions
    probe = Probe([*looped.values()], operation.size, constants)
    cases = _cases(probe, dt, bounds, constants)
    changes = _slopes(probe, cases, [store.target for store in looped]) - torch.eye(len(looped))
    least = _ignoring_nan(changes.diagonal(dim1=2, dim2=3).abs()).amin((0, 1))

    # Variables that trade quickly among themselves, as a buffer does, can still have a slow sum.
    changes = changes[: len(_STATE_FACTORS)].nan_to_num(0, 0, 0)
    count, labels = connected_components(changes.any(0).any(0).numpy(), connection="strong")
    for members in (torch.from_numpy(labels == label) for label in range(count)):
        if members.sum() > 1:
            modes = torch.linalg.eigvals(changes[:, :, members][..., members]).abs()
            least[members] = least[members].clamp(max=modes.amin(2).amax(0).min())
    return fractions | dict(zip(looped, least.clamp(max=1).tolist(), strict=True))


def _ignoring_nan(values: Tensor) -> Tensor:
    return values.nan_to_num(math.inf)


def _cases(
    probe: Probe, dt: float, bounds: Bounds, constants: Constants
) -> list[dict[Expr, Tensor]]:
    """States around the initial one, and then each coefficient in turn at either extreme."""
    usual, state, extremes = {}, [], {}
    for leaf, value in probe.initial.items():
        if leaf.op != "load" or not leaf.dtype.differentiable:
            continue
        array, usual[leaf] = leaf.array, value
        if array.role is Role.TICK:  # events come at the closest a step apart
            usual[leaf], extremes[leaf] = torch.full_like(value, dt), [value * _FAR]
        elif array.role is Role.STATE and leaf.dtype is DType.WIDE:
            usual[leaf] = value * 0
        elif array.role is Role.STATE:
            state.append(leaf)
        elif array.name in bounds:
            size = value.abs().where(value != 0, 1)
            usual[leaf] = value.where(value != 0, 1 / _FAR)
            ends = (-size * _FAR, size / _FAR, size * _FAR)
            extremes[leaf] = [end.clamp(*bounds[array.name]) for end in ends]
        elif not leaf.fixed and start_of(leaf.index) is None:  # a TimedArray
            stored = constants.stored[array.name]
            extremes[leaf] = [torch.full_like(value, end) for end in (stored.min(), stored.max())]
    cases = [usual | {leaf: usual[leaf] * factor for leaf in state} for factor in _STATE_FACTORS]
    return cases + [usual | {leaf: end} for leaf, ends in extremes.items() for end in ends]


def _slopes(probe: Probe, cases: list[dict[Expr, Tensor]], variables: list[Expr]) -> Tensor:
    """(cases, sample, results, variables), from one pass in which each result has its own rows."""
    count = len(variables)
    with torch.inference_mode(False), torch.enable_grad():
        given = {
            leaf: torch.cat([case[leaf] for case in cases]).repeat(count, 1) for leaf in cases[0]
        }
        leaves = [given[variable].requires_grad_() for variable in variables]
        own_rows = (result.chunk(count)[number] for number, result in enumerate(probe(given)))
        total = sum((rows.sum() for rows in own_rows), 0 * leaves[0].sum())
        slopes = torch.autograd.grad(total, leaves, materialize_grads=True)
    return torch.stack(slopes, 2).unflatten(0, (count, -1)).permute(1, 2, 0, 3)
