"""Code that Brian2's targets compute differently.

The numpy target runs a statement for all elements at once where it can, and the compiled ones run
all statements for one element after another. Along a pathway the mirror follows the compiled ones.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from brian2.codegen.permutation_analysis import OrderDependenceError, check_for_order_independence
from brian2.core.functions import DEFAULT_FUNCTIONS, Function
from brian2.core.variables import ArrayVariable
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.read.runners import RunnerCode
from brainlearn.errors import UnsupportedError
from brainlearn.ir import Array, Constants, Expr, Store, Varies, loads, offset_of


def entangled_arrays(stores: Sequence[Store], size: int, constants: Constants) -> list[Array]:
    """Those in which one element writes a place that another comes to by a different index."""
    touched = dict.fromkeys([*(s.target for s in stores), *loads(s.value for s in stores)])

    def meet(first: Expr, second: Expr) -> bool:
        if not (_is_settled(first) and _is_settled(second)):
            return True
        return bool(
            np.isin(_places(first, size, constants), _places(second, size, constants)).any()
        )

    return [
        store.array
        for store in stores
        if any(
            other.array is store.array
            and other.index is not store.index
            and meet(store.index, other.index)
            for other in touched
        )
    ]


def refuse_order_dependence(
    code: RunnerCode, stores: Sequence[Store], size: int, constants: Constants
) -> None:
    """For a group's own code, whose order of elements Brian2 leaves to the compiler."""

    def refuse(reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"Brian2's own targets disagree on '{_text(code)}', since {reason}. Copy the value to "
            "a variable of its own with run_regularly, and use one name for each."
        )

    for array in entangled_arrays(stores, size, constants):
        raise refuse(f"'{array.name}' is written by one element and used by another")
    for name, other in _aliases(code):
        through = code.indices[name]
        own = through == "_idx" or getattr(code.variables.get(through), "unique", False)
        if code.indices[other] == through and (not own or other in _written(code)):
            raise refuse(f"'{name}' and '{other}' are one variable")
    shared = [store for store in stores if offset_of(store.index) is None]
    if all(store.adds for store in shared) or all(
        _is_settled(store.index) and len(np.unique(_places(store.index, size, constants))) == size
        for store in shared
    ):
        return
    for reason in _reordered(code):
        raise refuse(reason)
    used = used_names(code)
    # A counter-based draw has no state, so it is as independent of order as exp is.
    variables = {
        name: DEFAULT_FUNCTIONS["exp"] if isinstance(variable, Function) else variable
        for name, variable in code.variables.items()
        if name in used
    }
    try:
        check_for_order_independence(code.vector, variables, code.indices.copy())
    except OrderDependenceError:
        raise refuse("the result depends on the order of the elements") from None


def where_numpy_differs(codes: Sequence[RunnerCode]) -> list[str]:
    return [
        f"'{code.runner.name}' has '{_text(code)}', where {reason}"
        for code in codes
        for reason in [*_reasons(code)][:1]
    ]


def _reasons(code: RunnerCode) -> Iterator[str]:
    for first, later in combinations(code.vector, 2):
        pair = first.var, str(first.expr).strip()
        copies = not first.inplace and isinstance(code.variables.get(pair[1]), ArrayVariable)
        if copies and later.inplace and later.var in pair:
            yield f"numpy makes '{pair[0]}' and '{pair[1]}' one array"
    if code.runner.template == "synapses":
        yield from (f"'{name}' and '{other}' are one variable" for name, other in _aliases(code))
        yield from _reordered(code)
        for line in code.vector:
            if (
                line.op == "="
                and getattr(code.variables.get(line.var), "conditional_write", None) is not None
            ):
                yield f"numpy assigns to '{line.var}' even in a refractory neuron"


def _reordered(code: RunnerCode) -> Iterator[str]:
    for name in sorted(name for name in _written(code) if code.indices[name] != "_idx"):
        ops = {line.op for line in code.vector if line.var == name}
        if ops & {"+=", "-="} and ops & {"*=", "/="} and "=" not in ops:
            yield f"'{name}' is both added to and scaled"


def _written(code: RunnerCode) -> set[str]:
    return {x.var for x in code.vector if isinstance(code.variables.get(x.var), ArrayVariable)}


def _aliases(code: RunnerCode) -> Iterator[tuple[str, str]]:
    """Each name that is written, with each other one for its variable."""
    for name in sorted(_written(code)):
        yield from ((name, other) for other in other_names(code, name))


def other_names(code: RunnerCode, name: str) -> list[str]:
    """Those that a runner uses for the same variable, as v_post and v_pre may be for v."""
    others = sorted(used_names(code) - {name})
    return [other for other in others if code.variables.get(other) is code.variables[name]]


def used_names(code: RunnerCode) -> set[str]:
    lines = [*code.scalar, *code.vector]
    names = {line.var for line in lines}.union(*(get_identifiers(str(x.expr)) for x in lines))
    while more := {code.indices[name] for name in names} - names - {"_idx", "0"}:
        names |= more
    return names


def _text(code: RunnerCode) -> str:
    return "; ".join(f"{line.var} {line.op} {line.expr}" for line in code.vector)


def _places(index: Expr, size: int, constants: Constants) -> np.ndarray:
    return constants.evaluate(index, size)[0].expand(size).numpy()


def _is_settled(index: Expr) -> bool:
    return not index.varies & (Varies.TIME | Varies.TRIAL)
