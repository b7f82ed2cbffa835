"""A plan's kernels, with what is known of their cost."""

import torch

from brainlearn.backends.kernels.launch import Job, Launch, Target
from brainlearn.backends.kernels.names import Names
from brainlearn.backends.kernels.waiting import saying_so
from brainlearn.gradients import gradient_of
from brainlearn.ir import OPERATORS, Typing, Varies, walk
from brainlearn.lowering import ConvolutionProduct, Loop, LoopOrProduct, Plan, Product

_LANES, _COST_OF_A_FUNCTION = 8, 12


def _work(loop: LoopOrProduct) -> int:
    """About how many instructions a tick takes, if every source fires."""
    if isinstance(loop, ConvolutionProduct):
        return loop.work // _LANES
    if isinstance(loop, Product):
        return len(loop.matrix) // _LANES
    nodes = (node for node in walk(s.value for s in loop.stores) if Varies.ELEMENT in node.varies)
    functions = (
        node.op in OPERATORS and OPERATORS[node.op].typing is Typing.FLOAT for node in nodes
    )
    each = len(loop.stores) + sum(_COST_OF_A_FUNCTION if costly else 1 for costly in functions)
    return loop.columns * each if loop.starts else loop.columns * loop.rows * each // _LANES


def _usual_work(loop: LoopOrProduct) -> int:
    """Of the loops that threads can share, with sources that fire at 10 Hz in steps of 0.1 ms."""
    if isinstance(loop, Product):
        return 0
    if loop.event is None:
        return _work(loop)
    return _work(loop) // (20 if loop.is_for_spikes else 1000)


class Compiled:
    """Lists hold the forward kernel first. ``log_rate`` is the bytes that a tick last logged."""

    def __init__(self, plan: Plan, target: Target, real: torch.dtype) -> None:
        self.plan, self.target = plan, target
        kernels = [kernel for kernel in (plan.forward, plan.backward) if kernel]
        names = [Names(plan, kernel, real.itemsize) for kernel in kernels]
        self._sources = list(zip(kernels, names, strict=True))
        self._launches: dict[tuple[int, ...], list[Launch]] = {}
        self.arguments = [kernel.arguments for kernel in kernels]
        self.state_bytes = [each.state_bytes for each in names]
        self.resident = [each.resident for each in names]
        self.tape_bytes = names[0].tape_bytes
        logs = [loop.log for loop in plan.forward.tick if isinstance(loop, Loop) and loop.log]
        blocks = ([names[0].bytes_of(a, log.longest_row + 1) for a in log.arrays] for log in logs)
        self.largest_block, self.log_rate = max(map(sum, blocks), default=0), 0
        loops = [loop for kernel in kernels for loop in kernel.tick]
        matrices = sum(len(loop.matrix) for loop in loops if type(loop) is Product)
        # Sharing a matrix between trials pays only while their state is not the larger load.
        self.has_products = matrices * real.itemsize * 4 > max(self.state_bytes)
        self.work = 64 + sum(map(_work, loops))
        self.usual_work = [sum(map(_usual_work, kernel.tick)) for kernel in kernels]
        gradients = set(map(gradient_of, plan.varied))
        used = dict.fromkeys(array for arguments in self.arguments for array in arguments)
        self.inputs = [array for array in used if array not in gradients]

    def launches(self, jobs: list[Job]) -> list[Launch]:
        if (teams := tuple(job.members for job in jobs)) not in self._launches:
            with saying_so("brainlearn is compiling this network's kernels, which are then cached"):
                self._launches[teams] = self.target.compile(self._sources, teams)
        return self._launches[teams]
