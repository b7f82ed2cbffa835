"""Files that carry each trial's arrays to and from a simulator.

A file holds one trial after another. A trial is a fixed list of arrays, each as its length in
bytes (int64), its bytes, and padding to a multiple of eight.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from brainlearn.files import cache_folder

_LENGTH = struct.Struct("=q")

CPP_SUPPORT = """
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>
#include <vector>

namespace brainlearn_files {
static void check(bool worked, const char* what) {
    if (!worked) { perror(what); _exit(1); }
}
static FILE* open_file(const char* path, const char* mode) {
    FILE* file = fopen(path, mode);
    check(file != NULL, path);
    return file;
}
static int64_t next_length(FILE* file) {
    int64_t length;
    check(fread(&length, 8, 1, file) == 1, "reading a trial");
    return length;
}
static void read_bytes(FILE* file, void* data, int64_t length) {
    char padding[8];
    size_t extra = -length & 7;
    check(fread(data, 1, length, file) == (size_t)length
          && fread(padding, 1, extra, file) == extra, "reading a trial");
}
static void read_array(FILE* file, void* data) { read_bytes(file, data, next_length(file)); }
template <class T> static void read_vector(FILE* file, std::vector<T>& values) {
    int64_t length = next_length(file);
    values.resize(length / sizeof(T));
    read_bytes(file, values.data(), length);
}
static void write_array(FILE* file, const void* data, int64_t length) {
    const char padding[8] = {0};
    fwrite(&length, 8, 1, file);
    fwrite(data, 1, length, file);
    fwrite(padding, 1, -length & 7, file);
}
template <class T> static void write_vector(FILE* file, const std::vector<T>& values) {
    write_array(file, values.data(), values.size() * sizeof(T));
}
template <class T, class Table> static void write_table(FILE* file, Table& table, int n, int m) {
    std::vector<T> values((size_t)n * m);
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++) values[(size_t)i * m + j] = table(i, j);
    write_vector(file, values);
}
}
"""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder in which a simulator can be built and run."""
    parent = Path(tempfile.gettempdir())
    if os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0):
        (parent := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="brainlearn-", dir=parent) as folder:
        try:
            yield Path(folder)
        except OSError as error:
            error.add_note(f"A run keeps its files in {parent}; TMPDIR moves them.")
            raise


def write_arrays(file: IO[bytes], arrays: Iterable[np.ndarray]) -> None:
    for array in arrays:
        file.write(_LENGTH.pack(array.nbytes) + array.tobytes() + bytes(-array.nbytes % 8))


def _contents(path: Path) -> bytes | mmap.mmap:
    # A mapping holds a file descriptor, and a process has few of those.
    if path.stat().st_size < 2**24:
        return path.read_bytes()
    # It leaves its folder first, since NFS keeps a mapped file there, and so the folder too.
    with (
        tempfile.NamedTemporaryFile(dir=path.parent.parent) as place,
        path.replace(place.name).open("rb") as file,
    ):
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class Recording:
    """Every trial's arrays, read as they are needed. It takes the files for its own."""

    def __init__(self, paths: Sequence[Path], dtypes: Mapping[str, np.dtype]) -> None:
        self.dtypes = dict(dtypes)
        self._files = [_contents(path) for path in paths]
        self._places: dict[str, list[tuple[int, int, int]]] = {name: [] for name in dtypes}
        for number, data in enumerate(self._files):
            position = 0
            while position < len(data):
                for places in self._places.values():
                    (length,) = _LENGTH.unpack_from(data, position)
                    places.append((number, position + 8, length))
                    position += 8 + length + -length % 8

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_files": [bytes(data) for data in self._files]}

    def __contains__(self, name: str) -> bool:
        return name in self.dtypes

    def row(self, name: str, trial: int) -> np.ndarray:
        number, start, length = self._places[name][trial]
        dtype = self.dtypes[name]
        return np.frombuffer(self._files[number], dtype, length // dtype.itemsize, start)

    def rows(self, name: str, trials: range) -> list[np.ndarray]:
        return [self.row(name, trial) for trial in trials]
