"""``bl.compare``: a mirror and its network, on the same input and noise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from brian2 import Network, Quantity, SpatialNeuron, SpikeGeneratorGroup
from torch import Tensor

from brainlearn.brian import (
    Counterpart,
    callers_namespace,
    check_simulator,
    default_simulator,
    dimensions_of,
    events_of,
    recorded_element,
    size_of_terms,
    spike_train_of,
    where_numpy_differs,
)
from brainlearn.comparison.cancellation import Terms
from brainlearn.comparison.differences import (
    compare_events,
    compare_variable,
    same_shape,
    shared_variables,
)
from brainlearn.comparison.drift import check_rounding
from brainlearn.comparison.mirror_side import (
    event_sources,
    present_values,
    run_mirror,
    threshold_distance,
)
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.comparison.report import (
    MIRROR,
    Comparison,
    Divergence,
    Verdict,
    earliest,
    with_units,
)
from brainlearn.comparison.simulating import plan_run, run_simulator
from brainlearn.ir import InputKind, variable_arrays
from brainlearn.model import Mirror


def compare(
    model: Mirror,
    net: Network,
    *tensors: Tensor,
    simulators: str | Sequence[str] | None = None,
    duration: Quantity | None = None,
    trials: int | None = None,
    seed: Any = 0,
    namespace: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run a mirror and a network as they are, in float64, on the same input and noise.

    Every group's spikes are compared, monitored or not, as are the monitors' records and the final
    values. Neither side is changed, and nothing is synced: call ``model.to_brian(net)`` first.
    A float32 model also runs as it is, and must not drift from its float64 copy.

    Parameters
    ----------
    tensors, duration, trials, seed
        As for a call of the model.
    simulators
        Any of ``"numpy"``, ``"cython"``, ``"cpp_standalone"`` and ``"cuda_standalone"``. The
        default is ``"cpp_standalone"`` or, for a network that runs Python, one that can.
    namespace
        Where names resolve, as in ``run``. By default, around this call. A name that is not there
        means what it did when the network was mirrored.
    tolerance
        How far a value may differ, as a fraction of its variable's largest magnitude. By default
        1e-6. It is 1e-4 with a SpatialNeuron, for which Brian2's own solver loses digits, and 1e-3
        if Brian2 holds a changing variable in float32.
    """
    if not isinstance(model, Mirror):
        raise TypeError(f"compare takes the result of bl.mirror first, not {type(model).__name__}")
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance is a fraction from 0 to 1, not {tolerance}")
    program, seed = model.program, 0 if seed is None else seed
    schedule, keys = plan_run(
        program.inputs, program.clocks, program.start_time, tensors, duration, trials, seed
    )

    tensors = tuple(x.coalesce() if x.is_sparse else x for x in tensors)
    network = Counterpart(model.origin, net, callers_namespace(namespace))
    reading, names = network.reading, network.names
    simulators = default_simulator(reading) if simulators is None else simulators
    simulators = [*dict.fromkeys([simulators] if isinstance(simulators, str) else simulators)]
    if not simulators:
        raise ValueError("name at least one simulator")
    for simulator in simulators:
        check_simulator(simulator)
    inputs = [(network.input(given), x) for given, x in zip(program.inputs, tensors, strict=True)]
    own_events, their_events, unmatched = _events_to_watch(model, network)
    streams = {names[name]: each for name, each in program.noise_streams.items() if name in names}
    clocks = tuple(reading.catalogue.clocks.values())
    their_schedule = replace(schedule, clocks=clocks, start=reading.now)

    cells = {obj.name for obj in reading.objects if isinstance(obj, SpatialNeuron)}
    if tolerance is None:
        written = (reading.catalogue.variables[name] for name in reading.catalogue.written)
        usual = 1e-4 if cells else 1e-6
        tolerance = 1e-3 if any(each.dtype == np.float32 for each in written) else usual

    run = partial(run_mirror, model, tensors, schedule, keys, own_events)
    ours = run(program, torch.float64)
    terms = Terms(program, {own for own in names if names[own] in cells}, ours, own_events, run)
    rounding = None
    if model.dtype is torch.float32:
        rounding = check_rounding(program, ours, own_events, run, terms)
    ours.aliases = {theirs: own for own, theirs in names.items()}
    results, verdicts = {MIRROR: ours}, {}
    distances: dict[Any, Any] = {}

    def with_distance(found: Divergence | None) -> Divergence | None:
        if found is None or found.time >= schedule.start + schedule.duration:
            return found
        source = ours.aliases.get(found.object, ""), found.variable if found.is_event else "spike"
        if source not in own_events.values():
            return found
        place = found.trial, found.time, found.neuron
        if (source, place) not in distances and found.neuron < program.members[source[0]].size:
            distances[source, place] = threshold_distance(
                model, tensors, schedule, keys, source, place
            )
        distance, dimensions = distances.get((source, place)) or (None, found.dimensions)
        return replace(found, distance=distance, distance_dimensions=dimensions)

    for simulator in simulators:
        results[simulator] = theirs = run_simulator(
            net, reading, network.namespace, simulator, inputs, their_schedule, keys, streams,
            their_events,
        )  # fmt: skip
        theirs.aliases = {own: name for own, name in names.items() if own not in theirs.members}
        verdict, misfits = _judge(ours, theirs, simulator, network, their_events, tolerance, terms)
        verdicts[simulator] = replace(
            verdict,
            first_divergence=with_distance(verdict.first_divergence),
            first_spike_divergence=with_distance(verdict.first_spike_divergence),
        )
    differences = [*network.differences, *_differing_values(model, network)]
    causes = []
    if "numpy" in verdicts and verdicts["numpy"].first_divergence is not None:
        causes = where_numpy_differs(reading.codes)
    return Comparison(
        verdicts,
        results,
        differences,
        unmatched + misfits,
        tolerance,
        seed,
        their_events,
        rounding,
        causes,
    )


