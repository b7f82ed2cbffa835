"""The CUDA kernels against the interpreter, on host threads or, with --gpu, on a GPU."""

from dataclasses import replace

import brian2 as b2
import callbacks
import images
import numpy as np
import pytest
import torch
from brian2 import ms
from cables import circuit
from language import CORNERS
from networks import NETWORKS, connect, generator, lif, watched
from oracles import assert_close, loss_on_everything
from torch.func import functional_call, jvp

import brainlearn as bl
from brainlearn.backends.cuda import target as cuda
from brainlearn.backends.kernels import memory, runs
from brainlearn.gradients import sampling
from brainlearn.lowering import stages


def wide():
    """Groups of several warps, whose subgroups start and end in the middle of one."""
    source, cells = generator(70, 100 * b2.Hz), lif(139, "total : 1", refractory=0.3 * ms)
    feed = connect(source, cells[5:], "0.05*randn()")
    dense = connect(cells[37:], cells[:101], "0.02*randn()", delay=0.2 * ms)
    sparse = connect(cells, cells, "0.1*randn()", p=0.03, n=2)
    sparse.delay = "0.4*ms*rand()"
    readout = b2.NeuronGroup(35, "y : 1")
    read = connect(cells, readout, model="w : 1\ny_post = w*v_pre : 1 (summed)", on_pre=None)
    monitors = b2.SpikeMonitor(cells[41:130]), b2.PopulationRateMonitor(cells)
    net = watched(source, cells, feed, dense, sparse, readout, read, *monitors)
    return net, [feed.w, dense.w, sparse.w, read.w, cells.tau]


def fixed_fan_out():
    """Its rows are alike in length, and reach their targets in no order."""
    cells = lif(70, "sent : 1", refractory=0.3 * ms)
    code = "v_post += w; sent_pre += w; v_post += 0.1*w; w *= 0.9"
    link = b2.Synapses(cells[3:], cells, "w : 1", on_pre=code)
    link.connect(i=np.arange(67).repeat(37), j=np.random.randint(70, size=67 * 37))
    link.w = "0.02*randn()"
    return watched(cells, link), [link.w, cells.drive]


def noisy():
    source = b2.PoissonGroup(40, 300 * b2.Hz)
    cells = lif(33, "du/dt = -u/ms + xi/sqrt(ms) : 1", reset="v = 0.1*u + 0.01*poisson(3)")
    feed = connect(source, cells)
    return watched(source, cells, feed), [feed.w, cells.drive]


def with_callbacks():
    parts = callbacks.pools(callbacks.a_stimulus_and_a_pool)
    parts.net.add(b2.SpikeMonitor(parts.cells))
    return parts.net, [parts.cells.gain, parts.links.w]


ALL = {**NETWORKS, **CORNERS, "dendrites": circuit, "convolutions": images.plain}
ALL |= {each.__name__: each for each in (wide, fixed_fan_out, noisy, with_callbacks)}
CALL = {"duration": 6 * ms, "trials": 2, "seed": 3}


def results(model, *tensors, **call):
    """Every variable, and the gradient of every parameter and of each input that asks for one."""
    out = model(*(tensor.to(model.device) for tensor in tensors), **call)
    values = {
        f"{name}.{variable}": getattr(out[name], variable)
        for name, member in out.members.items()
        for variable in member.variables
    }
    leaves = [*model.parameters(), *(tensor for tensor in tensors if tensor.requires_grad)]
    found = torch.autograd.grad(loss_on_everything(out), leaves, materialize_grads=True)
    return values, found


def assert_as_interpreted(net, train, device, *tensors, call=CALL, tolerance=1e-9, **options):
    options = {"train": train, "namespace": {}, "dtype": torch.float64, **options}
    expected, slopes = results(bl.mirror(net, backend="torch", **options), *tensors, **call)
    model = bl.mirror(net, backend="cuda", **options).to(device)
    values, gradients = results(model, *tensors, **call)
    assert model.backend == "cuda"
    assert any(value.any() for name, value in expected.items() if name.endswith(".count"))
    assert any(slope.any() for slope in slopes)
    for name, value in values.items():
        assert_close(value, expected[name], tolerance, name)
    for position, (ours, theirs) in enumerate(zip(gradients, slopes, strict=True)):
        assert_close(ours, theirs, 10 * tolerance, f"gradient {position}")


