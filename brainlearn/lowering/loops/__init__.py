"""The loops of a kernel, and how operations become them."""

from brainlearn.lowering.loops.kinds import Log, Loop, LoopOrProduct, Product, Span, is_distinct
from brainlearn.lowering.loops.layout import Layout

__all__ = ["Layout", "Log", "Loop", "LoopOrProduct", "Product", "Span", "is_distinct"]
