"""``bl.check_gradient``: hold the gradient of a user's loss against central differences."""

from brainlearn.checking.measuring import check_gradient
from brainlearn.checking.verdicts import GradientReport

__all__ = ["GradientReport", "check_gradient"]
