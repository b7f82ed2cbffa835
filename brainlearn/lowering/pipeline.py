"""Every pass from the Program that was read to the loops of its kernels, in order."""

from collections.abc import Callable, Iterable
from functools import partial

from brainlearn.gradients import (
    Adjoint,
    bypass_upstrokes,
    gradient_of,
    rewound_arrays,
    sample_silent_neurons,
    through_rings,
    varied_arrays,
)
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    Constants,
    Operation,
    Program,
    Store,
    Verifier,
    arrays_of,
    verify,
)
from brainlearn.lowering.densifying import densify
from brainlearn.lowering.float32 import Bounds, for_float32
from brainlearn.lowering.fusing import fuse
from brainlearn.lowering.hoist import hoist_coefficients, multiply_out_powers
from brainlearn.lowering.interleaving import interleave
from brainlearn.lowering.logs import with_logs
from brainlearn.lowering.loops import Layout
from brainlearn.lowering.plan import Kernel, Plan, boundary, is_resident, verify_plan
from brainlearn.lowering.stages import (
    ProductOfAllTicks,
    WeightGradient,
    split_at_products,
    without_weight_gradients,
)
from brainlearn.lowering.unused import without_unused
from brainlearn.lowering.wiring import Wiring

# The tests turn this on. What a back end is about to run is always verified.
VERIFY_EACH_PASS = False
# A processor reads one of these back from main memory sooner than it works it out again.
_DEARER_THAN_MEMORY = (
    "exp",
    "expm1",
    "exprel",
    "inverse_exprel",
    "log",
    "pow",
    "tanh",
    "cosh",
    "sinh",
)


def prepare(program: Program, single_precision: bool, bounds: Bounds) -> Program:
    """The program that all back ends run. In float64 it rounds as Brian2's abstract code does.

    ``bounds`` has the arrays that are trained or inputs.
    """
    passes: list[Callable[[Program], Program]] = [
        *[bypass_upstrokes] * program.bypasses_upstrokes,
        through_rings,
        *[sample_silent_neurons] * bool(program.sampling),
        multiply_out_powers,
        *[partial(for_float32, bounds=bounds)] * single_precision,
        partial(hoist_coefficients, single_precision=single_precision),
    ]
    for rewrite in passes:
        if VERIFY_EACH_PASS:
            verify(program, bounds)
        program = rewrite(program)
    return program


class Planner:
    """Lowers a prepared program further, with a plan for each set of wanted gradients."""

    def __init__(
        self, program: Program, constants: Constants, changing: frozenset[str], for_cpu: bool = True
    ) -> None:
        self._for_cpu = for_cpu
        self._wiring, self.state = Wiring(constants, changing), program.state
        self._verifier = Verifier(program, constants, changing)
        dense = self._checked(
            [densify(operation, self._wiring) for operation in program.operations]
        )
        self._begin = [_copy(array, boundary(array, "start")) for array in self.state]
        self._tick = self._checked(fuse(dense))
        self._end = [_copy(boundary(array, "end"), array) for array in self.state]
        self.arrays = arrays_of([*self._begin, *self._tick, *self._end])

    def plan(self, wanted: Iterable[Array], lean: bool = False) -> Plan:
        """A ``lean`` one has the smallest tape, whatever must then be worked out again."""
        varied = varied_arrays([*self._begin, *self._tick, *self._end], wanted)
        rewound = rewound_arrays(self._tick, varied)
        resident = tuple(filter(is_resident, self.state))
        begin, unbegin = Adjoint(varied)(_but_for(resident, self._begin))
        too_costly = _DEARER_THAN_MEMORY if self._for_cpu and not lean else ()
        tick, untick = Adjoint(varied, rewound, set(self.state), too_costly)(self._tick)
        end, unend = Adjoint(varied)(_but_for(resident, self._end))
        unend += [_copy(each, boundary(each, "end")) for each in rewound if each not in resident]
        layout = Layout(self._wiring, by_source=self._for_cpu)
        phases = begin, without_unused(tick), end, unend, untick, unbegin
        loops = [layout(self._checked(each)) for each in phases]
        undone = (*(gradient_of(each) for each in resident if each in varied), *rewound)
        forward = Kernel(loops[0], loops[1], loops[2], False, resident)
        kept_back = tuple(each for each in undone if is_resident(each.of or each))
        backward = Kernel(loops[3], loops[4], loops[5], True, kept_back)
        if self._for_cpu:
            forward, backward = interleave(forward), interleave(backward)
        plan = Plan(forward, backward if varied else None, varied)
        verify_plan(plan, self._verifier)
        return with_logs(plan, self._wiring) if self._for_cpu else plan

    def _checked(self, operations: list[Operation]) -> list[Operation]:
        if VERIFY_EACH_PASS:
            self._verifier.operations(operations)
        return operations


def for_gpu(kernel: Kernel) -> list[Kernel | ProductOfAllTicks | WeightGradient]:
    """The last passes, which only CUDA takes."""
    kernel, weight_gradients = without_weight_gradients(kernel)
    return [*split_at_products(kernel), *weight_gradients]


def _but_for(arrays: tuple[Array, ...], copies: list[Operation]) -> list[Operation]:
    return [each for each in copies if set(arrays).isdisjoint(arrays_of([each]))]


def _copy(target: Array, source: Array) -> Operation:
    store = Store(target, ELEMENT, source.at(ELEMENT))
    return Operation(Action.COPY, target.name.owner, len(source), (store,))
