"""Hand-written programs: what the verifier refuses, and what the back ends make of the rest."""

import numpy as np
import pytest
import torch
from scipy.stats import poisson

from brainlearn.backends import Call, make_backend
from brainlearn.ir.clocks import Clock, Schedule
from brainlearn.ir.constants import Constants
from brainlearn.ir.expr import ELEMENT, Array, DType, Role, apply, derived
from brainlearn.ir.names import Name
from brainlearn.ir.operators.random import poisson_quantile
from brainlearn.ir.program import Action, Operation, Program, Store
from brainlearn.ir.verifier import InvalidProgram, verify

V = Array(Name("cells", "v"), 5, DType.REAL, Role.STATE)
FLAG = Array(Name("cells", "flag"), 5, DType.BOOL, Role.STATE)
W = Array(Name("cells", "w"), 5, DType.REAL, Role.SHARED)
K = Array(Name("cells", "k"), 5, DType.INT, Role.STATE)
NEXT = Array(Name("cells", "next"), 4, DType.INT, Role.SHARED)
CLOCK = Clock("clock", 1.0)
OWN = V.at(ELEMENT)


def program(*stores, size=4, following=(1, 2, 3, 4), **options):
    values = {each.name: np.ones(5) for each in (V, FLAG, W, K)} | {NEXT.name: np.array(following)}
    operation = Operation(Action.STATEMENTS, "cells", size, stores, **options)
    return Program((operation,), (CLOCK,), 0.0, values, {}, {})


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (program(Store(V, ELEMENT, apply("exp", OWN, OWN))), "exp takes 1 argument, not 2"),
        (program(Store(V, ELEMENT, apply("sort_order", K.at(0)))), "whole arrays"),
        (program(Store(V, OWN, OWN)), "no integer"),
        (program(Store(V, ELEMENT, OWN), when=FLAG.at(0)), "no condition on the clocks"),
        (program(Store(V, ELEMENT, OWN), event=FLAG.at(0)), "no load of events"),
        (program(Store(W, ELEMENT, OWN)), "is constant"),
        (program(Store(FLAG, ELEMENT, OWN, adds=True)), "holds flags"),
        (program(Store(V, ELEMENT, OWN), size=6), "has 5 values, and is indexed from 0 to 5"),
        (program(Store(V, ELEMENT, W.at(ELEMENT - 1))), "from -1 to 2"),
        (program(Store(V, NEXT.at(ELEMENT), OWN), following=(1, 2, 3, 5)), "from 1 to 5"),
        (program(Store(V, ELEMENT, W.at(K.at(ELEMENT)))), "cells.w has 5 values"),
        (program(Store(V, ELEMENT, W.at(apply("int", apply("clip", OWN, 0.0, 4.0))))), "cells.w"),
        (program(Store(V, ELEMENT, derived(Name("", "c"), OWN, 4).at(0))), "values that change"),
        (program(Store(V, ELEMENT, V.at(ELEMENT + 1))), "not serial"),
        (program(Store(V, NEXT.at(ELEMENT), OWN, adds=True)), "not serial"),
    ],
)
def test_a_broken_invariant_is_named(faulty, message):
    with pytest.raises(InvalidProgram, match=message):
        verify(faulty)


def run(program, backend):
    cpu = torch.device("cpu")
    constants = Constants(program.values, torch.float64, cpu)
    read = constants.reader({})
    start = {array.name: read(array) for array in program.state}
    call = Call(1, Schedule((CLOCK,), 0, 1), read, start, {}, torch.float64, cpu)
    return (
        make_backend(backend, program, constants, frozenset()).run(call).final[V.name][0].tolist()
    )


def test_no_back_end_starts_on_an_index_out_of_range(backend):
    with pytest.raises(InvalidProgram, match="indexed from"):
        run(program(Store(V, NEXT.at(ELEMENT), OWN), following=(1, 2, 3, 10**9)), backend)


@pytest.mark.parametrize("following", [(1, 2, 3, 4), (4, 0, 1, 2), (2, 2, 0, 2), (3, 0, 3, 1)])
def test_a_serial_operation_runs_one_element_after_another(following, backend):
    expected = [1] * 5
    for own, other in enumerate(following):
        expected[other] += expected[own]
    target = NEXT.at(ELEMENT)
    assert (
        run(program(Store(V, target, V.at(target) + OWN), following=following), backend) == expected
    )


def test_printing_shows_every_store():
    weight = W.at(ELEMENT)
    stores = (Store(V, NEXT.at(ELEMENT), each, adds=True) for each in (weight, weight * 2))
    assert str(program(*stores)).splitlines() == [
        "statements of cells: for 4 elements",
        "    cells.v[cells.next[element]] += cells.w[element]",
        "    cells.v[cells.next[element]] += mul(cells.w[element], 2)",
    ]


def test_the_poisson_quantile_is_scipys():
    chances, means = np.random.rand(300, 1), np.array([1e-3, 0.7, 5, 63, 65, 900, 40_000])
    found = poisson_quantile(torch.tensor(chances), torch.tensor(means))
    assert (found.numpy() == poisson.ppf(chances, means)).all()
