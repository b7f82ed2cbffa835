"""The sizes and training settings of the E-I MNIST classifier."""

import math
from dataclasses import dataclass, replace

DT_MS = 0.5
MAX_RATE_HZ = 25.0
SUBSET_SEED = 0
# The source adds this fraction of a readout weight to the voltage, for each spike.
_PUBLISHED_GAIN = (1 - math.exp(-DT_MS / 2)) / DT_MS


@dataclass(frozen=True)
class Preset:
    """The defaults are the published protocol.

    Initial weights are ``(mean, sd)`` of a normal draw, which is divided by the fan-in and, unless
    it is signed, cut off at 0. Conductances are in microsiemens. A ``scale`` is what a parameter
    of 1 stands for. ``images=None`` trains on all of them, less those for validation.
    ``input_inhibition`` adds trained inhibitory synapses from the pixels to the excitatory cells.
    ``spike_cost`` is added to the training loss for each spike of the average excitatory cell.
    """

    excitatory: int = 128
    inhibitory: int = 32
    duration_ms: float = 100.0
    input_weights: tuple[float, float] = (0.2, 0.03)
    input_inhibition: tuple[float, float] | None = None
    excite_weights: tuple[float, float] = (0.5, 0.05)
    inhibit_weights: tuple[float, float] = (1.0, 0.1)
    readout_weights: tuple[float, float] = (5.1 * _PUBLISHED_GAIN, 3.8 * _PUBLISHED_GAIN)
    signed_readout: bool = False
    input_scale: float = 1.0
    readout_scale: float = _PUBLISHED_GAIN
    surrogate_width: float = 0.1
    gradient_through_loop: bool = True
    images: int | None = 1000
    validation_images: int = 100
    validation_draws: int = 3
    epochs: int = 4
    batch_size: int = 64
    learning_rate: float = 1e-3
    weight_decay: float = 1e-4
    schedule: str = "constant"
    spike_cost: float = 0.0


_DEFAULT = Preset(
    input_weights=(4.0, 3.0),
    excite_weights=(1.0, 1.0),
    inhibit_weights=(0.1, 0.01),
    readout_weights=(0.0, 100.0),
    signed_readout=True,
    input_scale=0.01,
    readout_scale=2.0,
    gradient_through_loop=False,  # this loop is weak, so that would only cost time
    batch_size=32,
    learning_rate=0.1,
    schedule="cosine",
)
# With excitation alone, every cell answers every digit, and the network is nearly linear.
_FULL = replace(
    _DEFAULT,
    input_weights=(5.0, 10.0),
    input_inhibition=(0.0, 6.0),
    inhibit_weights=(0.05, 0.005),
    input_scale=0.03,
    surrogate_width=0.05,
    images=None,
    validation_images=2000,
    validation_draws=1,
    epochs=10,
    batch_size=64,
    spike_cost=0.005,
)
_LARGE = replace(_FULL, excitatory=1024, inhibitory=256, duration_ms=200.0, readout_scale=0.5)
PRESETS = {"default": _DEFAULT, "published": Preset(), "full": _FULL, "large": _LARGE}
