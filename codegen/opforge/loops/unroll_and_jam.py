"""Unroll and jam: runs a few values of one index side by side, to share their work.

On the CPU, working out where each lane of a gather reads costs more than the reading.
An axis that plays no part in it, such as an image's channels, can spread that cost.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.analysis.dataflow import Dataflow

COPIES = 4


def can_jam(body: ir.Block, axis: ir.Range) -> bool:
    """Whether the index is a subscript, and decides no other, nor a branch or loop."""
    subscripts = [s for access in accesses(*body.statements) for s in access.subscripts]
    deciding = [s for s in subscripts if s is not axis.index]
    for statement in ir.walk(body):
        match statement:
            case ir.If(condition) | ir.Loop(test=ir.Block(_, (condition,))):
                deciding.append(condition)
            case ir.For(_, start, stop):
                deciding += [start, stop]
    sources = Dataflow(axis.loop(*body.statements)).sources(*deciding)
    return axis.index in subscripts and axis.index not in sources


def unroll_and_jam(body: ir.Block, axis: ir.Range) -> ir.Block:
    """The body for `COPIES` values of the index, from the one that it is given.

    Its reductions must have been lowered.
    """
    dependent = Dataflow(axis.loop(*body.statements)).dependents(axis.index)
    copies = [{var: replace(var) for var in dependent} for _ in range(COPIES)]

    def repeat(own: Sequence[ir.Var], values: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        """The values of some variables, once for each copy that they have."""
        return tuple(
            ir.with_values(value, copy)
            for var, value in zip(own, values, strict=True)
            for copy in (copies if var in dependent else [{}])
        )

    def jam(statement: ir.Statement) -> Iterator[ir.Statement]:
        own = ir.defined(statement)
        new = tuple(ir.variables(*repeat(own, own)))
        match statement:
            case ir.If(condition, then, otherwise):
                a, b = (
                    replace(s, yields=repeat(own, s.yields)) for s in (then, otherwise)
                )
                yield ir.If(condition, a, b, new)
            case ir.For(body=inner) | ir.Loop(body=inner):
                inner = replace(inner, yields=repeat(own, inner.yields))
                initial = repeat(own, statement.initial)
                yield replace(statement, carried=new, initial=initial, body=inner)
            case _ if dependent.isdisjoint(ir.free_variables(statement)):
                yield statement
            case _:
                yield from (copied(statement, copy) for copy in copies)

    def copied(statement: ir.Statement, copy: dict[ir.Var, ir.Var]) -> ir.Statement:
        [new] = ir.substitute(ir.Block.of(statement), copy).statements
        new = ir.map_definitions(new, copy.__getitem__)
        if isinstance(new, ir.Let) or copy is copies[0]:
            return new
        exists = copy[axis.index] < axis.stop  # The axis may end before the last copy.
        if isinstance(new, ir.Load):
            return replace(new, where=new.where & exists)
        return ir.when(exists, new)[0]

    indices = (ir.Let(c[axis.index], axis.index + n) for n, c in enumerate(copies))
    return ir.Block.of(*indices, *ir.rewrite(body, jam).statements)
