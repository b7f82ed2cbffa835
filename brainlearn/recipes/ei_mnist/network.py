"""The network, in Brian2, and its mirror."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms, nF, uS
from numpy.typing import ArrayLike
from torch import Tensor

import brainlearn as bl
from brainlearn.datasets.mnist import CLASSES, SIDE
from brainlearn.recipes.ei_mnist.presets import DT_MS, MAX_RATE_HZ, Preset


@contextmanager
def _without_compiling() -> Iterator[None]:
    """Brian2 would spend longer compiling its code for ``connect`` than the demo takes to train."""
    target, b2.prefs.codegen.target = b2.prefs.codegen.target, "numpy"
    try:
        yield
    finally:
        b2.prefs.codegen.target = target


@_without_compiling()
def build_network(preset: Preset, seed: int) -> b2.Network:
    """Poisson pixels, excitatory cells in a loop with inhibitory ones, and ten readout units."""
    random, clock = np.random.default_rng(seed), b2.Clock(DT_MS * ms, name="ei_mnist_clock")
    cell, unit = bl.load_equations("ei_mnist_cell"), bl.load_equations("ei_mnist_readout")
    fast = {"C_m": 0.5 * nF, "g_l": 0.1 * uS, "t_ref": 3 * ms}
    pixels = b2.PoissonGroup(SIDE * SIDE, 0 * Hz, clock=clock, name="pixels")
    exc = cell.group(preset.excitatory, clock=clock, name="exc")
    inh = cell.group(preset.inhibitory, clock=clock, name="inh", **fast)
    readout = unit.group(CLASSES, clock=clock, name="readout", trial=preset.duration_ms * ms)

    def connect(
        source: Any, target: Any, kind: str, weights: tuple[float, float], verb: str = "to"
    ) -> b2.Synapses:
        model, size = (unit, 1) if target is readout else (cell, uS)
        synapses = model.synapses(source, target, kind, name=f"{source.name}_{verb}_{target.name}")
        synapses.connect()
        drawn = random.normal(*weights, size=len(synapses)) / len(source)
        synapses.w = size * (
            drawn if target is readout and preset.signed_readout else drawn.clip(0)
        )
        return synapses

    net = b2.Network(
        [pixels, exc, inh, readout],
        connect(pixels, exc, "excitatory", preset.input_weights),
        connect(exc, inh, "excitatory", preset.excite_weights),
        connect(inh, exc, "inhibitory", preset.inhibit_weights),
        connect(exc, readout, "readout", preset.readout_weights),
        b2.SpikeMonitor(exc, name="exc_spikes"),
        b2.SpikeMonitor(inh, name="inh_spikes"),
    )
    if preset.input_inhibition is not None:
        net.add(connect(pixels, exc, "inhibitory", preset.input_inhibition, "inhibit"))
    return net


def mirror_of(net: b2.Network, preset: Preset) -> Any:
    sign = None if preset.signed_readout else (0, None)
    train = {
        "pixels_to_exc.w": bl.Trainable(scale=preset.input_scale * uS),
        "exc_to_readout.w": bl.Trainable(scale=preset.readout_scale, bounds=sign),
    }
    if preset.input_inhibition is not None:
        train["pixels_inhibit_exc.w"] = train["pixels_to_exc.w"]
    return bl.mirror(
        net,
        inputs="pixels.rates",
        train=train,
        namespace={},
        surrogate=bl.fast_sigmoid(preset.surrogate_width),
        detach=[] if preset.gradient_through_loop else ["exc_to_inh", "inh_to_exc"],
    )


def rates_of(images: ArrayLike) -> Tensor:
    """Each pixel's rate in Hz."""
    return torch.as_tensor(images).float() * (MAX_RATE_HZ / 255)
