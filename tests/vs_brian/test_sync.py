"""Values move between a mirror and a network whole, or not at all."""

import gc
import io
import itertools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms, mV
from layers import input_spikes, layer, nudge
from networks import NETWORKS, connect, lif
from oracles import assert_close

import brainlearn as bl


def trained(parts, train=None):
    train = train or [parts.feed.w, parts.cells.tau, "tau_s"]
    model = bl.mirror(parts.net, inputs=parts.source, train=train, backend="torch")
    nudge(model)
    return model


def run_in_brian(parts, spikes):
    step, neuron = spikes.nonzero().numpy().T
    parts.source.set_spikes(neuron, step * 0.1 * ms)
    parts.net.run(len(spikes) * 0.1 * ms, namespace={})


@pytest.mark.parametrize("rebuilt", [False, True])
def test_synced_network_runs_like_the_model(rebuilt):
    first = layer()
    model, x = trained(first), input_spikes(1)
    target = layer(monitor=False) if rebuilt else first
    target.net.add(b2.StateMonitor(target.cells, "v", record=0))
    model.to_brian(target.net)
    out = model.double()(x)
    run_in_brian(target, x[0])
    assert out[first.spikes].count.sum() > 0
    assert_close(out[first.cells].v[0], target.cells.v_[:])
    assert np.array_equal(model.value(first.feed.w), target.feed.w[:])
    assert target.cells.namespace["tau_s"] == model.value("tau_s") != 3 * ms
    assert target.names == {"tau_s": 3 * ms}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_syncs_to_a_rebuilt_copy(name, monkeypatch):
    # Names settle ties in the schedule, so the new ones must sort as the old ones do.
    numbers = itertools.count(1000)
    monkeypatch.setattr(
        "brian2.core.names.find_name", lambda name, *_: name.replace("*", f"_{next(numbers)}")
    )

    def build():
        b2.seed(1)
        return NETWORKS[name]()

    (net, train), (copy, _) = build(), build()
    model = bl.mirror(net, train=train, namespace={}, backend="torch")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.01)
    model.to_brian(copy)
    report = bl.compare(model, copy, simulators="numpy", duration=8 * ms)
    assert report.matches and not report.differences, report


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"size": 7}, "size: 6 in the model, 7 in the network"),
        ({"delay": 0.6 * ms}, "delays"),
        ({"where": "i != j + 1 or i == 0"}, "connectivity"),
        ({"code": "g -= w"}, "g -= w in the network"),
        ({"refractory": 2.1 * ms}, "refractory period"),
    ],
)
def test_other_structure_is_refused_and_nothing_is_written(change, complaint):
    model, other = trained(layer()), layer(**change)
    weights, before = np.array(other.feed.w_), [each.clone() for each in model.parameters()]
    for sync in (model.to_brian, model.from_brian):
        with pytest.raises(ValueError, match=complaint):
            sync(other.net)
    assert np.array_equal(other.feed.w_, weights) and other.cells.namespace is other.names
    assert all(map(torch.equal, before, model.parameters()))
    with pytest.raises(ValueError, match="another network"):
        trained(other).load_state_dict(model.state_dict())


@pytest.mark.parametrize(("code", "commutes"), [("v += w", True), ("v *= w", False)])
def test_order_matters_only_where_operations_do_not_commute(code, commutes):
    def build(order):
        cells = lif(4)
        first, second = connect(cells, cells), connect(cells[:1], cells, on_pre=code)
        second.pre.order = order
        return b2.Network(cells, first, second), first

    (net, first), (other, other_first) = build(-2), build(2)
    model = bl.mirror(net, train=[first.w], backend="torch")
    if commutes:
        model.to_brian(other)
        assert np.array_equal(other_first.w_, first.w_)
    else:
        with pytest.raises(ValueError, match="runs before"):
            model.to_brian(other)


def test_twins_with_new_names_are_not_guessed_at():
    def build(*names):
        cells = lif(4)
        twins = [connect(cells, cells, name=name) for name in names]
        return b2.Network(cells, twins), twins

    net, twins = build("synapses*", "synapses*")
    model = bl.mirror(net, train=[twins[0].w], backend="torch")
    model.to_brian(net)
    with pytest.raises(ValueError, match="name="):
        model.to_brian(build("synapses*", "synapses*")[0])
    (net, twins), (other, other_twins) = build("a", "b"), build("b", "a")
    bl.mirror(net, train=[twins[0].w], backend="torch").to_brian(other)
    assert np.array_equal(other_twins[1].w_, twins[0].w_)


