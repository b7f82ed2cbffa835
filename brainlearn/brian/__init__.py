"""Everything that touches Brian2's internals: reading, syncing and simulating networks."""
