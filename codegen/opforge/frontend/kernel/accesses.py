"""The tensors of a shaped kernel, and the reads and writes of their elements."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.values import GroupIndex, LoweringError, Range, Value, describe
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.declarations import KEY, Op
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
    arithmetic: Arithmetic
    top: list[ir.Statement]
    """The statements that are under no run-time branch or loop."""
    fixed: Mapping[str, int]
    """The static sizes of this variant."""
    buffers: list[ir.Buffer] = field(default_factory=list)
    groups: list[ir.Group] = field(default_factory=list)
    sizes: dict[str, ir.Var] = field(default_factory=dict)
    """The lengths that have been bound to names, as the call gives them."""
    iterations: list[int] = field(default_factory=list)
    """For each load and store, those of the loops around it that can unroll."""

    def next_slot(self) -> int:
        last = len(self.op.schema.arguments + self.op.schema.results) - 1
        return max([last, *(buffer.slot for buffer in self.buffers)]) + 1

    def declare_key(self) -> ir.Buffer:
        """The last argument. See Note [Random numbers]."""
        schema, i64 = self.op.schema, DType.i64
        key = ir.Buffer(KEY, ir.Role.ARGUMENT, i64, i64, (), (), is_read_only=True)
        self.buffers.append(key := replace(key, slot=len(schema.arguments) - 1))
        self.top.append(
            ir.Declare(key, (), (), None, "[()]", schema.span, is_authored=True)
        )
        return key

    def load(self, buffer: ir.Buffer, at: Value, name: str | None) -> Value:
        if (row := _row(buffer, at)) is not None:
            return tuple(self.load(buffer, element, None) for element in row)
        var = ir.Var(name or f"{buffer.name}_value", buffer.type)
        self.arithmetic.builder.emit(ir.Load(var, *self._locate(buffer, at)))
        return self.arithmetic.builder.widening.read(var, buffer.name)

    def store(
        self,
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
                f"'{buffer.name}' is an argument that the kernel only reads; store "
                f"into a result, or write 'Tensor(a!) {buffer.name}' in the schema"
            )
        if isinstance(value, tuple) and (row := _row(buffer, at)) is not None:
            items = sequences.unpack(self.arithmetic, value, len(row))
            for element, item in zip(row, items, strict=True):
                self.store(buffer, element, item, combine, span)
            return
        place, stored = self._locate(buffer, at), self.element(buffer, value)
        if buffer.type is DType.bool and combine is builtins.SUBTRACT:
            message = f"'{buffer.name}' holds bools, which cannot be subtracted"
            raise LoweringError(message)
        if buffer.type is DType.bool and combine:
            combine = _ON_BOOLS.get(combine, combine)
        if combine is builtins.SUBTRACT:
            # Only now, since a narrower operand would wrap in its own type.
            combine, stored = builtins.ADD, -stored
        self.arithmetic.builder.emit(ir.Store(*place, stored, combine, span))

    def element(self, buffer: ir.Buffer, value: Value) -> ir.Expr:
        """A value, as a tensor holds it."""
        if self.arithmetic.is_float(value) and not buffer.type.is_float:
            message = f"'{buffer.name}' holds {buffer.type}, not floats; cast this"
            raise LoweringError(message)
        return self.arithmetic.coerce(value, buffer.type)

    def _locate(
        self, buffer: ir.Buffer, at: Value
    ) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
        given = at if isinstance(at, tuple) else (at,)
        if len(given) != len(buffer.shape):
            wanted = count(len(buffer.shape), "subscript")
            message = f"'{buffer.name}' takes {wanted}, not {len(given)}"
            if 0 < len(given) < len(buffer.shape):
                message += (
                    "; index every axis, or make the others static to get a tuple"
                )
            raise LoweringError(message)
        subscripts = tuple(map(self._subscript, buffer.groups, given))
        groups = tuple(v.group if isinstance(v, GroupIndex) else None for v in given)
        self.iterations.append(self.arithmetic.builder.iterations)
        if buffer in self.buffers:
            return self._subview(buffer, groups), subscripts
        if groups != buffer.groups:
            message = (
                f"the local array '{buffer.name}' takes positions in its own groups"
            )
            raise LoweringError(message)
        return buffer, subscripts

    def _subscript(self, group: ir.Group | None, value: Value) -> ir.Expr:
        if not group:
            sequences.check_subscript(self.arithmetic, value)
            return self.arithmetic.builder.bind(self.arithmetic.index(value), "index")
        if not isinstance(value, GroupIndex):
            message = f"'*{group.name}' takes an index from grid({group.name})"
            raise LoweringError(f"{message}, not {describe(value)}")
        return value.index

    def _subview(
        self, buffer: ir.Buffer, groups: tuple[ir.Group | None, ...]
    ) -> ir.Buffer:
        """The part of a tensor that indices from other, shorter groups can reach."""
        for known in self.buffers:
            if known.root is buffer and known.groups == groups:
                return known
        axes = zip(groups, buffer.shape, strict=True)
        shape = tuple(group.count if group else size for group, size in axes)
        slot = self.next_slot()
        subview = replace(buffer, shape=shape, groups=groups, slot=slot, base=buffer)
        self.buffers.append(subview)
        self.top.append(ir.Declare(subview, ()))
        return subview


def _row(buffer: ir.Buffer, at: Value) -> list[Value] | None:
    """The items of `q[n]`, if the axes that it leaves out have static lengths."""
    given = at if isinstance(at, tuple) else (at,)
    match buffer.shape[len(given) :]:
        case [ir.Const(length), *rest] if all(isinstance(n, ir.Const) for n in rest):
            indices = sequences.items(Range(ir.ZERO, ir.integer(int(length))))
            return [(*given, index) for index in indices]
    return None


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
            return within(a, b) & within(b, a)
    raise LoweringError("groups of axes compare with <=, >=, == and !=")
