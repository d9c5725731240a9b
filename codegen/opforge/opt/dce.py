"""Dead code elimination: removes what nothing that matters depends on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

from opforge import ir


def eliminate_dead_code(block: ir.Block) -> ir.Block:
    """Keeps the yields and every effect, such as a store or a check."""
    return _propagate_copies(_Liveness().block(block, [True] * len(block.yields)))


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
    buffers, count = set(results), -1
    while count < len(buffers):
        count = len(buffers)
        kept = _Liveness(buffers).block(block, [True] * len(block.yields))
    return _propagate_copies(kept)


def _propagate_copies(block: ir.Block) -> ir.Block:
    """Drops the variables that only rename a value, which would clutter the output."""
    copies: dict[ir.Var, ir.Expr] = {}

    def expr(value: ir.Expr) -> ir.Expr:
        return ir.with_values(value, copies) if copies else value

    def visit(inner: ir.Block) -> ir.Block:
        statements = []
        for each in inner.statements:
            if copies or ir.blocks(each):
                each = ir.map_statement(each, expr, visit)
            if type(each) is ir.Let and type(each.value) is ir.Var:
                copies[each.var] = each.value
            else:
                statements.append(each)
        return ir.Block.of(*statements, yields=map(expr, inner.yields))

    return visit(block)


class _Liveness:
    """Walks backward. With `buffers`, only those are live, and it adds to them."""

    def __init__(self, buffers: set[ir.Buffer] | None = None) -> None:
        self._buffers = buffers
        self._live: set[ir.Var] = set()

    def block(self, block: ir.Block, keep: list[bool]) -> ir.Block:
        """Keeps the flagged yields."""
        yields = tuple(compress(block.yields, keep))
        self._live.update(ir.variables(*yields))
        kept: list[ir.Statement] = []
        for statement in filter(self._is_live, reversed(block.statements)):
            for trimmed in self._trim(statement):
                if not ir.blocks(trimmed):
                    self._live.difference_update(ir.defined(trimmed))
                self._live.update(ir.variables(*ir.expressions(trimmed)))
                kept.append(trimmed)
        return ir.Block(tuple(reversed(kept)), yields)

    def _is_live(self, statement: ir.Statement) -> bool:
        if type(statement) is ir.Let:
            return statement.var in self._live
        if isinstance(statement, ir.Check) or any(self._flags(statement)):
            return True
        if self._buffers is None:
            return ir.contains(ir.Effect, statement)
        writes = (
            s for s in ir.within(statement) if isinstance(s, ir.Store | ir.Declare)
        )
        return any(
            (s.buffer.root if isinstance(s, ir.Store) else s.buffer) in self._buffers
            for s in writes
        )

    def _flags(self, statement: ir.Statement) -> list[bool]:
        """Which of the variables that it defines are needed."""
        keep = [var in self._live for var in ir.defined(statement)]
        ways = statement.combine if isinstance(statement, ir.For) else ()
        for at in reversed(range(1, len(ways))):
            keep[at - 1] |= keep[at] and ways[at] in ir.FOLLOWERS
        return keep

    def _trim(self, statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.Let():
                pass
            case ir.If():
                return self._branch(statement)
            case ir.For() | ir.Loop():
                return [self._loop(statement)]
            case ir.Relay(results, _, body):
                return [
                    replace(statement, body=self.block(body, [True] * len(results)))
                ]
            case ir.Stage(body=body):
                return [replace(statement, body=self.block(body, []))]
            case (
                ir.Load(_, read)
                | ir.Store(read)
                | ir.Declare(start=ir.Buffer() as read)
            ):
                if self._buffers is not None:
                    self._buffers |= {read, read.root}
        return [statement]

    def _branch(self, branch: ir.If) -> list[ir.Statement]:
        keep, condition = self._flags(branch), branch.condition
        results = tuple(compress(branch.results, keep))
        a, b = (self.block(side, keep) for side in ir.blocks(branch))
        if a.statements or b.statements or ir.cost(*a.yields, *b.yields):
            return [ir.If(condition, a, b, results)]
        pairs = zip(a.yields, b.yields, strict=True)
        return list(map(ir.Let, results, (ir.select(condition, *two) for two in pairs)))

    def _loop(self, loop: ir.For | ir.Loop) -> ir.Statement:
        keep = None
        while keep != (keep := self._flags(loop)):
            kept = replace(loop, body=self.block(loop.body, keep))
            if isinstance(kept, ir.Loop):
                kept = replace(kept, test=self.block(kept.test, [True]))
        if isinstance(kept, ir.For):
            kept = replace(kept, combine=tuple(compress(kept.combine, keep)))
        carried, initial = compress(loop.carried, keep), compress(loop.initial, keep)
        return replace(kept, carried=tuple(carried), initial=tuple(initial))
