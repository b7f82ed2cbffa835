"""The example of a reconstructed cell, scored in Brian2."""

import runpy
from pathlib import Path


def test_the_densities_are_recovered(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dendrites.py"))
    errors, misfit = script["main"](tmp_path / "fit.png")
    assert max(errors.values()) < 0.1 and misfit < 1
    assert (tmp_path / "fit.png").stat().st_size
