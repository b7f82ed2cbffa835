"""Write a network once, in Brian2. Train it in PyTorch. Get the same spikes back."""

import lazy_loader

__version__ = "0.1.0"

# The public names are in __init__.pyi. Each is imported on first use, so that the command line
# answers before torch and Brian2 have loaded.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
