"""Take a callable's random numbers for inputs, and note how to draw them again without it."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from brainlearn.tracing.graph import Untraceable
from brainlearn.tracing.values import TRACE, concrete, holds_symbols, of_ids, traced

DRAWN = -1  # the key for a call's choice of draws. Those of their loads lie below it
GLOBAL_GENERATORS = (np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_NO_DRAWS = {"seed", "shuffle", "get_state", "set_state", "getstate", "setstate", "spawn"}
APART = (
    "Draw them in a network_operation of their own, or with rand() in Brian2's code, into a "
    "variable that this one reads."
)


@dataclass(frozen=True)
class Draw:
    """One call of a method. A generator is known by its id, which a forked process keeps."""

    generator: int
    method: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]

    def from_(self, generator: Any) -> Any:
        return getattr(generator, self.method)(*self.args, **self.options)


@dataclass
class Draws:
    """All the numbers of one call lie in a row, of which each load is a window.

    Attributes
    ----------
    sequences
        What a call may draw. Which it is depends on the time alone.
    windows
        The start and the size of each, by the key of its load.
    """

    sequences: list[tuple[Draw, ...]] = field(default_factory=lambda: [()])
    windows: dict[int, tuple[int, int]] = field(default_factory=dict)
    width: int = 0

    def row(self, sequence: int, generators: Sequence[Any]) -> np.ndarray:
        known = {id(each): each for each in (*GLOBAL_GENERATORS, *generators)}
        parts = [np.ravel(each.from_(known[each.generator])) for each in self.sequences[sequence]]
        return np.concatenate([*parts, np.zeros(self.width - sum(map(len, parts)))])

    def loads(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        padded = np.pad(rows, ((0, 0), (0, self.width)))
        return {key: padded[:, start : start + size] for key, (start, size) in self.windows.items()}


class Recorder:
    """``draws`` is None for a callable that may not draw."""

    def __init__(self) -> None:
        self.reset(None)

    def reset(self, draws: Draws | None) -> None:
        self.draws, self._numbers = draws, {pickle.dumps([]): 0}
        self.start_call()

    def start_call(self) -> None:
        self._sequence: list[Draw] = []
        self._count, self._free = 0, np.zeros(0, int)

    def end_call(self) -> np.ndarray:
        """The id of the number of its sequence."""
        assert self.draws is not None
        form = pickle.dumps([pickle.dumps(each) for each in self._sequence])
        if self._numbers.setdefault(form, len(self._numbers)) == len(self.draws.sequences):
            self.draws.sequences.append(tuple(self._sequence))
        return traced([float(self._numbers[form])]).ids

    def drawn(self, generator: Any, method: str, *args: Any, **options: Any) -> Any:
        if self.draws is None:
            return getattr(generator, method)(*args, **options)
        if TRACE.guard is not None:
            raise Untraceable(f"whether it draws depends on more than the time. {APART}")
        try:
            draw = Draw(id(generator), method, concrete(args), concrete(options))
        except Untraceable:
            raise Untraceable(
                f"the arguments of '{method}' change during the run. Draw normal or uniform "
                "numbers, and scale or compare those."
            ) from None
        example = np.asarray(draw.from_(copy.deepcopy(generator)))
        if example.dtype.kind not in "biuf":
            raise Untraceable(f"'{method}' gives no numbers. Draw an index instead.")
        if example.size > len(self._free):  # windows double, so that a loop's draws share a few
            window = self._count, max(example.size, self._count)
            known = {own: key for key, own in self.draws.windows.items()}
            self.draws.windows[key := known.get(window, DRAWN - 1 - len(known))] = window
            TRACE.changing |= {key}
            self._free = TRACE.graph.add("load", np.full(window[1], 0.5), detail=key)
        ids, self._free = np.split(self._free, [example.size])
        self._sequence.append(draw)
        self._count += example.size
        self.draws.width = max(self.draws.width, self._count)
        return of_ids(ids.reshape(example.shape), float).astype(example.dtype)


RECORDER = Recorder()


def _size(size: Any, *parameters: Any) -> Any:
    return np.broadcast_shapes(*(traced(x).shape for x in parameters)) if size is None else size


def _normal(draw: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return traced(loc) + traced(scale) * draw("standard_normal", _size(size, loc, scale))


def _uniform(draw: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return traced(low) + (traced(high) - traced(low)) * draw("random", _size(size, low, high))


def _exponential(draw: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return traced(scale) * draw("standard_exponential", _size(size, scale))


def _gauss(method: str, draw: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + draw(method, 0.0, 1.0) * sigma


# The generators compute these so themselves, which lets their parameters change, and be trained.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "uniform": _uniform,
    "exponential": _exponential,
    "lognormal": lambda draw, mean=0.0, sigma=1.0, size=None: np.exp(
        _normal(draw, mean, sigma, size)
    ),
}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: partial(_gauss, name) for name in ("gauss", "normalvariate")},
    "uniform": lambda draw, a, b: a + (b - a) * draw("random"),
}


class Drawing:
    """A generator as the user's code sees it."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def __getattr__(self, name: str) -> Any:
        own = getattr(self.generator, name)
        if name in _NO_DRAWS or name.startswith("_") or not callable(own):
            return own
        scaled = (_IN_PYTHON if isinstance(self.generator, random.Random) else _IN_NUMPY).get(name)
        draw = partial(RECORDER.drawn, self.generator)

        def method(*args: Any, **options: Any) -> Any:
            if scaled and holds_symbols((args, options)):
                return scaled(draw, *args, **options)
            return draw(name, *args, **options)

        return method


def drawing_functions() -> Iterator[tuple[Any, Any]]:
    """Each function of ``np.random`` and ``random`` that draws, and what stands in for it."""
    for module, generator in zip((np.random, random), GLOBAL_GENERATORS, strict=True):
        for name, function in vars(module).items():
            if getattr(function, "__self__", None) is generator and name not in _NO_DRAWS:
                yield function, getattr(Drawing(generator), name)
