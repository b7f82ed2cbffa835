"""Come between a callback and the network's variables. This is for a forked process only."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from brian2 import NeuronGroup
from brian2.core.functions import Function
from brian2.core.namespace import get_local_namespace
from brian2.core.variables import ArrayVariable, DynamicArrayVariable, Subexpression, VariableView
from brian2.parsing.rendering import NumpyNodeRenderer
from brian2.utils.stringtools import get_identifiers

from brainlearn.brian.python.scope import Scope
from brainlearn.tracing import (
    TRACE,
    Traced,
    Untraceable,
    as_key,
    concrete,
    holds_symbols,
    is_users,
    of_ids,
    stored,
    traced,
)


class Views:
    """Brian2 still does the indexing, on an array that is lent to a variable for the moment.

    ``hidden`` variables cannot be read in any other way. Others that are read so are ``frozen``.
    """

    def __init__(self, scope: Scope, hidden: frozenset[int], frozen: set[Any]) -> None:
        self.scope, self.hidden, self.frozen = scope, hidden | scope.records, frozen
        self._lent: dict[int, np.ndarray] = {}
        self.get_for_real, self.set_for_real = VariableView.get_item, VariableView.set_item
        get_stored, set_stored = ArrayVariable.get_value, ArrayVariable.set_value

        def get_value(variable: ArrayVariable) -> np.ndarray:
            if (key := scope.key_of(variable)) in self._lent:
                return self._lent[key]
            if key is not None and _by_the_user() and (whole := self.whole(variable)) is not None:
                return whole
            if key in self.hidden:
                raise self.unreadable(key)
            self.frozen.update([key] if key is not None and not variable.read_only else [])
            return get_stored(variable)

        def set_value(variable: ArrayVariable, value: Any) -> None:
            if _by_the_user() and not variable.read_only:
                view = variable.get_addressable_value(variable.name, variable.owner)
                self.set(view, slice(None), value, {})
            else:
                guarded(set_stored)(variable, value)

        def get_item(view: Any, item: Any, level: int = 0, namespace: Any = None) -> Any:
            names = namespace or _names_around(level, view, item)
            return self.get(view, item, names)

        def set_item(
            view: Any, item: Any, value: Any, level: int = 0, namespace: Any = None
        ) -> None:
            self.set(view, item, value, namespace or _names_around(level, view, item, value))

        def guarded(change: Any) -> Any:
            def patched(variable: ArrayVariable, value: Any) -> None:
                if scope.key_of(variable) is not None:
                    raise Untraceable(
                        f"it replaces all of '{variable.name}', as connect and set_spikes do. Do "
                        "that before the run, or give the spikes as an input."
                    )
                change(variable, value)

            return patched

        ArrayVariable.get_value, VariableView.get_item = get_value, get_item
        VariableView.set_item, ArrayVariable.set_value = set_item, set_value
        DynamicArrayVariable.resize = guarded(DynamicArrayVariable.resize)

    def unreadable(self, key: int) -> Untraceable:
        if key in self.scope.records:
            return Untraceable(
                "it reads a monitor, whose record is a memory. Count spikes with 'n += 1' in the "
                "group's reset, and read that."
            )
        return Untraceable(
            f"it reads '{self.scope.label(key)}' in a way that cannot be traced. Read it as "
            "group.variable within the function."
        )

    @contextmanager
    def lending(self, key: int, array: np.ndarray) -> Iterator[None]:
        self._lent[key] = array
        try:
            yield
        finally:
            self._lent.pop(key, None)

    def whole(self, variable: ArrayVariable) -> Any:
        """What stands in for a variable's own array, if anything does."""

    def get(self, view: VariableView, item: Any, namespace: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def set(self, view: VariableView, item: Any, value: Any, namespace: Mapping[str, Any]) -> None:
        raise NotImplementedError


def _by_the_user() -> bool:
    return is_users(sys._getframe(2).f_globals.get("__name__"))


def _names_around(level: int, view: VariableView, *parts: Any) -> Mapping[str, Any]:
    """Only a string needs them, and they take long to gather."""
    needed = isinstance(view.variable, Subexpression) or any(isinstance(x, str) for x in parts)
    return get_local_namespace(level + 2) if needed else {}


class TracedViews(Views):
    """Variables read as stand-ins. ``current`` has the ids of those that this call has touched."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, TRACE.changing, TRACE.frozen)
        self.current: dict[Any, np.ndarray] = {}
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        NeuronGroup.spikes = property(lambda group: self._spikes(group))
        VariableView.__repr__ = VariableView.__str__ = lambda view: view.name

    def unreadable(self, key: int) -> Untraceable:
        self.reads.add(key)
        return super().unreadable(key)

    def untouched(self, key: Any) -> np.ndarray:
        values = self.scope.arrays[key]
        is_events = self.scope.variables[key].name == "_spikespace"
        return TRACE.graph.add("load", values[:-1] > 0 if is_events else values, detail=key)

    def _spikes(self, group: NeuronGroup) -> Any:
        (key,) = self.scope.keys_of([group.variables["_spikespace"]])
        self.reads.add(key)
        return np.flatnonzero(of_ids(self.untouched(key), bool))

    def _key(self, variable: Any) -> int | None:
        key = self.scope.key_of(variable)
        if key is None or (variable.read_only and key not in self.hidden):
            return None
        if key in self.scope.records:
            raise self.unreadable(key)
        if key not in self.current:
            self.current[key] = self.untouched(key)
        return key

    def whole(self, variable: ArrayVariable) -> Any:
        if (key := self._key(variable)) is None:
            return None
        self.reads.add(key)
        return of_ids(self.current[key], variable.dtype)

    def get(self, view: VariableView, item: Any, namespace: Mapping[str, Any]) -> Any:
        whole = isinstance(item, slice) and item == slice(None)
        if isinstance(view.variable, Subexpression):
            values = self._evaluated(view.variable.expr, view.variable.owner, namespace)
            if view.variable.scalar:
                return values
            places = view.indexing(slice(None), view.index_var)
            values = np.broadcast_to(traced(values), len(view.variable.owner))[places]
            return values if whole else values[self._place(view, item, namespace)]
        if isinstance(item, str) or holds_symbols(item := as_key(item)):
            return traced(self.get(view, slice(None), namespace))[
                self._place(view, item, namespace)
            ]
        if (key := self._key(view.variable)) is None:
            return self.get_for_real(view, item)
        self.reads.add(key)
        with self.lending(key, self.current[key]):
            return of_ids(view.get_with_index_array(item), view.variable.dtype)

    def set(self, view: VariableView, item: Any, value: Any, namespace: Mapping[str, Any]) -> None:
        if (key := self._key(view.variable)) is None or view.variable.read_only:
            raise Untraceable(f"it writes '{view.name}', which is read-only or not in the network.")
        if any(isinstance(each, str) for each in (item, value)) or holds_symbols(
            item := as_key(item)
        ):
            whole = traced(self.get(view, slice(None), namespace)).flatten()
            place = self._place(view, item, namespace)
            if isinstance(value, str):
                value = self._evaluated(value, view.group, namespace)
                value = np.broadcast_to(traced(value), whole.shape)[place]
            whole[place] = value
            item, value = slice(None), whole[0] if view.variable.scalar else whole
        self.writes.add(key)
        ids = traced(stored(value)).astype(view.variable.dtype).ids
        with self.lending(key, self.current[key]):
            view.set_with_index_array(item, ids.item() if view.variable.scalar else ids, False)

    def _place(self, view: VariableView, item: Any, namespace: Mapping[str, Any]) -> Any:
        is_mask = isinstance(item, Traced) and item.dtype == bool and item.ndim
        if is_mask and np.size(view.indexing(np.zeros(item.size, bool), view.index_var)):
            raise Untraceable(
                "Brian2 takes a mask of synapses for the indices 0 and 1. Index with "
                "np.flatnonzero(mask), or with a string."
            )
        if not isinstance(item, str):
            return item
        return np.broadcast_to(
            traced(self._evaluated(item, view.group, namespace)), len(view.group)
        )

    def _evaluated(self, code: str, group: Any, namespace: Mapping[str, Any]) -> Traced:
        """An expression in Brian2's language, for each element of a group."""
        known = group.resolve_all(get_identifiers(code) - {"True", "False"}, namespace)
        names: dict[str, Any] = {"logical_not": np.logical_not}
        for name, variable in known.items():
            if isinstance(variable, ArrayVariable | Subexpression):
                names[name] = self.get(group.state(name), slice(None), namespace)
            elif not isinstance(variable, Function):
                names[name] = concrete(variable.get_value())
            elif variable.auto_vectorise:
                names[name] = lambda *args: np.random.rand()  # for which the trace is given up
            elif hasattr(variable, "values"):  # a TimedArray
                names[name] = variable
            else:
                names[name] = _BY_NAME.get(name) or variable.pyfunc
        return eval(NumpyNodeRenderer().render_expr(code), {"__builtins__": {}}, names)


_BY_NAME = {"int": lambda value: traced(value).astype(int)}
