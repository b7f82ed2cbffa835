"""Hold a trace against the callable itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from brainlearn.backends import Call, Interpreter
from brainlearn.ir import Array, Clock, Constants, DType, Kind, Name, Program, Role, Schedule
from brainlearn.tracing import Graph, Lowering

_TYPES = {"b": DType.BOOL, "f": DType.REAL}
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Trace:
    """``writes`` has the places that a call changes in each array, and the ids of their values."""

    graph: Graph
    writes: Mapping[int, tuple[np.ndarray, np.ndarray]]

    @property
    def reads(self) -> frozenset[int]:
        return frozenset().union(*(self.graph.sources(ids) for _, ids in self.writes.values()))


@torch.no_grad()
def run_trace(trace: Trace, cases: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """The arrays after the operations of a trace. Each has a row for every case."""
    arrays = {
        key: Array(
            Name("", str(key), Kind.SCRATCH, "given"),
            values.shape[1],
            _TYPES.get(values.dtype.kind, DType.INT if values.itemsize < 8 else DType.REAL),
            Role.STATE,
        )
        for key, values in cases.items()
    }
    lowering = Lowering(trace.graph, "", lambda key, index: arrays[key].at(index))
    lowering.assign({arrays[key]: written for key, written in trace.writes.items()})
    clocks, values = (Clock("once", 1.0),), lowering.values
    program = Program(tuple(lowering.operations), clocks, 0, values, {}, {})
    constants = Constants(values, torch.float64, _HOST)
    read, given = constants.reader({}), {arrays[key]: rows for key, rows in cases.items()}
    start = {
        array.name: torch.tensor(given[array]).to(array.dtype.in_torch(torch.float64))
        if array in given
        else read(array)
        for array in program.state
    }
    count = len(next(iter(cases.values())))
    call = Call(count, Schedule(clocks, 0, 1), read, start, {}, torch.float64, _HOST)
    final = Interpreter(program, constants, frozenset()).run(call).final
    return {key: final[arrays[key].name].numpy() for key in trace.writes}


def agree(ours: np.ndarray, real: np.ndarray, scale: np.ndarray | float) -> bool:
    """Wherever the real values are finite."""
    tolerance = 1e-4 if real.dtype == np.float32 else 1e-9
    with np.errstate(all="ignore"):
        error = np.abs(ours.astype(float) - real.astype(float))
        return bool((error <= tolerance * scale)[np.isfinite(real)].all())
