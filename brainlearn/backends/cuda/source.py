"""The CUDA source of a kernel: a block, or a crew of them, runs a trial through all its ticks."""

from dataclasses import dataclass

from brainlearn.backends.cuda.sharing import WARP, Task, in_waves
from brainlearn.backends.cuda.tasks import TaskWriter
from brainlearn.backends.kernels import Names, braced, flag_words, is_flags, storage_type
from brainlearn.ir import Role
from brainlearn.lowering import Kernel, LoopOrProduct

_ALIGNMENT = 64
_MOST_PREFETCHED = 4096


@dataclass(frozen=True)
class Limits:
    """What a block may have."""

    warps: int
    shared_bytes: int


@dataclass(frozen=True)
class KernelCode:
    """A kernel's text, and what a block needs. A trial has ``scratch_bytes`` of global memory."""

    text: str
    threads: int
    shared_bytes: int = 0
    scratch_bytes: int = 0
    crew: int = 1


def cuda_source(kernel: Kernel, names: Names, limits: Limits, crew: int = 1) -> KernelCode:
    writer = TaskWriter(names, in_crew=crew > 1)

    def waves_of(loops: tuple[LoopOrProduct, ...], warps: int) -> list[list[Task]]:
        return in_waves(task for loop in loops for task in writer.tasks(loop, warps))

    tick = waves_of(kernel.tick, limits.warps * crew)
    widest = max((sum(task.warps for task in wave) for wave in tick), default=0)
    warps = min(widest + 1, limits.warps)  # the last warp looks ahead
    phases = {"begin": waves_of(kernel.begin, warps * crew), "tick": tick}
    phases["end"] = waves_of(kernel.end, warps * crew)

    list_bytes = max(-(-sum(writer.lists.values()) // _ALIGNMENT), 1) * _ALIGNMENT
    shared, fits = 0, []
    # Only the backward pass waits for the tape. It works on one row while the next arrives.
    for size in (list_bytes, names.state_bytes, 2 * names.tape_bytes * kernel.backward):
        fits.append(crew == 1 and 0 < size <= limits.shared_bytes - shared)
        shared += size * fits[-1]
    lists = [f"    {declaration};" for declaration in writer.lists]
    sums = [
        f"if (const double sum = warp_sum(at.sums[{number}]); !lane()) "
        f"add_atomically({names.pointer(array)}, {index}, {storage_type(array)}(sum));"
        for (array, index), number in writer.sums.items()
    ]
    options = ", ".join(map(str, [crew, *fits, len(sums)]))
    lines = [
        f"constexpr int WARPS = {warps};",
        *names.preamble("block.h"),
        *(f"struct alignas({_ALIGNMENT}) Lists {{", *lists, "};"),
        f"static_assert(sizeof(Lists) == {list_bytes} && sizeof(State) == {names.state_bytes});",
        f"typedef Block<State, Tape, Lists, {options.lower()}> At;",
        *(line for phase, waves in phases.items() for line in _phase(phase, waves, warps * crew)),
        *_function("look_ahead(At& at)", _prefetches(kernel, names)),
        *_function("add_sums(At& at)", sums),
        "}",
        *braced(
            'extern "C" __global__ void __launch_bounds__(WARPS * brainlearn::WARP, 1) '
            "run(const __grid_constant__ brainlearn::Job job)",
            [
                "using namespace brainlearn;",
                "work<At, begin, tick, end, look_ahead, add_sums>(job);",
            ],
        ),
        "",
    ]
    return KernelCode("\n".join(lines), warps * WARP, shared, 0 if fits[0] else list_bytes, crew)


def _function(signature: str, lines: list[str]) -> list[str]:
    return braced(f"INLINE void {signature}", ["const int trial = at.first_trial;", *lines])


def _phase(phase: str, waves: list[list[Task]], warps: int) -> list[str]:
    """The tasks of a wave take different warps, as far as there are enough."""
    functions: list[str] = []
    calls, count = ["int warp;"], 0
    for wave in waves:
        calls += ["at.meet();"] if count else []
        first = 0
        for task in wave:
            name, count = f"{phase}_{count}", count + 1
            functions += ["", f"// {task.comment}"]
            functions += _function(f"{name}(At& at, int warp)", task.lines)
            calls.append(f"if (among<{first}, {task.warps}>(at, warp)) {name}(at, warp);")
            first = (first + task.warps) % warps
    return [*functions, "", *braced(f"INLINE void {phase}(At& at)", calls)]


def _prefetches(kernel: Kernel, names: Names) -> list[str]:
    """Ask for the next tick's inputs, which would otherwise each cost a trip to main memory."""
    written = frozenset().union(*(loop.footprint.writes for loop in kernel.tick))
    return [
        f"prefetch({names.pointer(array)}, {min(count, _MOST_PREFETCHED)});"
        for array in kernel.arguments
        if array.role in (Role.SERIES, Role.TICK) and array not in written
        for count in [flag_words(len(array)) if is_flags(array) else len(array)]
    ]
