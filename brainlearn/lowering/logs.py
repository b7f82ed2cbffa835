"""Keep what a pathway's backward pass needs in a log, which only events add to.

On the tape it would have a place for every synapse at every tick.
"""

from dataclasses import replace

from brainlearn.ir import ELEMENT, Array, DType, Expr, Kind, Role, Store, transform
from brainlearn.lowering.loops import Log, Loop, LoopOrProduct
from brainlearn.lowering.plan import Plan
from brainlearn.lowering.wiring import Wiring


def with_logs(plan: Plan, wiring: Wiring) -> Plan:
    if plan.backward is None:
        return plan
    logs: dict[Array, Log] = {}
    for loop in plan.forward.tick:
        if isinstance(loop, Loop) and loop.event is not None:
            taped = [store.array for store in loop.stores if store.array.role is Role.TAPE]
            if taped:
                logs |= dict.fromkeys(taped, _log_of(loop, taped, wiring))
    forward, backward = (
        replace(kernel, tick=tuple(_logged(loop, logs) for loop in kernel.tick))
        for kernel in (plan.forward, plan.backward)
    )
    return replace(plan, forward=forward, backward=backward)


def _log_of(loop: Loop, taped: list[Array], wiring: Wiring) -> Log:
    longest = loop.columns
    if (
        loop.starts
        and (starts := wiring.values(loop.starts.at(ELEMENT), loop.rows + 1)) is not None
    ):
        longest = int(starts.diff().max())
    mark = Array(taped[0].name.for_its(Kind.TAPE, "mark"), 1, DType.WIDE, Role.TAPE)
    return Log(mark, tuple(replace(each, role=Role.LOG) for each in taped), longest)


def _logged(loop: LoopOrProduct, logs: dict[Array, Log]) -> LoopOrProduct:
    log = next((logs[array] for array in loop.arrays if array in logs), None)
    if log is None or not isinstance(loop, Loop):
        return loop
    assert loop.event is not None
    place = ELEMENT if loop.starts is None else ELEMENT + -loop.starts.at(loop.list_of_row)

    def moved(node: Expr) -> Expr:
        if node.op == "load" and node.array in logs:
            return replace(node.array, role=Role.LOG).at(place)
        return node

    stores = []
    for store in loop.stores:
        target, value = transform([store.target, store.value], moved)
        stores.append(Store(target.array, target.index, value, store.adds))
    return replace(loop, stores=tuple(stores), log=log)
