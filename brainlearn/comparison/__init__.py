"""Run a network in Brian2 itself, and compare that with its mirror."""
