"""The mirror behaves as any other PyTorch module does, and names what is wrong with a call."""

import copy
import io
import pickle

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import DimensionMismatchError, ms, mV
from layers import input_spikes, layer, nudge
from oracles import assert_close
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import brainlearn as bl


@pytest.fixture
def parts():
    return layer()


@pytest.fixture
def model(parts, backend):
    inputs, train = [parts.source, parts.cells.v], [parts.feed.w, "tau_s"]
    model = bl.mirror(parts.net, inputs, train, dtype=torch.float64, backend=backend)
    nudge(model)
    return model


@pytest.fixture
def x():
    return input_spikes(5, 80), 5e-3 * torch.rand(5, 6, dtype=torch.float64)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_copies_run_alike_and_apart(model, parts, x):
    expected = model(*x)[parts.cells].v
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), saved_and_loaded(model)]
    nudge(model)
    for each in copies:
        assert torch.equal(each(*x)[parts.cells].v, expected)
        each.to_brian(parts.net)
    assert not torch.equal(model(*x)[parts.cells].v, expected)
    assert b"brian2" not in pickle.dumps(model)


def test_trials_depend_on_neither_batch_size_nor_earlier_calls(model, parts, x):
    whole = model(*x)[parts.cells].v
    pieces = [model(*batch)[parts.cells].v for batch in DataLoader(TensorDataset(*x), 2)]
    assert_close(torch.cat(pieces), whole, 1e-12)


def test_a_continued_call_equals_one_long_call(parts, backend):
    inputs = [parts.source, parts.cells.v]
    model = bl.mirror(parts.net, inputs, dtype=torch.float64, backend=backend)
    spikes = input_spikes()
    first = model(spikes[:, :77], start := 5e-3 * torch.rand(len(spikes), 6))
    second, whole = model(spikes[:, 77:], start, state=first.state.detach()), model(spikes, start)
    assert_close(second[parts.cells].v, whole[parts.cells].v, 1e-12)
    counts = first[parts.spikes].count + second[parts.spikes].count
    assert torch.equal(counts, whole[parts.spikes].count)


INSTANTS = ["t - lag", "since", "now", "t_in_timesteps*dt", "clip(t/ms, 0, 99)*ms"]
DURATIONS = ["t % (3*ms)", "t - lastspike", "since - now + ms", "t - floor(t/(3*ms))*3*ms"]


@pytest.mark.parametrize("time", INSTANTS + DURATIONS)
def test_a_timed_input_starts_with_the_call_where_it_is_read_at_an_instant(time):
    model = f"""dv/dt = I/ms : 1
                I = wave({time}) : 1
                since = t - lag : second
                now = t : second (constant over dt)
                lag : second"""
    rule = {"threshold": "v > 1", "reset": "v = 0", "refractory": 0.2 * ms, "method": "euler"}
    cells = b2.NeuronGroup(1, model, namespace={"wave": b2.TimedArray([0.7], ms)}, **rule)
    (net := b2.Network(cells)).run(3 * ms)
    net.add(trace := b2.StateMonitor(cells, "I", record=True, when="end"))
    model = bl.mirror(net, "wave", dtype=torch.float64, backend="torch")
    rows = torch.rand(1, 3, dtype=torch.float64)
    assert bl.compare(model, net, rows, simulators="numpy").matches
    cells.namespace["wave"] = b2.TimedArray(np.r_[np.zeros(3 * (time in INSTANTS)), rows[0]], ms)
    net.run(3 * ms)
    assert_close(model(rows)[cells].v[0], cells.v[:], 1e-12)
    assert_close(model(rows)[trace].I[0].T, trace.I, 1e-12)


def test_a_variable_may_be_called_spikes_and_may_be_made_infinite(backend):
    model = "dv/dt = (I - v)/ms : 1\nI : 1\nspikes : 1\nlimit : 1"
    reset = "v = 0; spikes += 1; limit = inf"
    cells = b2.NeuronGroup(2, model, "euler", threshold="v > limit", reset=reset)
    cells.I, cells.limit = [2, 0.9], 1
    net = b2.Network(cells, trace := b2.StateMonitor(cells, "spikes", record=True))
    model = bl.mirror(net, train=cells.I, backend=backend)
    (counts := model(duration=3 * ms)[trace].spikes).sum().backward()
    assert model.trained[0].raw.grad.isfinite().all() and model.trained[0].raw.grad[1] > 0
    assert bl.compare(model, net, duration=3 * ms, simulators="numpy").matches
    net.run(3 * ms)
    assert counts[0].T.tolist() == trace.spikes.tolist()
    net.add(b2.SpikeMonitor(cells, "spikes"))
    with pytest.raises(bl.UnsupportedError, match="records a variable called spikes"):
        bl.mirror(net)


@pytest.mark.parametrize("start", [0, 12345.6789])
def test_refractory_periods_are_whole_steps_at_any_start_time(start, backend):
    cells = b2.NeuronGroup(12, "pause : second", threshold="True", refractory="pause")
    cells.pause = np.arange(1, 13) * 0.1 * ms
    net = b2.Network(cells, spikes := b2.SpikeMonitor(cells))
    net.t_ = start
    out = bl.mirror(net, backend=backend)(duration=4 * ms)
    every_nth = torch.arange(40)[:, None] % torch.arange(1, 13) == 0
    assert torch.equal(out[spikes].spikes[0].bool(), every_nth)
    net.run(4 * ms, namespace={})
    assert out[spikes].count[0].tolist() == spikes.count[:].tolist()


