"""Collect the abstract code of a network's objects, without changing any of them."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from brian2 import (
    BrianObject,
    BrianObjectException,
    CodeRunner,
    EventMonitor,
    Network,
    PoissonInput,
)
from brian2.codegen.generators.base import CodeGenerator
from brian2.codegen.statements import Statement
from brian2.codegen.translation import analyse_identifiers, make_statements
from brian2.core.clocks import check_dt
from brian2.core.magic import MagicNetwork
from brian2.core.network import _check_multiple_summed_updaters
from brian2.core.variables import ArrayVariable, Constant, Variable
from brian2.devices.device import RuntimeDevice
from brian2.equations.unitcheck import check_units_statements
from brian2.groups.group import Group
from brian2.parsing.expressions import parse_expression_dimensions
from brian2.units.fundamentalunits import Quantity, fail_for_dimension_mismatch

from brainlearn.brian.python import runs_python
from brainlearn.brian.rewrite import abstract_code, restated, step_functions
from brainlearn.errors import UnsupportedError

_MAGIC = "In a script with no Network, pass Network(collect()), or magic_network once it has run."


@dataclass(frozen=True)
class RunnerCode:
    """One code runner's statements, and what each name in them means.

    ``indices`` maps a name to ``_idx`` (the running element), ``0``, or the name of an index array.
    """

    runner: CodeRunner
    scalar: list[Statement]
    vector: list[Statement]
    variables: dict[str, Variable]
    indices: dict[str, str]


class Refusals:
    """Gathers everything that cannot be mirrored, so that one error lists it all."""

    def __init__(self) -> None:
        self.reasons: list[str] = []

    @contextmanager
    def about(self, obj: BrianObject) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            origin = obj._creation_stack.strip().splitlines()
            self.reasons.append("\n  ".join([f"- '{obj.name}': {error}", *origin]))

    def raise_any(self) -> None:
        if self.reasons:
            lines = ["this network cannot be mirrored exactly:", *self.reasons]
            raise UnsupportedError("\n".join(lines))


def ordinary_network(net: Network) -> Network:
    """``net`` itself or, for the magic network, an ordinary one with what it last collected."""
    if not isinstance(net, Network):
        raise TypeError(f"expected a brian2.Network, not {type(net).__name__}. {_MAGIC}")
    if not isinstance(net, MagicNetwork):
        return net
    gc.collect()
    # It lets go of its objects after each run, but they keep its id.
    alive = (reference() for reference in BrianObject.__instances__())
    ordinary = Network()
    ordinary.objects = set(net.objects) or {
        obj for obj in alive if getattr(obj, "_network", None) == net.id
    }
    ordinary._id, ordinary.t_, ordinary.schedule = net.id, net.t_, net.schedule
    return ordinary


def objects_of(net: Network) -> list[BrianObject]:
    """A network's objects in schedule order, after the checks that ``run`` would make."""
    net = ordinary_network(net)
    objects = net.sorted_objects
    if not objects:
        raise ValueError(f"the network is empty. {_MAGIC}")
    names = Counter(obj.name for obj in objects)
    if repeated := sorted(name for name, count in names.items() if count > 1):
        raise ValueError(
            f"the objects of a network need unique names, but these repeat: {repeated}"
        )
    for obj in objects:
        if obj._network not in (None, net.id):
            raise RuntimeError(f"'{obj.name}' has already been run in another network. {_MAGIC}")
        if isinstance(obj, EventMonitor) and "spikes" in obj.record_variables:
            raise UnsupportedError(
                f"'{obj.name}' records a variable called spikes, which is what results call its "
                "events. Record a subexpression instead, such as 'so_far = spikes : 1'."
            )
        if linked := _monitors_linked_to(obj, objects):
            raise UnsupportedError(
                f"'{obj.name}' has a variable that is linked to the monitor '{linked[0]}', which "
                "starts afresh in each call. Count spikes with 'n += 1' in the group's reset, and "
                "link to that."
            )
        if getattr(obj.clock, "_old_dt", None) is not None:
            check_dt(obj.clock.dt_, obj.clock._old_dt, net.t_)
        for variable in getattr(obj, "variables", {}).values():
            if not isinstance(getattr(variable, "device", None), RuntimeDevice | None):
                raise UnsupportedError(
                    f"'{obj.name}' was built on a standalone device, whose values cannot be read "
                    "before a run. Build the network without set_device; bl.simulate runs it on "
                    "a standalone simulator."
                )
    _check_multiple_summed_updaters(objects)
    net.check_dependencies()
    return objects


