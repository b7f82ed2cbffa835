"""Find the trained weights, the signs that they keep and the sizes that they need."""

from brainlearn.model.calibration.rescaling import calibrate
from brainlearn.model.calibration.weights import enlarge_small_scales, keep_conductances_signs

__all__ = ["calibrate", "enlarge_small_scales", "keep_conductances_signs"]
