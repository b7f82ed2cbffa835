"""What the kernels do beyond arithmetic: inputs, tiles, threads, checkpoints and memory."""

import os
import signal
import threading

import brian2 as b2
import pytest
import torch
from brian2 import Hz, ms
from networks import NETWORKS, connect, generator, lif, watched
from oracles import assert_close, assert_matches_brian, assert_same_gradients, gradients

import brainlearn as bl
from brainlearn.backends.kernels import memory, runs


@pytest.fixture
def layered():
    source, cells = generator(70, name="source"), lif(45, name="cells")
    feed, loop = connect(source, cells), connect(cells, cells, "0.05*randn()", where="i != j")
    return watched(source, cells, feed, loop), [feed.w, loop.w, cells.v], source


def spikes(trials=3, steps=60):
    return (torch.rand(trials, steps, 70) < 0.03).double()


def mirror_of(layered):
    net, train, source = layered
    return bl.mirror(net, source, train, {}, torch.float64, "cpp")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_gradients_reach_input_spikes_in_every_tile_and_thread(layered, threads):
    net, train, source = layered
    threads(2)
    assert_same_gradients(net, train, spikes(47).requires_grad_(), inputs=source)


def test_gradients_reach_timed_arrays_variables_and_rates():
    namespace = {"field": b2.TimedArray([[0.0] * 5], dt=0.4 * ms)}
    source, cells = b2.PoissonGroup(9, 0 * Hz), lif(5, namespace=namespace)
    cells.run_regularly("v += 0.01*field(t, i) + 0.01*randn()")
    feed = connect(source, cells)
    inputs = [namespace["field"], cells.drive, cells.v, source.rates]
    shapes = {(4, 15, 5): 1, (4, 5): 3, (4, 9): 500}
    field, drive, rates = (torch.rand(shape).double() * size for shape, size in shapes.items())
    tensors = [each.requires_grad_() for each in (field, drive, drive / 4, rates)]
    assert_same_gradients(watched(source, cells, feed), [feed.w], *tensors, inputs=inputs)


def test_every_form_of_the_same_spikes_gives_the_same_result(layered):
    model, dense = mirror_of(layered), spikes()
    sparse = dense.to_sparse()
    halves = torch.sparse_coo_tensor(
        sparse.indices().repeat(1, 2), sparse.values().repeat(2) / 2, check_invariants=True
    )
    forms = [sparse, halves, dense.to_sparse(2), dense.bool(), dense.float(), dense.int()]
    forms += [dense.permute(order).contiguous().permute(order) for order in [(1, 0, 2), (0, 2, 1)]]
    expected = bl.mirror(layered[0], layered[2], None, {}, torch.float64, "torch")(dense)["cells"].v
    for form in forms:
        assert_close(model(form)["cells"].v, expected)


@pytest.mark.parametrize("value", [2, 0.5, -1, torch.nan])
def test_spikes_other_than_0_and_1_are_refused(layered, value):
    model, dense = mirror_of(layered), spikes()
    dense[2, 59, 69] = value
    for form in [dense, dense.float(), dense.to_sparse(), *[dense.byte()] * (value == 2)]:
        with pytest.raises(ValueError, match="'source' must be 0 or 1"):
            model(form)


def test_sparse_spikes_outside_their_shape_are_refused(layered):
    stray = torch.sparse_coo_tensor([[0], [5], [7000]], [1.0], (1, 60, 70), check_invariants=False)
    with pytest.raises(IndexError, match="outside their shape"):
        mirror_of(layered)(stray)


@pytest.mark.parametrize("name", ["stdp", "mixed_delays", "clocks_and_events"])
def test_checkpoints_and_short_launches_leave_the_gradient_as_it_was(name, monkeypatch):
    net, train = NETWORKS[name]()
    model, call = bl.mirror(net, None, train, {}, torch.float64, "cpp"), {"duration": 12 * ms}
    whole = gradients(model, trials=3, **call)
    monkeypatch.setattr(memory, "TAPE_BUDGET", 1)
    monkeypatch.setattr(runs, "_WORK_PER_LAUNCH", 10_000)
    for ours, expected in zip(gradients(model, trials=3, **call), whole, strict=True):
        assert_close(ours, expected, 1e-12)


@pytest.mark.parametrize("name", ["stdp", "mixed_delays"])
def test_the_last_segment_is_recomputed_only_for_a_second_gradient(name, monkeypatch):
    net, train = NETWORKS[name]()
    model, launch, ticks = (
        bl.mirror(net, None, train, {}, torch.float64, "cpp"),
        runs.Run._launch,
        [],
    )

    def counted(run, direction, tensors, states, tape, log, segment, *args, **options):
        ticks.append(0 if direction else segment[1] - segment[0])
        sizes.append(run._ticks * 3 * (run._compiled.tape_bytes + run._compiled.log_rate))
        launch(run, direction, tensors, states, tape, log, segment, *args, **options)

    def twice():
        values = model(duration=40 * ms, trials=3).state.values.values()
        loss = sum(each.square().sum() for each in values if each.requires_grad)
        for _ in range(2):
            ticks.clear()
            yield torch.autograd.grad(loss, [*model.parameters()], retain_graph=True), sum(ticks)

    sizes = []
    monkeypatch.setattr(runs.Run, "_launch", counted)
    (expected, _), _ = twice()
    monkeypatch.setattr(memory, "TAPE_BUDGET", sizes[-1] * 2 // 3)
    (first, spared), (second, whole) = twice()
    assert 0 < spared < 0.6 * whole
    for ours, theirs in zip([*first, *second], 2 * expected, strict=True):
        assert_close(ours, theirs, 1e-12)


def test_gradients_flow_back_through_a_carried_state(layered):
    model, x = mirror_of(layered), spikes()
    halves = model(x[:, 25:], state=model(x[:, :25]).state)
    found = [
        torch.autograd.grad(out["cells"].v.sum(), [*model.parameters()])
        for out in (halves, model(x))
    ]
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected)


