"""``bl.search``: fit a mirror's trained values without gradients."""

from brainlearn.searching.evolution import Search, search
from brainlearn.searching.strategy import FEWEST_CANDIDATES, Strategy

__all__ = ["FEWEST_CANDIDATES", "Search", "Strategy", "search"]
