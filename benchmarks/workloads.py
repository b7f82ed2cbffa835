"""The four workloads as Brian2 networks, trained through the public API."""

from types import SimpleNamespace

import brian2 as b2
import torch
import torch.nn.functional as F
from brian2 import ms
from tasks import LEARNING_RATE

import brainlearn as bl

CONDUCTANCE_LIF = """
dv/dt = (e_leak - v + ge*(e_exc - v) + gi*(e_inh - v))/tau : 1 (unless refractory)
dge/dt = -ge/(tau_ge*ms) : 1
dgi/dt = -gi/(tau_gi*ms) : 1
"""
HODGKIN_HUXLEY = """
dv/dt = (w_in*signal(t) + I + g_na*m**3*h*(e_na - v) + g_k*n**4*(e_k - v)
         + g_leak*(e_leak - v))/ms : 1
dm/dt = ((1 - m)/exprel(-(v + 40)/10) - 4*exp(-(v + 65)/18)*m)/ms : 1
dh/dt = (0.07*exp(-(v + 65)/20)*(1 - h) - h/(1 + exp(-(v + 35)/10)))/ms : 1
dn/dt = (0.1*(1 - n)/exprel(-(v + 55)/10) - 0.125*exp(-(v + 65)/80)*n)/ms : 1
dI/dt = (alpha - 1)*I/dt : 1
w_in : 1
"""
SPIKING = {"threshold": "v > 1", "reset": "v = 0", "method": "euler"}


def connect(source, target, weights, variable="v"):
    synapses = b2.Synapses(source, target, "w : 1", on_pre=f"{variable}_post += w")
    synapses.connect()
    synapses.w = weights.reshape(-1)
    return synapses


def silent_source(c):
    return b2.SpikeGeneratorGroup(c.n_in, [], [] * ms, when="start")


def readout(c, source, weights):
    units = b2.NeuronGroup(c.n_out, "dv/dt = (beta_out - 1)*v/dt : 1", method="euler")
    return units, connect(source, units, weights), b2.StateMonitor(units, "v", True, when="end")


def w1(c, data, source=None):
    def population(size, tau, steps):
        options = {**SPIKING, "threshold": "v > v_th", "reset": "v = e_leak"}
        refractory, namespace = (steps + 1) * c.dt * ms, {"tau": tau * ms}
        group = b2.NeuronGroup(
            size, CONDUCTANCE_LIF, refractory=refractory, namespace=namespace, **options
        )
        group.v = c.e_leak
        return group

    source = silent_source(c) if source is None else source
    exc, inh = population(c.n_exc, c.tau_exc, c.ref_exc), population(c.n_inh, c.tau_inh, c.ref_inh)
    feed = connect(source, exc, data.trained["in"], "ge")
    loop = connect(exc, inh, data.fixed["ei"], "ge"), connect(inh, exc, data.fixed["ie"], "gi")
    units, read, trace = readout(c, exc, data.trained["out"])
    return SimpleNamespace(
        objects=[source, exc, inh, feed, *loop, units, read, trace],
        source=source,
        hidden=exc,
        train=[feed.w, read.w],
        loss=lambda out, y: F.cross_entropy(out[trace].v.mean(1), y),
    )


def w2(c, data):
    source = silent_source(c)
    model = "dv/dt = ((beta - 1)*v + I)/dt : 1\ndI/dt = (alpha - 1)*I/dt : 1"
    cells = b2.NeuronGroup(c.n_hid, model, **SPIKING)
    feed = connect(source, cells, data.trained["in"], "I")
    feed.pre.when = "before_groups"  # as in the peers, input acts within its own step
    loop = connect(cells, cells, data.trained["hidden"], "I")
    units, read, trace = readout(c, cells, data.trained["out"])
    return SimpleNamespace(
        objects=[source, cells, feed, loop, units, read, trace],
        source=source,
        hidden=cells,
        train=[feed.w, loop.w, read.w],
        loss=lambda out, y: F.cross_entropy(out[trace].v.amax(1), y),
    )


