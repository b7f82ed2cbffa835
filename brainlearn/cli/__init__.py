"""The brainlearn command."""
