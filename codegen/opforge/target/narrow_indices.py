"""Does index arithmetic in 32 bits, under a bound that the launcher checks first.

Loop indices, positions from tables and the host's integers are narrow, and so is simple
arithmetic on them. Each such value is at most a polynomial in the host's integers.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.polynomials import Monomial, Polynomial
from opforge.ir import builtins, trip_counts
from opforge.ir.intrinsics import INDICES, RAMP, REST, TIMES
from opforge.spec.dtypes import DType

# The launcher takes no larger bound. It is kNarrowLimit in runtime/core/views.h.
_LIMIT = 2**30

_ABS = builtins.FUNCTIONS["abs"]
_SUMMED = (builtins.ADD, builtins.SUBTRACT, builtins.MIN, builtins.MAX, builtins.MODULO)
_SHRINKING = (
    builtins.NEGATE,
    builtins.FLOOR_DIVIDE,
    builtins.SHIFT_RIGHT,
    _ABS,
    INDICES,
    TIMES,
    REST,
)


def bound_indices(stage: ir.Stage) -> list[ir.Statement]:
    """Gives a stage's schedule the bound that its launcher checks."""
    assert stage.schedule
    host = ir.Builder(binds_reads=True)
    extents = tuple(host.bind(extent, "extent") for extent in stage.extents)
    bound = _Narrowing(replace(stage, extents=extents)).terms()
    schedule = replace(stage.schedule, index_bound=tuple(bound))
    return [*host.statements, replace(stage, extents=extents, schedule=schedule)]


def narrow_indices(version: ir.Version) -> ir.Version:
    outer = [axis for axis in range(len(version.indices)) if axis != version.axis]
    indices = tuple(version.indices[axis] for axis in outer)
    extents = tuple(version.extents[axis] for axis in outer)
    narrowing = _Narrowing(ir.Stage(indices, extents, version.body))
    body = narrowing.apply(version.body)
    prologue = ir.Block(tuple(narrowing.host_twins()))
    indices = tuple(map(narrowing.twin, version.indices))
    return replace(version, prologue=prologue, indices=indices, body=body)


