"""Prints what one point of a stage runs: its lanes, loads, stores and checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opforge import ir
from opforge.emit import cpp
from opforge.emit.generics import FunctionTemplate
from opforge.emit.printer import ATOM, LOGIC, Code, Printer
from opforge.ir import builtins
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import COLLAPSES, COMBINERS, SCAN_WAYS
from opforge.ir.lanes import Varying, is_ramp, is_vector_loop
from opforge.ir.philox import PHILOX
from opforge.spec.dtypes import DType


class PointPrinter(Printer):
    _version: ir.Version

    def __init__(self, template: FunctionTemplate[Any], target: Target) -> None:
        super().__init__(template, target, Varying())
        self._messages: dict[str, str] = {}
        self._lane_locals: set[ir.Var] = set()
        self._direction = ""
        self._in_lanes = False

    def _vector(self, scalar: str) -> str:
        return f"Vec<{scalar}, Tile>"

    def _point(self, version: ir.Version, block: ir.Block) -> Iterator[str]:
        """The point's indices, and a block that is all of the version's work."""
        self._version, self._varying = version, Varying(version.vectors)
        self._on_host, used = False, ir.free_variables(block)
        for axis, index in enumerate(version.indices):
            if index in used:
                # A GPU numbers the tiles, and a CPU's walk takes long steps.
                is_scaled = axis == version.jammed_axis and self._target is Target.CUDA
                scale = f" * {version.jammed_points}" * is_scaled
                yield f"const {self._declaration(index)} = point[{axis}]{scale};"
        yield from self._statements(block)
        self._on_host = True

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Check(holds, message, values) if not self._on_host:
                test = self._whole(holds, any(map(self._varies, (holds, *values))))
                given = test, self._messages[message], *self._wholes(*values)
                yield f"point.require({cpp.arguments(*given)});"
            case ir.Load():
                yield self._load(statement)
            case ir.Store():
                yield self._store(statement)
            case ir.Prefix(var, first, way, identity, term, scale, resets):
                parts = (term, scale, resets)
                update = (self._whole(x, True) if x else "of::Absent()" for x in parts)
                start = f"of::{SCAN_WAYS[way]}()", *self._wholes(identity, first)
                prefix = f"of::prefix<{self._direction}>"
                value = cpp.call(prefix, "point", "lanes", *start, *update)
                yield f"const {self._declaration(var)} = {value};"
            case ir.Relay():
                yield from self._relay(statement)
            case ir.Barrier():
                yield "point.barrier();"
            case ir.ForEachLane():
                yield from self._for_each_lane(statement)
            case ir.LookAhead(var, buffer, subscripts, ownership):
                guess = cpp.call("of::later", self._name(buffer), *self._at(subscripts))
                if ownership:
                    guess = cpp.call("of::if_own", guess, *self._wholes(*ownership))
                yield f"const {self._declaration(var)} = {guess};"
            case ir.Prefetch(buffer, subscripts, index, stop):
                row = f"{self._name(index)} + 1" if index else ""
                at = (row if s is index else self._at((s,))[0] for s in subscripts)
                request = cpp.call("of::prefetch", self._name(buffer), "lanes", *at)
                test = f"if ({row} < {self._expr(stop).within(ATOM)}) " * bool(index)
                yield f"{test}{request};"
            case _:
                yield from super()._statement(statement)

    def _for(self, loop: ir.For) -> Iterator[str]:
        if not is_vector_loop(loop):
            yield from super()._for(loop)
            return
        is_inner = self._version.kind is ir.VersionKind.ROWS
        bounds = self._wholes(loop.start, loop.stop) if is_inner else ()
        vectors = cpp.call("point.lanes", *bounds)
        if loop.sweep:
            self._direction = f"/*kDescends=*/{cpp.literal(loop.sweep < 0)}"
            vectors = cpp.call(f"of::sweep<{self._direction}, Tile>", "point", *bounds)
        if loop.specialization is ir.Specialization.BROAD:
            each = "template each</*kMayBeBroad=*/true>"
            yield f"{vectors}.{each}(is_dense, [&](const auto lanes) {{"
            yield "using Tile = typename decltype(lanes)::Tile;"
        elif loop.specialization is ir.Specialization.DENSE:
            yield f"{vectors}.each(is_dense, [&](const auto lanes) {{"
        elif loop.specialization is ir.Specialization.UNROLLED:
            yield f"of::each_slot({vectors}, [&](const auto lanes) {{"
        else:
            yield f"for (const auto lanes : {vectors}) {{"
        yield f"const {self._declaration(loop.index)} = lanes.first;"
        outer, self._in_lanes = self._in_lanes, True
        yield from self._iteration(loop)
        self._in_lanes = outer
        yield "}" if loop.specialization is ir.Specialization.NONE else "});"

    def _relay(self, relay: ir.Relay) -> Iterator[str]:
        yield from (f"{self._declaration(var)};" for var in relay.results)
        lets, scalar = ir.find(ir.Let, *relay.body.statements), self._template.type
        self._lane_locals = {let.var for let in lets}
        with self._scope():
            nexts = {v: self._names.fresh(f"next_{v.name}") for v in relay.results}
            step = ", ".join(["int lane", *(f"{scalar(v)}& {nexts[v]}" for v in nexts)])
            yield f"of::relay<{self._direction}>(point, lanes, [&]({step}) {{"
            for let in lets:
                value = self._expr(let.value).text
                yield f"const {scalar(let.var)} {self._name(let.var)} = {value};"
            for name, new in zip(nexts.values(), relay.body.yields, strict=True):
                yield f"{name} = {self._expr(new).text};"
        self._lane_locals = set()
        pairs = zip(map(self._name, nexts), self._wholes(*relay.first), strict=True)
        yield f"}}, {', '.join(cpp.call('of::relayed', *pair) for pair in pairs)});"

    def _for_each_lane(self, loop: ir.ForEachLane) -> Iterator[str]:
        yield from (f"{self._declaration(var)};" for var in loop.results)
        yield "OF_EACH_LANE {"
        lets = ir.find(ir.Let, *loop.body.statements)
        self._lane_locals = {let.var for let in lets} - set(loop.results)
        with self._scope():
            for let in lets:
                name, value = self._name(let.var), self._expr(let.value).text
                if let.var in loop.results:
                    yield f"{name}.lanes[lane] = {value};"
                else:
                    yield f"const {self._template.type(let.var)} {name} = {value};"
        self._lane_locals = set()
        yield "}"

    def _at(self, subscripts: tuple[ir.Expr, ...]) -> list[str]:
        return [self._whole(s, self._varies(s) and not is_ramp(s)) for s in subscripts]

    def _view(self, buffer: ir.Buffer, moved: ir.Expr) -> str:
        is_raw = not self._on_host and moved in self._version.raw
        return f"of::bits({self._name(buffer)})" if is_raw else self._name(buffer)

    def _load(self, load: ir.Load) -> str:
        var, at = load.var, self._at(load.subscripts)
        view = self._view(load.buffer, var)
        if self._varies(var):
            value = cpp.call("of::load", view, "lanes", *self._wholes(load.where), *at)
            is_wide = set(self._template.types(var)) == {DType.i64}
            if is_wide and isinstance(load.buffer.element, str):
                value = f"of::widened({value})"  # See lower/index_widths.py.
            return f"const auto {self._name(var)} = {value};"
        value = cpp.call(f"{view}.get", *at)
        if self._in_cuda_kernel and self._version.is_tile:
            value = cpp.call("of::get_near", view, *self._wholes(load.where), *at)
        elif not ir.known(load.where):
            value = f"{self._expr(load.where).within(LOGIC)} ? {value} : 0"
        return f"const {self._declaration(var)} = {value};"

    def _store(self, store: ir.Store) -> str:
        view, at = self._view(store.buffer, store.value), self._at(store.subscripts)
        value, [where] = self._whole(store.value, self._in_lanes), self._wholes(
            store.where
        )
        lanes = ("lanes", where) if self._in_lanes else ()
        if store.is_watched:
            value = cpp.call("chain.watch", value, *lanes)
        if store.is_atomic:
            view = f"of::atomic({view}, {combiner(store)})"
        if lanes:
            return cpp.call("of::store", view, *lanes, value, *at) + ";"
        test = "" if ir.known(store.where) else f"if ({where}) "
        if self._version.kind is ir.VersionKind.BINNED:
            return f"{test}term = {{int({at[1]}), {value}}};"
        if self._version.kind is ir.VersionKind.ORDERED:
            address = cpp.call(f"{self._name(store.buffer)}.at", *at)
            return f"{test}term = {cpp.braced(address, value)};"
        return test + cpp.call(f"{view}.set", value, *at) + ";"

    def _whole(self, expr: ir.Expr, varies: bool) -> str:
        """A CUDA thread's lanes are an array, and an expression is for one of them."""
        if not varies or self._target is not Target.CUDA:
            return super()._whole(expr, varies)
        if isinstance(expr, ir.Var) and self._varies(expr):
            return self._name(expr)
        if isinstance(expr, ir.Call) and expr.builtin is PHILOX and self._varies(expr):
            operands = (self._whole(each, varies) for each in expr.operands)
            return cpp.call(f"of::philox_lanes<{self._type(expr)}>", *operands)
        return f"OF_LANES({self._template.type(expr)}, {self._expr(expr).text})"

    def _expr(self, expr: ir.Expr) -> Code:
        if isinstance(expr, ir.Var) and self._in_cuda_kernel and self._varies(expr):
            return Code(self._name(expr) + "[lane]" * (expr not in self._lane_locals))
        return super()._expr(expr)

    def _call(self, call: ir.Call, varies: bool) -> Code:
        builtin = call.builtin
        if builtin in COLLAPSES:
            spelling = builtin.spelling(self._target, call.type)
            return Code(spelling.format(self._whole(call.operands[0], varies=True)))
        is_maths = builtin.domain is builtins.Domain.FLOATS or builtin is builtins.POWER
        is_costly = is_maths and builtin.cost >= 30 and call.type.is_float
        if is_costly and self._target is Target.SIMD and not (varies or self._on_host):
            # The C library rounds otherwise, and every version must give one value.
            return Code(f"{super()._call(call, varies=True).text}[0]")
        return super()._call(call, varies)


def combiner(store: ir.Store) -> str:
    assert store.combine
    return f"of::{COMBINERS[store.combine]}()"
