"""The errors that users may want to catch."""


class UnsupportedError(NotImplementedError):
    """Part of a network cannot be mirrored exactly."""


class DivergenceError(FloatingPointError):
    """An integration blew up in training, or in float32 where Brian2 stays finite."""
