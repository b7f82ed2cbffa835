"""The passes from a Program to the loops of its kernels. ``pipeline`` lists them in order."""

from brainlearn.lowering.densifying import fixed_weight
from brainlearn.lowering.loops import Loop, LoopOrProduct, Product, Span
from brainlearn.lowering.pipeline import Planner, for_gpu, prepare
from brainlearn.lowering.plan import Kernel, Plan, boundary
from brainlearn.lowering.stages import ROW_OF_TICK, ProductOfAllTicks

__all__ = [
    "Kernel",
    "Loop",
    "LoopOrProduct",
    "Plan",
    "Planner",
    "Product",
    "ProductOfAllTicks",
    "ROW_OF_TICK",
    "Span",
    "boundary",
    "fixed_weight",
    "for_gpu",
    "prepare",
]
