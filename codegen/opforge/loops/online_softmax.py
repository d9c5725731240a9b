"""Online softmax: finds a long row's peak and mass in one pass over memory.

    peak = max(x[n] for n in range(N))
    mass = sum(exp(x[n] - peak) for n in range(N))

become one reduction, whose masses are rescaled as they meet (`MASS` in
`ir/reductions.py`), so that `rfactor.py` cuts it into chunks like any other. Each chunk
then gets both loops back. It stays in the cache for the second, which takes one `exp`
for each term, and a row of one chunk keeps the bits of the body as written.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple, TypeAlias

from opforge import ir
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import walk_with_nests
from opforge.analysis.value_numbers import ValueNumbers
from opforge.ir.builtins import ADD, DIVIDE, FUNCTIONS, MAX, MULTIPLY, SUBTRACT, Builtin
from opforge.ir.remarks import names, remark
from opforge.loops.fuse import has_same_range
from opforge.opt.slicing import clone

_RATES = {FUNCTIONS["exp"]: 1.0, FUNCTIONS["exp2"]: math.log(2)}
# A row that is known to be no longer than this is never cut.
_SHORT = 255

_Scales: TypeAlias = list[tuple[Builtin, ir.Expr]]
"""What a value is multiplied or divided by, in turn."""


class _Value(NamedTuple):
    """One of those that a reduction carries."""

    way: Builtin
    total: ir.Var
    term: ir.Expr


def _values(loop: ir.For) -> list[_Value]:
    return list(map(_Value, loop.combine, loop.carried, loop.body.yields))


def _reduction(loop: ir.Range, body: ir.Block, values: list[_Value]) -> ir.For:
    ways, totals, terms = zip(*values, strict=True)
    return ir.reduction(loop, replace(body, yields=terms), totals, *ways)


def fuse_peak_and_mass(stage: ir.Stage) -> list[ir.Statement]:
    """Only where a loop has nothing but masses, since that loop then goes."""
    assert stage.schedule
    every = walk_with_nests(stage.body)
    loops = [s for s, nest in every if isinstance(s, ir.For) and s.combine and not nest]
    if not stage.schedule.is_shareable or not any(MAX in s.combine for s in loops):
        return [stage]
    matcher = _Matcher(stage)
    fused: dict[ir.Var, Sequence[ir.Statement]] = {}
    for search, adding in combinations(loops, 2):
        if search.index in fused or not (found := matcher.match(search, adding)):
            continue
        remark(f"finds {names(adding.carried)} in the pass for a long row's peak")
        values, inside = _values(search), ir.Builder()
        fused[adding.index] = [softmax.join(values, inside) for softmax in found]
        body = ir.Block.of(*search.body.statements, *inside.statements)
        fused[search.index] = [_reduction(search.range, body, values)]
    body = ir.rewrite_each(ir.For, stage.body, lambda s: fused.get(s.index, [s]))
    return [replace(stage, body=body)]


def unfuse_within_chunks(stage: ir.Stage) -> list[ir.Statement]:
    """The loops that merge the chunks, whose terms are variables, stay as they are."""
    assert stage.schedule
    rows = set(stage.schedule.row_loops)

    def unfuse(loop: ir.For) -> list[ir.Statement]:
        if loop.combine[-1:] != (ir.MASS,) or type(loop.body.yields[-1]) is ir.Var:
            return [loop]
        searches, rates, masses = list[_Value](), list[ir.Let](), list[_Value]()
        for way, total, term in _values(loop):
            if way is ir.MASS:
                masses.append(_Value(ADD, total, _shifted(term, searches[-1].total)))
            elif way is ir.RATE:
                rates.append(ir.Let(total, term))
            else:
                searches.append(_Value(way, total, term))
        index, second = replace(loop.index), _reduction(loop.range, loop.body, masses)
        rows.update([index] if loop.index in rows else [])
        again = clone(second.body, {loop.index: index})
        first = _reduction(loop.range, loop.body, searches)
        return [first, *rates, replace(second, index=index, body=again)]

    body = ir.rewrite_each(ir.For, stage.body, unfuse)
    schedule = replace(stage.schedule, row_loops=frozenset(rows))
    return [replace(stage, body=body, schedule=schedule)]


def _shifted(term: ir.Expr, peak: ir.Var) -> ir.Expr:
    """With `x - peak` for `x - x`."""
    match term:
        case ir.Call(builtin, (a, b)) if builtin is SUBTRACT and a is b:
            return a - peak
    return ir.map_operands(term, lambda inner: _shifted(inner, peak))


def _scaled(value: ir.Expr, scales: _Scales) -> ir.Expr:
    return reduce(lambda so_far, by: ir.call(by[0], so_far, by[1]), scales, value)


@dataclass(frozen=True)
class _Softmax:
    """`sum(exp((x * before - shift) * after) if mask)`, beside `max(x if mask)`."""

    search: _Value
    mass: ir.Var
    mask: ir.Expr
    exp: Builtin
    before: _Scales
    shift: ir.Expr
    after: _Scales

    def join(self, values: list[_Value], inside: ir.Builder) -> ir.Let:
        """Adds to the values of the search's loop, and gives what replaces the sum."""
        (_, peak, x), dtype = self.search, self.mass.type
        at = [value.total for value in values].index(peak)
        if self.before or any(v.way in ir.FOLLOWERS for v in values[at + 1 : at + 2]):
            peak, lowest = replace(peak), ir.identity(MAX, dtype)
            x = ir.select(self.mask, _scaled(x, self.before), lowest)
        else:
            del values[at]
        values.append(_Value(MAX, peak, x := inside.bind(x, "score")))
        rate = _scaled(ir.constant(_RATES[self.exp], dtype), self.after)
        if not ir.is_number(rate, 1):
            values.append(_Value(ir.RATE, ir.Var("rate", dtype), rate))
        # Each element is a row of its own, and so its own peak.
        rise = ir.Call(self.exp, (_scaled(ir.Call(SUBTRACT, (x, x)), self.after),))
        term = ir.select(self.mask, rise, ir.identity(ADD, dtype))
        values.append(_Value(ir.MASS, own := replace(self.mass), term))

        mass = own if self.shift is peak else ir.rescale(own, peak, self.shift, rate)
        if self.before:  # The winner's own term is NaN unless the shift is finite.
            mass = ir.select(ir.equal(own, 0), own, mass + (self.shift - self.shift))
        return ir.Let(self.mass, mass)


