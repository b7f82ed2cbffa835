"""The passes from a Program to the loops of its kernels. ``pipeline`` lists them in order."""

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
from brainlearn.lowering.stages import ROW_OF_TICK, ProductOfAllTicks

__all__ = [
    "ConvolutionProduct",
    "scattered",
    "Kernel",
    "Loop",
    "LoopOrProduct",
    "Plan",
    "Planner",
    "Product",
    "ProductOfAllTicks",
    "ROW_OF_TICK",
    "Span",
    "Towards",
    "boundary",
    "for_gpu",
    "is_distinct",
    "is_resident",
    "prepare",
]
