"""The hash behind every random number, and the Poisson quantile.

Each is a list of assignments that read alike in Python and in C. The interpreter, the kernels and
the draws that Brian2 replays all come from these.
"""

import numpy as np
import torch
from torch import Tensor

# Each line gives the next 32-bit ``word``. The multipliers are Chris Wellons's lowbias32.
_MIX = (
    "a + b * Word(0x61C88647)",
    "(word ^ word >> 16) * Word(0x7FEB352D)",
    "(word ^ word >> 15) * Word(0x846CA68B)",
    "(word ^ word >> 16) >> 1",
)
_MIX_CODE = [compile(line, "mix", "eval") for line in _MIX]

# The sum starts eight standard deviations below the mean, where nothing has been missed.
_VALID = "(mean > 0) & (mean < 2e9)"
_FIRST = {
    "count": "WHERE(mean > 64, floor(mean - 8 * sqrt(mean)), 0.0)",
    "term": "WHERE(count > 0, exp(count * log(mean) - mean - lgamma(count + 1)), exp(-mean))",
    "total": "term",
}
_WHILE = "(total < probability) & ((count < mean) | (term > 1e-17))"
_NEXT = {"count": "count + 1", "term": "term * mean / count", "total": "total + term"}
_IN_TORCH = {name: getattr(torch, name) for name in ("floor", "sqrt", "exp", "log", "lgamma")}


def mix[Words: (Tensor, np.ndarray)](a: Words, b: Words) -> Words:
    """Hash two arrays of int64 words into non-negative 31-bit ones."""
    names = {"a": a, "b": b, "Word": int}
    for line in _MIX_CODE:
        word = names["word"] = eval(line, names) & 0xFFFFFFFF
    return word


def mix_in_c(word_type: str) -> str:
    """Statements that take ``a`` and ``b``, of an unsigned type, and leave the hash in ``word``."""
    return f"typedef {word_type} Word; Word " + " ".join(f"word = {line};" for line in _MIX)


def poisson_quantile(probability: Tensor, mean: Tensor) -> Tensor:
    """The smallest count whose cumulative probability reaches ``probability``."""
    probability, mean = torch.broadcast_tensors(probability, mean.detach())
    valid = eval(_VALID, {"mean": mean})
    names = {"probability": probability, "mean": mean.where(valid, 1), "WHERE": torch.where}
    for name, value in _FIRST.items():
        names[name] = eval(value, _IN_TORCH, names)
    while (short := eval(_WHILE, {}, names)).any():
        for name, value in _NEXT.items():
            names[name] = eval(value, {}, names).where(short, names[name])
    return (valid * names["count"]).to(torch.int32)


def poisson_quantile_in_c() -> str:
    """The body of a function of the doubles ``probability`` and ``mean`` that returns an int."""
    step = " ".join(f"{name} = {value};" for name, value in _NEXT.items())
    return "\n".join(
        [
            "#define WHERE(condition, a, b) ((condition) ? (a) : (b))",
            f"if (!({_VALID})) return 0;",
            *(f"double {name} = {value};" for name, value in _FIRST.items()),
            f"while ({_WHILE}) {{ {step} }}",
            "return (int)count;",
            "#undef WHERE\n",
        ]
    )
