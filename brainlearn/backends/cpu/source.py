"""The C++ source of a kernel: a function for each loop, over a tile of trials."""

from dataclasses import replace
from functools import lru_cache, partial, reduce

from brainlearn.backends.cpu.convolutions import convolution_lines
from brainlearn.backends.cpu.teams import Split, barriers_of, split_of
from brainlearn.backends.kernels import (
    Body,
    Level,
    Names,
    braced,
    comment_on,
    storage_type,
)
from brainlearn.ir import (
    ELEMENT,
    ROW,
    TRUE,
    DType,
    Expr,
    Role,
    Varies,
    apply,
    convert,
    loads,
    offset_of,
    walk,
)
from brainlearn.lowering import (
    ConvolutionProduct,
    Kernel,
    Loop,
    LoopOrProduct,
    Product,
    Span,
    scattered,
)

_EACH_TRIAL = "for (int trial = at.first_trial; trial < at.end_trial; ++trial)"
_SHORTEST_VECTOR_LIST = 12
_MOST_PLAIN_NODES = 12  # in a loop that does little but move values


def cpp_source(kernel: Kernel, names: Names, team: bool = False) -> str:
    """In a ``team``, several threads share each trial's ticks."""
    lines = [*names.preamble("cpu.h"), "typedef Thread<State, Tape> At;"]
    calls = []
    for phase in ("begin", "tick", "end"):
        loops: tuple[LoopOrProduct, ...] = getattr(kernel, phase)
        shared = team and phase == "tick"
        barriers, each = barriers_of(loops) if shared else set(), []
        for number, loop in enumerate(loops):
            split = split_of(loop) if shared else Split.NONE
            body = _product(loop, names) if isinstance(loop, Product) else _loop(loop, names, split)
            header = f"SEPARATE static void {phase}_{number}(const At& at)"
            lines += ["", f"// {comment_on(loop)}", *braced(header, body)]
            each += ["at.meet();"] * (number in barriers)
            call = f"{phase}_{number}(at);"
            if shared:
                call = (
                    f"if (!at.member) {call}"
                    if split is Split.NONE
                    else f"at.share({phase}_{number});"
                )
            each.append(call)
        calls += braced(f"static void {phase}(const At& at)", each)
    entry = [
        "using namespace brainlearn;",
        f"work<At, begin, tick, end, {str(team).lower()}>(job);",
    ]
    return "\n".join(
        [*lines, "", *calls, "}", *braced('extern "C" void run(void* job)', entry), ""]
    )


def _guarded(body: Body, loop: LoopOrProduct, lines: list[str]) -> list[str]:
    return lines if loop.when is TRUE else [*body.guard, f"if (!{body.when}) return;", *lines]


def _suits_vectors(loop: Loop) -> bool:
    if loop.serial or loop.columns == 1:
        return False
    if loop.starts is None:
        return True
    scatters = any(Varies.ELEMENT in s.index.varies and not offset_of(s.index) for s in loop.stores)
    return not _has_short_lists(loop) and not (_is_plain(loop) and scatters)


def _is_plain(loop: Loop) -> bool:
    return len(walk(store.value for store in loop.stores)) <= _MOST_PLAIN_NODES


def _has_short_lists(loop: Loop) -> bool:
    return loop.columns < _SHORTEST_VECTOR_LIST * loop.lists


