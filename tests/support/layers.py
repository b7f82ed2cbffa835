"""A small driven layer, built anew on each call, so with new automatic names."""

from types import SimpleNamespace

import brian2 as b2
import numpy as np
import torch
from brian2 import ms, mV

MODEL = "dv/dt = (g - v)/tau : volt (unless refractory)\ndg/dt = -g/tau_s : volt\ntau : second"


def layer(size=6, refractory=2 * ms, delay=0.5 * ms, where="i != j", code="g += w", monitor=True):
    names = {"tau_s": 3 * ms}
    source = b2.SpikeGeneratorGroup(5, [], [] * ms)
    cells = b2.NeuronGroup(
        size,
        MODEL,
        threshold="v > 10*mV",
        reset="v = 0*mV",
        refractory=refractory,
        method="exact",
        namespace=names,
    )
    cells.tau = np.linspace(5, 8, size) * ms
    feed = b2.Synapses(source, cells, "w : volt", on_pre=code)
    feed.connect(where)
    feed.w, feed.delay = np.linspace(5, 13, len(feed)) * mV, delay
    spikes = b2.SpikeMonitor(cells) if monitor else []
    net = b2.Network(source, cells, feed, spikes)
    return SimpleNamespace(
        net=net, source=source, cells=cells, feed=feed, spikes=spikes, names=names
    )


def input_spikes(trials=3, steps=150):
    return (torch.rand(trials, steps, 5, generator=torch.Generator().manual_seed(0)) < 0.04).float()


def nudge(model):
    """Stands in for training."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.rand_like(parameter))
