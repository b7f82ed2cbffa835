"""Small networks that cover the language. Each gives a network and what to train in it."""

import brian2 as b2
import numpy as np
from brian2 import Hz, ms, mV, nA, nS, pA

NETWORKS = {}


def network(build):
    NETWORKS[build.__name__] = build
    return build


def generator(size, rate=400 * Hz, steps=200, **options):
    step, neuron = np.nonzero(np.random.rand(steps, size) < rate * 0.1 * ms)
    return b2.SpikeGeneratorGroup(size, neuron, step * 0.1 * ms, **options)


def lif(size, extra="", **options):
    options = {"threshold": "v > 1", "reset": "v = 0", "method": "euler", **options}
    flag = " (unless refractory)" if "refractory" in options else ""
    model = f"dv/dt = (drive - v)/tau : 1{flag}\ndrive : 1\ntau : second\n{extra}"
    group = b2.NeuronGroup(size, model, **options)
    group.v, group.drive, group.tau = "rand()", "1.1 + rand()", "(3 + 2*rand())*ms"
    return group


def connect(source, target, weight="0.2*randn()", model="w : 1", where=None, p=1, n=1, **options):
    synapses = b2.Synapses(source, target, model, **({"on_pre": "v += w"} | options))
    synapses.connect(where, p=p, n=n)
    synapses.w = weight
    return synapses


def watched(*objects):
    """The objects, with a spike monitor on each that can spike."""
    spiking = [obj for obj in objects if isinstance(obj, b2.NeuronGroup) and "spike" in obj.events]
    return b2.Network(*objects, *map(b2.SpikeMonitor, spiking))


@network
def conductance_lif():
    model = """
    dv/dt = (gl*(-65*mV - v) - ge*v + gi*(-80*mV - v))/(200*pF) : volt (unless refractory)
    dge/dt = -ge/tau_e : siemens
    dgi/dt = -gi/(9*ms) : siemens
    """
    source = generator(20)
    cells = b2.NeuronGroup(
        37,
        model,
        threshold="v > -50*mV",
        reset="v = -65*mV",
        refractory=1.5 * ms,
        method="exponential_euler",
        namespace={"gl": 10 * nS, "tau_e": 2 * ms},
    )
    cells.v = "-65*mV + 10*mV*rand()"
    common = {"model": "w : siemens", "weight": "3*nS*rand()"}
    feed = connect(source, cells, on_pre="ge += w", **common)
    excite = connect(cells[:30], cells[30:], on_pre="ge += w", **common)
    inhibit = connect(cells[30:], cells[:30], on_pre="gi += w", p=0.5, **common)
    trace = b2.StateMonitor(cells, ["v", "ge"], record=[3, 1, 35])
    return watched(source, cells, feed, excite, inhibit, trace), [feed.w, inhibit.w, "tau_e", "gl"]


@network
def exact_current_lif():
    source = generator(9)
    model = "dv/dt = (g - v)/tau : volt (unless refractory)\ndg/dt = -g/tau_s : volt\ntau : second"
    cells = b2.NeuronGroup(
        18,
        model,
        threshold="v > 10*mV",
        reset="v = 0*mV",
        refractory=2 * ms,
        method="exact",
        namespace={"tau_s": 3 * ms},
    )
    cells.tau = "(6 + 4*rand())*ms"
    feed = connect(source, cells, "6*rand()", on_pre="g += w*mV", delay=0.75 * ms)
    return watched(source, cells, feed), [feed.w, cells.tau, "tau_s"]


@network
def adex():
    model = """
    dv/dt = (30*nS*(-70*mV - v + 2*mV*exp((v + 50*mV)/(2*mV))) + I - u)/(80*pF) : volt
    du/dt = (a*(v + 70*mV) - u)/(40*ms) : amp
    I : amp
    """
    cells = b2.NeuronGroup(
        11,
        model,
        threshold="v > -40*mV",
        reset="v = -60*mV; u += 80*pA",
        method="euler",
        namespace={"a": 4 * nS},
    )
    cells.v, cells.I = -65 * mV, np.random.uniform(0.8, 1.5, 11) * nA
    loop = connect(cells, cells, on_pre="v += w*mV", where="i != j")
    return watched(cells, loop), [cells.I, "a", loop.w]


