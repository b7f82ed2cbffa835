"""The decision network of the examples, on a shorter trial."""

import runpy
from pathlib import Path

from brian2 import ms

EXAMPLE = Path(__file__).parents[2] / "examples" / "decision.py"


def test_choices_move_towards_the_curve_and_brian_gives_the_same_spikes():
    main = runpy.run_path(str(EXAMPLE))["main"]
    main.__globals__["DURATION"] = 150 * ms
    report, before, after = main(steps=8, repeats=12, tested=100, confirmed=1)
    assert report.matches and report.spikes_compared > 1000, report
    assert after < 0.7 * before