def _events_to_watch(
    model: Mirror, network: Counterpart
) -> tuple[dict[str, tuple[str, str]], dict[str, tuple[str, str]], list[str]]:
    """Extra monitors for the model and for the network, and what only one of them has."""
    given = {
        network.names.get(each.selection.name)
        for each in model.program.inputs
        if each.kind is InputKind.SPIKES
    }
    left = [source for source in events_of(network.reading) if source[0] not in given]
    ours, theirs, unmatched = {}, {}, []
    for position, (group, event) in enumerate(event_sources(model.program)):
        if (source := (network.names.get(group, ""), event)) in left:
            left.remove(source)
            ours[f"brainlearn_events_{position}"] = group, event
            theirs[f"brainlearn_events_{position}"] = source
        else:
            unmatched.append(f"only the model has the {event} events of '{group}'")
    unmatched += [f"only the network has the {event} events of '{group}'" for group, event in left]
    return ours, theirs, unmatched


def _judge(
    ours: RecordedResult,
    theirs: RecordedResult,
    simulator: str,
    network: Counterpart,
    watched: Mapping[str, tuple[str, str]],
    tolerance: float,
    terms: Terms,
) -> tuple[Verdict, list[str]]:
    """The verdict, and the variables whose shapes differ."""
    catalogue = network.reading.catalogue
    compared, mismatches, spikes = 0, 0, []
    for monitor, (group, event) in watched.items():
        found = compare_events(ours, theirs, monitor, group, event, simulator)
        # A generator's own spikes show little if they agree, so they cannot pass for evidence.
        given = isinstance(catalogue.objects[group], SpikeGeneratorGroup)
        compared += found.mismatches if given else found.total
        mismatches += found.mismatches
        spikes.append(found.first)
    errors, values, misfits = {}, [], []
    for member, variable, own, their in shared_variables(ours, theirs, network.names):
        name, label = f"{member.name}.{variable}", (simulator, member.name, variable)
        if not same_shape(ours, theirs, own, their):
            misfits.append(f"'{name}' has another shape in the model")
            continue
        known = size_of_terms(catalogue.objects[member.name], variable)
        judge = partial(compare_variable, ours, theirs, (own, their), label, tolerance)
        errors[name], first = judge(catalogue.values.get(their.name) if known is None else known)
        may_cancel = first is not None and known is None and not mismatches
        if may_cancel and (size := terms.size(own)) > errors[name].scale:
            errors[name], first = judge(np.array([size]))
        if first is not None:
            dimensions = dimensions_of(catalogue.objects[member.name], variable)
            group, neuron = recorded_element(catalogue.objects[member.name], first.neuron)
            values.append(replace(first, object=group, neuron=neuron, dimensions=dimensions))
    first_spike = earliest(spikes)
    verdict = Verdict(compared, mismatches, errors, earliest([first_spike, *values]), first_spike)
    return verdict, misfits


def _differing_generators(model: Mirror, network: Counterpart) -> Iterator[str]:
    for own in model.program.spike_trains:
        name = network.names.get(own.array.name.owner, "")
        group = network.reading.catalogue.objects.get(name)
        if group is not None and not np.array_equal(own.numbers, spike_train_of(group).numbers):
            yield f"'{name}' has other spikes (call model.from_brian)"


def _differing_values(model: Mirror, network: Counterpart) -> Iterator[str]:
    program, catalogue = model.program, network.reading.catalogue
    if program.start_time != network.reading.now:
        yield (
            f"the model starts at {program.start_time:g} s, but the network is at "
            f"{network.reading.now:g} s (call model.from_brian, or restore the network)"
        )
    yield from _differing_generators(model, network)
    values = present_values(model)
    trained = {name for value in model.trained for name in value.selection.arrays}
    stored = variable_arrays(program.members.values())
    for name in dict.fromkeys([*stored, *model.origin.constants, *sorted(trained)]):
        for other in network.arrays(name)[:1]:
            own, their = values[name].astype(float), catalogue.values[other].astype(float)
            if own.shape != their.shape:
                continue
            if name in trained and other in catalogue.variables:  # which may hold only float32
                own = own.astype(catalogue.variables[other].dtype).astype(float)
            differs = (own != their) & ~(np.isnan(own) & np.isnan(their))
            for given in program.inputs:
                if name in given.selection.arrays:
                    differs[given.selection.start : given.selection.stop] = False
            if differs.any():
                gap = with_units(np.abs(own - their)[differs].max(), catalogue.dimensions[other])
                advice = " (not synced: call model.to_brian(net))" * (name in trained)
                share = f"{differs.sum():,} of {len(own):,} values"
                yield f"'{other}' differs in {share}, by up to {gap}{advice}"
