"""The two examples on real data, run small on generated recordings in each of their formats."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ["--hidden", "16", "--simulator", "numpy"]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def write_camera(raw, packed, part, count):
    """Each of three digits lights its own band of rows."""
    labels, columns = np.arange(count) % 3, []
    for number, label in enumerate(labels):
        x, y, p = np.random.randint([34, 2, 2], size=(600, 3)).T + np.array([[0], [9 * label], [0]])
        t = np.sort(np.random.randint(310_000, size=600))
        columns.append([x, y, p, t])
        path = raw / part.title() / str(label) / f"{number:05}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.stack([x, y, p << 7 | t >> 16, t >> 8, t], 1).astype(np.uint8).tofile(path)
    arrays = dict(zip(["x", "y", "p", "t_us"], np.concatenate(columns, 1), strict=True))
    np.savez(packed / f"{part}.npz", labels=labels, offsets=600 * np.arange(count + 1), **arrays)


def test_event_camera(tmp_path):
    raw, script = tmp_path / "as downloaded", example("event_camera")
    write_camera(raw, tmp_path, "train", 40)
    write_camera(raw, tmp_path, "test", 3)
    for ours, theirs in zip(script["load"](raw)[2], script["load"](tmp_path)[2], strict=True):
        assert torch.equal(ours[0].indices(), theirs[0].indices()) and ours[1] == theirs[1]
    figures = script["main"]([str(raw), "--epochs", "8", *SMALL, "--hidden", "2"])
    assert figures["test_accuracy"] == 1
    assert figures["spikes_compared"] > 0 == figures["spike_mismatches"]


def test_spoken_digits(tmp_path):
    folder, script = tmp_path / "as downloaded" / "recordings", example("spoken_digits")
    folder.mkdir(parents=True)
    for digit in range(3):
        for take in [0, 5, *range(10, 20)]:
            time = np.arange(np.random.randint(2400, 3200)) / 8000
            tone = 8000 * np.sin(2 * np.pi * (400 + 900 * digit) * time)
            wavfile.write(folder / f"{digit}_tone_{take}.wav", 8000, tone.astype(np.int16))
    shutil.make_archive(str(tmp_path / "recordings"), "bztar", folder.parent)
    loose, archived = script["load"](folder.parent), script["load"](tmp_path)
    assert [len(labels) for _, labels in loose] == [30, 3, 3]
    assert torch.equal(loose[0][0], archived[0][0])
    figures = script["main"]([str(tmp_path), "--epochs", "30", *SMALL])
    assert figures["test_accuracy"] == 1
    assert figures["spikes_compared"] > 0 == figures["spike_mismatches"]


@pytest.mark.parametrize("name", ["event_camera", "spoken_digits"])
def test_a_folder_without_the_data_is_named(tmp_path, name):
    with pytest.raises(SystemExit, match=tmp_path.name):
        example(name)["main"]([str(tmp_path)])