@network
def izhikevich():
    model = """
    dv/dt = (0.04*v**2 + 5*v + 140 - u + I)/ms : 1
    du/dt = a*(0.2*v - u)/ms : 1
    I : 1
    a : 1 (shared)
    """
    cells = b2.NeuronGroup(17, model, threshold="v >= 30", reset="v = -65; u += 2", method="rk2")
    cells.v, cells.u, cells.I, cells.a = -65, -13, "10 + 10*rand()", 0.05
    loop = connect(cells, cells, "randn()", p=0.1)
    return watched(cells, loop), [cells.I, cells.a, cells.u, loop.w]


HODGKIN_HUXLEY = """
dv/dt = (I + g_na*m**3*h*(50*mV - v) + g_k*n**4*(-77*mV - v) + 30*nS*(-54*mV - v))/(100*pF) : volt
dm/dt = (1/exprel(-(v + 40*mV)/(10*mV))*(1 - m) - 4*exp(-(v + 65*mV)/(18*mV))*m)/ms : 1
dh/dt = (0.07*exp(-(v + 65*mV)/(20*mV))*(1 - h) - h/(1 + exp(-(v + 35*mV)/(10*mV))))/ms : 1
dn/dt = (0.1/exprel(-(v + 55*mV)/(10*mV))*(1 - n) - 0.125*exp(-(v + 65*mV)/(80*mV))*n)/ms : 1
I : amp
"""


@network
def hodgkin_huxley():
    cells = b2.NeuronGroup(
        5,
        HODGKIN_HUXLEY,
        threshold="v > 0*mV",
        refractory="v > 0*mV",
        method="exponential_euler",
        namespace={"g_na": 12000 * nS, "g_k": 3600 * nS},
    )
    cells.v, cells.m, cells.h, cells.n = -65 * mV, 0.05, 0.6, 0.32
    cells.I = np.random.uniform(800, 2000, 5) * pA
    loop = connect(cells, cells, on_pre="v += w*mV")
    return watched(cells, loop), ["g_na", "g_k", cells.I, loop.w]


@network
def mixed_delays():
    source, cells = generator(7), lif(21, refractory="0.3*ms + i*0.05*ms")
    feed = connect(source, cells, p=0.7, n=2)
    loop = connect(cells[2:19], cells[5:])
    feed.delay, loop.delay = "2*ms*rand()", "0.05*ms*(i + j)"
    return watched(source, cells, feed, loop), [feed.w, loop.w, cells.drive]


@network
def stdp():
    source, cells = generator(6), lif(19)
    model = """
    w : 1
    dA/dt = -A/(5*ms) : 1 (event-driven)
    dB/dt = -B/tau_b : 1 (event-driven)
    """
    plastic = connect(
        source,
        cells,
        "0.1*rand()",
        model,
        namespace={"tau_b": 7 * ms},
        on_pre="v += w; A += 0.01; w = clip(w + B, 0, 0.15)",
        on_post="B -= 0.011; w = clip(w + A, 0, 0.15)",
    )
    trace = b2.StateMonitor(plastic, "w", record=True, when="end")
    return watched(source, cells, plastic, trace), [plastic.w, "tau_b", cells.drive]


@network
def short_term_plasticity():
    source, cells = lif(8), lif(9)
    model = "w : 1\ndx/dt = (1 - x)/(8*ms) : 1 (clock-driven)"
    depressing = connect(
        source, cells, model=model, p=0.6, on_pre="v += w*x; x *= 0.7", method="exact"
    )
    depressing.x, depressing.delay = 1, "rand()*ms"
    return watched(source, cells, depressing), [depressing.w, source.drive]


