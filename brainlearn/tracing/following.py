"""Trace a callable on all its paths, and make sure that it keeps nothing for its next call."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from brainlearn.tracing.draws import APART, DRAWN, RECORDER, Draws
from brainlearn.tracing.graph import Untraceable, digest_of
from brainlearn.tracing.patches import adopt, install
from brainlearn.tracing.paths import Outputs, Paths
from brainlearn.tracing.reach import GENERATORS, Reach, is_a_check, line_of_error, state_of
from brainlearn.tracing.values import TRACE, holds_symbols

_installed = cache(install)


class Refused(Exception):
    """Why a callable cannot be traced, and where."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason + f"\n  The line is {line}" * bool(line))


def refusal_for(error: BaseException, reach: Reach) -> Refused:
    reason = str(error)
    if not isinstance(error, Untraceable):
        reason = f"when it is tried out, it raises {type(error).__name__}: {error}"
    return Refused(reason, line_of_error(error) or reach.line_of())


def _drawing(reason: str, reach: Reach) -> Refused:
    return Refused(
        f"{reason} {APART}", reach.line_of(*dir(np.random.RandomState), "integers", "rvs")
    )


def random_state(reach: Reach) -> str:
    own = (np.random, random, *reach.of_type(GENERATORS))
    return repr([*map(state_of, own), digest_of(torch.get_rng_state().numpy())])


def seed_generators(reach: Reach, seed: int) -> None:
    """The global ones, and those that the callable has of its own."""
    np.random.seed(seed)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for number, generator in enumerate(reach.of_type(GENERATORS)):
        own = np.random.SeedSequence([seed, number])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(int(own.generate_state(1)[0]))


def follow(
    root: Any,
    call: Callable[[], Outputs],
    untouched: Callable[[int], np.ndarray],
    times: frozenset[int] = frozenset(),
    draws: Draws | None = None,
) -> Outputs:
    """What ``call`` gives, which runs ``root`` on stand-ins. For a forked process only.

    With ``draws`` it may take random numbers, and the output `DRAWN` says which.
    """
    RECORDER.reset(draws)
    adopt(Reach(root), _installed())
    reach = Reach(root)
    seed_generators(reach, 2**31 - 19)  # or one that seeds them could leave them as they were
    memory, drawn = reach.memory(), random_state(reach)

    failed: list[Exception] = []

    def run() -> Outputs | None:
        RECORDER.start_call()
        TRACE.guard = None
        try:
            outputs = {key: ids.copy() for key, ids in call().items()}
        except Exception as error:
            if not is_a_check(error):
                raise
            failed.append(error)  # Brian2 would stop here, and so has no result to match
            return None
        if draws is not None:
            outputs[DRAWN] = RECORDER.end_call()
        try:
            for ids in outputs.values():
                TRACE.graph.nodes_of(ids)
        except Untraceable as stale:
            kept = (slot.label for slot in Reach(root).slots.values() if holds_symbols(slot.value))
            raise Refused(str(stale), reach.line_of(*kept)) from None
        if random_state(reach) != drawn:
            raise _drawing("it draws random numbers in a way that cannot be traced.", reach)
        if (slot := Reach(root).changed_since(reach, memory)) is not None:
            raise Refused(
                f"it both reads the network and keeps something in '{slot.label}'. Keep that in a "
                "variable of a group, or record it with a monitor.",
                reach.line_of(slot.label),
            )
        TRACE.forget()
        return outputs

    try:
        for _ in range(2):  # the second time, it meets whatever any path has left behind
            TRACE.paths = Paths(TRACE.graph, times)
            outputs = TRACE.paths.joined(run, untouched)
        if outputs is None:
            raise failed[0]
        if draws is not None and not TRACE.graph.sources(outputs[DRAWN]) <= times:
            raise _drawing("whether it draws random numbers depends on more than the time.", reach)
    except Refused:
        raise
    except (Exception, Untraceable, SystemExit) as error:
        raise refusal_for(error, reach) from None
    finally:
        TRACE.forget()
    return outputs
