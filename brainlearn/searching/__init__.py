"""``bl.search``: fit a mirror's trained values without gradients."""

from brainlearn.searching.evolution import Search, search
from brainlearn.searching.strategy import FEWEST_CANDIDATES, Strategy, check_counts

__all__ = ["FEWEST_CANDIDATES", "Search", "Strategy", "check_counts", "search"]
