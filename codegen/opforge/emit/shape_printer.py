"""Prints a kernel's shape function, whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.emit import cpp
from opforge.emit.generics import FunctionTemplate, Instance
from opforge.emit.printer import Code, Printer
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import CONCRETE
from opforge.ir.plans import ShapedPlan
from opforge.spec.declarations import Op


class ShapePrinter(Printer):
    _SHAPES = "call."

    def __init__(self, op: Op, plan: ShapedPlan) -> None:
        super().__init__(
            FunctionTemplate(Instance(plan, {})), Target.HOST, plan.symbolic
        )
        self._op, self._body, self._on_host = op, plan.shapes, False

    def function(self) -> str:
        return "\n".join(self._statements(self._body))

    def _vector(self, scalar: str) -> str:
        return "of::Truth" if scalar == "bool" else "of::Size"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Assumption(condition):
                test = self._expr(condition).text
                yield f"if (!of::is_evident({test})) return false;"
            case ir.Declare():
                yield self._declare(statement) + ";"
            case _:
                yield from super()._statement(statement)

    def _declare(self, declared: ir.Declare) -> str:
        buffer = declared.buffer
        axes = (self._axis(declared, axis) for axis in range(len(buffer.groups)))
        given = [buffer.slot, cpp.literal(buffer.name), cpp.braced(*axes)]
        if buffer.base:
            return cpp.call("call.subview", *given, base=buffer.base.slot)
        if buffer.role is ir.Role.ARGUMENT:
            return cpp.call("call.match", *given, cpp.literal(declared.text))
        if like := self._op.layouts.get(buffer.like or buffer.name):
            names = [argument.name for argument in self._op.schema.arguments]
            return cpp.call("call.create", *given, like=names.index(like))
        return cpp.call("call.create", *given)

    def _axis(self, declared: ir.Declare, axis: int) -> str:
        size = declared.sizes[axis : axis + 1]
        match declared.buffer.groups[axis], size:
            # In a gradient that may not be wanted, a group gives way to an empty axis.
            case ir.Group(number=number), [ir.Select(is_wanted)]:
                return (
                    f"{self._expr(is_wanted).text} ? of::group({number}) : of::axis()"
                )
            case ir.Group(number=number), _:
                return f"of::group({number})"
        place = declared.places[axis] if declared.places else None
        placed = f".at({self._expr(place).text})" if place else ""
        return cpp.call("of::axis", *self._wholes(*size)) + placed

    def _call(self, call: ir.Call, varies: bool) -> Code:
        if call.builtin is CONCRETE and not varies:
            return self._expr(call.operands[0])
        return super()._call(call, varies)

    def _read(self, read: ir.Read) -> str:
        if read.field is ir.Field.VALUE and self._varies(read):
            return f"call.symbol({read.position})"
        if read.field is ir.Field.ITEM and self._varies(read):
            return f"call.symbol({read.position}, {read.detail})"
        return super()._read(read)
