"""Find the scale against which a surrogate measures the distance from a threshold."""

import numpy as np
from brian2 import amp, siemens, volt

from brainlearn.brian.read.catalogue import Catalogue
from brainlearn.ir import Constants, DType, Expr, Role, Store, apply, loads, substitute

# For a neuron that starts at its threshold and has no reset.
_LAST_RESORT = {volt.dim._dims: 1e-2, amp.dim._dims: 1e-10, siemens.dim._dims: 1e-9}


def threshold_scale(
    distance: Expr, resets: tuple[Store, ...], size: int, catalogue: Catalogue, constants: Constants
) -> np.ndarray:
    """Each neuron's threshold minus its reset or, failing that, minus its initial value."""

    def value_of(expression: Expr) -> np.ndarray:
        return constants.evaluate(expression, size)[0].expand(size).numpy()

    def usable(scale: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(scale) & (scale > 0), scale, 0)

    used = loads([distance])
    scale = np.zeros(size)
    for reset in resets:
        if reset.target in used and reset.target.dtype is DType.REAL:
            drop = -_after_reset_from_threshold(distance, reset)
            scale = np.maximum(scale, usable(value_of(drop)))
    states = (load.array.name for load in used if load.array.role is Role.STATE)
    last_resort = _LAST_RESORT.get(catalogue.dimensions.get(next(states, "")), 1.0)
    initial = usable(np.abs(value_of(distance)))
    if not scale.all() and initial.any():
        # Random initial values would give a needle of a surrogate to those that start close.
        scale = np.where(scale > 0, scale, np.maximum(initial, np.median(initial[initial > 0])))
    scale = np.where(scale > 0, scale, last_resort)
    return scale[:1] if np.allclose(scale, scale[0], rtol=1e-9, atol=0) else scale


def _after_reset_from_threshold(distance: Expr, reset: Store) -> Expr:
    """The distance after a reset, for a neuron that one Newton step has put at its threshold."""
    variable = reset.target
    step = (apply("abs", variable) + apply("abs", distance)) * 1e-3 + 1e-18
    (moved,) = substitute([distance], {variable: variable + step})
    at_threshold = variable - distance * step / (moved - distance)
    (reset_value,) = substitute([reset.value], {variable: at_threshold})
    return substitute([distance], {variable: reset_value})[0]
