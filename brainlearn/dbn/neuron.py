"""The one neuron that is both trained, as a rate, and simulated."""

from dataclasses import dataclass, field

from brian2 import Quantity, ms, mV, second
from brian2.units.fundamentalunits import fail_for_dimension_mismatch
from torch import Tensor

from brainlearn.dbn.siegert import siegert_rate

# What reaches a layer: the sums over its inputs of activation times weight, and times weight**2.
Drive = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class LIF:
    """A leaky integrate-and-fire neuron. The defaults are those of O'Connor et al. (2013).

    Its weights are counted in units of `gap`, and its activation is rate times ``refractory``.
    With ``tau_syn`` zero, a spike adds its weight to the potential at once.
    """

    tau: Quantity = field(default_factory=lambda: 5 * second)
    refractory: Quantity = field(default_factory=lambda: 2 * ms)
    tau_syn: Quantity = field(default_factory=lambda: 0 * ms)
    threshold: Quantity = field(default_factory=lambda: 1 * mV)
    reset: Quantity = field(default_factory=lambda: 0 * mV)
    rest: Quantity = field(default_factory=lambda: 0 * mV)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            unit = second if name in ("tau", "refractory", "tau_syn") else mV
            fail_for_dimension_mismatch(value, unit, f"{name}: wrong units")
        if not (self.refractory > 0 and 0 <= self.tau_syn < self.tau):
            raise ValueError("refractory must be positive, and tau_syn from zero to under tau")
        if not self.threshold > self.reset:
            raise ValueError("the threshold must lie above the reset")

    @property
    def gap(self) -> Quantity:
        """Threshold minus reset."""
        return self.threshold - self.reset

    def activation(self, drive: Drive) -> Tensor:
        """The Siegert rate times the refractory period, from 0 to 1."""
        # In units of the gap and of the refractory period, the rate is the activation.
        period, gap, rest = float(self.refractory), float(self.gap), float(self.rest)
        tau = float(self.tau) / period
        return siegert_rate(
            tau * drive[0],
            tau / 2 * drive[1],
            tau=tau,
            threshold=(float(self.threshold) - rest) / gap,
            reset=(float(self.reset) - rest) / gap,
            refractory=1.0,
            tau_syn=float(self.tau_syn) / period,
        )


def drive_of(activations: Tensor, weights: Tensor) -> Drive:
    """From activations (batch, sources) and weights (sources, targets)."""
    return activations @ weights, activations @ weights.square()
