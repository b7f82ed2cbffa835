"""Trained values: a dimensionless parameter of order 1, and the way from it to SI units."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from brian2 import Quantity, amp, farad, meter, second, siemens, volt
from brian2.units.fundamentalunits import fail_for_dimension_mismatch, get_or_create_dimension
from torch import Tensor, nn

from brainlearn.program.program import Selection

_POSITIVE = {second.dim, farad.dim, (farad / meter**2).dim}
_NOT_NEGATIVE = {siemens.dim, (siemens / meter**2).dim}
# For values that start at zero, and so do not show their own size.
_USUAL_SIZE = {volt.dim: 1e-3, siemens.dim: 1e-9, amp.dim: 1e-11, second.dim: 1e-3}
_MOST_BITS = 53


@dataclass(frozen=True)
class Trainable:
    """How a value is trained. Whatever is left out gets a default from its units and values.

    Parameters
    ----------
    bounds
        ``(low, high)``, with units; either may be None. By default a conductance that starts
        non-negative stays so.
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
    """

    bounds: tuple[Any, Any] | None = None
    scale: Any = None
    log: bool | None = None
    mask: Any = None
    bits: tuple[int, int] | None = None

    def __post_init__(self) -> None:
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


def _power_of_two(size: float) -> float:
    """Multiplying by one rounds nothing."""
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0


def round_to_bits(value: Tensor, bits: tuple[int, int]) -> Tensor:
    """Round to Qm.f, saturating at its ends. The gradient passes straight through."""
    limit, steps = 2.0 ** (bits[0] - 1), 2.0 ** bits[1]
    rounded = (torch.round(value.detach() * steps) / steps).clamp(-limit, limit - 1 / steps)
    return rounded + (value - value.detach())


def with_delay_defaults(options: Trainable, delays: np.ndarray, dt: float) -> Trainable:
    """Delays are linear and bounded, since the longest one sets the length of their queue."""
    low, high = options.bounds or (None, None)
    high = max(2 * delays.max(initial=0), 20 * dt) * second if high is None else high
    if np.isinf(high).any():
        raise ValueError(
            "trained delays need a finite upper bound, which sets their queue's length"
        )
    scale = _power_of_two(float(high) / 2) * second if options.scale is None else options.scale
    bounds = (0 * second if low is None else low, high)
    return replace(options, bounds=bounds, scale=scale, log=bool(options.log))


class TrainedValue(nn.Module):
    """One entry of ``train``. Its values are ``scale*raw`` or, if ``log``, ``scale*exp(raw)``."""

    origin_bits: Tensor
    mask: Tensor | None

    def __init__(
        self,
        selection: Selection,
        values: np.ndarray,
        dimensions: tuple[float, ...],
        options: Trainable,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.selection, self.dimensions, self.bits = selection, dimensions, options.bits
        name, dim = selection.name, get_or_create_dimension(dimensions)
        if values.dtype.kind != "f":
            raise TypeError(f"'{name}' cannot be trained: it holds integers or booleans")

        def in_si(quantity: Any, default: float, role: str) -> float:
            if quantity is None:
                return default
            message = f"the {role} of '{name}' needs the units of '{name}'"
            fail_for_dimension_mismatch(quantity, Quantity(1, dim=dim), message)
            if np.ndim(quantity) or np.isnan(quantity):
                raise ValueError(f"the {role} of '{name}' must be one number, not {quantity}")
            return float(quantity)

        positive = dim in _POSITIVE and bool((values > 0).all()) and options.bits is None
        self.log = positive if options.log is None else options.log
        signed = dim not in _NOT_NEGATIVE | _POSITIVE or (values < 0).any()
        low, high = options.bounds or (None if signed else 0, None)
        self.low, self.high = in_si(low, -math.inf, "bound"), in_si(high, math.inf, "bound")
        size = math.sqrt(np.mean(values**2)) if values.any() else _USUAL_SIZE.get(dim, 1.0)
        self.scale = in_si(options.scale, _power_of_two(size), "scale")
        self._keeps_scale = options.scale is not None
        if not 0 < self.scale < math.inf:
            raise ValueError(f"the scale of '{name}' must be positive, not {options.scale}")

        mask = None if options.mask is None else torch.as_tensor(np.asarray(options.mask, bool))
        if mask is not None and mask.shape != values.shape:
            raise ValueError(
                f"the mask of '{name}' needs shape {values.shape}, not {tuple(mask.shape)}"
            )
        self.register_buffer("mask", mask)
        # Kept as integers, so that the float64 originals survive .float().
        self.register_buffer("origin_bits", torch.zeros(len(values), dtype=torch.int64))
        self.raw = nn.Parameter(torch.zeros(len(values), dtype=dtype))
        self.assign(values)
        low, high = self._reachable_bounds()
        if low > high:
            raise ValueError(
                f"no value of '{name}' with bits={self.bits} and scale {self._show(self.scale)} "
                f"is {self._show_bounds()}"
            )

    @property
    def origin(self) -> Tensor:
        return self.origin_bits.view(torch.float64)

    @property
    def grid(self) -> tuple[float, ...]:
        """What the user has chosen of the values that rounding leads to."""
        return () if self.bits is None else (*self.bits, self.scale * self._keeps_scale)

    def check(self, values: np.ndarray) -> None:
        """Raise a ValueError unless this entry can take these SI values."""
        name = self.selection.name
        free = values if self.mask is None else values[self.mask.cpu().numpy()]
        if not np.isfinite(values).all():
            raise ValueError(f"'{name}' cannot be trained: some of its values are not finite")
        if self.log and not (free > 0).all():
            raise ValueError(f"'{name}' is trained on a log scale, so it must be positive")
        if not ((self.low <= free) & (free <= self.high)).all():
            raise ValueError(
                f"'{name}' spans {self._show(free.min())} to {self._show(free.max())}, but must "
                f"be {self._show_bounds()}"
            )

    def assign(self, values: np.ndarray, size: float | None = None) -> None:
        """Take these SI values as the present ones, and ``size`` as their usual size.

        The scale follows ``size``, unless the user chose one.
        """
        self.check(values)
        if size and not self._keeps_scale:
            self.scale = _power_of_two(size)
        with torch.no_grad():
            self.origin.copy_(torch.tensor(values))
            self.raw.copy_(self._to_raw(self.origin))

    def quantity(self, values: Any) -> Quantity:
        return Quantity(values, dim=get_or_create_dimension(self.dimensions))

    def _to_raw(self, value: Tensor) -> Tensor:
        ratio = value / self.scale
        return ratio.clamp(min=1e-300).log() if self.log else ratio

    def _reachable_bounds(self) -> tuple[float, float]:
        low, high = self.low, self.high
        if self.bits is not None:
            # To the nearest points of the grid inside, so that rounding cannot cross a bound.
            limit, step = 2.0 ** (self.bits[0] - 1) * self.scale, self.scale / 2 ** self.bits[1]
            low = math.ceil(max(low, step if self.log else -limit) / step - 1e-9) * step
            high = math.floor(min(high, limit - step) / step + 1e-9) * step
        return low, high

    def project(self) -> None:
        """Put the parameter back inside its bounds, wherever an optimiser has moved it."""
        low, high = self._reachable_bounds()
        if (low, high) != (-math.inf, math.inf):
            ends = self._to_raw(torch.tensor([low, high], dtype=torch.float64))
            self.raw.data.clamp_(*ends.tolist())

    def forward(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The values in SI units."""
        rounds_anyway = dtype is torch.float32 and not self.log
        value = self.raw.to(dtype if rounds_anyway else torch.float64)
        value = value.exp() if self.log else value
        value = (value if self.bits is None else round_to_bits(value, self.bits)) * self.scale
        if not rounds_anyway and self.bits is None:
            value = self._exact(value.detach()) + (value - value.detach())
        if self.mask is not None:
            value = torch.where(self.mask, value, self.origin.to(value.dtype))
        return value.to(dtype)

    def _exact(self, value: Tensor) -> Tensor:
        """Undo the parameter's rounding: at the bounds, and where training has not moved it."""
        start = self._to_raw(self.origin)
        untouched = (self.raw == start.float()) | (self.raw == start)
        return torch.where(untouched, self.origin, value.clamp(self.low, self.high))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.project()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A parameter means nothing without these, and their defaults depend on the initial values.
        coding = [self.scale, self.log, self.low, self.high]
        destination[f"{prefix}coding"] = torch.tensor(coding, dtype=torch.float64)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *others: Any,
    ) -> None:
        # torch passes a copy of the user's dictionary.
        coding, raw = state_dict.pop(f"{prefix}coding", None), state_dict.get(f"{prefix}raw")
        if coding is None:
            missing.append(f"{prefix}coding")
        elif raw is not None and raw.shape == self.raw.shape:
            state_dict[f"{prefix}raw"] = self._recoded(raw, *coding.tolist())
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)

    def _recoded(self, raw: Tensor, scale: float, log: float, low: float, high: float) -> Tensor:
        """The parameter that stands here for the saved values. Takes their scale if it may."""
        values = ((raw.double().exp() if log else raw.double()) * scale).detach().clamp(low, high)
        if low < self.low or high > self.high or self.log > log:
            self.check(values.cpu().numpy())
        if not self._keeps_scale:
            self.scale = scale
        return raw if (scale, log) == (self.scale, self.log) else self._to_raw(values)

    def _show(self, value: float) -> str:
        if not any(self.dimensions) or not math.isfinite(value):
            return f"{value:.3g}"
        unit = self.quantity(value).get_best_unit()
        return f"{value / float(unit):.4g} {unit}"

    def _show_bounds(self) -> str:
        ends = {"at least": self.low, "at most": self.high}
        return " and ".join(
            f"{word} {self._show(end) if end else 0}"
            for word, end in ends.items()
            if math.isfinite(end)
        )

    def extra_repr(self) -> str:
        self.project()
        values = self().detach()
        ends = [float(end) for end in values.aminmax()] if len(values) else []
        span = " to ".join(self._show(end) if end else "0" for end in dict.fromkeys(ends))
        parts = [span if len(values) == 1 else f"{len(values)} values, {span or 'none'}"]
        parts.append(f"{'log ' * self.log}scale {self._show(self.scale)}")
        if not (self.log and (self.low, self.high) == (0, math.inf)):
            parts.append(self._show_bounds() or "unbounded")
        if self.mask is not None:
            parts.append(f"{int(self.mask.sum())} trained")
        if self.bits is not None:
            parts.append(f"Q{self.bits[0]}.{self.bits[1]}")
        return f"{self.selection.name}: {', '.join(parts)}"
