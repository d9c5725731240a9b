"""Rerolling: several stores into one tensor become one store, in loops over the taps.

    t[y0, x0] += g * a * c              for u in grid(2):
    t[y0, x1] += g * a * d                  for v in grid(2):
    t[y1, x0] += g * b * c                      y, x = (y0, y1)[u], (x0, x1)[v]
    t[y1, x1] += g * b * d                      t[y, x] += g * (a, b)[u] * (c, d)[v]

Taps that form a product get a loop for each axis, and any others get one loop. The
stores' expressions are anti-unified: what they have in common is kept, and the tap
selects the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from opforge import ir
from opforge.analysis.accesses import Site, Step, entered, loads, stores
from opforge.analysis.dataflow import split_dependent
from opforge.analysis.value_numbers import ValueNumbers
from opforge.ir import builtins
from opforge.ir.strong_zeros import STRONG_MULTIPLY
from opforge.spec.dtypes import DType


class _Unlike(Exception):
    """What only one tap may load has no counterpart in another."""


def reroll_stores(stage: ir.Stage, own: Sequence[Site]) -> ir.Stage | None:
    """For alike accumulations into a tensor that the stage does not otherwise use.

    None unless they stand in one block, each at most under branches of its own.
    """
    paths = [site.steps_from(stage) for site in own]
    places = zip(*([(s.statement, s.side) for s in p] for p in paths), strict=False)
    depth = len(list(takewhile(lambda each: len(set(each)) == 1, places)))
    taps = stores(*(site.access for site in own))
    branches = dict.fromkeys(s.statement for path in paths for s in path[depth:-1])
    ahead = (s for path in paths for step in path[depth:] for s in step.before)
    near = {s for s in ahead if isinstance(s, ir.Load) and s.buffer.is_read_only}
    inside = (s for branch in branches for s in ir.within(branch))
    if len(taps) < 2 or any(map(ir.defined, branches)):
        return None
    if not all(isinstance(s, ir.Let | ir.If) or s in near or s in taps for s in inside):
        return None

    def opened(statements: Sequence[ir.Statement]) -> list[ir.Statement]:
        found: list[ir.Statement] = []
        for each in statements:
            if each in branches:
                found += (
                    s for side in ir.blocks(each) for s in opened(side.statements)
                )
            elif each not in taps:
                found.append(each)
        return found

    holder = paths[0][depth - 1]
    block, guarded = ir.blocks(holder.statement)[holder.side], loads(*branches)
    kept, moved = split_dependent(opened(block.statements), guarded.__contains__)
    tests = [
        ir.every(c for s in path[depth:-1] for c in entered(s.statement, s.side))
        for path in paths
    ]
    hidden = {var for each in moved for var in ir.defined(each)}
    if not hidden.isdisjoint(ir.variables(*tests)):
        return None
    try:
        nest = _Taps(stage, taps, near, hidden).nest(tests)
    except _Unlike:
        return None
    rolled = _with_block(paths[0][:depth], ir.Block((*kept, *nest), block.yields))
    assert isinstance(rolled, ir.Stage)
    return rolled


def _with_block(steps: Sequence[Step], block: ir.Block) -> ir.Statement:
    """The first step's statement, with another block at the end of the path."""
    step, *deeper = steps
    sides = list(ir.blocks(step.statement))
    if deeper:
        old, new = deeper[0].statement, _with_block(deeper, block)
        statements = (new if s is old else s for s in sides[step.side].statements)
        block = ir.Block(tuple(statements), sides[step.side].yields)
    sides[step.side] = block
    return ir.map_blocks(step.statement, lambda _: sides.pop(0))


