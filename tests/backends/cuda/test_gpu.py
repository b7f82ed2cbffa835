"""What only a real GPU can show. The kernels' and brian2cuda's own tests run without one too."""

import copy
import json

import brian2 as b2
import pytest
import torch
from brian2 import ms
from networks import NETWORKS, connect, lif, watched
from oracles import assert_close, assert_matches_brian, assert_same_gradients, gradients

import brainlearn as bl
from brainlearn.cli.main import main


@pytest.mark.parametrize("backend", ["torch", "cuda"])
@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_brian(name, backend):
    net, _ = NETWORKS[name]()
    assert assert_matches_brian(net, 15 * ms, backend, device="cuda") > 0


@pytest.mark.parametrize("name", NETWORKS)
def test_interpreter_has_the_same_gradients_on_a_gpu(name):
    net, train = NETWORKS[name]()
    call = {"duration": 6 * ms, "trials": 2}
    assert_same_gradients(net, train, backend="torch", device="cuda", call=call)


def large():
    source, cells = b2.PoissonGroup(1100, 50 * b2.Hz), lif(1300, refractory=1 * ms)
    feed = connect(source, cells, "0.02*randn()")
    dense = connect(cells[77:], cells[:1001], "0.01*randn()")
    sparse = connect(cells, cells, "0.05*randn()", p=0.03, n=2)
    sparse.delay = "ms*rand()"
    return watched(source, cells, feed, dense, sparse), [feed.w, dense.w, sparse.w, cells.tau]


def test_large_network_has_the_gradients_of_the_cpu_kernels():
    net, train = large()
    call = {"duration": 10 * ms, "trials": 5}
    expected = gradients(bl.mirror(net, train=train, dtype=torch.float64), **call)
    actual = gradients(bl.mirror(net, train=train, dtype=torch.float64).to("cuda"), **call)
    for ours, theirs in zip(actual, expected, strict=True):
        assert theirs.any()
        assert_close(ours, theirs, 1e-8)


def test_a_seed_fixes_every_bit_on_any_stream():
    net, train = large()
    model = bl.mirror(net, train=train).to("cuda")
    assert model.backend == "cuda"
    first = model(duration=50 * ms, trials=300, seed=1).state.values
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        again = copy.deepcopy(model)(duration=50 * ms, trials=300, seed=1).state.values
        assert all(torch.equal(first[name], again[name]) for name in first)


def test_a_monitors_times_are_on_the_gpu_too():
    trace = b2.StateMonitor(cells := lif(2), "v", record=True)
    out = bl.mirror(net := b2.Network(cells, trace)).to("cuda")(duration=ms)[trace]
    net.run(ms)
    assert out.t.device == out.v.device and out.t.tolist() == trace.t_.tolist()


def test_digits_are_learnt_and_scored_on_the_gpu(tmp_path):
    options = ["--device", "cuda", "--simulator", "cuda_standalone", "--out", str(tmp_path / "run")]
    assert main(["train", "ei-mnist", *options]) == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert metrics["spike_mismatches"] == 0 < metrics["spikes_compared"]
    assert metrics["test_accuracy"] >= 0.78


def test_a_training_step_can_be_captured_in_a_graph():
    source, cells = b2.SpikeGeneratorGroup(300, [], [] * ms), lif(200)
    feed, trace = connect(source, cells, "0.02*randn()"), b2.StateMonitor(cells, "v", True)
    model = bl.mirror(b2.Network(source, cells, feed, trace), source, feed.w).to("cuda")
    spikes, graph = torch.rand(4, 50, 300, device="cuda") < 0.02, torch.cuda.CUDAGraph()

    def gradient():
        return torch.autograd.grad(model(spikes)[trace].v.square().mean(), [*model.parameters()])[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        gradient()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = gradient()
    spikes.copy_(spikes.flip(1))
    graph.replay()
    assert_close(captured, gradient(), 1e-4)
