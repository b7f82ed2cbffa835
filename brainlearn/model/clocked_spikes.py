"""Input spikes that remember their time step, so that a network with another one refuses them."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from brian2 import second
from torch import Tensor
from torch.utils._pytree import tree_leaves


class ClockedSpikes(Tensor):
    """What an encoder gives. Every tensor that is made of it and keeps its steps has its ``dt``."""

    dt: float

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            results = result if isinstance(result, tuple | list) else [result]
            if plain := [each for each in results if type(each) is Tensor and each.dim() > 1]:
                given = tree_leaves((args, kwargs))
                sources = [each for each in given if isinstance(each, cls)]
                for each in plain:
                    if not any(each is argument for argument in given):
                        alike = (s for s in sources if _has_the_steps_of(each, s, function))
                        clocked(each, common_step(alike))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain tensor with an attribute, which ``torch.load`` trusts."""
        return _with_attribute(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return clocked(deepcopy(plain(self), memo), self.dt)


def _has_the_steps_of(result: Tensor, source: Tensor, function: Callable[..., Any]) -> bool:
    """A result of another length may have been binned anew, unless it was only cut or joined."""
    cut = getattr(function, "__name__", "") in ("cat", "narrow", "narrow_copy", "split")
    return source.dim() > 1 and (cut or result.shape[-2] == source.shape[-2])


def clocked(spikes: Tensor, dt: float | None) -> Tensor:
    """Mark a tensor that nothing else holds yet."""
    if dt is not None:
        spikes.__class__ = ClockedSpikes
        vars(spikes)["dt"] = dt
    return spikes


def plain(spikes: Tensor) -> Tensor:
    if not isinstance(spikes, ClockedSpikes):
        return spikes
    with torch._C.DisableTorchFunctionSubclass():
        return spikes.clone() if spikes.requires_grad else spikes.detach()


def _with_attribute(spikes: ClockedSpikes) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        saved = spikes.detach().requires_grad_(spikes.requires_grad)
    vars(saved)["dt"] = spikes.dt
    return saved


def step_of(spikes: Tensor) -> float | None:
    return vars(spikes).get("dt")


def common_step(parts: Iterable[Tensor]) -> float | None:
    steps = {round(dt, 15) for dt in map(step_of, parts) if dt is not None}
    if len(steps) > 1:
        raise ValueError(f"these spikes were encoded with different dt: {sorted(steps) * second}")
    return steps.pop() if steps else None
