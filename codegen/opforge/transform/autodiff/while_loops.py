"""Turns a `while` loop that counts into a `for` loop, which reverse mode can tape.

while j > 0 and best[j - 1] < x:        for turn in range(first_j):
    ...                                     if goes_on:
    j -= 1                                      j = first_j - turn
                                                ...
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers
from opforge.analysis.prover import Facts, conjuncts
from opforge.analysis.substitution import from_outside
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.spec.dtypes import DType
from opforge.transform.autodiff.activity import Active

# For each comparison, the sign of the step that ends it, and whether it is strict.
_COMPARISONS = {
    builtins.LESS: (1, True),
    builtins.LESS_EQUAL: (1, False),
    builtins.GREATER: (-1, True),
    builtins.GREATER_EQUAL: (-1, False),
}
_PAST_BOUND = "a 'while' loop that starts past the bound of its '!=' has no derivative"


class _Count(NamedTuple):
    step: int
    passes: ir.Expr
    """The most that the test allows."""
    may_miss: bool
    """Whether the test is `!=`, which allows any number to a start past the bound."""


def count_while_loops(
    work: ir.Block, active: Active, sizes: frozenset[ir.Var]
) -> ir.Block | None:
    """Only those that have a derivative, or read what their stage may overwrite."""
    counted: dict[ir.Var, _Count] = {}
    for stage in work.statements:
        for loop in ir.find(ir.Loop, stage):
            is_active = not active.isdisjoint({*loop.carried, *stored_buffers(loop)})
            if is_active or loaded_buffers(loop) & stored_buffers(stage):
                ints = SymbolicInts.of(work, sizes, wraps=True)
                found = sorted(_counters(ints, loop), key=lambda pair: pair[1].may_miss)
                counted |= found[:1]

    def change(loop: ir.Loop) -> list[ir.Statement]:
        counter = next((var for var in loop.carried if var in counted), None)
        return _as_for(loop, counter, counted[counter]) if counter else [loop]

    return ir.rewrite_each(ir.Loop, work, change) if counted else None


def _counters(ints: SymbolicInts, loop: ir.Loop) -> Iterator[tuple[ir.Var, _Count]]:
    """The variables that each pass moves by one, toward a bound that the test sets."""
    tests = list(_implied(ints, loop.test.yields[0]))
    following = dict(zip(loop.carried, loop.body.yields, strict=True))
    # A pass that sets the flag of a `break` is the last, and need not move the counter.
    flags = [
        (following[t], way)
        for t, way in tests
        if isinstance(t, ir.Var) and t in following
    ]
    facts = Facts(ints).given(*(flag if way else ~flag for flag, way in flags))
    inner = ir.definitions(loop)
    for var, first in zip(loop.carried, loop.initial, strict=True):
        if var.type is not DType.i64:
            continue
        steps = (n for n in (1, -1) if facts.proves(ir.equal(following[var], var + n)))
        step = next(steps, 0)
        for test, holds in tests if step else ():
            for room, may_miss in _rooms(test, holds):
                if gap := from_outside(room, inner, var):
                    later = ir.with_values(gap, {var: var + step})
                    if (ints.value(gap) - ints.value(later)).constant == 1:
                        passes = ir.with_values(gap, {var: first})
                        yield var, _Count(step, passes, may_miss)


def _implied(ints: SymbolicInts, test: ir.Expr) -> Iterator[tuple[ir.Expr, bool]]:
    """The parts of a test. `j and ...` is an integer, which is zero if `j` is."""
    for part, holds in conjuncts(ints, test, True):
        yield part, holds
        match part:
            case ir.Call(builtins.NOT_EQUAL, (number, ir.Const(0))) if holds:
                if isinstance(choice := ints.resolved(number), ir.Select):
                    facts = Facts(ints).given(~choice.condition)
                    if facts.proves(ir.equal(choice.otherwise, 0)):
                        yield from _implied(ints, choice.condition)


def _rooms(test: ir.Expr, holds: bool) -> Iterator[tuple[ir.Expr, bool]]:
    """Integers at whose zero a test gives way, and whether it may hold below that."""
    match test:
        case ir.Call(builtin, (a, b)) if a.type is DType.i64:
            if builtin is (builtins.NOT_EQUAL if holds else builtins.EQUAL):
                yield from ((a - b, True), (b - a, True))
            elif builtin in _COMPARISONS:
                sign, is_strict = _COMPARISONS[builtin]
                room = b - a if (sign > 0) == holds else a - b
                yield room + int(is_strict != holds), False


def _as_for(loop: ir.Loop, counter: ir.Var, count: _Count) -> list[ir.Statement]:
    step, passes, may_miss = count
    turn, goes_on = ir.index(f"{counter.name}_turn"), ir.Var("goes_on", DType.bool)
    first, own = loop.initial[loop.carried.index(counter)], replace(counter)
    ended = ir.Block(yields=(*loop.carried, ir.FALSE))

    def guarded(condition: ir.Expr, then: ir.Block, *before: ir.Statement) -> ir.Block:
        results = tuple(replace(var) for var in (*loop.carried, goes_on))
        return ir.Block((*before, ir.If(condition, then, ended, results)), results)

    test, body = (ir.substitute(block, {counter: own}) for block in ir.blocks(loop))
    moved = ir.Let(own, first + turn if step > 0 else first - turn)
    body = replace(body, yields=(*body.yields, ir.TRUE))
    each = guarded(goes_on, guarded(test.yields[0], body, moved, *test.statements))
    carried, initial = (*loop.carried, goes_on), (*loop.initial, ir.TRUE)
    checks = [ir.Check(passes >= 0, _PAST_BOUND)] if may_miss else []
    return [
        *checks,
        ir.For(turn, ir.ZERO, passes, each, carried=carried, initial=initial),
    ]
