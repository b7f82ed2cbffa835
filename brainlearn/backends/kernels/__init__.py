"""What all generated kernels share: their statements, memory, launches and autograd."""

from brainlearn.backends.kernels.backend import KernelBackend
from brainlearn.backends.kernels.cache import SHARED_HEADERS, CompilerError, cached
from brainlearn.backends.kernels.launch import Job, Launch, Target
from brainlearn.backends.kernels.memory import refuse_if_too_large
from brainlearn.backends.kernels.render import (
    C_TYPES,
    Body,
    Level,
    Names,
    braced,
    comment_on,
    flag_words,
    is_flags,
    storage_type,
)

__all__ = [
    "Body",
    "C_TYPES",
    "CompilerError",
    "Job",
    "KernelBackend",
    "Launch",
    "Level",
    "Names",
    "SHARED_HEADERS",
    "Target",
    "braced",
    "cached",
    "comment_on",
    "flag_words",
    "is_flags",
    "refuse_if_too_large",
    "storage_type",
]
