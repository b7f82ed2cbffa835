"""Exported graphs, imported again or run by snnTorch, against the networks that they came from."""

import brian2 as b2
import nir
import numpy as np
import pytest
import snntorch as snn
import torch
from brian2 import ms, mV, nA
from nir_graphs import in_brian
from oracles import assert_close
from snntorch.export_nir import export_to_nir
from snntorch.import_nir import import_from_nir

import brainlearn as bl

pytestmark = pytest.mark.filterwarnings("ignore:.*lose the spikes", "ignore:::nirtorch")

STEPS, DT = 120, 0.1 * ms
RESET_FIRST = ["start", "groups", "thresholds", "resets", "synapses", "end"]
LEAKY = "dv/dt = (-70*mV - v)/(2*ms) : volt"
DRIVEN = "dv/dt = (-58*mV - v)/(2*ms) : volt"
CURRENT = "dv/dt = (-70*mV - v + g)/(2*ms) : volt\ndg/dt = -g/ms : volt"
TWO_CURRENTS = """
    dv/dt = (-60*mV - v + g + h)/(2*ms) : volt
    dg/dt = -g/ms : volt
    dh/dt = -h/(3*ms) : volt"""


def cells(size, model, reset="v = -70*mV", threshold="v > -55*mV", method="exact", **options):
    group = b2.NeuronGroup(size, model, method, threshold=threshold, reset=reset, **options)
    group.v = -70 * mV
    return group


def connected(source, target, variable="v", mean=2, **options):
    synapses = b2.Synapses(source, target, "w : volt", on_pre=f"{variable} += w", **options)
    synapses.connect()
    synapses.w = np.random.normal(mean, 4, len(synapses)) * mV
    return synapses


def generator():
    return b2.SpikeGeneratorGroup(10, [], [] * ms)


def two_layers(model, variable="v", loop=False, schedule=None, **options):
    source, hidden, last = generator(), cells(6, model, **options), cells(4, model, **options)
    pairs = [(source, hidden), (hidden, last), *[(hidden, hidden)] * loop]
    feeds = [connected(*pair, variable, mean=5 if pair[1] is last else 2) for pair in pairs]
    monitor = b2.SpikeMonitor(last)
    net = b2.Network(source, hidden, last, feeds, b2.SpikeMonitor(hidden), monitor)
    net.schedule = schedule
    return net, source, monitor


def two_populations(model, inhibited):
    source, exc, inh = generator(), cells(6, model, "v = -64*mV"), cells(3, model)
    exc.v = "-70*mV + 8*mV*rand()"
    feeds = [connected(source, exc, "g"), connected(exc, inh, "g", 9)]
    feeds += [connected(inh, exc[:4], inhibited, -3), connected(exc, exc, "g", 0)]
    monitor = b2.SpikeMonitor(exc[1:])
    return b2.Network(source, exc, inh, feeds, monitor), source, monitor


def delayed():
    net, source, monitor = two_layers(CURRENT, "g", loop=True)
    feeds = sorted((obj for obj in net.objects if isinstance(obj, b2.Synapses)), key=len)
    for feed, delay in zip(feeds, ["0.3*ms", "i*0.1*ms", "j*0.2*ms"], strict=True):
        feed.delay = delay
    return net, source, monitor


def pulses(size=10):
    return (torch.rand(2, STEPS, size) < 0.2).double()


def kinds(graph):
    return " ".join(sorted({type(node).__name__ for node in graph.nodes.values()}))


def assert_same_spikes(graph, got, net, inputs, monitor):
    expected = bl.simulate(net, inputs, "numpy")[monitor].spikes
    (early,) = (output.metadata["steps_early"] for output in graph.outputs.values())
    assert expected.sum() > 20 and not expected[:, :early].any()
    assert torch.equal(got[:, : STEPS - early].double(), expected[:, early:].double())


@pytest.mark.parametrize(
    ("build", "written"),
    [
        (
            lambda: two_layers(DRIVEN, loop=True, reset="v = -65*mV"),
            "Affine Input LIF Linear Output",
        ),
        (lambda: two_layers(CURRENT, "g", loop=True, method="rk2"), "CubaLIF Input Linear Output"),
        (lambda: two_layers("v : volt", schedule=RESET_FIRST), "IF Input Linear Output"),
        (lambda: two_layers(LEAKY, reset="v -= 9*mV"), "Input LI Linear Output Scale Threshold"),
        (lambda: two_populations(CURRENT, "g"), "Affine CubaLIF Input LIF Linear Output"),
        (
            lambda: two_populations(TWO_CURRENTS, "h"),
            "Affine Delay Input LI LIF Linear Output Scale",
        ),
        (delayed, "CubaLIF Delay Input Linear Output"),
    ],
    ids=[
        "driven",
        "currents",
        "counting",
        "subtracting",
        "populations",
        "two_currents",
        "delayed",
    ],
)
def test_a_file_fires_the_networks_spikes(build, written, tmp_path):
    (net, source, monitor), x = build(), pulses()
    nir.write(tmp_path / "net.nir", bl.to_nir(net))
    graph = nir.read(tmp_path / "net.nir")
    assert kinds(graph) == written
    assert_same_spikes(graph, in_brian(bl.from_nir(graph, DT), x), net, {source: x}, monitor)


