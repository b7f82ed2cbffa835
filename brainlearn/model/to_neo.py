"""A result's records as Neo objects. Neo is imported on first use, since it is optional."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from brian2 import amp, hertz, siemens, volt
from brian2.units.fundamentalunits import get_or_create_dimension

from brainlearn.ir import Member

if TYPE_CHECKING:
    from brainlearn.model.results import Result

_NAMED_UNITS = {volt.dim: "V", amp.dim: "A", siemens.dim: "S", hertz.dim: "Hz"}
_BASE_UNITS = ("m", "kg", "s", "A", "K", "mol", "cd")  # in the order of Brian2's dimensions


@torch.no_grad()
def block_of(out: "Result") -> Any:
    try:
        import neo
    except ImportError:
        raise ImportError("to_neo needs Neo: pip install 'brainlearn[neo]'") from None
    block = neo.Block()
    block.segments.extend([neo.Segment(index=trial) for trial in range(out.trials)])
    for member in out.members.values():
        if member.records_events:
            for segment, trains in zip(block.segments, _trains(out, member), strict=True):
                segment.spiketrains.extend(trains)
        elif member.kind in ("StateMonitor", "PopulationRateMonitor"):
            for trial, signal in _signals(out, member):
                block.segments[trial].analogsignals.append(signal)
    return block


def _trains(out: "Result", monitor: Member) -> Iterator[list[Any]]:
    from neo import SpikeTrain

    spikes, name = out[monitor.name].spike_times(), monitor.name
    for trial, (start, stop) in enumerate(zip(spikes.start, spikes.stop, strict=True)):
        common = {"units": "s", "t_start": start, "t_stop": stop, "monitor": name}
        # step*dt may round to just before the run's start, which Neo refuses.
        trains = (times.clip(start, stop) for times in spikes.trains(trial))
        yield [SpikeTrain(t, name=f"{name}[{k}]", index=k, **common) for k, t in enumerate(trains)]


def _signals(out: "Result", monitor: Member) -> Iterator[tuple[int, Any]]:
    from neo import AnalogSignal
    from quantities import s

    times = out.schedule.times(monitor.clock)
    common = {
        "t_start": (times[0] if len(times) else out.schedule.start) * s,
        "sampling_period": out.dt_of(monitor.name) * s,
        "array_annotations": None if monitor.indices is None else {"index": monitor.indices},
        "monitor": monitor.name,
    }
    for name in monitor.variables:
        units = _units(monitor.dimensions[name])
        for trial, values in enumerate(out.value(monitor, name).detach().cpu().numpy()):
            yield trial, AnalogSignal(np.array(values), units, name=name, **common)


def _units(dimensions: tuple[float, ...]) -> str:
    powers = zip(_BASE_UNITS, dimensions, strict=True)
    product = "*".join(f"{unit}**{power:g}" for unit, power in powers if power)
    return _NAMED_UNITS.get(get_or_create_dimension(dimensions), product or "dimensionless")
