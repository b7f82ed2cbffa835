"""Imported graphs, run in Brian2, against a plain loop over their nodes."""

import brian2 as b2
import h5py
import nir
import numpy as np
import pytest
import torch
from brian2 import ms
from nir_graphs import DT, affine, chain, graph, in_brian, neurons, reference
from oracles import assert_close

import brainlearn as bl
from brainlearn.cli.main import main


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.nir"


def counts(*shape, most=2):
    return torch.randint(0, most + 1, (2, 30, *shape)).double()


def assert_runs_as(source, expected, x, **options):
    assert expected.std() > 0
    imported = bl.from_nir(source, DT * b2.second, **options)
    assert_close(in_brian(imported, x), expected)
    return imported


def ports(inputs, outputs):
    return {"input": nir.Input(np.array([inputs])), "output": nir.Output(np.array([outputs]))}


def recurrent(rng):
    nodes = {"feed": affine(5, 3, rng), "cells": neurons("CubaLIF", 5, rng)}
    nodes |= {"back": affine(5, 5, rng), "read": affine(2, 5, rng), "last": neurons("LIF", 2, rng)}
    return graph("input feed cells back cells, cells read last output", **nodes, **ports(3, 2))


@pytest.mark.parametrize("kinds", ["LIF I", "IF LI", "CubaLIF CubaLI"])
def test_each_neuron_acts_within_the_step_of_its_input(kinds, rng):
    first, second = (neurons(kind, 4, rng) for kind in kinds.split())
    layers, x = chain([3], affine(4, 3, rng), first, affine(4, 4, rng), second), counts(3)
    assert_runs_as(layers, reference(layers, x), x)


def test_convolutions_and_pooling_are_torchs(rng):
    def normal(*shape):
        return rng.normal(0.1, 0.4, shape)

    layers = chain(
        [4, 9, 8],
        nir.Conv2d(None, normal(6, 2, 3, 2), (2, 1), (1, 0), (1, 2), 2, normal(6)),
        neurons("IF", (6, 5, 6), rng),
        nir.SumPool2d((2, 3), (1, 2), (1, 1)),
        nir.Conv2d(None, normal(2, 6, 3, 3), 1, "same", 1, 1, normal(2)),
        nir.AvgPool2d((2, 2), (2, 1), (0, 1)),
        nir.Flatten(None, 1, 2),
        nir.Conv1d(None, normal(3, 2, 2), 3, 1, 2, 1, normal(3)),
        nir.Linear(normal(2, 4)),
        nir.Affine(normal(3, 1, 2), normal(3, 1)),
    )
    x = counts(4, 9, 8)
    assert assert_runs_as(layers, reference(layers, x), x).shapes["n2"] == (6, 6, 3)


@pytest.mark.parametrize("spike_input", [False, True])
def test_delays_hold_back_spikes_and_values(spike_input, rng):
    def delay(*steps):
        return nir.Delay((np.array(steps) * DT).astype(np.float32))

    layers = chain(
        [3],
        delay(0, 1, 3),
        affine(3, 3, rng),
        delay(2, 0, 1),
        nir.Scale(rng.normal(1, 0.3, 3)),
        nir.Threshold(rng.uniform(0, 0.3, 3)),
        delay(1, 4, 0),
    )
    x = counts(3, most=1)
    imported = assert_runs_as(layers, reference(layers, x), x, spike_input=spike_input)
    assert isinstance(imported.output, b2.SpikeMonitor)
    if not spike_input:  # a line of cells has to be recognised as a delay
        assert_runs_as(bl.to_nir(imported.net), reference(layers, x), x)


def test_only_the_edge_that_closes_a_loop_waits(rng):
    nodes = {name: affine(3, 3, rng) for name in ("feed", "on", "skip", "back")}
    nodes |= {"a": neurons("LIF", 3, rng), "b": neurons("LI", 3, rng), "c": neurons("IF", 3, rng)}
    loops = graph(
        "input feed a on b c output, c back a, b feed, input skip c", **nodes, **ports(3, 3)
    )
    x = counts(3) * 0.3
    expected = reference(loops, x, [("back", "a"), ("b", "feed")], subtract=True)
    imported = assert_runs_as(loops, expected, x, reset="subtract")
    assert_runs_as(bl.to_nir(imported.net, reset="subtract"), expected, x)


