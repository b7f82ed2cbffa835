"""Two convolutions of spikes, in the forms that their kernels treat differently."""

import math
from types import SimpleNamespace

import brian2 as b2
import numpy as np
import torch
from brian2 import ms
from networks import generator, lif, watched

import brainlearn as bl


def convolved(source, shape, kernel, spare=0, cells=None, links=None, **geometry):
    """New cells, of which ``spare`` come before the image, the synapses onto them and its shape."""
    weight = np.random.randn(*kernel) / math.sqrt(math.prod(kernel[1:]))
    image = torch.nn.functional.conv2d(torch.zeros(shape), torch.zeros(kernel), **geometry).shape
    group = lif(spare + math.prod(image), **(cells or {}))
    target = group[spare:] if spare else group
    link = bl.conv2d(source, target, shape, weight, **geometry, **(links or {}))
    return SimpleNamespace(group=group, target=target, link=link, shape=tuple(image))


def two_layers(first, second, shape=(2, 7, 9)):
    """Each layer is given by the options of `convolved`."""
    source = generator(math.prod(shape), steps=60)
    one = convolved(source, shape, **first)
    two = convolved(one.target, one.shape, **second)
    return watched(source, one.group, one.link, two.group, two.link), [one.link.w, two.link.w]


def plain():
    first = {"kernel": (9, 2, 3, 2), "stride": (2, 1), "padding": 1}
    return two_layers(first, {"kernel": (3, 9, 3, 3), "stride": 2, "padding": (2, 0)})


def intricate():
    """Subgroups, refractory targets, a delay, a gain, two variables, dilation and groups."""
    cells = {"refractory": 1 * ms, "extra": "total : 1"}
    first = {"kernel": (4, 1, 2, 3), "dilation": (2, 1), "groups": 2, "spare": 5, "cells": cells}
    links = {"on_pre": "v += gain*w; total -= w", "delay": 0.3 * ms, "namespace": {"gain": 1.5}}
    second = {"kernel": (24, 4, 3, 3), "padding": 1, "spare": 3, "cells": cells, "links": links}
    net, train = two_layers(first, second)
    return net, [*train, "gain"]


def image_network(weight, shape=(2, 5, 6), **options):
    """Pixels, cells that only add up, and the convolution between them, with a padding of 1."""
    pixels = b2.SpikeGeneratorGroup(math.prod(shape), [], [] * ms, name="pixels")
    cells = b2.NeuronGroup(len(weight) * math.prod(shape[1:]), "v : 1", name="cells")
    link = bl.conv2d(pixels, cells, shape, weight, padding=1, name="link", **options)
    return b2.Network(pixels, cells, link), link
