"""The E-I MNIST recipe, from the command line to Brian2."""

import json

import numpy as np
import pytest
import torch
from brian2 import ms

import brainlearn as bl
from brainlearn.cli.main import main
from brainlearn.datasets import load_mnist
from brainlearn.recipes import load_run
from brainlearn.recipes.ei_mnist.network import build_network, rates_of
from brainlearn.recipes.ei_mnist.presets import PRESETS


def train(folder, *arguments):
    assert main(["train", "ei-mnist", "--out", str(folder), *map(str, arguments)]) == 0
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("the demo")
    return folder, train(folder)


def test_the_demo_scores_in_brian_with_the_same_spikes(demo):
    folder, metrics = demo
    assert metrics["test_accuracy"] >= 0.78 and metrics["test_images"] == 1000
    assert metrics["matches"] and metrics["spike_mismatches"] == 0 < metrics["spikes_compared"]
    assert 1 < metrics["excitatory_rate_hz"] < 50 and metrics["inhibitory_rate_hz"] > 1
    assert (metrics["train_images"], len(metrics["history"])) == (900, 4)
    figures = {path.stem for path in folder.glob("*.png")}
    assert figures == {"topology", "learning_curves", "outputs", "raster"}


def test_a_saved_run_is_rebuilt_with_its_trained_weights_and_its_fixed_loop(demo):
    net, model, (rates,), options = load_run(demo[0])
    untrained = build_network(PRESETS["default"], seed=75)
    for name in "pixels_to_exc", "exc_to_inh", "inh_to_exc", "exc_to_readout":
        assert np.array_equal(net[name].w_, untrained[name].w_) == ("inh" in name)
    assert net["pixels_to_exc"].w_[:].min() >= 0
    report = bl.compare(model, net, rates[:2], simulators="numpy", **options)
    assert report.matches and report.spikes_compared > 0


def test_the_published_protocol_learns_without_looking_at_the_test_set(tmp_path):
    digits, test = load_mnist()
    saved = []
    for name, labels in ("true", test.labels), ("false", 9 - test.labels):
        arrays = {"x_train": digits.images, "y_train": digits.labels, "y_test": labels[:2]}
        np.savez(data := tmp_path / f"{name}.npz", x_test=test.images[:2], **arrays)
        train(tmp_path / name, "--preset=published", "--simulator=numpy", "--data", data)
        saved.append(load_run(tmp_path / name)[1])
    scores = saved[0](rates_of(test.images), duration=100 * ms, seed=75)["readout"].v_mean
    assert (scores.argmax(1).numpy() == test.labels).mean() >= 0.6
    assert all(map(torch.equal, saved[0].parameters(), saved[1].parameters()))
    assert saved[0].value("exc_to_readout.w").min() >= 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "full"], "needs all of MNIST"),
        (["--data", "nowhere"], "no data at nowhere"),
        (["--test-images", "0"], "--test-images"),
        (["--test-images", "1001"], "--test-images"),
        (["--epochs", "0"], "--epochs"),
        (["--seed", "-1"], "--seed"),
    ],
)
def test_bad_options_stop_the_run_before_training(tmp_path, capsys, arguments, message):
    assert main(["train", "ei-mnist", "--out", str(tmp_path / "run"), *arguments]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
