"""What all generated kernels share: their statements, memory, launches and autograd."""

from brainlearn.backends.kernels.backend import KernelBackend
from brainlearn.backends.kernels.cache import SHARED_HEADERS, CompilerError, cached
from brainlearn.backends.kernels.launch import Checks, Job, Launch, Target, with_unit_stride
from brainlearn.backends.kernels.memory import refuse_if_too_large, zeros_together
from brainlearn.backends.kernels.names import (
    C_TYPES,
    Names,
    comment_on,
    flag_words,
    is_flags,
    storage_type,
)
from brainlearn.backends.kernels.render import Body, Level, braced

__all__ = [
    "C_TYPES",
    "SHARED_HEADERS",
    "Body",
    "Checks",
    "CompilerError",
    "Job",
    "KernelBackend",
    "Launch",
    "Level",
    "Names",
    "Target",
    "braced",
    "cached",
    "comment_on",
    "flag_words",
    "is_flags",
    "refuse_if_too_large",
    "storage_type",
    "with_unit_stride",
    "zeros_together",
]
