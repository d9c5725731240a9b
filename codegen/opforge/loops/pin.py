"""Pinning: a loop that acts only where its index equals some value runs only there.

for c in grid(C):                  if 0 <= label[n] < C:
    if c == label[n]:                  c = label[n]
        loss[n] -= x[n, c]             loss[n] -= x[n, c]
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.ir.remarks import names, remark
from opforge.opt.slicing import split_invariant


def pin_loops(stage: ir.Stage) -> list[ir.Statement]:
    """The stage's own axes too."""
    gone: list[ir.Var] = []

    def pinned(loop: ir.For) -> list[ir.Statement]:
        gone.extend([loop.index] if (statements := _pin(loop)) else ())
        return statements or [loop]

    def colliding_less(store: ir.Store) -> list[ir.Statement]:
        return [replace(store, collides=store.collides.difference(gone))]

    body = ir.rewrite_each(ir.For, stage.body, pinned)
    for axis in reversed(ir.ranges(stage)):
        statements = pinned(axis.loop(*body.statements))
        body = ir.Block.of(*statements) if axis.index in gone else body
    if not gone or stage.schedule:
        return [stage]
    remark(f"goes straight to the one value of {names(gone)} that passes its test")
    axes = [axis for axis in ir.ranges(stage) if axis.index not in gone]
    return [ir.Stage.over(axes, ir.rewrite_each(ir.Store, body, colliding_less))]


def has_pinned_loop(stage: ir.Stage) -> bool:
    return any(map(_pin, ir.find(ir.For, stage)))


def _pin(loop: ir.For) -> list[ir.Statement] | None:
    tests = (each.condition for each in ir.find(ir.If, loop))
    values = [value for test in tests for value in _equated(test, loop.index)]
    if not values or (loop.carried and not loop.combine) or ir.WINNER in loop.combine:
        return None
    ahead, rest = split_invariant(loop.body, loop.index)
    moving = {loop.index, *ir.definitions(*rest)}
    for value in (v for v in values if moving.isdisjoint(ir.variables(v))):
        if _acts_only_at(loop, value, rest) and _yields_only_at(loop, value, rest):
            break
    else:
        return None

    def guarded(condition: ir.Expr, block: ir.Block, own: tuple[ir.Var, ...]) -> ir.If:
        return ir.If(condition, block, ir.Block((), loop.initial), own)

    taken = ir.Block.of(ir.Let(loop.index, value), *rest, yields=loop.body.yields)
    terms = tuple(map(replace, loop.carried)) if ahead else loop.carried
    once = guarded(ir.in_range(value, loop.start, loop.stop), taken, terms)
    if not ahead:
        return [once]
    whole = ir.Block.of(*ahead, once, yields=terms)
    return [guarded(loop.start < loop.stop, whole, loop.carried)]


def _equated(condition: ir.Expr, index: ir.Var) -> list[ir.Expr]:
    """What an index equals where a condition holds."""
    return [
        b if a is index else a
        for test, holds in ir.implied(condition, True)
        if isinstance(test, ir.Call) and test.builtin is builtins.EQUAL and holds
        for a, b in [test.operands]
        if index in (a, b)
    ]


def _tests(branch: ir.Statement, loop: ir.For, value: ir.Expr) -> bool:
    found = _equated(branch.condition, loop.index) if isinstance(branch, ir.If) else ()
    return ir.structural_key(value) in map(ir.structural_key, found)


def _acts_only_at(loop: ir.For, value: ir.Expr, statements: list[ir.Statement]) -> bool:
    return all(
        not isinstance(each, ir.Effect)
        and all(
            _acts_only_at(loop, value, list(block.statements))
            for block in ir.blocks(each)[_tests(each, loop, value) :]
        )
        for each in statements
    )


def _yields_only_at(loop: ir.For, value: ir.Expr, body: list[ir.Statement]) -> bool:
    """Whether every other iteration gives each reduction its identity."""
    others = {
        var: ir.structural_key(otherwise)
        for each in body
        if isinstance(each, ir.If) and _tests(each, loop, value)
        for var, otherwise in zip(each.results, each.otherwise.yields, strict=True)
    }
    return all(
        isinstance(term, ir.Var) and others.get(term) == ir.structural_key(identity)
        for term, identity in zip(loop.body.yields, loop.initial, strict=True)
    )
