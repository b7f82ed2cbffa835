"""Keep Brian2 from warning of things that mirroring and syncing do on purpose."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_used: set[tuple[str, str]] = set()


def mark_as_used(objects: Iterable[Any]) -> None:
    """Brian2 warns of objects that die without having run, but these have been of use."""
    _used.update((obj.name, obj._creation_stack) for obj in objects)


def _is_unused(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    name, stack = text.split("'")[1], text.partition("only):\n")[2]
    return (name, stack) not in _used


logging.getLogger("brian2.core.base.unused_brian_object").addFilter(_is_unused)


@contextmanager
def unremarked_conflicts() -> Iterator[None]:
    """A synced constant is meant to hide the old one of its name, so Brian2 need not say so."""
    logger = logging.getLogger("brian2.groups.group.Group.resolve.resolution_conflict")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
