"""Prints what one point of a stage runs: its lanes, loads, stores and checks."""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.analysis.uniformity import Uniformity
from opforge.emit.printer import LOGIC, Code, Printer
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import COLLAPSES, COMBINERS, SPREADS
from opforge.pipeline import Launches
from opforge.spec.dtypes import DType
from opforge.target.cpu_streams import Streams
from opforge.target.ramps import is_ramp
from opforge.target.register_pressure import Bunch, bunched
from opforge.target.speculation import is_guarded
from opforge.target.vectorize import Form


class PointPrinter(Printer):
    def __init__(self, own: DType | None, target: Target, launches: Launches) -> None:
        super().__init__(own, target, Uniformity(ir.Block(), ()))
        self._launches = launches
        self._buffers: dict[ir.Buffer, str] = {}
        self._messages: dict[str, str] = {}
        self._form: Form | None = None
        self._streams = Streams()
        self._upcoming: dict[ir.Load, ir.For] = {}
        self._of_lane: set[ir.Var] = set()
        self._later: dict[ir.Var, str] = {}
        self._in_lanes = self._is_binning = self._speculates = False

    def type(self, dtype: DType, varies: bool) -> str:
        scalar = super().type(dtype, False)
        return f"Vec<{scalar}, Tile>" if varies else scalar

    def _buffer(self, buffer: ir.Buffer) -> str:
        if buffer not in self._buffers:
            self._buffers[buffer] = self._names.fresh(buffer.name)
        return self._buffers[buffer]

    def _listed(self, values: tuple[ir.Expr, ...]) -> str:
        return ", ".join(self._whole(value, self._varies(value)) for value in values)

    def _body(self, form: Form) -> Iterator[str]:
        self._on_host, self._uniformity, self._form = False, form.uniformity, form
        used = ir.free_variables(form.body)
        for axis, index in enumerate(form.indices):
            if index in used:
                yield f"const {self._declaration(index)} = point[{axis}];"
        yield from self._statements(form.body)
        self._on_host = True

    def _statements(self, block: ir.Block) -> Iterator[str]:
        form = self._form if self._in_cuda_kernel else None
        for each in bunched(form, block) if form else block.statements:
            yield from (
                self._bunch(each) if isinstance(each, Bunch) else self._statement(each)
            )

    def _bunch(self, bunch: Bunch) -> Iterator[str]:
        names = {let.var: self.name(let.var) for let in bunch.lets}
        yield from (f"{self._declaration(var)};" for var in names if var in bunch.kept)
        yield "OF_EACH_LANE {"
        self._of_lane = names.keys() - bunch.kept
        for let in bunch.lets:
            own = f"const {self.type(let.var.type, False)} {names[let.var]}"
            place = f"{names[let.var]}.lanes[lane]" if let.var in bunch.kept else own
            yield f"{place} = {self._expr(let.value).text};"
        self._of_lane = set()
        yield "}"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Check(condition, message, values):
                holds = self._whole(
                    condition, any(map(self._varies, (condition, *values)))
                )
                given = [holds, self._messages[message], self._listed(values)]
                yield f"point.require({', '.join(filter(None, given))});"
            case ir.Load():
                yield self._load(statement)
                if statement.var in self._streams.keys.values():
                    yield self._look_ahead(statement)
                if statement in self._upcoming:
                    yield self._prefetch(statement, self._upcoming[statement])
            case ir.Store():
                yield self._store(statement)
            case _:
                yield from super()._statement(statement)

    def _for(self, loop: ir.For) -> Iterator[str]:
        outer = self._in_lanes
        self._in_lanes |= loop.order is ir.Order.LANES
        yield from super()._for(loop)
        self._in_lanes = outer

    def _for_header(self, loop: ir.For) -> Iterator[str]:
        if loop.order is not ir.Order.LANES:
            yield from super()._for_header(loop)
            return
        is_inner = self._form is not None and self._form.axis is None
        bounds = self._listed((loop.start, loop.stop)) if is_inner else ""
        passes = f"point.lanes({bounds})"
        if loop in self._streams.broad:
            each = "template each</*kMayBeBroad=*/true>"
            yield f"{passes}.{each}(is_dense, [&](const auto lanes) {{"
            yield "using Tile = typename decltype(lanes)::Tile;"
        elif loop in self._streams.loops:
            yield f"{passes}.each(is_dense, [&](const auto lanes) {{"
        else:
            yield f"for (const auto lanes : {passes}) {{"
        yield f"const {self._declaration(loop.index)} = lanes.first;"

    def _for_footer(self, loop: ir.For) -> str:
        return "});" if loop in self._streams.loops else "}"

    def _subscripts(self, access: ir.Access) -> list[str]:
        dense = self._streams.dense.get(access)

        def spelt(axis: int, at: ir.Expr) -> str:
            if axis == dense:
                return f"of::dense({self._expr(ir.operands(at)[0]).text})"
            if is_ramp(at):
                return self._expr(at).text
            text = self._whole(at, self._varies(at))
            if dense is not None and at in self._streams.keys:
                return f"of::key({text}, {self._later[self._streams.keys[at]]})"
            if axis == self._streams.cursors.get(access):
                return f"of::cursor({text})"
            return text

        return [spelt(*each) for each in enumerate(access.subscripts)]

    def _look_ahead(self, load: ir.Load) -> str:
        name = self._later[load.var] = self._names.fresh(f"later_{load.buffer.name}")
        given = ", ".join([self._buffer(load.buffer), *self._subscripts(load)])
        guess = f"of::later({given})"
        if threads := self._streams.threads.get(load.var):
            guess = f"of::if_own({guess}, {self._listed((load.var, threads))})"
        return f"const int64_t {name} = {guess};"

    def _prefetch(self, load: ir.Load, loop: ir.For) -> str:
        row = f"{self.name(loop.index)} + 1"
        spelt = zip(load.subscripts, self._subscripts(load), strict=True)
        cell = ", ".join(row if at is loop.index else text for at, text in spelt)
        call = f"of::prefetch({self._buffer(load.buffer)}, lanes, {cell});"
        return f"if ({row} < {self._listed((loop.stop,))}) {call}"

    def _view(self, buffer: ir.Buffer, moved: ir.Expr) -> str:
        """On CUDA a load keeps its bits anyway."""
        is_copy = self._form is not None and moved in self._form.copied
        if is_copy and self._target is Target.SIMD and not self._launches.widened:
            return f"of::bits({self._buffer(buffer)})"
        return self._buffer(buffer)

    def _load(self, load: ir.Load) -> str:
        buffer, subscripts = self._view(load.buffer, load.var), self._subscripts(load)
        if self._varies(load.var):
            given = ", ".join(["lanes", self._listed((load.where,)), *subscripts])
            value = f"of::load({buffer}, {given})"
            if load.var.type is DType.i64 and isinstance(load.buffer.element, str):
                value = f"of::widened({value})"  # See lower/index_widths.py.
            return f"const auto {self.name(load.var)} = {value};"
        value = f"{buffer}.get({', '.join(subscripts)})"
        if not build.known(load.where):
            value = f"{self._expr(load.where).within(LOGIC)} ? {value} : 0"
        return f"const {self._declaration(load.var)} = {value};"

    def _store(self, store: ir.Store) -> str:
        buffer = self._view(store.buffer, store.value)
        subscripts = self._subscripts(store)
        value = self._whole(store.value, self._in_lanes)
        where = self._listed((store.where,))
        if self._speculates and store.value.type.is_float:
            lanes = f", lanes, {where}" if self._in_lanes else ""
            value = f"chain.watch({value}{lanes})"
        if store.is_atomic:
            buffer = f"of::atomic({buffer}, {combiner(store)})"
        if self._in_lanes:
            given = ", ".join([buffer, "lanes", where, value, *subscripts])
            return f"of::store({given});"
        test = "" if build.known(store.where) else f"if ({where}) "
        if self._is_binning:
            return f"{test}term = {{int({subscripts[0]}), {value}}};"
        return f"{test}{buffer}.set({', '.join([value, *subscripts])});"

    def _whole(self, expr: ir.Expr, varies: bool) -> str:
        """A CUDA thread's lanes are an array, and an expression is for one of them."""
        if not varies or self._target is not Target.CUDA:
            return super()._whole(expr, varies)
        if isinstance(expr, ir.Var) and self._varies(expr):
            return self.name(expr)
        return f"OF_LANES({self.type(expr.type, False)}, {self._expr(expr).text})"

    def _expr(self, expr: ir.Expr) -> Code:
        if isinstance(expr, ir.Var) and self._in_cuda_kernel and self._varies(expr):
            return Code(self.name(expr) + "[lane]" * (expr not in self._of_lane))
        return super()._expr(expr)

    def _call(self, call: ir.Call) -> Code:
        builtin = call.builtin
        if self._speculates and is_guarded(call):
            operands = ", ".join(self._expr(each).text for each in call.operands)
            return Code(f"chain.{builtin.name}({operands})")
        if builtin in COLLAPSES:
            spelling = builtin.spellings[self._target].of(call.type)
            return Code(spelling.format(self._whole(call.operands[0], varies=True)))
        is_maths = builtin.domain is builtins.Domain.FLOATS or builtin is builtins.POWER
        if self._on_host or self._target is Target.CUDA or builtin in SPREADS:
            return super()._call(call)
        if (
            is_maths
            and call.type.is_float
            and builtin.cost >= 30
            and not self._varies(call)
        ):
            # The C library rounds otherwise, and a value must not depend on the form.
            return Code(f"{self._applied(call, varies=True).text}[0]")
        return super()._call(call)


def combiner(store: ir.Store) -> str:
    assert store.combine
    return f"of::{COMBINERS[store.combine]}()"
