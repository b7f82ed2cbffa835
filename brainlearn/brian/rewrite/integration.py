"""Restate Brian2's integration steps where its own formulas would divide zero by zero.

Each step stays the same function of the state. It differs from Brian2's by rounding, and by giving
the limit at a removable singularity.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import networkx
import sympy
from brian2 import CodeRunner, Equations, Expression, Group
from brian2.core.functions import DEFAULT_FUNCTIONS
from brian2.core.namespace import DEFAULT_UNITS
from brian2.core.variables import Subexpression, Variable
from brian2.equations.equations import DIFFERENTIAL_EQUATION, SingleEquation
from brian2.parsing.sympytools import str_to_sympy, sympy_to_str
from brian2.stateupdaters.base import StateUpdateMethod, UnsupportedEquationsException
from brian2.stateupdaters.exact import LinearStateUpdater, get_linear_system, linear
from brian2.stateupdaters.exponential_euler import ExponentialEulerStateUpdater
from brian2.utils.stringtools import get_identifiers, word_substitute

from brainlearn.brian.rewrite.algebra import quick_algebra
from brainlearn.brian.rewrite.divided_differences import ExpDifference
from brainlearn.brian.rewrite.quotients import inlined, without_poles
from brainlearn.brian.rewrite.stages import has_plain_stages, staged

_DIFFERENCE = "_exp_difference_"
# Sympy takes exprel(x + 4.0) apart into the very quotient that it stands for, unless it is renamed.
_HIDDEN = "_hidden_exprel"


def step_functions(code: str) -> dict[str, ExpDifference]:
    """The functions of our own that a restated step calls."""
    names = (name for name in get_identifiers(code) if name.startswith(_DIFFERENCE))
    return {name: ExpDifference(int(name.removeprefix(_DIFFERENCE))) for name in names}


def abstract_code(runner: CodeRunner, namespace: Mapping[str, Any], step: str | None = None) -> str:
    """Brian2's code for a runner, which is left as it was. ``step`` stands in for its method's."""
    names = "abstract_code", "user_code", *["method_choice"] * (step is not None)
    saved = {name: getattr(runner, name) for name in names}
    try:
        if step is not None:
            runner.method_choice = lambda *args, **options: step
        runner.update_abstract_code(run_namespace=namespace)
        return runner.abstract_code
    finally:
        for name, value in saved.items():
            setattr(runner, name, value)


@quick_algebra()
def restated(runner: CodeRunner, namespace: Mapping[str, Any]) -> tuple[str, str]:
    """A runner's abstract code as it is written, and with its integration step restated."""
    if steps := _in_stages(runner, namespace):
        written = abstract_code(runner, namespace, steps[0])
        return written, written.removesuffix(steps[0]) + steps[1]
    written = abstract_code(runner, namespace)
    return written, _restated(runner, written, namespace)


def _variables_of(group: Group, namespace: Mapping[str, Any]) -> dict[str, Variable]:
    names = group.equations.names | group.equations.identifiers | {"dt"}
    return group.resolve_all(names, namespace, user_identifiers=set())


def _in_stages(runner: CodeRunner, namespace: Mapping[str, Any]) -> tuple[str, str] | None:
    """Both forms of a Runge-Kutta step that must be restated, and so need not round as Brian2's."""
    method = getattr(runner, "method_choice", None)
    method = (
        StateUpdateMethod.stateupdaters.get(method.lower()) if isinstance(method, str) else method
    )
    if (
        not has_plain_stages(method)
        or getattr(runner, "method_options", True)  # a cable's runner has none, and no stages
        or runner.group.equations.is_stochastic
    ):
        return None
    equations, variables = runner.group.equations, _variables_of(runner.group, namespace)
    names = sorted(equations.diff_eq_names)
    written = {name: inlined(equations[name].expr.code, variables) for name in names}
    if any(
        isinstance(variables.get(name), Subexpression)
        for name in get_identifiers(" ".join(written.values()))
    ):
        return None
    safe = {name: without_poles(text, variables) for name, text in written.items()}
    if "exprel" not in get_identifiers(" ".join(safe.values())):
        return None
    return staged(method, written), staged(method, safe)


def _restated(runner: CodeRunner, code: str, namespace: Mapping[str, Any]) -> str:
    group = runner.group
    if runner.template == "synapses" and group.event_driven is not None:
        theirs = linear(group.event_driven, group.variables)
        ours = _exact(theirs, group.event_driven, group.variables)
        theirs, ours = (re.sub(r"\bdt\b", "(t - lastupdate)", step) for step in (theirs, ours))
        assert code.startswith(theirs)
        return ours + code.removeprefix(theirs)
    if not hasattr(runner, "method_options") or not group.equations.diff_eq_names:
        return code
    equations, variables = group.equations, _variables_of(group, namespace)
    method, options, theirs = _chosen_method(runner, variables)
    if isinstance(method, ExponentialEulerStateUpdater):
        ours = _exponential_euler(theirs, equations, variables)
    else:
        safe, ours = _without_poles(equations, variables), theirs
        if safe is not equations:
            variables |= {_HIDDEN: DEFAULT_FUNCTIONS["exprel"]}
            ours = StateUpdateMethod.apply_stateupdater(safe, variables, method, options)
        if isinstance(method, LinearStateUpdater):
            ours = _exact(ours, safe, variables)
    assert code.endswith(theirs)
    return code.removesuffix(theirs) + word_substitute(ours, {_HIDDEN: "exprel"})


