"""Write each loop of a kernel as CUDA statements for some of a block's warps."""

from dataclasses import replace

from brainlearn.backends.cuda.sharing import WARP, Access, Sharing, Task, warps_for
from brainlearn.backends.cuda.walks import Walk, flags_of
from brainlearn.backends.kernels import Body, Level, Names, comment_on, is_flags, storage_type
from brainlearn.ir import TRUE, Array, DType, Expr, Footprint, Store, loads, offset_of
from brainlearn.lowering import Loop, LoopOrProduct, Product, Span

_LIST_ALIGNMENT = 16


class TaskWriter:
    """Gathers what the tasks need besides their arrays: ``sums``, and ``lists``.

    The latter has the bytes of each declaration of a list of events, or of a mailbox.
    """

    def __init__(self, names: Names, in_crew: bool) -> None:
        self._names, self._in_order, self._in_crew = names, names.in_order, in_crew
        self._widest_read = 4 if names.real == "float" else 2
        self.lists: dict[str, int] = {}
        self.sums: dict[tuple[Array, int], int] = {}

    def _declared(self, kind: str, size: int) -> str:
        name = f"list_{len(self.lists)}"
        self.lists[f"{kind} {name}"] = -(-size // _LIST_ALIGNMENT) * _LIST_ALIGNMENT
        return name

    def tasks(self, loop: LoopOrProduct, most_warps: int) -> list[Task]:
        if isinstance(loop, Product):
            return [self._product(loop, most_warps)]
        if copy := self._word_copy(loop, most_warps):
            return [copy]
        sharing = Sharing(loop, self._names.backward, self._in_order, self._in_crew)
        has_rows = loop.event is not None and (loop.rows > 1 or loop.starts is not None)
        if not has_rows or sharing.needs_no_list:
            return self._loop(loop, sharing, None, most_warps)
        name = self._declared(f"EventList<{loop.rows}>", 4 * (loop.rows + 1))
        body = Body(Loop(loop.action, TRUE, (), 1), self._names, vectorised=False)
        call = f"at.lists().{name}.fill({flags_of(loop, body)});"
        fill = [*body.opening[Level.TICK], *body.opening[Level.TRIAL], call]
        assert loop.event is not None
        listing = Task("list the events", fill, 1, Footprint.of([loop.event.array], [name]))
        return [listing, *self._loop(loop, sharing, name, most_warps)]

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

    def _loop(self, loop: Loop, sharing: Sharing, events: str | None, most: int) -> list[Task]:
        body = Body(loop, self._names, vectorised=False)
        walk = Walk(loop, body, events, 1 if sharing.one_warp else most)
        posts, mailboxes = self._posts(loop, sharing, body)
        if sharing.only_sums_columns:
            lines = walk.column_sums()
        elif sharing.only_sums_rows and not sharing.needs_no_list:
            lines = walk.row_sums()
        else:
            # All values come before all stores.
            statements = [
                posts.get(x) or self._store(x, loop, body, sharing, walk) for x in loop.stores
            ]
            body.opening[Level.ELEMENT] += statements
            if sharing.serial:
                lines = walk.serial()
            elif sharing.needs_no_list:
                lines = walk.own_rows()
            elif loop.starts is not None:
                lines = walk.synapses()
            elif sharing.one_warp or not sharing.is_grid:
                lines = walk.row_by_row(sharing.one_warp)
            else:
                lines = walk.column_by_column(sharing.rows_are_independent)
        opening = [] if sharing.needs_no_list else walk.opening()
        task = self._task(loop, body, [*opening, *lines], walk.warps, events)
        if not mailboxes:
            return [task]
        # Posting leaves the targets alone, so that several pathways can do it at once.
        unread = mailboxes.keys() - {each.array for each in loads(x.value for x in loop.stores)}
        reads, writes = task.footprint.reads - unread, task.footprint.writes - mailboxes.keys()
        posting = replace(task, footprint=Footprint.of(reads, [*writes, *mailboxes.values()]))
        return [posting, *(self._delivery(*each, most) for each in mailboxes.items())]

    def _posts(
        self, loop: Loop, sharing: Sharing, body: Body
    ) -> tuple[dict[Store, str], dict[Array, str]]:
        """The statements that post, and the name of each array's mailbox."""
        posted = [store for store in loop.stores if sharing.access[store] is Access.POSTED]
        statements, mailboxes = {}, {}
        cell = f"(row * {loop.columns} + element)" if sharing.is_grid else "element"
        cells = loop.columns * (loop.rows if sharing.is_grid else 1)
        for array in dict.fromkeys(store.array for store in posted):
            own = [store for store in posted if store.array is array]
            terms, letter = len(own) * cells, 2 * self._names.bytes_of(array, 1)
            kind = f"Mailbox<{storage_type(array)}, {len(array)}, {terms}>"
            name = mailboxes[array] = self._declared(kind, letter * (terms + 1) + 4 * len(array))
            for number, store in enumerate(own, 1):
                term = (
                    f"{body.value(store.index, DType.INT)}, {body.value(store.value, array.dtype)}"
                )
                statements[store] = (
                    f"at.lists().{name}.post({term}, {len(own)} * {cell} + {number});"
                )
        return statements, mailboxes

    def _delivery(self, array: Array, mailbox: str, most_warps: int) -> Task:
        warps = warps_for(len(array), most_warps)
        call = f"at.lists().{mailbox}.deliver<{warps}>({self._names.pointer(array)}, warp);"
        return Task("add what was posted", [call], warps, Footprint.of(writes=[array, mailbox]))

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
            return walk.together(
                array, value, f"if (const auto sum = warp_sum(@); sum && !lane()) {add}"
            )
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