@pytest.mark.parametrize("name", ALL)
def test_values_and_gradients_are_the_interpreters(name, device):
    assert_as_interpreted(*ALL[name](), device)


@pytest.mark.parametrize("name", ["conductance_lif", "summed_variables", "wide"])
def test_single_precision(name, device):
    assert_as_interpreted(*ALL[name](), device, dtype=torch.float32, tolerance=2e-4)


@pytest.mark.parametrize("name", ["stdp", "mixed_delays", "wide"])
def test_sampled_gradients(name, device, monkeypatch):
    monkeypatch.setattr(sampling, "MANY_SYNAPSES", 0)
    monkeypatch.setattr(sampling, "_LEAST_FAN_OUT", 1)
    assert_as_interpreted(*ALL[name](), device)


def test_forward_mode(device):
    net, train = NETWORKS["stdp"]()

    def tangent(model):
        raw = model.trained[0].raw.detach()

        def counts(raw):
            out = functional_call(model, {"trained.0.raw": raw}, (), CALL)
            return next(
                out[name].count for name, each in out.members.items() if each.records_events
            )

        return jvp(counts, (raw,), (torch.ones_like(raw),))[1]

    options = {"train": train, "namespace": {}, "dtype": torch.float64}
    expected = tangent(bl.mirror(net, backend="torch", **options))
    assert expected.any()
    assert_close(tangent(bl.mirror(net, backend="cuda", **options).to(device)), expected, 1e-8)


def in_crews(device, monkeypatch):
    """Returns the sizes of the crews that kernels are then written for."""
    gpu, sizes, write = cuda._gpu(torch.empty(0, device=device).device), [], cuda.cuda_source
    monkeypatch.setattr(gpu, "multiprocessors", max(gpu.multiprocessors, 4))
    monkeypatch.setattr(cuda, "STATE_PER_BLOCK", 1)
    monkeypatch.setattr(cuda, "_SMALLEST_GAINFUL_CREW", 2)
    monkeypatch.setattr(cuda, "cuda_source", lambda *args: sizes.append(args[-1]) or write(*args))
    return sizes


@pytest.mark.parametrize("name", ["stdp", "mixed_delays", "wide", "fixed_fan_out", "dendrites"])
def test_blocks_share_a_trial(name, device, monkeypatch):
    sizes = in_crews(device, monkeypatch)
    monkeypatch.setattr(sampling, "MANY_SYNAPSES", 0)
    monkeypatch.setattr(sampling, "_LEAST_FAN_OUT", 1)
    assert_as_interpreted(*ALL[name](), device, call=CALL | {"duration": 4 * ms})
    assert min(sizes) > 1


@pytest.mark.parametrize("shared", [False, True])
def test_additions_round_as_in_brian(shared, device, monkeypatch):
    sizes = in_crews(device, monkeypatch) if shared else [2]
    source, cells = generator(50, 2000 * b2.Hz), b2.NeuronGroup(40, "v : 1\nu : 1")
    dense = connect(source, cells, "exp(5*randn())")
    repeated = connect(source, cells, "exp(5*randn())", on_pre="u += w", p=0.1, n=3)
    net = b2.Network(source, cells, dense, repeated)
    model = bl.mirror(net, dtype=torch.float64, backend="cuda").to(device)
    out = model(duration=2 * ms)[cells]
    net.run(2 * ms)
    assert out.v[0].tolist() == cells.v[:].tolist()
    assert out.u[0].tolist() == cells.u[:].tolist() and min(sizes) > 1


@pytest.mark.parametrize("name", ["stdp", "mixed_delays"])
def test_without_shared_memory(name, device, monkeypatch):
    gpu = cuda._gpu(torch.empty(0, device=device).device)
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, shared_bytes=0))
    assert_as_interpreted(*ALL[name](), device)


