"""Forward mode: computes each active value's tangent beside the value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from opforge import ir
from opforge.ir import builtins
from opforge.opt import anf
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Location


def jvp(
    block: ir.Block,
    active: frozenset[Location],
    seeds: Mapping[ir.Var, ir.Expr],
    shadows: Mapping[ir.Buffer, ir.Buffer],
) -> ir.Block:
    """A block that yields the tangents of what this one yields.

    It must be in A-normal form, and reduce or accumulate active values only by adding.
    `shadows` has the buffer that holds each active buffer's tangents.
    """
    found = _ForwardMode(active, dict(seeds), shadows).block(
        block, [True] * len(block.yields)
    )
    return ir.Block(found.statements, found.yields[len(block.yields) :])


class _ForwardMode:
    def __init__(
        self,
        active: frozenset[Location],
        tangents: dict[ir.Var, ir.Expr],
        shadows: Mapping[ir.Buffer, ir.Buffer],
    ) -> None:
        self._active, self._tangents, self._shadows = active, tangents, shadows
        self._builder = ir.Builder()

    def block(self, block: ir.Block, flags: list[bool]) -> ir.Block:
        """Yields, after its own values, the tangents of the flagged ones."""
        with self._builder.block() as statements:
            for statement in block.statements:
                self._statement(statement)
        return ir.Block(tuple(statements), self._with_tangents(block.yields, flags))

    def _tangent(self, value: ir.Expr) -> ir.Expr:
        found = self._tangents.get(value) if isinstance(value, ir.Var) else None
        return found or rules.zero(value.type)

    def _with_tangents(
        self, values: tuple[ir.Expr, ...], flags: list[bool]
    ) -> tuple[ir.Expr, ...]:
        flagged = (value for value, flag in zip(values, flags, strict=True) if flag)
        return *values, *map(self._tangent, flagged)

    def _define_tangents(self, *variables: ir.Var) -> tuple[ir.Var, ...]:
        new = {v: ir.Var(f"d_{v.name}", v.type) for v in variables if v in self._active}
        self._tangents.update(new)
        return tuple(new.values())

    def _statement(self, statement: ir.Statement) -> None:
        emit = self._builder.emit
        flags = [var in self._active for var in ir.defined(statement)]
        match statement:
            case ir.Let() if any(flags):
                emit(statement)
                self._let(statement)
            case ir.Load(var, buffer, subscripts) if any(flags):
                emit(statement)
                emit(
                    ir.Load(
                        self._define_tangents(var)[0], self._shadows[buffer], subscripts
                    )
                )
            case ir.Store(buffer, _, value) if buffer.root in self._active:
                emit(statement)
                emit(
                    replace(
                        statement,
                        buffer=self._shadows[buffer],
                        value=self._tangent(value),
                    )
                )
            case ir.If(condition, then, otherwise, results):
                sides = self.block(then, flags), self.block(otherwise, flags)
                emit(
                    ir.If(condition, *sides, results + self._define_tangents(*results))
                )
            case ir.For() | ir.Loop():
                initial = self._with_tangents(statement.initial, flags)
                carried = statement.carried + self._define_tangents(*statement.carried)
                if isinstance(statement, ir.Loop):
                    test = self.block(statement.test, [False])
                    statement = replace(statement, test=test)
                elif ways := statement.combine:
                    ways += (builtins.ADD,) * sum(flags)
                    statement = replace(statement, combine=ways)
                body = self.block(statement.body, flags)
                emit(replace(statement, carried=carried, initial=initial, body=body))
            case _:
                emit(statement)

    def _let(self, let: ir.Let) -> None:
        operands, value = ir.operands(let.value), let.value
        if isinstance(value, ir.Select):
            tangent = ir.select(value.condition, *map(self._tangent, operands[1:]))
        else:
            terms = [
                rules.apply_slope(self._builder, let, at, self._tangent(operands[at]))
                for at in rules.differentiable_operands(value)
                if operands[at] in self._tangents
            ]
            tangent = ir.cast(rules.add_up(terms) or self._tangent(value), let.var.type)
        name = anf.UNNAMED if let.var.name == anf.UNNAMED else f"d_{let.var.name}"
        self._tangents[let.var] = self._builder.bind(tangent, name)
