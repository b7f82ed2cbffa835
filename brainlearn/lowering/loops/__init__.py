"""The loops of a kernel, and how operations become them."""

from brainlearn.lowering.loops.kinds import Loop, LoopOrProduct, Product, Span
from brainlearn.lowering.loops.layout import Layout

__all__ = ["Layout", "Loop", "LoopOrProduct", "Product", "Span"]
