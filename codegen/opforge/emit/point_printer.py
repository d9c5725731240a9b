"""Prints what one point of a stage runs: its lanes, loads, stores and checks."""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.emit.printer import LOGIC, Code, Printer
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import COLLAPSES, COMBINERS, SPREADS
from opforge.ir.lanes import Varying, is_ramp
from opforge.spec.dtypes import DType

_HOST = ir.Version(ir.VersionKind.SCALAR, (), (), ir.Block())


class PointPrinter(Printer):
    def __init__(self, own: DType | None, target: Target) -> None:
        super().__init__(own, target, Varying())
        self._buffers: dict[ir.Buffer, str] = {}
        self._messages: dict[str, str] = {}
        self._version = _HOST
        self._lane_locals: set[ir.Var] = set()
        self._in_lanes = False

    def type(self, dtype: DType, varies: bool) -> str:
        scalar = super().type(dtype, False)
        return f"Vec<{scalar}, Tile>" if varies else scalar

    def _buffer(self, buffer: ir.Buffer) -> str:
        if buffer not in self._buffers:
            self._buffers[buffer] = self._names.fresh(buffer.name)
        return self._buffers[buffer]

    def _listed(self, values: tuple[ir.Expr, ...]) -> str:
        return ", ".join(self._whole(value, self._varies(value)) for value in values)

    def _point(self, version: ir.Version, block: ir.Block) -> Iterator[str]:
        """The point's indices, and a block that is all of the version's work."""
        self._version, self._varying = version, Varying(version.vectors)
        self._on_host, used = False, ir.free_variables(block)
        for axis, index in enumerate(version.indices):
            if index in used:
                yield f"const {self._declaration(index)} = point[{axis}];"
        yield from self._statements(block)
        self._version, self._on_host = _HOST, True

    def _for_each_lane(self, loop: ir.ForEachLane) -> Iterator[str]:
        lets = [s for s in loop.body.statements if isinstance(s, ir.Let)]
        names = {let.var: self.name(let.var) for let in lets}
        yield from (f"{self._declaration(var)};" for var in loop.results)
        yield "OF_EACH_LANE {"
        self._lane_locals = names.keys() - loop.results
        for let in lets:
            local = f"const {self.type(let.var.type, False)} {names[let.var]}"
            is_result = let.var in loop.results
            place = f"{names[let.var]}.lanes[lane]" if is_result else local
            yield f"{place} = {self._expr(let.value).text};"
        self._lane_locals = set()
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
            case ir.Store():
                yield self._store(statement)
            case ir.ForEachLane():
                yield from self._for_each_lane(statement)
            case ir.LookAhead():
                yield self._look_ahead(statement)
            case ir.Prefetch():
                yield self._prefetch(statement)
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
        is_inner = self._version.kind is ir.VersionKind.ROWS
        bounds = self._listed((loop.start, loop.stop)) if is_inner else ""
        vectors = f"point.lanes({bounds})"
        if loop.specialization is ir.Specialization.BROAD:
            each = "template each</*kMayBeBroad=*/true>"
            yield f"{vectors}.{each}(is_dense, [&](const auto lanes) {{"
            yield "using Tile = typename decltype(lanes)::Tile;"
        elif loop.specialization is ir.Specialization.DENSE:
            yield f"{vectors}.each(is_dense, [&](const auto lanes) {{"
        else:
            yield f"for (const auto lanes : {vectors}) {{"
        yield f"const {self._declaration(loop.index)} = lanes.first;"

    def _for_footer(self, loop: ir.For) -> str:
        return "}" if loop.specialization is ir.Specialization.NONE else "});"

    def _subscripts(self, subscripts: tuple[ir.Expr, ...]) -> list[str]:
        return [
            self._expr(at).text if is_ramp(at) else self._listed((at,))
            for at in subscripts
        ]

    def _look_ahead(self, ahead: ir.LookAhead) -> str:
        given = [self._buffer(ahead.buffer), *self._subscripts(ahead.subscripts)]
        guess = f"of::later({', '.join(given)})"
        if ahead.ownership:
            guess = f"of::if_own({guess}, {self._listed(ahead.ownership)})"
        return f"const int64_t {self.name(ahead.var)} = {guess};"

    def _prefetch(self, prefetch: ir.Prefetch) -> str:
        row, subscripts = f"{self.name(prefetch.index)} + 1", prefetch.subscripts
        spelt = zip(subscripts, self._subscripts(subscripts), strict=True)
        given = ", ".join(row if at is prefetch.index else text for at, text in spelt)
        call = f"of::prefetch({self._buffer(prefetch.buffer)}, lanes, {given});"
        return f"if ({row} < {self._listed((prefetch.stop,))}) {call}"

    def _view(self, buffer: ir.Buffer, moved: ir.Expr) -> str:
        name = self._buffer(buffer)
        return f"of::bits({name})" if moved in self._version.raw else name

    def _load(self, load: ir.Load) -> str:
        buffer = self._view(load.buffer, load.var)
        subscripts = self._subscripts(load.subscripts)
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
        subscripts = self._subscripts(store.subscripts)
        value = self._whole(store.value, self._in_lanes)
        where = self._listed((store.where,))
        if store.is_watched:
            lanes = f", lanes, {where}" if self._in_lanes else ""
            value = f"chain.watch({value}{lanes})"
        if store.is_atomic:
            buffer = f"of::atomic({buffer}, {combiner(store)})"
        if self._in_lanes:
            given = ", ".join([buffer, "lanes", where, value, *subscripts])
            return f"of::store({given});"
        test = "" if build.known(store.where) else f"if ({where}) "
        if self._version.kind is ir.VersionKind.BINNED:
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
            return Code(self.name(expr) + "[lane]" * (expr not in self._lane_locals))
        return super()._expr(expr)

    def _call(self, call: ir.Call) -> Code:
        builtin = call.builtin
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
            # The C library rounds otherwise, and every version must give one value.
            return Code(f"{self._applied(call, varies=True).text}[0]")
        return super()._call(call)


def combiner(store: ir.Store) -> str:
    assert store.combine
    return f"of::{COMBINERS[store.combine]}()"
