"""One batch's loss, with the noise that its mirrors draw and the rates at which they fire."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brainlearn.model import Mirror, Result, always_checked
from brainlearn.training.mirrors import mirrors_in

Loss = Callable[..., Tensor | Mapping[str, Any]]
# Odd, and far from any small multiple of itself: the golden ratio in 64 bits.
_STRIDE = 0x9E3779B97F4A7C15


class Objective(nn.Module):
    """The user's model and loss as one module, which is what DistributedDataParallel needs.

    Attributes
    ----------
    rates
        The last batch's mean firing rate at each ``SpikeMonitor``, in Hz.
    """

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss, self._mirrors = model, loss, mirrors_in(model)
        self.rates: dict[str, float] = {}

    def forward(self, batch: Sequence[Any], seeds: np.ndarray) -> dict[str, Tensor]:
        """The mean of each metric. ``seeds`` has one entry for each example."""
        self._seeds, self._activity = seeds, dict[str, np.ndarray]()
        # A blow-up in validation could otherwise win the selection.
        with always_checked(), ExitStack() as hooks:
            for path, mirror in self._mirrors.items():
                hooks.enter_context(mirror.register_forward_pre_hook(self._seed, with_kwargs=True))
                hooks.enter_context(mirror.register_forward_hook(partial(self._count, path)))
            given = self.loss(self.model, *batch)
        self.rates = {name: float(n / time) for name, (n, time) in self._activity.items() if time}
        metrics = given if isinstance(given, Mapping) else {"loss": given}
        if not isinstance(metrics.get("loss"), Tensor):
            raise TypeError("the loss function must return a tensor, or a dict with one at 'loss'")
        device = metrics["loss"].device
        return {k: torch.as_tensor(v, device=device).double().mean() for k, v in metrics.items()}

    def _seed(self, mirror: Mirror, tensors: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Tie noise to the example, so that neither its batch nor its process can change it."""
        unseeded = options.get("seed") is None and options.get("state") is None
        trials = len(tensors[0]) if tensors else options.get("trials")
        if not (mirror.program.is_random and unseeded and trials == len(self._seeds)):
            return None
        self._seeds = self._seeds + np.uint64(_STRIDE)  # a second call draws afresh
        return tensors, options | {"seed": self._seeds.tolist()}

    def _count(self, path: str, _: Mirror, tensors: Any, result: Result) -> None:
        for name, member in result.members.items():
            if member.kind == "SpikeMonitor":
                spikes = float(result[name].count.detach().double().mean())
                label = f"{path}.{name}" if len(self._mirrors) > 1 else name
                earlier = self._activity.get(label, 0)
                self._activity[label] = earlier + np.array([spikes, result.schedule.duration])
