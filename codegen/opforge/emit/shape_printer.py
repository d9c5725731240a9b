"""Prints a kernel's shape function, whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.emit import cpp
from opforge.emit.printer import Code, Printer
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import CONCRETE
from opforge.ir.plans import ShapedPlan
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType


class ShapePrinter(Printer):
    _SHAPES = "call."

    def __init__(self, op: Op, plan: ShapedPlan) -> None:
        super().__init__(None, Target.HOST, plan.symbolic)
        self._op, self._body, self._on_host = op, plan.shapes, False

    def function(self) -> str:
        return "\n".join(self._statements(self._body))

    def type(self, dtype: DType, varies: bool) -> str:
        if not varies:
            return super().type(dtype, False)
        return "of::Truth" if dtype is DType.bool else "of::Size"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Assumption(condition):
                test = self._expr(condition).text
                yield f"if (!of::is_evident({test})) return false;"
            case ir.Check(condition, message, values):
                first, *shown = (self._expr(expr).text for expr in (condition, *values))
                given = ", ".join([first, cpp.literal(message), *shown])
                yield f"call.require({given});"
            case ir.Declare():
                yield self._declare(statement)
            case _:
                yield from super()._statement(statement)

    def _declare(self, declared: ir.Declare) -> str:
        buffer, axes = declared.buffer, []
        for axis, group in enumerate(buffer.groups):
            size = self._expr(declared.sizes[axis]).text if declared.sizes else ""
            place = declared.places[axis] if declared.places else None
            placed = f".at({self._expr(place).text})" if place else ""
            axes.append(
                f"of::group({group.number})" if group else f"of::axis({size}){placed}"
            )
            # In a gradient that may not be wanted, a group gives way to an empty axis.
            if (
                group
                and declared.sizes
                and type(chosen := declared.sizes[axis]) is ir.Select
            ):
                axes[-1] = (
                    f"{self._expr(chosen.condition).text} ? {axes[-1]} : of::axis()"
                )
        given = [str(buffer.slot), cpp.literal(buffer.name), f"{{{', '.join(axes)}}}"]
        if buffer.base:
            return f"call.subview({', '.join(given)}, /*base=*/{buffer.base.slot});"
        if buffer.role is ir.Role.ARGUMENT:
            return f"call.match({', '.join(given)}, {cpp.literal(declared.text)});"
        if like := self._op.layouts.get(buffer.name):
            names = [argument.name for argument in self._op.schema.arguments]
            given.append(f"/*like=*/{names.index(like)}")
        return f"call.create({', '.join(given)});"

    def _call(self, call: ir.Call) -> Code:
        if call.builtin is CONCRETE and not self._varies(call.operands[0]):
            return self._expr(call.operands[0])
        return super()._call(call)

    def _read(self, read: ir.Read) -> Code:
        if read.field is ir.Field.VALUE and self._varies(read):
            return Code(f"call.symbol({read.position})")
        if read.field is ir.Field.ITEM and self._varies(read):
            return Code(f"call.symbol({read.position}, {read.detail})")
        return super()._read(read)
