"""The passes from a Program to the loops of its kernels. ``pipeline`` lists them in order."""

from brainlearn.lowering.coefficients import Coefficients, gradient_given
from brainlearn.lowering.interleaving import scattered
from brainlearn.lowering.loops import (
    ConvolutionProduct,
    Loop,
    LoopOrProduct,
    Product,
    Span,
    Towards,
    is_distinct,
)
from brainlearn.lowering.pipeline import Planner, for_gpu, prepare
from brainlearn.lowering.plan import Kernel, Plan, boundary, is_resident
from brainlearn.lowering.stages import ROW_OF_TICK, ProductOfAllTicks, WeightGradient

__all__ = [
    "ROW_OF_TICK",
    "Coefficients",
    "ConvolutionProduct",
    "Kernel",
    "Loop",
    "LoopOrProduct",
    "Plan",
    "Planner",
    "Product",
    "ProductOfAllTicks",
    "Span",
    "Towards",
    "WeightGradient",
    "boundary",
    "for_gpu",
    "gradient_given",
    "is_distinct",
    "is_resident",
    "prepare",
    "scattered",
]