def test_names_resolve_far_from_the_call_of_mirror():
    def build():
        tau, wave = 4 * ms, b2.TimedArray([1.0, 2.0, 3.0], dt=ms)  # noqa: F841
        gain = bl.function("2*x", x=1)  # noqa: F841
        cells = b2.NeuronGroup(2, "dv/dt = (gain(wave(t)) - v)/tau : 1", method="euler")
        net = b2.Network(cells)
        return net, cells, bl.mirror(net, train=["wave"], dtype=torch.float64, backend="torch")

    net, cells, model = build()
    tau = [1, 2]  # noqa: F841  Brian2 would skip this too
    nudge(model)
    model.to_brian(net)
    assert np.array_equal(cells.namespace["wave"].values, model.value("wave"))
    assert bl.compare(model, net, simulators="numpy", duration=3 * ms).matches


def test_trained_delays_and_parts_of_groups_sync():
    first, other = layer(), layer(delay=0.3 * ms)
    model = trained(first, [first.feed.delay, first.cells[2:4].tau])
    model.to_brian(other.net)
    assert np.array_equal(other.feed.delay[:], model.value(first.feed.delay))
    assert np.array_equal(other.cells.tau[2:4], model.value(first.cells[2:4].tau))
    assert np.array_equal(other.cells.tau[4:], first.cells.tau[4:])
    assert bl.compare(model, other.net, input_spikes(), simulators="numpy").matches
    other.feed.delay = 0.8 * ms
    model.from_brian(other.net)
    assert bl.compare(model, other.net, input_spikes(), simulators="numpy").matches


def test_from_brian_takes_every_value_and_keeps_the_parameters():
    first, other = layer(), layer()
    model, x = trained(first), input_spikes(1)
    parameters = list(model.parameters())
    other.feed.w *= 1.3
    other.cells.v, other.names["tau_s"] = 4 * mV, 2 * ms
    model.from_brian(other.net)
    out = model.double()(x)
    run_in_brian(other, x[0])
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert_close(out[other.cells].v[0], other.cells.v_[:])
    assert out[first.spikes].count[0].tolist() == other.spikes.count[:].tolist()


@pytest.mark.parametrize("fault", ["equal", "nan"])
def test_values_that_brian_turns_into_nan_are_not_synced(fault):
    parts = layer()
    model, weights = trained(parts), np.array(parts.feed.w_)
    if fault == "equal":
        model.trained[2].assign(np.asarray(model.value(1))[:1])
    else:
        model.trained[2].raw.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="nothing was synced"):
        model.to_brian(parts.net)
    assert np.array_equal(parts.feed.w_, weights)


def test_a_zero_that_the_run_will_fill_is_not_taken_for_a_division_by_zero():
    model = "dr/dt = (g + I/pool - r)/(5*ms) : 1\ndg/dt = -g/tau : 1\nI : 1\npool : 1"
    cells = b2.NeuronGroup(3, model, "exact", namespace={"tau": 2 * ms})
    cells.I, cells.r = [1, 2, 3], 1
    pooling = b2.Synapses(cells, cells, "pool_post = r_pre : 1 (summed)")
    pooling.connect()
    model = bl.mirror(net := b2.Network(cells, pooling), train=[cells.I, "tau"], backend="torch")
    nudge(model)
    model.to_brian(net)
    net.run(2 * ms)
    assert_close(model(duration=2 * ms)[cells].r[0], cells.r[:], 1e-5)
    model.trained[1].assign(np.array([5e-3]))
    cells.pool = 0
    with pytest.raises(ValueError, match="into NaN"):
        model.to_brian(net)


def test_from_brian_refuses_what_the_model_cannot_follow():
    def build(second_k, step):
        own = {"wave": b2.TimedArray(np.zeros(5), dt=step), "k": 1.0}
        first = b2.NeuronGroup(1, "dv/dt = k*wave(t)/ms : 1", "euler", namespace=own)
        second = b2.NeuronGroup(2, "dv/dt = k/ms : 1", "euler", namespace={"k": second_k})
        return b2.Network(first, second)

    model = bl.mirror(build(1.0, ms), inputs="wave", train="k")
    with pytest.raises(ValueError, match="'k' differs between groups"):
        model.from_brian(build(3.0, ms))
    with pytest.raises(ValueError, match="another size or dt"):
        model.from_brian(build(1.0, 2 * ms))


