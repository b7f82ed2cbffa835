"""Evaluate a Program's expressions as linear forms, or say why one is not linear."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from brainlearn.errors import UnsupportedError
from brainlearn.exchange.forms import Form, Signal
from brainlearn.ir import (
    CALL_START,
    Array,
    DType,
    Expr,
    Input,
    InputKind,
    Kind,
    Program,
    Role,
    Varies,
    initial_values,
    loads,
    row_count,
    walk,
)

# The steps at which a TimedArray is seen to be read at the present time.
_TRIED_STEPS = (0, 1, 2, 3, 10, 101, 1009, 100_003)


def is_known(node: Expr) -> bool:
    return not node.varies & (Varies.TIME | Varies.TRIAL)


def variable_names(roots: Iterable[Expr]) -> str:
    arrays = (load.array for load in loads(roots) if load.array.role in (Role.STATE, Role.TRIAL))
    names = {repr(array.name.variable) for array in arrays if array.name.kind is Kind.VARIABLE}
    return " and ".join(sorted(names)) or "spikes"


class Linearity:
    """``state`` gives the present value of an array. ``inputs`` has a signal for each input."""

    def __init__(self, program: Program, dt: float, state: Callable[[Array], Form]) -> None:
        self._program, self._dt, self._state = program, dt, state
        self._constants = initial_values(program)
        self.inputs = {given: _signal_of(given) for given in program.inputs}

    def known(self, node: Expr, size: int) -> np.ndarray:
        if not is_known(node):
            raise UnsupportedError(f"is at a place that depends on {variable_names([node])}")
        return self._constants.evaluate(node, size)[0].expand(size).numpy()

    def __call__(self, root: Expr, size: int, given: Mapping[Expr, Form] | None = None) -> Form:
        forms = dict(given or {})
        if any(node.op == "mix" for node in walk([root])):
            raise UnsupportedError("draws random numbers, and NIR has no noise")
        for node in walk([root], stop=lambda node: is_known(node) or node.op == "load"):
            if node in forms:
                continue
            if is_known(node):
                forms[node] = Form.constant(self.known(node, size))
            elif node.op == "load":
                forms[node] = self._load(node, size)
            else:
                forms[node] = _applied(node, [forms[arg] for arg in node.args])
        return forms[root]

    def _load(self, load: Expr, size: int) -> Form:
        if load.array.role is Role.TICK:
            raise UnsupportedError(
                "depends on the time. Give it as a TimedArray, which is an input"
            )
        if load.array.role is Role.STATE:
            return self._state(load.array).at(self.known(load.index, size))
        value = Form.constant(self._program.values[load.array.name])
        for given, signal in self.inputs.items():
            if load.array.name not in given.selection.arrays:
                continue
            if given.kind is InputKind.TIMED:
                return Form.of(signal).at(self._columns(load, size, given))
            value = assigned(value, np.arange(signal.size) + given.selection.start, Form.of(signal))
        return value.at(self.known(load.index, size))

    def _columns(self, load: Expr, size: int, given: Input) -> np.ndarray:
        """The columns of a TimedArray that the elements read, in the row for the present time."""
        width, steps_in_row = self.inputs[given].size, (given.dt or self._dt) / self._dt
        edges = (max(round(steps_in_row) - 1, 0), round(steps_in_row))
        rows = 2**31 // width - 1
        values = {CALL_START.name: 0.0, row_count(load.array.name).name: rows}
        steady = all(each.array.role is not Role.STATE for each in loads([load.index]))
        for step in (each for each in (*_TRIED_STEPS, *edges) if each < rows * steps_in_row):
            for clock in self._program.clocks:
                values[clock.read("step").array.name] = step
                values[clock.read("t").array.name] = step * self._dt
            stored = self._program.values | {k: np.array([v]) for k, v in values.items()}
            index = initial_values(replace(self._program, values=stored)).evaluate(load.index, size)
            row, column = np.divmod(index[0].expand(size).numpy(), width)
            if not step:
                columns = column
            # Brian2 rounds the time by up to a sixteenth of a step.
            rounded = [int((step + shift) / steps_in_row) for shift in (1e-6, 1 / 15)]
            present = rounded[0] <= row.min() and row.max() <= rounded[1]
            if not (steady and present and np.array_equal(column, columns)):
                raise UnsupportedError(
                    f"reads '{load.array.name.variable}' at another time than t, or in changing "
                    "columns"
                )
        return columns


def assigned(old: Form, places: np.ndarray, new: Form) -> Form:
    return old * ~np.isin(np.arange(old.size), places) + new.added_to(places, old.size)


def _signal_of(given: Input) -> Signal:
    name, size = given.selection.name, int(np.prod(given.row_shape))
    if given.kind is InputKind.SPIKES:
        return Signal(name.variable, size)
    return Signal(name.owner, size, name.variable)


def _applied(node: Expr, args: list[Form]) -> Form:
    first, last = args[0], args[-1]
    match node.op:
        case "add":
            return first + last
        case "sub":
            return first - last
        case "neg":
            return first * -1
        case "convert" if node.dtype.differentiable:
            return first
        case "mul" if first.is_constant:
            return last * first.bias()
        case "mul" if last.is_constant:
            return first * last.bias()
        case "div" if last.is_constant:
            return first * (1 / last.bias())
        case "where" | "gate" if first.is_constant:
            return args[1] * (first.bias() != 0) + last * (first.bias() == 0)
        case "where" | "gate" if node.args[0].dtype is DType.EVENT:
            if (change := args[1] - last).is_constant:
                return last + first * change.bias()
            raise UnsupportedError(
                f"changes at a spike by an amount that depends on {variable_names(node.args[1:])}. "
                "In NIR a spike only adds a fixed weight, and resets its own neuron's voltage"
            )
    raise UnsupportedError(
        f"is not linear in {variable_names(node.args)}. NIR has only linear neurons, driven by "
        "currents and not by conductances"
    )
