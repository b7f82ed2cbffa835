"""Show samples to the spiking network, and read its answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from brian2 import Quantity, second
from numpy.typing import ArrayLike
from torch import Tensor

from brainlearn.comparison import simulate
from brainlearn.dbn.network import SpikingDBN, Units, build_network, check_rates
from brainlearn.dbn.stack import DBN, checked_labels
from brainlearn.model import Result, mirror

_STEPS_AT_ONCE = 2_500_000  # trials times steps: it bounds the memory of the output's spikes


@dataclass(frozen=True, eq=False)
class Response:
    """What the spiking network did with some samples.

    Attributes
    ----------
    rates
        For each layer above the input, (samples, size), in Hz.
    leaders
        (samples, steps): the output cell with the most spikes so far, or -1 before any has fired.
        A tie goes to the lower index.
    latencies
        (samples,): seconds from the first input spike to the first output spike, or NaN.
    dt
        The time step, in seconds.
    """

    rates: list[Tensor]
    leaders: Tensor
    latencies: Tensor
    dt: float

    @property
    def predictions(self) -> Tensor:
        return self.leaders[:, -1].long()

    @property
    def mean_latency_ms(self) -> float | None:
        """Over the samples that got an answer, if any did."""
        return None if self.latencies.isnan().all() else 1e3 * float(self.latencies.nanmean())

    def accuracy_over_time(self, labels: ArrayLike) -> np.ndarray:
        """The fraction that is right after each step. Silence is wrong."""
        labels = checked_labels(labels, len(self.leaders), self.rates[-1].shape[1])
        return (self.leaders == labels[:, None]).sum(0).numpy() / len(labels)

    def accuracy(self, labels: ArrayLike) -> float:
        return float(self.accuracy_over_time(labels)[-1])

    def rate_errors(self, expected: list[Tensor]) -> list[float]:
        """For each layer, the summed distance from the ``expected`` rates, over their sum."""
        pairs = zip(self.rates, expected, strict=True)
        return [float((a - b).abs().sum() / b.sum().clamp(min=1e-30)) for a, b in pairs]


def present(
    spiking: SpikingDBN,
    rates: Tensor,
    duration: Quantity,
    simulator: str = "cpp_standalone",
    seed: int = 0,
) -> Response:
    """Run a trial for each row of input ``rates``, from `DBN.encode`.

    ``simulator`` is one of Brian2's or, for the same spikes in far less time, ``"mirror"``.
    """
    check_rates(rates, spiking.source.clock.dt)
    dt = spiking.source.clock.dt_
    if not duration >= dt * second:
        raise ValueError(f"the duration must be at least one step of {dt * second}")
    if simulator == "mirror":
        model = mirror(spiking.net, spiking.source.rates, namespace={}, dtype=torch.float64)
    parts = []
    trials = max(1, int(_STEPS_AT_ONCE * dt / float(duration)))
    seeds = np.random.PCG64(seed).random_raw(len(rates))  # so that batching changes no trial
    for start in range(0, len(rates), trials):
        batch = rates[start : start + trials]
        call = {"duration": duration, "seed": seeds[start : start + trials].tolist()}
        if simulator == "mirror":
            result = model(batch, **call)
        else:
            inputs = [(spiking.source.rates, batch)]
            result = simulate(spiking.net, inputs, simulator, namespace={}, **call)
        parts.append(_read(spiking, result, dt))
    leaders, latencies, *layers = map(torch.cat, zip(*parts, strict=True))
    return Response(layers, leaders, latencies, dt)


def _read(spiking: SpikingDBN, result: Result, dt: float) -> list[Tensor]:
    so_far = result[spiking.monitors[-1]].spikes.cumsum(1, dtype=torch.float32)
    most, leaders = so_far.max(2)
    answered, stimulated = most > 0, result[spiking.source_monitor].rate > 0
    delay = answered.byte().argmax(1) - stimulated.byte().argmax(1)
    latencies = torch.where(answered.any(1) & stimulated.any(1), delay * dt, torch.nan)
    rates = [result[each].count.float() / (so_far.shape[1] * dt) for each in spiking.monitors]
    return [torch.where(answered, leaders, -1).int(), latencies, *rates]


def generate(
    dbn: DBN,
    labels: ArrayLike,
    duration: Quantity,
    units: Units = "lif",
    simulator: str = "cpp_standalone",
    **options: Any,
) -> Tensor:
    """Drive each label's unit, run the spiking network top-down, and count the input's spikes.

    Returns rates in Hz, (labels, features). ``options`` go to `build_network`.
    """
    down, classes = dbn.top_down(), dbn.sizes[-1]
    cues = torch.nn.functional.one_hot(checked_labels(labels, np.size(labels), classes), classes)
    spiking = build_network(down, units, **options)
    return present(spiking, down.encode(cues), duration, simulator).rates[-1]
