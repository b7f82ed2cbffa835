"""Where files are kept, and how they are written so that a kill or a full disk loses nothing."""

import glob
import os
import threading
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil


def cache_folder() -> Path:
    return Path(os.environ.get("BRAINLEARN_CACHE") or platformdirs.user_cache_dir("brainlearn"))


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        _remove_abandoned(path)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """Remove what killed processes had written of this file."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        writer = partial.name.removeprefix(f".{path.name}.").partition(".")[0]
        with suppress(OSError, ValueError, OverflowError):
            if int(writer) == os.getpid():  # in a container, every run has the same id
                threads = (f".{thread.ident}." for thread in threading.enumerate())
                alive = any(thread in partial.name for thread in threads)
            else:
                alive = psutil.pid_exists(int(writer))
            if not alive:
                partial.unlink()
