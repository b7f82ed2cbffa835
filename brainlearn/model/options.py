"""What the user chooses about a trained value."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np
from brian2 import second
from torch import nn

_MOST_BITS = 53


@dataclass(frozen=True)
class Trainable:
    """How a value is trained. Whatever is left out gets a default from its units and values.

    Parameters
    ----------
    bounds
        ``(low, high)``, with units; either may be None. By default a value that acts as a
        conductance, in any unit, keeps the sign that it starts with.
    scale
        The quantity that a parameter of 1 stands for. By default the power of two nearest to the
        values' root mean square or, for weights too small to matter, to a size that would.
    log
        Train the logarithm, so that the value stays positive. This is the default for time
        constants and capacitances.
    mask
        True for each element that is trained. The others keep their values.
    bits
        ``(m, f)`` rounds ``value/scale`` to Qm.f: ``m`` integer bits, the sign included, and ``f``
        fractional bits. The parameter keeps its full precision.
    sign
        ``"keep"`` holds each element to the sign that it starts with, as Dale's law asks. A zero
        takes the sign of its neuron's other synapses, or of all the others, or else a positive one.
    through
        A module that takes the parameter's place: ``module()`` gives the values, flattened, and its
        own parameters are trained. It has no defaults: its values are in SI units, and unbounded.
    """

    bounds: tuple[Any, Any] | None = None
    scale: Any = None
    log: bool | None = None
    mask: Any = None
    bits: tuple[int, int] | None = None
    sign: Literal["keep"] | None = None
    through: nn.Module | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.through, nn.Module | None):
            raise TypeError(f"through takes a torch.nn.Module, not {self.through!r}")
        if self.sign not in ("keep", None):
            raise ValueError(f"sign must be 'keep' or None, not {self.sign!r}")
        if self.bounds is not None and not _is_pair(self.bounds):
            raise ValueError(f"bounds must be a pair (low, high), not {self.bounds!r}")
        if self.bits is not None and not (
            _is_pair(self.bits)
            and all(isinstance(count, Integral) for count in self.bits)
            and self.bits[0] >= 1
            and 0 <= self.bits[1] <= _MOST_BITS - self.bits[0]
        ):
            raise ValueError(
                f"bits must be whole numbers (m, f) with m >= 1, f >= 0 and m + f <= {_MOST_BITS}, "
                f"not {self.bits!r}"
            )


def _is_pair(given: Any) -> bool:
    return len(given) == 2 if isinstance(given, tuple | list) else np.shape(given) == (2,)


def power_of_two(size: float) -> float:
    """Multiplying by one rounds nothing."""
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0


def with_delay_defaults(options: Trainable, delays: np.ndarray, dt: float) -> Trainable:
    """Delays are linear and bounded, since the longest one sets the length of their queue."""
    low, high = options.bounds or (None, None)
    high = max(2 * delays.max(initial=0), 20 * dt) * second if high is None else high
    if np.isinf(high).any():
        raise ValueError(
            "trained delays need a finite upper bound, which sets their queue's length"
        )
    scale = power_of_two(float(high) / 2) * second if options.scale is None else options.scale
    bounds = (0 * second if low is None else low, high)
    return replace(options, bounds=bounds, scale=scale, log=bool(options.log))
