"""Restates the branches in a loop's body, such as a stencil's tests for its border."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import has_loop
from opforge.analysis.substitution import inline_lets
from opforge.ir import builtins
from opforge.opt.code_motion import hoist
from opforge.opt.cse import number_values
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType

# Arithmetic that costs no more than this may run whether or not its branch is taken.
_CHEAP = 8


def assume(block: ir.Block, values: Mapping[ir.Var, ir.Expr]) -> ir.Block:
    """The code for given values of some variables, without the branches they decide."""

    def decide(branch: ir.If) -> list[ir.Statement]:
        if (holds := ir.known(branch.condition)) is None:
            return [branch]
        side = branch.then if holds else branch.otherwise
        return [*side.statements, *map(ir.Let, branch.results, side.yields)]

    decided = ir.rewrite_each(ir.If, ir.substitute(block, values), decide)
    return eliminate_dead_code(decided)


def flatten_tests(block: ir.Block) -> ir.Block:
    """Makes `a and b` one value, and computes indices and tests as early as it can."""

    def is_cheap(each: ir.Let | ir.Load) -> bool:
        is_index = isinstance(each, ir.Let) and not each.var.type.is_float
        return is_index and ir.cost(*ir.expressions(each)) <= _CHEAP

    def change(each: ir.Statement) -> list[ir.Statement]:
        if not isinstance(each, ir.If | ir.For):
            return [each]
        match hoist(each, is_cheap):
            case [*moved, ir.If(test, ir.Block((), a), ir.Block((), b), results)]:
                picked = (ir.select(test, *two) for two in zip(a, b, strict=True))
                return [*moved, *map(ir.Let, results, picked)]
            case other:
                return other

    return eliminate_dead_code(number_values(ir.rewrite(block, change)))


def sink_additions(loop: ir.For) -> ir.For:
    """`total + (x if test else 0)` becomes `total + x if test else total`.

    A sum starts at +0 and so is never -0, which alone would change by adding a zero.
    """

    def add(block: ir.Block, at: int, total: ir.Var, term: ir.Expr) -> ir.Block:
        statements, value = list(block.statements), total + term
        for place, each in enumerate(statements):
            if isinstance(each, ir.If) and term in each.results:
                then, otherwise = ir.incoming(each, term)
                if ir.is_number(otherwise, 0):
                    a, b = (
                        replace(s, yields=(*s.yields, total)) for s in ir.blocks(each)
                    )
                    a, value = add(a, len(each.results), total, then), replace(total)
                    statements[place] = ir.If(
                        each.condition, a, b, (*each.results, value)
                    )
        return ir.Block.of(
            *statements, yields=(*block.yields[:at], value, *block.yields[at + 1 :])
        )

    body, is_sum = loop.body, loop.order is not ir.Order.SEQUENTIAL
    for at, total in enumerate(loop.carried if is_sum else ()):
        match body.yields[at]:
            case ir.Call(builtins.ADD, (first, term)) if first is total:
                body = add(body, at, total, term)
    return replace(loop, body=body)


def split_guards(block: ir.Block, is_inner: Callable[[ir.Expr], bool]) -> ir.Block:
    """`if a and b` becomes `if a: if b`, where it has no `else`."""
    tests = _tests(*block.statements)

    def split(branch: ir.If) -> list[ir.Statement]:
        parts = _conjuncts(branch.condition, tests)
        outer = [part for part in parts if not is_inner(part)]
        if branch.otherwise.statements or len(outer) in (0, len(parts)):
            return [branch]
        own, rest = tuple(map(replace, branch.results)), filter(is_inner, parts)
        then = ir.Block((replace(branch, condition=ir.every(rest), results=own),), own)
        return [replace(branch, condition=ir.every(outer), then=then)]

    return ir.rewrite_each(ir.If, block, split)


def unswitch(loop: ir.For) -> ir.Statement:
    """Gives the interior a copy of the loop, without the tests that it cannot change.

    The loop as it was remains for the border, and is right for the interior too.
    """
    inner, tests = ir.definitions(loop).keys(), _tests(loop)
    fixed: dict[Hashable, ir.Expr] = {}

    def relax(branch: ir.If) -> list[ir.Statement]:
        if branch.otherwise.statements:
            return [branch]
        rest = []
        for part in _conjuncts(branch.condition, tests):
            if inner.isdisjoint(ir.variables(part)):
                fixed[ir.structural_key(part)] = part
            else:
                rest.append(part)
        return [replace(branch, condition=ir.every(rest))]

    border = ir.Block((loop,), loop.carried)
    interior = assume(ir.rewrite_each(ir.If, border, relax), {})
    if not fixed:
        return loop
    return ir.If(ir.every(fixed.values()), clone(interior), clone(border), loop.carried)


def _tests(*statements: ir.Statement) -> dict[ir.Var, ir.Let]:
    lets = ir.find(ir.Let, *statements)
    return {let.var: let for let in lets if let.var.type is DType.bool}


def _conjuncts(condition: ir.Expr, tests: Mapping[ir.Var, ir.Let]) -> list[ir.Expr]:
    parts = ir.implied(inline_lets(condition, tests), True)
    return [part if holds else ~part for part, holds in parts]


def dissolve(branch: ir.If) -> list[ir.Statement]:
    """Runs both sides, and confines their accesses and checks by the condition.

    A plain branch inside takes the condition on, and stays.
    """

    def confine(each: ir.Statement, test: ir.Expr) -> ir.Statement:
        match each:
            case ir.Load() | ir.Store():
                return replace(each, where=each.where & test)
            case ir.Check():
                return replace(each, condition=ir.select(test, each.condition, ir.TRUE))
            case ir.If(otherwise=ir.Block(())) if not has_loop(each):
                return replace(each, condition=each.condition & test)
        return ir.map_blocks(each, lambda block: confined(block, test))

    def confined(block: ir.Block, test: ir.Expr) -> ir.Block:
        return replace(
            block, statements=tuple(confine(s, test) for s in block.statements)
        )

    builder = ir.Builder()
    test = builder.bind(branch.condition, "is_taken")
    a, b = confined(branch.then, test), confined(branch.otherwise, ~test)
    picked = (ir.select(test, *two) for two in zip(a.yields, b.yields, strict=True))
    lets = map(ir.Let, branch.results, picked)
    return [*builder.statements, *a.statements, *b.statements, *lets]
