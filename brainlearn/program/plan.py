"""From a Program to the loops of its forward and backward kernels."""

from collections.abc import Iterable
from dataclasses import dataclass

from brainlearn.program.adjoint import Adjoint, rewound_arrays, varied_arrays
from brainlearn.program.clocks import tick_array
from brainlearn.program.densify import densify
from brainlearn.program.expr import ELEMENT, Array, DType, Role
from brainlearn.program.fuse import fuse
from brainlearn.program.layout import Layout
from brainlearn.program.loops import Step
from brainlearn.program.program import Operation, Program, Store, arrays_of
from brainlearn.program.wiring import Wiring


@dataclass(frozen=True)
class Kernel:
    """One direction of a run: steps to ``begin`` it, for each ``tick``, and to ``end`` it."""

    begin: tuple[Step, ...]
    tick: tuple[Step, ...]
    end: tuple[Step, ...]
    backward: bool = False

    @property
    def arrays(self) -> list[Array]:
        used = [array for step in (*self.begin, *self.tick, *self.end) for array in step.arrays]
        samples = [tick_array(array.clock, "sample") for array in used if array.clock]
        return list(dict.fromkeys([*used, *samples]))

    @property
    def arguments(self) -> list[Array]:
        """The arrays that the caller supplies. The kernel lays out the state and the tape."""
        return [array for array in self.arrays if array.role not in (Role.STATE, Role.TAPE)]


@dataclass(frozen=True)
class Plan:
    """``varied`` are the arrays that gradients pass through. With none, there is no backward."""

    forward: Kernel
    backward: Kernel | None
    varied: frozenset[Array]

    @property
    def tape(self) -> list[Array]:
        return [array for array in self.forward.arrays if array.role is Role.TAPE]


def boundary(array: Array, side: str) -> Array:
    """A state array as the caller holds it at the ``start`` or the ``end``: never as bits."""
    dtype = {DType.BOOL: DType.INT, DType.EVENT: DType.REAL}.get(array.dtype, array.dtype)
    return Array(f"{side}.{array.name}", array.size, dtype, Role.TRIAL)


class Planner:
    """Makes a plan for each set of arrays whose gradients are wanted."""

    def __init__(self, program: Program, wiring: Wiring) -> None:
        self._wiring, self.state = wiring, program.state
        self._phases = (
            [_copy(array, boundary(array, "start")) for array in self.state],
            fuse(densify(operation, wiring) for operation in program.operations),
            [_copy(boundary(array, "end"), array) for array in self.state],
        )
        self.arrays = arrays_of(operation for phase in self._phases for operation in phase)

    def plan(self, wanted: Iterable[Array]) -> Plan:
        varied = varied_arrays((each for phase in self._phases for each in phase), wanted)
        rewound, layout = rewound_arrays(self._phases[1], varied), Layout(self._wiring)
        begin, unbegin = Adjoint(varied)(self._phases[0])
        tick, untick = Adjoint(varied, rewound)(self._phases[1])
        end, unend = Adjoint(varied)(self._phases[2])
        unend += [_copy(array, boundary(array, "end")) for array in rewound]
        forward = Kernel(layout(begin), layout(tick), layout(end))
        backward = Kernel(layout(unend), layout(untick), layout(unbegin), backward=True)
        return Plan(forward, backward if varied else None, varied)


def _copy(target: Array, source: Array) -> Operation:
    return Operation(target.name, len(source), (Store(target, ELEMENT, source.at(ELEMENT)),))
