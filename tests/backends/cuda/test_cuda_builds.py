"""Each reference system as far as a machine with no GPU gets: to brian2cuda's finished program."""

import shutil

import pytest
from test_standalone import SMALL_RUNS

from brainlearn.brian.simulate.cuda import tools, trials
from brainlearn.cli.main import main


@pytest.mark.parametrize("recipe", SMALL_RUNS)
def test_reference_system_builds_for_sm_90(recipe, tmp_path, monkeypatch, capsys):
    def keep_program(folder, count):
        shutil.copy(folder / "main", tmp_path)
        raise RuntimeError("built, and not launched")

    monkeypatch.setattr(tools, "capabilities", lambda: [9.0])
    monkeypatch.setattr(trials, "_launch", keep_program)
    options = ["--simulator", "cuda_standalone", "--out", str(tmp_path / "run")]
    assert main(["train", recipe, *SMALL_RUNS[recipe].split(), *options]) == 1
    assert "built, and not launched" in capsys.readouterr().err
    assert b"sm_90" in (tmp_path / "main").read_bytes()
