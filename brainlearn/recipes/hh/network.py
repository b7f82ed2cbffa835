"""Twenty recurrent Hodgkin-Huxley neurons between injected currents and a sigmoid readout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from brian2 import (
    Network,
    NeuronGroup,
    SpikeMonitor,
    StateMonitor,
    Synapses,
    TimedArray,
    cm,
    ms,
    msiemens,
    mV,
    uA,
    uF,
)
from torch import Tensor

import brainlearn as bl
from brainlearn.model import Mirror, Result

NEURONS, SENDERS = 20, 4
DT, HOLD = 0.01 * ms, 0.5 * ms  # of neuron time, for a step and for a sample

_CURRENT, _CONDUCTANCE, _CAPACITANCE = uA / cm**2, msiemens / cm**2, uF / cm**2
# The bounds keep forward Euler stable.
_CELL_PARAMETERS = {
    "I_bias": bl.Trainable(scale=20 * _CURRENT),
    "C_m": bl.Trainable(bounds=(0.5 * _CAPACITANCE, None)),
    "g_Na": bl.Trainable(bounds=(None, 60 * _CONDUCTANCE), log=True),
    "g_K": bl.Trainable(bounds=(None, 70 * _CONDUCTANCE), log=True),
    "g_l": bl.Trainable(bounds=(None, 10 * _CONDUCTANCE), log=True),
    "phi_m": bl.Trainable(bounds=(None, 5), log=True),
    "phi_h": bl.Trainable(bounds=(None, 50), log=True),
    "phi_n": bl.Trainable(bounds=(None, 50), log=True),
    "tau_syn": bl.Trainable(bounds=(0.1 * ms, None)),
}
# Its area is 1, so it gives the true effect of moving the moment at which a cell crosses 0 mV.
_SURROGATE = bl.Surrogate("1/(1 + 2*abs(x))**2", scale=10 * mV)


@dataclass(frozen=True)
class Circuit:
    """The network, its mirror, and the input of both: ``(batch, samples, channels)``."""

    net: Network
    model: Mirror
    signal: TimedArray


def build(channels: int, limit: float, seed: int) -> Circuit:
    """An untrained network whose output lies between ``-limit`` and ``limit``."""
    signal = TimedArray(np.zeros((1, channels)), dt=HOLD, name="hh_signal")
    gains = [f"gain_{channel}" for channel in range(channels)]
    neuron = bl.load_equations("hodgkin_huxley_tunable")
    cells = neuron.group(
        NEURONS,
        extra="\n".join(f"{gain} : amp/meter**2 (constant)" for gain in gains),
        per_neuron=_CELL_PARAMETERS,
        events={"above": "v > V_th"},
        namespace={"signal": signal},
        dt=DT,
        name="cells",
    )
    injected = " + ".join(f"{gain}*signal(t, {channel})" for channel, gain in enumerate(gains))
    cells.run_regularly(f"I = {injected}", dt=HOLD, name="injection")
    recurrence = neuron.synapses(cells, cells, dt=DT, name="recurrence")
    recurrence.connect()
    readout = NeuronGroup(
        1,
        """drive : 1
           bias : 1 (constant)
           y = limit*(2/(1 + exp(-drive - bias)) - 1) : 1""",
        namespace={"limit": limit},
        dt=HOLD,
        name="readout",
    )
    taps = Synapses(
        cells,
        readout,
        """w : 1 (constant)
           drive_post = w*(v_pre + 65*mV)/(20*mV) : 1 (summed)""",
        dt=HOLD,
        name="taps",
    )
    taps.connect()
    _initialise(cells, gains, recurrence, taps, np.random.default_rng(seed))
    output = StateMonitor(readout, "y", record=0, when="end", name="output")
    net = Network(cells, recurrence, readout, taps, output, SpikeMonitor(cells, name="spikes"))
    train = {
        **{f"cells.{gain}": bl.Trainable(scale=20 * _CURRENT) for gain in gains},
        **{f"cells.{name}": options for name, options in _CELL_PARAMETERS.items()},
        "cells.v": bl.Trainable(scale=20 * mV),
        "recurrence.w": bl.Trainable(scale=10 * _CURRENT),
        "taps.w": bl.Trainable(scale=0.3),
        "readout.bias": bl.Trainable(scale=1),
    }
    model = bl.mirror(net, inputs=signal, train=train, namespace={}, surrogate=_SURROGATE)
    return Circuit(net, model, signal)


def _initialise(
    cells: NeuronGroup,
    gains: list[str],
    recurrence: Synapses,
    taps: Synapses,
    random: np.random.Generator,
) -> None:
    """Start with two kinds of cell, each in both polarities.

    Senders have little potassium current, so a spike lasts until their input falls again. The
    others start below threshold, where they sum and rectify the senders' spikes for the readout.
    """
    sends, polarity = np.arange(NEURONS) < SENDERS, (-1) ** np.arange(NEURONS)

    def spread(low: float, high: float) -> np.ndarray:
        return np.exp(random.uniform(np.log(low), np.log(high), NEURONS))

    for gain in gains:
        size = np.where(sends, 200, 3) * spread(0.6, 1.6) / len(gains)
        setattr(cells, gain, polarity * size * _CURRENT)
    cells.I_bias = np.where(sends, 80, random.normal(0, 2, NEURONS)) * _CURRENT
    cells.C_m = np.where(sends, 0.5, spread(0.5, 1)) * _CAPACITANCE
    cells.g_Na = np.where(sends, 40, spread(1, 5)) * _CONDUCTANCE
    cells.g_K = np.where(sends, 1, spread(30, 70)) * _CONDUCTANCE
    cells.g_l = np.where(sends, 2, spread(0.3, 1)) * _CONDUCTANCE
    cells.phi_m, cells.phi_h = spread(3, 5), spread(2, 8)
    cells.phi_n = np.where(sends, spread(3, 5), spread(10, 40))
    cells.tau_syn = spread(0.5, 4) * ms
    onward = np.outer(sends * polarity, ~sends * polarity * spread(4, 15))
    recurrence.w = (onward + random.normal(size=onward.shape)).ravel() * _CURRENT
    taps.w = 0.2 * ~sends * polarity


def duration_of(inputs: Tensor) -> Any:
    """One step more than the samples take, so that the last of them is read out too."""
    return inputs.shape[1] * HOLD + DT


def outputs_of(result: Result) -> Tensor:
    """The readout at the end of each sample, as ``(batch, samples)``."""
    return result["output"].y[:, 1:, 0]


def respond(model: Mirror, inputs: Tensor) -> Tensor:
    return outputs_of(model(inputs, duration=duration_of(inputs)))
