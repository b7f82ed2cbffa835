"""Trained values: a dimensionless parameter of order 1, and the way from it to SI units."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from brian2 import Quantity, amp, farad, meter, ohm, second, siemens, volt
from brian2.units.fundamentalunits import fail_for_dimension_mismatch, get_or_create_dimension
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from brainlearn.host import on_host
from brainlearn.ir import Selection, Supplier
from brainlearn.model.options import Trainable, power_of_two
from brainlearn.model.torch_modes import outside_transforms

_POSITIVE = {second.dim, farad.dim, (farad / meter**2).dim, (ohm * meter).dim}
_NOT_NEGATIVE = {siemens.dim, (siemens / meter**2).dim}
# For values that start at zero, and so do not show their own size.
_USUAL_SIZE = {volt.dim: 1e-3, siemens.dim: 1e-9, amp.dim: 1e-11, second.dim: 1e-3}


def round_to_bits(value: Tensor, bits: tuple[int, int]) -> Tensor:
    """Round to Qm.f, saturating at its ends. The gradient passes straight through."""
    limit, steps = 2.0 ** (bits[0] - 1), 2.0 ** bits[1]
    rounded = (torch.round(value.detach() * steps) / steps).clamp(-limit, limit - 1 / steps)
    return rounded + (value - value.detach())


def _negative(values: np.ndarray, sources: np.ndarray | None) -> np.ndarray:
    """The negative values, and the zeros among values that are negative and never positive."""
    zero_is_negative = np.full(len(values), (values < 0).any() and not (values > 0).any())
    if sources is not None:
        below, above = (
            np.bincount(sources, side)[sources] > 0 for side in (values < 0, values > 0)
        )
        zero_is_negative |= below & ~above
    return np.where(values == 0, zero_is_negative, values < 0)


class TrainedValue(nn.Module):
    """One entry of ``train``. Its values are ``scale*raw`` or, if ``log``, ``scale*exp(raw)``."""

    origin: Tensor  # the values that were last assigned, in float64 whatever the model's dtype
    mask: Tensor | None
    negative: Tensor | None  # the elements that keep a negative sign, if signs are kept
    entries: Tensor | None  # if the values are a kernel, the one that each synapse has

    def __init__(
        self,
        selection: Selection,
        values: np.ndarray,
        dimensions: tuple[float, ...],
        options: Trainable,
        dtype: torch.dtype,
        sources: np.ndarray | None = None,
        entries: np.ndarray | None = None,
    ) -> None:
        """``sources`` has the presynaptic neuron of each value."""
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
        self._chosen_bounds = options.bounds is not None
        low, high = options.bounds or (None, None)
        self.low, self.high = in_si(low, -math.inf, "bound"), in_si(high, math.inf, "bound")
        size = math.sqrt(np.mean(values**2)) if values.any() else _USUAL_SIZE.get(dim, 1.0)
        self.scale = in_si(options.scale, power_of_two(size), "scale")
        self._keeps_scale = options.scale is not None
        if not 0 < self.scale < math.inf:
            raise ValueError(f"the scale of '{name}' must be positive, not {options.scale}")

        mask = None if options.mask is None else torch.as_tensor(np.asarray(options.mask, bool))
        if mask is not None and mask.shape != values.shape:
            raise ValueError(
                f"the mask of '{name}' needs shape {values.shape}, not {tuple(mask.shape)}"
            )
        self.register_buffer("mask", mask)
        self.register_buffer("origin", torch.zeros(len(values), dtype=torch.float64))
        negative = torch.from_numpy(_negative(values, sources)) if options.sign else None
        self.register_buffer("negative", negative, persistent=False)
        places = None if entries is None else torch.from_numpy(entries)
        self.register_buffer("entries", places, persistent=False)
        self._start(values, options, dtype)
        if dim in _NOT_NEGATIVE | _POSITIVE and self.takes_default_sign:
            self.keep_sign(1)
        low, high = self._reachable_bounds()
        if low > high:
            raise ValueError(
                f"no value of '{name}' with bits={self.bits} and scale {self._show(self.scale)} "
                f"is {self._show_bounds()}"
            )

    def _start(self, values: np.ndarray, options: Trainable, dtype: torch.dtype) -> None:
        self.raw = nn.Parameter(torch.zeros(len(values), dtype=dtype))
        self.assign(values)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        # functional_call lends other tensors without coming through here.
        self._own: tuple[Any, ...] = (param,)

    def _apply(self, fn: Any, recurse: bool = True) -> "TrainedValue":
        exact = self.origin
        super()._apply(fn, recurse)
        if self.origin.dtype is not torch.float64:
            self.origin = exact.to(self.origin.device)
        self._own = tuple(self._parameters.values()) or self._own
        return self

    @property
    def _parameter_name(self) -> str | None:
        """``raw``, or ``raw_orig`` if pruned. None if it is lent, or passes a parametrization."""
        return next((name for name, each in self._parameters.items() if each is self._own[0]), None)

    @property
    def takes_default_sign(self) -> bool:
        unbounded = (self.low, self.high) == (-math.inf, math.inf)
        return unbounded and not self._chosen_bounds and self.negative is None

    def keep_sign(self, sign: int) -> None:
        """Bound the values at zero, if they start on the side of this sign."""
        values = self.origin if self.mask is None else self.origin[self.mask]
        if sign > 0 and (values >= 0).all():
            self.low = 0.0
        elif sign < 0 and (values <= 0).all() and values.any():
            self.high = 0.0

    @property
    def grid(self) -> tuple[float, ...]:
        """What the user has chosen of the values that rounding leads to."""
        return () if self.bits is None else (*self.bits, self.scale * self._keeps_scale)

    def check(self, values: np.ndarray) -> None:
        """Raise a ValueError unless these SI values can be assigned."""
        if is_parametrized(self, "raw"):
            raise ValueError(
                f"'{self.selection.name}' cannot be given values through a parametrization: do "
                "this before registering it"
            )
        self._check_range(values)

    def _free(self, values: np.ndarray) -> np.ndarray:
        return values if self.mask is None else values[self.mask.cpu().numpy()]

    def _check_range(self, values: np.ndarray) -> None:
        name, free = self.selection.name, self._free(values)
        if not np.isfinite(values).all():
            raise ValueError(f"'{name}' cannot be trained: some of its values are not finite")
        if self.log and not (free > 0).all():
            raise ValueError(f"'{name}' is trained on a log scale, so it must be positive")
        if self._chosen_bounds and not ((self.low <= free) & (free <= self.high)).all():
            raise ValueError(
                f"'{name}' spans {self._show(free.min())} to {self._show(free.max())}, but must "
                f"be {self._show_bounds()}"
            )

    def _follow_signs(self, values: np.ndarray) -> None:
        """Signs are kept as they start, so those of new values take the place of the old ones."""
        free = self._free(values)
        if not self._chosen_bounds and not ((self.low <= free) & (free <= self.high)).all():
            self.low, self.high = -math.inf, math.inf
        if self.negative is not None:
            signs = torch.tensor(np.sign(values), device=self.negative.device)
            self.negative.copy_(torch.where(signs != 0, signs < 0, self.negative))

    @on_host()
    def assign(self, values: np.ndarray, size: float | None = None) -> None:
        """Take these SI values as the present ones, and ``size`` as their usual size.

        The scale follows ``size``, unless the user chose one.
        """
        self.check(values)
        self._follow_signs(values)
        if size and not self._keeps_scale:
            self.scale = power_of_two(size)
        with torch.no_grad():
            self.origin.copy_(torch.tensor(values))
            self._own[0].copy_(self._to_raw(self.origin))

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

    def free_elements(self) -> np.ndarray:
        return np.ones(len(self.origin), bool) if self.mask is None else self.mask.cpu().numpy()

    def raw_bounds(self) -> np.ndarray:
        """The least and the greatest that each element of the parameter can be, as (size, 2)."""
        ends = (self._bounded(torch.full_like(self.origin, end)) for end in (-math.inf, math.inf))
        bounds = torch.stack([*ends], 1).cpu().numpy()
        bounds[:, 0] = -math.inf if self.log and self.low <= 0 else bounds[:, 0]
        return bounds

    def _bounded(self, raw: Tensor) -> Tensor:
        """Clamp a tensor of raw values in place."""
        low, high = self._reachable_bounds()
        if low > -math.inf:  # vmap has no rule for both at once
            raw.clamp_min_(self._raw_end(low))
        if high < math.inf:
            raw.clamp_max_(self._raw_end(high))
        if self.negative is not None and not self.log:
            raw.masked_fill_((raw < 0) != self.negative, 0)
        return raw

    def _raw_end(self, bound: float) -> float:
        return math.log(max(bound / self.scale, 1e-300)) if self.log else bound / self.scale

    def plain_parameter(self) -> Tensor | None:
        """The parameter, within its bounds, if only a scale or a logarithm codes it."""
        plain = self.mask is None and self.bits is None and self.entries is None
        if not plain or self._parameter_name != "raw":
            return None
        self._project()
        return self.raw

    def _project(self) -> None:
        """Put the parameter back inside its bounds, wherever an optimiser has moved it."""
        if self._parameter_name:
            with outside_transforms():
                self._bounded(self._own[0].data)

    def forward(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The values in SI units."""
        self._project()
        return self._decoded(self.raw, dtype)

    def supplier(self) -> Supplier:
        """The values for one call of a mirror, in whichever dtypes it needs."""
        return cache(self)

    def spread(self, values: Tensor) -> Tensor:
        """These values, or rows of them, as Brian2 holds them: a kernel for each synapse."""
        return values if self.entries is None else values.index_select(-1, self.entries)

    def _decoded(self, raw: Tensor, dtype: torch.dtype) -> Tensor:
        free = self._reachable_bounds() == (-math.inf, math.inf) and self.negative is None
        if raw is not self._own[0] and not free:  # pruned, parametrized or lent: not ours to edit
            raw = self._bounded(raw.detach().clone()) + (raw - raw.detach())
        rounds_anyway = dtype is torch.float32 and not self.log
        value = raw.to(dtype if rounds_anyway else torch.float64)
        value = value.exp() if self.log else value
        value = (value if self.bits is None else round_to_bits(value, self.bits)) * self.scale
        if not rounds_anyway and self.bits is None:
            value = self._exact(raw, value.detach()) + (value - value.detach())
        if self.mask is not None:
            value = torch.where(self.mask, value, self.origin.to(value.dtype))
        return value.to(dtype)

    def _exact(self, raw: Tensor, value: Tensor) -> Tensor:
        """Undo the parameter's rounding: at the bounds, and where training has not moved it."""
        start = self._to_raw(self.origin)
        untouched = (raw == start.float()) | (raw == start)
        return torch.where(untouched, self.origin, value.clamp(self.low, self.high))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._project()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A parameter means nothing without these, and their defaults depend on the initial values.
        coding = [self.scale, self.log, self.low, self.high]
        destination[f"{prefix}coding"] = torch.tensor(coding, dtype=torch.float64, device="cpu")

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
        if (bits := state_dict.pop(f"{prefix}origin_bits", None)) is not None:  # format version 1
            state_dict[f"{prefix}origin"] = bits.view(torch.float64)
        coding, key = state_dict.pop(f"{prefix}coding", None), f"{prefix}{self._parameter_name}"
        if coding is None:
            missing.append(f"{prefix}coding")
        elif key in state_dict and state_dict[key].shape == self.origin.shape:
            state_dict[key] = self._recoded(state_dict[key], *coding.tolist())
        elif self._parameter_name is None:
            self._take_coding(*coding.tolist()[:2])
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)

    def _recoded(self, raw: Tensor, scale: float, log: float, low: float, high: float) -> Tensor:
        """The parameter that stands here for the saved values. Takes their scale if it may."""
        values = ((raw.double().exp() if log else raw.double()) * scale).detach().clamp(low, high)
        if low < self.low or high > self.high or self.log > log:
            self._check_range(values.cpu().numpy())
        self._follow_signs(values.cpu().numpy())
        if not self._keeps_scale:
            self.scale = scale
        return raw if (scale, log) == (self.scale, self.log) else self._to_raw(values)

    def _take_coding(self, scale: float, log: float) -> None:
        if log != self.log or (self._keeps_scale and scale != self.scale):
            raise ValueError(f"'{self.selection.name}' was saved with another scale or log")
        self.scale = scale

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
        values = self().detach()
        ends = [float(end) for end in values.aminmax()] if len(values) else []
        span = " to ".join(self._show(end) if end else "0" for end in dict.fromkeys(ends))
        parts = [span if len(values) == 1 else f"{len(values)} values, {span or 'none'}"]
        parts.append(f"{'log ' * self.log}scale {self._show(self.scale)}")
        if not (self.log and (self.low, self.high) == (0, math.inf)):
            parts += [self._show_bounds() or "unbounded" * (self.negative is None)]
        if self.negative is not None:
            parts.append("signs kept")
        if self.mask is not None:
            parts.append(f"{int(self.mask.sum())} trained")
        if self.bits is not None:
            parts.append(f"Q{self.bits[0]}.{self.bits[1]}")
        return f"{self.selection.name}: {', '.join(filter(None, parts))}"
