"""Forward mode: computes each active value's tangent beside the value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from opforge import ir
from opforge.ir import builtins
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active


def jvp(
    block: ir.Block,
    active: Active,
    seeds: Mapping[ir.Expr, ir.Expr],
    shadows: Mapping[ir.Buffer, ir.Buffer],
) -> ir.Block:
    """A block that yields the tangents of what this one yields.

    It must be in A-normal form, and reduce or accumulate active values only by adding.
    `shadows` has the buffer that holds each active buffer's tangents.
    """
    count = len(block.yields)
    found = _ForwardMode(active, dict(seeds), shadows).block(block, [True] * count)
    return ir.Block(found.statements, found.yields[count:])


@dataclass
class _ForwardMode:
    active: Active
    tangents: dict[ir.Expr, ir.Expr]
    shadows: Mapping[ir.Buffer, ir.Buffer]
    builder: ir.Builder = field(default_factory=ir.Builder)

    def block(self, block: ir.Block, flags: Sequence[bool]) -> ir.Block:
        """Yields, after its own values, the tangents of the flagged ones."""
        with self.builder.block() as statements:
            for statement in block.statements:
                self._statement(statement)
        tangents = map(self._tangent, compress(block.yields, flags))
        return ir.Block(tuple(statements), (*block.yields, *tangents))

    def _tangent(self, value: ir.Expr) -> ir.Expr:
        return self.tangents.get(value) or rules.zero(value)

    def _statement(self, statement: ir.Statement) -> None:
        emit, defined = self.builder.emit, ir.defined(statement)
        flags = [var in self.active for var in defined]
        new = tuple(map(rules.derivative_of, compress(defined, flags)))
        self.tangents.update(zip(compress(defined, flags), new, strict=True))
        if not ir.blocks(statement):
            emit(statement)
        match statement:
            case ir.Let(var) if new:
                tangent = self._let(statement)
                self.tangents[var] = self.builder.bind(tangent, f"d_{var.name}")
            case ir.Load(_, buffer, subscripts) if new:
                emit(ir.Load(new[0], self.shadows[buffer], subscripts))
            case ir.Store(buffer, _, value) if buffer.root in self.active:
                shadow, tangent = self.shadows[buffer], self._tangent(value)
                emit(replace(statement, buffer=shadow, value=tangent))
            case ir.If(condition, then, otherwise):
                sides = self.block(then, flags), self.block(otherwise, flags)
                emit(ir.If(condition, *sides, defined + new))
            case ir.For(initial=initial) | ir.Loop(initial=initial):
                initial += tuple(map(self._tangent, compress(initial, flags)))
                loop = replace(statement, carried=defined + new, initial=initial)
                if isinstance(loop, ir.Loop):
                    loop = replace(loop, test=self.block(loop.test, ()))
                elif ways := loop.combine:
                    loop = replace(loop, combine=ways + (builtins.ADD,) * len(new))
                emit(replace(loop, body=self.block(loop.body, flags)))

    def _let(self, let: ir.Let) -> ir.Expr:
        operands, value = ir.operands(let.value), let.value
        if isinstance(value, ir.Select):
            return ir.select(value.condition, *map(self._tangent, operands[1:]))
        terms = [
            rules.apply_slope(self.builder, let, at, self.tangents[operands[at]])
            for at in rules.differentiable_operands(value)
            if operands[at] in self.tangents
        ]
        return ir.cast(rules.add_up(terms or [self._tangent(value)]), let.var.type)
