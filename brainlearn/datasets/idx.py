"""The IDX format, in which MNIST and its relatives come."""

import gzip
import math
import struct
import zlib
from os import PathLike
from pathlib import Path

import numpy as np

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def unpacked(path: Path) -> bytes:
    """A file's bytes, gunzipped if need be. Browsers often unpack a file and keep its name."""
    content = path.read_bytes()
    try:
        return gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def read_idx(path: str | PathLike[str]) -> np.ndarray:
    """Read an IDX file, gzipped or not."""
    content = unpacked(Path(path))
    try:
        zeros, kind, rank = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except struct.error:
        raise ValueError(f"{path} is not an IDX file: it has no whole header") from None
    if zeros or kind not in _TYPES:
        raise ValueError(f"{path} is not an IDX file: it starts with {content[:4]!r}")
    dtype, header = np.dtype(_TYPES[kind]), 4 + 4 * rank
    expected, found = math.prod(shape) * dtype.itemsize, len(content) - header
    if found != expected:
        raise ValueError(
            f"{path} is damaged: shape {shape} needs {expected:,} bytes, and it holds {found:,}"
        )
    return np.frombuffer(content, dtype, offset=header).reshape(shape).astype(dtype.type)
