"""Make synapses that form a convolution, and know them again in a network."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from brian2 import Equations, Group, Quantity, Synapses, get_dimensions, prefs
from brian2.equations.equations import PARAMETER, SingleEquation

from brainlearn.brian.read import Reading
from brainlearn.ir import (
    ELEMENT,
    Action,
    Array,
    Convolution,
    ConvolvingPathway,
    DType,
    Kind,
    Name,
    Operation,
    Program,
    Role,
    Wired,
    convolution,
    whole_numbers,
)


def conv2d(
    source: Group,
    target: Group,
    shape: Sequence[int],
    weight: Any,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    on_pre: Any = "v += w",
    model: str | Equations = "",
    **options: Any,
) -> Synapses:
    """Connected ``Synapses`` that convolve as torch does. Training their ``w`` trains the kernel.

    Neurons are numbered as a flattened (channels, height, width) tensor is.

    Parameters
    ----------
    shape
        The source's (channels, height, width).
    weight
        The kernel, as (output channels, channels/groups, height, width): a tensor, an array, or a
        quantity, which gives ``w`` its units.
    stride, padding, dilation, groups
        As in ``torch.nn.Conv2d``.
    on_pre, model, options
        Arguments of ``Synapses``. ``model`` need not declare ``w``.
    """
    if isinstance(weight, torch.nn.Module):
        raise TypeError("conv2d: its weight is the kernel itself, as in layer.weight, not a module")
    kernel = Quantity(weight.detach().cpu().double().numpy() if torch.is_tensor(weight) else weight)
    try:
        if np.shape(shape) != (3,):
            raise ValueError(f"its shape must be the source's (channels, height, width): {shape}")
        if kernel.ndim != 4 or not kernel.size:
            raise ValueError(
                "its weight must be (output channels, input channels, height, width), not of "
                f"shape {kernel.shape}"
            )
        extents, (count,) = whole_numbers("shape", shape, 3), whole_numbers("groups", groups, 1)
        found = convolution(extents, kernel.shape, stride, padding, dilation, count)
        for group, own in (source, found.source_shape), (target, found.target_shape):
            if len(group) != math.prod(own):
                raise ValueError(
                    f"'{group.name}' has {len(group)} neurons, and needs {math.prod(own)} for the "
                    f"shape {own}"
                )
        sources, targets, entries, _ = found.connections()
    except ValueError as error:
        raise ValueError(f"conv2d: {error}") from None
    equations = Equations(model) if isinstance(model, str) else model
    if "w" not in equations.names:
        equations += Equations([SingleEquation(PARAMETER, "w", get_dimensions(kernel))])
    synapses = Synapses(source, target, equations, on_pre=on_pre, **options)
    connect(synapses, sources, targets, found)
    synapses.w = kernel.reshape(-1)[entries]
    return synapses


def connect(
    synapses: Synapses, sources: np.ndarray, targets: np.ndarray, form: Convolution | None
) -> None:
    """Make the listed synapses, and note on them the convolution that they ``form``, if any."""
    with _without_compiling():
        if len(sources):
            synapses.connect(i=sources, j=targets, namespace={})
        else:  # a kernel may meet nothing but padding
            synapses.connect(False, namespace={})
    vars(synapses)["_convolution"] = form


@contextmanager
def _without_compiling() -> Iterator[None]:
    """Cython would take seconds to compile each ``connect``, which only copies two arrays."""
    target, prefs.codegen.target = prefs.codegen.target, "numpy"
    try:
        yield
    finally:
        prefs.codegen.target = target


@dataclass(frozen=True)
class Kernel:
    """What the weights of a convolution have in common. ``entries`` has each synapse's."""

    shape: tuple[int, ...]
    entries: np.ndarray

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, weights: np.ndarray, name: str | None) -> np.ndarray:
        """Flat, with zeros for what meets only padding. Weights with a ``name`` must be tied."""
        kernel = np.zeros(self.size)
        kernel[self.entries] = weights
        if name and not np.array_equal(kernel[self.entries], weights, equal_nan=True):
            raise ValueError(
                f"'{name}' is trained as one kernel, but synapses that share an entry of it have "
                "different weights. Give the kernel to bl.conv2d, and assign to w only what keeps "
                "them equal."
            )
        return kernel


class Convolutions:
    """Those of a network, by the name of their weights."""

    def __init__(self, reading: Reading) -> None:
        self._catalogue = reading.catalogue
        self._wired: dict[Name, Wired | None] = {}  # None if synapses have been added since
        self._values: dict[str, np.ndarray] = {}
        for synapses in reading.objects:
            if (form := vars(synapses).get("_convolution")) and len(synapses):
                name = self._catalogue.name_of(synapses.variables["w"])
                self._wired[name] = self._wiring(name, form, synapses.variables)

    def _wiring(self, weights: Name, form: Convolution, variables: Any) -> Wired | None:
        sources, targets, entries, _ = form.connections()
        tables = [self._catalogue.array_of(variables[f"_synaptic_{x}"]) for x in ("pre", "post")]
        if len(tables[0]) != len(entries):
            return None
        pre, post = (self._catalogue.values[table.name] for table in tables)
        name = weights.for_its(Kind.COEFFICIENT, "entries")
        self._values[name] = entries.astype(np.int32)
        tables.append(Array(name, len(entries), DType.INT, Role.SHARED))
        by_source, by_target, by_entry = (table.at(ELEMENT) for table in tables)
        firsts = int(pre[0] - sources[0]), int(post[0] - targets[0])
        return Wired(form, weights, by_source, by_target, by_entry, *firsts)

    def kernel(self, weights: Name) -> Kernel | None:
        """The kernel behind an array, if it has one."""
        if weights not in self._wired:
            return None
        if (wired := self._wired[weights]) is None:
            raise ValueError(
                f"'{weights}' cannot be trained as a kernel: synapses have been added to its "
                "convolution. Give those a Synapses of their own."
            )
        return Kernel(wired.convolution.kernel_shape, self._values[wired.entries.array.name])

    def noted_in(self, program: Program) -> Program:
        """The same program, whose pathways know the convolutions that they run along."""
        pathways = {
            pathway.name: wired
            for name, wired in self._wired.items()
            for pathway in self._catalogue.objects[name.owner]._pathways
        }

        def noted(operation: Operation) -> Operation:
            if operation.action is Action.PATHWAY and (wired := pathways.get(operation.owner)):
                return ConvolvingPathway(**vars(operation), wired=wired)
            return operation

        return replace(program, values=program.values | self._values).with_each(noted)
