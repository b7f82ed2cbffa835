"""Networks for the corners of the language. Each gives a network and what to train in it."""

import brian2 as b2
import numpy as np
from brian2 import ms
from networks import connect, generator, lif, watched

import brainlearn as bl

CORNERS = {}


def corner(build):
    CORNERS[build.__name__] = build
    return build


@corner
def built_in_functions():
    calls = [
        *(f"{name}(x)" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "expm1")),
        *(f"{name}(0.9*x)" for name in ("arcsin", "arccos", "arctan", "exprel", "log1p", "abs")),
        *(f"{name}(1.5 + x)" for name in ("log", "log10", "sqrt")),
        *(f"{name}(4.3*x)" for name in ("floor", "ceil", "int", "sign")),
        "clip(x, -0.3, gain/4) + clip(n, -inf, 2)",
        "(x + 2)**gain + x**3 + 2.0**n + n**2 + pi*e",
        "5*x % 0.7 + 5*x % -0.7 + 5*x // 0.7",
        "n % 3 + n % -3 + n // 3 + n // -3 + n/4 + abs(n) + sign(n) + i/N",
        "timestep(t, 0.3*ms) + t_in_timesteps % 7 + dt/ms",
        "int(x > 0 and not n == 2 or x <= -0.5) + int(n != 1) + int(n >= 0) + int(x < 0.2)",
    ]
    names = [f"y_{place}" for place in range(len(calls))]
    model = "x = 0.98*sin(5*v) : 1\nn : integer\n" + "".join(f"{name} : 1\n" for name in names)
    cells = lif(9, model, namespace={"gain": 1.7})
    lines = [f"{name} += {call}" for name, call in zip(names, calls, strict=True)]
    cells.run_regularly("\n".join(["n = int(9*v) - 4", *lines]))
    return watched(cells), [cells.drive, "gain"]


@corner
def types_and_awkward_names():
    model = """
    double : 1
    x_0 : 1
    trial : integer
    big : integer
    small : integer
    flag : boolean
    single : 1
    half = int(3*v) : integer
    high = v > 0.6 : boolean
    phase : integer (shared)
    """
    types = {"big": np.int64, "small": np.int8, "single": np.float64}
    reset = "v = 0; big += 2000000000; small += 100; flag = not flag; trial = 7*drive"
    cells = lif(6, model, dtype=types, reset=reset, namespace={"step": 3, "out": 0.01})
    cells.run_regularly(
        "phase = (phase + 1) % step\nx_0 += half*out*v + int(high)*phase", when="end"
    )
    on_pre = "double += w*int(flag_pre); big += 1999999999; small -= 90; trial += j - i"
    loop = connect(cells, cells, on_pre=on_pre)
    trace = b2.StateMonitor(cells, ["flag", "big", "half", "high", "phase"], record=True)
    return watched(cells, loop, trace), [loop.w, cells.drive, "out"]


@corner
def synapses_onto_synapses():
    source, cells, modulator = generator(5), lif(6), lif(3, "load : 1")
    model = "w : 1\ndc/dt = -c/(4*ms) : 1 (clock-driven)\ntone : 1"
    feed = connect(
        source, cells, model=model, p=0.8, on_pre="v += w*(1 + c + tone)", method="exact"
    )
    model = "u : 1\ntone_post = u*v_pre : 1 (summed)"
    modulate = b2.Synapses(modulator, feed, model, on_pre="c_post += u", delay=0.3 * ms)
    modulate.connect(p=0.5)
    modulate.u = "0.2*rand()"
    back = b2.Synapses(feed, modulator, "load_post = c_pre*w_pre : 1 (summed)")
    back.connect(p=0.5)
    trace = b2.StateMonitor(feed, ["c", "v_post"], record=feed[1, :])
    return watched(source, cells, modulator, feed, modulate, back, trace), [feed.w, modulate.u]


@corner
def several_pathways():
    cells = lif(14, "a : 1\nb : 1", events={"dip": "v < 0.2"}, refractory="v < 0.1")
    cells.run_on_event("dip", "a += 0.1*v")
    model = """
    w : 1
    dx/dt = -x/(3*ms) : 1 (event-driven)
    dy/dt = (x - y + 0.1)/tau_y : 1 (event-driven)
    gain : 1 (shared)
    sent = gain*w/N_incoming + 0.01*(i - j)/N_outgoing : 1
    """
    loop = connect(
        cells[1:9],
        cells[6:13],
        model=model,
        n="1 + int(i == j)",
        multisynaptic_index="k",
        namespace={"tau_y": 5 * ms},
        on_pre={"fast": "v += sent; x += 0.1 + 0.1*k", "slow": "b_pre += y", "low": "b -= w"},
        on_post={"learn": "w += 0.1*y*(1 + a_pre)"},
        on_event={"low": "dip", "fast": "spike", "slow": "spike", "learn": "spike"},
    )
    loop.gain, loop.slow.delay, loop.learn.delay = 0.9, "rand()*ms", 0.4 * ms
    loop.slow.order, loop.low.when = -5, "before_groups"
    silence = connect(cells[:2], cells[11:], "rand()", on_pre="v = 0", delay=0.2 * ms)
    return watched(cells, loop, silence), [loop.w, loop.gain, "tau_y", cells.drive]


