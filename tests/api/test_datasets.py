"""MNIST reads the same however it was saved, and bad files say why they are bad."""

import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.resources import files

import numpy as np
import pytest

from brainlearn.datasets import download_mnist, load_mnist, mnist, read_idx

RANDOM = np.random.default_rng(0)
ARRAYS = [
    RANDOM.integers(high, size=(count, *shape), dtype=np.uint8)
    for count in (7, 3)
    for high, shape in ((256, (28, 28)), (10, ()))
]
OFFICIAL = list(mnist.MD5)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write(folder, spell=str, pack=bytes):
    for name, array in zip(OFFICIAL, ARRAYS, strict=True):
        (path := folder / spell(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(array)))
    return folder


def assert_holds_the_arrays(source):
    train, test = load_mnist(source)
    found = train.images, train.labels, test.images, test.labels
    for ours, original in zip(found, ARRAYS, strict=True):
        np.testing.assert_array_equal(ours.reshape(original.shape), original)


def test_the_sample_is_small_and_balanced():
    train, test = load_mnist()
    assert (train.images.shape, test.images.shape) == ((5000, 784), (1000, 784))
    assert len((files("brainlearn.datasets") / "mnist-sample.npz").read_bytes()) <= 10**6
    means = np.stack([train.images[train.labels == label].mean(0) for label in range(10)])
    nearest = ((test.images[:, None] - means) ** 2).sum(2).argmin(1)
    assert (nearest == test.labels).mean() > 0.75  # images and labels are in the same order


def test_a_split_is_stratified_disjoint_and_repeatable():
    digits, _ = load_mnist()
    chosen, rest = digits.split(1000, seed=3)
    assert len(chosen) == 1000
    assert np.abs(np.bincount(chosen.labels) - np.bincount(digits.labels) / 5).max() <= 1
    assert sorted(map(bytes, [*chosen.images, *rest.images])) == sorted(map(bytes, digits.images))
    assert np.array_equal(chosen.images, digits.split(1000, seed=3)[0].images)
    assert not np.array_equal(chosen.images, digits.split(1000, seed=4)[0].images)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        str.upper,
        lambda name: f"{name}.gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.replace("t10k", "test").replace("-", "_"),
        lambda name: f"{name}/{name}",
        lambda name: f"MNIST/raw/{name}",
    ],
)
def test_idx_files_read_the_same_however_they_were_saved(tmp_path, spell, pack):
    assert_holds_the_arrays(write(tmp_path / "my digits [é]", spell, pack))


def test_copies_are_fine_but_rivals_are_not(tmp_path):
    write(write(tmp_path), lambda name: f"{name}.gz", gzip.compress)
    for note in f"._{OFFICIAL[0]}", f"{OFFICIAL[0]}.gz:Zone.Identifier":
        (tmp_path / note).write_text("[ZoneTransfer]")
    assert_holds_the_arrays(tmp_path)
    (tmp_path / OFFICIAL[1]).write_bytes(idx(ARRAYS[1][::-1]))
    with pytest.raises(ValueError, match="either could be meant"):
        load_mnist(tmp_path)


@pytest.mark.parametrize("convert", [np.copy, lambda x: x / 255, lambda x: x[..., None] * 1.0])
@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels"]
)
def test_npz_files(tmp_path, names, convert):
    arrays = [convert(array) if array.ndim == 3 else array for array in ARRAYS]
    np.savez(tmp_path / "mnist.npz", **dict(zip(names.split(), arrays, strict=True)))
    assert_holds_the_arrays(tmp_path / "mnist.npz")
    assert_holds_the_arrays(tmp_path)


def test_pixels_that_overshoot_one_are_not_taken_for_black(tmp_path):
    x_train, y_train, x_test, y_test = ARRAYS
    others = {"y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez(tmp_path / "mnist.npz", x_train=1.2 * (x_train > 0), **others)
    with pytest.raises(ValueError, match="reach 1.2.*1 or 255"):
        load_mnist(tmp_path)


def test_wider_types_are_big_endian(tmp_path):
    (tmp_path / "file").write_bytes(struct.pack(">HBBI2h", 0, 0x0B, 1, 2, -2, 258))
    assert read_idx(tmp_path / "file").tolist() == [-2, 258]


@pytest.mark.parametrize(
    ("which", "content", "message"),
    [
        (0, idx(ARRAYS[0])[:-1], "needs 5,488 bytes"),
        (0, gzip.compress(idx(ARRAYS[0]))[:-20], "damaged gzip"),
        (0, b"<html>Not found</html>" * 40, "not an IDX file"),
        (0, b"", "not an IDX file"),
        (0, idx(ARRAYS[0][:, :20]), "need shape"),
        (1, idx(ARRAYS[1][:5]), "7 images"),
        (3, idx(ARRAYS[3] + 10), "test labels"),
    ],
    ids=range(7),
)
def test_a_bad_file_gets_its_reason(tmp_path, which, content, message):
    (write(tmp_path) / OFFICIAL[which]).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_mnist(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    (write(tmp_path) / OFFICIAL[3]).unlink()
    with pytest.raises(FileNotFoundError, match=f"IDX files {OFFICIAL[3]}$"):
        load_mnist(tmp_path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a local copy of a tiny MNIST."""
    folder = write(tmp_path / "served", lambda name: f"{name}.gz", gzip.compress)
    sums = [hashlib.md5(idx(array)).hexdigest() for array in ARRAYS]
    monkeypatch.setattr(mnist, "MD5", dict(zip(OFFICIAL, sums, strict=True)))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_the_download_happens_once(tmp_path, server):
    assert_holds_the_arrays(download_mnist(tmp_path / "cache", server))
    assert_holds_the_arrays(download_mnist(tmp_path / "cache", f"{server}/nothing-here"))


def test_a_wrong_download_is_not_kept(tmp_path, server):
    (tmp_path / "served" / f"{OFFICIAL[0]}.gz").write_bytes(gzip.compress(idx(ARRAYS[2])))
    with pytest.raises(ValueError, match="checksum"):
        download_mnist(tmp_path / "cache", server)
    with pytest.raises(OSError, match="404"):
        download_mnist(tmp_path / "cache", f"{server}/nothing-here")
    assert not any((tmp_path / "cache").iterdir())
