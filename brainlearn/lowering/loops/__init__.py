"""The loops of a kernel, and how operations become them."""

from brainlearn.lowering.loops.convolutions import ConvolutionProduct, Towards
from brainlearn.lowering.loops.kinds import Log, Loop, LoopOrProduct, Product, Span, is_distinct
from brainlearn.lowering.loops.layout import Layout

__all__ = [
    "ConvolutionProduct",
    "Layout",
    "Log",
    "Loop",
    "LoopOrProduct",
    "Product",
    "Span",
    "Towards",
    "is_distinct",
]
