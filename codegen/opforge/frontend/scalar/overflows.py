"""Makes it an error when i64 arithmetic for a subscript, a bound or a size overflows.

A wrapped subscript can land in range: `ids[e] * 2**22` is 0 for an id of 2**42. Each
operation on the way to an index is treated in the cheapest of three ways:

  - Most cannot overflow, as intervals show while generating. They get no check.
  - One on loop indices and arguments is checked by the host, once for the call, at the
    ends of its operands' intervals.
  - One on data is checked where the index is used.

A hash may wrap: what is masked with `&` or mixed with `^`, and what a loop carries if
only its remainder is used.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

from opforge import ir
from opforge.analysis.intervals import Interval, OnHost, Static, Stepped
from opforge.ir import builtins, trip_counts
from opforge.ir.builtins import Builtin
from opforge.spec.dtypes import DType

_I64 = DType.i64.range
_ABS, _FMA = builtins.FUNCTIONS["abs"], builtins.FUNCTIONS["fma"]
_SUMS = (builtins.ADD, builtins.SUBTRACT)
_HASHES = (builtins.AND, builtins.XOR)
_REDUCING = (builtins.MODULO, builtins.FUNCTIONS["fmod"])

OVERFLOWING = (
    *(*_SUMS, builtins.MULTIPLY, builtins.NEGATE, builtins.SHIFT_LEFT),
    *(builtins.POWER, _ABS, _FMA),
)

# No axis is this long, and no loop of this many iterations would ever end.
_TOO_MANY = 2**62
_MAX_TERMS = 16


def insert_overflow_checks(
    body: ir.Block, stepped: Stepped, has_host: bool
) -> ir.Block:
    """A shaped kernel `has_host`: code ahead of its loops that runs once."""
    return _OverflowChecks(body, stepped, has_host).run()


@dataclass(frozen=True)
class _Use:
    """How a value is used."""

    message: str
    guards: tuple[ir.Expr, ...]
    """The conditions under which it is."""
    is_reduced: bool = False
    """Whether only its remainder is."""


class _OverflowChecks:
    def __init__(self, body: ir.Block, stepped: Stepped, has_host: bool) -> None:
        self._body, self._stepped, self._has_host = body, stepped, has_host
        self._definitions = ir.definitions(*body.statements)
        declared = (s.buffer for s in body.statements if isinstance(s, ir.Declare))
        sizes = (size for buffer in declared for size in buffer.shape)
        self._static = Static(self._definitions, stepped, sizes)
        self._given: set[ir.Var] = set()
        self._host = OnHost(self._definitions, stepped, self._given)
        self._on_host: dict[Hashable, ir.Check] = {}
        self._guards: dict[ir.Statement, tuple[ir.Expr, ...]] = {}
        self._checked: set[ir.Expr] = set()
        self._added: dict[ir.Statement | ir.Block, list[ir.Statement]] = {}
        """What goes ahead of a statement, or at the end of a block."""

    def run(self) -> ir.Block:
        for statement in self._body.statements:
            if isinstance(statement, ir.Let) and isinstance(statement.value, ir.Read):
                self._given.add(statement.var)
            earlier = len(self._on_host)
            self._visit(statement, ())
            if checks := list(self._on_host.values())[earlier:]:
                lets = self._host.definitions(check.condition for check in checks)
                self._added.setdefault(statement, [])[:0] = [*lets, *checks]
        return self._block(self._body) if self._added else self._body

    def _block(self, block: ir.Block) -> ir.Block:
        statements: list[ir.Statement] = []
        for statement in block.statements:
            changed = ir.map_blocks(statement, self._block)
            if isinstance(statement, ir.Loop) and isinstance(changed, ir.Loop):
                changed = replace(changed, over=statement.over)
            statements += (*self._added.get(statement, ()), changed)
        return ir.Block((*statements, *self._added.get(block, ())), block.yields)

    def _visit(self, statement: ir.Statement, guards: tuple[ir.Expr, ...]) -> None:
        """`guards` are the conditions of the branches around it."""
        self._guards[statement] = guards
        values: Iterable[ir.Expr] = ()
        subject = "a loop's bound"
        match statement:
            case ir.Load(buffer=buffer) | ir.Store(buffer=buffer):
                subject = f"a subscript of {buffer.name}"
                values = (p for s in statement.subscripts for p in self._at_risk(s))
            case ir.Declare(buffer, values):
                subject = f"a size of {buffer.name}"
            case ir.Loop(over=over):
                values = over or ()
            case ir.For(_, start, stop):
                values = start, stop
        self._check_before(statement, values, _Use(f"{subject} overflows i64", guards))
        if isinstance(statement, ir.For):
            self._check_trip_count(statement, guards)
        for block, inner in _sides(statement, guards):
            for each in block.statements:
                self._visit(each, inner)

    def _at_risk(self, subscript: ir.Expr) -> list[ir.Expr]:
        """The parts of a subscript whose overflow its range check could miss.

        A sum that overflows by little, as `ids[e] + 1` may, lands far out of range.
        """
        terms = list(islice(self._terms(subscript, 1), _MAX_TERMS))
        ends = [sorted(sign * end for end in self._static.of(t)) for t, sign in terms]
        low, high = map(sum, zip(*ends, strict=True))
        is_caught = len(terms) < _MAX_TERMS and _TOO_MANY - 2**64 < low <= high < 2**64
        return [term for term, _ in terms] if is_caught else [subscript]

    def _terms(self, expr: ir.Expr, sign: int) -> Iterator[tuple[ir.Expr, int]]:
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value):
                yield from self._terms(value, sign)
            case ir.Call(builtin, (a, b)) if builtin in _SUMS and self._can_wrap(expr):
                yield from self._terms(a, sign)
                yield from self._terms(b, sign if builtin is builtins.ADD else -sign)
            case _:
                yield expr, sign

    def _can_wrap(self, expr: ir.Expr) -> bool:
        return not all(end in _I64 for end in self._static.exact(expr))

    def _check_before(
        self, place: ir.Statement | ir.Block, values: Iterable[ir.Expr], use: _Use
    ) -> None:
        seen: set[ir.Expr] = set()
        if found := [c for value in values for c in self._conditions(value, use, seen)]:
            check = ir.Check(ir.every(found), use.message)
            self._added.setdefault(place, []).append(check)

    def _conditions(
        self, expr: ir.Expr, use: _Use, seen: set[ir.Expr]
    ) -> Iterator[ir.Expr]:
        """What must hold, where a value is used, for nothing in it to have wrapped."""
        if expr.type is not DType.i64 or expr in seen or expr in self._stepped:
            return
        seen.add(expr)
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value) if not _has_choice(value):
                yield from self._conditions(value, use, seen)
            case ir.Let() | ir.If() as choice:
                self._check_at_definition(choice, expr, use)
            case ir.Loop() | ir.For() as loop if not use.is_reduced:
                is_counted = isinstance(loop, ir.Loop) and loop.over
                if expr in (loop.carried[1:] if is_counted else loop.carried):
                    self._check_at_definition(loop, expr, use)
            case ir.Select(condition, a, b):
                for value, test in ((a, condition), (b, ~condition)):
                    inner = replace(use, guards=(*use.guards, test))
                    if needed := list(self._conditions(value, inner, set(seen))):
                        yield ir.select(test, ir.every(needed), ir.TRUE)
            case ir.Call(builtin, operands) as call if builtin not in _HASHES:
                inner = replace(use, is_reduced=True) if builtin in _REDUCING else use
                for operand in operands:
                    yield from self._conditions(operand, inner, seen)
                may_wrap = builtin in OVERFLOWING and self._can_wrap(call)
                if may_wrap and not self._checked_on_host(call, use):
                    yield _fits(builtin, *operands)

    def _check_at_definition(
        self, statement: ir.Let | ir.If | ir.Loop | ir.For, var: ir.Expr, use: _Use
    ) -> None:
        """A value with several origins is checked at each, once for all its uses."""
        if var in self._checked:
            return
        self._checked.add(var)
        use = replace(use, guards=self._guards.get(statement, ()))
        if isinstance(statement, ir.Let):
            self._check_before(statement, [statement.value], use)
        elif isinstance(statement, ir.If):
            sides = _sides(statement, use.guards), ir.incoming(statement, var)
            for (block, guards), value in zip(*sides, strict=True):
                self._check_before(block, [value], replace(use, guards=guards))
        else:
            first, later = ir.incoming(statement, var)
            self._check_before(statement, [first], use)
            self._check_before(statement.body, [later], use)

    def _checked_on_host(self, call: ir.Call, use: _Use) -> bool:
        if not self._has_host or not all(map(self._host.of, call.operands)):
            return False
        operands = list(filter(None, map(self._host.of, call.operands)))
        for corner in dict.fromkeys(_corners(call.builtin, operands)):
            self._check_on_host(_fits(call.builtin, *corner), use)
        return True

    def _check_trip_count(self, loop: ir.For, guards: tuple[ir.Expr, ...]) -> None:
        """Schedules cut a loop into chunks, which needs room above its trip count."""
        start, stop = map(self._static.of, (loop.start, loop.stop))
        if stop.high - start.low < _TOO_MANY:
            return
        first, last = map(self._host.value, (loop.start, loop.stop))
        if first and last:
            few = trip_counts.trip_count(first, last) < _TOO_MANY
            self._check_on_host(few, _Use("a loop has 2**62 passes or more", guards))

    def _check_on_host(self, condition: ir.Expr, use: _Use) -> None:
        guards = dict.fromkeys(filter(None, map(self._host.value, use.guards)))
        holds = ir.select(ir.every(guards), condition, ir.TRUE)
        if not ir.known(holds):
            key = repr(holds), *ir.variables(holds)
            self._on_host.setdefault(key, ir.Check(holds, use.message))


def _has_choice(value: ir.Expr) -> bool:
    return any(isinstance(part, ir.Select) for part in ir.subexpressions(value))


def _sides(
    statement: ir.Statement, guards: tuple[ir.Expr, ...]
) -> list[tuple[ir.Block, tuple[ir.Expr, ...]]]:
    """A statement's blocks, each with the conditions under which it runs."""
    if not isinstance(statement, ir.If):
        return [(block, guards) for block in ir.blocks(statement)]
    return [
        (statement.then, (*guards, statement.condition)),
        (statement.otherwise, (*guards, ~statement.condition)),
    ]


