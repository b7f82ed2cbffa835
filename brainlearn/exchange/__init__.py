"""Exchange networks with other libraries and with chips, through NIR."""

from brainlearn.exchange.exporting import to_nir
from brainlearn.exchange.importing import ImportedNetwork, from_nir

__all__ = ["ImportedNetwork", "from_nir", "to_nir"]
