"""Run a mirror for a comparison: a few trials at a time, with every event recorded."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from brainlearn.brian import Recording, scratch_folder, watcher, write_arrays
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.gradients import distance_of
from brainlearn.host import on_host
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    DType,
    Expr,
    InputKind,
    Kind,
    Member,
    Name,
    Operation,
    Program,
    Role,
    Schedule,
    Store,
    loads,
    walk,
)
from brainlearn.model import Mirror, Result

_CHUNK_BYTES = 2**27


def event_sources(program: Program) -> dict[tuple[str, str], Operation]:
    """The operation that detects each (group, event). Input spikes are left out, being given."""
    given = {each.selection.name for each in program.inputs if each.kind is InputKind.SPIKES}
    return {
        (operation.owner, operation.stores[0].array.name.variable): operation
        for operation in program.operations
        if operation.action in (Action.THRESHOLD, Action.EMIT) and operation.owner not in given
    }


def present_values(model: Mirror) -> dict[str, np.ndarray]:
    """The program's values, with the trained ones as they are now."""
    values = dict(model.program.values)
    for position, trained in enumerate(model.trained):
        selection, now = trained.selection, np.asarray(model.value(position)).reshape(-1)
        for name in selection.arrays:
            values[name] = values[name].astype(float)
            values[name][selection.start : selection.stop] = now
    return values


def _probed(
    program: Program, probes: Sequence[tuple[Operation, Member, Expr]], after: bool
) -> Program:
    """The program, recording a value beside some operations."""
    operations = []
    for operation in program.operations:
        extra = [
            Operation(
                Action.RECORD,
                member.name,
                member.size,
                (Store(load.array, ELEMENT, value),),
                beside.when,
            )
            for beside, member, value in probes
            for load in member.variables.values()
            if beside is operation
        ]
        operations += [operation, *extra] if after else [*extra, operation]
    members = program.members | {member.name: member for _, member, _ in probes}
    return replace(program, operations=tuple(operations), members=members)


def _some_trials(tensors: Sequence[Tensor], trials: range, device: torch.device) -> list[Tensor]:
    return [_cut(tensor, trials).to(device) for tensor in tensors]


def _cut(tensor: Tensor, trials: range) -> Tensor:
    if not tensor.is_sparse:
        return tensor[trials.start : trials.stop]
    # By bisection, since torch's own narrowing would read the whole batch for each piece.
    tensor = tensor.coalesce()
    ends = tensor.indices().new_tensor([trials.start, trials.stop])
    part = slice(*torch.searchsorted(tensor.indices()[0], ends).tolist())
    places = tensor.indices()[:, part].clone()
    places[0] -= trials.start
    shape = len(trials), *tensor.shape[1:]
    return torch.sparse_coo_tensor(
        places, tensor.values()[part], shape, check_invariants=False, is_coalesced=True
    )


@on_host()
@torch.no_grad()
def run_mirror(
    model: Mirror,
    tensors: Sequence[Tensor],
    schedule: Schedule,
    keys: np.ndarray,
    watched: Mapping[str, tuple[str, str]],
    program: Program,
    dtype: torch.dtype,
) -> RecordedResult:
    """Run ``program``, which is the model's or a variant of it, on the model's parameters."""
    started, sources = time.perf_counter(), event_sources(program)
    probes = [
        (sources[key], watcher(name, program.members[key[0]]), sources[key].stores[0].target)
        for name, key in watched.items()
    ]
    variant = model.variant(_probed(program, probes, after=True), dtype)
    size = sum(len(array) for array in variant.program.state)
    for array in variant.program.records:  # kernels keep events as bits, and few of those are set
        sparse = array.dtype is DType.EVENT or array in variant.program.records_at_events
        packed = sparse and variant.backend != "torch"
        size += len(array) * len(schedule.steps[str(array.clock)]) // (8 if packed else 1)
    chunk = max(_CHUNK_BYTES // (8 * size + 1), torch.get_num_threads())
    dtypes: dict[str, np.dtype] = {}
    with scratch_folder() as folder:
        path = folder / "trials"
        with path.open("wb") as file:
            for first in range(0, len(keys), chunk):
                trials = range(first, min(first + chunk, len(keys)))
                inputs = _some_trials(tensors, trials, model.device)
                out = variant.run_checked(
                    inputs, schedule, len(trials), keys=keys[first : trials.stop]
                )
                columns = dict(_columns(out, {array.name for array in variant.program.state}))
                dtypes = {name: rows[0].dtype for name, rows in columns.items()}
                for arrays in zip(*columns.values(), strict=True):
                    write_arrays(file, arrays)
        recording = Recording([path], dtypes)
    return RecordedResult(
        variant.program.members,
        recording,
        present_values(model),
        list(zip(program.inputs, tensors, strict=True)),
        len(keys),
        schedule,
        time.perf_counter() - started,
    )


def _columns(out: Result, state: set[str]) -> Iterator[tuple[str, Sequence[np.ndarray]]]:
    """Each array's value in each trial, in the form in which a simulator gives it."""
    for member in out.members.values():
        events = None
        if member.records_events:
            events = out.events(member.name)
            ends = np.searchsorted(events[0], np.arange(1, out.trials))
            yield f"{member.name}.i", np.split(events[2].astype(np.int32), ends)
            yield f"{member.name}.t", np.split(out.schedule.times(member.clock)[events[1]], ends)
        for name, load in member.variables.items():
            series = load.array.role is Role.SERIES
            if (events and name == "spikes") or not (series or load.array.name in state):
                continue
            if events and series:
                yield load.array.name, np.split(out.at_events(member.name, name), ends)
            else:
                values = out.array(load.array).cpu().numpy()
                yield load.array.name, [*np.broadcast_to(values, (out.trials, *values.shape[1:]))]


@on_host()
@torch.no_grad()
def threshold_distance(
    model: Mirror,
    tensors: Sequence[Tensor],
    schedule: Schedule,
    keys: np.ndarray,
    source: tuple[str, str],
    place: tuple[int, float, int],
) -> tuple[float, tuple[float, ...]] | None:
    """How far above its threshold the mirror has a (trial, time, neuron), and in what units."""
    operation, (trial, moment, neuron) = event_sources(model.program)[source], place
    comparisons = (distance_of(node) for node in walk([operation.stores[0].value], _is_comparison))
    distance = next((each for each in comparisons if each is not None and not each.fixed), None)
    group = model.program.members[source[0]]
    if distance is None:
        return None
    array = Array(
        Name("brainlearn_distance", "value", Kind.RECORD),
        group.size,
        DType.REAL,
        Role.SERIES,
        group.clock,
    )
    variables = {"value": array.at(ELEMENT)}
    probe = Member("brainlearn_distance", "StateMonitor", group.size, group.clock, variables, True)
    variant = model.variant(
        _probed(model.program, [(operation, probe, distance)], False), torch.float64
    )
    times = schedule.times(group.clock)
    step = int(np.abs(times - moment).argmin())
    end = times[step + 1] if step + 1 < len(times) else schedule.start + schedule.duration
    shorter = replace(schedule, duration=float(end) - schedule.start)
    inputs = _some_trials(tensors, range(trial, trial + 1), model.device)
    record = variant.run_checked(inputs, shorter, 1, keys=keys[trial : trial + 1]).array(array)
    states = (load.array.name for load in loads([distance]) if load.array.role is Role.STATE)
    return float(record[0, step, neuron]), model.program.dimensions.get(next(states, ""), (0,) * 7)


def _is_comparison(node: Expr) -> bool:
    return distance_of(node) is not None