def _corners(
    builtin: Builtin, operands: list[Interval[ir.Expr]]
) -> Iterable[tuple[ir.Expr, ...]]:
    """The operands for which an operation is lowest or highest."""
    if builtin is builtins.ADD:
        return zip(*operands, strict=True)
    if builtin is builtins.SUBTRACT:
        return zip(operands[0], reversed(operands[1]), strict=True)
    return product(*operands)


def _fits(builtin: Builtin, *operands: ir.Expr) -> ir.Expr:
    """Whether an i64 operation gives its true value."""
    call, result = ir.call, ir.call(builtin, *operands)
    a, b = operands[0], operands[-1]
    commutes = builtin in (builtins.ADD, builtins.MULTIPLY)
    match builtin, (b, a) if commutes and isinstance(a, ir.Const) else (a, b):
        case builtins.ADD, (value, ir.Const(int(term))):
            return _within(value, _I64[0] - term, _I64[-1] - term)
        case builtins.SUBTRACT, (value, ir.Const(int(term))):
            return _within(value, _I64[0] + term, _I64[-1] + term)
        case builtins.MULTIPLY, (_, ir.Const(0)):
            return ir.TRUE
        case builtins.MULTIPLY, (value, ir.Const(int(factor))) if factor > 0:
            return _within(value, -(-_I64[0] // factor), _I64[-1] // factor)
        case builtins.ADD | builtins.SUBTRACT, _:
            # It has moved from `a` the way that `b` points.
            against = builtins.LESS if builtin is builtins.ADD else builtins.GREATER
            return call(builtins.XOR, call(against, result, a), b >= 0)
        case builtins.SHIFT_LEFT, _:
            return ir.equal(result >> b, a)
    # A wrapped result is off by 2**64 or more, which even an f32 estimate shows.
    estimate = call(builtin, *(ir.cast(each, DType.f32) for each in operands))
    return call(_ABS, estimate - ir.cast(result, DType.f32)) < 2**62


def _within(value: ir.Expr, low: int, high: int) -> ir.Expr:
    above = value >= low if low > _I64[0] else ir.TRUE
    below = ir.call(builtins.LESS_EQUAL, value, ir.integer(high))
    return above & below if high < _I64[-1] else above
