"""The ways in which warps walk over a loop's rows and elements."""

from brainlearn.backends.cuda.sharing import WARP, warps_for
from brainlearn.backends.kernels import C_TYPES, Body, Level, braced
from brainlearn.ir import ROW, Array, DType, offset_of
from brainlearn.lowering import Loop

# How many rows a thread asks memory for before it waits for the first.
_ROWS_IN_FLIGHT = 16
# The same for a warp that sums whole rows: how many reads, and of at most how many rows.
_READS_IN_FLIGHT, _ROWS_AT_ONCE = 48, 6
# About one source in this many fires in a step. It decides only how many warps a loop gets.
_SOURCES_PER_EVENT = 32


def flags_of(loop: Loop, body: Body) -> str:
    """The flags of a loop's events, and the place of its first row's."""
    assert loop.event is not None
    first = offset_of(loop.event.index, ROW)
    assert first is not None
    return f"{body.pointer(loop.event.array)}, {body.value(first, DType.INT)}"


class Walk:
    """Each way to walk over a loop also settles how many ``warps`` it takes.

    ``events`` names the list of the rows that run, if there is one.
    """

    def __init__(self, loop: Loop, body: Body, events: str | None, most_warps: int) -> None:
        self._loop, self._body, self._events, self._most = loop, body, events, most_warps
        self._likely_rows = -(-loop.rows // _SOURCES_PER_EVENT) if events else loop.rows
        self._offers: list[str] = []
        self._together: list[str] = []
        self.warps = warps_for(loop.columns, most_warps)

    def together(self, array: Array, value: str, statement: str) -> str:
        """Have a whole warp run ``statement``, in which ``@`` is ``value``, or zero in idle lanes.

        Returns the statement with which a lane offers its value.
        """
        name = f"offer{len(self._offers)}"
        self._offers.append(f"{C_TYPES[array.dtype]} {name} = 0;")
        self._together.append(statement.replace("@", name))
        return f"{name} += {value};"

    def opening(self) -> list[str]:
        if self._events:
            return [
                f"const auto& events = at.lists().{self._events};",
                "const int rows = events.count;",
            ]
        if self._loop.event is None:
            return [f"constexpr int rows = {self._loop.rows};"]
        return [f"const int rows = load({flags_of(self._loop, self._body)});"]

    def _row(self, place: str) -> list[str]:
        row = f"events.rows[{place}]" if self._events else place
        return [f"const int row = {row};", *self._body.opening[Level.ROW]]

    def _each_row(self, lines: list[str], first: str = "0", stride: int = 1) -> list[str]:
        header = f"for (int place = {first}; place < rows; place += {stride})"
        return braced(header, [*self._row("place"), *lines])

    def _each_column(self, lines: list[str], warp: str = "warp") -> list[str]:
        """The number of passes is a constant, or the compiler unrolls them all in vain."""
        columns, step = self._loop.columns, self.warps * WARP
        header = f"for (int base = 0; base < {columns}; base += {step})"
        lanes = f"lanes_below({columns} - first)" if columns % WARP else "ALL_LANES"
        own = [f"const int first = base + {warp} * WARP, element = first + lane();"]
        own += [f"if (first >= {columns}) break;"] if columns > step and columns % step else []
        return [
            "#pragma unroll 2",
            *braced(header, [*own, f"const unsigned lanes = {lanes};", *lines]),
        ]

    def _in_range(self, lines: list[str]) -> list[str]:
        columns = self._loop.columns
        return braced(f"if (element < {columns})", lines) if columns % WARP else lines

    def _element(self) -> list[str]:
        return [*self._offers, *self._in_range(self._body.opening[Level.ELEMENT]), *self._together]

    def serial(self) -> list[str]:
        first, end = "0", str(self._loop.columns)
        if self._loop.starts is not None:
            starts = self._body.pointer(self._loop.starts)
            first, end = f"{starts}[row]", f"{starts}[row + 1]"
        header = f"for (int element = {first}, end = {end}; element < end; ++element)"
        elements = ["#pragma unroll 1", *braced(header, self._body.opening[Level.ELEMENT])]
        return braced("if (!lane())", self._each_row(elements))

    def synapses(self) -> list[str]:
        assert self._loop.starts is not None
        self.warps = warps_for(self._loop.columns // _SOURCES_PER_EVENT, self._most)
        starts = self._body.pointer(self._loop.starts)
        own = [*self._body.opening[Level.ROW], *self._body.opening[Level.ELEMENT]]
        return braced(
            f"for (Synapses<{self.warps}> due(events, {starts}, warp); due.next(); __syncwarp())",
            [
                "const int row = due.row, element = due.element;",
                "const unsigned lanes = due.lanes;",
                *braced("if (lanes >> lane() & 1)", own),
            ],
        )

    def own_rows(self) -> list[str]:
        """Each warp finds some of the events by itself, and takes their synapses."""
        loop, body = self._loop, self._body
        self.warps, first, end = warps_for(loop.rows, self._most), "0", str(loop.columns)
        if loop.starts is not None:
            first, end = (f"load({body.pointer(loop.starts)}, row + {k})" for k in (0, 1))
        header = (
            f"for (int element = {first} + lane(), end = {end}; element < end; element += WARP)"
        )
        elements = braced(header, body.opening[Level.ELEMENT])
        events = f"OwnEvents<{loop.rows}, {self.warps}> events({flags_of(loop, body)}, warp);"
        row = [*body.opening[Level.ROW], *self._offers, "#pragma unroll 4", *elements]
        return [events, *braced("for (int row; events.next(row);)", [*row, *self._together])]

    def row_by_row(self, ordered: bool) -> list[str]:
        return self._each_row(self._each_column([*self._element(), *["__syncwarp();"] * ordered]))

    def column_by_column(self, rows_are_independent: bool) -> list[str]:
        """With warps to spare, several teams of them share the rows."""
        across = self.warps
        teams = min(self._most // across, -(-self._likely_rows // 4)) if rows_are_independent else 1
        rows = self._each_row(self._element(), f"warp / {across}", teams)
        lines = self._each_column(["#pragma unroll 4", *rows], f"warp % {across}")
        self.warps = across * teams
        return lines

    def column_sums(self) -> list[str]:
        """Rows past the last repeat it and count for nothing, so no read waits behind a branch."""
        body, before, terms, after = self._body, [], [], []
        for number, store in enumerate(self._loop.stores):
            offset, dtype, name = offset_of(store.index), store.array.dtype, f"sum{number}"
            assert offset is not None
            place = f"{body.pointer(store.array)}, {body.value(offset, DType.INT)} + element"
            before.append(f"{C_TYPES[dtype]} {name} = load({place});")
            value = body.value(store.value, dtype)
            terms.append(f"{name} = select(place < rows, {name} + {value}, {name});")
            after.append(f"store({place}, {name});")
        batch = min(_ROWS_IN_FLIGHT, self._loop.rows, 4 * self._likely_rows)
        row = [*self._row("min(place, rows - 1)"), *body.opening[Level.ELEMENT], *terms]
        each = braced(f"for (int place = done; place < done + {batch}; ++place)", row)
        batches = f"for (int done = 0; done < rows; done += {batch})"
        sums = ["#pragma unroll 1", *braced(batches, ["#pragma unroll", *each])]
        return ["if (!rows) return;", *self._each_column(self._in_range([*before, *sums, *after]))]

    def row_sums(self) -> list[str]:
        """A warp reads several whole rows before it adds up any. Rows past the last repeat it."""
        body, (store,), passes = self._body, self._loop.stores, -(-self._loop.columns // WARP)
        dtype, batch = store.array.dtype, min(max(_READS_IN_FLIGHT // passes, 1), _ROWS_AT_ONCE)
        self.warps = min(-(-self._loop.rows // (4 * batch)), self._most)
        term = f"sums[k] += {body.value(store.value, dtype)};"
        place = f"{body.pointer(store.array)}, {body.value(store.index, DType.INT)}"
        own = [
            "const int element = base + lane();",
            *self._in_range([*body.opening[Level.ELEMENT], term]),
        ]
        columns = braced(f"for (int base = 0; base < {self._loop.columns}; base += WARP)", own)
        row = self._row("min(done + k, rows - 1)")
        reads = [*row, f"#pragma unroll {min(passes, _READS_IN_FLIGHT)}", *columns]
        # Lane k takes the sum of row k, so that all are added at once.
        total = (
            "const auto sum = __shfl_sync(ALL_LANES, warp_sum(sums[k]), 0);",
            "own = lane() == k ? sum : own;",
        )
        each = f"for (int k = 0; k < {batch}; ++k)"
        adding = [*self._row("done + lane()"), f"add({place}, own);"]
        lines = [
            f"{C_TYPES[dtype]} sums[{batch}] = {{}}, own = 0;",
            *("#pragma unroll", *braced(each, reads)),
            *("#pragma unroll", *braced(each, [*total])),
            *braced(f"if (lane() < {batch} && done + lane() < rows)", adding),
        ]
        header = f"for (int done = warp * {batch}; done < rows; done += {self.warps * batch})"
        return ["#pragma unroll 1", *braced(header, lines)]
