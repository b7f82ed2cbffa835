"""``fit_traces`` on a cell with dendrites, whose recordings Brian2 has made."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import cm, ms, mV, nA, ohm
from cables import DENSITY, active_cell, branched, passive_cell
from oracles import assert_close

import brainlearn as bl

BOUNDS = {
    "axon.g_na": (100 * DENSITY, 600 * DENSITY),
    "g_na": (20 * DENSITY, 200 * DENSITY),
    "Ri": (40 * ohm * cm, 400 * ohm * cm),
}


def recorded(cell, currents, sites):
    wave = b2.TimedArray([0] * nA, 0.1 * ms)
    cell.namespace["wave"] = wave
    electrode = cell[0:1].run_regularly("drive = wave(t)", when="before_groups")
    net = b2.Network(cell, electrode, monitor := b2.StateMonitor(cell, "v", sites))
    traces = bl.simulate(net, {wave: torch.tensor(np.asarray(currents))}, "numpy")[monitor].v
    return {site: traces[..., k].numpy() * b2.volt for k, site in enumerate(sites)}


def test_densities_by_sub_tree_and_the_resistivity_are_found_from_two_sites():
    true, cell = active_cell(), active_cell()
    true.g_na, true.Cm = 70 * DENSITY, cell.Cm[:]
    true.axon.g_na, true.Ri = 300 * DENSITY, 150 * ohm * cm
    currents = np.outer([-0.1, 0.3], np.arange(80) > 10) * nA
    traces = recorded(true, currents, [0, 13])
    options = {"input": "drive", "starts": 4, "steps": 60, "generations": 0, "progress": False}
    fit = bl.fit_traces(cell, currents, traces, BOUNDS, **options)
    assert fit.error < 0.01 * mV and fit.score(currents, traces) == fit.error
    assert fit.score(currents, {cell[13:14]: traces[13], 0: traces[0]}) == fit.error
    assert_close(cell.g_na[:], true.g_na[:], 0.01)
    assert_close(cell.Ri[:], true.Ri[:], 0.01)
    assert_close(fit.predict(currents)[13], traces[13], 1e-3)


def soma_of(cell, **namespace):
    """Brian2's trace of 6 ms, after which the cell is as it was."""
    net = b2.Network(cell, monitor := b2.StateMonitor(cell, "v", 0))
    net.store()
    net.run(6 * ms, namespace=namespace)
    trace = monitor.v[0].copy()
    net.restore()
    return trace


GATED = """
Im = g_leak*m*(-65*mV - v) : amp/meter**2
dm/dt = ((v + 75*mV)/(10*mV) - m)/ms : 1
g_leak : siemens/meter**2
"""


@pytest.mark.parametrize(
    ("equations", "site"),
    [
        ("J = I*int(i == 3) : amp (point current)", 0),
        ("J = I*int(i == 3) : amp (point current)\nI : amp (shared)", 0),
        ("J = I : amp (point current, constant over dt)\nI : amp", 3),
        ("I = 0.05*nA*int(i == 3) : amp (point current, constant over dt)", 3),
    ],
)
def test_the_copy_that_is_fitted_takes_the_current_as_brian_does(equations, site):
    cell = b2.SpatialNeuron(branched(), GATED + equations, method="euler")
    cell.v, cell.g_leak, cell.diffusion_state_updater.order = -65 * mV, 2 * DENSITY, -1
    if "I" in cell.variables:
        cell.I[slice(None) if cell.variables["I"].scalar else 3] = 0.05 * nA
    trace = soma_of(cell, **{"I": 0.05 * nA} if "I" not in cell.variables else {})
    options = {"site": site, "starts": 2, "steps": 20, "generations": 0, "progress": False}
    bounds = {"g_leak": (0.3 * DENSITY, 5 * DENSITY)}
    fit = bl.fit_traces(cell, np.full(60, 0.05) * nA, {0: trace}, bounds, **options)
    assert_close(fit.parameters["g_leak"], 2 * DENSITY, 1e-4)


def test_a_value_without_a_gradient_is_left_to_the_search():
    cell = passive_cell(refractory="pause")
    cell.drive[0] = 0.6 * nA
    trace, bounds = soma_of(cell, pause=1.55 * ms), {"pause": (0.5 * ms, 3 * ms)}
    options = {"input": "drive", "starts": 2, "steps": 4, "generations": 5, "progress": False}
    fit = bl.fit_traces(cell, np.full(60, 0.6) * nA, trace, bounds, **options)
    assert abs(fit.parameters["pause"] - 1.55 * ms) <= 0.05 * ms


@pytest.mark.parametrize(
    ("bounds", "site", "complaint"),
    [
        ({"tuft.g_na": BOUNDS["g_na"]}, 0, "no sub-tree 'tuft'.*'main', 'axon', 'trunk'"),
        ({"trunk.on.4.g_na": BOUNDS["g_na"]}, 0, "no sub-tree 'trunk.on.4'.*'1', '2', '3'"),
        ({"axon.diameter": (1 * b2.um, 2 * b2.um)}, 0, "part of the morphology"),
        (BOUNDS, 99, "14 compartments"),
    ],
)
def test_a_part_that_the_cell_lacks_is_named(bounds, site, complaint):
    with pytest.raises(ValueError, match=complaint):
        bl.fit_traces(active_cell(), [0, 0] * nA, [0, 0] * mV, bounds, input="drive", site=site)
