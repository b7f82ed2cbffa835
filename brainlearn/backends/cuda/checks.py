"""Check a call's spikes and values on the GPU, which the host then waits for only once."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from brainlearn.backends.call import not_spikes
from brainlearn.backends.cuda.coefficients import Start
from brainlearn.backends.cuda.sharing import WARP
from brainlearn.backends.cuda.source import KernelCode
from brainlearn.backends.kernels import flag_words

_C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
}
_OUTSIDE, _MOST_WATCHED = 3, 32
_TICKETS = count(0, _OUTSIDE + 1)


class DeviceChecks:
    """Kernels raise ``word`` past this call's ticket if they find a fault.

    A later call's fault, from another thread, can only make this one look again.
    """

    def __init__(
        self, start: Start, threads: int, word: Tensor, is_capturing: Callable[[], bool]
    ) -> None:
        self._start, self._threads, self._word = start, threads, word
        self._is_capturing, self._ticket = is_capturing, next(_TICKETS)
        self._spikes: dict[str, Tensor] = {}

    def pack(self, name: str, spikes: Tensor) -> Tensor:
        if spikes.is_sparse:
            spikes = spikes.to_dense() if spikes.dense_dim() else spikes.coalesce()
        self._spikes[name] = spikes
        values = spikes._values().contiguous() if spikes.is_sparse else spikes
        values = values if values.dtype in _C_TYPES else values.float()
        (trials, steps, neurons), words = spikes.shape, flag_words(spikes.shape[2])
        flags = self._word.new_zeros(trials, steps, words)
        if not values.numel():
            return flags
        if spikes.is_sparse:
            places = spikes._indices().contiguous()
            threads, tail = len(values), [0, 0, 0, places.data_ptr(), len(values)]
        else:
            threads, tail = trials * steps * WARP, [*values.stride(), 0, 0]
        fields = [flags.data_ptr(), values.data_ptr(), trials, steps, neurons, 2 * words, *tail]
        self._run(f'typedef {_C_TYPES[values.dtype]} Value;\n#include "pack.h"\n', fields, threads)
        return flags

    def _run(self, text: str, fields: list[int], threads: int) -> None:
        parameter = np.array([self._word.data_ptr(), self._ticket, *fields], dtype=np.int64)
        self._start(KernelCode(text, self._threads), parameter, threads)

    def seem_finite(self, tensors: Sequence[Tensor], real: torch.dtype) -> bool:
        """A CUDA graph cannot hold a read, so a call that is captured is taken on trust."""
        if self._is_capturing() or not (tensors or self._spikes):
            return True
        reals = (each.detach().to_dense() for each in tensors if each.is_floating_point())
        watched = [each.contiguous() if each.dtype in _C_TYPES else each.float() for each in reals]
        for first in range(0, len(watched), _MOST_WATCHED):
            some = watched[first : first + _MOST_WATCHED]
            fields = [n for x in some for n in (x.data_ptr(), x.numel(), x.dtype is torch.float64)]
            fields += [0] * (3 * _MOST_WATCHED - len(fields))
            text = f'typedef {_C_TYPES[real]} real;\n#include "watch.h"\n'
            self._run(text, fields, max(each.numel() for each in some))
        spikes, self._spikes = self._spikes, {}
        if int(self._word) <= self._ticket:
            return True
        for name, each in spikes.items():
            self._refuse_if_faulty(name, each)
        return False

    def _refuse_if_faulty(self, name: str, spikes: Tensor) -> None:
        own = DeviceChecks(self._start, self._threads, self._word.new_zeros(()), self._is_capturing)
        own.pack(name, spikes)
        if (fault := int(own._word) - own._ticket) == _OUTSIDE:
            raise IndexError(f"the sparse spikes for '{name}' have indices outside their shape")
        if fault > 0:
            raise not_spikes(name)
