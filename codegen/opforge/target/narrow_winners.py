"""Carries the indices that a search remembers in 32 bits.

After `narrow_indices`, a loop's index is below 2**30. So is a value that is only chosen
among such indices and small constants. The highest i64, which stands for no winner,
becomes the highest i32, so the values keep their order.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from opforge import ir
from opforge.graphs import reachable
from opforge.ir import builtins
from opforge.ir.intrinsics import ACROSS, INDICES, REST, TIMES
from opforge.opt.dce import eliminate_dead_code
from opforge.spec.dtypes import DType

_NONE, _NARROW_NONE = (ir.identity(ir.WINNER, each) for each in (DType.i64, DType.i32))
_CHOOSING = (*builtins.EXTREMES, *map(ACROSS.get, builtins.EXTREMES))
_SMALL = 2**30


def narrow_winners(version: ir.Version) -> ir.Version:
    winners = _Winners(version.body)
    if not winners.twins:
        return version
    return replace(version, body=eliminate_dead_code(winners.block(version.body)))


def _choices(value: ir.Expr) -> list[ir.Expr]:
    """What it is one of."""
    match value:
        case ir.Select(_, a, b):
            sides = [a, b]
        case ir.Call(builtin, operands) if builtin in _CHOOSING:
            sides = list(operands)
        case _:
            return [value]
    return [choice for side in sides for choice in _choices(side)]


class _Winners:
    def __init__(self, body: ir.Block) -> None:
        self._definitions = ir.definitions(*body.statements)
        self._given: dict[ir.Expr, list[ir.Expr]] = {}
        """For each variable that may be narrow, what it is chosen from."""
        for var, source in self._definitions.items():
            if var.type is DType.i64 and var in ir.defined(source):
                if isinstance(source, ir.If | ir.For | ir.Loop):
                    sides = ir.incoming(source, var)
                    self._given[var] = [c for side in sides for c in _choices(side)]
                elif isinstance(source, ir.Let):
                    self._given[var] = _choices(source.value)
        while wide := [
            v for v, c in self._given.items() if not all(map(self._fits, c))
        ]:
            for each in wide:
                del self._given[each]

        linked: dict[ir.Expr, list[ir.Expr]] = defaultdict(list)
        for value, choices in self._given.items():
            for choice in filter(self._given.__contains__, choices):
                linked[value].append(choice)
                linked[choice].append(value)
        loops = (s for s in ir.walk(body) if isinstance(s, ir.For | ir.Loop))
        carried: list[ir.Expr] = [
            v for s in loops for v in s.carried if v in self._given
        ]
        found = ir.variables(*reachable(carried, linked.get))
        self.twins = {var: ir.Var(var.name, DType.i32) for var in found}
        self._widened: set[ir.Var] = set()
        """Those that have been computed from their twins."""

    def _fits(self, choice: ir.Expr) -> bool:
        match choice:
            case ir.Const(value):
                return abs(value) < _SMALL or value == _NONE.value
            case ir.Cast(operand):
                return operand.type is DType.i32 and self._is_index(operand)
        return isinstance(choice, ir.Undefined) or choice in self._given

    def _is_index(self, value: ir.Expr) -> bool:
        match self._definitions.get(value) if isinstance(value, ir.Var) else value:
            case ir.For(index):
                return index is value
            case ir.Let(_, given):
                return self._is_index(given)
            case ir.Call(builtin, (first, *_)) if builtin in (INDICES, TIMES, REST):
                return self._is_index(first)
        return False

    def block(self, block: ir.Block, narrow: tuple[ir.Var, ...] = ()) -> ir.Block:
        """Its yields go to the variables of `narrow`, if there are any."""
        statements: list[ir.Statement] = []
        for each in block.statements:
            statements.append(self._statement(each))
            for var in filter(self.twins.__contains__, ir.defined(each)):
                if isinstance(wide := self._expr(var), ir.Select):
                    statements.append(ir.Let(var, wide))
                    self._widened.add(var)
        return ir.Block.of(*statements, yields=self._values(block.yields, narrow))

    def _values(
        self, values: tuple[ir.Expr, ...], takers: tuple[ir.Var, ...]
    ) -> tuple[ir.Expr, ...]:
        is_narrow = [var in self.twins for var in takers] or [False] * len(values)
        pairs = zip(values, is_narrow, strict=True)
        return tuple(self._narrow(v) if n else self._expr(v) for v, n in pairs)

    def _statement(self, old: ir.Statement) -> ir.Statement:
        own, test = ir.defined(old), getattr(old, "test", None)
        new = ir.map_statement(
            old, self._expr, lambda b: self.block(b, () if b is test else own)
        )
        if isinstance(old, ir.Let):
            new = ir.Let(old.var, *self._values((old.value,), own))
        elif isinstance(old, ir.For | ir.Loop) and isinstance(new, ir.For | ir.Loop):
            new = replace(new, initial=self._values(old.initial, own))
        return ir.map_definitions(new, lambda var: self.twins.get(var, var))

    def _can_narrow(self, *values: ir.Expr) -> bool:
        choices = [choice for value in values for choice in _choices(value)]
        return any(choice in self.twins for choice in choices) and all(
            c in self.twins if isinstance(c, ir.Var) else self._fits(c) for c in choices
        )

    def _expr(self, value: ir.Expr) -> ir.Expr:
        """The same value, in the same type."""
        match value:
            case ir.Var() if value in self._widened:
                return value
            case _ if self._can_narrow(value):
                narrow = self._narrow(value)
                wide = ir.cast(narrow, DType.i64)
                behind = reachable(_choices(value), self._given.get)
                if any(ir.is_number(each, int(_NONE.value)) for each in behind):
                    return ir.Select(ir.equal(narrow, _NARROW_NONE), _NONE, wide)
                return wide
            case ir.Call(used, both) if used.is_predicate and self._can_narrow(*both):
                return ir.map_operands(value, self._narrow)
            case ir.Cast(operand, DType.i32) if self._can_narrow(operand):
                match self._expr(operand):
                    case ir.Cast(narrow):
                        return narrow
        return ir.map_operands(value, self._expr)

    def _narrow(self, value: ir.Expr) -> ir.Expr:
        match value:
            case ir.Var():
                return self.twins[value]
            case ir.Const(number):
                return ir.constant(min(number, _NARROW_NONE.value), DType.i32)
            case ir.Undefined():
                return ir.Undefined(DType.i32)
            case ir.Cast(index):
                return index
            case ir.Select(condition, a, b):
                return ir.Select(
                    self._expr(condition), self._narrow(a), self._narrow(b)
                )
        return ir.map_operands(value, self._narrow)
