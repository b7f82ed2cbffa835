"""Trained values: their bounds, scales and bit widths, and that they mean one thing everywhere."""

import copy
from dataclasses import replace

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import ms, mV, nS
from oracles import assert_close
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import brainlearn as bl
from brainlearn.model.trainable import round_to_bits


def cells(g=(1, 2, 3, 4), tau=10 * ms):
    model = "dv/dt = (g/nS*mV + u - v)/tau : volt\ng : siemens\nu : volt\ntau : second\nn : integer"
    group = b2.NeuronGroup(4, model, method="euler", name="cells")
    group.g, group.tau = np.array(g) * nS, tau
    return b2.Network(group), group


def mirror(net, train, **options):
    return bl.mirror(net, train=train, namespace={}, backend="torch", **options)


def shift(model, amount):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += amount


def test_parameters_are_of_order_one_and_start_at_the_exact_values():
    net, group = cells(g=(1.1, 2.3, 3.7, 4.9), tau=12.3 * ms)
    model = mirror(net, [group.g, group.tau])
    assert 0.7 < model.trained[0].raw.square().mean().sqrt() < 1.42
    assert [value.log for value in model.trained] == [False, True]
    assert (model.value("cells.g") == group.g[:]).all()
    assert (model.value("cells.tau") == group.tau[:]).all()


def test_by_default_conductances_and_time_constants_keep_their_sign():
    net, group = cells()
    model = mirror(net, [group.g, group.tau, group.u])
    shift(model, -9)
    out = model(duration=0.1 * ms)["cells"]
    assert (out.g == 0).all() and (out.tau > 0).all() and (out.u < 0).all()


def test_a_value_at_its_bound_is_exactly_there_and_can_leave_it():
    net, group = cells()
    model = mirror(net, {"cells.g": bl.Trainable(bounds=(0.7 * nS, 4.3 * nS))})
    for amount, bound in (9, 4.3 * nS), (-9, 0.7 * nS):
        shift(model, amount)
        assert_close(model.value(0), np.full(4, bound), 1e-7)
        assert (model.value(0) >= 0.7 * nS).all() and (model.value(0) <= 4.3 * nS).all()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    (-model(duration=1 * ms)[group].v.sum() / 1e-3).backward()
    optimiser.step()
    assert (model.value(0) > 0.75 * nS).all()


def test_a_log_scale_multiplies():
    net, group = cells()
    model = mirror(net, {"cells.g": bl.Trainable(log=True)}, dtype=torch.float64)
    shift(model, np.log(3))
    assert_close(model.value(0), 3 * group.g_[:], 1e-12)


def test_masked_elements_and_those_outside_a_subgroup_keep_their_values():
    net, group = cells(g=(1.1, 2.3, 3.7, 4.9))
    part = group[1:]
    model = mirror(net, {part.g: bl.Trainable(mask=[True, False, True])})
    model(duration=1 * ms)[group].v.sum().backward()
    assert (model.trained[0].raw.grad != 0).tolist() == [True, False, True]
    before = group.g_[:].copy()
    shift(model, 1)
    model.to_brian(net)
    assert (group.g_[:] != before).tolist() == [False, True, False, True]


def test_bits_round_and_saturate_with_a_straight_gradient():
    value = torch.tensor([-5, -0.3, 0.1, 0.4, 1.9], requires_grad=True)
    rounded = round_to_bits(value, (2, 2))
    assert rounded.tolist() == [-2, -0.25, 0, 0.5, 1.75]
    assert torch.autograd.grad(rounded.sum(), value)[0].tolist() == [1] * 5


def test_rounding_to_bits_does_not_cross_a_bound():
    net, _ = cells()
    options = bl.Trainable(bounds=(0.6 * nS, 4.4 * nS), scale=1 * nS, bits=(4, 1))
    model = mirror(net, {"cells.g": options})
    for amount, expected in (9, 4.0), (-9, 1.0):
        shift(model, amount)
        assert_close(model.value(0) / nS, np.full(4, expected), 1e-12)


