"""``brainlearn train``: its folders, its resumption and its messages."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from brainlearn.cli.main import main
from brainlearn.recipes import ei_mnist, load_run


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """Work in an empty folder, with a recipe that only notes its arguments."""
    seen = []

    def run(args):
        seen.append(args)
        (args.out / "final.safetensors").touch()
        return {"test_accuracy": 0.5, "spike_mismatches": 0}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ei_mnist, "run", run)
    return seen


def train(*arguments):
    return main(["train", "ei-mnist", "--simulator", "numpy", *arguments])


def fail_with(monkeypatch, error, saved=False):
    def run(args):
        if saved:
            (args.out / "final.safetensors").touch()
        raise error

    monkeypatch.setattr(ei_mnist, "run", run)


def test_help_loads_nothing_slow():
    script = """
import contextlib, sys
from brainlearn.cli.main import COMMANDS, main
for words in [[], ["train", "ei-mnist"], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert not {"torch", "brian2", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--preset" in done.stdout


def test_each_run_gets_a_new_folder():
    assert train() == train() == 0
    for folder in "ei-mnist-1", "ei-mnist-2":
        assert json.loads(Path("runs", folder, "metrics.json").read_text())["test_accuracy"] == 0.5


def test_a_run_is_not_overwritten(capsys, calls):
    train("--out", "my run")
    before = {path: path.read_bytes() for path in Path("my run").iterdir()}
    assert train("--out", "my run", "--seed", "3") == 1
    assert "my run already holds a run" in capsys.readouterr().err
    assert len(calls) == 1 and before == {path: path.read_bytes() for path in before}


def test_checkpoints_without_their_settings_are_not_resumed(capsys, calls):
    train("--out", "run")
    Path("run", "run.json").unlink()
    assert train("--out", "run", "--resume") == 1
    assert "it has no run.json" in capsys.readouterr().err and len(calls) == 1


def test_an_option_that_a_saved_run_lacks_has_its_default(monkeypatch):
    monkeypatch.setattr(ei_mnist, "rebuild", lambda args: (args.seed, args.preset))
    Path("run.json").write_text('{"recipe": "ei-mnist", "seed": 3}')
    assert load_run(".") == (3, "default")


def test_resuming_takes_the_saved_settings_and_refuses_others(capsys, calls, tmp_path):
    assert train("--out", "run", "--seed", "3", "--data", "digits", "--resume") == 0
    assert train("--out", "run", "--resume") == 0
    assert (calls[1].seed, calls[1].data) == (3, tmp_path / "digits")
    assert train("--out", "run", "--resume", "--seed", "3", "--data", "digits") == 0
    for other in "4", "75":  # the second is the default
        assert train("--out", "run", "--resume", "--seed", other) == 1
        assert "began with seed = 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--resume"], "--resume needs --out"),
        (["--device", "gpu"], "--device takes cpu, cuda"),
        (["--simulator", "genn"], "must be one of"),
        (["--device", "cuda:99"], "not available"),
        (["--out", __file__], "is a file"),
        (["--out", f"{__file__}/inside"], "Not a directory"),
    ],
)
def test_bad_arguments_get_one_line(capsys, calls, arguments, message):
    assert train(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not calls and not any(Path().iterdir())


def test_a_run_that_saved_nothing_frees_its_folder(capsys, monkeypatch):
    fail_with(monkeypatch, ValueError("no such digits"))
    assert train("--out", "run") == 1
    assert capsys.readouterr().err == "brainlearn: error: no such digits\n"
    assert not Path("run").exists()
    with pytest.raises(ValueError, match="no such digits"):
        main(["--traceback", "train", "ei-mnist", "--simulator", "numpy"])


def test_ctrl_c_says_how_to_go_on(capsys, monkeypatch):
    fail_with(monkeypatch, KeyboardInterrupt(), saved=True)
    assert train("--out", "my run") == 130
    assert "brainlearn train ei-mnist --out 'my run' --resume" in capsys.readouterr().err


def test_a_full_disk_gets_one_line(capsys, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert train("--out", "run") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "run.json: No space left" in line


def test_differing_spikes_fail_the_command_but_keep_the_results(monkeypatch):
    monkeypatch.setattr(ei_mnist, "run", lambda args: {"spike_mismatches": 2})
    assert train("--out", "run") == 1
    assert Path("run", "metrics.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "damaged"),
        ("[]", "does not name a recipe"),
        ('{"recipe": "ei-mnist", "preset": "Full"}', "preset cannot be 'Full'"),
        ('{"recipe": "ei-mnist", "seed": "3"}', "seed cannot be '3'"),
        ('{"recipe": "ei-mnist", "seed": null}', "seed cannot be None"),
    ],
)
def test_damaged_settings_are_named(text, message, capsys):
    with pytest.raises(FileNotFoundError, match="holds no run"):
        load_run(".")
    Path("run.json").write_text(text)
    with pytest.raises(ValueError, match=f"run.json.*{message}"):
        load_run(".")
    assert train("--out", ".", "--resume") == 1 and message in capsys.readouterr().err