def test_nested_graphs_in_a_file_run_as_flat_ones(rng, path):
    flat, x = recurrent(rng), counts(3)
    own = {name: flat.nodes[name] for name in ("cells", "back")}
    inner = graph("input cells back cells output", **own, **ports(5, 5))
    middle = graph("input core.input, core output", core=inner, **ports(5, 5))
    rest = {name: node for name, node in flat.nodes.items() if name not in own}
    nir.write(path, graph("input feed layer read last output", layer=middle, **rest))
    imported = assert_runs_as(path, reference(flat, x, [("back", "cells")]), x)
    assert len(imported.nodes["layer.core.back"]) == 25


def test_several_inputs_and_outputs_go_by_name(rng):
    one, two, x = affine(2, 3, rng), affine(2, 1, rng), counts(4)
    ends = {
        "p": nir.Input([3]),
        "q": nir.Input([1]),
        "sum": nir.Output([2]),
        "own": nir.Output([2]),
    }
    both = bl.from_nir(graph("p one sum, q two sum, two own", one=one, two=two, **ends), ms)
    out = bl.simulate(
        both.net, {both.inputs["p"]: x[..., :3], both.inputs["q"]: x[..., 3:]}, "numpy"
    )
    first, second = reference(chain([3], one), x[..., :3]), reference(chain([1], two), x[..., 3:])
    assert_close(out[both.outputs["own"]].v, second)
    assert_close(out[both.outputs["sum"]].v, first + second)
    with pytest.raises(ValueError, match=r"look in \.inputs"):
        _ = both.input


def test_an_imported_network_trains_and_gives_the_same_spikes_in_brian(rng):
    imported, x = bl.from_nir(recurrent(rng), ms), counts(3).float()
    model = bl.mirror(imported.net, imported.input, train=imported.weights, backend="torch")
    optimiser, losses = torch.optim.Adam(model.parameters(), lr=0.1), []
    for _ in range(8):
        optimiser.zero_grad()
        losses.append((model(x)[imported.output].count - 5).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
    model.to_brian(imported.net)
    report = bl.compare(model, imported.net, x, simulators=["numpy"])
    assert report.matches and report.spikes_compared


def test_a_files_names_stay_text(rng, path):
    names = ["v = 0\n__import__('os')", "b/c", "*/ é", "1", "A_spike_thresholder", "a", "A"]
    layers = [affine(3, 3, rng), *(neurons("LIF", 3, rng) for _ in names[1:])]
    edges = list(zip(["input", *names], [*names, "output"], strict=True))
    nir.write(path, nir.NIRGraph(dict(zip(names, layers, strict=True)) | ports(3, 3), edges))
    x = counts(3)
    imported = assert_runs_as(path, reference(chain([3], *layers), x), x)
    own = [obj.name.lower() for obj in imported.net.sorted_objects]
    assert all(name.isascii() and name.isidentifier() for name in own) and len({*own}) == len(own)
    assert imported.nodes.keys() >= set(names)


def test_a_reset_that_a_file_leaves_open_is_not_guessed_in_silence(rng, path, recwarn):
    layers, x = chain([3], neurons("LIF", 3, rng)), counts(3)
    layers.nodes["output"], layers.nodes["n0"].v_reset = nir.Output([3]), np.zeros(3)
    nir.write(path, layers)
    with h5py.File(path, "a") as file:
        del file["node/nodes/n0/v_reset"]
    assert_runs_as(path, reference(layers, x, subtract=True), x, reset="subtract")
    assert not [each for each in recwarn if "reset" in str(each.message)]
    with pytest.warns(UserWarning, match=r"how \['n0'\] reset"):
        assert_runs_as(path, reference(layers, x), x)


def test_a_graph_may_count_time_in_steps():
    layers, x = chain([2], nir.IF(np.ones(2), np.full(2, 2.5))), counts(2)
    assert_runs_as(layers, reference(layers, x, dt=1), x, time_unit=ms)
    with pytest.warns(UserWarning, match="set time_unit to dt"):
        bl.from_nir(layers, ms)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("nodes/cells/tau_mem", None, "CubaLIF node 'cells': it has no tau_mem"),
        ("nodes/cells/tau_syn", np.zeros(5), "tau_syn cannot be 0"),
        ("nodes/cells/r", np.ones(4), r"r has the shape \(4,\), and needs \(5,\)"),
        ("nodes/cells/type", "Izhikevich", "does not define the type of the Izhikevich node"),
        ("nodes/feed/weight", np.full((5, 3), np.nan), "weight holds NaN"),
        ("nodes/feed/weight", "1 + 1", "weight holds no real numbers"),
        ("nodes/back/weight", np.ones((5, 6)), "'back' takes 6 values, but .* 'cells' gives"),
        ("nodes/input/shape", [10**6, 10**6], "too many to hold"),
        ("nodes/read", None, "an edge at 'read', but no such node"),
        ("edges", [1, 2, 3], "no list of edges"),
        ("", None, "holds no NIR graph"),
    ],
)
def test_a_damaged_file_gets_one_clear_error(place, value, message, rng, path):
    nir.write(path, recurrent(rng))
    with h5py.File(path, "a") as file:
        del file[f"node/{place}"]
        if value is not None:
            file[f"node/{place}"] = value
    with pytest.raises((ValueError, bl.UnsupportedError), match=f"graph.nir: .*{message}"):
        bl.from_nir(path, ms)


