"""The random numbers of a traced callback, which are drawn for it ahead of a call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from brainlearn.brian.python.checking import Trace, run_trace
from brainlearn.brian.python.scope import Scope
from brainlearn.tracing import DRAWN, Draws


@dataclass(frozen=True)
class Noise:
    """``choice`` computes from the time which of the sequences of ``draws`` a call takes."""

    draws: Draws
    choice: Trace

    def sequences_at(self, scope: Scope, times: Sequence[float]) -> list[int]:
        """It leaves the scope's clocks at any time."""
        if not times:
            return []
        if not self.choice.reads:
            return self.choice.graph.values(self.choice.writes[DRAWN][1], int).tolist() * len(times)
        cases = {key: np.zeros((len(times), 1)) for key in (*self.choice.reads, DRAWN)}
        for row, time in enumerate(times):
            scope.set_time(time)
            for key in self.choice.reads:
                cases[key][row] = scope.arrays[key]
        return run_trace(self.choice, cases)[DRAWN][:, 0].astype(int).tolist()
