import json

import numpy as np
import pytest
import torch

import brainlearn as bl
from brainlearn.cli.main import main
from brainlearn.datasets import load_mnist
from brainlearn.dbn import load_dbn
from brainlearn.recipes import load_run

SCORING = ["--test-images", "100", "--duration", "200"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    train, test = load_mnist()
    train, _ = train.split(1200, 0)
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(
        path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels
    )
    return path


def train(data, out, *options):
    return main(["train", "dbn", "--data", str(data), "--out", str(out), *map(str, options)])


def test_a_run_is_scored_swept_rebuilt_and_tuned(data, tmp_path, capsys):
    first, second = tmp_path / "a run", tmp_path / "tuned"
    small = ["--hidden", 40, 30, "--epochs", 9, 18, *SCORING]
    assert train(data, first, *small, "--sweeps", "input-rate", "noise", "mismatch") == 0
    metrics = json.loads((first / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 0.7
    assert metrics["spikes_compared"] > 5000 and metrics["spike_mismatches"] == 0
    sweeps = metrics["sweeps"]
    assert sweeps["noise"]["0.0"] == sweeps["input_rate"]["1500"] > sweeps["noise"]["1.0"] + 0.4
    assert sweeps["latency_ms"]["1500"] < sweeps["latency_ms"]["400"]
    figures = {path.stem for path in first.glob("*.png")}
    assert figures == {"accuracy", "digits", "raster", "sweeps"}

    again = [
        "--start-from",
        first,
        "--bits",
        "Q3.3",
        "--finetune",
        "--finetune-epochs=2",
        *SCORING,
        "--sweeps",
    ]
    assert train(data, second, *again) != 0
    assert "add --rounding post-hoc" in capsys.readouterr().err
    assert train(data, second, *again, "--rounding", "post-hoc") == 0
    tuned = load_dbn(second / "finetuned.safetensors").weights[0]
    rounded = load_dbn(first / "contrastive.safetensors").rounded((3, 3)).weights[0]
    assert torch.equal(tuned, (tuned * 8).round() / 8) and not torch.equal(tuned, rounded)

    net, model, examples, call = load_run(second)
    np.testing.assert_allclose(net["to_hidden_1"].w_[:], 1e-3 * tuned.flatten(), rtol=1e-6)
    assert bl.compare(model, net, examples[0][:1], simulators="numpy", **call).matches


@pytest.mark.parametrize("options", [["--bits", "four"], ["--hidden", "0"], ["--duration", "nan"]])
def test_bad_options_are_refused_before_any_work(data, tmp_path, capsys, options):
    with pytest.raises(SystemExit):
        train(data, tmp_path / "run", *options)
    assert options[0] in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_an_input_rate_too_high_for_the_time_step_stops_before_training(data, tmp_path, capsys):
    assert train(data, tmp_path / "run", "--input-rate", "1e6") == 1
    assert "over one spike a step" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*.safetensors"))
