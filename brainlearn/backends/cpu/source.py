"""The C++ source of a kernel: a function for each loop, over a tile of trials."""

from brainlearn.backends.kernels import Body, Level, Names, braced, comment_on
from brainlearn.ir import ROW, TRUE, offset_of
from brainlearn.lowering import Kernel, Loop, LoopOrProduct, Product, Span

_EACH_TRIAL = "for (int trial = at.first_trial; trial < at.end_trial; ++trial)"


def cpp_source(kernel: Kernel, names: Names) -> str:
    lines = [*names.preamble("cpu.h"), "typedef Place<State, Tape> At;"]
    calls = []
    for phase in ("begin", "tick", "end"):
        loops: tuple[LoopOrProduct, ...] = getattr(kernel, phase)
        for number, loop in enumerate(loops):
            body = _product(loop, names) if isinstance(loop, Product) else _loop(loop, names)
            header = f"SEPARATE static void {phase}_{number}(const At& at)"
            lines += ["", f"// {comment_on(loop)}", *braced(header, body)]
        each = [f"{phase}_{number}(at);" for number in range(len(loops))]
        calls += braced(f"static void {phase}(const At& at)", each)
    entry = ["using namespace brainlearn;", "work<At, begin, tick, end>(job);"]
    return "\n".join(
        [*lines, "", *calls, "}", *braced('extern "C" void run(void* job)', entry), ""]
    )


def _guarded(body: Body, loop: LoopOrProduct, lines: list[str]) -> list[str]:
    return lines if loop.when is TRUE else [*body.guard, f"if (!{body.when}) return;", *lines]


def _loop(loop: Loop, names: Names) -> list[str]:
    vectorised = loop.starts is None and not loop.serial and loop.columns > 1
    body = Body(loop, names, vectorised)
    if copy := _copy(loop, body):
        inner = [*body.opening[Level.TRIAL], copy]
        return _guarded(body, loop, [*body.opening[Level.TICK], *braced(_EACH_TRIAL, inner)])
    body.write_stores()

    def level(depth: Level, inner: list[str]) -> list[str]:
        return [*body.opening[depth], *inner, *body.closing[depth]]

    lines = level(Level.ELEMENT, [])
    if vectorised:
        lines.insert(0, f"const int lanes = lanes_from<{loop.columns}>(element);")
        header = f"for (int element = 0; element < {loop.columns}; element += LANES)"
    elif loop.starts is None:
        header = f"for (int element = 0; element < {loop.columns}; ++element)"
    else:
        starts = body.pointer(loop.starts)
        header = (
            f"for (int element = {starts}[row], end = {starts}[row + 1]; element < end; ++element)"
        )
    lines = level(Level.ROW, braced(header, lines))
    if loop.event is not None:
        first = offset_of(loop.event.index, ROW)
        assert first is not None
        events = f"Events<{first.value}, {loop.rows}> events({body.pointer(loop.event.array)})"
        lines = [f"{events};", *braced("for (int row; events.next(row);)", lines)]
    elif loop.rows > 1:
        lines = braced(f"for (int row = 0; row < {loop.rows}; ++row)", lines)
    return _guarded(body, loop, level(Level.TICK, braced(_EACH_TRIAL, level(Level.TRIAL, lines))))


def _copy(loop: Loop, body: Body) -> str | None:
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
        f"{body.pointer(array)}, {body.value(offset, offset.dtype)}"
        for array, offset in ((store.array, to), (store.value.array, source))
    ]
    return f"copy({ends[0]}, {ends[1]}, {loop.columns});"


def _product(product: Product, names: Names) -> list[str]:
    body = Body(Loop(product.action, product.when, (), 1), names, vectorised=False)

    def start(span: Span) -> str:
        return f"{names.pointer(span.array)} + {span.start}"

    matrix = filter(None, (product.matrix, product.starts, product.columns))
    arguments = [start(product.output), start(product.input), *map(names.pointer, matrix)]
    kind = "dense" if product.starts is None else "sparse"
    sizes = f"{product.output.size}, {product.input.size}, sizeof(State) / sizeof(real)"
    call = f"{kind}_product<{sizes}>(at.end_trial - trial, {', '.join(arguments)});"
    return _guarded(body, product, ["const int trial = at.first_trial;", call])
