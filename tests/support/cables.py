"""Cells with dendrites."""

import brian2 as b2
import numpy as np
from brian2 import cm, ms, msiemens, mV, nS, ohm, uF, um
from networks import generator

DENSITY = msiemens / cm**2
PASSIVE = """
Im = g_leak*(-65*mV - v) : amp/meter**2
I = drive + g*(0*mV - v) : amp (point current)
dg/dt = -g/(3*ms) : siemens
drive : amp
g_leak : siemens/meter**2 (constant)
"""
ACTIVE = (
    PASSIVE.replace("Im =", "Im = g_na*m**3*h*(50*mV - v) + g_k*n**4*(-77*mV - v) +")
    + """
dm/dt = (1 - m)/exprel(-(v + 40*mV)/(10*mV))/ms - m*4*exp(-(v + 65*mV)/(18*mV))/ms : 1
dh/dt = (1 - h)*0.07*exp(-(v + 65*mV)/(20*mV))/ms - h/(1 + exp(-(v + 35*mV)/(10*mV)))/ms : 1
dn/dt = (1 - n)*0.1/exprel(-(v + 55*mV)/(10*mV))/ms - n*0.125*exp(-(v + 65*mV)/(80*mV))/ms : 1
g_na : siemens/meter**2 (constant)
g_k : siemens/meter**2 (constant)
"""
)


def branched(soma=None):
    """Forks of two and three, a section that only goes on, and one that tapers."""
    soma = b2.Cylinder(diameter=18 * um, length=18 * um) if soma is None else soma
    soma.axon = b2.Cylinder(diameter=1 * um, length=60 * um, n=3)
    soma.trunk = b2.Section(n=2, diameter=[3, 2.5, 2] * um, length=[30, 50] * um)
    soma.trunk.on = b2.Cylinder(diameter=2 * um, length=40 * um)
    for name, count in zip("123", (1, 2, 4), strict=True):
        soma.trunk.on[name] = b2.Cylinder(diameter=1 * um, length=90 * um, n=count)
    return soma


def passive_cell(morphology=None, **options):
    options = {"threshold": "v > -55*mV", "threshold_location": 0, "reset": "v = -70*mV", **options}
    morphology = branched() if morphology is None else morphology
    cell = b2.SpatialNeuron(morphology, PASSIVE, method="euler", **options)
    cell.v, cell.g_leak = "-65*mV + 5*mV*rand()", 0.2 * DENSITY
    return cell


def active_cell(morphology=None, **options):
    morphology = branched() if morphology is None else morphology
    cell = b2.SpatialNeuron(
        morphology,
        ACTIVE,
        method="exponential_euler",
        threshold="v > -20*mV",
        refractory="v > -20*mV",
        threshold_location=1,
        Ri=100 * ohm * cm,
        **options,
    )
    cell.set_states({"v": -65 * mV, "m": 0.05, "h": 0.6, "n": 0.32, "g_leak": 0.3 * DENSITY})
    cell.g_na, cell.g_k = "(100 + 40*rand())*msiemens/cm**2", 36 * DENSITY
    cell.Cm = (0.8 + 0.4 * np.random.rand(len(cell))) * uF / cm**2
    return cell


def synapses_onto(part, source, count, weight, model="w : siemens", **options):
    synapses = b2.Synapses(source, part, model, **{"on_pre": "g += w", **options})
    synapses.connect(i=np.arange(count) % len(source), j=np.random.randint(len(part), size=count))
    synapses.w = weight * np.random.uniform(0.5, 1.5, count)
    return synapses


def circuit():
    """Two cells and point neurons, with delays, plasticity and a field potential."""
    source, active, passive = generator(9), active_cell(), passive_cell(refractory=1 * ms)
    active.drive[0], passive.drive[0] = 0.25 * b2.nA, 0.03 * b2.nA
    feed = synapses_onto(active.trunk, source, 20, 0.3 * nS)
    feed.delay = "rand()*ms"
    plastic = synapses_onto(
        passive.trunk.on,
        source,
        12,
        0.4 * nS,
        model="w : siemens\ndecho/dt = -echo/(4*ms) : 1 (event-driven)",
        on_pre="g += w; echo += 1",
        on_post="w += 0.01*nS*echo",
    )
    across = synapses_onto(passive.main, active.axon, 3, 2 * nS, delay=0.5 * ms)
    points = b2.NeuronGroup(2, "field : volt\ndu/dt = -u/ms : 1", method="euler")
    onward = b2.Synapses(passive, points, on_pre="u += 1")
    onward.connect()
    field = b2.Synapses(
        active, points, "field_post = Ic_pre*area_pre*Mohm/(1 + i + j) : volt (summed)"
    )
    field.connect()
    monitors = [
        b2.SpikeMonitor(active),
        b2.SpikeMonitor(passive),
        b2.StateMonitor(points, "field", True),
    ]
    monitors.append(b2.StateMonitor(active.trunk, ["v", "Ic", "Im"], [0, 5]))
    net = b2.Network(
        source, active, passive, feed, plastic, across, points, onward, field, monitors
    )
    return net, [active.g_na, active.trunk.g_k, active.Cm, active.Ri, passive.Ri, feed.w, plastic.w]