@pytest.mark.parametrize(
    ("make_optimiser", "steps"), [(torch.optim.Adam, 20), (torch.optim.LBFGS, 1)]
)
def test_it_trains_between_other_layers(model, parts, x, make_optimiser, steps):
    layers = nn.ModuleList([nn.Linear(6, 6), model, nn.Linear(6, 1)]).double()
    before = [each.clone() for each in layers.parameters()]
    optimiser = make_optimiser(layers.parameters(), lr=0.01)

    def closure():
        optimiser.zero_grad()
        out = model(x[0][:, :30], 1e-3 * layers[0](x[1] / 5e-3))
        loss = (layers[2](out[parts.cells].v / 1e-2) - 1).square().mean()
        loss.backward()
        return loss

    losses = [optimiser.step(closure).item() for _ in range(steps)]
    assert closure() < 0.8 * losses[0]
    assert not any(map(torch.equal, before, layers.parameters()))
    layers.load_state_dict(layers.state_dict())


def test_modes_without_gradients_give_the_same_values(model, parts, x):
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            plain = model(*x)[parts.cells].v
        assert not plain.requires_grad
    out = model(*x)
    with torch.no_grad():
        out[parts.spikes].spikes.sum()
    assert out[parts.spikes].spikes.requires_grad
    tracked = out[parts.cells].v
    assert_close(tracked, plain, 1e-12)
    tracked.sum().backward()
    assert all(each.grad.any() for each in model.parameters())


def test_second_derivative_is_right_or_refused(model, parts, x):
    tau = model.trained[1].raw

    def slope(**options):
        return torch.autograd.grad(model(*x)[parts.cells].g.sum(), tau, **options)[0]

    try:
        (curvature,) = torch.autograd.grad(slope(create_graph=True).sum(), tau)
    except RuntimeError as error:
        assert model.backend != "torch" and ("twice" in str(error) or "second" in str(error))
        return
    tau.data += 1e-5
    above = slope()
    tau.data -= 2e-5
    assert_close(curvature, (above - slope()) / 2e-5, 1e-5)


@pytest.mark.parametrize("duration", [5 * ms, 11 * ms])
def test_sparse_spikes_of_another_length_get_the_dense_gradient(model, parts, x, duration):
    dense, sparse = x[0].double().requires_grad_(), x[0].double().to_sparse().requires_grad_()
    for spikes in dense, sparse:
        model(spikes, x[1], duration=duration)[parts.cells].v.sum().backward()
    assert dense.grad.any()
    assert_close(sparse.grad.to_dense() * x[0], dense.grad * x[0], 1e-12)


def test_to_moves_everything(parts):
    model = bl.mirror(parts.net, parts.source, [parts.feed.w], backend="torch")
    assert model(input_spikes(1, 5))[parts.cells].v.dtype is torch.float32
    fresh = bl.mirror(parts.net, parts.source, [parts.feed.w], dtype=torch.float64, backend="torch")
    spikes = input_spikes(1, 80)
    assert torch.equal(model.to(torch.float64)(spikes)[parts.cells].v, fresh(spikes)[parts.cells].v)
    with pytest.raises(TypeError, match="float32 or float64"):
        model.half()(spikes)
    with pytest.raises(ValueError, match="is on cpu, but the model is on meta"):
        fresh.to("meta")(spikes)


def test_bad_calls_are_named(model, parts, x):
    spikes, start = x
    foreign = bl.mirror(layer(size=3).net, backend="torch")(duration=0.1 * ms).state
    for tensors, options, error, complaint in [
        ((spikes,), {}, ValueError, "expected 2 tensors"),
        ((*x, 5 * ms), {}, ValueError, "options go by name"),
        ((spikes[0], start), {}, ValueError, r"\(batch, steps, 5\)"),
        ((spikes, start[:, :2]), {}, ValueError, r"\(batch, 6\)"),
        ((spikes, start[:2]), {}, ValueError, "batch size"),
        ((spikes[:0], start[:0]), {}, ValueError, "empty"),
        ((2 * spikes, start), {}, ValueError, "0 or 1"),
        ((spikes * torch.nan, start), {}, ValueError, "0 or 1"),
        ((spikes, start * torch.nan), {}, ValueError, "NaN"),
        ((spikes, np.ones((5, 6)) * mV), {}, TypeError, "tensor in SI units"),
        ((spikes, start * 1j), {}, TypeError, "real numbers"),
        (x, {"duration": 100}, DimensionMismatchError, "units of time"),
        (x, {"duration": -ms}, ValueError, "negative"),
        (x, {"duration": [1, 2] * ms}, ValueError, "single time"),
        (x, {"duration": 1e12 * ms}, ValueError, "limit"),
        (x, {"trials": 2.5}, TypeError, "whole number"),
        (x, {"state": start}, TypeError, "earlier result"),
        (x, {"state": foreign}, ValueError, "another network"),
    ]:
        with pytest.raises(error, match=complaint):
            model(*tensors, **options)
    with pytest.raises(KeyError, match="no results for 'nobody'"):
        model(*x)["nobody"]
    with pytest.raises(AttributeError, match=r"out\.events"):
        _ = model(*x)[parts.spikes].i
    with pytest.raises(KeyError, match="not one of the trained"):
        model.value(parts.cells.tau)


def test_an_unknown_name_to_train_is_shown_the_known_ones(parts):
    with pytest.raises(KeyError, match=rf"'w'; it has .*'{parts.feed.name}\.w'.*'tau_s'"):
        bl.mirror(parts.net, train="w")
