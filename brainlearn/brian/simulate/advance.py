"""Bring the user's own network to the end of a run, so that their script can go on from there."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from brian2 import (
    EventMonitor,
    Network,
    SpikeGeneratorGroup,
    StateMonitor,
    prefs,
    second,
)
from brian2.synapses.synapses import SynapticPathway

from brainlearn.brian.python import MONITORS, runs_python, seed_callbacks
from brainlearn.brian.read import Reading, Shifter, parent_of, whole_steps, written_statements
from brainlearn.brian.simulate.files import Recording
from brainlearn.brian.simulate.replay import key_holder, replay
from brainlearn.brian.simulate.results import noise_streams
from brainlearn.brian.simulate.setup import recorded_variables
from brainlearn.ir import Kind, Schedule


def advance(
    net: Network,
    namespace: Mapping[str, Any],
    schedule: Schedule,
    keys: np.ndarray,
    simulator: str,
    recording: Recording,
    watched: Mapping[str, tuple[str, str]],
) -> None:
    """Take over the first trial of a recording, with these ``keys`` and all events watched."""
    reading = Reading(net, namespace)
    if not reading.is_complete or any(map(runs_python, reading.objects)):
        # What that code has done besides is in no recording, so it runs here again.
        target = simulator if simulator in ("numpy", "cython") else prefs.codegen.target
        with (
            _with_noise(reading, namespace, keys),
            patch.dict(prefs.prefs, {"codegen.target": target}),
        ):
            Network.run(net, schedule.duration * second, namespace=namespace)
        return
    with patch.dict(prefs.prefs, {"codegen.target": "numpy"}):
        Network.run(net, 0 * second, namespace=namespace)  # which sets up its queues
    events = {
        source: (recording.row(f"{name}.t", 0), recording.row(f"{name}.i", 0))
        for name, source in watched.items()
    }
    for name in reading.catalogue.written:
        if name.kind is not Kind.EVENTS:
            reading.catalogue.variables[name].get_value()[...] = recording.row(name, 0)
    for obj in (each for each in reading.objects if each.active):
        if isinstance(obj, MONITORS):
            _extend(obj, recording, schedule)
        elif isinstance(obj, SynapticPathway) and len(obj.synapses):
            _requeue(obj, events.get((parent_of(obj.source).name, obj.event)), schedule)
        elif isinstance(obj, SpikeGeneratorGroup):
            _skip_spikes(obj, schedule)
    for (group, event), found in events.items():
        owner = reading.catalogue.objects[group]
        for fired in _last_steps(found, schedule.times(owner.clock.name), 1):
            space = owner.variables[f"_{event}space"].get_value()
            space[: len(fired)], space[-1] = fired, len(fired)
    net.t_ = schedule.start + schedule.duration
    for clock in {obj.clock for obj in reading.objects}:
        clock.set_interval(net.t, net.t)


def _extend(monitor: Any, recording: Recording, schedule: Schedule) -> None:
    rows = {
        name: recording.row(f"{monitor.name}.{name}", 0) for name in recorded_variables(monitor)
    }
    if isinstance(monitor, EventMonitor):
        monitor.variables["count"].get_value()[:] += (counts := rows.pop("count"))
        added = int(counts.sum())
    else:
        added = len(rows.setdefault("t", schedule.times(monitor.clock.name)))
    had = int(monitor.variables["N"].item())
    monitor.resize(had + added)
    monitor.variables["N"].set_value(had + added)
    for name, values in rows.items():
        is_table = isinstance(monitor, StateMonitor) and name != "t"
        shape = (added, len(monitor.record)) if is_table else added
        monitor.variables[name].get_value()[had:] = values.reshape(shape)


def _last_steps(events: Any, ticks: np.ndarray, count: int) -> Iterator[np.ndarray]:
    times, neurons = events or (np.zeros(0), np.zeros(0))
    steps = np.searchsorted((ticks[1:] + ticks[:-1]) / 2, times)
    for step in range(max(len(ticks) - count, 0), len(ticks)):
        yield np.sort(neurons[slice(*np.searchsorted(steps, [step, step + 1]))]).astype(np.int32)


def _requeue(pathway: SynapticPathway, events: Any, schedule: Schedule) -> None:
    longest = whole_steps(pathway.variables["delay"].get_value(), pathway.clock.dt_).max()
    for fired in _last_steps(events, schedule.times(pathway.clock.name), longest + 1):
        if len(fired):
            pathway.queue.push(fired)
        pathway.queue.advance()


def _skip_spikes(group: SpikeGeneratorGroup, schedule: Schedule) -> None:
    if steps := schedule.steps[group.clock.name]:
        period = int(group.variables["_period_bins"].item())
        last = steps[-1] % period if period else steps[-1]
        group.variables["_lastindex"].set_value(
            (group.variables["_timebins"].get_value() <= last).sum()
        )


@contextmanager
def _with_noise(reading: Reading, namespace: Mapping[str, Any], keys: np.ndarray) -> Iterator[None]:
    """Draw what the trial with these keys drew, and then put the code and the generators back."""
    streams, holder = noise_streams(reading), key_holder(reading.objects[0].clock)
    holder.first_key, holder.second_key, holder._network = *keys, ""
    codes = [code for code in reading.codes if code.runner.name in streams]
    scopes = [code.runner.group.variables for code in codes]
    changed = [
        *(vars(code.runner) for code in codes),
        *(vars(each)["_variables"] for each in scopes),
    ]
    saved, generators = [dict(each) for each in changed], (np.random.get_state(), random.getstate())
    try:
        for code in codes:
            statements = written_statements(code, namespace)
            unshifted = Shifter(code, statements, reading.catalogue, (), "0")
            replay(code, statements, streams[code.runner.name], holder, unshifted)
        seed_callbacks(reading.objects, int(keys[0]))
        yield
    finally:
        for now, before in zip(changed, saved, strict=True):
            for name in {*now} - {*before}:
                del now[name]
        for code, before in zip(codes, saved, strict=False):
            vars(code.runner).update(
                (k, before[k]) for k in ("abstract_code", "user_code", "check_units")
            )
        np.random.set_state(generators[0])
        random.setstate(generators[1])
