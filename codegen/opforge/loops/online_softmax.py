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
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations

from opforge import ir
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import walk_with_nests
from opforge.analysis.value_numbers import ValueNumbers
from opforge.ir.builtins import ADD, DIVIDE, FUNCTIONS, MAX, MULTIPLY, SUBTRACT, Builtin
from opforge.ir.remarks import names, remark
from opforge.loops.fuse import has_same_range
from opforge.opt.slicing import clone

_RATES = {FUNCTIONS["exp"]: 1.0, FUNCTIONS["exp2"]: math.log(2)}

_Scales = list[tuple[Builtin, ir.Expr]]
"""What a value is multiplied or divided by, in turn."""


def fuse_peak_and_mass(stage: ir.Stage) -> list[ir.Statement]:
    assert stage.schedule
    every = walk_with_nests(stage.body)
    loops = [s for s, nest in every if isinstance(s, ir.For) and s.combine and not nest]
    if not stage.schedule.is_shareable or not any(MAX in s.combine for s in loops):
        return [stage]
    matcher = _Matcher(stage)
    fused: dict[ir.Var, list[ir.Statement]] = {}
    for first, second in combinations(loops, 2):
        if first.index not in fused and (softmax := matcher.match(first, second)):
            fused[first.index], fused[second.index] = softmax.fused()
    body = ir.rewrite_each(ir.For, stage.body, lambda s: fused.get(s.index, [s]))
    return [replace(stage, body=body)]


def unfuse_within_chunks(stage: ir.Stage) -> list[ir.Statement]:
    """The loops that merge the chunks stay as they are."""
    assert stage.schedule
    rows, is_split = set(stage.schedule.row_loops), stage.schedule.is_split

    def unfuse(loop: ir.For) -> list[ir.Statement]:
        if loop.combine[-1:] != (ir.MASS,) or type(loop.body.yields[-1]) is ir.Var:
            return [loop]
        cut = -1 - (loop.combine[-2] is ir.RATE)
        terms, totals = loop.body.yields, loop.carried
        peak, mass, index = totals[cut - 1], totals[-1], replace(loop.index)
        if is_split:
            remark(f"finds {names([peak, mass])} of a long row in one pass")
        rows.update([index] if loop.index in rows else [])

        def shifted(expr: ir.Expr) -> ir.Expr:
            match expr:
                case ir.Call(builtin, (a, b)) if builtin is SUBTRACT and a is b:
                    return a - peak
            return ir.map_operands(expr, shifted)

        search = replace(loop.body, yields=terms[:cut])
        added = replace(loop.body, yields=(shifted(terms[-1]),))
        again = ir.Range(index, loop.start, loop.stop)
        return [
            ir.reduction(loop.range, search, totals[:cut], *loop.combine[:cut]),
            *map(ir.Let, totals[cut:-1], terms[cut:-1]),
            ir.reduction(again, clone(added, {loop.index: index}), [mass], ADD),
        ]

    body = ir.rewrite_each(ir.For, stage.body, unfuse)
    schedule = replace(stage.schedule, row_loops=frozenset(rows))
    return [replace(stage, body=body, schedule=schedule)]


def _scaled(value: ir.Expr, scales: _Scales) -> ir.Expr:
    return reduce(lambda so_far, by: ir.call(by[0], so_far, by[1]), scales, value)


@dataclass(frozen=True)
class _Softmax:
    """`sum(exp((x * before - shift) * after) if mask)`, beside `max(x if mask)`."""

    search: ir.For
    place: int
    """That of the peak among the values of the search."""
    total: ir.Var
    mask: ir.Expr
    exp: Builtin
    before: _Scales
    shift: ir.Expr
    after: _Scales

    def fused(self) -> tuple[list[ir.Statement], list[ir.Statement]]:
        """What replaces each of the two loops."""
        loop, dtype, inside = self.search, self.total.type, ir.Builder()
        values = list(zip(loop.combine, loop.carried, loop.body.yields, strict=True))
        _, peak, x = values[self.place]
        if self.before or ir.WINNER in loop.combine:
            peak, lowest = replace(peak), ir.identity(MAX, dtype)
            x = ir.select(self.mask, _scaled(x, self.before), lowest)
        else:
            del values[self.place]
        values.append((MAX, peak, x := inside.bind(x, "score")))
        rate = _scaled(ir.constant(_RATES[self.exp], dtype), self.after)
        if not ir.is_number(rate, 1):
            values.append((ir.RATE, ir.Var("rate", dtype), rate))
        # Each element is a row of its own, and so its own peak.
        rise = ir.Call(self.exp, (_scaled(ir.Call(SUBTRACT, (x, x)), self.after),))
        term, mass = ir.select(self.mask, rise, ir.identity(ADD, dtype)), self.total
        values.append((ir.MASS, own := replace(mass), term))

        ways, totals, terms = zip(*values, strict=True)
        body = ir.Block((*loop.body.statements, *inside.statements), terms)
        value = own if self.shift is peak else ir.rescale(own, peak, self.shift, rate)
        if self.before:  # The winner's own term is NaN unless the shift is finite.
            value = ir.select(ir.equal(own, 0), own, value + (self.shift - self.shift))
        return [ir.reduction(loop.range, body, totals, *ways)], [ir.Let(mass, value)]


class _Matcher:
    def __init__(self, stage: ir.Stage) -> None:
        self._flow = Dataflow(stage)
        self._number = ValueNumbers(*stage.body.statements).of

    def match(self, search: ir.For, adding: ir.For) -> _Softmax | None:
        """Only a sum that has its loop to itself gains, since that loop goes."""
        if adding.combine != (ADD,) or ir.contains(ir.Effect, search, adding):
            return None
        if not (has_same_range(search, adding) and self._flow.is_fixed(search.index)):
            return None
        return next(self._matches(search, adding), None)

    def _matches(self, search: ir.For, adding: ir.For) -> Iterator[_Softmax]:
        mask, term = self._unmasked(adding.body.yields[0], 0)
        if not (isinstance(term, ir.Call) and term.builtin in _RATES):
            return
        difference, after = self._unscaled(term.operands[0], search)
        if not (isinstance(difference, ir.Call) and difference.builtin is SUBTRACT):
            return
        (x, shift), [total] = difference.operands, adding.carried
        unshifted, before = self._unscaled(shift, search)
        is_falling = all(isinstance(by, ir.Const) and by.value > 0 for _, by in after)
        if before and not is_falling:
            return
        for at, peak in enumerate(search.carried):
            searched = search.body.yields[at]
            own, inner = self._unmasked(searched, -math.inf)
            own, inner = (ir.TRUE, searched) if mask is ir.TRUE else (own, inner)
            if (
                search.combine[at] is MAX
                and self._is_peak(unshifted, peak, is_falling)
                and self._number(own) == self._number(mask)
                and self._number(_scaled(inner, before)) == self._number(x)
            ):
                shift = _scaled(unshifted, before)
                exp = term.builtin
                yield _Softmax(search, at, total, own, exp, before, shift, after)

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
