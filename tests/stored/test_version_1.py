"""What release 0.1.0 saved still opens. The files in version-1/ were written by that release.

Its two run folders were interrupted after one epoch. One of ``ei-mnist`` takes 3 MB, so only the
hashes that it holds are kept.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import brainlearn as bl
from brainlearn.cli.main import main
from brainlearn.recipes.ei_mnist.network import build_network, mirror_of
from brainlearn.recipes.ei_mnist.presets import PRESETS
from brainlearn.training.mirrors import fixed_values

STORED = Path(__file__).with_name("version-1")


def test_the_hash_of_each_structure_is_what_it_was():
    command = [sys.executable, STORED.with_name("print_structures.py")]
    environment = os.environ | {"PYTHONPATH": str(STORED.parents[1] / "support")}
    found = json.loads(subprocess.check_output(command, env=environment))
    assert found.items() >= json.loads((STORED / "structures.json").read_text()).items()


def test_the_classifier_has_the_fixed_values_that_its_checkpoints_hold():
    model = mirror_of(build_network(PRESETS["default"], 75), PRESETS["default"])
    digests = {name: each["digest"] for name, each in fixed_values(model).items()}
    assert digests == json.loads((STORED / "ei-mnist-fixed.json").read_text())


@pytest.mark.parametrize(("recipe", "part"), [("hh-filter", ""), ("dbn", "finetuning")])
def test_a_run_resumes_and_then_agrees_with_brian(recipe, part, tmp_path):
    folder = shutil.copytree(STORED / recipe, tmp_path / recipe)
    (first,) = bl.load_checkpoint(folder / part / "final.safetensors")["history"]
    assert main(["train", recipe, "--out", str(folder), "--resume"]) == 0
    history = bl.load_checkpoint(folder / part / "final.safetensors")["history"]
    assert len(history) == 2 and history[0] == first
    assert json.loads((folder / "metrics.json").read_text())["spike_mismatches"] == 0
