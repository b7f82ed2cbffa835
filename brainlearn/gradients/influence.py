"""Which state variables move which others, by some way other than spikes."""

from collections.abc import Iterable, Mapping, Sequence

from brainlearn.gradients.derivative import backpropagate, influenced
from brainlearn.ir import ONE, Array, DType, Expr, Role, Store, loads


def is_threshold(store: Store) -> bool:
    return store.array.role is Role.STATE and store.value.op == "fire"


def _is_variable(array: Array) -> bool:
    return array.role is Role.STATE and array.dtype is DType.REAL


def variables_in(roots: Iterable[Expr]) -> dict[Array, None]:
    return {load.array: None for load in loads(roots) if _is_variable(load.array)}


def sources_of(stores: Iterable[Store]) -> dict[Array, dict[Array, None]]:
    """For each variable, those that its new values are computed from."""
    sources: dict[Array, dict[Array, None]] = {}
    for store in stores:
        if _is_variable(store.array):
            sources.setdefault(store.array, {}).update(variables_in([store.value]))
    return sources


def upstream(array: Array, sources: Mapping[Array, Iterable[Array]]) -> list[Array]:
    """The variables that reach ``array``, directly or not."""
    found = list(sources.get(array, ()))
    for each in found:
        found.extend(source for source in sources.get(each, ()) if source not in found)
    return found


def regenerative_loop(voltage: Array, stores: Sequence[Store]) -> list[Array]:
    """A variable and all that it drives and is driven by, if it is not linear in those."""
    sources = sources_of(stores)
    loop = [each for each in upstream(voltage, sources) if voltage in upstream(each, sources)]
    for store in stores:
        if store.array is voltage and not store.adds:
            slopes = backpropagate([(store.value, ONE)], loop)
            if influenced(
                [slope for load, slope in slopes.items() if load.index is store.index], loop
            ):
                return loop
    return []
