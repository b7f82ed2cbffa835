"""Keep each plastic synapse's variables side by side, if there are more than a cache holds.

A postsynaptic spike reaches synapses all over their arrays, and then waits for memory once for each
synapse, not once for each of its variables.
"""

from dataclasses import replace

from brainlearn.ir import ELEMENT, Array, DType, Expr, Role, loads
from brainlearn.lowering.loops import Loop, LoopOrProduct, is_distinct
from brainlearn.lowering.plan import Kernel

BEYOND_CACHE, _TOO_MANY_TO_INDEX = 2**17, 2**26
_MOST_FIELDS = 16


def scattered(loop: LoopOrProduct) -> list[Expr]:
    """Where a loop reaches large arrays of numbers in another order than they lie in."""
    stores = loop.stores if isinstance(loop, Loop) else ()
    places = loads(part for store in stores for part in (store.target, store.value))
    return [
        each
        for each in places
        if each.index.op == "load" and each.index.index is ELEMENT and is_distinct(each.index)
        if (each.array.size or 0) >= BEYOND_CACHE and each.dtype not in (DType.BOOL, DType.EVENT)
    ]


def _sweeps_most_rows(loop: LoopOrProduct) -> bool:
    """So does the gradient of what silent neurons would have delivered, even if it is sampled."""
    if not isinstance(loop, Loop) or loop.event is None:
        return True
    synapses = loop.columns * (1 if loop.starts else loop.rows)
    return loop.is_for_spikes and not any(each.of and len(each) == synapses for each in loop.arrays)


def interleave(kernel: Kernel) -> Kernel:
    sweeps = filter(_sweeps_most_rows, kernel.tick)
    plain = {*kernel.resident, *(array for loop in sweeps for array in loop.arrays)}
    groups: dict[tuple[str, int], list[Array]] = {}
    for array in dict.fromkeys(each.array for loop in kernel.tick for each in scattered(loop)):
        if array.role is Role.STATE and array not in plain and len(array) < _TOO_MANY_TO_INDEX:
            groups.setdefault((array.name.owner, len(array)), []).append(array)
    for group in (each[:_MOST_FIELDS] for each in groups.values() if len(each) > 1):
        kernel = replace(
            kernel,
            begin=_in_one_pass(kernel.begin, group),
            end=_in_one_pass(kernel.end, group),
            interleaved=(*kernel.interleaved, tuple(group)),
        )
    return kernel


def _in_one_pass(
    copies: tuple[LoopOrProduct, ...], group: list[Array]
) -> tuple[LoopOrProduct, ...]:
    """The copies at either end of a run do not depend on each other."""
    own = [x for x in copies if isinstance(x, Loop) and not set(group).isdisjoint(x.arrays)]
    stores = tuple(store for loop in own for store in loop.stores)
    others = tuple(loop for loop in copies if loop not in own)
    return (*others, replace(own[0], stores=stores)) if own else copies
