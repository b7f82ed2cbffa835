"""What a kernel calls its arrays, how it stores them, and where it finds them."""

import re
from collections.abc import Iterable, Sequence

from brainlearn.ir import (
    Array,
    DType,
    Role,
    mix_in_c,
    poisson_quantile_in_c,
    tick_array,
)
from brainlearn.lowering import Kernel, Loop, LoopOrProduct, Plan

C_TYPES = {
    DType.BOOL: "bool",
    DType.EVENT: "bool",
    DType.INT: "int",
    DType.REAL: "real",
    DType.WIDE: "double",
}
_CACHE_LINE = 64
_MOST_LANES = 16


_RANDOM = f"""\
template <class Int> INLINE Int mix(Int first, Int second) {{
    const auto a = to<unsigned>(first), b = to<unsigned>(second);
    {mix_in_c("decltype(to<unsigned>(first))")}
    return to<int>(word);
}}
INLINE int poisson_quantile(double probability, double mean) {{
{poisson_quantile_in_c()}}}"""


def _as_word(array: Array) -> str:
    """Users' names reach generated code only as letters and digits, and automatic ones never."""
    return re.sub("[^A-Za-z0-9]+", "_", f"{array.name.variable} {array.name.note}").strip("_")


def comment_on(loop: LoopOrProduct) -> str:
    return f"{loop.action.value}: {', '.join(sorted(set(map(_as_word, loop.footprint.writes))))}"


def is_flags(array: Array) -> bool:
    return array.dtype in (DType.BOOL, DType.EVENT)


def storage_type(array: Array) -> str:
    return "Flags" if is_flags(array) else C_TYPES[array.dtype]


def flag_words(count: int) -> int:
    return -(-count // 64)


class Names:
    """What a kernel calls its arrays, and where it finds them.

    ``in_order`` is whether it must round as Brian2's abstract code does, as float64 does going
    forward. It then adds in Brian2's order, and uses no fused multiply-add.
    """

    def __init__(self, plan: Plan, kernel: Kernel, real_bytes: int) -> None:
        self._real_bytes, self.real = real_bytes, "float" if real_bytes == 4 else "double"
        self.backward, self.in_order = kernel.backward, real_bytes == 8 and not kernel.backward
        logs = (loop.log for loop in kernel.tick if isinstance(loop, Loop) and loop.log)
        named = *plan.tape, *kernel.arrays, *(array for log in logs for array in log.arrays)
        self._numbers = {array: n for n, array in enumerate(dict.fromkeys(named))}
        self._arguments = {array: n for n, array in enumerate(kernel.arguments)}
        self.argument_count = len(self._arguments)
        state = [array for array in kernel.arrays if array.role is Role.STATE]
        resident = [array for array in kernel.resident if array in state]
        self.strides: dict[Array, int] = {}
        self._cells: dict[Array, str] = {}
        apart = {*resident, *(array for group in kernel.interleaved for array in group)}
        others = sorted((array for array in state if array not in apart), key=is_flags)
        self.state_struct, self.state_bytes, places = self._struct(
            "State", resident, others, kernel.interleaved
        )
        self.resident = {array: places[array] for array in resident}
        tape = sorted(plan.tape, key=is_flags)
        self.tape_struct, self.tape_bytes, _ = self._struct("Tape", [], tape)

    def __call__(self, array: Array) -> str:
        return f"a{self._numbers[array]}_{_as_word(array)}"

    def preamble(self, header: str) -> list[str]:
        """The start of a kernel's source, which leaves our namespace open."""
        return [
            f"typedef {self.real} real;",
            f"constexpr int ARGUMENTS = {self.argument_count};",
            f"constexpr bool BACKWARD = {str(self.backward).lower()};",
            f'#include "{header}"',
            "namespace brainlearn {",
            _RANDOM,
            self.state_struct,
            self.tape_struct,
        ]

    def bytes_of(self, array: Array, count: int) -> int:
        if is_flags(array):
            return 8 * flag_words(count)
        return count * {DType.INT: 4, DType.WIDE: 8}.get(array.dtype, self._real_bytes)

    def _struct(
        self,
        name: str,
        first: list[Array],
        others: list[Array],
        groups: Iterable[Sequence[Array]] = (),
    ) -> tuple[str, int, dict[Array, slice]]:
        """Numbers are padded to whole vectors, and a vector may be read from any of them."""
        lines, total, places = [], 0, {}
        for array in *first, *others:
            unit = _MOST_LANES if not is_flags(array) else 64 * (8 if array in first else 1)
            count = -(-len(array) // unit) * unit
            items = flag_words(count) if is_flags(array) else count
            lines.append(f"    {storage_type(array)} {self(array)}[{items}];")
            places[array] = slice(total, total + self.bytes_of(array, len(array)))
            total += self.bytes_of(array, count)
        for number, group in enumerate(groups):
            sizes = {each: self.bytes_of(each, 1) for each in group}
            widest_first = sorted(group, key=sizes.__getitem__, reverse=True)
            fields = " ".join(f"{storage_type(each)} {self(each)};" for each in widest_first)
            lines.append(f"    struct alignas(8) {{ {fields} }} cells{number}[{len(group[0])}];")
            width = -(-sum(sizes.values()) // 8) * 8
            self.strides |= {each: width // size for each, size in sizes.items()}
            self._cells |= dict.fromkeys(group, f"cells{number}")
            total += width * len(group[0])
        slack = (-total % _CACHE_LINE) or _CACHE_LINE * (not total)
        lines += [f"    char slack[{slack}];"] if slack else []
        text = "\n".join([f"struct alignas({_CACHE_LINE}) {name} {{", *lines, "};"])
        return text, total + slack, places

    def pointer(self, array: Array) -> str:
        """An expression for the array's first value, given ``at``, and ``trial`` if it needs it."""
        if array in self._cells:
            return f"&at.state(trial).{self._cells[array]}->{self(array)}"
        if array.role in (Role.STATE, Role.TAPE):
            return f"at.{array.role.value}(trial).{self(array)}"
        call = f"at.{array.role.value}<{storage_type(array)}>({self._arguments[array]}"
        if array.role is Role.SERIES:
            return f"{call}, trial, *{self.pointer(tick_array(str(array.clock), 'sample'))})"
        return f"{call}, trial)" if array.role is Role.TRIAL else f"{call})"
