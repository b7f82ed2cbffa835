"""Times as users give them: single spans, and windows that may differ from trial to trial."""

import math
from typing import Any

import numpy as np
import torch
from brian2 import Quantity, second
from brian2.units.fundamentalunits import DimensionMismatchError
from torch import Tensor

# In seconds: far above the rounding of step*dt, and far below any step.
TOLERANCE = 1e-9
# (start, stop). Each is a time, one for each trial, a tensor of seconds, or None for the run's own.
Window = tuple[Any, Any]


class _NoTime(DimensionMismatchError, ValueError):
    """Callers catch it as Brian2's error for units, or as Python's for a bad value."""


def _as_brians(times: Any) -> Any:
    """Neo's times, such as a signal's ``t_start``, have units that Brian2 would drop."""
    if hasattr(times, "dimensionality") and str(times.simplified.dimensionality) == "s":
        return np.asarray(times.magnitude, dtype=float) * float(times.units.simplified) * second
    return times


def _check_units(time: Any, label: str) -> None:
    if getattr(time, "dim", None) != second.dim:
        raise _NoTime(f"{label} needs units of time, as in 5*ms, not {time!r}")


def in_seconds(time: Quantity, label: str) -> float:
    _check_units(time := _as_brians(time), label)
    seconds = np.asarray(time, dtype=float)  # a group's dt is an array of one
    if seconds.size != 1 or not 0 < seconds.item() < math.inf:
        raise ValueError(f"{label} must be one positive time, not {time}")
    return float(seconds.item())


def _edge(given: Any, default: np.ndarray) -> np.ndarray:
    if given is None:
        return default
    if isinstance(given, Tensor):
        # By way of decimals, so that 0.1 in float32 does not fall just after the step at 0.1 s.
        # A list, since under torch.func a tensor has no memory to share.
        width = np.float32 if given.dtype is torch.float32 else float
        seconds = np.array(given.tolist(), width).astype(str).astype(float)
    else:
        seconds = np.asarray(times := Quantity(_as_brians(given)), dtype=float)
        if seconds.any():
            _check_units(times, "a window")
    if seconds.shape not in ((), (1,), default.shape):
        raise ValueError(
            f"a window's start and stop are each one time, or one for each of the {len(default)} "
            f"trials, not of shape {seconds.shape}"
        )
    return np.broadcast_to(seconds, default.shape)


def window_edges(window: Window, first: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each trial's start and stop in seconds, within a record from ``first`` to ``end``."""
    if not (isinstance(window, tuple | list) or np.ndim(window) == 1) or len(window) != 2:
        raise ValueError(f"a window is (start, stop), as in (20*ms, 70*ms), not {window!r}")
    start, stop = _edge(window[0], first), _edge(window[1], end)
    fits = (first - TOLERANCE <= start) & (start < stop) & (stop <= end + TOLERANCE)
    for trial in np.flatnonzero(~fits)[:1]:
        raise ValueError(
            f"the window of trial {trial}, {start[trial]:g} to {stop[trial]:g} s, must rise and "
            f"lie within the record, which runs from {first[trial]:g} to {end[trial]:g} s"
        )
    return start, stop


def is_within(times: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """A window holds its start and not its stop, as a run does."""
    return (start <= times + TOLERANCE) & (times + TOLERANCE < stop)
