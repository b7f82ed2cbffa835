"""Fit a cell's parameters to recorded traces."""
