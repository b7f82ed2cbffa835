"""A NIR file as the subject of ``compare`` or ``simulate``, with an input that makes it fire."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

_DEFAULT_STEPS = 500
# The chance of a pulse in a step, and its size: first spikes, then ever stronger currents.
_DRIVES = [
    *((chance, 1) for chance in (0.05, 0.2, 0.5)),
    *((0.5, sign * 8**power) for power in range(1, 6) for sign in (1, -1)),
]


def add_nir_arguments(parser: ArgumentParser, seconds: Callable[[str], float]) -> None:
    add = parser.add_argument_group("for a .nir file").add_argument
    add("--dt", type=seconds, help="the time step, such as 1ms (required: a file has none)")
    add("--reset", help="zero, subtract or subtract_after_leak (default: the file's v_reset)")
    add("--time-unit", type=seconds, help="what a time of 1 in the file stands for (default: 1s)")
    add(
        "--input",
        type=Path,
        metavar="FILE",
        help="an .npy file of shape (steps, n) or (trials, steps, n) (default: random pulses)",
    )


def is_nir(args: Namespace) -> bool:
    if args.source.suffix.lower() == ".nir":
        return True
    if any(value is not None for value in (args.dt, args.reset, args.time_unit, args.input)):
        raise ValueError("--dt, --reset, --time-unit and --input are only for a .nir file")
    return False


def load_nir(args: Namespace) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    """The network, its mirror, a tensor for each input, and the options for a call."""
    if args.dt is None:
        raise ValueError("a NIR file has no time step, so give the exporter's, as in --dt 1ms")
    from brian2 import NeuronGroup, SpikeMonitor, second

    import brainlearn as bl

    unit = second if args.time_unit is None else args.time_unit * second
    graph = bl.from_nir(args.source, args.dt * second, reset=args.reset, time_unit=unit)
    groups = [obj for obj in graph.nodes.values() if isinstance(obj, NeuronGroup) and obj.events]
    counters = [SpikeMonitor(each, record=False, name=f"{each.name}__spikes") for each in groups]
    graph.net.add(counters)
    model = bl.mirror(graph.net, inputs=[*graph.inputs.values()], namespace={})
    sizes = [timed.values.shape[1] for timed in graph.inputs.values()]
    if args.input:
        values = _from_file(args.input, sum(sizes))
    else:
        steps = _DEFAULT_STEPS if args.duration is None else round(args.duration / args.dt) + 1
        values = _firing_input(model, counters, sizes, steps, args.trials or 1, args.seed or 0)
    tensors = values.split(sizes, dim=2) if sizes else ()
    return graph.net, model, tensors, {"duration": values.shape[1] * args.dt * second}


def _from_file(path: Path, size: int) -> Any:
    import numpy as np
    import torch

    with path.open("rb") as file:
        try:
            values = np.lib.format.read_array(file).astype(float, casting="safe")
        except (ValueError, TypeError):
            raise ValueError(f"{path} is no .npy file of real numbers") from None
    if values.ndim not in (2, 3) or values.shape[-1] != size:
        raise ValueError(
            f"{path} has the shape {values.shape}, and the graph takes (steps, {size}) or "
            f"(trials, steps, {size})"
        )
    return torch.from_numpy(values if values.ndim == 3 else values[None])


def _firing_input(
    model: Any, counters: list[Any], sizes: list[int], steps: int, trials: int, seed: int
) -> Any:
    """The weakest random pulses that make the most layers fire."""
    import torch

    generator = torch.Generator().manual_seed(seed % 2**64)
    draws = torch.rand(trials, steps, sum(sizes), generator=generator)
    best, most = _DRIVES[0], 0
    for chance, size in _DRIVES if sizes else ():
        if most == len(counters):
            break
        with torch.no_grad():
            out = model(*(size * (draws[:1] < chance).float()).split(sizes, dim=2))
        if (firing := sum(bool(out[each].count.any()) for each in counters)) > most:
            best, most = (chance, size), firing
    print(f"input: pulses of {best[1]}, each in {best[0]:.0%} of the steps", file=sys.stderr)
    return best[1] * (draws < best[0]).float()