def _loop(loop: Loop, names: Names, split: Split) -> list[str]:
    vectorised = _suits_vectors(loop) and split is not Split.TARGETS
    body = Body(loop, names, vectorised)

    def share(name: str, count: int, divided: bool) -> tuple[str, str]:
        if not divided:
            return "0", str(count)
        ends = f"first_{name} = at.edge({count}, 0), end_{name} = at.edge({count}, 1)"
        body.opening[Level.TICK].append(f"const int {ends};")
        return f"first_{name}", f"end_{name}"

    def level(depth: Level, inner: list[str]) -> list[str]:
        return [*body.opening[depth], *inner, *body.closing[depth]]

    first, end = share("column", loop.columns, split is Split.COLUMNS)
    rows = share("row", loop.rows, split is Split.ROWS)
    if names.strides.keys().isdisjoint(loop.arrays) and (copy := _copy(loop, body, first, end)):
        inner = braced(_EACH_TRIAL, level(Level.TRIAL, [copy]))
        return _guarded(body, loop, level(Level.TICK, inner))
    if split is Split.TARGETS:
        own = share("target", len(loop.stores[0].array), True)
        bounds = f"unsigned({own[0]}), unsigned({own[1]} - {own[0]})"
        body.opening[Level.TICK].append(f"AddToOwn add_to_own{{{bounds}}};")
    if loop.starts and loop.event and not (vectorised or loop.log) and _has_short_lists(loop):
        body.write_stores("add_to_own" if split is Split.TARGETS else "add")
        lines = _one_list(loop, body, names, level(Level.ROW, level(Level.ELEMENT, [])))
        lines = braced(_EACH_TRIAL, level(Level.TRIAL, [_events(loop, body, rows), *lines]))
        return _guarded(body, loop, level(Level.TICK, lines))
    if loop.starts is not None:
        first, end = (body.value(loop.starts.at(loop.list_of_row + k), DType.INT) for k in (0, 1))
    if loop.log:
        _open_log(loop, body, names, f"{end} - {first}")
    _skip_idle_rows(loop, body)
    if vectorised and loop.starts is not None:
        _fetch_scattered(loop, body, names, first, end)
    body.write_stores("add_to_own" if split is Split.TARGETS else "add")

    lines, step = level(Level.ELEMENT, []), "element += LANES" if vectorised else "++element"
    if vectorised:
        left = f"{end} - element < LANES ? {end} - element : LANES"
        lanes = left if loop.starts else f"lanes_from<{loop.columns}>(element)"
        lines.insert(0, f"const int lanes = {lanes};")
    lines = braced(f"for (int element = {first}; element < {end}; {step})", lines)
    # The loop's own upkeep would outweigh one product or one sum.
    unrolled = vectorised and loop.rows > 1 and not loop.starts and _is_plain(loop)
    lines = level(Level.ROW, [*["#pragma GCC unroll 4"] * unrolled, *lines])
    if loop.event is not None:
        lines = [_events(loop, body, rows), *braced("for (int row; events.next(row);)", lines)]
    elif loop.rows > 1:
        lines = braced(f"for (int row = {rows[0]}; row < {rows[1]}; ++row)", lines)
    return _guarded(body, loop, level(Level.TICK, braced(_EACH_TRIAL, level(Level.TRIAL, lines))))


def _events(loop: Loop, body: Body, rows: tuple[str, str]) -> str:
    assert loop.event is not None
    offset = offset_of(loop.event.index, ROW)
    assert offset is not None
    flags = body.pointer(loop.event.array), body.value(offset, DType.INT), *rows
    return f"Events events({', '.join(flags)});"


def _one_list(loop: Loop, body: Body, names: Names, statements: list[str]) -> list[str]:
    assert loop.starts is not None
    own = Body(replace(loop, stores=()), names, vectorised=False)
    number, starts = own.value(loop.list_of_row, DType.INT), body.pointer(loop.starts)
    found = [*own.opening[Level.ROW], f"first = {starts}[{number}], end = {starts}[{number} + 1];"]
    tables = (load.array for load in loads(s.value for s in loop.stores) if load.index is ELEMENT)
    indices = (s.index.array for s in loop.stores if s.index.op == "load")
    shared = [each for each in dict.fromkeys([*tables, *indices]) if each.role is Role.SHARED]
    # A source's next synapses fall due in the steps to come.
    found += [f"__builtin_prefetch({body.pointer(each)} + first - 16);" for each in shared]
    found.append(f"__builtin_prefetch({starts} + {number} - 8);")
    each = ["const int row = due.rows[k], element = due.elements[k];", *statements]
    return [
        *braced("const auto bounds = [&](int row, int& first, int& end)", found),
        "; Synapses due;",
        *braced(
            "while (const int count = due.refill(events, bounds))",
            braced("for (int k = 0; k < count; ++k)", each),
        ),
    ]


