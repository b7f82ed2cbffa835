"""``bl.mirror``: from a network and the user's choices to a module."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from brian2 import Network

from brainlearn.backends import BACKENDS
from brainlearn.brian import (
    Choices,
    Convolutions,
    Reading,
    as_list,
    callers_namespace,
    origin_of,
    refuse_overlap,
)
from brainlearn.gradients import Surrogate
from brainlearn.host import on_host
from brainlearn.ir import Kind
from brainlearn.model.calibration import enlarge_small_scales, keep_conductances_signs
from brainlearn.model.computed import ComputedValue, first_output, with_no_defaults
from brainlearn.model.module import Mirror
from brainlearn.model.options import Trainable, with_delay_defaults
from brainlearn.model.trainable import TrainedValue


def mirror(
    net: Network,
    inputs: Any = None,
    train: Any = None,
    namespace: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    backend: str = "auto",
    *,
    surrogate: Surrogate | str | Mapping[Any, Surrogate | str] | None = None,
    detach: Any = None,
    bypass_upstroke: bool = True,
    sampling: float = 0.2,
) -> Mirror:
    """Derive a PyTorch module from a Brian2 network, which is left as it is.

    Parameters
    ----------
    net
        Every trial starts from the state that it has now.
    inputs
        One object or a list; the model takes a tensor for each. A ``SpikeGeneratorGroup`` or
        ``PoissonGroup`` takes spikes (batch, steps, neurons), dense or sparse. A ``TimedArray``
        takes (batch, rows) or (batch, rows, columns). A variable takes (batch, N).
    train
        Variables (``S.w``, ``"exc.tau"``) and namespace constants (``"tau_e"``, ``"exc.tau_e"``):
        a list, or a mapping to `Trainable` options.
    namespace
        Where names resolve, as in ``run``. By default, around this call.
    dtype
        ``torch.float32`` or ``torch.float64``.
    backend
        ``"cpp"``, ``"cuda"``, ``"torch"`` (the interpreter) or ``"auto"``, the fastest that works.
    surrogate
        A `Surrogate` or its formula, or a mapping from groups to either.
    detach
        Groups whose resets, and synapses or pathways whose effects, pass no gradient to the
        spikes that cause them.
    bypass_upstroke
        In neurons that make their own upstroke, such as AdEx, Izhikevich and Hodgkin-Huxley, leave
        its positive feedback out of the gradient of spikes. That of the voltage always has it.
    sampling
        In large pathways, a neuron whose surrogate slope is below this passes its gradient on only
        by chance, and then as if it had this slope. That has no bias. 0 gives the full gradient.

    Raises
    ------
    UnsupportedError
        If part of the network cannot be mirrored exactly.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or torch.float64, not {dtype}")
    if not 0 <= sampling < math.inf:
        raise ValueError(f"sampling must be 0 or a positive number, not {sampling!r}")
    reading = Reading(net, callers_namespace(namespace))
    rules = Choices(bypass_upstroke=bypass_upstroke, sampling=float(sampling))
    with on_host():
        model = _built(reading, inputs, train, dtype, backend, surrogate, detach, rules)
    device = torch.get_default_device()
    return model if device.type == "meta" else model.to(device)  # which would lose the values


def _built(
    reading: Reading,
    inputs: Any,
    train: Any,
    dtype: torch.dtype,
    backend: str,
    surrogate: Surrogate | str | Mapping[Any, Surrogate | str] | None,
    detach: Any,
    rules: Choices,
) -> Mirror:
    given = reading.inputs(as_list(inputs))
    entries = (
        train.items() if isinstance(train, Mapping) else [(each, None) for each in as_list(train)]
    )
    convolutions = Convolutions(reading)
    trained = [
        _trained_value(reading, convolutions, item, options, dtype) for item, options in entries
    ]
    selections = [value.selection for value in trained]
    refuse_overlap(selections, "is trained twice")
    refuse_overlap([*selections, *(each.selection for each in given)], "is both input and trained")

    by_group = surrogate if isinstance(surrogate, Mapping) else {}
    choices = replace(
        rules,
        surrogate=None
        if surrogate is None or isinstance(surrogate, Mapping)
        else _as_surrogate(surrogate),
        surrogates={
            reading.name_of(key): _as_surrogate(each)
            for key, each in by_group.items()
            if each is not None
        },
        detached=frozenset(map(reading.name_of, as_list(detach))),
        changing=frozenset(
            name
            for each in (*selections, *(one.selection for one in given))
            for name in each.arrays
        ),
        longest_delays={
            value.selection.name: value.high
            for value in trained
            if value.selection.name.kind is Kind.DELAY
        },
    )
    for name in choices.surrogates:
        if not getattr(reading.catalogue.objects[name], "events", None):
            raise ValueError(f"'{name}' has no threshold, so it takes no surrogate")
    program = convolutions.noted_in(reading.program(given, choices))
    keep_conductances_signs(program, trained)
    enlarge_small_scales(program, [each for each in trained if not isinstance(each, ComputedValue)])
    return Mirror(program, trained, dtype, backend, origin_of(reading, choices))


def _as_surrogate(given: Surrogate | str) -> Surrogate:
    if not isinstance(given, Surrogate | str):
        raise TypeError(f"a surrogate is a bl.Surrogate or a formula in x, not {given!r}")
    return Surrogate(given) if isinstance(given, str) else given


def _trained_value(
    reading: Reading,
    convolutions: Convolutions,
    item: Any,
    options: Trainable | None,
    dtype: torch.dtype,
) -> TrainedValue:
    catalogue = reading.catalogue
    selection, options = catalogue.select(item), options or Trainable()
    if not isinstance(options, Trainable):
        raise TypeError(f"train maps '{selection.name}' to {options!r}, not to a bl.Trainable")
    name = selection.arrays[0]
    values = catalogue.values[name][selection.start : selection.stop]
    dimensions, kernel, given = catalogue.dimensions[name], convolutions.kernel(name), None
    if options.through is not None:
        options = with_no_defaults(options, dimensions)
        given = first_output(options, selection, kernel.size if kernel else None)
        kernel = kernel if kernel and len(given) == kernel.size else None
    if kernel:
        values = kernel.of(values, name if given is None else None)
        if np.shape(options.mask) == kernel.shape:
            options = replace(options, mask=np.ravel(options.mask))
    if given is not None:
        masked = np.shape(options.mask) == given.shape
        values = np.where(options.mask, given, values) if masked else given
    if name.kind is Kind.DELAY:
        options = with_delay_defaults(options, values, catalogue.objects[name.owner].clock.dt_)
    sources = catalogue.sources_of(name) if options.sign and not kernel else None
    kind = TrainedValue if given is None else ComputedValue
    entries = kernel.entries if kernel else None
    return kind(selection, values, dimensions, options, dtype, sources, entries)
