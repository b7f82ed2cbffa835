"""The PyTorch module that mirrors a network, its trainable values and its results."""
