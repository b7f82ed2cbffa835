"""Keep a wait bearable: say what is taking long, and let Ctrl-C through."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

PATIENCE = 4.0  # seconds
_BRIEF, _MOST_DARING = 0.05, 8  # seconds, and a multiple of the span that is safe


@contextmanager
def saying_so(message: str) -> Iterator[None]:
    timer = Timer(PATIENCE, print, [f"{message} ..."], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def paced(
    first: int, end: int, safe: int, longest: int, backward: bool
) -> Iterator[tuple[int, int]]:
    """Spans of ticks, between which Python sees signals. An empty range is one span.

    ``safe`` ticks are brief at the highest rates. Spans grow while they prove brief all the same.
    """
    length = safe
    while True:
        length, started = min(length, longest, end - first), time.perf_counter()
        yield (end - length, end) if backward else (first, first + length)
        first, end = (first, end - length) if backward else (first + length, end)
        if first == end:
            return
        brief = time.perf_counter() - started < _BRIEF
        length = _MOST_DARING * safe if brief else safe