def test_an_imported_convolution_is_trained_as_a_kernel(rng):
    kernel = rng.normal(size=(3, 2, 3))
    graph = bl.from_nir(nir.Conv1d(8, kernel, 1, 0, 1, 1, np.zeros(3)), ms)
    train = {graph.nodes["conv1d"].w: bl.Trainable(scale=1)}
    (parameter,) = bl.mirror(graph.net, graph.input, train, {}, torch.float64).parameters()
    assert parameter.tolist() == kernel.ravel().tolist()


def test_bad_arguments_are_named(rng, path):
    with pytest.raises(FileNotFoundError):
        bl.from_nir(path, ms)
    nir.write(path, recurrent(rng))
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="damaged, or no NIR file"):
        bl.from_nir(path, ms)
    with pytest.raises(b2.DimensionMismatchError, match="dt needs units of time"):
        bl.from_nir(recurrent(rng), 1e-3)
    with pytest.raises(ValueError, match="dt must be one positive time"):
        bl.from_nir(recurrent(rng), -1 * ms)
    bl.from_nir(recurrent(rng), b2.NeuronGroup(1, "", dt=DT * b2.second).dt)
    with pytest.raises(bl.UnsupportedError, match="a delay of 1.5 steps"):
        bl.from_nir(nir.Delay(np.array([1.5e-3])), ms)


def test_damage_that_hdf5_would_read_for_ever_is_named(path, monkeypatch):
    monkeypatch.setattr("brainlearn.exchange.graphs.PATIENCE", 0.1)
    nir.write(path, nir.Scale(np.ones(2)))
    content = bytearray(path.read_bytes())
    first_string = content.index(b"GCOL") + 16
    content[first_string : first_string + 16] = bytes(16)  # free space of no length
    path.write_bytes(content)
    with pytest.raises(ValueError, match="it is damaged"):
        bl.from_nir(path, ms)


def test_the_command_drives_a_file_until_it_fires(rng, path, capsys):
    weak = recurrent(rng)
    weak.nodes["feed"] = nir.Linear(weak.nodes["feed"].weight / 100)
    weak.nodes["back"].bias[:] = weak.nodes["read"].bias[:] = 0
    nir.write(path, weak)
    assert main(["simulate", str(path), "--simulator", "numpy"]) == 1
    assert "--dt" in capsys.readouterr().err
    options = ["--dt", "1ms", "--simulator", "numpy", "--duration", "40ms"]
    assert main(["simulate", str(path), *options, "--out", str(path.with_name("out.npz"))]) == 0
    assert len(np.load(path.with_name("out.npz"))["last.spike.i"])