def test_delay_nodes_keep_brians_very_steps():
    (net, source, monitor), x = two_layers(LEAKY, schedule=RESET_FIRST), pulses()
    graph = bl.to_nir(net, keep_timing=True)
    assert [each.metadata["steps_early"] for each in graph.outputs.values()] == [0]
    assert_same_spikes(graph, in_brian(bl.from_nir(graph, DT), x), net, {source: x}, monitor)


def test_a_current_goes_in_and_a_voltage_comes_out_in_si_units():
    current, x = b2.TimedArray(np.zeros((1, 4)) * nA, dt=DT), pulses(4) * 2e-9
    model = "dv/dt = (10*nS*(-70*mV - v) + current(t, i))/(20*pF) : volt"
    hidden, last = cells(4, model), cells(2, LEAKY, None, None)
    monitor = b2.StateMonitor(last, "v", True, when="end")
    net = b2.Network(hidden, last, connected(hidden, last), monitor)
    expected = bl.simulate(net, {current: x}, "numpy")[monitor].v
    assert expected.std() > 1e-3
    assert_close(in_brian(bl.from_nir(bl.to_nir(net), DT), x), expected)


def test_a_threshold_that_is_only_met_fires_too():
    source, x = generator(), pulses()
    counters = b2.NeuronGroup(10, "v : 1", threshold="v >= 2", reset="v = 0")
    feed, monitor = b2.Synapses(source, counters, on_pre="v += 1"), b2.SpikeMonitor(counters)
    feed.connect(j="i")
    net = b2.Network(source, counters, feed, monitor)
    graph = bl.to_nir(net, outputs=counters)
    assert np.float32(graph.nodes[f"{counters.name}_doubled"].v_threshold).max() < 2
    assert_same_spikes(graph, in_brian(bl.from_nir(graph, DT), x), net, {source: x}, monitor)


def outputs_of(module, x):
    with torch.no_grad():
        steps = [module(frame) for frame in x.float().unbind(1)]
    return torch.stack([each[0] if isinstance(each, tuple) else each for each in steps], 1)


@pytest.mark.parametrize(("model", "variable"), [(LEAKY, "v"), (CURRENT, "g")])
def test_snntorch_fires_the_networks_spikes(model, variable):
    (net, source, monitor), x = two_layers(model, variable, schedule=RESET_FIRST), pulses()
    graph = bl.to_nir(net)
    assert_same_spikes(graph, outputs_of(import_from_nir(graph), x), net, {source: x}, monitor)


def test_snntorchs_own_graph_fires_its_spikes():
    def options(size):
        values = {"beta": 0.6 + 0.3 * torch.rand(size), "threshold": torch.full((size,), 0.2)}
        return values | {"init_hidden": True}

    layers = [torch.nn.Linear(10, 6), snn.RLeaky(linear_features=6, **options(6))]
    module, x = (
        torch.nn.Sequential(*layers, torch.nn.Linear(6, 4), snn.Leaky(**options(4))),
        pulses(),
    )
    expected = outputs_of(module, x[:1])
    graph = export_to_nir(module, x[:1, 0].float(), ignore_dims=[0])
    assert expected.sum() > 20
    imported = bl.from_nir(graph, DT, reset="subtract_after_leak", loop_bias_at_start=True)
    assert_close(in_brian(imported, x[:1]), expected)


def test_one_error_names_each_part_that_nir_cannot_hold():
    source, euler = generator(), {"method": "euler"}
    plain = cells(3, LEAKY, name="plain")
    groups = {
        "refractory period": cells(3, LEAKY, refractory=ms),
        "'v' is not linear in 'g' and 'v'": cells(
            3, "dv/dt = -g*v/ms : volt\ndg/dt = -g/ms : 1", **euler
        ),
        "random numbers": cells(3, "dv/dt = mV*xi/ms**0.5 : volt", **euler),
        "depends on the time": cells(3, "dv/dt = mV*sin(t/ms)/ms : volt", **euler),
        "threshold depends on 'g' and 'v'": cells(3, CURRENT, threshold="v > g"),
        "'g' changes at a spike": cells(3, CURRENT, reset="v = 0*mV; g *= 0.5"),
    }
    plastic = b2.Synapses(source, plain, "w : volt", on_pre="v += w", on_post="w *= 1.1")
    plastic.connect()
    scattered = connected(source, plain)
    scattered.delay = "(i + j)*0.1*ms"
    parts = groups | {r"changes ['w']": plastic, "a delay for each synapse": scattered}
    with pytest.raises(bl.UnsupportedError) as caught:
        bl.to_nir(b2.Network(source, plain, *parts.values()))
    lines = str(caught.value).splitlines()
    for reason, part in parts.items():
        assert any(line.startswith(f"- '{part.name}'") and reason in line for line in lines), reason
    assert "'plain'" not in str(caught.value)


def test_a_second_layer_for_lost_input_comes_with_the_way_round():
    with pytest.warns(UserWarning, match="net.schedule = "):
        doubled = bl.to_nir(two_layers(LEAKY)[0])
    plain = bl.to_nir(two_layers(LEAKY, schedule=RESET_FIRST)[0])
    assert [sum(isinstance(n, nir.LIF) for n in g.nodes.values()) for g in (doubled, plain)] == [
        4,
        2,
    ]