class _Narrowing:
    """Which values of a stage are narrow, and how large they can be."""

    def __init__(self, stage: ir.Stage) -> None:
        self._inner = {var for s in ir.within(stage) for var in ir.introduced(s)}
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

    def host_twins(self) -> list[ir.Statement]:
        """Defines the narrow copies of the host's variables that have been used."""
        outer = (var for var in self._twins if var not in self._inner)
        return [ir.Let(self._twins[var], ir.Cast(var, DType.i32)) for var in outer]

    def twin(self, var: ir.Var) -> ir.Var:
        return self._twins.setdefault(var, ir.Var(var.name, DType.i32))

    def _visit(self, statement: ir.Statement) -> None:
        for loop in ir.ranges(statement):
            start, stop = self._bound(loop.start), self._bound(loop.stop)
            if isinstance(statement, ir.Stage):
                stop = stop or self._host(loop.stop)
            self._bounds[loop.index] = start and stop and start + stop + 1
        for block in ir.blocks(statement):
            for inner in block.statements:
                self._visit(inner)
        own = () if isinstance(statement, ir.Stage) else ir.expressions(statement)
        for expr in ir.subexpressions(
            *own, *(y for b in ir.blocks(statement) for y in b.yields)
        ):
            self._bound(expr)
        match statement:
            case ir.Let(var, value):
                self._bounds[var] = self._bound(value)
            case ir.Load(var, buffer) if buffer.limit:
                self._bounds[var] = self._host(buffer.limit)
            case ir.If(_, then, otherwise, results):
                for var, a, b in zip(
                    results, then.yields, otherwise.yields, strict=True
                ):
                    self._bounds[var] = self._bound(ir.Select(ir.TRUE, a, b))

    def _host(self, value: ir.Expr) -> Polynomial:
        return Polynomial.atom(self._hosts.setdefault(value, len(self._hosts)))

    def _bound(self, expr: ir.Expr) -> Polynomial | None:
        if expr.type is DType.i64 and expr not in self._bounds:
            self._bounds[expr] = self._derived(expr)
        return self._bounds.get(expr)

    def _derived(self, expr: ir.Expr) -> Polynomial | None:
        match expr, [self._bound(operand) for operand in ir.operands(expr)]:
            case ir.Const(int(value)), _ if abs(value) < _LIMIT >> 2:
                return Polynomial.number(abs(value))
            case ir.Undefined(), _:
                return Polynomial()
            case ir.Var() as var, _ if var not in self._inner:
                return self._host(var)
            case ir.Select(), [_, Polynomial() as a, Polynomial() as b]:
                return a + b
            case ir.Call(builtins.AND, (_, ir.Const(int(mask)))), [Polynomial(), b] if (
                mask >= 0
            ):
                return b
            case ir.Call(trip_counts.TRIP_COUNT), [
                Polynomial() as a,
                Polynomial() as b,
                c,
            ] if (
                c is not None
            ):
                return a + b
            case ir.Call(builtins.MULTIPLY), [Polynomial() as a, Polynomial() as b]:
                return a * b if (a * b).degree <= 2 else None
            case ir.Call(builtin), [Polynomial() as a, Polynomial() as b] if (
                builtin in _SUMMED
            ):
                return a + b
            case ir.Call(builtin), [a, *rest] if (
                builtin in _SHRINKING and None not in rest
            ):
                return a
        return None

    def apply(self, body: ir.Block) -> ir.Block:
        hosts: dict[ir.Expr, ir.Expr] = {}

        def tidied(expr: ir.Expr) -> ir.Expr:
            """What is wanted wide, and was so to begin with, needs no round trip."""
            if isinstance(expr, ir.Cast) and expr.to is DType.i64:
                return hosts.get(expr.operand) or ir.cast(tidied(expr.operand), expr.to)
            return ir.map_operands(expr, tidied)

        body = self._block(body)
        hosts |= {
            twin: var for var, twin in self._twins.items() if var not in self._inner
        }
        return ir.map_expressions(body, tidied)

    def _block(self, block: ir.Block) -> ir.Block:
        statements = tuple(map(self._statement, block.statements))
        return ir.Block(statements, tuple(map(self._expr, block.yields)))

    def _statement(self, statement: ir.Statement) -> ir.Statement:
        changed = ir.map_statement(statement, self._expr, self._block)
        match changed:
            case ir.Let(var, value) if self._is_narrow(var):
                return ir.Let(self.twin(var), _strip_widening(value))
            case ir.Load() | ir.Store():
                changed = replace(
                    changed, subscripts=tuple(map(_strip_widening, changed.subscripts))
                )
                if isinstance(changed, ir.Load) and self._is_narrow(changed.var):
                    return replace(changed, var=self.twin(changed.var))
            case ir.Check(_, _, values):
                return replace(changed, values=tuple(map(_strip_widening, values)))
            case ir.For(index, start, stop) if self._is_narrow(index):
                return replace(
                    changed,
                    index=self.twin(index),
                    start=_strip_widening(start),
                    stop=_strip_widening(stop),
                )
            case ir.If(condition, then, otherwise, results):
                flags = list(map(self._is_narrow, results))
                a, b = (
                    replace(
                        side,
                        yields=tuple(
                            _strip_widening(y) if f else y
                            for y, f in zip(side.yields, flags, strict=True)
                        ),
                    )
                    for side in (then, otherwise)
                )
                twins = (
                    self.twin(var) if self._is_narrow(var) else var for var in results
                )
                return ir.If(condition, a, b, tuple(twins))
        return changed

    def _is_narrow(self, expr: ir.Expr) -> bool:
        return self._bounds.get(expr) is not None

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        """The same value. A narrow one is a cast of its 32-bit copy."""
        if self._is_narrow(expr):
            return ir.Cast(self._narrowed(expr), DType.i64)
        inner = ir.operands(expr)
        if inner and all(map(self._is_narrow, inner)):
            if isinstance(expr, ir.Cast):
                return ir.cast(self._narrowed(expr.operand), expr.to)
            if isinstance(expr, ir.Call) and (
                expr.builtin.is_predicate or expr.builtin is RAMP
            ):
                return ir.map_operands(expr, self._narrowed)
        return ir.map_operands(expr, self._expr)

    def _narrowed(self, expr: ir.Expr) -> ir.Expr:
        match expr:
            case _ if expr.type is not DType.i64:
                return self._expr(expr)
            case ir.Var():
                return self.twin(expr)
            case ir.Const(value):
                return ir.constant(value, DType.i32)
            case ir.Undefined():
                return ir.Undefined(DType.i32)
            case ir.Call(trip_counts.TRIP_COUNT, bounds):
                return trip_counts.unguarded(*map(self._narrowed, bounds))
        return ir.map_operands(expr, self._narrowed)


def _strip_widening(expr: ir.Expr) -> ir.Expr:
    is_widened = isinstance(expr, ir.Cast) and (expr.operand.type, expr.to) == (
        DType.i32,
        DType.i64,
    )
    return ir.operands(expr)[0] if is_widened else expr
