"""Tell the user of a wait that has become long enough to wonder at."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

PATIENCE = 4.0  # seconds


@contextmanager
def saying_so(message: str) -> Iterator[None]:
    timer = Timer(PATIENCE, print, [f"{message} ..."], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
