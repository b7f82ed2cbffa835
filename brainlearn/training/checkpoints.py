"""Checkpoints: safetensors files, which hold only tensors and JSON, and so run no code."""

import hashlib
import json
from collections.abc import Mapping
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from brainlearn.files import write_atomically
from brainlearn.host import on_host
from brainlearn.training.mirrors import differing, fixed_values

VERSION = 2


def save_checkpoint(
    path: str | PathLike[str], model: nn.Module, extra: Mapping[str, Any] | None = None
) -> None:
    """Save a mirror, or any module around mirrors. The file is written whole or not at all.

    ``extra`` may nest dictionaries, lists and tuples of tensors, numbers and strings.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a path and then a model, got {type(model).__name__} second")
    tensors: dict[str, Tensor] = {}
    content = {"model": model.state_dict(), "extra": extra or {}}
    tree = {part: _pack(value, part, tensors) for part, value in content.items()}
    text = json.dumps({"fixed": fixed_values(model), **tree})
    metadata = {"brainlearn": str(VERSION), "content": text, "sha256": _checksum(text, tensors)}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def load_checkpoint(
    path: str | PathLike[str], model: nn.Module | None = None, *, same_values: bool = True
) -> dict[str, Any]:
    """Load a checkpoint into ``model``, if one is given, and return its ``extra``.

    ``same_values=False`` allows the values that are not trained to differ from the saved run's.

    Raises
    ------
    ValueError
        If the file is damaged, or comes from a network with other equations, connections, delays
        or fixed values. The model is then left as it was.
    """
    tree, tensors = _read(Path(path))
    if model is not None:
        before, fixed = deepcopy(model.state_dict()), fixed_values(model)
        try:
            model.load_state_dict(_unpack(tree["model"], tensors))
            if same_values and (names := differing(fixed, tree["fixed"])):
                raise ValueError(
                    f"it was trained with other values of {', '.join(names)}. To load it anyway, "
                    "pass same_values=False."
                )
        except (RuntimeError, ValueError) as error:
            model.load_state_dict(before)
            raise ValueError(f"{path} does not fit this model: {error}") from None
    return _unpack(tree["extra"], tensors)


@on_host()
def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a checkpoint: {error}") from None
    if "brainlearn" not in metadata:
        raise ValueError(f"{path} is not a brainlearn checkpoint")
    if (version := metadata["brainlearn"]) not in map(str, range(1, VERSION + 1)):
        raise ValueError(f"{path} has format version {version}; this release reads 1 to {VERSION}")
    if metadata.get("sha256") != _checksum(metadata.get("content", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum is wrong")
    tree = json.loads(metadata["content"])
    if version == "1":
        tree["fixed"] = {name: {"digest": digest} for name, digest in tree["fixed"].items()}
    return tree, tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Turn ``value`` into JSON that keeps its types, and move its tensors to ``tensors``."""
    if isinstance(value, Tensor):
        name += "'" * len(tensors) * (name in tensors)
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, Mapping):
        pairs = (
            [_pack(each, f"{name}.{key}", tensors) for each in (key, value[key])] for key in value
        )
        return {"dict": list(pairs)}
    if isinstance(value, list | tuple):
        items = [_pack(each, f"{name}.{n}", tensors) for n, each in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a checkpoint cannot hold '{name}', which is a {type(value).__name__}")


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": items}:
            return dict(_unpack(items, tensors))
        case {"tuple": items}:
            return tuple(_unpack(items, tensors))
        case list():
            return [_unpack(each, tensors) for each in value]
    return value