def w3(c, data):
    signal = b2.TimedArray(data.x[:, 0, 0], dt=c.dt * ms)
    options = {"threshold": "v > 0", "refractory": "v > 0", "namespace": {"signal": signal}}
    cells = b2.NeuronGroup(c.n_hid, HODGKIN_HUXLEY, method="euler", **options)
    cells.v, cells.m, cells.h, cells.n = c.rest
    cells.w_in = data.trained["in"][0]
    loop = connect(cells, cells, data.trained["hidden"], "I")
    unit = b2.NeuronGroup(1, "y : 1")
    read = b2.Synapses(cells, unit, "w : 1\ny_post = w*(v_pre/v_scale + 1) : 1 (summed)")
    read.connect()
    read.w = data.trained["out"][:, 0]
    read.summed_updaters["y_post"].when = "before_end"
    trace = b2.StateMonitor(unit, "y", True, when="end")
    return SimpleNamespace(
        objects=[cells, loop, unit, read, trace],
        source=signal,
        hidden=cells,
        train=[cells.w_in, loop.w, read.w],
        loss=lambda out, y: F.mse_loss(out[trace].y, y),
    )


def w4(c, data):
    source = silent_source(c)
    first, second = (
        b2.NeuronGroup(c.n_hid, "dv/dt = (beta - 1)*v/dt : 1", order=order, **SPIKING)
        for order in (0, 2)
    )
    feed = connect(source, first, data.trained["in"])
    between = connect(first, second, data.trained["hidden"])
    # As in the peers, a spike crosses both layers within one step.
    feed.pre.when, between.pre.when, between.pre.order = "after_groups", "thresholds", 1
    units, read, trace = readout(c, second, data.trained["out"])
    return SimpleNamespace(
        objects=[source, first, second, feed, between, units, read, trace],
        source=source,
        hidden=first,
        train=[feed.w, between.w, read.w],
        loss=lambda out, y: F.cross_entropy(out[trace].v.mean(1), y),
    )


def network(c, data, form="sparse"):
    """The network's parts, and the input ``x`` of its mirror.

    Input spikes take the ``form`` "sparse" or "dense", or W1 draws them from "rates".
    """
    b2.prefs.codegen.target = "numpy"  # only sets values, and so spares a compilation
    b2.defaultclock.dt = c.dt * ms
    x = torch.from_numpy(data.x).transpose(0, 1).contiguous()
    if form == "rates":
        parts = w1(c, data, b2.PoissonGroup(c.n_in, 0 * b2.Hz))
        parts.source, x = parts.source.rates, torch.tensor(data.hz, dtype=torch.float32)
    else:
        parts = {"W1": w1, "W2": w2, "W3": w3, "W4": w4}[c.key](c, data)
        x = x[..., 0] if c.key == "W3" else x.to_sparse() if form == "sparse" else x
    parts.counts = b2.SpikeMonitor(parts.hidden, record=False)
    parts.net = b2.Network(*parts.objects, parts.counts)
    parts.namespace = {name: value for name, value in vars(c).items() if name != "dt"}
    parts.x = x
    return parts


def mirror(parts, **options):
    return bl.mirror(parts.net, parts.source, parts.train, parts.namespace, **options)


def build(c, data, form="sparse", device="cpu", **options):
    parts = network(c, data, form)
    parts.model, parts.x = mirror(parts, **options).to(device), parts.x.to(device)
    return parts


def training_step(c, data, device="cpu", captured=False, **options):
    """A function that does forward, loss, backward and Adam. It gives the loss and the activity."""
    parts = build(c, data, device=device, **options)
    y = torch.from_numpy(data.y).to(device)
    y = y.transpose(0, 1).contiguous().to(parts.model.dtype) if c.key == "W3" else y
    optimiser = torch.optim.Adam(parts.model.parameters(), LEARNING_RATE, capturable=captured)
    duration = c.steps * c.dt * ms

    def step():
        optimiser.zero_grad()
        out = parts.model(parts.x, duration=duration)
        loss = parts.loss(out, y)
        loss.backward()
        optimiser.step()
        return loss.detach(), out[parts.counts].count.detach().mean()

    def read(loss, count):
        return loss.item(), count.item() / c.steps

    run = in_a_graph(step) if captured else step
    return lambda: read(*run())


def in_a_graph(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return lambda: graph.replay() or results
