"""Values that a module computes, against free values that start at the same place."""

import copy

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, ms, mV
from images import image_network
from networks import connect, generator, lif, watched
from oracles import assert_close, loss_on_everything
from torch import nn

import brainlearn as bl


class LowRank(nn.Module):
    def __init__(self, rows=8, columns=6):
        super().__init__()
        self.left = nn.Parameter(0.4 * torch.randn(rows, 2, dtype=torch.float64))
        self.right = nn.Parameter(0.4 * torch.randn(2, columns, dtype=torch.float64))

    def forward(self):
        return self.left @ self.right


@pytest.fixture
def net():
    source, cells = generator(8), lif(6, name="cells")
    links = connect(source, cells, name="feed"), connect(source, cells, name="twin")
    return watched(source, cells, *links)


def mirrored(net, train, inputs=None):
    return bl.mirror(net, inputs, train, {}, torch.float64, "torch")


def tied(net, module):
    return mirrored(net, dict.fromkeys(["feed.w", "twin.w"], bl.Trainable(through=module)))


def test_gradients_follow_the_chain_rule_into_a_module_that_two_values_share(net):
    model = tied(net, module := LowRank())
    assert [*model.parameters()] == [*module.parameters()]
    model.to_brian(net)
    assert_close(net["twin"].w[:], module().flatten(), 0)
    free = mirrored(net, dict.fromkeys(["feed.w", "twin.w"], bl.Trainable(scale=1)))
    for each in model, free:
        loss_on_everything(each(duration=5 * ms, trials=2)).backward()
    total = sum(each.grad for each in free.parameters()).view(8, 6)
    assert total.any()
    assert_close(module.left.grad, total @ module.right.T)


def test_the_checker_tells_a_modules_parameters_apart(net):
    model = mirrored(net, {"feed.w": bl.Trainable(through=LowRank()), "twin.w": bl.Trainable()})
    report = bl.check_gradient(model, lambda m: m(duration=2 * ms)["cells"].v.sum(), samples=2)
    assert [row.name for row in report.rows] == ["feed.w left", "feed.w right", "twin.w"]


def test_a_checkpoint_and_a_copy_hold_the_module(net, tmp_path):
    model, other = tied(net, LowRank()), tied(net, LowRank())
    bl.save_checkpoint(tmp_path / "saved", model)
    bl.load_checkpoint(tmp_path / "saved", other)
    for each in other, copy.deepcopy(model):
        assert_close(each.value("twin.w"), model.value("twin.w"), 0)
    assert bl.compare(other, net, duration=5 * ms, simulators=["numpy"]).matches is False
    other.to_brian(net)
    assert bl.compare(other, net, duration=5 * ms, simulators=["numpy"]).matches


def test_only_the_options_that_are_given_shape_the_output():
    cells = b2.NeuronGroup(48, "v : volt\ng : siemens", name="cells")
    cells.v, module, mask = 7 * mV, LowRank(), np.arange(48) % 2 == 0
    shaped = bl.Trainable(through=module, scale=mV, bounds=(0 * mV, None), mask=mask)
    model = mirrored(b2.Network(cells), {cells.v: shaped, cells.g: bl.Trainable(through=module)})
    output = module().detach().flatten().numpy()
    assert_close(model.value(cells.g), output, 0)
    assert_close(model.value(cells.v) / mV, np.where(mask, output.clip(0), 7))


def test_calibration_scales_the_output_and_is_saved(net):
    net["cells"].drive, net["twin"].w = 0, 0
    options = [{"feed.w": bl.Trainable(through=LowRank())} for _ in range(2)]
    model, other = (mirrored(net, each) for each in options)
    before = model.value("feed.w")
    rates = model.calibrate(rate=200 * Hz, duration=20 * ms, tolerance=0.2)
    assert abs(rates["cells"] / (200 * Hz) - 1) <= 0.2
    ratios = model.value("feed.w") / before
    assert np.ptp(ratios) < 1e-9 < abs(ratios[0] - 1)
    other.load_state_dict(model.state_dict())
    assert_close(other.value("feed.w"), model.value("feed.w"), 0)


def test_a_module_may_give_a_kernel():
    net, link = image_network(np.zeros((3, 2, 3, 3)))
    mirrored(net, {link.w: bl.Trainable(through=(module := LowRank(6, 9)))}).to_brian(net)
    assert_close(link.w[:], image_network(module().view(3, 2, 3, 3))[1].w[:], 0)


def test_what_cannot_be_done_is_named(net):
    with pytest.raises(TypeError, match="takes a torch.nn.Module"):
        bl.Trainable(through=lambda: 1)
    with pytest.raises(ValueError, match=r"must give 48 values, not a tensor of shape \(8, 5\)"):
        tied(net, LowRank(8, 5))
    model = tied(net, LowRank())
    with pytest.raises(ValueError, match="comes from a module"):
        model.from_brian(net)
