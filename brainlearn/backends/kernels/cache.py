"""Keep compiled kernels between runs."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from brainlearn.files import cache_folder, write_atomically

SHARED_HEADERS = Path(__file__).parent / "include"
_DIGEST_BYTES = 32


class CompilerError(RuntimeError):
    """A compiler is missing or does not work."""


def cached(key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
    """Loading truncated code can crash the process, so each file ends with its own digest."""
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}{suffix}"
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]:
            return content[:-_DIGEST_BYTES]
    code = build()
    with suppress(OSError):  # a cache that is read-only or full costs only time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, code + hashlib.sha256(code).digest())
    return code
