"""Python in a network: callbacks, and functions for NumPy."""

import copy
import math
import pickle
from collections import deque

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, ms, mV, nA
from callbacks import NOISY, STIMULI, TRACED, N, noisy_cues, order_statistics, pools, sets_of_spikes
from oracles import assert_as_recorded, assert_close, assert_matches_brian, assert_same_gradients
from scipy import special

import brainlearn as bl


def mirrored(net, **options):
    return bl.mirror(net, **{"namespace": {}, "dtype": torch.float64, "backend": "torch"} | options)


def assert_compares(net, duration=10 * ms, simulators=None, **options):
    model = mirrored(net, **options)
    report = bl.compare(
        model, net, duration=duration, trials=2, simulators=simulators, namespace={}
    )
    assert report.matches and report.spikes_compared, report
    return model


@pytest.mark.parametrize("make", TRACED)
def test_traced_callbacks_have_brians_values_and_the_interpreters_gradients(make):
    net, train = pools(make).net, ["cells.gain", "links.w", "cells.s"]
    model = assert_same_gradients(net, train, call={"duration": 3 * ms})
    assert not model.program.stimuli
    out = model(duration=10 * ms, trials=2)
    net.run(10 * ms, namespace={})
    assert_as_recorded(out, net)


@pytest.mark.parametrize("make", TRACED + NOISY)
def test_their_gradients_agree_with_central_differences(make):
    parts = pools(make)
    parts.cells.thresholder["spike"].active = False
    model = mirrored(parts.net, train=["cells.v", "cells.s"])

    def loss():
        out = model(duration=0.5 * ms, seed=0)["cells"]
        return sum(((k + 1) * out.v + out.pooled)[0, k] for k in range(N)) + out.level.sum()

    for parameter, gradient in zip(
        model.parameters(), torch.autograd.grad(loss(), [*model.parameters()]), strict=True
    ):
        step = 1e-7 * torch.randn_like(parameter)
        with torch.no_grad():
            parameter += step
            above = loss()
            parameter -= 2 * step
            assert_close((gradient * step).sum(), (above - loss()) / 2, 1e-5)


@pytest.mark.parametrize("make", STIMULI + NOISY)
def test_stimuli_get_the_same_draws_on_both_sides(make):
    net = pools(make, **{"dt": 0.5 * ms} if make is noisy_cues else {}).net
    before = np.random.get_state()[1].copy()
    model = assert_compares(net)
    assert model.program.stimuli and (np.random.get_state()[1] == before).all()
    first = model(duration=4 * ms, trials=2, seed=1)
    resumed, whole = (
        model(duration=3 * ms, state=first.state),
        model(duration=7 * ms, trials=2, seed=1),
    )
    assert_close(resumed["cells"].v, whole["cells"].v)


@pytest.mark.parametrize("make", NOISY)
def test_kernels_take_a_traced_callbacks_random_numbers(make):
    assert_same_gradients(pools(make).net, ["cells.gain", "cells.s"], call={"duration": 3 * ms})


def test_a_stimulus_is_as_it_was_when_mirrored_and_leaves_the_users_objects_alone():
    calls = []

    def make(p):
        def callback():
            calls.append(1)
            p.cells.cue = len(calls) + np.random.rand()

        return callback

    model = mirrored(pools(make).net, train=["cells.gain"], backend="cpp", dtype=torch.float32)
    assert not calls
    calls += [1] * 50
    cue = copy.deepcopy(model)(duration=ms, trials=3)["cells"].cue[:, 0]
    assert len(calls) == 50 and cue.floor().tolist() == [10] * 3 and len(cue.unique()) == 3
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(model)


