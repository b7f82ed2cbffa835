"""Which state variables move which others, by some way other than spikes."""

from collections.abc import Iterable, Mapping

from brainlearn.ir import Array, DType, Expr, Role, Store, loads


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
