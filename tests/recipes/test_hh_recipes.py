"""The Hodgkin-Huxley recipes, at a small size."""

import json

import numpy as np
import pytest
import torch

import brainlearn as bl
from brainlearn.cli.main import main
from brainlearn.recipes import load_run
from brainlearn.recipes.hh import mamdani, network, signals
from brainlearn.recipes.hh_filter import filter_signal


def trained(recipe, folder, *options):
    assert main(["train", recipe, "--out", str(folder), *options]) == 0
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["spike_mismatches"] == 0 < metrics["upward_crossings"]
    assert metrics["test_mae_without_recurrence"] > 2 * metrics["test_mae"]
    return metrics


@pytest.fixture(scope="module")
def filter_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filter run")
    small = ["--epochs=4", "--train-examples=384", "--test-examples=32"]
    return folder, trained("hh-filter", folder, *small)


def test_the_filter_beats_the_best_linear_one_in_brian(filter_run):
    folder, metrics = filter_run
    assert metrics["test_mae"] < metrics["baseline_mae"]["least-squares causal filter, 50 taps"]
    assert (folder / "filter.png").stat().st_size


def test_a_saved_filter_takes_a_longer_signal_of_the_users(filter_run):
    folder, _ = filter_run
    inputs, targets = signals.square_waves(1, np.random.default_rng(9), samples=300)
    outputs = filter_signal(folder, inputs[0, :, 0].tolist())
    assert np.abs(outputs - targets[0].numpy()).mean() < 0.06
    in_brian = filter_signal(folder, inputs[:, :10, 0], simulator="numpy")
    np.testing.assert_allclose(in_brian, outputs[None, :10], atol=1e-9)
    for bad, message in ([], "shape"), (inputs, "shape"), ([0, np.nan], "NaN"):
        with pytest.raises(ValueError, match=message):
            filter_signal(folder, bad)


def test_the_generator_gives_the_reference_errors():
    inputs, targets = signals.square_waves(4000, np.random.default_rng(9))
    assert float(targets.abs().mean()) == pytest.approx(0.428, abs=0.005)
    error = signals.low_pass(inputs[..., 0].numpy()) - targets.numpy()
    assert np.abs(error).mean() == pytest.approx(0.053, abs=0.001)


def test_the_recurrence_gets_gradient_and_no_path_bypasses_the_neurons():
    circuit, inputs = network.build(1, 0.8, seed=0), torch.tensor([[[0.8]] * 4, [[-0.8]] * 4])
    network.respond(circuit.model, inputs).square().sum().backward()
    by_name = {value.selection.name: value.raw for value in circuit.model.trained}
    assert by_name["recurrence.w"].grad.reshape(20, 20)[: network.SENDERS].abs().min() > 0
    by_name["cells.gain_0"].data.zero_()
    high, low = network.respond(circuit.model, inputs)
    assert torch.equal(high, low)


def test_the_controller_learns_its_teacher_and_closes_the_loop(tmp_path):
    pytest.importorskip("skfuzzy")
    small = ["--epochs=4", "--train-examples=800", "--test-examples=100"]
    metrics = trained("hh-fuzzy", tmp_path, *small)
    assert metrics["test_mae_fraction_of_range"] < 0.025
    assert metrics["loop_largest_position_gap"] < 0.15
    assert metrics["loop_largest_mirror_gap"] < 1e-9
    net, model, (inputs,), options = load_run(tmp_path)
    assert bl.compare(model, net, inputs[:2], simulators="numpy", **options).matches
    with pytest.raises(ValueError, match="not of hh-filter"):
        filter_signal(tmp_path, [0.8])


def test_the_teacher_follows_its_rule_table_and_settles_the_plant():
    pytest.importorskip("skfuzzy")
    teacher, centres = mamdani.teacher(), np.linspace(-1, 1, 5)
    points = np.stack(np.meshgrid(centres, centres), -1).reshape(-1, 2)
    np.testing.assert_allclose(teacher(points), points.sum(1).clip(-1, 1), atol=1e-9)
    assert mamdani.step_response(teacher)[0][-1] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("option", ["--epochs=0", "--test-examples=0", "--seed=-1", "--data=here"])
def test_bad_options_are_named(option, tmp_path, capsys):
    assert main(["train", "hh-filter", "--out", str(tmp_path / "run"), option]) == 1
    assert option.partition("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
