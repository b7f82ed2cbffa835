"""Optimisations, whose loss would change no value. The counts follow from the networks by hand."""

import os
import subprocess
import sys
from pathlib import Path

import brian2 as b2
import pytest
import torch
from networks import NETWORKS, connect, generator, lif, watched

import brainlearn as bl
from brainlearn.backends.cpu.source import cpp_source
from brainlearn.backends.kernels import Names
from brainlearn.ir.constants import Constants
from brainlearn.ir.expr import DType, Role, loads, walk
from brainlearn.ir.program import Action
from brainlearn.lowering.loops.kinds import Loop, Product
from brainlearn.lowering.pipeline import Planner, prepare


def plan_of(net, train):
    model = bl.mirror(net, train=train, namespace={})
    bounds = {
        name: (each.low, each.high) for each in model.trained for name in each.selection.arrays
    }
    program = prepare(model.program, single_precision=True, bounds=bounds)
    constants = Constants(program.values, torch.float32, torch.device("cpu"))
    planner = Planner(program, constants, frozenset(bounds))
    moved = (each for each in planner.arrays if constants.origins(each) & bounds.keys())
    return planner.plan(each for each in moved if each.role is Role.SHARED)


def two_layers(p=1.0):
    source, first, second = generator(40), lif(64), lif(48)
    links = connect(source, first), connect(first, second, p=p)
    return watched(source, first, second, *links), [link.w for link in links]


def of_action(kernel, action):
    return [loop for loop in kernel.tick if loop.action is action]


def test_update_threshold_and_monitor_are_one_loop():
    (loop,) = plan_of(watched(lif(9)), []).forward.tick
    assert {store.array.name.variable for store in loop.stores} == {"v", "spike", "count", "spikes"}


def test_coefficients_leave_the_loop():
    (loop,) = plan_of(watched(lif(9, method="exact")), []).forward.tick
    assert not {node.op for node in walk(store.value for store in loop.stores)} & {"exp", "div"}


@pytest.mark.parametrize(("p", "dense"), [(1, True), (0.3, True), (0.02, False)])
def test_a_fairly_dense_pathway_runs_by_rows(p, dense):
    pathways = of_action(plan_of(*two_layers(p)).forward, Action.PATHWAY)
    (loop,) = (each for each in pathways if len(each.stores[0].array) == 48)
    assert loop.event is not None and (loop.starts is None) == dense
    assert bool(loads([loop.stores[0].index])) != dense  # whether it looks its targets up


def test_only_spikes_that_pass_gradient_on_cost_a_product():
    backward = plan_of(*two_layers()).backward
    (product,) = (loop for loop in backward.tick if isinstance(loop, Product))
    assert (product.output.size, product.input.size) == (64, 48)
    loops = (each for each in of_action(backward, Action.PATHWAY) if isinstance(each, Loop))
    assert all(loop.event is not None or loop.rows == 1 for loop in loops)


def test_the_tape_holds_two_numbers_for_each_neuron_and_none_for_a_synapse():
    tape = plan_of(*two_layers()).tape
    assert sum(len(each) for each in tape if each.dtype is DType.REAL) <= 2 * (64 + 48)
    assert all(each.dtype in (DType.REAL, DType.EVENT, DType.BOOL) for each in tape)
    assert max(map(len, tape)) == 64


def source_of(net, train):
    plan = plan_of(net, train)
    return [cpp_source(kernel, Names(plan, kernel, 4)) for kernel in (plan.forward, plan.backward)]


def test_a_rebuilt_network_has_the_same_kernels():
    def build():
        b2.seed(0)
        cells = lif(20, "du/dt = xi/sqrt(ms) - u/ms : 1", dt=0.2 * b2.ms, refractory=1 * b2.ms)
        loop = connect(cells[:10], cells, p=0.1)
        loop.delay = "rand()*ms"
        return watched(cells, loop, b2.StateMonitor(cells, "v", [1])), [loop.w, cells.tau]

    first, second = build(), build()
    assert first[0].sorted_objects[0].name != second[0].sorted_objects[0].name
    assert source_of(*first) == source_of(*second)


PRINT_SOURCE = """
import brian2, test_passes
brian2.prefs.codegen.target = "numpy"
print(test_passes.some_sources(), end="")
"""


def some_sources():
    sources = ""
    for name in "hodgkin_huxley", "exact_current_lif", "stdp":
        b2.seed(0)
        sources += str(source_of(*NETWORKS[name]()))
    return sources


def test_another_process_has_the_same_kernels():
    folders = os.pathsep.join(
        map(str, (Path(__file__).parent, Path(__file__).parents[1] / "support"))
    )
    other = os.environ | {"PYTHONPATH": folders, "PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", PRINT_SOURCE], env=other, text=True)
    assert printed == some_sources()
