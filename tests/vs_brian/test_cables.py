"""SpatialNeuron: values against Brian2, and gradients against the interpreter and differences."""

import contextlib
import os

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, cm, ms, mV, nA, nS, ohm, um
from cables import ACTIVE, DENSITY, active_cell, branched, circuit, passive_cell, synapses_onto
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from networks import generator, watched
from oracles import assert_close, assert_matches_brian, assert_same_gradients

import brainlearn as bl

SWC = """\
# A soma of three points, a dendrite that forks, and an axon.
1 1 0 0 0 8 -1
2 1 0 8 0 8 1
3 1 0 -8 0 8 1
4 3 20 0 0 1.5 1
5 3 60 5 0 1.2 4
6 3 90 40 0 0.6 5
7 3 100 -20 5 0.7 5
8 3 150 -25 9 0.4 7
9 2 -30 0 0 0.5 1
"""


def test_a_circuit_of_cells_matches_brian(backend):
    assert assert_matches_brian(circuit()[0], 8 * ms, backend) > 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 2e-3)])
def test_kernel_gradients_are_the_interpreters(dtype, tolerance):
    call = {"duration": 5 * ms, "trials": 2}
    assert_same_gradients(*circuit(), dtype=dtype, tolerance=tolerance, call=call)


@st.composite
def trees(draw):
    sections = []
    for number in range(draw(st.integers(1, 9))):
        count = draw(st.integers(1, 4))
        diameters = np.random.uniform(0.5, 5, count + 1) * um
        section = b2.Section(diameters, count, np.random.uniform(5, 60, count) * um)
        if sections:
            draw(st.sampled_from(sections))[f"child{number}"] = section
        sections.append(section)
    return sections[0]


