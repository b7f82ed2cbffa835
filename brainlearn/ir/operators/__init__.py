"""What each operator means: in torch, in C, and going backward."""

from brainlearn.ir.operators.contraction import Contraction
from brainlearn.ir.operators.random import mix, mix_in_c, poisson_quantile, poisson_quantile_in_c
from brainlearn.ir.operators.table import OPERATORS, Typing
from brainlearn.ir.operators.torch_forms import PANEL, refuse_second_derivative

__all__ = [
    "OPERATORS",
    "PANEL",
    "Contraction",
    "Typing",
    "mix",
    "mix_in_c",
    "poisson_quantile",
    "poisson_quantile_in_c",
    "refuse_second_derivative",
]
