"""The intermediate representation of a network, and the passes that rewrite it."""
