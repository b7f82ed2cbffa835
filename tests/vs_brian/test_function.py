"""``bl.function`` on Brian2's own targets. Brian2's built-in functions are the oracle."""

import pickle

import brian2 as b2
import numpy as np
import pytest
from brian2 import DimensionMismatchError, ms, mV, second, volt
from oracles import assert_close

import brainlearn as bl

EVERYTHING = (
    "exprel(x) + clip(x, -1, inf)*abs(x)**1.5 + sign(x) + int(3*x)/2 + x % 0.7 + x // -0.7"
    " + arctan(x) + log1p(x*x) + floor(x) + 1/2 + timestep(abs(x)*ms, 0.1*ms)"
    " + int(x > 0 and not x == 2 or x <= -2) - pi"
)


@pytest.mark.parametrize("simulator", ["numpy", "cython", "cpp_standalone"])
def test_function_equals_its_expression_on_every_target(simulator):
    inner = bl.function(EVERYTHING, x=1)
    namespace = {
        "f": bl.function("k*inner(v/mV)", v=volt, namespace={"inner": inner, "k": 2 * ms}),
        "positive": bl.function("x > 0", x=1),
        "again": bl.function("x > 0", x=1),
    }
    cells = b2.NeuronGroup(7, "x : 1\nours : second\ntheirs : second", namespace=namespace)
    cells.x = [-2.6, -1.1, 0, 0.33, 1, 2, 3.9]
    cells.run_regularly(
        "ours = f(x*mV) + int(positive(x))*int(again(x))*ms\n"
        f"theirs = 2*ms*({EVERYTHING}) + int(x > 0)*ms"
    )
    out = bl.simulate(b2.Network(cells), duration=0.1 * ms, simulator=simulator)[cells]
    assert out.theirs.all()
    assert_close(out.ours, out.theirs, 1e-12)


def test_function_takes_and_gives_quantities_and_survives_pickling():
    rate = pickle.loads(pickle.dumps(bl.function("v/(mV*tau)", v=volt, tau=second, result=b2.Hz)))
    assert np.allclose(rate([2, 4] * mV, 2 * ms) / b2.kHz, [1, 2])
    with pytest.raises(DimensionMismatchError, match="'tau'"):
        rate(2 * mV, 2 * mV)


@pytest.mark.parametrize(
    ("expression", "options", "error"),
    [
        ("v + 1", {}, DimensionMismatchError),
        ("2*v", {"result": second}, DimensionMismatchError),
        ("v*gain", {}, KeyError),
        ("v*rand()", {}, ValueError),
        ("v*k", {"namespace": {"k": np.ones(3)}}, TypeError),
        ("v*", {}, SyntaxError),
        ("v.dim", {}, (SyntaxError, KeyError)),
        ("[v, v]", {}, SyntaxError),
    ],
)
def test_bad_function_is_refused_when_defined(expression, options, error):
    with pytest.raises(error):
        bl.function(expression, v=volt, **options)
