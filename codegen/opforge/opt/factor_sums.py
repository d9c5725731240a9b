"""Takes a factor of the chain rule out of a sum that would wait for it.

    d_var = sum(...)                           d_var = sum(...)
    d_mean = sum(d_var * (x[n] - mean))   ->   d_mean = d_var * sum(x[n] - mean)

The two sums are then independent, and `loops/fuse.py` makes one pass of them.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.dataflow import split_dependent
from opforge.ir.builtins import ADD, NEGATE, SUBTRACT
from opforge.ir.strong_zeros import STRONG_MULTIPLY
from opforge.opt.dce import eliminate_dead_code


def factor_sums(block: ir.Block) -> ir.Block:
    done: list[ir.Statement] = []
    for each in block.statements:
        if isinstance(each, ir.For) and each.combine == (ADD,):
            done += _factored(each, done)
        else:
            done.append(ir.map_blocks(each, factor_sums))
    return ir.Block(tuple(done), block.yields)


def _factored(loop: ir.For, before: list[ir.Statement]) -> list[ir.Statement]:
    def is_sibling(each: ir.Statement) -> bool:
        is_sum = isinstance(each, ir.For) and ADD in each.combine
        return is_sum and ir.ranges(each)[0].stop is loop.stop

    if not any(map(is_sibling, before)):
        return [loop]
    _, later = split_dependent(before, is_sibling)
    awaited = ir.definitions(*later).keys() & ir.free_variables(loop)
    if len(awaited) != 1:
        return [loop]
    [factor], [total] = awaited, loop.carried
    if ir.contains(ir.Effect, loop) or not (plain := _without(factor, loop)):
        return [loop]
    own = replace(total)
    product = ir.Call(STRONG_MULTIPLY, (factor, own))
    return [replace(plain, carried=(own,)), ir.Let(total, product)]


def _without(factor: ir.Var, loop: ir.For) -> ir.For | None:
    """The sum, or the nest of sums, with each term divided by the factor."""
    _, scaled = split_dependent(loop.body.statements, lambda _: False, [factor])
    match scaled:
        case [ir.For(combine=loop.combine, carried=loop.body.yields) as inner]:
            if not (plain := _without(factor, inner)):
                return None
            own = (plain if each is inner else each for each in loop.body.statements)
            return replace(loop, body=ir.Block.of(*own, yields=loop.body.yields))
    values = {let.var: let.value for let in scaled if isinstance(let, ir.Let)}
    varying = {factor, *ir.definitions(*scaled)}

    def divided(term: ir.Expr) -> ir.Expr | None:
        """None unless the factor multiplies all of the term."""
        if isinstance(term, ir.Var):
            return divided(values[term]) if term in values else None
        if not isinstance(term, ir.Call):
            return None
        if term.builtin is STRONG_MULTIPLY and factor in term.operands:
            rest = term.operands[term.operands[0] is factor]
            return rest if varying.isdisjoint(ir.variables(rest)) else None
        if term.builtin not in (ADD, SUBTRACT, NEGATE):
            return None
        parts = tuple(filter(None, map(divided, term.operands)))
        return (
            ir.Call(term.builtin, parts) if len(parts) == term.builtin.arity else None
        )

    if not (term := divided(loop.body.yields[0])):
        return None
    return replace(loop, body=eliminate_dead_code(replace(loop.body, yields=(term,))))
