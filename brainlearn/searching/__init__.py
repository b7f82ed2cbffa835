"""``bl.search``: fit a mirror's trained values without gradients."""

from brainlearn.searching.evolution import Search, search

__all__ = ["Search", "search"]