def _monitors_linked_to(obj: BrianObject, objects: list[BrianObject]) -> list[str]:
    links = [obj.variables.get(name) for name in getattr(obj, "_linked_variables", ())]
    return [
        monitor.name
        for monitor in (objects if links else ())
        if isinstance(monitor, EventMonitor)
        and any(link is monitor.variables[name] for link in links for name in ("count", "N"))
    ]


def read_codes(
    objects: list[BrianObject], namespace: Mapping[str, Any], refusals: Refusals
) -> list[RunnerCode]:
    codes = []
    for obj in objects:
        if not obj.active or runs_python(obj):
            continue
        with refusals.about(obj):
            _refuse_opaque(obj)
            with as_in_run(obj):
                if isinstance(obj, CodeRunner):
                    codes.append(_read(obj, namespace))
                elif isinstance(obj, Group):
                    obj.before_run(namespace)  # a group that runs no code only checks its units
    return codes


@contextmanager
def as_in_run(obj: BrianObject) -> Iterator[None]:
    """Report a fault in an object as ``run`` does, with the line that created the object."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        raise BrianObjectException("An error occurred when preparing an object.", obj) from error


def _refuse_opaque(obj: BrianObject) -> None:
    methods = getattr(obj, "method_choice", ())
    for method in methods if isinstance(methods, list | tuple) else [methods]:
        if "gsl" in (method if isinstance(method, str) else type(method).__name__).lower():
            raise UnsupportedError(
                f"method={method!r} integrates inside GSL. Choose a fixed-step one, such as 'rk4'."
            )


def written_statements(code: RunnerCode, namespace: Mapping[str, Any]) -> list[Statement]:
    """The statements that Brian2 itself runs. A runner's own may have been restated."""
    text = abstract_code(code.runner, namespace)
    scalar, vector = make_statements(text, code.variables, np.float64, optimise=False)
    return scalar + vector


def _read(runner: CodeRunner, namespace: Mapping[str, Any]) -> RunnerCode:
    written, text = restated(runner, namespace)
    group, own = runner.group, getattr(runner, "variables", None)
    added = {**(own or {}), **step_functions(text)}
    scope = {**group.variables, **added}
    indices = group.variables.indices.copy()
    indices.update(own.indices if own else {})
    used = set(runner.needed_variables)
    for each in {written, text}:
        used = used.union(*analyse_identifiers(each, scope, recursive=True)[1:])
    names = sorted(used)
    found = group.resolve_all(names, namespace, user_identifiers=set(), additional_variables=added)
    _add_guards(found, indices)
    if runner.check_units:
        try:
            check_units_statements(written, found)
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"error in the code '{written.strip()}': {error}") from error
    if isinstance(runner, PoissonInput) and runner._group.dt_ != runner._stored_dt:
        raise NotImplementedError("the dt of a PoissonInput's target must not change")
    if runner.template == "summed_variable":
        unit = Quantity(1, dim=parse_expression_dimensions(runner.expression.code, found))
        message = f"'{runner.target_varname}' and '{runner.expression}' have different units."
        fail_for_dimension_mismatch(runner.target_var, unit, message)
    scalar, vector = make_statements(text, found, np.float64, optimise=False)
    code = RunnerCode(runner, scalar, vector, {**scope, **found}, indices)
    _check_writes(code)
    return code


def _add_guards(variables: dict[str, Variable], indices: dict[str, str]) -> None:
    """Name the flag that guards refractory variables, as Brian2 does.

    A runner has one such flag. Among two groups' refractory variables, the last by name decides.
    """
    used = set(variables)
    for name, variable in list(variables.items()):
        if (guard := getattr(variable, "conditional_write", None)) is not None:
            indices[guard.name] = indices[name]
            if guard.name not in used:
                variables[guard.name] = guard


def _check_writes(code: RunnerCode) -> None:
    statements = [*code.scalar, *code.vector]
    generator = SimpleNamespace(
        variables=code.variables,
        variable_indices=code.indices,
        allows_scalar_write=code.runner.template == "stateupdate",
    )
    CodeGenerator.array_read_write(generator, statements)  # Brian2's rules for shared variables
    for statement in statements:
        variable = code.variables.get(statement.var)
        if isinstance(variable, ArrayVariable | Constant) and variable.read_only:
            raise UnsupportedError(
                f"Brian2's own targets disagree on '{statement.var} {statement.op} "
                f"{statement.expr}', since '{statement.var}' is read-only. Assign to a variable of "
                "the model instead."
            )