class _Taps:
    """A *column* has one expression of each store."""

    def __init__(
        self,
        stage: ir.Stage,
        taps: list[ir.Store],
        movable: set[ir.Load],
        hidden: set[ir.Var],
    ) -> None:
        """The `hidden` values exist only under their own store's branches."""
        self._taps, self._movable, self._hidden = taps, movable, hidden
        self._definitions = ir.definitions(stage)
        self._numbers = ValueNumbers(*stage.body.statements)
        self._unified: dict[tuple[int, ...], ir.Expr] = {}
        self._statements: list[ir.Statement] = []
        self._subscripts = list(zip(*(tap.subscripts for tap in taps), strict=True))
        digits = [
            d for d in dict.fromkeys(map(self._kinds, self._subscripts)) if any(d)
        ]
        combinations = set(zip(*digits, strict=True))
        if not math.prod(max(d) + 1 for d in digits) == len(combinations) == len(taps):
            digits = [tuple(range(len(taps)))]
        self._loops = {
            d: ir.Range(ir.index("tap"), ir.ZERO, ir.integer(max(d) + 1))
            for d in digits
        }
        """For each loop, the iteration that each store belongs to."""

    def nest(self, tests: Sequence[ir.Expr]) -> tuple[ir.Statement, ...]:
        test = self._unify(tests)
        ahead, self._statements = self._statements, []
        loops = list(self._loops.values())
        collides = frozenset[ir.Var]().union(*(tap.collides for tap in self._taps))
        store = replace(
            self._taps[0],
            subscripts=tuple(map(self._unify, self._subscripts)),
            value=self._unify([tap.value for tap in self._taps]),
            collides=collides and collides | {loop.index for loop in loops},
        )
        return ir.nest(loops, *ahead, *ir.when(test, *self._statements, store))

    def _kinds(self, column: Sequence[ir.Expr]) -> tuple[int, ...]:
        """Numbers the distinct values, from zero. Constants go in rising order."""
        constants = [each.value for each in column if isinstance(each, ir.Const)]
        if len(constants) == len(column) and column[0].type.is_int:
            return tuple(map(sorted(set(constants)).index, constants))
        numbers = self._numbers.all(column)
        return tuple(map(list(dict.fromkeys(numbers)).index, numbers))

    def _unify(self, column: Sequence[ir.Expr]) -> ir.Expr:
        """One expression that has each store's value in that store's iteration."""
        key, is_open = self._numbers.all(column), self._is_open(*column)
        if is_open and len(set(key)) == 1:
            return column[0]
        if key not in self._unified:
            value = self._descend(list(map(self._resolved, column)))
            if value is None and not is_open:
                raise _Unlike
            value = value or self._select(column)
            if ir.operands(value):
                var = ir.Var(getattr(column[0], "name", "tapped"), value.type)
                self._statements.append(ir.Let(var, value))
                value = var
            self._unified[key] = value
        return self._unified[key]

    def _is_open(self, *values: ir.Expr) -> bool:
        return self._hidden.isdisjoint(ir.variables(*values))

    def _descend(self, column: list[ir.Expr]) -> ir.Expr | None:
        """If all apply one operator, or load from one tensor."""
        sources = [self._definitions.get(v) for v in column if isinstance(v, ir.Var)]
        read = [s for s in sources if isinstance(s, ir.Load) and s in self._movable]
        if len(read) == len(column) and len({load.buffer for load in read}) == 1:
            at = map(self._unify, zip(*(load.subscripts for load in read), strict=True))
            self._statements.append(load := ir.Load.of(read[0].buffer, at))
            return load.var
        operators = {
            (getattr(e, "builtin", None), getattr(e, "to", None), *_types(e))
            for e in column
        }
        if len(operators) > 1 or not ir.operands(column[0]):
            return None
        operands = zip(*map(ir.operands, column), strict=True)
        return ir.map_operands(column[0], lambda _: self._unify(next(operands)))

    def _resolved(self, value: ir.Expr) -> ir.Expr:
        """Also restates a lerp's gradient `d - d * w` as a product, like its other."""
        match self._behind(value):
            case ir.Call(builtins.SUBTRACT, (whole, part)):
                return self._complement(whole, part) or whole - part
            case ir.Call(builtins.ADD, (a, b)):
                for whole, other in (a, b), (b, a):
                    match self._behind(other):
                        case ir.Call(builtins.NEGATE, (part,)):
                            return self._complement(whole, part) or a + b
        return self._behind(value)

    def _complement(self, whole: ir.Expr, part: ir.Expr) -> ir.Expr | None:
        match self._behind(part):
            case ir.Call(builtin, (same, weight)) if builtin is STRONG_MULTIPLY:
                if self._numbers.of(same) == self._numbers.of(whole):
                    rest = ir.constant(1, weight.type) - weight
                    return ir.Call(builtin, (whole, rest))
        return None

    def _behind(self, value: ir.Expr) -> ir.Expr:
        let = self._definitions.get(value) if isinstance(value, ir.Var) else None
        return self._behind(let.value) if isinstance(let, ir.Let) else value

    def _select(self, column: Sequence[ir.Expr]) -> ir.Expr:
        """By one loop's index, if that is enough."""
        kinds, loops = self._kinds(column), self._loops
        for digits, loop in loops.items():
            if len(set(zip(digits, kinds, strict=True))) == max(digits) + 1:
                return _item(dict(zip(digits, column, strict=True)), loop.index)
        number = ir.linearize(
            (loop.index for loop in loops.values()), (r.stop for r in loops.values())
        )
        pairs = sorted(zip(*loops, range(len(column)), strict=True))
        return _item({n: column[pair[-1]] for n, pair in enumerate(pairs)}, number)


def _types(value: ir.Expr) -> list[DType]:
    return [operand.type for operand in ir.operands(value)]


def _item(items: dict[int, ir.Expr], at: ir.Expr) -> ir.Expr:
    values = [items[n] for n in range(len(items))]
    numbers = [v.value for v in values if isinstance(v, ir.Const) and v.type is at.type]
    steps = {b - a for a, b in pairwise(numbers)}
    if len(numbers) == len(values) and steps in ({1}, {-1}):
        return values[0] + at if steps == {1} else values[0] - at
    chosen = values.pop()
    for n, value in reversed(list(enumerate(values))):
        chosen = ir.select(ir.equal(at, n), value, chosen)
    return chosen
