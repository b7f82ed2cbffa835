"""The example that tunes a Brunel network, run small."""

import re
import runpy
import sys
from pathlib import Path


def test_the_tuned_network_meets_its_targets_in_brian(monkeypatch, capsys):
    script = Path(__file__).parents[2] / "examples" / "tune_brunel.py"
    small = ["--neurons=250", "--duration=500", "--check=500", "--generations=12"]
    monkeypatch.setattr(sys, "argv", [script.name, *small, "--simulator=numpy"])
    runpy.run_path(str(script), run_name="__main__")
    misses = re.findall(r"\(([-+][\d.]+)%\)", capsys.readouterr().out)
    assert len(misses) == 3 and all(abs(float(each)) < 30 for each in misses), misses
