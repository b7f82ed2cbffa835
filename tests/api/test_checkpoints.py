"""What is saved is what is loaded, and nothing else loads."""

import errno
import os
from pathlib import Path

import brian2 as b2
import numpy as np
import pytest
import safetensors.torch
import torch
from brian2 import ms

import brainlearn as bl
from brainlearn.files import write_atomically


def build(delay=1 * ms, tau=10 * ms, dt=0.5 * ms, size=3, weight=0.3, where="i != j", **options):
    b2.defaultclock.dt = dt
    rule = {"threshold": options.pop("threshold", "v > 1"), "reset": "v = 0"}
    cells = b2.NeuronGroup(size, "dv/dt = (2 - v)/tau : 1", "euler", namespace={"tau": tau}, **rule)
    loop = b2.Synapses(cells, cells, "w : 1", on_pre="v += w")
    loop.connect(where)
    loop.w, loop.delay = weight, delay
    net = b2.Network(cells, loop, *(watch(cells) for watch in options.pop("monitors", [])))
    return bl.mirror(net, train=loop.w, backend="torch", **options)


@pytest.fixture
def saved(tmp_path):
    bl.save_checkpoint(path := tmp_path / "my model.safetensors", build())
    return path


def test_values_and_extras_round_trip(tmp_path):
    extra = {
        "nested": {0: (1.5, [None, "é"])},
        "flags": torch.tensor([True]),
        "grid": {(1, 2): 0.9},
        "step": torch.tensor(2),
        "scores": [np.int64(3), np.float32(0.5)],
    }
    bl.save_checkpoint(tmp_path / "file", model := build(), extra)
    # Other automatic names, initial weights, monitors and surrogates are still the same network.
    other = build(weight=40, monitors=[b2.SpikeMonitor], surrogate=bl.triangle())
    assert bl.load_checkpoint(tmp_path / "file", other) == extra
    assert torch.equal(other.trained[0](), model.trained[0]())
    with pytest.raises(TypeError, match="a path and then a model"):
        bl.save_checkpoint(model, tmp_path / "file")  # the order of torch.save


@pytest.mark.parametrize(
    "change",
    [
        {"delay": 2 * ms},
        {"delay": "i*ms"},
        {"tau": 11 * ms},
        {"dt": 0.25 * ms},
        {"size": 4},
        {"where": "j < 2"},
        {"threshold": "v > 1.1"},
    ],
    ids=str,
)
def test_another_network_is_refused_and_left_alone(saved, change):
    other = build(weight=0.7, **change)
    with pytest.raises(ValueError, match="another network|other values of .*tau"):
        bl.load_checkpoint(saved, other)
    assert (other.trained[0]() == 0.7).all()


def two_groups(taus=(10, 20), time=1, drive=(0.1, 0.2), gain=None, **options):
    model = "dv/dt = (I - v)/tau : 1\nI : 1\nshown = gain*v : 1"
    first, second = (
        b2.NeuronGroup(size, model, "euler", namespace={"tau": tau * ms, "gain": gain or 1})
        for size, tau in zip((2, 3), taus, strict=True)
    )
    first.I = drive
    net = b2.Network(first, second, b2.SpikeGeneratorGroup(1, [0], [time] * ms))
    net.add([b2.StateMonitor(first, "shown", record=True)] if gain else [])
    return bl.mirror(net, train={first.I: bl.Trainable(**{"mask": [True, False], **options})})


@pytest.mark.parametrize(
    "change",
    [{"taus": (20, 10)}, {"time": 7}, {"drive": (0.1, 5)}, {"mask": [0, 1]}, {"bits": (2, 0)}],
    ids=str,
)
def test_whatever_else_would_change_the_results_is_refused(tmp_path, change):
    bl.save_checkpoint(path := tmp_path / "file", two_groups())
    bl.load_checkpoint(path, other := two_groups(drive=(7, 0.2), gain=3))
    assert other.value(0).tolist() == [0.1, 0.2]
    with pytest.raises(ValueError, match="other values of"):
        bl.load_checkpoint(path, two_groups(**change))


def test_values_can_be_moved_to_another_network_on_purpose(saved):
    bl.load_checkpoint(saved, other := build(weight=0.7, tau=2 * ms), same_values=False)
    assert (other.trained[0]() == 0.3).all()
    with pytest.raises(ValueError, match="another network"):
        bl.load_checkpoint(saved, build(size=4), same_values=False)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-5], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'"brainlearn":"2"', b'"brainlearn":"7"'), "version 7"),
        (lambda content: safetensors.torch.save({"w": torch.ones(1)}), "not a brainlearn"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        bl.load_checkpoint(saved)


def test_a_pickle_is_refused(tmp_path):
    torch.save(build(), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not a checkpoint"):
        bl.load_checkpoint(tmp_path / "model.pt")


def test_a_full_disk_leaves_the_old_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="my model.safetensors: No space"):
        bl.save_checkpoint(saved, build(weight=0.7))
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_file_of_format_version_1_still_opens():
    model = build(weight=40)
    extra = bl.load_checkpoint(
        Path(__file__).parents[1] / "stored/version-1/network.safetensors", model
    )
    assert extra == {"note": "the default network of this file"}
    assert (model.value(0) == 0.3).all()


@pytest.mark.parametrize(("dtype", "change"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_fixed_values_may_differ_in_their_last_bit_and_no_more(tmp_path, dtype, change):
    def build(bias):
        cells = b2.NeuronGroup(200, "dv/dt = (bias + drive - v)/ms : 1\nbias : 1\ndrive : 1")
        cells.bias = bias
        return bl.mirror(b2.Network(cells), train=[cells.drive])

    bias = np.tanh(np.arange(200) / 37).astype(dtype)
    bl.save_checkpoint(path := tmp_path / "file", build(bias), {"note": 1})
    assert bl.load_checkpoint(path, build(np.nextafter(bias, 9))) == {"note": 1}
    for other in bias + dtype(change) * (np.arange(200) == 70), bias[::-1]:
        with pytest.raises(ValueError, match="other values of .*bias"):
            bl.load_checkpoint(path, build(other))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_next_save_removes_what_a_killed_one_left(saved):
    if not (child := os.fork()):
        os.fsync = lambda handle: os._exit(9)
        write_atomically(saved, b"never finished")
    os.waitpid(child, 0)
    assert len([*saved.parent.iterdir()]) == 2
    bl.save_checkpoint(saved, build())
    assert [*saved.parent.iterdir()] == [saved]