@settings(
    max_examples=int(os.environ.get("BRAINLEARN_RANDOM_NETWORKS", 3)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(trees())
def test_random_tree(tree):
    cell = passive_cell(tree, Ri=np.random.uniform(50, 300) * ohm * cm)
    cell.drive = "rand()*area*0.2*amp/meter**2"
    net = watched(cell, b2.StateMonitor(cell, ["v", "Ic"], True))
    assert_same_gradients(net, [cell.g_leak, cell.Cm, cell.drive], call={"duration": 2 * ms})
    assert assert_matches_brian(net, 4 * ms, "cpp") > 0


def stimulated(morphology=None):
    cell = active_cell(morphology, dt=0.05 * ms)
    cell.drive[0] = 0.2 * nA
    trace = b2.StateMonitor(cell, "v", [0, len(cell) - 1])
    return watched(cell, trace), cell, trace


def test_gradients_through_a_spike_are_the_central_differences_in_both_precisions():
    net, cell, trace = stimulated(branched(b2.Soma(18 * um)))
    train = [cell.g_na, cell.g_k, cell.Cm, cell.Ri]
    single, double = (
        bl.mirror(net, None, train, {}, each) for each in (torch.float32, torch.float64)
    )

    def loss(model):
        voltage = model(duration=6 * ms)[trace].v
        assert voltage.max() > 0
        return (voltage + 0.05).square().mean()

    found = [torch.autograd.grad(loss(each), [*each.parameters()]) for each in (single, double)]
    for parameter, rounded, slope in zip(double.parameters(), *found, strict=True):
        direction, ends = torch.randn_like(parameter), []
        for step in 1e-6, -2e-6, 1e-6:
            parameter.data += step * direction
            ends.append(loss(double).detach())
        assert_close(slope @ direction, (ends[0] - ends[1]) / 2e-6, 1e-6)
        assert_close(rounded, slope, 1e-2)


def test_a_reconstruction_syncs_and_compares(tmp_path):
    (tmp_path / "cell.swc").write_text(SWC)
    (net, cell, _), (copy, twin, _) = (
        stimulated(b2.Morphology.from_file(str(tmp_path / "cell.swc"))) for _ in range(2)
    )
    model = bl.mirror(net, None, [cell.g_na, cell.Cm, cell.Ri], {}, backend="torch")
    for parameter in model.parameters():
        parameter.data += 0.1
    model.to_brian(copy)
    assert twin.Ri[:] == model.value(cell.Ri) != cell.Ri[:]
    report = bl.compare(model, copy, simulators="numpy", duration=4 * ms)
    assert report.matches and report.spikes_compared, report


def reconstruction(folder, more):
    (folder / "cell.swc").write_text(SWC + more)
    cell = passive_cell(b2.Morphology.from_file(str(folder / "cell.swc")))
    cell.drive[0] = 0.1 * nA
    return watched(cell), cell


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Brian2 divides by these zeros
def test_a_repeated_point_or_no_radius_within_a_section_is_mirrored(tmp_path):
    repeated = "10 2 -30 0 0 0.3 9\n11 2 -60 0 0 0.3 10\n"
    net, cell = reconstruction(tmp_path, repeated + "12 2 -70 0 0 0 11\n13 2 -90 0 0 0.4 12\n")
    assert_same_gradients(net, [cell.g_leak, cell.Cm, cell.Ri], call={"duration": 2 * ms})
    report = bl.compare(bl.mirror(net), net, simulators="numpy", duration=4 * ms)
    assert report.matches and report.spikes_compared, report


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("more", "place"),
    [
        ("10 2 -30 0 0 0.5 9\n11 2 -60 0 0 0.5 10", "-30, 0, 0"),  # no area
        ("10 2 -30 0 0 0.3 9", "-30, 0, 0"),  # no length at a tip
        ("10 3 60 5 0 0.3 5\n11 3 60 50 0 0.3 10", "60, 5, 0"),  # nor after a fork
        ("10 2 -30 0 0 0.3 9\n11 2 -30 0 0 0.2 10\n12 2 -60 0 0 0.2 11", "-30, 0, 0"),
        ("10 2 -45.5 0 0 0 9", "-45.5, 0, 0"),
        ("10 2 -40 0 0 0 9\n11 2 -50 9 0 1 10\n12 2 -50 -9 0 1 10", "-40, 0, 0"),
    ],
)
def test_a_point_at_which_brian_fails_is_refused_by_its_place(tmp_path, more, place):
    net, cell = reconstruction(tmp_path, more)
    with pytest.raises(bl.UnsupportedError, match=rf"ends at \({place}\) um"):
        bl.mirror(net)
    with contextlib.suppress(b2.BrianObjectException):  # SciPy may refuse the NaN
        net.run(0.2 * ms, namespace={})
        assert not np.isfinite(cell.v_[:]).all()


def test_another_tree_of_the_same_size_is_not_synced():
    line = b2.Cylinder(diameter=1 * um, length=99 * um, n=branched().total_compartments)
    (net, cell, _), (other, *_) = stimulated(), stimulated(line)
    with pytest.raises(ValueError, match="branches"):
        bl.mirror(net, train=cell.g_na, namespace={}, backend="torch").to_brian(other)


def test_an_axon_is_not_synced_into_a_dendrite_of_its_size():
    def cell_with(*names):
        soma = b2.Soma(20 * um)
        for name in names:
            soma[name] = b2.Cylinder(diameter=1 * um, length=99 * um, n=3)
        return passive_cell(soma)

    cell = cell_with("axon", "dendrite")
    model = bl.mirror(b2.Network(cell), train=cell.axon.g_leak, backend="torch")
    model.to_brian(b2.Network(cell_with("axon", "dendrite")))
    with pytest.raises(ValueError, match="sub-trees' names or order"):
        model.to_brian(b2.Network(cell_with("dendrite", "axon")))


def test_a_stretch_chosen_by_distance_sends_delayed_spikes():
    shape = b2.Cylinder(diameter=um, length=100 * um, n=10)
    model = "Im = (-40*mV - v)*msiemens/cm**2 : amp/meter**2"
    cell = b2.SpatialNeuron(shape, model, threshold="v > -55*mV", reset="v = -70*mV")
    cell.v = "(-70 + i)*mV"
    back = b2.Synapses(cell[20 * um : 60 * um], cell, on_pre="v -= 0.1*mV", delay=ms)
    back.connect()
    assert assert_matches_brian(watched(cell, back), 4 * ms, "torch") > 1


def test_a_resistivity_stays_positive():
    cell = passive_cell()
    model = bl.mirror(b2.Network(cell), train=cell.Ri, backend="torch")
    model.trained[0].raw.data -= 5
    assert 0 < model.value(cell.Ri) < cell.Ri[:]


def test_each_trial_can_have_its_own_resistivity():
    cell = passive_cell()
    cell.drive[5] = 0.02 * nA
    net, values = watched(cell), torch.tensor([[0.7], [2.5]], dtype=torch.float64)
    model = bl.mirror(net, cell.Ri, namespace={}, backend="torch")
    report = bl.compare(model, net, values, simulators=["numpy", "cpp_standalone"], duration=3 * ms)
    assert report.matches, report


def test_a_cell_at_rest_compares_and_a_lone_soma_is_mirrored():
    resting, lone = passive_cell(branched(b2.Soma(20 * um))), passive_cell(b2.Soma(20 * um))
    resting.v, lone.drive = -65 * mV, 0.1 * nA
    net = watched(resting, lone, b2.StateMonitor(resting, ["Ic", "Im"], True))
    model = bl.mirror(net, namespace={}, backend="torch")
    report = bl.compare(model, net, simulators="numpy", duration=3 * ms)
    assert report.matches and report.spikes_compared, report


def test_a_field_and_a_gap_junction_at_rest_compare_but_an_error_in_them_shows():
    cell, other = (passive_cell(branched(b2.Soma(20 * um))) for _ in range(2))
    cell.v, other.v, other.g_leak = -65 * mV, -65 * mV, 1 * DENSITY
    gap = b2.Synapses(cell, other, "drive_post = nS*(v_pre - v_post) : amp (summed)")
    gap.connect(i=2, j=3)
    probe = b2.NeuronGroup(1, "field : volt\ndslow/dt = (field - slow)/ms : volt", method="euler")
    field = b2.Synapses(cell, probe, "w : ohm\nfield_post = w*area_pre*Ic_pre : volt (summed)")
    field.connect()
    field.w = "Mohm/(1 + i)"
    net = watched(cell, other, gap, probe, field, b2.StateMonitor(probe, "field", True))
    model = bl.mirror(net, namespace={}, backend="torch")
    options = {"simulators": "numpy", "duration": 3 * ms}
    assert (report := bl.compare(model, net, **options)).matches, report
    cell.drive[0] = 0.001 * nA
    model.from_brian(net)
    field.w = "1.01*w"
    assert bl.compare(model, net, **options).first_divergence.variable == "field"


def test_many_synapses_are_calibrated_and_then_trained_to_a_rate():
    source, cell = generator(500, 10 * Hz, 2000), passive_cell(refractory=2 * ms)
    synapses, spikes = synapses_onto(cell.trunk, source, 5000, 0 * nS), b2.SpikeMonitor(cell)
    net, call = b2.Network(source, cell, synapses, spikes), {"duration": 200 * ms}
    model = bl.mirror(net, train=synapses.w, namespace={})
    model.calibrate(rate={cell: 100 * Hz}, **call)
    assert 18 <= model(**call)[spikes].count.sum() <= 22
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        (model(**call)[spikes].count.sum() - 8).square().backward()
        optimiser.step()
    assert abs(model(**call)[spikes].count.sum() - 8) <= 1
    assert (model.value(synapses.w) >= 0 * nS).all()


def calibrated(cell, rate):
    """Brian2's spikes in each compartment in 200 ms, and the size of the weights."""
    source = generator(100, 40 * Hz, 2000)
    synapses, spikes = synapses_onto(cell, source, 200, 0 * nS), b2.SpikeMonitor(cell)
    net = b2.Network(source, cell, synapses, spikes)
    model = bl.mirror(net, train=synapses.w, namespace={})
    scale = model.trained[0].scale
    model.calibrate(rate=rate, duration=200 * ms)
    model.to_brian(net)
    net.run(200 * ms, namespace={})
    return spikes.count[:], scale


def test_a_rate_is_calibrated_where_the_cell_can_fire():
    ends = {"threshold": "v > -55*mV and (i == 0 or i == 13)", "threshold_location": None}
    count, _ = calibrated(passive_cell(refractory=2 * ms, **ends), 100 * Hz)
    assert 36 <= count[0] + count[13] <= 44
    cell = passive_cell(refractory=2 * ms, threshold_location=None)
    assert 18 <= calibrated(cell, {cell.main: 100 * Hz})[0][0] <= 22
    cell = passive_cell()
    with pytest.raises(ValueError, match=r"fires at compartments \[0\]"):
        calibrated(cell, {cell.trunk: 100 * Hz})


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("with_dendrites", [True, False])
def test_a_threshold_on_a_gate_is_calibrated(with_dendrites):
    options = {"method": "exponential_euler", "threshold": "m > 0.5", "refractory": "m > 0.4"}
    if with_dendrites:
        cell = b2.SpatialNeuron(branched(), ACTIVE, threshold_location=0, **options)
    else:
        membrane = "dv/dt = (Im + I/(3000*um**2))/(uF/cm**2) : volt"
        cell = b2.NeuronGroup(1, ACTIVE.replace("(point current)", "") + membrane, **options)
    cell.set_states({"v": -65 * mV, "m": 0.05, "h": 0.6, "n": 0.32, "g_leak": 0.3 * DENSITY})
    cell.g_na, cell.g_k = 120 * DENSITY, 36 * DENSITY
    count, scale = calibrated(cell, 40 * Hz)
    assert count[0] == 8 and 1e-11 < scale < 1e-8


def test_what_brian_would_not_follow_is_refused():
    cell = passive_cell()
    with pytest.raises(bl.UnsupportedError, match="morphology"):
        bl.mirror(b2.Network(cell), train=cell.r_length_1)
    cell.run_regularly("Cm *= 1.01")
    with pytest.raises(bl.UnsupportedError, match="'Cm' changes"):
        bl.mirror(b2.Network(cell))


def test_a_slow_passive_membrane_does_not_drift_in_single_precision():
    cell = passive_cell(dt=0.01 * ms, threshold="v > 1*volt")
    cell.g_leak, cell.drive[3] = 0.01 * DENSITY, 0.001 * nA
    net = b2.Network(cell)
    single, double = (
        bl.mirror(net, namespace={}, dtype=dtype)(duration=300 * ms)[cell].v + 0.065
        for dtype in (torch.float32, torch.float64)
    )
    assert_close(single, double, 1e-4)