def _chosen_method(runner: CodeRunner, variables: Mapping[str, Variable]) -> tuple[Any, Any, str]:
    """The method that Brian2 settles on, its options, and its code, which Brian2 has cached."""
    choice = runner.method_choice
    single = isinstance(choice, str) or callable(choice)
    options = runner.method_options if single else None
    for method in [choice] if single else choice:
        with suppress(UnsupportedEquationsException):
            code = StateUpdateMethod.apply_stateupdater(
                runner.group.equations, variables, method, options, group_name=runner.group.name
            )
            named = isinstance(method, str)
            return (
                StateUpdateMethod.stateupdaters[method.lower()] if named else method,
                options,
                code,
            )
    raise AssertionError("Brian2 has already found a method for these equations")


def _without_poles(equations: Equations, variables: Mapping[str, Variable]) -> Equations:
    """A copy with exprel for its quotients, before sympy's rearranging makes them hard to find."""
    safe = {name: _safe_text(equations, name, variables) for name in equations.diff_eq_names}
    if not any(_HIDDEN in text for text in safe.values()):
        return equations
    return Equations(
        [
            SingleEquation(DIFFERENTIAL_EQUATION, name, each.dim, expr=Expression(safe[name]))
            if name in safe
            else each
            for name, each in equations.items()
        ]
    )


def _safe_text(
    equations: Equations, name: str, variables: Mapping[str, Variable], spared: str | None = None
) -> str:
    text = without_poles(inlined(equations[name].expr.code, variables), variables, spared)
    return word_substitute(text, {"exprel": _HIDDEN})


def _with_updates(code: str, updates: Mapping[str, str]) -> str:
    """``code``, with other formulas for the next values of some variables."""
    replaced = {f"{prefix}{name}" for name in updates for prefix in ("_", "_BA_")}
    kept = [line for line in code.splitlines() if line.partition(" = ")[0] not in replaced]
    return "\n".join([*(f"_{name} = {update}" for name, update in updates.items()), *kept])


def _exponential_euler(code: str, equations: Equations, variables: Mapping[str, Variable]) -> str:
    """For dx/dt = f = a*x + b, the step x + f*dt*exprel(a*dt), which does not divide by a."""
    updates = {}
    for name in sorted(equations.diff_eq_names):
        # A variable that moved into exprel would leave Brian2's linear coefficient.
        text = _safe_text(equations, name, variables, spared=name)
        change, symbol = str_to_sympy(text, variables), sympy.Symbol(name, real=True)
        # Brian2 takes any call of a function for a coefficient, whatever its arguments.
        hidden = {call: sympy.Dummy(real=True) for call in change.atoms(sympy.Function)}
        plain = change.xreplace(hidden)
        slope = plain.diff(symbol)
        if slope.has(symbol) or any(call.has(symbol) and _falls_apart(call) for call in hidden):
            continue
        rate = sympy_to_str(slope.xreplace({dummy: call for call, dummy in hidden.items()}))
        if plain.xreplace({symbol: sympy.Integer(0)}) == 0:
            updates[name] = f"{name}*exp(({rate})*dt)"
        else:
            updates[name] = f"{name} + ({sympy_to_str(change)})*(dt*exprel(({rate})*dt))"
    return _with_updates(code, updates)


def _falls_apart(call: sympy.Expr) -> bool:
    """Whether Brian2 sees a quotient, and perhaps another coefficient, in this call of exprel."""
    return type(call).__name__ == _HIDDEN and sympy.exp.eval(call.args[0].expand()) is not None


def _exact(code: str, equations: Equations, variables: Mapping[str, Variable]) -> str:
    """Solve chains of linear equations with no division by a rate, or by the gap between two.

    A source reaches a variable along each path of couplings, with the product of those couplings
    times the divided difference of exp over the rates on the way.
    """
    names, matrix, drives = get_linear_system(equations, variables)
    places = range(len(names))
    graph = networkx.DiGraph((a, b) for a in places for b in places if a != b and matrix[b, a] != 0)
    graph.add_nodes_from(places)

    def per_step(target: int, source: int) -> str:
        return f"({sympy_to_str(matrix[target, source])})*dt"

    def gain(source: int, target: int, *first: str) -> str:
        terms = []
        for path in _paths(graph, source, target):
            rates = [*first, *(per_step(place, place) for place in path)]
            couplings = map(per_step, path[1:], path)
            terms.append("*".join([*couplings, f"{_DIFFERENCE}{len(rates)}({', '.join(rates)})"]))
        return " + ".join(terms)

    updates = {}
    for target, name in enumerate(names):
        sources = sorted(networkx.ancestors(graph, target) | {target})
        if not networkx.is_directed_acyclic_graph(graph.subgraph(sources)):
            continue
        if len(sources) == 1 and (drives[target] == 0 or _never_zero(matrix[target, target])):
            continue
        terms = [f"({gain(source, target)})*{names[source]}" for source in sources]
        terms += [
            f"dt*({gain(source, target, '0')})*({sympy_to_str(drives[source])})"
            for source in sources
            if drives[source] != 0
        ]
        updates[name] = " + ".join(terms)
    return _with_updates(code, updates)


def _paths(graph: networkx.DiGraph, source: int, target: int) -> Iterator[list[int]]:
    return (
        iter([[target]]) if source == target else networkx.all_simple_paths(graph, source, target)
    )


def _never_zero(rate: sympy.Expr) -> bool:
    """Whether a rate is like -1/tau. A refractory variable is not written, so that factor aside."""
    names = {symbol.name for symbol in sympy.numer(rate).free_symbols}
    return not rate.is_Add and all(name in DEFAULT_UNITS for name in names - {"not_refractory"})
