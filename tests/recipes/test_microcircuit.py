"""The microcircuit example scored in Brian2."""

import runpy
from pathlib import Path

from brian2 import ms


def test_every_population_comes_much_nearer_to_its_target():
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "microcircuit.py"))
    assert script["main"](measured=2000 * ms) < 0.2  # each starts 50 or 100 % off