OPTIONS = {
    "plain": bl.Trainable(),
    "log": bl.Trainable(log=True),
    "bounded": bl.Trainable(bounds=(0.9 * nS, 4.1 * nS), scale=3 * nS),
    "bits": bl.Trainable(bits=(3, 4)),
    "masked": bl.Trainable(mask=[1, 0, 0, 1]),
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_shown_simulated_and_synced_values_are_one(kind):
    net, group = cells()
    model = mirror(net, {"cells.g": OPTIONS[kind], "cells.tau": None})
    shift(model, 0.321)
    shown = model.value(0)
    assert_close(model(duration=1 * ms)[group].g[0], shown, 2e-7)
    out = model.double()(duration=1 * ms)[group]
    assert (out.g[0].detach().numpy() == np.asarray(shown)).all()
    assert (model.float().value(0) == shown).all()
    model.to_brian(net)
    assert (group.g[:] == shown).all()
    net.run(1 * ms, namespace={})
    assert_close(out.v[0], group.v_[:], 1e-13)


@pytest.mark.parametrize("saved", OPTIONS)
@pytest.mark.parametrize("log", [False, True])
def test_a_state_dict_means_the_same_under_other_initial_values(saved, log):
    trained = mirror(cells()[0], {"cells.g": OPTIONS[saved]})
    shift(trained, 0.321)
    state = copy.deepcopy(trained.state_dict())
    assert all(type(value) is torch.Tensor for value in state.values())
    options = replace(OPTIONS[saved], log=log, bounds=None, scale=None)
    other = mirror(cells(g=(90, 80, 70, 60))[0], {"cells.g": options})
    other.load_state_dict(state)
    assert_close(other.value(0), trained.value(0), 2e-7)


def test_loading_keeps_a_chosen_grid_and_refuses_values_out_of_bounds():
    state = mirror(cells(g=(1.1, 2.3, 3.7, 4.9))[0], ["cells.g"]).state_dict()
    coarse = mirror(cells()[0], {"cells.g": bl.Trainable(scale=1 * nS, bits=(4, 0))})
    coarse.load_state_dict(state)
    assert_close(coarse.value(0) / nS, [1, 2, 4, 5], 1e-12)
    bounded = mirror(cells()[0], {"cells.g": bl.Trainable(bounds=(0 * nS, 4 * nS))})
    with pytest.raises(ValueError, match=r"1.1 nS to 4.9 nS, but must be .* at most 4 nS"):
        bounded.load_state_dict(state)
    assert_close(bounded.value(0) / nS, [1, 2, 3, 4], 1e-12)


def test_printing_shows_values_scales_and_bounds_with_units():
    net, _ = cells()
    bounded = bl.Trainable(bounds=(None, 5 * mV), scale=2 * mV, mask=[1, 1, 0, 0], bits=(3, 5))
    text = str(mirror(net, {"cells.g": None, "cells.tau": None, "cells.u": bounded}))
    assert "cells.g: 4 values, 1 nS to 4 nS, scale 3.725 nS, at least 0)" in text
    assert "cells.tau: 4 values, 10 ms, log scale 7.812 ms)" in text
    assert "cells.u: 4 values, 0, scale 2 mV, at most 5 mV, 2 trained, Q3.5)" in text


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("g", {"bounds": (0 * mV, 1 * mV)}, b2.DimensionMismatchError, "needs the units"),
        ("g", {"bounds": (2 * nS, None)}, ValueError, "must be at least 2 nS"),
        ("g", {"bounds": 2 * nS}, ValueError, "a pair"),
        ("g", {"bounds": (np.zeros(4) * nS, None)}, ValueError, "one number"),
        ("g", {"scale": -1 * nS}, ValueError, "must be positive"),
        ("g", {"mask": [True]}, ValueError, r"needs shape \(4,\)"),
        ("g", {"sign": 1}, ValueError, "'keep' or None"),
        ("g", {"bits": 8}, ValueError, r"whole numbers \(m, f\)"),
        ("g", {"bits": (0, 4)}, ValueError, "m >= 1"),
        ("g", {"bits": (4, 0), "scale": 9 * nS, "bounds": (nS, 8 * nS)}, ValueError, "no value"),
        ("u", {"log": True}, ValueError, "log scale"),
        ("n", {}, TypeError, "integers"),
    ],
)
def test_bad_options_are_named(name, options, error, message):
    with pytest.raises(error, match=message):
        mirror(cells()[0], {f"cells.{name}": bl.Trainable(**options)})


