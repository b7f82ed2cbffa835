from dataclasses import replace

import numpy as np
import pytest
import torch
from brian2 import DimensionMismatchError, Hz, ms, mV, second

import brainlearn as bl
from brainlearn.datasets import load_mnist
from brainlearn.dbn import (
    DBN,
    LIF,
    RBM,
    ROUNDINGS,
    Contrastive,
    Precision,
    build_network,
    default_rules,
    finetune,
    generate,
    load_dbn,
    mirror_of,
    present,
    save_dbn,
    train_dbn,
)

SIZES = (48, 40, 30, 4)
PATTERNS = torch.rand(4, 48, generator=torch.Generator().manual_seed(0)) < 0.3
LEAKY = LIF(tau=50 * ms, tau_syn=1 * ms, threshold=-50 * mV, reset=-60 * mV, rest=-62 * mV)


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 4
    flips = torch.rand(count, 48, generator=generator) < 0.1
    return (PATTERNS[labels] ^ flips).float(), labels


TRAIN, TEST = samples(600, 1), samples(100, 2)


def trained(sizes=SIZES, changes=None, **options):
    usual = default_rules(options.get("precision"))
    lower, top = (replace(rule, **{"batch_size": 20} | (changes or {})) for rule in usual)
    return train_dbn(*TRAIN, sizes, lower=lower, top=top, **options)


def rate_accuracy(dbn):
    return float((dbn.rates(dbn.encode(TEST[0]))[-1].argmax(1) == TEST[1]).float().mean())


@pytest.fixture(scope="module")
def dbn():
    return trained()


@pytest.mark.parametrize(
    "options",
    [
        {"changes": {"steps": 3}},
        {"changes": {"persistent": True, "batch_size": 32}},
        {"changes": {"conditional": 0.0}},
        {"changes": {"feedback": 0.5}, "neuron": LEAKY},
        {"sizes": (48, 30, 4)},
        {"sizes": (48, 40, 40, 30, 4)},
    ],
    ids=str,
)
def test_every_variant_learns(options):
    assert rate_accuracy(trained(**options)) >= 0.9


def test_a_seed_fixes_the_weights(dbn):
    assert all(map(torch.equal, dbn.weights, trained().weights))
    assert not torch.equal(dbn.weights[0], trained(seed=1).weights[0])


def test_an_update_is_the_textbook_one():
    """Noiseless CD-1 with momentum, decay and sparsity, written out on the public rate."""
    rule = Contrastive(epochs=2, batch_size=8, decay=0.01, window=1e30 * second)
    data = 0.05 * TRAIN[0][:8]
    machine = RBM(48, 6, LIF(), rule, torch.Generator().manual_seed(0))
    weights, velocity = machine.weights.clone(), 0

    def activation(source, weights):
        rates = source / 0.002
        moments = 5 * rates @ weights, 2.5 * rates @ weights**2
        return 0.002 * bl.siegert_rate(*moments, tau=5.0, threshold=1.0, refractory=0.002)

    for _ in range(2):
        hidden = activation(data, weights)
        dreamt = activation(hidden, 0.1 * weights.T)
        pulled = hidden + 0.5 * (0.012 - hidden.mean(0))
        gradient = (data.T @ pulled - dreamt.T @ activation(dreamt, weights)) / 8
        velocity = 0.9 * velocity + 0.4 * (gradient / data.square().sum(1).mean() - 0.01 * weights)
        weights = weights + velocity
    machine.fit(data)
    torch.testing.assert_close(machine.weights, weights, rtol=0, atol=1e-6)


def test_each_rounding_ends_on_the_grid_and_dual_copy_learns_best(dbn):
    networks = {way: trained(precision=Precision((3, 1), way)) for way in ROUNDINGS}
    for network in networks.values():
        assert all(np.isin(weights, np.arange(-4, 4, 0.5)).all() for weights in network.weights)
    assert all(map(torch.equal, networks["post-hoc"].weights, dbn.rounded((3, 1)).weights))
    assert rate_accuracy(networks["dual-copy"]) >= 0.9 > rate_accuracy(networks["iterative"])


@pytest.mark.parametrize("units", ["lif", "poisson"])
def test_brian_classifies_with_the_mirrors_spikes(dbn, units):
    spiking, inputs = build_network(dbn, units), dbn.encode(TEST[0])
    in_brian, mirrored = (
        present(spiking, inputs, 500 * ms, simulator) for simulator in ("cpp_standalone", "mirror")
    )
    assert in_brian.accuracy(TEST[1]) >= 0.95
    assert all(map(torch.equal, in_brian.rates, mirrored.rates))
    assert torch.equal(in_brian.leaders, mirrored.leaders)


@pytest.mark.parametrize("units", ["lif", "poisson"])
@pytest.mark.parametrize("neuron", [LIF(), LEAKY], ids=["published", "leaky"])
def test_small_weights_fire_at_the_siegert_rate(units, neuron):
    weights = (torch.linspace(0.01, 0.02, 8).repeat(40, 1),)
    layer = DBN(weights, weights, neuron, 4000 * Hz)
    inputs = layer.encode(torch.ones(16, 40))
    response = present(build_network(layer, units, 0.2 * ms), inputs, 5 * second, "mirror")
    np.testing.assert_allclose(response.rates[0].mean(0), layer.rates(inputs)[0][0], rtol=0.1)


