"""Prints a pointwise function: first its prologue, on the host, and then its body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opforge import ir
from opforge.emit import cpp
from opforge.emit.printer import UNARY, Printer
from opforge.ir.builtins import Target
from opforge.ir.plans import PointwisePlan


class PointwisePrinter(Printer):
    def __init__(self, plan: PointwisePlan, target: Target) -> None:
        super().__init__(plan.dtype.compute, target, plan.varying)
        self._plan = plan
        self._faults: dict[str, str] = {}

    def function(self, stores: Sequence[str]) -> tuple[str, str]:
        """The prologue and the body. Each of `stores` has a `{}` for a result."""
        prologue = list(self._statements(self._plan.prologue))
        self._on_host = False
        body = list(self._statements(self._plan.body))
        for store, result in zip(stores, self._plan.body.yields, strict=True):
            body.append(store.format(self._whole(result, varies=True)))
        for message, name in self._faults.items():
            prologue.append(f"const of::Fault {name}({cpp.literal(message)});")
        return "\n".join(prologue), "\n".join(body)

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        if isinstance(statement, ir.Check):
            yield self._check(statement)
        elif isinstance(statement, ir.Invoke):
            yield from self._invoke(statement)
        else:
            yield from super()._statement(statement)

    def _check(self, check: ir.Check) -> str:
        message = cpp.literal(check.message)
        if self._on_host or self._target is Target.TENSOR:
            return f"call.require({self._expr(check.condition).text}, {message});"
        if self._target is Target.SIMD:
            return f"of::require({self._whole(check.condition, True)}, {message});"
        if check.message not in self._faults:
            self._faults[check.message] = self._names.fresh("fault")
        failed = f"!{self._expr(check.condition).within(UNARY)}"
        return f"if ({failed}) return {self._faults[check.message]};"

    def _unassigned(self, branch: ir.If, var: ir.Var) -> str:
        # Unlike zero, an undefined tensor cannot be picked from or expanded.
        is_tensor = self._target is Target.TENSOR and self._varies(var)
        is_partial = any(
            isinstance(side.yields[branch.results.index(var)], ir.Undefined)
            for side in ir.blocks(branch)
        )
        if is_tensor and is_partial and var not in self._plan.body.yields:
            return f" = {self._whole(ir.Undefined(var.type), True)}"
        return "{}"

    def _invoke(self, call: ir.Invoke) -> Iterator[str]:
        schema = call.op.schema
        operands = []
        for parameter, operand in zip(schema.arguments, call.operands, strict=True):
            if isinstance(operand, ir.Forwarded):
                operands.append(f"call.forwarded({operand.position})")
            elif isinstance(operand, tuple):
                item = {"float": "double", "bool": "bool"}.get(parameter.kind.value)
                items = ", ".join(self._expr(expr).text for expr in operand)
                operands.append(f"std::vector<{item or 'int64_t'}>{{{items}}}")
            elif isinstance(operand, ir.Expr):
                operands.append(self._value(operand, parameter.is_tensor).text)
            else:
                operands.append(cpp.literal(operand))
        if call.where is not ir.TRUE:
            schema = self._plan.masked[call.op]
            operands.append(self._whole(call.where, varies=True))
        target = map(cpp.literal, (schema.name, schema.overload))
        arguments = [*target, cpp.dtype_name(call.dtype), f"{{{', '.join(operands)}}}"]
        results = f"call.invoke({', '.join(arguments)})"
        if len(call.results) > 1:
            name = self._names.fresh("results")
            yield f"const auto {name} = {results};"
            results = name
        for position, var in enumerate(call.results):
            yield f"const {self._declaration(var)} = {results}[{position}];"
