"""Pathways whose result depends on the order of events, as Brian2's compiled targets have it."""

import brian2 as b2
import pytest
import torch
from brian2 import ms
from oracles import assert_close, assert_same_gradients

import brainlearn as bl

PATHWAYS = [
    "v = 0.5*w",
    "x_post = v_pre",
    "v += w*(1.2 - v)",
    "v += 0.1*w; x += 0.01*v",
    "v_post += 0.1*w*v_pre",
    "v_post += 0.1*w; v_pre -= 0.03*w*x_post",
    "v_post += 0.1*w; v += 0.05*w",
    "v += 0.1*w; w = 0.9*w + 0.1*v_post",
    "v += 0.05*w*twice",
    "v += 0.2*w; v *= 0.9",
    "x_post = w; x_pre = 0.3*v_post + w",
]
WIRINGS = ["True", "j == i + 1", "(i + j) % 3 == 0"]


def wired(on_pre, where, name):
    cells = b2.NeuronGroup(
        9, "dv/dt = (2 + x - v)/(3*ms) : 1\nx : 1\ntwice = 2*v : 1", "euler",
        threshold="v > 1", reset="v = 0", name=f"cells_{name}", dt=0.5 * ms,
    )  # fmt: skip
    links = b2.Synapses(cells, cells, "w : 1", on_pre=on_pre, name=f"links_{name}", dt=0.5 * ms)
    links.connect(where)
    cells.v, links.w = "rand()", "0.3*rand()"
    links.delay = "(i % 2)*ms" if "%" in where else 0 * ms
    return cells, links


@pytest.fixture
def net():
    kinds = [(code, WIRINGS[k % 3]) for k, code in enumerate(PATHWAYS)]
    kinds += [(PATHWAYS[4], WIRINGS[k]) for k in (0, 2)] + [
        (PATHWAYS[5], "True"),
        (PATHWAYS[10], "True"),
    ]
    return b2.Network([wired(*kind, number) for number, kind in enumerate(kinds)])


def test_values_are_those_of_cpp_standalone(net):
    options = {"namespace": {}, "dtype": torch.float64}
    report = bl.compare(bl.mirror(net, backend="cpp", **options), net, duration=10 * ms)
    assert report.matches and report.spikes_compared > 400, report
    out = bl.mirror(net, backend="torch", **options)(duration=10 * ms)
    for name, member in out.members.items():
        for variable in member.variables:
            expected = getattr(report.results["cpp_standalone"][name], variable)
            assert_close(getattr(out[name], variable), expected, what=f"{name}.{variable}")


def test_gradients_are_the_interpreters(net):
    train = [f"{obj.name}.w" for obj in net.objects if isinstance(obj, b2.Synapses)]
    assert_same_gradients(
        net, [each for each in train if each != "links_1.w"], call={"duration": 6 * ms}
    )


@pytest.mark.parametrize("on_pre", ["v += 0.1*w; w = v_post", "w = a; a += 1"])
def test_compare_names_the_numpy_target_as_the_cause(on_pre):
    cells = b2.NeuronGroup(2, "dv/dt = 1/ms : 1", threshold="v > 1", reset="v = 0", dt=0.5 * ms)
    links = b2.Synapses(cells, cells, "w : 1\na : 1", on_pre=on_pre, dt=0.5 * ms)
    links.connect(j="i")
    links.w = 0.3
    net = b2.Network(cells, links)
    model = bl.mirror(net, dtype=torch.float64, backend="torch")
    report = bl.compare(model, net, duration=10 * ms, simulators="numpy")
    assert (
        not report
        and "numpy target differs" in str(report)
        and links.name in report.numpy_faults[0]
    )


def test_a_groups_own_code_that_depends_on_order_is_refused_with_advice_that_works():
    def chain(copied):
        cells = b2.NeuronGroup(4, "dv/dt = (left - v)/ms : 1\nleft : 1 (linked)\nold : 1", "euler")
        cells.left = b2.linked_var(cells, "old" if copied else "v", index=[3, 0, 1, 2])
        cells.v = "i"
        cells.run_regularly("old = v")
        return b2.Network(cells)

    with pytest.raises(bl.UnsupportedError, match="disagree.*run_regularly"):
        bl.mirror(chain(False))
    net = chain(True)
    assert bl.compare(bl.mirror(net, backend="torch"), net, duration=ms, simulators="numpy")
