"""The tensors of a shaped kernel, and the reads and writes of their elements."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.values import (
    GroupIndex,
    LoweringError,
    Scope,
    Value,
    describe,
    number,
)
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Span, count
from opforge.spec.dtypes import DType

_ON_BOOLS = {
    **dict.fromkeys((builtins.ADD, builtins.OR), builtins.MAX),
    **dict.fromkeys((builtins.MULTIPLY, builtins.AND), builtins.MIN),
}


@dataclass
class Tensors:
    """What one lowering of a kernel has declared so far."""

    op: Op
    top: list[ir.Statement]
    """The statements that are under no run-time branch or loop."""
    fixed: Mapping[str, int]
    """The static sizes of this variant."""
    buffers: list[ir.Buffer] = field(default_factory=list)
    groups: list[ir.Group] = field(default_factory=list)
    sizes: dict[str, ir.Expr] = field(default_factory=dict)
    """The lengths that have been bound to names, as the call gives them."""
    scope: Scope | None = None
    """That of the body itself, and not of a function in it."""

    def is_result(self, name: str) -> bool:
        return any(result.name == name for result in self.op.schema.results)

    def next_slot(self) -> int:
        schema = self.op.schema
        last = len(schema.arguments + schema.results) - 1
        return max([last, *(buffer.slot for buffer in self.buffers)]) + 1

    def load(self, arithmetic: Arithmetic, buffer: ir.Buffer, at: Value) -> ir.Expr:
        view, subscripts = self._locate(arithmetic, buffer, at)
        var = ir.Var(f"{buffer.name}_value", buffer.type)
        arithmetic.builder.emit(ir.Load(var, view, subscripts))
        return arithmetic.builder.widening.read(var, buffer.name)

    def store(
        self,
        arithmetic: Arithmetic,
        buffer: Value,
        at: Value,
        value: Value,
        combine: Builtin | None,
        span: Span,
    ) -> None:
        if not isinstance(buffer, ir.Buffer):
            raise LoweringError(f"cannot store into {describe(buffer)}")
        if buffer.is_read_only:
            raise LoweringError(
                f"'{buffer.name}' is an argument, which a kernel only reads; "
                "store into a result, and add 'autogen: [inplace]' to overwrite"
            )
        view, subscripts = self._locate(arithmetic, buffer, at)
        if combine and buffer.type is DType.bool:
            combine = _ON_BOOLS.get(combine, combine)
        stored = element(arithmetic, buffer, value)
        if combine is builtins.SUBTRACT:
            if buffer.type is DType.bool:
                raise LoweringError(
                    f"'{buffer.name}' holds bools, which cannot be subtracted"
                )
            # Only now, since a narrower operand would wrap in its own type.
            combine, stored = builtins.ADD, build.call(builtins.NEGATE, stored)
        arithmetic.builder.emit(ir.Store(view, subscripts, stored, combine, span))

    def _locate(
        self, arithmetic: Arithmetic, buffer: ir.Buffer, at: Value
    ) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
        given = at if isinstance(at, tuple) else (at,)
        if len(given) != len(buffer.shape):
            wanted = count(len(buffer.shape), "subscript")
            raise LoweringError(f"'{buffer.name}' takes {wanted}, not {len(given)}")
        subscripts: list[ir.Expr] = []
        for group, value in zip(buffer.groups, given, strict=True):
            if group and isinstance(value, GroupIndex):
                subscripts.append(value.index)
            elif group:
                raise LoweringError(
                    f"'*{group.name}' takes an index from grid({group.name}), "
                    f"not {describe(value)}"
                )
            elif not arithmetic.default(numeric := number(value)).is_int:
                raise LoweringError(f"a subscript is an integer, not {describe(value)}")
            else:
                index = arithmetic.index(numeric)
                subscripts.append(arithmetic.builder.bind(index, "index"))
        groups = tuple(v.group if isinstance(v, GroupIndex) else None for v in given)
        return self._subview(buffer, groups), tuple(subscripts)

    def _subview(
        self, buffer: ir.Buffer, groups: tuple[ir.Group | None, ...]
    ) -> ir.Buffer:
        """The part of a tensor that indices from other, shorter groups can reach."""
        for known in self.buffers:
            if known.root is buffer and known.groups == groups:
                return known
        shape = tuple(
            group.count if group else size
            for group, size in zip(groups, buffer.shape, strict=True)
        )
        slot = self.next_slot()
        subview = replace(buffer, shape=shape, groups=groups, slot=slot, base=buffer)
        self.buffers.append(subview)
        self.top.append(ir.Declare(subview, ()))
        return subview


def element(arithmetic: Arithmetic, buffer: ir.Buffer, value: Value) -> ir.Expr:
    numeric = number(value)
    if arithmetic.default(numeric).is_float and not buffer.type.is_float:
        raise LoweringError(
            f"'{buffer.name}' holds {buffer.type}, not floats; cast this"
        )
    return arithmetic.coerce(numeric, buffer.type)


def compare_groups(op: ast.cmpop, a: ir.Group, b: ir.Group) -> ir.Expr:
    def within(inner: ir.Group, outer: ir.Group) -> ir.Expr:
        name = f"{inner.name}_within_{outer.name}"
        return ir.Read(inner.number, name, DType.bool, ir.Field.WITHIN, outer.number)

    match op:
        case ast.LtE():
            return within(a, b)
        case ast.GtE():
            return within(b, a)
        case ast.Eq():
            return build.conjunction(within(a, b), within(b, a))
    raise LoweringError("groups of axes compare with <=, >=, == and !=")
