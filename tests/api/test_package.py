"""The wheel holds everything, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
USE = """
import brainlearn as bl
from brainlearn.datasets import load_mnist
import brian2 as b2

assert "site packages" in bl.__file__
assert len(load_mnist()[1].labels) == 1000
b2.prefs.codegen.target = "numpy"
cells = bl.load_equations("izhikevich").group(3)
assert bl.mirror(b2.Network(cells), backend="cpp")(duration=b2.ms)[cells].v.shape == (1, 3)
"""


def test_wheel_is_complete_and_runs_in_another_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site packages"
    for name in ("brainlearn", "equations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        str(path.relative_to(source)).replace("equations/", "brainlearn/equations/")
        for path in source.rglob("*")
        if path.is_file()
    }
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    pip.append("--ignore-requires-python")  # a checkout also runs on the GPU images' Python
    subprocess.run([*pip, "--quiet", source], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
        wheel.extractall(site)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=environment, check=True)
