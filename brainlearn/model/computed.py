"""Trained values that a module of the user's computes."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from brian2 import Quantity
from brian2.units.fundamentalunits import get_or_create_dimension
from torch import Tensor, nn

from brainlearn.ir import Selection, Supplier
from brainlearn.model.options import Trainable
from brainlearn.model.trainable import TrainedValue

_ROUNDING = 1e-6  # as a fraction of the largest value


def with_no_defaults(options: Trainable, dimensions: tuple[float, ...]) -> Trainable:
    """A module's values are taken as they are, unless the user says otherwise."""
    one = Quantity(1.0, dim=get_or_create_dimension(dimensions))
    scale = one if options.scale is None else options.scale
    bounds = (None, None) if options.bounds is None else options.bounds
    return replace(options, bounds=bounds, scale=scale, log=bool(options.log))


def first_output(options: Trainable, selection: Selection, kernel_size: int | None) -> np.ndarray:
    """In SI units. For a convolution, a module may give the kernel or every synapse's weight."""
    assert options.through is not None
    sizes = [selection.stop - selection.start, *filter(None, [kernel_size])]
    with torch.no_grad():
        raw = _output(options.through, selection, sizes).cpu().double()
    return (raw.exp() if options.log else raw).numpy() * np.asarray(options.scale).flat[0]


def _output(module: nn.Module, selection: Selection, sizes: list[int]) -> Tensor:
    values = module()
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(
            f"the module for '{selection.name}' must give a tensor of real numbers, not {found}. "
            "Its units go in scale=."
        )
    if values.numel() not in sizes:
        raise ValueError(
            f"the module for '{selection.name}' must give {' or '.join(map(str, sizes))} values, "
            f"not a tensor of shape {tuple(values.shape)}"
        )
    return values.reshape(-1)


class ComputedValue(TrainedValue):
    """One whose ``raw`` is the output of the module ``through``."""

    through: nn.Module

    def _start(self, values: np.ndarray, options: Trainable, dtype: torch.dtype) -> None:
        assert options.through is not None
        self.through, self._own = options.through, (None,)
        self._keeps_scale = options.bits is not None  # or else calibration may change it
        self._check_range(values.clip(self.low, self.high))
        self.origin.copy_(torch.from_numpy(values))

    def __getattr__(self, name: str) -> Any:
        # A property would hide an AttributeError that the module raises.
        if name == "raw":
            return _output(self.through, self.selection, [len(self.origin)])
        return super().__getattr__(name)

    def supplier(self) -> Supplier:
        """The module runs once, since it may be costly or random."""
        return cache(partial(self._decoded, self.raw))

    def _factor(self, values: np.ndarray) -> float:
        """By which the present values must be multiplied to give these."""
        with torch.no_grad():
            present, wanted = self._free(self().cpu().numpy()), self._free(values)
        slack = _ROUNDING * np.abs(wanted).max(initial=0)
        if np.allclose(present, wanted, rtol=0, atol=slack):
            return 1.0
        factor = float(present @ wanted / (present @ present)) if present.any() else 0.0
        scales = factor > 0 and np.allclose(present * factor, wanted, rtol=0, atol=slack)
        if self._keeps_scale or not scales:
            raise ValueError(
                f"'{self.selection.name}' comes from a module, so it can be scaled as a whole, but "
                "not given other values. Set the module's parameters, or call to_brian first."
            )
        return factor

    def check(self, values: np.ndarray) -> None:
        self._check_range(values)
        self._factor(values)

    def assign(self, values: np.ndarray, size: float | None = None) -> None:
        self._check_range(values)
        self.scale *= self._factor(values)
        self.origin.copy_(torch.tensor(values, device="cpu"))