def _open_log(loop: Loop, body: Body, names: Names, count: str) -> None:
    assert loop.log is not None
    mark = f"{body.pointer(loop.log.mark)}[0]"
    used = f"Long({mark})" if names.backward else f"Long({mark} = at.log_used(trial))"
    body.opening[Level.TRIAL].append(f"Log entries = at.log(trial, {used});")
    body.opening[Level.ROW].append("entries.open_row();")
    for array in loop.log.arrays:
        block = f"entries.take<{storage_type(array)}>({count})"
        body.opening[Level.ROW].append(f"auto* const {names(array)} = {block};")
    body.closing[Level.TRIAL] += ["at.log_used(trial) = entries.used;"] * (not names.backward)


def _fetch_scattered(loop: Loop, body: Body, names: Names, first: str, end: str) -> None:
    """Ask for all of a row's synapses at once, if they lie all over a large array."""
    fetches = []
    for place in scattered(loop):
        index = f"{body.pointer(place.index.array)}[k] * {names.strides.get(place.array, 1)}"
        fetches.append(f"fetch_soon({body.pointer(place.array)} + {index});")
    if fetches:
        body.opening[Level.ROW] += braced(f"for (int k = {first}; k < {end}; ++k)", fetches)


def _skip_idle_rows(loop: Loop, body: Body) -> None:
    """Leave out a row for which a condition makes all that it would add zero."""
    if loop.event is None or len(loop.stores) > 1 or not loop.stores[0].adds:
        return
    if any(load.array is loop.stores[0].array for load in loads([loop.stores[0].value])):
        return
    if (needed := _needed_for(loop.stores[0].value)) is not TRUE:
        condition = body.value(needed, DType.BOOL)
        body.opening[Level.ROW].append(f"if (!{condition}) continue;")


@lru_cache(1024)  # since values share their parts
def _needed_for(value: Expr) -> Expr:
    """A condition on the row alone, without which a value is zero."""
    if value.op == "add":
        return apply("or", *map(_needed_for, value.args))
    if value.op in ("mul", "convert"):
        return reduce(partial(apply, "and"), map(_needed_for, value.args))
    if value.op == "where" and value.args[2].equals(0):
        own = TRUE if Varies.ELEMENT in value.args[0].varies else convert(value.args[0], DType.BOOL)
        return apply("and", own, _needed_for(value.args[1]))
    return TRUE


def _copy(loop: Loop, body: Body, first: str, end: str) -> str | None:
    """A loop that only copies is one call, which compiles faster and moves flags by the word."""
    store = loop.stores[0]
    if (
        len(loop.stores) > 1
        or loop.rows > 1
        or loop.event
        or store.adds
        or store.value.op != "load"
    ):
        return None
    to, source = offset_of(store.index), offset_of(store.value.index)
    if to is None or source is None or store.array == store.value.array:
        return None
    ends = [
        f"{body.pointer(array)}, {body.value(offset, offset.dtype)} + {first}"
        for array, offset in ((store.array, to), (store.value.array, source))
    ]
    return f"copy({ends[0]}, {ends[1]}, {end} - {first});"


def _product(product: Product, names: Names) -> list[str]:
    body = Body(Loop(product.action, product.when, (), 1), names, vectorised=False)
    if isinstance(product, ConvolutionProduct):
        return _guarded(body, product, convolution_lines(product, names, _EACH_TRIAL))

    def start(span: Span) -> str:
        return f"{names.pointer(span.array)} + {span.start}"

    matrix = filter(None, (product.matrix, product.starts, product.columns))
    arguments = [start(product.output), start(product.input), *map(names.pointer, matrix)]
    kind = "dense" if product.starts is None else "sparse"
    sizes = f"{product.output.size}, {product.input.size}, sizeof(State) / sizeof(real)"
    call = f"{kind}_product<{sizes}>(at.end_trial - trial, {', '.join(arguments)});"
    return _guarded(body, product, ["const int trial = at.first_trial;", call])
