"""Write each loop of a kernel as CUDA statements for some of a block's warps."""

from brainlearn.backends.cuda.sharing import WARP, Access, Sharing, Task, warps_for
from brainlearn.backends.cuda.walks import Walk
from brainlearn.backends.kernels import Body, Level, Names, comment_on, is_flags
from brainlearn.ir import ROW, TRUE, Array, DType, Expr, Footprint, Store, offset_of
from brainlearn.lowering import Loop, LoopOrProduct, Product, Span


class TaskWriter:
    """Gathers what the tasks need besides their arrays: ``lists`` of events, and ``sums``."""

    def __init__(self, names: Names) -> None:
        self._names, self._backward, self._in_order = names, names.backward, names.in_order
        self._widest_read = 4 if names.real == "float" else 2
        self.lists: dict[str, int] = {}
        self.sums: dict[tuple[Array, int], int] = {}

    def tasks(self, loop: LoopOrProduct, most_warps: int) -> list[Task]:
        if isinstance(loop, Product):
            return [self._product(loop, most_warps)]
        if copy := self._word_copy(loop, most_warps):
            return [copy]
        if loop.event is None or (loop.rows == 1 and loop.starts is None):
            return [self._loop(loop, None, most_warps)]
        name, first = f"events_{len(self.lists)}", offset_of(loop.event.index, ROW)
        assert first is not None
        self.lists[name] = loop.rows
        body = Body(Loop(loop.action, TRUE, (), 1), self._names, vectorised=False)
        source = f"{self._names.pointer(loop.event.array)}, {body.value(first, DType.INT)}"
        fill = [*body.opening[Level.TICK], f"at.lists().{name}.fill({source});"]
        listing = Task("list the events", fill, 1, Footprint.of([loop.event.array], [name]))
        return [listing, self._loop(loop, name, most_warps)]

    def _task(
        self, loop: LoopOrProduct, body: Body, lines: list[str], warps: int, *more: object
    ) -> Task:
        guard = [] if loop.when is TRUE else [*body.guard, f"if (!{body.when}) return;"]
        lines = [*guard, *body.opening[Level.TICK], *body.opening[Level.TRIAL], *lines]
        return Task(
            comment_on(loop),
            lines,
            warps,
            Footprint.of([*loop.arrays, *more], loop.footprint.writes),
        )

    def _product(self, product: Product, most_warps: int) -> Task:
        body = Body(Loop(product.action, product.when, (), 1), self._names, vectorised=False)

        def start(span: Span) -> str:
            return f"{body.pointer(span.array)} + {span.start}"

        outputs = product.output.size
        if product.starts is None:
            kind, width, threads = "dense", 1 if self._in_order else self._widest_read, outputs
        else:
            row_length = len(product.matrix) // outputs
            width = 1 if self._in_order else min(1 << (row_length // 8).bit_length(), WARP)
            kind, threads = "sparse", outputs * width
        warps = warps_for(threads, most_warps)
        matrix = filter(None, (product.matrix, product.starts, product.columns))
        arguments = [start(product.output), start(product.input), *map(body.pointer, matrix)]
        sizes = f"{outputs}, {product.input.size}, {warps}, {width}"
        call = f"{kind}_product<{sizes}>(warp, {', '.join(arguments)});"
        return self._task(product, body, [call], warps)

    def _word_copy(self, loop: Loop, most_warps: int) -> Task | None:
        """Flags that are only copied move 32 to a thread."""
        store, source = loop.stores[0], loop.stores[0].value
        if len(loop.stores) > 1 or loop.event or source.op != "load" or source.array == store.array:
            return None
        first = _first_word(source.index)
        if not (is_flags(source.array) and _fills_words(store, loop)) or first is None:
            return None
        body = Body(loop, self._names, vectorised=False)
        words = -(-loop.columns // WARP)
        warps = warps_for(words, most_warps)
        target = f"{body.pointer(store.array)}, {_first_word(store.index)}"
        call = (
            f"copy_words<{words}, {warps}>({target}, {body.pointer(source.array)}, {first}, warp);"
        )
        return self._task(loop, body, [call], warps)

    def _loop(self, loop: Loop, events: str | None, most_warps: int) -> Task:
        sharing = Sharing(loop, self._backward, self._in_order)
        body = Body(loop, self._names, vectorised=False)
        walk = Walk(loop, body, events, 1 if sharing.one_warp else most_warps)
        if sharing.only_sums_columns:
            lines = walk.column_sums()
        else:
            # All values come before all stores.
            statements = [self._store(store, loop, body, sharing, walk) for store in loop.stores]
            body.opening[Level.ELEMENT] += statements
            if sharing.serial:
                lines = walk.serial()
            elif loop.starts is not None:
                lines = walk.synapses()
            elif sharing.one_warp or not sharing.is_grid:
                lines = walk.row_by_row(sharing.one_warp)
            else:
                lines = walk.column_by_column(sharing.rows_are_independent)
        lines = [*walk.opening(), *lines]
        return self._task(loop, body, lines, walk.warps, events)

    def _store(self, store: Store, loop: Loop, body: Body, sharing: Sharing, walk: Walk) -> str:
        array, access = store.array, sharing.access[store]
        value = body.value(store.value, array.dtype)
        if access is Access.REGISTER:
            number = self.sums.setdefault((array, store.index.value), len(self.sums))
            return f"at.sums[{number}] += {value};"
        pointer = body.pointer(array)
        if access is Access.FLAGS:
            offset, whole = offset_of(store.index), str(_fills_words(store, loop)).lower()
            assert offset is not None
            place = f"{pointer}, {body.value(offset, DType.INT)} + first"
            return walk.together(array, value, f"store_together<{whole}>({place}, @, lanes);")
        place = f"{pointer}, {body.value(store.index, DType.INT)}"
        if access is Access.WARP_SUM:
            add = f"{'add' if sharing.one_warp else 'add_atomically'}({place}, sum);"
            return walk.together(array, value, f"if (const auto sum = warp_sum(@); !lane()) {add}")
        if access is Access.IN_ORDER:
            return f"add_in_order({place}, {value}, lanes);"
        verb = "add_atomically" if access is Access.ATOMIC else "add" if store.adds else "store"
        return f"{verb}({place}, {value});"


def _first_word(index: Expr) -> int | None:
    """The word at which a run of flags starts, if it is known to start on one."""
    offset = offset_of(index)
    if offset is None or offset.op != "constant" or offset.value % WARP:
        return None
    return offset.value // WARP


def _fills_words(store: Store, loop: Loop) -> bool:
    """Whether a store's flags have their words to themselves."""
    first = _first_word(store.index)
    if first is None or loop.rows > 1 or not is_flags(store.array):
        return False
    return loop.columns % WARP == 0 or first * WARP + loop.columns == len(store.array)
