"""Examples, and batches of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from brainlearn import encoders

Data = Dataset | tuple[Any, ...]
Collate = Callable[[list[Any]], Sequence[Any]]


class Examples:
    """A map-style ``Dataset``, or tensors with one row for each example."""

    def __init__(self, data: Any, collate: Collate | None, device: torch.device) -> None:
        if isinstance(data, DataLoader | IterableDataset):
            raise TypeError(
                "the trainer makes its own batches, so that a run can resume: give it a Dataset "
                f"that can be indexed, or a tuple of tensors, not a {type(data).__name__}"
            )
        if isinstance(data, list) and data and isinstance(data[0], Tensor | np.ndarray):
            raise TypeError(
                "a list of tensors could be examples or columns: give a tuple, as in (x, labels), "
                "or stack the examples"
            )
        if isinstance(data, TensorDataset | Tensor):
            data = (data,) if isinstance(data, Tensor) else tuple(data.tensors)
        self._columns = list(map(_as_tensor, data)) if isinstance(data, tuple) else None
        self._dataset, self._collate, self._device = data, collate or encoders.collate, device
        lengths = set(map(len, [data] if self._columns is None else self._columns))
        if len(lengths) > 1:
            raise ValueError(f"the tensors hold different numbers of examples: {sorted(lengths)}")
        if not any(lengths):
            raise ValueError("the data set is empty")
        (self._length,) = lengths

    def __len__(self) -> int:
        return self._length

    def batch(self, indices: Tensor) -> list[Any]:
        if self._columns is None:
            batch = self._collate([self._dataset[index] for index in indices.tolist()])
            parts = list(batch) if isinstance(batch, list | tuple) else [batch]
        else:
            parts = [column.index_select(0, indices.to(column.device)) for column in self._columns]
        return [part.to(self._device) if isinstance(part, Tensor) else part for part in parts]


def _as_tensor(column: Any) -> Tensor:
    return column if isinstance(column, Tensor) else torch.as_tensor(column, device="cpu")