def test_checkpoints_and_short_launches(device, monkeypatch):
    monkeypatch.setattr(memory, "TAPE_BUDGET", 20_000)
    monkeypatch.setattr(runs, "_WORK_PER_LAUNCH", 5000 // cuda.Cuda.speed)
    assert_as_interpreted(*ALL["conductance_lif"](), device)


@pytest.mark.parametrize(("tape", "kept"), [(2**30, 2**30), (30_000, 2**30), (2**30, 40_000)])
def test_large_products_leave_the_time_loop(tape, kept, device, monkeypatch):
    monkeypatch.setattr(memory, "TAPE_BUDGET", tape)
    monkeypatch.setattr(cuda, "_MOST_KEPT_BYTES", kept)
    monkeypatch.setattr(stages, "SMALLEST_MATRIX", 0)
    crossed, summed = set(), set()
    for kind, seen in (stages.ProductOfAllTicks, crossed), (stages.WeightGradient, summed):
        monkeypatch.setattr(kind, "run", lambda *a, run=kind.run, s=seen: (s.add(a[0]), run(*a)))
    first, second, third = lif(40), lif(35, refractory=0.3 * ms), lif(7, dt=0.2 * ms)
    links = connect(first[3:], second), connect(second, second), connect(second, third[1:])
    net = watched(first, second, third, *links)
    assert_as_interpreted(net, [first.drive, *(link.w for link in links)], device)
    assert len(crossed) == 2  # and not the recurrent one
    assert len(summed) == 3


def test_trained_values_are_decoded_as_torch_does(device):
    source, cells = generator(20), lif(9, reset="v = back", namespace={"back": 0.1})
    feed, loop = connect(source, cells, "0.1*rand()", p=0.6), connect(cells, cells)
    train = {
        cells.tau: bl.Trainable(bounds=(3 * ms, 5 * ms)),
        feed.w: bl.Trainable(log=True),
        loop.w: bl.Trainable(mask=torch.rand(81) < 0.5),
        cells.v: None,
        "back": None,
    }
    net, drive = watched(source, cells, feed, loop), (1.2 + torch.rand(2, 9)).requires_grad_()
    options = {"inputs": cells.drive, "dtype": torch.float32, "tolerance": 2e-4}
    assert_as_interpreted(net, train, device, drive, **options)

    model = bl.mirror(net, train=feed.w, backend="cuda").to(device)
    out = model(duration=ms)
    model.trained[0].raw.data += 1
    assert_close(out[feed].w[0], feed.w[:], 1e-6)


def test_values_that_are_not_finite_are_found(device):
    cells = b2.NeuronGroup(3, "dv/dt = gain*v*v/ms : 1\ngain : 1", method="euler")
    cells.v = 1
    model = bl.mirror(b2.Network(cells), cells.gain, cells.v, backend="cuda").to(device)
    gains = torch.tensor([[0, 0, 9.0], [0, torch.nan, 0], [0, 0, -1]], device=device)
    with pytest.raises(bl.DivergenceError, match="element 2"):
        model(gains[:1], duration=3 * ms)
    with pytest.raises(ValueError, match="holds NaN"):
        model(gains[1:2], duration=3 * ms)
    assert model(gains[2:], duration=3 * ms)[cells].v.isfinite().all()


def fed():
    source, cells = b2.SpikeGeneratorGroup(70, [], [] * ms), lif(9)
    feed = connect(source, cells)
    return watched(source, cells, feed), source, feed


FORMS = {
    "float": lambda spikes: spikes.float().requires_grad_(),
    "bool": lambda spikes: spikes,
    "int": lambda spikes: spikes.long(),
    "strided": lambda spikes: spikes.double().permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "sparse": lambda spikes: spikes.float().to_sparse(),
}


@pytest.mark.parametrize("form", FORMS)
def test_input_spikes(form, device):
    net, source, feed = fed()
    spikes = FORMS[form](torch.rand(2, 30, 70) < 0.1)
    assert_as_interpreted(net, [feed.w], device, spikes, inputs=source, call={})


def test_bad_spikes_are_refused(device):
    net, source, _ = fed()
    model = bl.mirror(net, inputs=source, backend="cuda").to(device)

    def sparse(*places):
        indices, values = (
            torch.tensor(places, device=device).T,
            torch.ones(len(places), device=device),
        )
        return torch.sparse_coo_tensor(indices, values, (1, 3, 70), check_invariants=False)

    for spikes in torch.full((1, 3, 70), 0.5, device=device), sparse((0, 1, 69), (0, 1, 69)):
        with pytest.raises(ValueError, match="must be 0 or 1"):
            model(spikes)
    for place in (0, 1, 70), (0, -1, 0), (1, 0, 0):
        with pytest.raises(IndexError, match="outside their shape"):
            model(sparse(place))
