"""The loops of a kernel, and how operations become them."""

from brainlearn.lowering.loops.kinds import Log, Loop, LoopOrProduct, Product, Span, is_distinct
from brainlearn.lowering.loops.layout import Layout
from brainlearn.lowering.loops.products import factors_of, terms_of

__all__ = [
    "Layout",
    "Log",
    "Loop",
    "LoopOrProduct",
    "Product",
    "Span",
    "factors_of",
    "is_distinct",
    "terms_of",
]