def test_latency_and_leader_are_those_of_brians_monitors(dbn):
    """With every input firing on every step, a plain run needs no shared noise."""
    spiking = build_network(dbn)
    inputs = torch.where(PATTERNS[1], 1000.0, 0.0)[None] * (torch.arange(48) < 16)
    inputs = torch.cat([inputs, 0 * inputs])
    response = present(spiking, inputs, 60 * ms, "mirror")
    spiking.source.rates = inputs[0].numpy() * Hz
    spiking.net.run(60 * ms)
    output = spiking.net["output_spikes"]
    assert float(response.latencies[0]) == pytest.approx(output.t_[0])
    assert response.predictions.tolist() == [np.argmax(output.count), -1]
    assert response.latencies[1].isnan()
    assert response.accuracy([np.argmax(output.count), 0]) == 0.5


def test_each_label_generates_its_own_pattern(dbn):
    drawn = generate(dbn, range(4), 3 * second, simulator="mirror")
    likeness = np.corrcoef(drawn, PATTERNS)[:4, 4:]
    assert likeness.argmax(1).tolist() == [0, 1, 2, 3] and likeness.diagonal().min() > 0.7


@pytest.mark.parametrize("bits", [None, (3, 1)])
def test_finetuning_learns_new_labels_in_brian(dbn, bits):
    start = dbn if bits is None else trained(precision=Precision(bits))
    swap = torch.tensor([1, 0, 3, 2])
    tuned = finetune(
        start, TRAIN[0], swap[TRAIN[1]], epochs=4, batch_size=20, learning_rate=0.03, progress=False
    )
    spiking = build_network(tuned)
    assert present(spiking, tuned.encode(TEST[0]), 300 * ms).accuracy(swap[TEST[1]]) >= 0.9
    if bits:
        assert all(np.isin(each.w / mV, np.arange(-4, 4, 0.5)).all() for each in spiking.synapses)


def test_the_numpy_target_agrees_too(dbn):
    spiking = build_network(dbn, "poisson")
    model, inputs = mirror_of(dbn, spiking), dbn.encode(TEST[0][:1])
    report = bl.compare(model, spiking.net, inputs, simulators="numpy", duration=200 * ms)
    assert report.matches and report.spikes_compared > 300


def test_noise_and_mismatch_have_their_stated_size(dbn):
    clean, noisy = dbn.encode(TEST[0]), dbn.encode(TEST[0], noise=0.4)
    np.testing.assert_allclose(noisy.sum(1), 1500, rtol=1e-5)
    np.testing.assert_allclose(noisy[clean == 0], 0.4 * 1500 / 48, rtol=1e-5)
    ratio = dbn.mismatched(0.2).weights[0] / dbn.weights[0]
    assert (ratio.mean(), ratio.std()) == pytest.approx((1, 0.2), abs=0.015)


def test_a_file_gives_the_same_network(dbn, tmp_path):
    path, original = tmp_path / "a dbn.safetensors", replace(dbn, neuron=LEAKY).rounded((3, 4))
    save_dbn(path, original)
    loaded = load_dbn(path)
    assert (loaded.neuron, loaded.bits, loaded.input_rate) == (LEAKY, (3, 4), 1500 * Hz)
    assert all(
        map(torch.equal, loaded.weights + loaded.generative, original.weights + dbn.generative)
    )
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        load_dbn(path)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda dbn: dbn.encode(-TEST[0]), "not negative"),
        (lambda dbn: dbn.encode(TEST[0] * torch.nan), "finite"),
        (lambda dbn: dbn.encode(TEST[0][:0]), "samples of 48 values"),
        (lambda dbn: dbn.encode(TEST[0], input_rate=1500), "needs units"),
        (lambda dbn: train_dbn(TEST[0], TEST[1] + 1, SIZES), "from 0 to 3"),
        (lambda dbn: train_dbn(TEST[0], TEST[1][1:], SIZES), "100 integer labels"),
        (lambda dbn: train_dbn(0 * TEST[0], TEST[1], SIZES), "silent"),
        (lambda dbn: train_dbn(*TEST, (48, 4)), "a hidden"),
        (lambda dbn: Precision((0, 3)), "sign bit"),
        (lambda dbn: Contrastive(momentum=1), "momentum"),
        (lambda dbn: LIF(tau=5), "tau"),
        (lambda dbn: build_network(dbn, dt=3 * ms), "refractory"),
        (lambda dbn: present(build_network(dbn), dbn.encode(torch.eye(48)), 9 * ms), "smaller dt"),
    ],
)
def test_bad_input_is_named(dbn, mistake, message):
    with pytest.raises((ValueError, DimensionMismatchError), match=message):
        mistake(dbn)


@pytest.mark.parametrize(
    "shown",
    [lambda x: 255 - x, lambda x: 0.8 - x / 400, lambda x: 90 + x / 2 + 12 * torch.rand(x.shape)],
    ids=["dark on white", "dark on grey", "light on noisy grey"],
)
def test_digits_on_a_background_are_learnt_as_well_as_the_usual_ones(shown, tmp_path):
    train, test = load_mnist()

    def accuracy(shown):
        images = [shown(torch.tensor(each.images).float()) for each in (train, test)]
        save_dbn(tmp_path / "dbn", train_dbn(images[0], train.labels, (784, 60, 10)))
        dbn = load_dbn(tmp_path / "dbn")
        return np.mean(dbn.rates(dbn.encode(images[1]))[-1].argmax(1).numpy() == test.labels)

    assert accuracy(shown) > accuracy(lambda x: x) - 0.04 > 0.75
