"""Detaches an extreme that cancels out, as the peak that a softmax subtracts does.

Its gradient is zero but for rounding, and would cost a search for the winner and a sum
for each use. To see that it cancels, follow the slope of each later value by it: that
is a constant until `exp`, and then a constant times the value itself, until `log`.

The extremes may also be in a table, as those of a softmax over an index are. Each has a
slope of its own, so every iteration must keep to one of them, which is its key.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers, stores
from opforge.ir import builtins
from opforge.opt.cse import rename_definitions
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active

_EXP, _LOG = builtins.FUNCTIONS["exp"], builtins.FUNCTIONS["log"]
# A search has become the value that it found, with the derivative of its winner.
_SEARCHING = (*builtins.EXTREMES, builtins.GRAD_AS)


def detach_shifts(block: ir.Block, active: Active) -> ir.Block:
    statements: list[ir.Statement] = []
    extremes: set[ir.Var] = set()
    for at, outer in enumerate(block.statements):
        statement = ir.map_blocks(outer, lambda inner: detach_shifts(inner, active))
        shifts: set[ir.Var] = set()
        if _gives_extreme(statement, extremes):
            rest = ir.Block(block.statements[at + 1 :], block.yields)
            given = [var for var in ir.defined(statement) if var in active]
            extremes.update(given)
            shifts = {var for var in given if _cancels(var, rest)}
        statements.append(renamed := rename_definitions(statement, shifts))
        statements += (
            ir.Let(old, rules.detach(new))
            for old, new in zip(ir.defined(statement), ir.defined(renamed), strict=True)
            if old in shifts
        )
    return ir.Block(tuple(statements), block.yields)


def detach_shift_tables(
    work: ir.Block, active: Active, outputs: Collection[ir.Buffer]
) -> ir.Block:
    """For the temporaries that one stage fills with extremes."""
    writers = Counter(root for s in work.statements for root in stored_buffers(s))
    starts = {
        each.buffer: each.start
        for each in ir.find(ir.Declare, *work.statements)
        if writers[each.buffer] == 1 and each.buffer not in outputs
    }
    shifts: set[ir.Buffer] = set()
    for at, stage in enumerate(work.statements):
        filled = stored_buffers(stage) - loaded_buffers(stage)
        for table in filled.intersection(active, starts):
            if any(map(_is_searching, ir.within(stage))):
                slopes = _TableSlopes(table, starts)
                shifts |= {table} if slopes.cancel(work.statements[at + 1 :]) else set()

    def detached(store: ir.Store) -> list[ir.Statement]:
        if store.buffer.root not in shifts:
            return [store]
        let = ir.Let(ir.Var("shift", store.buffer.type), rules.detach(store.value))
        return [let, replace(store, value=let.var)]

    return ir.rewrite_each(ir.Store, work, detached) if shifts else work


def _is_searching(statement: ir.Statement) -> bool:
    match statement:
        case ir.Store(combine=used) | ir.Let(value=ir.Call(used)):
            return used in _SEARCHING
    return False


def _gives_extreme(statement: ir.Statement, known: set[ir.Var]) -> bool:
    """Also where it only chooses between an earlier one and a default."""
    for each in ir.within(statement) if ir.defined(statement) else ():
        match each:
            case _ if _is_searching(each):
                return True
            case ir.Let(value=ir.Select(_, a, b)) if a in known or b in known:
                return True
    return False


def _cancels(shift: ir.Var, rest: ir.Block) -> bool:
    try:
        return not any(_Slopes({shift: _Slope(1)}).block(rest))
    except _Unknown:
        return False


class _Unknown(Exception):
    """Some slope has neither of the two forms, or reaches a tensor."""


@dataclass(frozen=True)
class _Slope:
    """A number, times powers of values that the shift does not change."""

    number: float = 0
    powers: frozenset[tuple[Hashable, int]] = frozenset()
    is_relative: bool = False
    """Whether the value itself is a further factor."""

    def __bool__(self) -> bool:
        return self.number != 0

    def plus(self, other: _Slope, sign: int) -> _Slope:
        if self and other and self.powers != other.powers:
            raise _Unknown
        number = self.number + sign * other.number
        return replace(self or other, number=number) if number else _Slope()

    def times(self, factor: ir.Expr, power: int) -> _Slope:
        if isinstance(factor, ir.Const) and 0 < abs(factor.value) < math.inf:
            scale = factor.value if power > 0 else 1 / factor.value
            return replace(self, number=self.number * scale)
        if not isinstance(factor, ir.Var | ir.Read):
            raise _Unknown
        powers = Counter(dict(self.powers))
        powers[ir.structural_key(factor)] += power
        return replace(self, powers=frozenset(p for p in powers.items() if p[1]))


class _Slopes:
    def __init__(self, known: dict[ir.Var, _Slope]) -> None:
        self._known = known

    def block(self, block: ir.Block) -> list[_Slope]:
        for statement in block.statements:
            found = self._statement(statement)
            self._known.update(zip(ir.defined(statement), found, strict=True))
        return [self._slope(value) for value in block.yields]

    def _statement(self, statement: ir.Statement) -> Sequence[_Slope]:
        match statement:
            case ir.Let(_, value):
                return [self._slope(value)]
            case ir.If(_, then, otherwise):
                for side in then, otherwise:
                    self.block(side)
                sides = zip(then.yields, otherwise.yields, strict=True)
                return [self._join(pair) for pair in sides]
            case ir.For():
                return self._loop(statement)
        if any(map(self._slope, ir.all_expressions(ir.Block((statement,))))):
            raise _Unknown
        return [_Slope() for _ in ir.defined(statement)]

    def _loop(self, loop: ir.For) -> list[_Slope]:
        """Guesses the carried values' slopes from one iteration, and checks that."""
        body = ir.as_recurrence(loop).body
        if not loop.carried:
            return self.block(body)
        firsts = dict(zip(loop.carried, loop.initial, strict=True))
        guess = self.block(ir.substitute(body, firsts))
        self._known.update(zip(loop.carried, guess, strict=True))
        factors = {factor for slope in guess for factor, _ in slope.powers}
        if self.block(body) != guess or not factors.isdisjoint(ir.definitions(loop)):
            raise _Unknown
        return [self._join(pair) for pair in firsts.items()]

    def _join(self, values: Iterable[ir.Expr]) -> _Slope:
        """The one slope that all have. A zero has any relative slope."""
        slopes = {value: self._slope(value) for value in values}
        slope = next(filter(None, slopes.values()), _Slope())
        for value, own in slopes.items():
            if own != slope and not (ir.is_number(value, 0) and slope.is_relative):
                raise _Unknown
        return slope

    def _slope(self, expr: ir.Expr) -> _Slope:
        if isinstance(expr, ir.Var):
            return self._known.get(expr, _Slope())
        operands = ir.operands(expr)
        slopes = list(map(self._slope, operands)) if expr.type.is_float else []
        if not any(slopes):
            return _Slope()
        if isinstance(expr, ir.Call):
            return self._slope_of_call(expr, slopes)
        return slopes[0] if isinstance(expr, ir.Cast) else self._join(operands[1:])

    def _slope_of_call(self, call: ir.Call, slopes: list[_Slope]) -> _Slope:
        is_relative = all(slope.is_relative for slope in slopes if slope)
        is_absolute = not any(slope.is_relative for slope in slopes)
        sign = -1 if call.builtin in (builtins.SUBTRACT, builtins.DIVIDE) else 1
        match call.builtin, slopes:
            case builtins.ADD | builtins.SUBTRACT, [a, b] if is_absolute:
                return a.plus(b, sign)
            case builtins.ADD | builtins.SUBTRACT, _:
                return self._join(call.operands)
            case builtins.MULTIPLY | builtins.DIVIDE, [a, b] if is_relative:
                return a.plus(b, sign)
            case builtins.MULTIPLY | builtins.DIVIDE, [a, b] if not b:
                return a.times(call.operands[1], sign)
            case builtins.MULTIPLY, [a, b] if not a:
                return b.times(call.operands[0], 1)
            case builtins.NEGATE, [a]:
                return a if is_relative else _Slope().plus(a, -1)
            case function, [a] if function is (_LOG if is_relative else _EXP):
                return replace(a, is_relative=not is_relative)
        raise _Unknown


