"""Counter-based random numbers: a pure function of seed, trial, site, step and element.

So back ends agree, the backward pass recomputes a draw, and Brian2 can replay it.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from brainlearn.ir.expr import Array, DType, Expr, Role, apply
from brainlearn.ir.names import Kind, Name
from brainlearn.ir.parsing import formula

# Two words for each trial, so that no two steps of a long run are likely to share their draws.
KEYS = (
    Array(Name("", "first_key", Kind.CALL), 1, DType.INT, Role.TRIAL),
    Array(Name("", "second_key", Kind.CALL), 1, DType.INT, Role.TRIAL),
)
# For sampled gradients, which a network without noise has too.
SAMPLE_KEY = Array(Name("", "sample_key", Kind.CALL), 1, DType.INT, Role.TRIAL)

WORD = "mix(mix(mix(mix(first_key, site), step), element), mix(mix(second_key, step), site))"
NORMAL = f"sqrt(-2*log(first))*cos({2 * math.pi!r}*second)"


def trial_keys(seed: int | Sequence[int], trials: int) -> np.ndarray:
    """Shape (trials, 2), from one seed for the batch or one for each trial.

    A trial's keys do not depend on how many trials there are.
    """
    if np.ndim(seed) == 0:
        words = np.random.PCG64(seed).random_raw(trials)
    elif np.shape(seed) == (trials,):
        # SplitMix64's finaliser, since neighbouring seeds must give unrelated keys.
        words = np.array(seed, dtype=np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    else:
        raise ValueError(f"seed takes one number or one for each of {trials} trials")
    return words.view(np.int32).reshape(trials, 2)


def site_of(stream: int, variable: str, function: str, occurrence: int) -> int:
    """Number a call of a random function.

    The order of Brian2's statements can change between processes, so a call is known by its
    object's stream, the variable that it helps to assign, and how many such calls came before.
    """
    return zlib.crc32(f"{stream} {variable} {function} {occurrence}".encode()) >> 2


def uniform(site: int, step: Expr, element: Expr) -> Expr:
    """A draw from the open interval from 0 to 1."""
    names: dict[str, Expr | float] = {
        "first_key": KEYS[0].at(0),
        "second_key": KEYS[1].at(0),
        "site": site,
        "step": _whole(step),
        "element": element,
    }
    return apply("fraction", formula(WORD, names))


def sample_draw(site: int, step: Expr, element: Expr) -> Expr:
    """A cheaper `uniform`, on which no value depends."""
    of_tick = apply("mix", apply("mix", SAMPLE_KEY.at(0), site), _whole(step))
    return apply("fraction", apply("mix", of_tick, element))


def _whole(step: Expr) -> Expr:
    return apply("int", apply("mod", step, 2.0**31))


def normal(site: int, step: Expr, element: Expr) -> Expr:
    first, second = uniform(site, step, element), uniform(site + 1, step, element)
    return formula(NORMAL, {"first": first, "second": second})


def binomial_steps(trials: int, probability: float) -> tuple[int, list[float]]:
    """A binomial draw is ``least`` plus the number of ``thresholds`` under a uniform draw."""
    from scipy.stats import binom  # a slow import that few networks need

    least, most = (int(binom.ppf(tail, trials, probability)) for tail in (2.0**-33, 1 - 2.0**-33))
    return least, binom.cdf(np.arange(least, most), trials, probability).tolist()
