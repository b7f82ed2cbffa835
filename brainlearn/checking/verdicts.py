"""From predicted and measured changes of a loss to a verdict in plain words."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

from brainlearn.model import SEARCH_INSTEAD

FACTOR, _EXPLOSION = 3, 100
_CONFIDENCE = 0.95
_ADVICE = {
    "agrees": "",
    "too small": "Adam makes up for a constant factor. Else widen its group's surrogate, or take "
    "out detach=.",
    "too large": "Adam makes up for a constant factor. Else attach the resets, narrow the "
    "surrogate, or detach= the recurrent synapses.",
    "wrong sign": "Steps along it raise the loss. Use a loss of rates or counts, or bl.search.",
    "explodes": "Attach the resets, detach= the recurrent synapses, or shorten the trials.",
    "too noisy to tell": "Use more trials, neurons or time in the loss, or more samples=.",
}
_UNUSED = "The loss does not move with it either. If its neurons are silent, calibrate the model."


@dataclass(frozen=True)
class Row:
    """``ratio`` is the gradient over the central difference, with its standard error."""

    name: str
    ratio: float
    uncertainty: float
    verdict: str
    advice: str


def slope_of(predicted: np.ndarray, measured: np.ndarray) -> tuple[float, float]:
    """The measured change for each unit of predicted change, and its standard error."""
    if len(predicted) < 2 or not predicted.any():
        return math.nan, math.inf
    slope = predicted @ measured / (predicted @ predicted)
    scatter = np.sum((measured - slope * predicted) ** 2) / (len(predicted) - 1)
    return float(slope), math.sqrt(scatter / (predicted @ predicted))


def judged(name: str, predicted: np.ndarray, measured: np.ndarray) -> Row:
    if not np.isfinite(predicted).all():
        return Row(name, math.inf, math.nan, "explodes", _ADVICE["explodes"])
    if len(predicted) and not predicted.any():
        return Row(name, 0.0, 0.0, "dead", SEARCH_INSTEAD if measured.any() else _UNUSED)
    slope, error = slope_of(predicted, measured)
    verdict = _verdict(slope, error * student.ppf(_CONFIDENCE, max(len(predicted) - 1, 1)))
    if measured.any() and np.linalg.norm(predicted) > _EXPLOSION * np.linalg.norm(measured):
        verdict = "explodes"
    ratio, uncertainty = (1 / slope, error / slope / slope) if slope else (math.nan, math.nan)
    return Row(name, ratio, uncertainty, verdict, _ADVICE[verdict])


def _verdict(slope: float, margin: float) -> str:
    if not margin < abs(slope):
        return "too large" if 0 < abs(slope) + margin < 1 / FACTOR else "too noisy to tell"
    if slope < 0:
        return "wrong sign"
    return "too large" if slope < 1 / FACTOR else "too small" if slope > FACTOR else "agrees"


@dataclass(frozen=True)
class GradientReport:
    """What `check_gradient` found. Print it, or look a row up by the trained value's name."""

    rows: tuple[Row, ...]

    @property
    def ok(self) -> bool:
        """Whether every gradient is within a factor of 3 of its central difference."""
        return all(row.verdict == "agrees" for row in self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        width = max(len(name) for name in ["value", *(row.name for row in self.rows)])
        lines = [f"{'value':{width}}  {'ratio':>9}  uncertainty  verdict"]
        for row in self.rows:
            figures = f"{row.ratio:9.3g}  {row.uncertainty:11.2g}"
            verdict = ". ".join(filter(None, [row.verdict, row.advice]))
            lines.append(f"{row.name:{width}}  {figures}  {verdict}")
        return "\n".join(lines)