class _TableSlopes(_Slopes):
    """Follows the slopes through the tensors of `starts`, which one stage writes."""

    def __init__(
        self, shifts: ir.Buffer, starts: dict[ir.Buffer, ir.Expr | ir.Buffer | None]
    ) -> None:
        super().__init__({})
        self._starts = starts
        self._tables = {shifts: (_Slope(1), list(range(len(shifts.shape))))}
        """The slope of each element, and the axes that hold its key."""

    def cancel(self, stages: Iterable[ir.Statement]) -> bool:
        try:
            for self._stage in stages:
                self._key: list[ir.Expr] | None = None
                if any(self._statement(self._stage)):
                    return False
        except _Unknown:
            return False
        return True

    def _statement(self, statement: ir.Statement) -> Sequence[_Slope]:
        match statement:
            case ir.Load(_, buffer, subscripts) if buffer.root in self._tables:
                slope, axes = self._tables[buffer.root]
                key = [subscripts[axis] for axis in axes]
                self._key = key if self._key is None else self._key
                if buffer.base or _keys(key) != _keys(self._key):
                    raise _Unknown
                return [slope]
            case ir.Store(value=value) if slope := self._slope(value):
                self._store(statement, slope)
                return []
            case ir.Loop() if not loaded_buffers(statement).isdisjoint(self._tables):
                raise _Unknown
        found = super()._statement(statement)
        if isinstance(statement, ir.For) and any(found):
            moving = ir.definitions(statement).keys()
            if not moving.isdisjoint(ir.variables(*self._key or ())):
                raise _Unknown
        return found

    def _store(self, store: ir.Store, slope: _Slope) -> None:
        """Every element must end with the slope, or as a zero."""
        table, stage, at = store.buffer, self._stage, _keys(store.subscripts)
        if table not in self._starts or table in loaded_buffers(stage):
            raise _Unknown
        start, key = self._starts[table], _keys(self._key or ())
        is_zero = isinstance(start, ir.Const) and start.value == 0
        if not (
            (start is None and not store.combine)
            or (is_zero and slope.is_relative and store.combine in (None, builtins.ADD))
        ):
            raise _Unknown
        is_alone = sum(each.buffer.root is table for each in stores(stage)) == 1
        is_fixed = dict(slope.powers).keys().isdisjoint(ir.definitions(stage))
        if not (is_alone and is_fixed and set(key) <= set(at)):
            raise _Unknown
        self._tables[table] = slope, list(map(at.index, key))


def _keys(subscripts: Iterable[ir.Expr]) -> list[Hashable]:
    return list(map(ir.structural_key, subscripts))