class _Matcher:
    def __init__(self, stage: ir.Stage) -> None:
        self._flow, self._branches = Dataflow(stage), ir.find(ir.If, stage)
        self._number = ValueNumbers(*stage.body.statements).of

    def match(self, search: ir.For, adding: ir.For) -> list[_Softmax]:
        """One for each value of the second loop, or none."""
        length = ir.trip_count(search)
        is_short = isinstance(length, ir.Const) and length.value <= _SHORT
        if is_short or ir.contains(ir.Effect, search, adding):
            return []
        if not (has_same_range(search, adding) and self._flow.is_fixed(search.index)):
            return []
        found = [next(self._matches(search, each), None) for each in _values(adding)]
        matched = list(filter(None, found))
        used = ir.variables(*(v for s in matched for v in (s.shift, s.search.total)))
        return matched if all(found) and self._hidden(adding).isdisjoint(used) else []

    def _hidden(self, loop: ir.For) -> set[ir.Var]:
        """What it defines, and what the branches that it is not in do."""
        sides = (side.statements for s in self._branches for side in ir.blocks(s))
        closed = (s for side in sides if loop not in ir.within(*side) for s in side)
        return set(ir.definitions(loop, *closed))

    def _matches(self, search: ir.For, added: _Value) -> Iterator[_Softmax]:
        mask, term = self._unmasked(added.term, 0)
        if added.way is not ADD or type(term) is not ir.Call:
            return
        difference, after = self._unscaled(term.operands[0], search)
        is_shifted = type(difference) is ir.Call and difference.builtin is SUBTRACT
        if term.builtin not in _RATES or not is_shifted:
            return
        x, shift = ir.operands(difference)
        unscaled, before = self._unscaled(shift, search)
        is_falling = all(isinstance(by, ir.Const) and by.value > 0 for _, by in after)
        for each in _values(search) if is_falling or not before else ():
            own, inner = self._unmasked(each.term, -math.inf)
            own, inner = (ir.TRUE, each.term) if mask is ir.TRUE else (own, inner)
            if (
                each.way is MAX
                and self._is_peak(unscaled, each.total, is_falling)
                and self._number(own) == self._number(mask)
                and self._number(_scaled(inner, before)) == self._number(x)
            ):
                shift, exp = _scaled(unscaled, before), term.builtin
                yield _Softmax(each, added.total, own, exp, before, shift, after)

    def _is_peak(self, shift: ir.Expr, peak: ir.Var, is_falling: bool) -> bool:
        """Or else a constant, as in `0 if isinf(m) else m`.

        Beside a peak of +inf, the other terms count for nothing only if they fall.
        """
        match shift := self._opened(shift):
            case ir.Select(test, ir.Const(), kept) | ir.Select(test, kept, ir.Const()):
                compared = ir.operands(self._opened(test))
                is_low = any(
                    type(e) is ir.Const and e.value == -math.inf for e in compared
                )
                is_safe = is_falling or is_low or peak not in self._flow.sources(test)
                return is_safe and self._is_peak(kept, peak, is_falling)
        return shift is peak

    def _opened(self, value: ir.Expr) -> ir.Expr:
        """The outermost operation that gives a value."""
        match isinstance(value, ir.Var) and self._flow.definitions.get(value):
            case ir.Let(_, given):
                return self._opened(given)
            case ir.If(condition) as branch:
                return ir.Select(condition, *ir.incoming(branch, value))
        return value

    def _unmasked(self, term: ir.Expr, nothing: float) -> tuple[ir.Expr, ir.Expr]:
        """When a term counts, and what it then is."""
        match term := self._opened(term):
            case ir.Select(test, kept, ir.Const(other)) if other == nothing:
                return test, self._opened(kept)
            case ir.Select(test, ir.Const(other), kept) if other == nothing:
                return ~test, self._opened(kept)
        return ir.TRUE, term

    def _unscaled(self, value: ir.Expr, search: ir.For) -> tuple[ir.Expr, _Scales]:
        """Takes off the factors that are known ahead of the search."""
        defined = list(self._flow.definitions)
        later = set(defined[defined.index(search.index) :])
        opened = self._opened(value)
        if isinstance(opened, ir.Call) and opened.builtin in (MULTIPLY, DIVIDE):
            a, b = opened.operands
            for rest, by in [(a, b), (b, a)][: 1 + (opened.builtin is MULTIPLY)]:
                if later.isdisjoint(ir.variables(by)):
                    rest, scales = self._unscaled(rest, search)
                    return rest, [*scales, (opened.builtin, by)]
        return opened, []
