"""``bl.simulate``: a batch of trials in Brian2 itself."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from brian2 import Network, Quantity
from torch import Tensor

from brainlearn.backends import not_spikes
from brainlearn.brian import (
    Batch,
    Reading,
    Spikes,
    callers_namespace,
    changing_arrays,
    check_simulator,
    default_simulator,
    mark_as_used,
    members_of,
    noise_streams,
    run_batch,
)
from brainlearn.comparison.recorded import RecordedResult
from brainlearn.host import on_host, usable_cores
from brainlearn.ir import Clock, Input, InputKind, Schedule
from brainlearn.model import batch_size, check_tensors, noise_keys, schedule_of


def simulate(
    net: Network,
    inputs: Mapping[Any, Tensor] | Sequence[tuple[Any, Tensor]] | None = None,
    simulator: str | None = None,
    duration: Quantity | None = None,
    trials: int | None = None,
    seed: Any = None,
    namespace: Mapping[str, Any] | None = None,
) -> RecordedResult:
    """Run a batch of trials in Brian2, each from the network's present state.

    The network, device, preferences and random state are left as they are.

    Parameters
    ----------
    inputs
        Maps what `mirror` takes as ``inputs`` to tensors of the same shapes, in SI units.
    simulator
        ``"numpy"``, ``"cython"``, ``"cpp_standalone"`` or ``"cuda_standalone"``. The default is
        ``"cpp_standalone"`` or, for a network that runs Python, one that can.
    duration
        A Brian2 time. By default, the length of the inputs.
    trials
        The batch size, if there are no inputs.
    seed
        Fixes the noise, which is then that of a mirror called with this seed.
    namespace
        Where names resolve, as in ``run``. By default, around this call.

    Returns
    -------
    Result
        As from a mirror, in float64. It also has ``seconds`` and ``events(monitor)``.
    """
    namespace = callers_namespace(namespace)
    pairs = [*inputs.items()] if isinstance(inputs, Mapping) else [] if inputs is None else inputs
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) for p in pairs):
        raise TypeError("inputs maps each input to its tensor, as in inputs={pixels: x}")
    reading = Reading(net, namespace)
    check_simulator(simulator := default_simulator(reading) if simulator is None else simulator)
    given, tensors = reading.inputs(item for item, _ in pairs), [tensor for _, tensor in pairs]
    clocks = tuple(reading.catalogue.clocks.values())
    schedule, keys = plan_run(given, clocks, reading.now, tensors, duration, trials, seed)
    fed = list(zip(given, tensors, strict=True))
    return run_simulator(net, reading, namespace, simulator, fed, schedule, keys)


def plan_run(
    inputs: Sequence[Input],
    clocks: tuple[Clock, ...],
    start: float,
    tensors: Sequence[Tensor],
    duration: Quantity | None = None,
    trials: int | None = None,
    seed: Any = None,
) -> tuple[Schedule, np.ndarray]:
    """Check a run's arguments. Returns its ticks, and the keys to each trial's noise."""
    check_tensors(inputs, tensors)
    seed = secrets.randbits(62) if seed is None else seed
    keys = noise_keys(seed, batch_size(tensors, trials))
    return schedule_of(inputs, clocks, tensors, start, duration), keys


@on_host()
def run_simulator(
    net: Network,
    reading: Reading,
    namespace: Mapping[str, Any],
    simulator: str,
    inputs: list[tuple[Input, Tensor]],
    schedule: Schedule,
    keys: np.ndarray,
    streams: Mapping[str, int] | None = None,
    watched: Mapping[str, tuple[str, str]] | None = None,
) -> RecordedResult:
    """``streams`` numbers the noise as a mirror does. ``watched`` asks for extra event monitors."""
    started, catalogue = time.perf_counter(), reading.catalogue
    mark_as_used(reading.objects)
    members = members_of(reading, watched or {})
    finals = changing_arrays(reading, members)
    values = [(given, _as_arrays(given, tensor, reading, schedule)) for given, tensor in inputs]
    own_streams = noise_streams(reading)
    streams = {name: (streams or {}).get(name, own) for name, own in own_streams.items()}
    workers = min(torch.get_num_threads(), usable_cores())
    batch = Batch(values, schedule.duration, keys, streams, finals, watched or {}, workers)
    recording = run_batch(net, reading, namespace, batch, simulator)
    seconds = time.perf_counter() - started
    return RecordedResult(
        members, recording, catalogue.values, inputs, len(keys), schedule, seconds
    )


def _as_arrays(
    given: Input, tensor: Tensor, reading: Reading, schedule: Schedule
) -> Spikes | np.ndarray:
    tensor = tensor.detach().cpu()
    if given.kind is not InputKind.SPIKES:
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).to_dense().numpy()
    if tensor.is_sparse and not tensor.dense_dim():
        tensor = tensor.coalesce()
        places, values = tensor.indices(), tensor.values()
    else:
        tensor = tensor.to_dense()
        places = tensor.nonzero().T
        values = tensor[tuple(places)]
    if ((values != 0) & (values != 1)).any():
        raise not_spikes(given.selection.name)
    if ((places < 0) | (places >= torch.tensor(tensor.shape)[:, None])).any():
        raise ValueError(f"the sparse input for '{given.selection.name}' has indices outside it")
    steps = schedule.steps[reading.catalogue.objects[given.selection.name].clock.name]
    trial, step, neuron = places.numpy()[:, ((values != 0) & (places[1] < len(steps))).numpy()]
    return Spikes(np.searchsorted(trial, np.arange(len(tensor) + 1)), step, neuron)
