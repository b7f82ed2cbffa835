"""A deep belief network as ordinary Brian2 objects."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from brian2 import (
    Hz,
    Network,
    NeuronGroup,
    PoissonGroup,
    PopulationRateMonitor,
    Quantity,
    SpikeMonitor,
    Synapses,
    TimedArray,
    ms,
)
from brian2.core.clocks import Clock
from scipy.special import zeta
from torch import Tensor

from brainlearn.brian import load_equations
from brainlearn.dbn.neuron import LIF
from brainlearn.dbn.siegert import NODES_PER_UNIT, POLE, integral_table
from brainlearn.dbn.stack import DBN

DT = 1 * ms
Units = Literal["lif", "poisson"]
UNITS: tuple[Units, ...] = get_args(Units)

_RATE_REFRESH = 10 * ms
# The Siegert formula in Brian2's language, on siegert_rate's own table. A TimedArray is the one
# kind of look-up that every simulator has. Its limits keep every term finite in float32.
_SILENT = 8.0
_LOOK_UP = """
{end}_position = log({pole} - {end})*{density}
{end}_node = floor({end}_position)
{end}_base = integral({end}_node*dt)
{end}_slope = integral(({end}_node + 1)*dt) - {end}_base
{end}_integral = {end}_base + ({end}_position - {end}_node)*{end}_slope
"""
_SIEGERT = f"""
spread = sqrt(2*sigma2 + 1e-8*((V_th - mu)**2 + (V_th - V_reset)**2))
upper = clip((V_th - mu)/spread + synaptic_shift, -inf, {_SILENT})
lower = upper - (V_th - V_reset)/spread
{_LOOK_UP.format(end="upper", pole=POLE, density=NODES_PER_UNIT)}
{_LOOK_UP.format(end="lower", pole=POLE, density=NODES_PER_UNIT)}
rate = int(upper < {_SILENT})/(t_ref + tau*abs(upper_integral - lower_integral))
"""


@dataclass(frozen=True, eq=False)
class SpikingDBN:
    """The Brian2 form of a `DBN`. Get one from `build_network`.

    Attributes
    ----------
    net
        Holds all the rest.
    source
        The ``PoissonGroup`` named ``input``. Set its ``rates``, or give them as an input.
    layers, synapses, monitors
        For each layer above it: the group (``hidden_1``, ..., ``output``), the all-to-all
        ``Synapses`` onto it (``to_hidden_1``, ...) and its ``SpikeMonitor`` (``hidden_1_spikes``,
        ...). Only the last monitor records times.
    source_monitor
        The ``PopulationRateMonitor`` named ``input_rate``.
    """

    net: Network
    source: PoissonGroup
    layers: tuple[NeuronGroup, ...]
    synapses: tuple[Synapses, ...]
    monitors: tuple[SpikeMonitor, ...]
    source_monitor: PopulationRateMonitor


def check_rates(rates: Tensor, dt: Quantity = DT) -> None:
    """Refuse input rates that the time step would clip."""
    if (highest := float(rates.max())) * float(dt) > 1:
        raise ValueError(
            f"an input rate of {highest:.0f} Hz is over one spike a step of {dt}. Use a lower "
            "input rate or, from Python, a smaller dt."
        )


def build_network(dbn: DBN, units: Units = "lif", dt: Quantity = DT) -> SpikingDBN:
    """Make the feed-forward Brian2 network. For the top-down one, give ``dbn.top_down()``.

    Parameters
    ----------
    units
        ``"lif"`` simulates ``dbn.neuron``. With ``"poisson"``, each unit estimates its input from
        the spikes that reach it, and emits a Poisson train at that input's Siegert rate.
    dt
        The time step, no longer than the refractory period.
    """
    if units not in UNITS:
        raise ValueError(f"units must be one of {UNITS}, not {units!r}")
    neuron = dbn.neuron
    if not 0 < dt <= neuron.refractory:
        raise ValueError(f"dt must be positive and at most the refractory {neuron.refractory}")
    lif = "dbn_filtered_lif" if neuron.tau_syn > 0 else "dbn_lif"
    model = load_equations(lif if units == "lif" else "dbn_poisson")
    constants = {
        name: value for name, value in _constants(neuron).items() if name in model.constants
    }
    clock = Clock(dt, name="dbn_clock")
    source = PoissonGroup(dbn.sizes[0], 0 * Hz, clock=clock, name="input")
    names = [*(f"hidden_{number}" for number in range(1, len(dbn.weights))), "output"]
    layers = [
        model.group(size, name=name, clock=clock, **constants)
        for name, size in zip(names, dbn.sizes[1:], strict=True)
    ]
    if units == "poisson":
        _follow_siegert_rate(layers, neuron, dt)
    synapses = []
    for below, layer, weights in zip([source, *layers], layers, dbn.weights, strict=False):
        connection = model.synapses(
            below, layer, name=f"to_{layer.name}", clock=clock, namespace=dict(layer.namespace)
        )
        connection.connect(**dict(zip("ij", np.indices(weights.shape).reshape(2, -1), strict=True)))
        connection.w = weights.double().numpy().reshape(-1) * neuron.gap
        synapses.append(connection)
    monitors = [
        SpikeMonitor(layer, record=layer is layers[-1], name=f"{layer.name}_spikes")
        for layer in layers
    ]
    source_monitor = PopulationRateMonitor(source, name="input_rate")
    net = Network(source, layers, synapses, monitors, source_monitor)
    return SpikingDBN(net, source, tuple(layers), tuple(synapses), tuple(monitors), source_monitor)


def _constants(neuron: LIF) -> dict[str, Any]:
    return {
        "tau": neuron.tau,
        "tau_syn": neuron.tau_syn,
        "t_ref": neuron.refractory,
        "V_th": neuron.threshold,
        "V_reset": neuron.reset,
        "V_rest": neuron.rest,
    }


def _follow_siegert_rate(layers: list[NeuronGroup], neuron: LIF, dt: Quantity) -> None:
    integral = TimedArray(integral_table()[-1].clip(max=1e30), dt, name="siegert_integral")
    shift = abs(zeta(0.5)) * math.sqrt(neuron.tau_syn / (2 * neuron.tau))
    refresh = Clock(math.ceil(_RATE_REFRESH / dt - 1e-9) * dt, name="siegert_clock")
    for layer in layers:
        layer.namespace.update(integral=integral, synaptic_shift=float(shift))
        layer.run_regularly(_SIEGERT, clock=refresh, name=f"{layer.name}_siegert")