@pytest.mark.parametrize("kind", OPTIONS)
def test_averaging_weights_or_state_dicts_averages_the_values(kind):
    model = mirror(cells(g=(1.1, 2.3, 3.7, 3.9))[0], {"cells.g": OPTIONS[kind]})
    average = AveragedModel(model, use_buffers=True, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    for _ in range(300):
        average.update_parameters(model)
    assert_close(average.module.value(0), model.value(0), 1e-6)
    expected = model.value(0)
    model.load_state_dict({key: sum([value] * 3) / 3 for key, value in model.state_dict().items()})
    assert_close(model.value(0), expected, 1e-6)


class Doubled(torch.nn.Module):
    def forward(self, raw):
        return 2 * raw


@pytest.mark.parametrize("way", ["pruned", "parametrized"])
def test_values_stay_one_and_bounded_behind_torchs_hooks(way):
    def hooked(g):
        net, group = cells(g)
        model = mirror(net, {"cells.g": bl.Trainable(bounds=(0 * nS, 5 * nS))})
        if way == "pruned":
            prune.l1_unstructured(model.trained[0], "raw", 0.25)
        else:
            parametrize.register_parametrization(model.trained[0], "raw", Doubled())
        return net, group, model

    net, group, model = hooked((1, 2, 3, 4))
    shift(model, torch.tensor([0.1, -9, -0.3, 9]))
    simulated = model(duration=0.1 * ms)[group].g[0]
    model.to_brian(net)
    assert_close(simulated, group.g_[:], 2e-7)
    assert group.g[1] == 0 * nS and (group.g[:] == model.value(0)).all()
    assert_close(group.g[3], 5 * nS, 1e-7)
    other = hooked((0.1, 0.2, 0.3, 0.4))[2]
    other.load_state_dict(model.state_dict())
    assert_close(other.value(0), model.value(0), 2e-7)


@pytest.mark.parametrize("wrap", [torch.Tensor.requires_grad_, torch.nn.Parameter])
def test_a_lent_tensor_is_bounded_and_left_as_it_is(wrap):
    model, lent = mirror(cells()[0], ["cells.g"]), wrap(torch.tensor([-1.0, 1, 1, 1]))
    out = torch.func.functional_call(model, {"trained.0.raw": lent}, (), {"duration": 1 * ms})
    assert (out["cells"].g[0] / model.trained[0].scale).tolist() == [0, 1, 1, 1]
    out["cells"].v.sum().backward()
    assert lent[0] == -1 and lent.grad.all()


DECAY = "\ndg/dt = -g/ms : 1"
BLOCK = "/(1 + exp(-v/(16*mV))/3)"


@pytest.mark.parametrize(
    ("term", "synapse", "start", "bounds"),
    [
        ("g*(-80*mV - v)" + DECAY, {"on_pre": "g += w"}, 0, (0, np.inf)),
        ("-g*v" + BLOCK + DECAY, {"on_pre": "g += 3*w"}, 1, (0, np.inf)),
        ("g*(v + 80*mV)" + DECAY, {"on_pre": "g += w"}, -1, (-np.inf, 0)),
        ("-s*v\nds/dt = (g - s)/ms : 1" + DECAY, {"on_pre": "g += w"}, 1, (0, np.inf)),
        ("-g*v" + DECAY, {"on_pre": "g += w", "on_post": "w += 0.1"}, 1, (0, np.inf)),
        ("J\nJ : volt", {"model": "J_post = w*(v_pre - v_post) : volt (summed)"}, 1, (0, np.inf)),
        (
            "-g*v\ng : 1",
            {"model": "g_post = w*s : 1 (summed)\nds/dt = -s/ms : 1 (clock-driven)"},
            1,
            (0, np.inf),
        ),
        ("0*mV", {"on_pre": "v += w*(-80*mV - v)"}, 0.1, (0, np.inf)),
        ("-g*v" + DECAY, {"on_pre": "g += w"}, -1, (-np.inf, np.inf)),
        ("g*mV" + DECAY, {"on_pre": "g += w"}, 1, (-np.inf, np.inf)),
        ("J\nJ : volt", {"model": "J_post = w*v_pre : volt (summed)"}, 1, (-np.inf, np.inf)),
        ("mV*exp(v/mV + g)" + DECAY, {"on_pre": "g += w"}, 0, (-np.inf, np.inf)),
    ],
)
def test_what_acts_as_a_conductance_keeps_its_sign_in_any_unit(term, synapse, start, bounds):
    term, _, others = term.partition("\n")
    model = f"dv/dt = (-65*mV - v + {term})/(9*ms) : volt\n{others}"
    group = b2.NeuronGroup(3, model, "rk2", threshold="v > -50*mV")
    link = b2.Synapses(group, group, **synapse | {"model": "w : 1\n" + synapse.get("model", "")})
    link.connect(j="(i + 1) % 3")
    link.w = start
    (value,) = mirror(b2.Network(group, link), [link.w]).trained
    assert (value.low, value.high) == bounds


def test_a_default_sign_gives_way_to_loaded_values():
    state = mirror(cells(g=(-1, 2, 3, 4))[0], ["cells.g"]).state_dict()
    (model := mirror(cells()[0], ["cells.g"])).load_state_dict(state)
    assert_close(model.value(0) / nS, [-1, 2, 3, 4], 1e-12)


def test_each_element_can_keep_its_sign():
    group = b2.NeuronGroup(2, "dv/dt = -v/ms : volt", "euler", threshold="v > mV")
    link = b2.Synapses(group, group, "w : volt", on_pre="v += w")
    link.connect()
    link.w = [1, 0, -2, 0] * mV
    model = mirror(b2.Network(group, link), {link.w: bl.Trainable(sign="keep")})
    for amount, signs in (9, [1, 1, 0, 0]), (-99, [0, 0, -1, -1]):
        shift(model, amount)
        assert np.sign(model.value(0) / mV).tolist() == signs
