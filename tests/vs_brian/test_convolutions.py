"""Convolutions against torch's own, against Brian2, and their kernels against the interpreter."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms, mV
from images import image_network, intricate, plain
from oracles import assert_close, assert_matches_brian, assert_same_gradients
from torch.nn.functional import conv2d

import brainlearn as bl
from brainlearn.gradients import sampling
from brainlearn.lowering import ConvolutionProduct, Towards
from brainlearn.lowering.loops.convolutions import Convolutions


@pytest.fixture
def products(monkeypatch):
    """What each product of a convolution that is laid out adds to."""
    found, lay_out = [], Convolutions.of

    def watched(self, operation):
        loops = lay_out(self, operation)
        found.extend(each.towards for each in loops or () if isinstance(each, ConvolutionProduct))
        return loops

    monkeypatch.setattr(Convolutions, "of", watched)
    return found


@pytest.fixture
def spikes():
    return (torch.rand(3, 4, 60) < 0.3).double()


def mirrored(net, train="link.w"):
    return bl.mirror(net, "pixels", train, {}, torch.float64, "torch")


def test_the_sum_and_its_gradient_are_torchs(spikes):
    kernel = torch.randn(3, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    net, link = image_network(kernel)
    model = mirrored(net, {link.w: bl.Trainable(scale=1)})
    ours = model(spikes)["cells"].v
    theirs = conv2d(spikes.sum(1).view(3, 2, 5, 6), kernel, padding=1).flatten(1)
    assert type(link) is b2.Synapses
    assert_close(ours, theirs)
    (ours.square().sum() + theirs.square().sum()).backward()
    (parameter,) = model.parameters()
    assert_close(parameter.grad, kernel.grad.flatten())


def test_kernels_give_brians_values(products):
    assert assert_matches_brian(intricate()[0], 5 * ms, "cpp") > 50
    assert products == [Towards.TARGETS] * 3


@pytest.mark.parametrize(
    ("build", "dtype", "tolerance"),
    [(plain, torch.float64, 1e-8), (intricate, torch.float32, 1e-3)],
)
def test_kernels_give_the_interpreters_gradients(build, dtype, tolerance, products, monkeypatch):
    if build is intricate:
        monkeypatch.setattr(sampling, "MANY_SYNAPSES", 0)
        monkeypatch.setattr(sampling, "LEAST_FAN_OUT_OF_KERNEL", 1)
    call = {"duration": 4 * ms, "trials": 2}
    assert_same_gradients(*build(), dtype=dtype, tolerance=tolerance, call=call)
    assert {*products} == {*Towards}


def test_weights_that_were_set_apart_are_mirrored_but_not_trained_as_one(products):
    net, (first, _) = plain()
    first[3] += 1
    with pytest.raises(ValueError, match="synapses that share an entry"):
        bl.mirror(net, train=first, namespace={})
    assert assert_matches_brian(net, 3 * ms, "cpp") > 0
    assert products == [Towards.TARGETS]


def test_a_trained_kernel_is_synced_saved_and_read_back(spikes, tmp_path):
    kernel = np.random.randn(3, 2, 3, 3)
    net, link = image_network(kernel)
    mask = np.arange(54).reshape(kernel.shape) >= 18
    options = {"link.w": bl.Trainable(mask=mask, sign="keep")}
    model, other = mirrored(net, options), mirrored(net, options)
    model(spikes)["cells"].v.sum().backward()
    torch.optim.Adam(model.parameters(), 0.5).step()
    model.to_brian(net)
    trained = model.trained[0]().detach().view(kernel.shape).numpy()
    assert (trained[0] == kernel[0]).all() and (trained[1:] < kernel[1:]).all()
    assert (trained * kernel >= 0).all()
    assert_close(link.w[:], image_network(trained)[1].w[:], 0)
    assert bl.compare(model, net, spikes, simulators=["numpy"]).matches
    bl.save_checkpoint(tmp_path / "saved", model)
    bl.load_checkpoint(tmp_path / "saved", other)
    assert_close(other.value(link.w), link.w[:], 0)
    link.w = "2*w"
    other.from_brian(net)
    assert_close(other(spikes)["link"].w[0], link.w[:])


def test_a_search_moves_the_kernel():
    net, link = image_network(np.ones((1, 1, 3, 3)), (1, 4, 4))
    model, lit = mirrored(net), torch.ones(1, 1, 16)
    before = model(lit)["cells"].v.square().sum()
    found = bl.search(model, lambda out: out["cells"].v.square().sum(), lit, generations=10)
    assert_close(model(lit)["cells"].v.square().sum(), found.loss)
    assert found.loss < before / 10


def test_a_quantity_gives_its_units():
    source, cells = b2.NeuronGroup(4, "", threshold="True"), b2.NeuronGroup(1, "v : volt")
    link = bl.conv2d(source, cells, (1, 2, 2), np.ones((1, 1, 2, 2)) * mV)
    b2.Network(source, cells, link).run(0.1 * ms, namespace={})
    assert_close(cells.v_[:], [4e-3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (4, 4)}, r"channels, height, width"),
        ({"shape": (1, 4, 5)}, r"has 16 neurons, and needs 20 for the shape \(1, 4, 5\)"),
        ({"stride": 2}, r"has 8 neurons, and needs 2"),
        ({"stride": 0}, "stride must be"),
        ({"weight": np.ones((3, 3))}, "weight must be"),
        ({"weight": np.ones((2, 3, 3, 3))}, "does not fit"),
        ({"weight": np.ones((2, 1, 5, 5))}, "larger than its input"),
    ],
)
def test_what_does_not_fit_is_named(options, message):
    source, cells = b2.NeuronGroup(16, "", threshold="True"), b2.NeuronGroup(8, "v : 1")
    with pytest.raises(ValueError, match=message):
        bl.conv2d(source, cells, **{"shape": (1, 4, 4), "weight": np.ones((2, 1, 3, 3))} | options)


def test_a_layer_is_not_taken_for_its_kernel():
    cells = b2.NeuronGroup(4, "v : 1")
    with pytest.raises(TypeError, match="layer.weight"):
        bl.conv2d(cells, cells, (1, 2, 2), torch.nn.Conv2d(1, 1, 1))