def test_graphs_that_are_alive_together_keep_their_own_tapes(layered):
    model, first, second = mirror_of(layered), spikes(), spikes()
    weights = next(model.parameters())
    (expected,) = torch.autograd.grad(model(first)["cells"].v.sum(), weights)
    loss = model(first)["cells"].v.sum()
    for _ in range(2):
        model(second)["cells"].v.sum().backward()
        assert_close(torch.autograd.grad(loss, weights, retain_graph=True)[0], expected, 0)


def test_memory_is_used_again_only_when_its_results_are_gone(layered, monkeypatch):
    model, first, second = mirror_of(layered), spikes(), spikes()
    weights = next(model.parameters())

    def results(x):
        v = model(x)["cells"].v
        return v, model(x).state.values["cells.v"], *torch.autograd.grad(v.sum(), weights)

    expected = [results(first), results(second)]
    monkeypatch.setattr(memory, "_WORTH_REUSING", range(2**30))
    results(second)
    for ours, theirs in zip([results(first), results(second)], expected, strict=True):
        assert all(map(torch.equal, ours, theirs))


def test_a_tape_outlives_hooks_that_detach_what_autograd_saves(layered):
    model, first, second = mirror_of(layered), spikes(), spikes()
    weights = next(model.parameters())
    (expected,) = torch.autograd.grad(model(first)["cells"].v.sum(), weights)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        loss = model(first)["cells"].v.sum()
        model(second)
    assert_close(torch.autograd.grad(loss, weights)[0], expected, 0)


def test_a_call_that_cannot_fit_is_refused_with_an_estimate():
    cells = lif(1000)
    model = bl.mirror(b2.Network(cells, b2.StateMonitor(cells, "v", True)), backend="cpp")
    with pytest.raises(MemoryError, match=r"about 37\d\d\d\.\d GiB"):
        model(duration=1000 * b2.second, trials=1000)


def test_denormals_are_flushed_only_during_a_call():
    cells = lif(3)
    bl.mirror(b2.Network(cells), backend="cpp")(duration=1 * ms)
    assert torch.tensor(1e-38) / 100 > 0


def test_ctrl_c_stops_a_long_run_and_the_model_still_works(ctrl_c):
    cells = lif(100_000)
    model = bl.mirror(b2.Network(cells), backend="cpp")
    expected = model(duration=1 * ms)[cells].v
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model(duration=100 * b2.second, trials=100)  # 10**13 updates, which would take an hour
    assert torch.equal(model(duration=1 * ms)[cells].v, expected)


def test_a_mean_over_synapses_is_zero_for_a_neuron_that_has_none():
    sources, targets = lif(40), b2.NeuronGroup(20, "y : 1")
    model = "w : 1\ny_post = w*v_pre/N_incoming/N_outgoing : 1 (summed)"
    means = connect(sources, targets, model=model, where="j != 9 and i != 5", on_pre=None)
    net = b2.Network(sources, targets, means)
    assert_same_gradients(net, [means.w, sources.drive], call={"duration": 1 * ms})
    assert_matches_brian(net, 1 * ms, "cpp")


def test_editing_a_result_or_an_input_changes_no_other_result():
    cells = lif(4, "delay : second")
    model = bl.mirror(watched(cells), cells.delay, namespace={}, backend="torch")
    x = torch.ones(1, 4)
    first = model(x, duration=0 * ms)[cells]
    for tensor in (x, first.v, first.drive):
        tensor.zero_()
    assert first.delay.tolist() == [[1, 1, 1, 1]]
    second = model(x, duration=0 * ms)[cells]
    assert_close(second.v[0], cells.v[:], 1e-6)
    assert_close(second.drive[0], cells.drive[:], 1e-6)


def test_an_unread_result_that_divides_by_zero_spoils_no_gradient():
    cells = lif(3, "ratio : 1")
    cells.run_regularly("ratio = v/(t/ms) + log(v*t/ms + t/ms)")
    found = []
    for backend in ("torch", "cpp"):
        model = bl.mirror(b2.Network(cells), None, [cells.v], {}, torch.float64, backend)
        found += torch.autograd.grad(model(duration=1 * ms)[cells].v.sum(), [*model.parameters()])
    assert found[0].isfinite().all()
    assert_close(*found)
