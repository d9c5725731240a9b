"""Dead store elimination: slices a body down to what some of its buffers depend on.

Unlike `dce`, which keeps every effect, this tracks the liveness of buffers too. It
drops the declaration and the stores of a temporary that nothing live reads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import compress

from opforge import ir


def filter_stores(
    statements: Iterable[ir.Statement], keep: Callable[[ir.Store], bool]
) -> tuple[ir.Statement, ...]:
    def kept(statement: ir.Statement) -> list[ir.Statement]:
        is_dropped = isinstance(statement, ir.Store) and not keep(statement)
        return [] if is_dropped else [statement]

    return ir.rewrite(ir.Block(tuple(statements)), kept).statements


def remove_stores(statements: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
    return filter_stores(statements, lambda _: False)


def eliminate_dead_stores(
    block: ir.Block, results: Collection[ir.Buffer] | None = None
) -> ir.Block:
    """Keeps what the yields and `results`, by default the result tensors, depend on.

    A check does not keep a loop or a branch alive, since the forward op has passed it.
    It stays where the code around it does, because the prover can use its condition.
    """
    if results is None:
        declared = (s.buffer for s in block.statements if isinstance(s, ir.Declare))
        results = [b for b in declared if b.role is ir.Role.RESULT and not b.base]
    liveness = _Liveness({*results})
    while True:
        count = len(liveness.buffers)
        liveness.variables.clear()
        kept = liveness.block(block, [True] * len(block.yields))
        if count == len(liveness.buffers):
            return kept


class _Liveness:
    def __init__(self, buffers: set[ir.Buffer]) -> None:
        self.buffers = buffers
        self.variables: set[ir.Var] = set()

    def block(self, block: ir.Block, keep: list[bool]) -> ir.Block:
        yields = tuple(compress(block.yields, keep))
        self.variables.update(ir.variables(*yields))
        statements = []
        for statement in reversed(block.statements):
            if self._is_live(statement):
                statements.append(self._trim(statement))
                self.variables.update(ir.variables(*ir.expressions(statements[-1])))
        return ir.Block(tuple(reversed(statements)), yields)

    def _is_live(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Check():
                return True
            case ir.Declare(buffer):
                return buffer in self.buffers
            case ir.Store(buffer):
                return buffer.root in self.buffers
        return any(self._live_flags(ir.defined(statement))) or any(
            self._is_live(inner)
            for block in ir.blocks(statement)
            for inner in ir.walk(block)
            if isinstance(inner, ir.Store)
        )

    def _live_flags(self, variables: Iterable[ir.Var]) -> list[bool]:
        return [var in self.variables for var in variables]

    def _trim(self, statement: ir.Statement) -> ir.Statement:
        match statement:
            case (
                ir.Load(_, buffer)
                | ir.Store(buffer)
                | ir.Declare(start=ir.Buffer() as buffer)
            ):
                self.buffers |= {buffer, buffer.root}
            case ir.If(condition, then, otherwise, results):
                keep = self._live_flags(results)
                sides = self.block(then, keep), self.block(otherwise, keep)
                return ir.If(condition, *sides, tuple(compress(results, keep)))
            case ir.For() | ir.Loop():
                return self._loop(statement)
        return statement

    def _loop(self, loop: ir.For | ir.Loop) -> ir.Statement:
        while True:
            keep = self._live_flags(loop.carried)
            kept = replace(loop, body=self.block(loop.body, keep))
            if isinstance(kept, ir.Loop):
                kept = replace(kept, test=self.block(kept.test, [True]))
            if keep == self._live_flags(loop.carried):
                break
        if isinstance(kept, ir.For) and not any(keep):
            kept = replace(kept, combine=None)
        carried, initial = compress(loop.carried, keep), compress(loop.initial, keep)
        return replace(kept, carried=tuple(carried), initial=tuple(initial))
