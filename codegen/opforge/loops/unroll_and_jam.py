"""Unroll and jam: runs a few values of one index side by side, to share their work.

On the CPU, working out where each lane of a gather reads costs more than the reading.
An axis that plays no part in it, such as an image's channels, can spread that cost.
In a register tile, the copies share operands and masks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from opforge import ir
from opforge.analysis.accesses import accesses, can_fail, has_loop
from opforge.analysis.dataflow import Dataflow
from opforge.loops.guards import dissolve, unswitch
from opforge.opt.slicing import clone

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


def unroll_and_jam(
    body: ir.Block,
    axis: ir.Range,
    count: int = COPIES,
    *,
    repeats_last: bool = False,
) -> ir.Block:
    """The body for `count` values of the index, from the one that it is given.

    Its reductions must have been lowered, and the index may decide no loop's bounds.
    Copies past the axis's end store nothing. With `repeats_last` they compute the last
    value again, so that their loads need no test. Their inner loops are then
    unswitched too, so that in the interior they share their branches.
    """

    def is_own(branch: ir.If) -> bool:
        return axis.index in flow.sources(branch.condition) and has_loop(branch)

    def part(loop: ir.For) -> list[ir.Statement]:
        is_inner = loop.carried and not has_loop(*loop.body.statements)
        return [unswitch(loop) if is_inner else loop]

    # Dissolving a branch can make the tests inside it depend on the index.
    while True:
        flow = Dataflow(axis.loop(*body.statements))
        if not any(map(is_own, ir.find(ir.If, *body.statements))):
            break
        body = ir.rewrite_each(ir.If, body, lambda s: dissolve(s) if is_own(s) else [s])
    if repeats_last:
        body = ir.rewrite_each(ir.For, body, part)
    return _Jam(body, axis, count, repeats_last).whole()


class _Jam:
    def __init__(
        self, body: ir.Block, axis: ir.Range, count: int, repeats_last: bool
    ) -> None:
        self._body, self._axis, self._repeats_last = body, axis, repeats_last
        self._dependent = Dataflow(axis.loop(*body.statements)).dependents(axis.index)
        self._copies = [{v: replace(v) for v in self._dependent} for _ in range(count)]

    def whole(self) -> ir.Block:
        index, last = self._axis.index, self._axis.stop - 1
        indices = (
            ir.Let(
                copy[index], ir.minimum(at, last) if n and self._repeats_last else at
            )
            for n, copy in enumerate(self._copies)
            for at in [index + n]
        )
        return ir.Block.of(*indices, *self._block(self._body, ()).statements)

    def _is_shared(self, *values: ir.Expr) -> bool:
        return self._dependent.isdisjoint(ir.variables(*values))

    def _each(self, value: ir.Expr) -> list[ir.Expr]:
        return [ir.with_values(value, copy) for copy in self._copies]

    def _repeat(
        self, own: Sequence[ir.Var], values: Sequence[ir.Expr]
    ) -> tuple[ir.Expr, ...]:
        """The values of some variables, once for each copy that they have."""
        return tuple(
            ir.with_values(value, copy)
            for var, value in zip(own, values, strict=True)
            for copy in (self._copies if var in self._dependent else [{}])
        )

    def _block(self, block: ir.Block, results: Sequence[ir.Var]) -> ir.Block:
        statements = (new for each in block.statements for new in self._statement(each))
        return ir.Block.of(*statements, yields=self._repeat(results, block.yields))

    def _statement(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        own = ir.defined(statement)
        new = tuple(ir.variables(*self._repeat(own, own)))
        match statement:
            case ir.If(test) if self._is_shared(test):
                a, b = (self._block(side, own) for side in ir.blocks(statement))
                yield ir.If(test, a, b, new)
            case ir.If(test) if has_loop(statement):  # `unswitch` has made it.
                a, b = (self._block(side, own) for side in ir.blocks(statement))
                yield ir.If(ir.every(self._each(test)), a, b, new)
            case ir.If():
                *shared, branch = self._share(statement)
                yield from (*shared, *self._copied(branch))
            case ir.For(body=inner) | ir.Loop(body=inner):
                inner = self._block(inner, own)
                initial = self._repeat(own, statement.initial)
                loop = replace(statement, carried=new, initial=initial, body=inner)
                if isinstance(loop, ir.Loop):
                    ahead = self._block(ir.Block(loop.test.statements), ()).statements
                    loop = replace(loop, test=ir.Block(ahead, loop.test.yields))
                yield loop
            case _ if self._dependent.isdisjoint(ir.free_variables(statement)):
                yield statement
            case ir.Load(var, _, at, where) if self._is_shared(*at):
                one = replace(var)  # Where a copy's predicate fails, any value will do.
                is_wanted = ir.disjunction(self._each(where))
                yield replace(statement, var=one, where=is_wanted)
                yield from (ir.Let(copy[var], one) for copy in self._copies)
            case _:
                yield from self._copied(statement)

    def _share(self, branch: ir.If) -> list[ir.Statement]:
        """What the copies of a branch have in common runs once, if any is taken."""
        is_taken = ir.disjunction(self._each(branch.condition))
        own = set(self._dependent)
        shared: list[ir.Statement] = []
        rest = list(branch.then.statements)
        for each in takewhile(lambda s: not can_fail(s), branch.then.statements):
            if isinstance(each, ir.Let | ir.Load) and own.isdisjoint(
                ir.free_variables(each)
            ):
                rest.remove(each)
                shared.append(
                    replace(each, where=each.where & is_taken)
                    if isinstance(each, ir.Load)
                    else each
                )
            else:
                own.update(ir.defined(each))
        return [
            *shared,
            replace(branch, then=ir.Block(tuple(rest), branch.then.yields)),
        ]

    def _copied(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        for n, copy in enumerate(self._copies):
            new = ir.map_statement(
                statement,
                partial(ir.with_values, values=copy),
                partial(clone, values=copy),
            )
            new = ir.map_definitions(new, copy.__getitem__)
            at = self._axis.index + n if self._repeats_last else copy[self._axis.index]
            exists = at < self._axis.stop
            guard = partial(self._guard, exists)
            yield from ir.rewrite(ir.Block.of(new), guard).statements if n else [new]

    def _guard(self, exists: ir.Expr, each: ir.Statement) -> list[ir.Statement]:
        if isinstance(each, ir.Store) or (
            isinstance(each, ir.Check) and not self._repeats_last
        ):
            return ir.when(exists, each)
        if isinstance(each, ir.Load) and not self._repeats_last:
            return [replace(each, where=each.where & exists)]
        return [each]
