"""Checkpointing: reverses a long loop a strip at a time, so that its tapes stay small.

    for wave in range(waves):           as many points as the workspace has room for
        grid: run the loop, and keep its state at the start of each strip
        for strip in reversed(range(strips)):
            grid: run the strip from its checkpoint, with tapes
            grid: reverse the strip
            grid: add up the terms that several points have for one gradient

Strips of about sqrt(L) iterations need the least memory. They are longer where the
workspace allows, and a small call has one strip and one wave.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, loads, stored_buffers
from opforge.analysis.loop_nests import is_sequential, perfect_nest
from opforge.ir import builtins
from opforge.ir.intrinsics import WORKSPACE
from opforge.loops.expansion import Slice, at, copy, cut_body
from opforge.loops.materialize import Table
from opforge.opt.anf import plain_name
from opforge.opt.cse import number_values
from opforge.spec.dtypes import DType
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.overwrites import Overwrites
from opforge.transform.autodiff.strip_sums import keep_terms_apart
from opforge.transform.autodiff.tape import Tapes, Window

# The workspace may be this many times as large as the largest tensor.
_BUDGET = 4
# Fewer points at a time would leave most of a vector's lanes idle.
_MIN_POINTS = 16
# A loop that is known to be no longer than this keeps its tapes whole.
_SHORT = 32
# So does one with this many tapes, if each is no larger than one of the tensors.
_FEW_TAPES = 2


def choose_strips(
    code: NormalForm, overwrites: Overwrites, tapes: Mapping[ir.Var, ir.Buffer]
) -> Iterator[tuple[tuple[ir.For, ...], ir.For]]:
    """In each top-level nest, the loop whose tapes are too large."""
    sizes = code.tapes()
    shapes = [set(buffer.shape) for buffer in code.inputs + code.outputs]
    for top in (s for s in code.work.statements if isinstance(s, ir.For)):
        nest = perfect_nest(top) if top.is_grid else ()
        if not all(ir.is_number(n.start, 0) and sizes.trip_count(n) for n in nest):
            continue
        for loop in nest[-1].body.statements if nest else [top]:
            if not isinstance(loop, ir.For) or not is_sequential(loop):
                continue
            state = _state(overwrites, nest, loop)
            reread = (each.var for each in loads(loop) if each.buffer in state)
            own = [tapes[var] for var in (*loop.carried, *reread) if var in tapes]
            is_small = len(own) <= _FEW_TAPES and all(
                any(_fits(tape.shape, shape) for shape in shapes) for tape in own
            )
            match sizes.span(loop, (*nest, loop)):
                case (_, ir.Const(count)) if count <= _SHORT:
                    pass
                case (_, _) if not is_small:
                    yield nest, loop
                    break


def _fits(tape: Sequence[ir.Expr], tensor: set[ir.Expr]) -> bool:
    """Whether a tape has about a tensor's size. `range(1, L)` counts as `L` long."""
    each = [set(ir.variables(size)) for size in tape]
    every = [var for size in each for var in size]
    is_plain = len(set(every)) == len(every) and all(len(size) < 2 for size in each)
    is_wide = any(isinstance(n, ir.Const) and n.value > _FEW_TAPES for n in tape)
    is_wide &= not any(isinstance(n, ir.Const) and n.value > 1 for n in tensor)
    return is_plain and not is_wide and set(every) <= set(ir.variables(*tensor))


def _state(
    overwrites: Overwrites, nest: Sequence[ir.For], loop: ir.For
) -> dict[ir.Buffer, Slice]:
    """The buffers in which a loop overwrites what it has read, such as local arrays."""
    points, written = [each.index for each in nest], stored_buffers(loop)
    reread = (each for each in loads(loop) if each.buffer.root in written)
    roots = {e.buffer.root: None for e in reread if overwrites.clobbering_store(e)}
    return {root: own for root in roots if (own := Slice.of(root, loop, points))}


