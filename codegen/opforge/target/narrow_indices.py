"""Does index arithmetic in 32 bits, under a bound that the launcher checks first.

Loop indices, positions from tables and the host's integers are narrow, and so is simple
arithmetic on them. Each such value is at most a polynomial in the host's integers.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.polynomials import Monomial, Polynomial
from opforge.ir import builtins, trip_counts
from opforge.ir.intrinsics import CHUNK_START, INDICES, RAMP, REST, TIMES
from opforge.spec.dtypes import DType

# The launcher takes no larger bound. It is kNarrowLimit in runtime/core/views.h.
_LIMIT = 2**30

# The result of one of these is no larger than the sum of its first two operands.
_SUMMED = {
    *(builtins.ADD, builtins.SUBTRACT, builtins.MIN, builtins.MAX, builtins.MODULO),
    trip_counts.TRIP_COUNT,
}
# And that of one of these is no larger than the first.
_SHRINKING = {
    *(builtins.NEGATE, builtins.ABS, builtins.FLOOR_DIVIDE, builtins.SHIFT_RIGHT),
    *(INDICES, TIMES, REST),
}


def bound_indices(stage: ir.Stage) -> list[ir.Statement]:
    """Gives a stage's schedule the bound that its launcher checks."""
    assert stage.schedule
    host = ir.Builder(binds_reads=True)
    extents = tuple(
        host.bind(r.stop, f"{r.index.name}_extent") for r in ir.ranges(stage)
    )
    bound = _Narrowing(replace(stage, extents=extents)).terms()
    schedule = replace(stage.schedule, index_bound=tuple(bound))
    return [*host.statements, replace(stage, extents=extents, schedule=schedule)]


def narrow_indices(version: ir.Version) -> ir.Version:
    axes = ir.ranges(ir.Stage(version.indices, version.extents, version.body))
    outer = [each for axis, each in enumerate(axes) if axis != version.axis]
    narrowing = _Narrowing(ir.Stage.over(outer, version.body))
    prologue, body = narrowing.apply(version.body)
    indices = tuple(map(narrowing.twin, version.indices))
    return replace(version, prologue=prologue, indices=indices, body=body)


