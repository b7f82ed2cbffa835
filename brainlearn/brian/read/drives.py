"""The rate and the weight of a PoissonInput, which Brian2 writes into its code, as variables."""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np
from brian2 import BinomialFunction, Hz, PoissonInput, Quantity
from brian2.codegen.statements import Statement
from brian2.core.namespace import DEFAULT_UNITS
from brian2.core.variables import ArrayVariable, Variables
from brian2.units.fundamentalunits import get_unit

from brainlearn.brian.read.runners import RunnerCode
from brainlearn.gradients import zero_with_slope
from brainlearn.ir import Expr, Name, apply, as_expr, convert, formula

# Brian2 draws from a Gaussian once both outcomes are expected more often than this.
GAUSSIAN = "(n*p > 5) and (n*(1 - p) > 5)"
_MOST_OF_THE_RARER = 26  # with a mean of 5, more is rarer than the finest step of a draw


def drive_variables(drive: PoissonInput) -> dict[str, ArrayVariable]:
    """A weight that is an expression has none."""
    values = {"rate": (float(drive.rate), Hz.dim)}
    if not isinstance(drive.weight, str) and np.ndim(drive.weight) == 0:
        # Its code has the weight as it prints, to about eight digits.
        text = drive.abstract_code.partition("()*")[2]
        weight = eval(text, {"np": np, **DEFAULT_UNITS})
        values["weight"] = float(weight), drive.group.variables[drive.target_var].dim
    variables = Variables(drive)
    for name, (value, dim) in values.items():
        variables.add_array(name, 1, dim, values=value, dtype=float, constant=True, scalar=True)
    return dict(variables)


def _draw_of(drive: PoissonInput) -> str:
    return next(
        name for name, each in drive.variables.items() if isinstance(each, BinomialFunction)
    )


def with_variable_drive(
    code: RunnerCode, variables: dict[Name, ArrayVariable], chosen: Container[Name]
) -> RunnerCode:
    """The code with those of the two that are ``chosen`` as variables. A draw then takes its p."""
    drive = code.runner
    names = (Name(drive.name, each) for each in ("rate", "weight"))
    own = {f"_drive_{name.variable}": variables[name] for name in names if name in chosen}
    if not isinstance(drive, PoissonInput) or not own:
        return code
    *others, last = code.vector
    weight = "_drive_weight" if "_drive_weight" in own else str(last.expr).partition("*")[2]
    chance = f"_drive_rate*{float(drive.clock.dt_)!r}" * ("_drive_rate" in own)
    added = Statement(last.var, last.op, f"{_draw_of(drive)}({chance})*{weight}", "", last.dtype)
    indices = code.indices.copy()
    indices.update(dict.fromkeys(own, "0"))
    return replace(code, vector=[*others, added], variables=code.variables | own, indices=indices)


def binomial_with_chance(n: int, chance: Expr, uniform: Expr, normal: Expr) -> Expr:
    """A count is differentiated as its mean is."""
    p = apply("clip", chance, 0, 1)
    fixed = apply("detached", p)
    flipped = apply("gt", fixed, 0.5)
    rarer = apply("where", flipped, -fixed + 1, fixed)
    draw, total, count = apply("where", flipped, -uniform + 1, uniform), as_expr(0.0), as_expr(0)
    for k in range(min(n, _MOST_OF_THE_RARER)):
        total += formula(f"p**{k}*(1 - p)**{n - k}", {"p": rarer}) * float(math.comb(n, k))
        count += apply("gt", draw, total)
    exact = apply("where", flipped, -count + n, count) + zero_with_slope(n, p)
    gaussian = formula("n*p + sqrt(n*p*(1 - p))*z", {"n": n, "p": p, "z": normal})
    condition = formula(GAUSSIAN, {"n": n, "p": fixed})
    return apply("where", condition, gaussian, convert(exact, gaussian.dtype))


def set_drive(drive: PoissonInput, name: str, value: float) -> None:
    if name == "rate":
        drive._rate, draw = value * Hz, _draw_of(drive)
        drive.variables._variables[draw] = BinomialFunction(
            drive.N, value * drive.clock.dt_, name=draw
        )
        return
    dim = drive.group.variables[drive.target_var].dim
    drive._weight = Quantity(value, dim=dim)
    unit = "" if dim.is_dimensionless else f" * ({get_unit(dim)!r})"
    drive.abstract_code = f"{drive.target_var} += {_draw_of(drive)}()*{value!r}{unit}"