class Strips:
    """The checkpoints of a loop at the top, or directly in the grids of `nest`."""

    def __init__(
        self, tapes: Tapes, overwrites: Overwrites, nest: Sequence[ir.For], loop: ir.For
    ) -> None:
        span = tapes.span(loop, (*nest, loop))
        assert span
        self.nest, self.loop = tuple(nest), loop
        self.state = _state(overwrites, nest, loop)
        self._origin, self._length = span
        self._is_ragged = not tapes.trip_count(loop)
        self._bits, self._count = ir.index("strip_bits"), ir.index("strips")
        self._turn, self._strip = ir.index("strip_back"), Window.of(loop, "strip")
        self._extents = list(filter(None, map(tapes.trip_count, nest)))
        self._wave = [Window.of(each, "wave") for each in nest]
        windows = zip((*nest, loop), (*self._wave, self._strip), strict=True)
        self.tapes = tapes.within(dict(windows))
        """For the tapes that last for one strip of one wave."""
        self._finals = {
            var: self._table(tapes, f"last_{plain_name(var)}", var.type)
            for var in (loop.carried if nest else ())
        }
        self._entries = {
            root: self._table(tapes, f"{root.name}_on_entry", root.type, *own.shape)
            for root, own in self.state.items()
        }

    def _table(self, tapes: Tapes, name: str, dtype: DType, *sizes: ir.Expr) -> Table:
        """Its first subscripts are left for `at`."""
        return tapes.table(name, dtype, sizes, self.nest)

    def in_first_sweep(self, loop: ir.For) -> list[ir.Statement]:
        """The loop as the forward sweep has it, which keeps only its two ends."""
        finals = (table.store(var) for var, table in self._finals.items())
        return [*self._copy(self._entries, is_saved=True), loop, *finals]

    def final_values(self) -> list[ir.Statement]:
        return [table.load(var) for var, table in self._finals.items()]

    def _copy(
        self, tables: Mapping[ir.Buffer, Table], *slot: ir.Expr, is_saved: bool = False
    ) -> Iterator[ir.Statement]:
        """Restores or saves the state that is in memory."""
        for root, own in self.state.items():

            def move(
                element: list[ir.Var], home: Table, table: Table = tables[root]
            ) -> list[ir.Statement]:
                kept = at(table, *slot, *element)
                return copy(home, kept) if is_saved else copy(kept, home)

            yield from own.each(move)

    def reverse(
        self,
        plain: ir.Block,
        taped: ir.Block,
        backward: Callable[[ir.Range, ir.Let], ir.For],
    ) -> list[ir.Statement]:
        """Given the loop's body without and with tapes, and its reverse."""
        loop, slots, host = self.loop, ir.maximum(self._count, 1), ir.Builder()
        values = [
            self._table(self.tapes, f"{plain_name(v)}_checkpoints", v.type, slots)
            for v in loop.carried
        ]
        arrays = {
            r: self._table(self.tapes, f"{r.name}_checkpoints", r.type, slots, *s.shape)
            for r, s in self.state.items()
        }

        def save(slot: ir.Expr, given: Sequence[ir.Expr]) -> list[ir.Statement]:
            kept = (at(t, slot).store(v) for t, v in zip(values, given, strict=True))
            return [*kept, *self._copy(arrays, slot, is_saved=True)]

        host.statements += self._copy(self._entries)
        slot, position, step = ir.index("strip"), ir.index("position"), self._strip
        running = tuple(replace(var) for var in loop.carried)
        with host.block() as statements:
            statements += save(slot, running)
            start, stop = self._strip_at(host, slot)
            enter = ir.Let(loop.index, self._origin + position)
            body = replace(plain, statements=(enter, *plain.statements))
            run = replace(loop, index=position, start=start, stop=stop, body=body)
            host.emit(replace(run, initial=running))
        each = ir.For(slot, ir.ZERO, slots - 1, ir.Block((*statements,), loop.carried))
        host.emit(replace(each, carried=running, initial=loop.initial))
        host.statements += save(slots - 1, running)

        with host.block() as statements:
            statements += self._place_strip()
            strip = self._count - 1 - self._turn
            start, stop = self._among(host, step.first, step.count)
            saved = tuple(replace(var) for var in loop.carried)
            body = replace(taped, statements=(step.enter(), *taped.statements))
            again = replace(loop, index=step.offset, start=start, stop=stop, body=body)
            rerun = (
                *(at(t, strip).load(v) for t, v in zip(values, saved, strict=True)),
                *self._copy(arrays, strip),
                replace(again, initial=saved),
            )
            statements += ir.when(start < stop if self._is_ragged else ir.TRUE, *rerun)
        inner = backward(ir.Range(step.offset, start, stop), step.enter())
        body = ir.Block.of(*statements, replace(inner, initial=inner.carried))
        body = replace(body, yields=inner.carried)
        outer = ir.For(self._turn, ir.ZERO, self._count, body)
        host.emit(replace(outer, carried=inner.carried, initial=inner.initial))
        return host.statements

    def _strip_at(self, builder: ir.Builder, slot: ir.Var) -> tuple[ir.Expr, ir.Expr]:
        """A point's iterations in a strip, counted from the origin."""
        low, high = self._among(builder, self._origin, self._length)
        first = builder.bind(slot * (ir.ONE << self._bits), "strip_start")
        ends = ir.maximum(first, low), ir.minimum(first + self._strip.room, high)
        start, stop = map(builder.bind, ends, ("start", "stop"))
        return start, stop

    def _place_strip(self) -> list[ir.Let]:
        skipped = (self._count - 1 - self._turn) << self._bits
        return self._strip.place(self._origin, skipped, self._length)

    def _among(
        self, builder: ir.Builder, first: ir.Expr, count: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr]:
        """Which of so many iterations from a first a point has, counted from there."""
        if not self._is_ragged:
            return ir.ZERO, count
        ends = (
            ir.minimum(ir.maximum(end, first), first + count) - first
            for end in (self.loop.start, self.loop.stop)
        )
        start, stop = map(builder.bind, ends, ("start", "stop"))
        return start, stop

    def launches(
        self, body: Sequence[ir.Statement], adjoints: Collection[ir.Buffer]
    ) -> tuple[ir.Statement, ...]:
        """The nest with a reversed body, and the loop over strips outside the grids."""
        host, points = ir.Builder(), [wave.range for wave in self._wave]
        [outer] = (s for s in body if isinstance(s, ir.For) and s.index is self._turn)
        *rerun, inner = outer.body.statements
        assert isinstance(inner, ir.For)
        read = loaded_buffers(*body)
        shared = [buffer for buffer in adjoints if buffer.root not in read]
        windows = self._wave, self._strip, self._is_ragged
        position = body.index(outer)
        (zeros, step, merges), (last_zeros, rest, last_merges) = (
            keep_terms_apart(self.tapes, self.nest, block, shared, *windows)
            for block in (inner.body, ir.Block.of(*body[position + 1 :]))
        )
        work = *zeros, replace(inner, body=step)

        def table(var: ir.Var) -> Table:
            return self._table(self.tapes, f"{plain_name(var)}_between", var.type)

        carried = {var: table(var) for var in outer.carried}
        taken = [own.load(var) for var, own in carried.items()]
        parts = (
            [
                *map(Window.enter, self._wave),
                *body[:position],
                *map(Table.store, carried.values(), outer.initial),
            ],
            rerun,
            [*taken, *work, *map(Table.store, carried.values(), outer.carried)],
            [*taken, *last_zeros, *rest.statements],
        )
        # The parts are numbered as one body, with a mark at the start of each.
        marks = [ir.Check(ir.TRUE, "") for _ in parts]
        marked = (s for mark, p in zip(marks, parts, strict=True) for s in (mark, *p))
        cut: list[list[ir.Statement]] = []
        for each in number_values(ir.Block.of(*marked)).statements:
            if isinstance(each, ir.Check) and not each.message:
                cut.append([])
            else:
                cut[-1].append(each)
        grids = [
            ir.nest(points, *p) for p in cut_body(cut, stored_buffers(*body), table)
        ]
        each_strip = *grids[1], *grids[2], *self._place_strip(), *merges
        host.statements += grids[0]
        host.emit(ir.Range(self._turn, ir.ZERO, self._count).loop(*each_strip))
        host.statements += [*grids[3], *last_merges]
        whole = tuple(host.statements)
        for wave, extent in reversed(list(zip(self._wave, self._extents, strict=True))):
            waves = ir.Range(
                ir.index("wave"), ir.ZERO, ir.ceil_divide(extent, wave.room)
            )
            place = wave.place(ir.ZERO, waves.index * wave.room, extent)
            whole = (waves.loop(*place, *whole),)
        return whole

    def sizes(self, code: NormalForm, work: ir.Block) -> list[ir.Statement]:
        """What the host runs first, given the tables that the finished code needs."""
        host, waves = ir.Builder(), [wave.room for wave in self._wave]
        every = [s.buffer.shape for s in work.statements if isinstance(s, ir.Declare)]

        def total(marker: ir.Var, *ignored: ir.Var) -> ir.Expr:
            """The elements that a point has in the tables with such an axis."""
            own = (shape for shape in every if marker in ir.variables(*shape))
            sizes = (
                ir.product(n for n in shape if set(ir.variables(n)).isdisjoint(ignored))
                for shape in own
            )
            return ir.maximum(sum(sizes, ir.ZERO), 1)

        def real(value: ir.Expr) -> ir.Expr:
            return ir.cast(value, DType.f64)

        length, count = self._length, self._count
        tensors = (ir.product(buffer.shape) for buffer in code.inputs + code.outputs)
        largest = ir.largest(tensors)
        budget = host.bind(ir.Call(WORKSPACE, (largest * _BUDGET,)), "workspace")
        # How a scan is grouped must not depend on the number of points.
        points = ir.maximum(ir.product(self._extents), 1)
        room = length * _BUDGET if self.loop.is_scan else budget // points
        step = real(total(self._strip.room, self._strip.room, *waves))
        state = real(total(count, count, *waves))
        least = ir.call(builtins.SQRT, real(length) * state / step)
        ideal = ir.maximum(ir.maximum(least, real(room) * 0.8 / step), 1)
        bits = ir.cast(ir.call(builtins.FUNCTIONS["log2"], ideal), DType.i64)
        host.emit(ir.Let(self._bits, bits))
        size = ir.ONE << self._bits
        host.emit(ir.Let(self._strip.room, ir.minimum(size, length)))
        host.emit(ir.Let(count, ir.ceil_divide(length, size)))
        if waves:
            left = ir.maximum(budget // total(waves[0], *waves), _MIN_POINTS)
            for var, extent in reversed(list(zip(waves, self._extents, strict=True))):
                left = host.bind(left, "points_at_once")
                host.emit(ir.Let(var, ir.maximum(ir.minimum(left, extent), 1)))
                left //= var
        return host.statements
