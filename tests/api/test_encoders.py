"""Encoders, readouts and penalties, against Brian2 and against cases worked by hand."""

import copy
import io

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, ms, mV
from oracles import assert_close
from torch.utils.data import DataLoader

import brainlearn as bl
from brainlearn.encoders import collate, events, latency, poisson


def places(spikes):
    assert spikes.is_sparse and spikes.to_dense().max() <= 1
    assert torch.equal(spikes.indices(), spikes.to_dense().nonzero().T)
    return [tuple(place) for place in spikes.indices().T.tolist()]


def test_poisson_spikes_are_independent_draws_in_each_step():
    spikes = poisson(np.tile([0, 20, 300, 1000], (400, 1)) * Hz, 50 * ms, 1 * ms)
    assert places(spikes) and spikes.shape == (400, 50, 4)
    dense, chances = spikes.to_dense(), torch.tensor([0, 0.02, 0.3, 1])
    assert (
        (dense.mean((0, 1)) - chances).abs() <= 4 * (chances * (1 - chances) / 2e4).sqrt()
    ).all()
    assert (dense[:, :, 2].mean(0) - 0.3).abs().max() < 0.1  # the first and last steps too
    assert abs(dense[:, :, 2].sum(1).var() / (50 * 0.3 * 0.7) - 1) < 0.25


def test_a_generator_fixes_poisson_spikes():
    def draw(seed):
        generator = torch.Generator().manual_seed(seed)
        return places(poisson(torch.full((2, 9), 200), 20 * ms, generator=generator))

    assert draw(1) == draw(1) != draw(2)


def test_larger_values_spike_earlier():
    spikes = latency(torch.tensor([[1, 0.7, 0, 1e-9]]), 10 * ms, 1 * ms)
    assert places(spikes) == [(0, 0, 0), (0, 3, 1), (0, 9, 3)]


def test_events_fall_in_the_steps_that_brian_gives_them():
    times = np.concatenate([np.arange(60) * 0.1, 6 * np.random.rand(60)]) * ms
    source = b2.SpikeGeneratorGroup(120, np.arange(120), times)
    monitor = b2.SpikeMonitor(source)
    b2.Network(source, monitor).run(7 * ms, namespace={})
    steps = np.round(monitor.t[:] / (0.1 * ms)).astype(int)
    expected = sorted(zip([0] * 120, steps.tolist(), monitor.i[:].tolist(), strict=True))
    assert places(events([(times, np.arange(120))], 120)) == expected
    for variables in (monitor.t, monitor.i), (source.spike_time, source.neuron_index):
        assert places(events([variables], 120)) == expected


CROWDED = [([3.2, 0.1, 0.2, 0.3, 1.5, 0.4] * ms, [0, 0, 0, 0, 0, 1]), ([] * ms, [])]


def test_an_event_whose_step_is_taken_moves_to_the_next_free_one():
    spikes = events(CROWDED, 2, dt=1 * ms)
    assert spikes.shape == (2, 5, 2)
    assert places(spikes) == [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 2, 0), (0, 3, 0), (0, 4, 0)]


def test_events_are_lost_only_on_request():
    with pytest.raises(ValueError, match="1 events fall after the duration: allow 5"):
        events(CROWDED, 2, 4 * ms, 1 * ms)
    assert len(places(events(CROWDED, 2, 4 * ms, 1 * ms, crop=True))) == 5
    merged = events(CROWDED, 2, 4 * ms, 1 * ms, merge=True)
    assert places(merged) == [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 3, 0)]


CAMERA = np.dtype([("x", "u1"), ("y", "u1"), ("t", "i8"), ("p", "?")])


def test_camera_and_cochlea_events_are_read_as_tonic_gives_them():
    camera = np.array([(33, 20, 2000, True), (1, 0, 999, False)], CAMERA)
    assert places(events([camera], (34, 30, 2), dt=1 * ms)) == [(0, 0, 1), (0, 2, 50 * 34 + 33)]
    cochlea = np.array([(1500, 699, 1)], [("t", int), ("x", int), ("p", int)])
    assert places(events([cochlea], (700, 1, 1), dt=1 * ms)) == [(0, 1, 699)]


