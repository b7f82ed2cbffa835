"""Smooth a rate with the windows of Brian2's ``smooth_rate``."""

from typing import Any

import numpy as np
import torch
from brian2 import Quantity
from torch import Tensor

from brainlearn.model.times import in_seconds


def _weights(dt: float, window: Any, width: Quantity | None) -> np.ndarray:
    if isinstance(window, str) and window in ("gaussian", "flat"):
        if width is None:
            raise ValueError(f"a {window} window needs a width, as in width=5*ms")
        steps = in_seconds(width, f"the width of a {window} window") / dt
        if window == "flat":
            return np.ones(int(steps / 2) * 2 + 1)
        reach = round(2 * steps)
        return np.exp(-0.5 * (np.arange(-reach, reach + 1) / steps) ** 2)
    if np.ndim(window) != 1 or len(window) % 2 == 0 or width is not None:
        raise ValueError(
            "window must be 'gaussian' or 'flat', with a width, or an odd number of weights"
        )
    if not 0 < abs((weights := np.asarray(window, dtype=float)).sum()) < np.inf:
        raise ValueError("a window's weights are divided by their sum: it must be finite, not zero")
    return weights


def smoothed(rates: Tensor, dt: float, window: Any, width: Quantity | None) -> Tensor:
    """``rates`` is (batch, steps), and counts as zero beyond its ends."""
    weights = _weights(dt, window, width)
    kernel = rates.new_tensor(weights[::-1] / weights.sum())
    return torch.conv1d(rates[:, None], kernel[None, None], padding="same")[:, 0]
