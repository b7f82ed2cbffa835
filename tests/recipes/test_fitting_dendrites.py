"""``fit_traces`` on a cell with dendrites, whose recordings Brian2 has made."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import cm, ms, mV, nA, ohm
from cables import DENSITY, active_cell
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
    assert_close(cell.g_na[:], true.g_na[:], 0.01)
    assert_close(cell.Ri[:], true.Ri[:], 0.01)
    assert_close(fit.predict(currents)[13], traces[13], 1e-3)


@pytest.mark.parametrize(
    ("bounds", "site", "complaint"),
    [({"tuft.g_na": BOUNDS["g_na"]}, 0, "no sub-tree 'tuft'"), (BOUNDS, 99, "14 compartments")],
)
def test_a_part_that_the_cell_lacks_is_named(bounds, site, complaint):
    with pytest.raises(ValueError, match=complaint):
        bl.fit_traces(active_cell(), [0, 0] * nA, [0, 0] * mV, bounds, input="drive", site=site)