class _Narrowing:
    """Which values of a stage are narrow, and how large they can be."""

    def __init__(self, stage: ir.Stage) -> None:
        self._inner = ir.definitions(stage)
        self._hosts: dict[ir.Expr, int] = {}
        self._bounds: dict[ir.Expr, Polynomial | None] = {}
        self._twins: dict[ir.Var, ir.Var] = {}
        self._visit(stage)

    def terms(self) -> list[ir.Expr]:
        """Host values whose magnitudes add up to a bound on every narrow value.

        A product's factors are terms too, so that one which has wrapped cannot pass.
        """
        largest: dict[Monomial, int] = {}
        for bound in filter(None, self._bounds.values()):
            for monomial, coefficient in bound.terms:
                largest[monomial] = max(coefficient, largest.get(monomial, 0))
                largest.update({(atom,): largest.get((atom,), 1) for atom in monomial})
        hosts = list(self._hosts)
        found: list[ir.Expr] = []
        for monomial, coefficient in largest.items():
            plain = ir.product(hosts[atom] for atom in monomial)
            if monomial:
                found.append(plain)
            if scale := min(coefficient - bool(monomial), _LIMIT):
                found.append(ir.integer(scale) * plain)
        return found

    def twin(self, var: ir.Var, suffix: str = "") -> ir.Var:
        return self._twins.setdefault(var, ir.Var(var.name + suffix, DType.i32))

    def _visit(self, statement: ir.Statement) -> None:
        is_stage, blocks = isinstance(statement, ir.Stage), ir.blocks(statement)
        for loop in ir.ranges(statement):
            start, stop = self._bound(loop.start), self._bound(loop.stop)
            stop = stop or (self._host(loop.stop) if is_stage else None)
            self._bounds[loop.index] = start and stop and start + stop + 1
        if isinstance(statement, ir.For) and (index := self._bounds[statement.index]):
            for var in statement.carried:  # A search remembers one of the indices.
                first, later = ir.incoming(statement, var)
                is_choice = isinstance(later, ir.Select)
                if is_choice and ir.operands(later)[1:] == (statement.index, var):
                    self._bounds[var] = (a := self._bound(first)) and a + index
        for inner in (inner for block in blocks for inner in block.statements):
            self._visit(inner)
        own = () if is_stage else ir.expressions(statement)
        for expr in ir.subexpressions(*own, *(y for b in blocks for y in b.yields)):
            self._bound(expr)
        match statement:
            case ir.Let(var, value):
                self._bounds[var] = self._bound(value)
            case ir.Load(var, buffer) if buffer.limit:
                self._bounds[var] = self._host(buffer.limit)
            case ir.If():
                for var in statement.results:
                    a, b = map(self._bound, ir.incoming(statement, var))
                    self._bounds[var] = a and b and a + b

    def _host(self, value: ir.Expr) -> Polynomial:
        return Polynomial.atom(self._hosts.setdefault(value, len(self._hosts)))

    def _bound(self, expr: ir.Expr) -> Polynomial | None:
        if expr.type is DType.i64 and expr not in self._bounds:
            self._bounds[expr] = self._derived(expr)
        return self._bounds.get(expr)

    def _derived(self, expr: ir.Expr) -> Polynomial | None:
        found = [self._bound(operand) for operand in ir.operands(expr)]
        match expr, found:
            case ir.Const(int(value)), _ if abs(value) < _LIMIT >> 2:
                return Polynomial.number(abs(value))
            case ir.Undefined(), _:
                return Polynomial()
            case ir.Var() as var, _ if var not in self._inner:
                return self._host(var)
            case ir.Select(), [_, a, b]:
                return a and b and a + b
        if not isinstance(expr, ir.Call) or None in found:
            return None
        a, *others = filter(None, found)
        match expr:
            case ir.Call(builtins.AND, (_, ir.Const(int(mask)))) if mask >= 0:
                return others[0]
            case ir.Call(builtin) if builtin is CHUNK_START:
                return others[1]
            case ir.Call(builtins.MULTIPLY):
                return product if (product := a * others[0]).degree <= 2 else None
            case ir.Call(builtin) if builtin in _SUMMED:
                return a + others[0]
        return a if expr.builtin in _SHRINKING else None

    def apply(self, body: ir.Block) -> tuple[ir.Block, ir.Block]:
        """What the host runs to make its narrow copies, and the body that uses them."""
        body = self._block(body)
        hosts = {new: var for var, new in self._twins.items() if var not in self._inner}

        def tidied(expr: ir.Expr) -> ir.Expr:
            """What is wanted wide, and was so to begin with, needs no round trip."""
            match expr:
                case ir.Cast(ir.Var() as new, DType.i64) if new in hosts:
                    return hosts[new]
                case ir.Cast(operand, DType.i64):
                    return ir.cast(tidied(operand), DType.i64)
            return ir.map_operands(expr, tidied)

        copies = (ir.Let(new, ir.Cast(var, DType.i32)) for new, var in hosts.items())
        return ir.Block.of(*copies), ir.map_expressions(body, tidied)

    def _block(self, block: ir.Block) -> ir.Block:
        statements = map(self._statement, block.statements)
        return ir.Block.of(*statements, yields=map(self._expr, block.yields))

    def _statement(self, statement: ir.Statement) -> ir.Statement:
        new = ir.map_statement(statement, self._expr, self._block)
        match new:
            case ir.Let(var, value):
                new = ir.Let(var, self._given(var, value))
            case ir.Load(subscripts=at) | ir.Store(subscripts=at):
                new = replace(new, subscripts=tuple(map(_unwidened, at)))
            case ir.Check(values=values):
                new = replace(new, values=tuple(map(_unwidened, values)))
            case ir.For(index, start, stop, body, _, own) if self._is_narrow(index):
                body = replace(body, yields=tuple(map(self._given, own, body.yields)))
                new = replace(new, initial=tuple(map(self._given, own, new.initial)))
                start, stop = _unwidened(start), _unwidened(stop)
                new = replace(new, start=start, stop=stop, body=body)
            case ir.If(condition, then, otherwise, results):
                a, b = (
                    replace(side, yields=tuple(map(self._given, results, side.yields)))
                    for side in (then, otherwise)
                )
                new = ir.If(condition, a, b, results)
        return ir.map_definitions(
            new, lambda v: self.twin(v) if self._is_narrow(v) else v
        )

    def _given(self, var: ir.Var, value: ir.Expr) -> ir.Expr:
        return _unwidened(value) if self._is_narrow(var) else value

    def _is_narrow(self, expr: ir.Expr) -> bool:
        return self._bounds.get(expr) is not None

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        """The same value. A narrow one is a cast of its 32-bit copy."""
        if self._is_narrow(expr):
            return ir.Cast(self._narrowed(expr), DType.i64)
        if all(map(self._is_narrow, ir.operands(expr))):
            match expr:
                case ir.Cast(operand, to):
                    return ir.cast(self._narrowed(operand), to)
                case ir.Call(builtin) if builtin.is_predicate or builtin is RAMP:
                    return ir.map_operands(expr, self._narrowed)
        return ir.map_operands(expr, self._expr)

    def _narrowed(self, expr: ir.Expr) -> ir.Expr:
        match expr:
            case _ if expr.type is not DType.i64:
                return self._expr(expr)
            case ir.Var():
                return self.twin(expr, "" if expr in self._inner else "_i32")
            case ir.Const(value):
                return ir.constant(value, DType.i32)
            case ir.Undefined():
                return ir.Undefined(DType.i32)
            case ir.Call(trip_counts.TRIP_COUNT, bounds):
                return trip_counts.unguarded(*map(self._narrowed, bounds))
        return ir.map_operands(expr, self._narrowed)


def _unwidened(expr: ir.Expr) -> ir.Expr:
    match expr:
        case ir.Cast(narrow, DType.i64) if narrow.type is DType.i32:
            return narrow
    return expr