def test_pooling_costs_as_much_as_there_are_cells():
    size = 600
    cells = b2.NeuronGroup(size, "ds/dt = -s/ms : 1\na : 1\nb : 1\nc : 1", method="euler")
    blocks = np.kron([[1.7, 0.3], [0.2, 1]], np.ones((size // 2, size // 2)))
    profile = np.fft.rfft(np.cos(np.linspace(0, 2 * np.pi, size, endpoint=False)) + 0.3)

    def callback():
        cells.a, cells.b = sum(cells.s), blocks @ cells.s
        cells.c = np.fft.irfft(profile * np.fft.rfft(cells.s))

    cells.s = "rand()"
    net = b2.Network(cells, b2.NetworkOperation(callback))
    assert sum(operation.size for operation in mirrored(net).program.operations) < 40 * size
    assert_matches_brian(net, 0.3 * ms, "torch")


def test_kicks_to_many_random_cells_cost_as_much_as_there_are_cells():
    cells = b2.NeuronGroup(700, "dv/dt = -v/ms : 1", method="euler")

    def callback():
        cells.v[np.random.choice(700, 300)] += 0.1

    program = mirrored(b2.Network(cells, b2.NetworkOperation(callback))).program
    assert sum(operation.size for operation in program.operations) < 10 * 700


@pytest.mark.parametrize("make", [noisy_cues, NOISY[0]])
def test_a_mirror_that_runs_python_trains_and_resumes(make, tmp_path):
    def loss(model, wanted):
        return (model(duration=ms, trials=len(wanted))["cells"].v.mean(1) - wanted).square()

    net = pools(make).net
    first, second = (mirrored(net, train=["cells.gain"]) for _ in range(2))
    for model, resume in (first, False), (second, True):
        trainer = bl.Trainer(model, loss, out=tmp_path, progress=False)
        trainer.fit((torch.ones(4),), epochs=2, batch_size=2, resume=resume)
    assert (first.value("cells.gain") != net["cells"].gain[:]).any()
    ends = [each(duration=3 * ms, seed=1)["cells"].v for each in (first, copy.deepcopy(second))]
    assert_close(*ends)


def test_a_synced_network_with_a_callback_still_compares():
    parts = pools(TRACED[2], when="end")
    model = bl.mirror(parts.net, train=["links.w"], namespace={})
    with torch.no_grad():
        model.trained[0].raw *= 1.5
    model.to_brian(rebuilt := pools(TRACED[2], when="end").net)
    model.from_brian(rebuilt)
    assert bl.compare(model, rebuilt, duration=5 * ms).matches


def counter(p):
    calls = [0]

    def callback():
        calls[0] += 1
        p.cells.pooled = sum(p.cells.s) * (calls[0] > 5000)

    return callback


def running_mean(p):
    mean = 0.0

    def callback(t):
        nonlocal mean
        if t > 900 * ms:
            mean = 0.9 * mean + np.mean(p.cells.s)
        p.cells.pooled = mean

    return callback


def mean_in_a_variable(p):
    def callback(t):
        if t > 2 * ms:
            p.cells.level = 0.9 * p.cells.level + np.mean(p.cells.s)

    return callback


def noisy_pool(p):
    return lambda: setattr(p.cells, "pooled", np.random.rand(N) if sum(p.cells.s) > 3 else 0)


def seeding(p):
    def callback():
        np.random.seed(4)
        p.cells.pooled = sum(p.cells.s) * np.random.rand(N)

    return callback


def counts_at_a_changing_rate(p):
    return lambda: setattr(p.cells, "pooled", np.random.poisson(abs(p.cells.s[:])))


def bessel(p):
    return lambda: setattr(p.cells, "pooled", np.i0(p.cells.s))


def masked_synapses(p):
    return lambda: p.links.w.__setitem__(p.links.v_pre > 0.5, 0)


def ranks(p):
    return lambda: setattr(p.cells, "pooled", np.argsort(p.cells.s))


def branch_for_each_cell(p):
    def callback():
        for k in range(N):
            if p.cells.v[k] <= 0.5:
                continue
            p.cells.cue[k] = 0.1

    return callback


def choice_by_where(p):
    return lambda: setattr(p.cells, "cue", np.where(p.cells.v > 0.5, 0.1, p.cells.cue))


def from_a_monitor(p):
    p.net.add(spikes := b2.SpikeMonitor(p.cells))
    return lambda: setattr(p.cells, "pooled", spikes.num_spikes)


def from_the_reset(p):
    p.cells.event_codes["spike"] += "; cue += 0.01"
    return lambda: setattr(p.cells, "pooled", sum(p.cells.cue))


def through_an_old_array(p):
    taken = p.cells.s[:]
    return lambda: setattr(p.cells, "pooled", taken.sum() + p.cells.v[0])


def unseeded(p):
    return lambda: setattr(p.cells, "cue", np.random.default_rng().random())


def noise_from_brian(p):
    p.cells.run_regularly("cue = rand()")
    return lambda: setattr(p.cells, "pooled", sum(p.cells.s) * p.cells.cue)


def gains_in(container):
    def make(p):
        gains = container([0.5, 2.0])
        return lambda t: setattr(p.cells, "pooled", gains[int(t / ms) % 2] * sum(p.cells.s))

    return make


def switching(p):
    return lambda t: setattr(p.links, "active", bool(t < ms))


def scaling(p):
    return lambda t: setattr(p.links, "w", 0.5 if t < ms else 0)


def through_a_dictionary(p):
    cue = {"now": 0.0}
    return (
        lambda: cue.update(now=np.random.rand()),
        lambda: setattr(p.cells, "pooled", cue["now"] * sum(p.cells.s)),
    )


def two_spectra(p):
    return lambda: setattr(p.cells, "pooled", np.convolve(p.cells.s[:], p.cells.v[:], "same"))


def in_a_chain(p):
    def callback():
        level = 0
        for k in range(200):
            level = np.tanh(level + p.cells.s[k % N])
        p.cells.level = level

    return callback


@pytest.mark.parametrize(
    ("make", "complaint", "advised"),
    [
        (counter, r"(?s)in 'calls'.*variable.*calls\[0\] \+= 1", mean_in_a_variable),
        (running_mean, r"(?s)has a memory.*line is.*mean", mean_in_a_variable),
        (noisy_pool, "(?s)network_operation of their own.*np.random.rand", STIMULI[3]),
        (bessel, "(?s)'i0' cannot be traced.*np.i0", TRACED[0]),
        (masked_synapses, r"np.flatnonzero\(mask\)", sets_of_spikes),
        (seeding, "(?s)network_operation of their own.*np.random.seed", STIMULI[3]),
        (lambda p: lambda: np.median(p.cells.v, keepdims=True), "without 'keepdims='", TRACED[0]),
        (ranks, "(?s)kind='stable'.*np.argsort", order_statistics),
        (branch_for_each_cell, r"(?s)ways through.*np.where.*if p.cells.v\[k\]", choice_by_where),
        (from_a_monitor, "(?s)reads a monitor.*reset.*num_spikes", from_the_reset),
        (through_an_old_array, "differs from its trace.*group.variable", TRACED[0]),
        (unseeded, "cannot be repeated.*np.random", noisy_cues),
        (noisy_pool, r"rand\(\) in Brian2's code", noise_from_brian),
        (gains_in(deque), "index arrays rather than lists", gains_in(np.array)),
        (counts_at_a_changing_rate, "(?s)normal or uniform.*np.random.poisson", NOISY[0]),
        (switching, "Scale its effect by a variable", scaling),
        (through_a_dictionary, "Hand the value over in a variable", STIMULI[3]),
        (two_spectra, "(?s)Keep one of them fixed.*np.convolve", TRACED[3]),
        (in_a_chain, "(?s)whole arrays.*np.tanh", TRACED[0]),
        (lambda p: lambda: p.net.stop(), "fixed duration", TRACED[0]),
        (lambda p: lambda: p.links.connect(i=0, j=9), "before the run", TRACED[0]),
    ],
)
def test_a_refusal_has_the_reason_the_line_and_advice_that_works(make, complaint, advised):
    with pytest.raises(bl.UnsupportedError, match=complaint):
        mirrored(pools(make).net)
    if advised not in TRACED + STIMULI + NOISY:  # which are held against Brian2 above
        assert_compares(pools(advised).net, 4 * ms)


def test_tracing_writes_no_file(tmp_path):
    (path := tmp_path / "weights.npy").write_text("results")
    with pytest.raises(bl.UnsupportedError, match="talks to the outside"):
        mirrored(pools(lambda p: lambda: np.save(path, p.links.w[:])).net)
    with path.open("a") as log, pytest.raises(bl.UnsupportedError):
        mirrored(pools(lambda p: lambda: print(p.cells.v[0], file=log, flush=True)).net)
    assert path.read_text() == "results"


def test_what_a_stimulus_reads_cannot_be_trained_or_change_later():
    def make(p):
        def callback(t):
            p.cells.cue = p.cells.gain[:] * [0.1, 0.2][int(t / ms) % 2]
            if t > 5 * ms:
                p.cells.pooled = np.i0(p.cells.v)

        return callback

    with pytest.raises(bl.UnsupportedError, match="'cells.gain' as real numbers"):
        mirrored(pools(make).net, train=["cells.gain"])
    with pytest.raises(bl.UnsupportedError, match="(?s)reads 'cells.v'.*np.i0"):
        mirrored(pools(make).net)(duration=6 * ms)


@b2.implementation("numpy", discard_units=True)
@b2.check_units(v=b2.volt, result=1)
def opening(v):
    x = (v + 55 * mV) / (4 * mV)
    return np.where(x > 0, np.tanh(x), 0.1 * np.expm1(x))


@b2.check_units(v=b2.volt, result=1)
def by_masks(v):
    result = np.zeros_like(np.asarray(v))
    result[v > -55 * mV] = b2.exp(v[v > -55 * mV] / b2.volt)
    return result + np.interp(v / mV, [-60, -54, -50], [0, 0.5, 0.1])


@b2.check_units(x=1, result=1)
def each(x):
    halved = np.vectorize(lambda one: one / 2 if one > 0 else math.expm1(one))(x)
    return np.array([one if one < 1 else 1 + math.log(one) for one in halved])


TABLE = np.random.default_rng(0).random((30, 12))


@b2.check_units(t=b2.second, i=1, result=1)
def looked_up(t, i):
    return TABLE[int(t / ms) % 30, i] if t > 2 * ms else 0.5


def rate_function(slope):
    @b2.implementation(
        "cpp", f"double rate(double x) {{ return x > 1e-9 ? (x - 1e-9)*{slope} : 0; }}"
    )
    @b2.check_units(x=b2.amp, result=Hz)
    def rate(x):
        return b2.clip((x - 1 * nA) * 50 * Hz / nA, 0 * Hz, np.inf * Hz)

    return rate


def driven_by(call, **namespace):
    namespace |= {name: globals()[name] for name in ("opening", "by_masks", "each", "looked_up")}
    cells = b2.NeuronGroup(
        12, f"dv/dt = (-48*mV + gain*mV*{call} - v)/(3*ms) : volt\ngain : 1", "rk2",
        threshold="v > -50*mV", reset="v = -60*mV", namespace=namespace, name="cells",
    )  # fmt: skip
    cells.v, cells.gain = "-60*mV + 10*mV*rand()", 2
    return b2.Network(cells)


@pytest.mark.parametrize(
    "call", ["opening(v)", "by_masks(v)", "each(v/mV + 54)", "looked_up(t, i)"]
)
def test_functions_for_numpy(call):
    assert_same_gradients(driven_by(call), ["cells.gain"], call={"duration": 4 * ms})
    assert_compares(driven_by(call))


def test_a_function_is_held_against_its_compiled_code():
    b2.prefs.codegen.target, call = "auto", "rate(-v/(40*Mohm))*10*ms"
    assert_compares(driven_by(call, rate=rate_function(5e10)), simulators="numpy")
    with pytest.raises(bl.UnsupportedError, match="differs from its cpp code"):
        mirrored(driven_by(call, rate=rate_function(6e10)))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (lambda x: x - np.mean(x), "mixes the values.*network_operation"),
        (lambda x: x * np.random.rand(), r"rand\(\) in Brian2's code"),
        (lambda x: np.sort(x), "mixes the values.*network_operation"),
        (lambda x: np.i0(x), "(?s)'i0' cannot be traced.*bl.function.*np.i0"),
    ],
)
def test_a_function_that_is_no_formula_is_refused(body, complaint):
    with pytest.raises(bl.UnsupportedError, match=complaint):
        mirrored(driven_by("f(v/mV)", f=b2.check_units(x=1, result=1)(body)))


def test_the_error_function_is_exact_to_rounding():
    x = np.r_[0, np.linspace(-7, 25, 321), 10.0 ** np.arange(-12, 0)]
    cells = b2.NeuronGroup(len(x), "x : 1\nnear : 1\ntail : 1", name="cells")
    cells.x = x

    def callback():
        cells.near, cells.tail = special.erf(cells.x), special.erfc(cells.x)

    model = mirrored(b2.Network(cells, b2.NetworkOperation(callback)), train=["cells.x"])
    out = model(duration=0.1 * ms)["cells"]
    np.testing.assert_allclose(out.near[0].detach(), special.erf(x), rtol=1e-14)
    np.testing.assert_allclose(out.tail[0].detach(), special.erfc(x), rtol=1e-12)


def test_a_function_takes_brians_random_numbers_as_an_argument():
    net = driven_by("1", scaled=b2.check_units(x=1, draw=1, result=1)(lambda x, draw: x * draw))
    net["cells"].run_regularly("gain = scaled(2, rand())")
    assert_compares(net, 4 * ms)