def test_a_data_loader_batches_recordings_of_different_lengths():
    examples = [(events([each], 2, dt=1 * ms), label) for label, each in enumerate(CROWDED[::-1])]
    spikes, labels = next(iter(DataLoader(examples, 2, collate_fn=collate)))
    assert places(spikes) == places(events(CROWDED[::-1], 2, dt=1 * ms))
    assert spikes.shape == (2, 5, 2) and labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda: poisson([[20000]], 1 * ms), "one spike a step"),
        (lambda: poisson([[np.nan]], 1 * ms), "between 0 and"),
        (lambda: poisson([[2]] * mV, 1 * ms), "frequencies"),
        (lambda: poisson([20], 1 * ms), r"\(batch, neurons\)"),
        (lambda: poisson([[20]], 100), "duration needs units of time"),
        (lambda: poisson([[20]], -1 * ms), "duration must be one positive time"),
        (lambda: poisson([[20]], [1, 2] * ms), "duration must be one positive time"),
        (lambda: latency([[255]], 1 * ms), "between 0 and 1"),
        (lambda: events([([1], [0])], 2), "need units"),
        (lambda: events([([-1] * ms, [0])], 2), "between 0 and"),
        (lambda: events([([1] * ms, [2])], 2), "within the size"),
        (lambda: events([([1] * ms, [0, 1])], 2), "one neuron for each time"),
        (lambda: events([np.array([(0, 0, 1, 0), (0, 0, 1, 1)], CAMERA)], (2, 2)), "polarities"),
        (lambda: events(np.zeros(3, CAMERA), (2, 2, 2)), "is a list"),
    ],
)
def test_bad_input_is_named(encode, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encode()


@pytest.fixture
def regular():
    """Neurons that gain 0, 1/8 and 1/2 of their threshold in each of 20 steps of 1 ms."""
    model = "dv/dt = gain/ms : 1\ngain : 1"
    cells = b2.NeuronGroup(3, model, threshold="v > 0.99", reset="v = 0", dt=1 * ms, method="euler")
    cells.gain = [0, 1 / 8, 1 / 2]
    net = b2.Network(cells, b2.SpikeMonitor(cells, name="spikes"))
    net.add(b2.StateMonitor(cells, "v", True, name="trace"))
    model = bl.mirror(net, train=[cells.gain], namespace={}, backend="torch")
    return model(duration=20 * ms, trials=2), model.trained[0].raw


def test_readouts(regular):
    out, gain = regular
    assert_close(bl.readouts.rate(out, "spikes")[1], [0, 100, 500], 1e-6)
    assert_close(bl.readouts.peak(out["trace"].v, unit=0.5)[1], [0, 7 / 4, 1], 1e-6)
    assert_close(bl.readouts.mean(out["trace"].v)[1], [0, 62 / 160, 1 / 4], 1e-6)
    assert_close(bl.readouts.mean(out["trace"].v > 0)[1], [0, 17 / 20, 1 / 2], 1e-6)
    assert bl.readouts.by_class(torch.arange(6.0)[None], 2).tolist() == [[1, 4]]
    first = bl.readouts.first_spike_time(out, "spikes")
    assert_close(first[1], [0.02, 0.007, 0.001], 1e-6)
    assert (torch.autograd.grad(first.sum(), gain)[0] < 0).all()


def test_penalties_push_rates_into_their_range(regular):
    out, gain = regular
    assert_close(bl.penalties.rate_target(out, "spikes", 100 * Hz), (1 + 0 + 16) / 3, 1e-6)
    penalty = bl.penalties.rate_range(out, "spikes", 50 * Hz, 250 * Hz)
    assert_close(penalty, (1 + 0 + 1) / 3, 1e-6)
    assert torch.autograd.grad(penalty, gain)[0].sign().tolist() == [-1, 0, 1]
    with pytest.raises(ValueError, match="as in 20"):
        bl.penalties.rate_target(out, "spikes", 20)


def reloaded(spikes):
    torch.save(spikes, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "handled",
    [
        lambda x: x,
        lambda x: x.to_dense()[:1].double(),
        lambda x: torch.cat([x, x], 1).index_select(0, torch.tensor([1])),
        lambda x: collate([(x[0], 1), (x[1], 2)])[0],
        copy.deepcopy,
        reloaded,
    ],
)
def test_spikes_are_refused_by_a_group_with_another_step(handled):
    source = b2.SpikeGeneratorGroup(3, [], [] * ms, dt=1 * ms)
    net = b2.Network(source, spikes := b2.SpikeMonitor(source))
    model, rates = bl.mirror(net, source, backend="torch"), torch.full((2, 3), 300.0)
    x = handled(poisson(rates, 9 * ms, 1 * ms))
    assert model(x)[spikes].count.tolist() == x.to_dense().sum(1).tolist()
    assert type(model(x)[spikes].spikes) is torch.Tensor
    for run in model, lambda x: bl.simulate(net, {source: x}, "numpy"):
        with pytest.raises(ValueError, match="dt = 100. us, but it has dt = 1. ms"):
            run(handled(poisson(rates, 9 * ms)))


def recording(times, polarities=0):
    found = np.zeros(len(times), [("x", "u1"), ("y", "u1"), ("p", "i1"), ("t", times.dtype)])
    found["x"], found["t"], found["p"] = np.arange(len(times)), times, polarities
    return found


MICROSECONDS = np.arange(40) * 1500


@pytest.mark.parametrize(
    ("times", "options", "complaint"),
    [
        (MICROSECONDS / 1e6, {"unit": b2.second}, "unit=second"),
        ((MICROSECONDS / 1e3).astype("f2"), {"unit": ms}, "unit=ms"),
        (MICROSECONDS // 1000, {"unit": ms}, "unit=ms"),
        (MICROSECONDS + 1_700_000_000_000_000, {"start": "first"}, "own clock"),
        (MICROSECONDS.astype("u4") + 400_000, {"start": 400 * ms}, "own clock"),
    ],
)
def test_times_in_another_unit_or_on_another_clock_are_not_guessed_at(times, options, complaint):
    def encode(times, **options):
        return events([recording(times)], (40, 1, 2), 60 * ms, 1 * ms, crop=True, **options)

    with pytest.raises(ValueError, match=complaint):
        encode(times)
    assert places(encode(times, **options)) == places(encode(MICROSECONDS))


def test_narrow_times_fall_in_the_steps_of_their_exact_values():
    times = np.random.default_rng(0).uniform(0, 1.2, 50).astype("f2")
    spikes = events([(b2.Quantity(times, dim=ms.dim), np.arange(50))], 50)
    steps = (times.astype(float) / 1e-4 + 1e-3).astype(int)
    assert places(spikes) == sorted((0, step, k) for k, step in enumerate(steps))


def test_polarities_may_be_minus_one_and_one():
    signed, plain = (recording(MICROSECONDS[:2], each) for each in ([-1, 1], [0, 1]))
    assert places(events([signed], (2, 1, 2))) == places(events([plain], (2, 1, 2)))


def test_the_trainer_takes_a_sparse_dataset_as_it_is():
    source, cells = b2.SpikeGeneratorGroup(2, [], [] * ms, dt=ms), b2.NeuronGroup(1, "v : 1", dt=ms)
    (feed := b2.Synapses(source, cells, "w : 1", on_pre="v += w", dt=ms)).connect()
    feed.w = 1
    model = bl.mirror(b2.Network(source, cells, feed), source, [feed.w], backend="torch")
    examples = [(events([each], 2, dt=1 * ms), len(each[0])) for each in CROWDED]
    trainer = bl.Trainer(model, lambda model, x, count: (model(x)[cells].v[:, 0] - count).abs())
    assert trainer.evaluate(examples)["loss"] == 0