@corner
def subgroups_and_links():
    leader = lif(1)
    model = """
    led : 1 (linked)
    mix = v*led + wave(t, i) : 1
    total : 1
    """
    namespace = {"wave": b2.TimedArray(np.random.rand(9, 12), dt=2 * ms)}
    pool, cells = lif(5), lif(12, model, namespace=namespace)
    cells.led = b2.linked_var(leader.v)
    roaming = lif(4, "seen : 1 (linked)\nchoice : integer")
    roaming.seen = b2.linked_var(pool.v, index="choice")
    roaming.run_regularly("v += 0.05*seen", dt=0.4 * ms)
    roaming.run_regularly("choice = (choice + i) % 5", when="end")
    part = cells[3:7]
    part.run_regularly("v += 0.002*(i + N)*mix; drive -= 1e-3*mix", when="after_groups")
    summed = b2.Synapses(pool[1:], cells[8:11], "total_post = v_pre*(j + 1) : 1 (summed)")
    summed.connect(p=0.6)
    monitors = [
        b2.StateMonitor(cells[5:], ["v", "led", "total"], record=[6, 0, 3, 3]),
        b2.StateMonitor(cells[:4], "v", record=False),
        b2.SpikeMonitor(cells[4:9], variables=["v", "total"]),
        b2.StateMonitor(roaming, "seen", record=[3, 1]),
        b2.PopulationRateMonitor(cells[3:8]),
    ]
    return watched(leader, pool, cells, roaming, summed, *monitors), [
        leader.drive,
        pool.drive,
        part.drive,
    ]


@corner
def schedules_and_inactive_objects():
    fast, slow, idle = (
        lif(5, dt=0.05 * ms, order=2),
        lif(4, dt=0.2 * ms, refractory=0.5 * ms),
        lif(3),
    )
    fast.set_event_schedule("spike", when="before_groups")
    up = connect(fast, slow, delay=0.33 * ms)
    down = connect(slow, fast, on_post="w *= 0.99")
    down.delay = "rand()*ms"
    off, to_idle, empty = connect(fast, slow), connect(fast, idle), connect(fast, slow, p=0)
    off.active = idle.active = False
    trace = b2.StateMonitor(slow, "v", record=True, dt=0.35 * ms, when="after_synapses")
    net = watched(fast, slow, idle, up, down, off, to_idle, empty, trace)
    net.schedule = ["start", "synapses", "groups", "thresholds", "resets", "end"]
    return net, [up.w, down.w, to_idle.w, fast.tau]


@corner
def refractory_source_and_target():
    source, cells = lif(6, refractory=0.3 * ms), lif(6, refractory=1 * ms)
    feed = connect(source, cells, on_pre="v_post += w*(1 + v_pre)")
    feed.delay = "0.6*ms*rand()"
    return watched(source, cells, feed), [feed.w, source.drive]


@corner
def unconnected_neurons():
    """Normalising by a count gives 1/0 for neurons with no synapse, which must stay unused."""
    source, cells = lif(40), lif(24, "mean : 1\nshare : 1", namespace={"many": 100_000})
    cells.run_regularly("v += 1e-12*(many*many)*(mean + share)")
    model = "w : 1\nmean_post = w*v_pre/N_incoming : 1 (summed)"
    on_pre = "v += w/N_outgoing + w/N_incoming"
    mean = connect(source, cells, model=model, on_pre=on_pre, where="j != 19 and i != 7")
    model = "w : 1\nshare_post = w*v_pre/N_outgoing : 1 (summed)"
    share = connect(source, cells, model=model, on_pre=None, where="j != 3 and i != 11")
    return watched(source, cells, mean, share), [mean.w, share.w, source.drive]


@corner
def own_functions():
    soft = bl.function("log1p(exp(x/width))*width", x=1, namespace={"width": 0.2})
    namespace = {
        "rate": bl.function("soft(x - 0.3)/tau", x=1, tau=b2.second, namespace={"soft": soft}),
        "above": bl.function("x > 1 and not x > 9", x=1),
        "soft": soft,
    }
    cells = lif(7, "dz/dt = rate(v, tau) - z/ms : 1", threshold="above(v)", namespace=namespace)
    loop = connect(cells, cells, on_pre="v += 0.1*soft(w + z_pre)", namespace=namespace)
    return watched(cells, loop), [loop.w, cells.tau]


@corner
def infinite_slopes():
    """Silent elements whose effect would be infinite, roots at zero, and an exp that overflows."""
    reset = "v = 0; rate = drive/(t - last); last = t; due = inf*ms"
    source = lif(5, "last : second\ndue : second\nrate : hertz", reset=reset, refractory=1 * ms)
    model = "dg/dt = -g/ms : 1\ndz/dt = (sqrt(g) + g**0.7 + 1/(1 + exp(900*(v - z))) - z)/ms : 1"
    cells = lif(4, model, refractory=1 * ms)
    on_post = "w += 0.1*(1 - w)*exp((lastspike_pre - lastspike_post)/(20*ms))"
    feed = connect(source, cells, "rand()", on_pre="g += w", on_post=on_post)
    return watched(source, cells, feed), [feed.w, source.drive, cells.drive]
