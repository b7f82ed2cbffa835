"""Find, read and download MNIST."""

import hashlib
import re
import zlib
from dataclasses import dataclass
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from brainlearn.datasets.idx import read_idx, unpacked

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# Of the unpacked files: gzip stores a time stamp, so honest mirrors differ in their packed sums.
MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
SIDE, CLASSES = 28, 10

_PARTS = {"train": "train|training", "test": "t10k|test"}
_CONTENTS = {"images": "images?|x", "labels": "labels?|y"}


@dataclass(frozen=True, eq=False)
class Digits:
    """``images`` as uint8 of shape (n, 784), and ``labels`` as int64. Index it to get a subset."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Any) -> "Digits":
        return Digits(self.images[which], self.labels[which])

    def split(self, count: int, seed: int) -> tuple["Digits", "Digits"]:
        """``count`` random digits, with the classes in proportion, and then all the others."""
        if not 0 <= count <= len(self):
            raise ValueError(f"cannot take {count:,} digits from {len(self):,}")
        random = np.random.default_rng(seed)
        shuffled = random.permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        chosen = np.zeros(len(self), bool)
        chosen[by_class[(2 * np.arange(count) + 1) * len(self) // max(2 * count, 1)]] = True
        return self[chosen], self[~chosen]


def load_mnist(source: str | PathLike[str] | None = None) -> tuple[Digits, Digits]:
    """The training digits and the test digits.

    Parameters
    ----------
    source
        A folder with the four IDX files, gzipped or not, or an ``.npz`` file with ``x_train``,
        ``y_train``, ``x_test`` and ``y_test``, or a folder with one such file. By default, the
        sample of 5,000 training and 1,000 test digits that comes with the package.
    """
    path = Path(str(files(__package__) / "mnist-sample.npz") if source is None else source)
    path = path.expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no data at {path}")
    arrays = _read_folder(path) if path.is_dir() else _read_npz(path)
    train, test = (
        _checked(arrays[part, "images"], arrays[part, "labels"], f"{path}: the {part}")
        for part in _PARTS
    )
    return train, test


def download_mnist(folder: str | PathLike[str] | None = None, url: str = URL) -> Path:
    """Fetch all of MNIST (11 MB) once, by default into the user's cache. Returns the folder."""
    import pooch  # a slow import that offline runs do not need

    folder = Path(pooch.os_cache("brainlearn") / "mnist" if folder is None else folder)
    for name, checksum in MD5.items():

        def fetch(address: str, target: str, _: Any, checksum: str = checksum) -> None:
            # Checked here, before pooch gives the file its real name.
            pooch.HTTPDownloader()(address, target, None)
            if hashlib.md5(unpacked(Path(target)), usedforsecurity=False).hexdigest() != checksum:
                raise ValueError(f"{address} is not the MNIST file: its checksum is wrong")

        address = f"{url.rstrip('/')}/{name}.gz"
        pooch.retrieve(address, None, fname=f"{name}.gz", path=folder, downloader=fetch)
    return folder


def _roles(names: list[str]) -> dict[tuple[str, str], list[str]]:
    """Which names spell each of the four arrays, as ``t10k-images.idx3-ubyte`` or ``x_test`` do."""

    def says(name: str, words: str) -> bool:
        return any(re.fullmatch(words, word) for word in re.split(r"[\W_]+", name.lower()))

    return {
        (part, content): [name for name in names if says(name, parts) and says(name, contents)]
        for part, parts in _PARTS.items()
        for content, contents in _CONTENTS.items()
    }


def _read_folder(folder: Path) -> dict[tuple[str, str], np.ndarray]:
    # torchvision keeps its files two levels down, and some archives give each file a folder.
    for pattern in ("*", "*/*", "*/raw/*"):
        # macOS and WSL keep notes on a download beside it: "._NAME" and "NAME:Zone.Identifier".
        paths = [p for p in folder.glob(pattern) if p.is_file() and not re.search(r"^\.|:", p.name)]
        candidates = [path for path in paths if re.search("idx|ubyte", path.name.lower())]
        roles = _roles([path.name for path in candidates])
        if all(roles.values()):
            return {
                role: read_idx(_only([path for path in candidates if path.name in names]))
                for role, names in roles.items()
            }
    if len(archives := list(folder.glob("[!.]*.npz"))) == 1:
        return _read_npz(archives[0])
    present = _roles([path.name for path in folder.iterdir()])
    missing = [name for name, found in zip(MD5, present.values(), strict=True) if not found]
    raise FileNotFoundError(
        f"{folder} has neither a single .npz file nor the IDX files {', '.join(missing or MD5)}"
    )


def _only(paths: list[Path]) -> Path:
    """One of several copies of a file, packed or not. Different files would be a guess."""
    first, *others = sorted(paths)
    for other in others:
        if unpacked(other) != unpacked(first):
            raise ValueError(f"{first} and {other} differ, and either could be meant: move one")
    return first


def _read_npz(path: Path) -> dict[tuple[str, str], np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            roles = _roles(archive.files)
            if all(len(names) == 1 for names in roles.values()):
                return {role: archive[name] for role, (name,) in roles.items()}
            found = archive.files
    except (BadZipFile, EOFError, ValueError, zlib.error) as error:
        raise ValueError(
            f"{path} cannot be read as an .npz file ({error}). For IDX files, give their folder."
        ) from None
    raise ValueError(f"{path} needs the arrays x_train, y_train, x_test and y_test; it has {found}")


def _checked(images: np.ndarray, labels: np.ndarray, which: str) -> Digits:
    if images.squeeze().shape[-2:] != (SIDE, SIDE) and images.shape[1:] != (SIDE * SIDE,):
        raise ValueError(f"{which} images need shape (n, 28, 28) or (n, 784), not {images.shape}")
    images = images.reshape(-1, SIDE * SIDE)
    if labels.size != len(images) or not len(images):
        raise ValueError(f"{which} set has {len(images):,} images and labels of {labels.shape}")
    if not np.isin(labels, range(CLASSES)).all():
        raise ValueError(f"{which} labels must be whole numbers from 0 to 9")
    if images.dtype != np.uint8 or images.max() <= 1:
        if images.dtype.kind not in "biuf" or not 0 <= images.min() <= images.max() <= 255:
            raise ValueError(f"{which} pixels must run from 0 to 255, or from 0 to 1")
        if 1 < images.max() < 2:
            raise ValueError(
                f"{which} pixels reach {images.max():.7g}, so it is not clear whether white is 1 "
                "or 255. Clip them to 1, or scale them to 255."
            )
        images = np.rint(images * (255.0 if images.max() <= 1 else 1.0)).astype(np.uint8)
    return Digits(images, labels.reshape(-1).astype(np.int64))