def test_results_follow_the_objects_of_a_synced_copy_and_not_their_names():
    def build(names):
        groups = [lif(size, name=name) for size, name in zip((3, 4), names, strict=True)]
        return b2.Network(groups), groups

    net, groups = build(["neurongroup", "neurongroup_1"])
    model = bl.mirror(net, train=[group.drive for group in groups], backend="torch")
    net, groups = build(["neurongroup_1", "neurongroup"])
    model.to_brian(net)
    out = model(duration=ms)
    for group in groups:
        assert_close(out[group].drive[0], group.drive[:], 1e-6)
        assert_close(model.value(group.drive), group.drive[:], 0)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_snapshots_are_left_alone_and_restoring_one_says_what_it_undoes(in_a_file, tmp_path):
    parts, where = layer(), {"filename": tmp_path / "snapshots" if in_a_file else None}
    before = parts.feed.w[:].copy()
    parts.net.store("before", **where)
    model = trained(parts)
    model.to_brian(parts.net)
    parts.net.store("after", **where)
    run_in_brian(parts, input_spikes()[0])
    with warnings.catch_warnings(action="error", category=UserWarning):
        parts.net.restore("after", **where)
    assert np.array_equal(parts.feed.w[:], model.value(0)) and not parts.cells.v_[:].any()
    with pytest.warns(UserWarning, match="to_brian"):
        parts.net.restore("before", **where)
    assert np.array_equal(parts.feed.w[:], before)


def test_magic_restore_undoes_a_sync_and_says_so():
    cells = lif(3)
    before = cells.drive[:].copy()
    b2.store()
    model = bl.mirror(b2.magic_network, train=[cells.drive], backend="torch")
    nudge(model)
    model.to_brian(b2.magic_network)
    with pytest.warns(UserWarning, match="drive"):
        b2.restore()
    assert np.array_equal(cells.drive[:], before)


def test_restore_warns_of_delays_exactly_where_brian_restores_them():
    parts = layer()
    parts.net.store()
    model = bl.mirror(parts.net, train=[parts.feed.delay], backend="torch")
    nudge(model)
    model.to_brian(parts.net)
    with warnings.catch_warnings(record=True, action="always") as caught:
        parts.net.restore()
    undone = not np.array_equal(parts.feed.delay[:], model.value(0))
    assert any("delay" in str(each.message) for each in caught) == undone


def test_the_rest_of_a_namespace_stays_live_after_syncing():
    constants = {"tau": 10 * ms, "drive": 2.0}
    cell = b2.NeuronGroup(1, "dv/dt = (drive - v)/tau : 1", "exact", namespace=constants)
    net = b2.Network(cell)
    model = bl.mirror(net, train=["tau"], backend="torch")
    for _ in range(2):
        nudge(model)
        model.to_brian(net)
    constants["drive"] = 3.0
    net.run(5 * ms, namespace={})
    assert_close(cell.v[0], -3 * np.expm1(-5 * ms / model.value("tau")))
    cell.namespace["drive"] = 4.0
    assert constants == {"tau": 10 * ms, "drive": 4.0}


def test_state_dict_loads_under_other_names_and_in_another_process():
    model, file = trained(layer()), io.BytesIO()
    torch.save(model.state_dict(), file)
    other = trained(layer(monitor=False))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert np.array_equal(other.value(0), model.value(0))
    code = "from test_sync import *; print(trained(layer()).state_dict()['structure'].tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", "import brian2; brian2.prefs.codegen.target = 'numpy'\n" + code],
        cwd=Path(__file__).parent,
        env=os.environ
        | {"PYTHONHASHSEED": "5", "PYTHONPATH": str(Path(__file__).parents[1] / "support")},
        text=True,
    )
    assert printed.strip() == str(model.state_dict()["structure"].tolist())


def test_only_objects_that_were_never_used_are_reported_as_unused():
    gc.collect()
    with b2.utils.logger.catch_logs() as logs:
        cells = lif(2, name="mirrored")
        bl.mirror(b2.Network(cells), backend="torch")
        assert cells._network is None
        del cells
        lif(2, name="forgotten")
        gc.collect()
    assert [message.split("'")[1] for *_, message in logs] == ["forgotten"]