@network
def summed_variables():
    model = "dv/dt = (drive - v + gap + graded)/(4*ms) : 1\ngap : 1\ngraded : 1\ndrive : 1"
    cells = b2.NeuronGroup(20, model, threshold="v > 1", reset="v -= 1", method="rk4")
    cells.drive = "1.2 + rand()"
    readout = b2.NeuronGroup(1, "y : 1")
    gaps = connect(
        cells,
        cells,
        "0.1*rand()",
        "w : 1\ngap_post = w*(v_pre - v_post) : 1 (summed)",
        p=0.3,
        on_pre=None,
    )
    graded = connect(
        cells[:17],
        cells[3:],
        model="w : 1\ngraded_post = w*tanh(v_pre)*(2 - v_post) : 1 (summed)",
        on_pre=None,
    )
    read = connect(cells, readout, model="w : 1\ny_post = w*(v_pre + 1) : 1 (summed)", on_pre=None)
    trace = b2.StateMonitor(readout, "y", record=True)
    return watched(cells, readout, gaps, graded, read, trace), [
        gaps.w,
        graded.w,
        read.w,
        cells.drive,
    ]


@network
def non_additive_events():
    source, cells = lif(12), lif(7, "n : integer")
    shunt = connect(source[:6], cells, "0.8 + 0.2*rand()", on_pre="v *= w; n += 1", p=0.7)
    bump = connect(source[6:], cells, on_pre="v = clip(v + 0.13, 0, 1.05)", delay=0.2 * ms)
    return watched(source, cells, shunt, bump), [shunt.w, source.drive, cells.tau]


@network
def clocks_and_events():
    cells = lif(
        10,
        "level : 1 (shared)\nhigh : boolean\nslow = sin(v) : 1 (constant over dt)",
        events={"half": "v > 0.5 and not high"},
        reset="v = 0.1*slow; high = False",
    )
    cells.run_on_event("half", "high = True; v += 0.05")
    cells.run_regularly("level = 0.9*level + 0.01*t/ms; v += 0.01*level", dt=0.25 * ms)
    follower = b2.NeuronGroup(
        20, "dx/dt = (u - x)/(2*ms) : 1\nu : 1 (linked)", dt=0.3 * ms, method="heun"
    )
    follower.u = b2.linked_var(cells, "v", index=np.random.randint(10, size=20))
    monitors = [
        b2.EventMonitor(cells, "half", variables="v"),
        b2.SpikeMonitor(cells[3:8], variables="drive"),
        b2.PopulationRateMonitor(cells[2:]),
        b2.StateMonitor(follower, "x", record=True, dt=1 * ms),
        b2.StateMonitor(cells[4:9], "v", record=[0, 3]),
    ]
    return watched(cells, follower, *monitors), [cells.drive, cells.level]


@network
def timed_arrays():
    namespace = {
        "wave": b2.TimedArray(np.random.rand(30), dt=0.5 * ms),
        "field": b2.TimedArray(np.random.rand(40, 6), dt=0.3 * ms),
    }
    model = "dv/dt = (gain*wave(t) + field(t, i) + field(t - 1*ms, 5 - i) - v)/(2*ms) : 1\ngain : 1"
    cells = b2.NeuronGroup(
        6, model, threshold="v > 1", reset="v = 0", method="rk4", namespace=namespace
    )
    cells.gain = "1 + rand()"
    source = b2.SpikeGeneratorGroup(6, [0, 3, 5], [0.1, 0.9, 1.4] * ms, period=2 * ms)
    one_to_one = connect(source, cells, where="i == j")
    return watched(cells, source, one_to_one), [cells.gain, "wave", "field", one_to_one.w]


@network
def single_neurons():
    first, middle, last = lif(1), lif(33), lif(1)
    chain = [connect(first, middle), connect(middle, last, "0.05*randn()"), connect(last, first)]
    return watched(first, middle, last, *chain), [*(each.w for each in chain), first.tau]


@network
def synapses_in_any_order():
    first, second = lif(70), lif(75, refractory=1 * ms)
    shuffled = b2.Synapses(first[3:], second[65:], "w : 1", on_pre="v += w; drive_post += 0.01*w")
    i, j = np.divmod(np.random.permutation(67 * 10), 10)
    shuffled.connect(i=i, j=j)
    by_target = b2.Synapses(second[:9], first, "w : 1", on_pre="v += w*(1 + v_pre)*drive_post")
    j, i = np.divmod(np.arange(9 * 70), 9)
    by_target.connect(i=i, j=j)
    shuffled.w, by_target.w = "0.02*randn()", "0.02*randn()"
    return watched(first, second, shuffled, by_target), [shuffled.w, by_target.w, first.drive]
