"""A deep belief network as a checkpoint file."""

from collections.abc import Mapping
from dataclasses import fields
from os import PathLike
from typing import Any

from brian2 import Hz, Quantity
from torch import nn

from brainlearn.dbn.neuron import LIF
from brainlearn.dbn.stack import DBN
from brainlearn.training import load_checkpoint, save_checkpoint


def save_dbn(path: str | PathLike[str], dbn: DBN, extra: Mapping[str, Any] | None = None) -> None:
    """Write the file whole or not at all. `brainlearn.load_checkpoint` gives ``extra`` back."""
    content = {
        "weights": dbn.weights,
        "generative": dbn.generative,
        "neuron": {each.name: float(getattr(dbn.neuron, each.name)) for each in fields(LIF)},
        "input_rate": float(dbn.input_rate),
        "bits": dbn.bits,
        "drops_background": dbn.drops_background,
    }
    save_checkpoint(path, nn.Module(), {**(extra or {}), "dbn": content})


def load_dbn(path: str | PathLike[str]) -> DBN:
    """Read what `save_dbn` wrote."""
    content = load_checkpoint(path).get("dbn")
    if content is None:
        raise ValueError(f"{path} is a checkpoint, but not of a deep belief network")
    constants = {
        name: Quantity(value, dim=getattr(LIF(), name).dim)
        for name, value in content["neuron"].items()
    }
    return DBN(**content | {"neuron": LIF(**constants), "input_rate": content["input_rate"] * Hz})
