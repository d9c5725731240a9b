"""Prints a pointwise function: first its prologue, on the host, and then its body."""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.emit import cpp
from opforge.emit.generics import FunctionTemplate
from opforge.emit.printer import UNARY, Printer
from opforge.ir.builtins import Target
from opforge.ir.plans import PointwisePlan
from opforge.ir.programs import Kernel


class PointwisePrinter(Printer):
    def __init__(
        self, template: FunctionTemplate[PointwisePlan], target: Target
    ) -> None:
        super().__init__(template, target, template.plan.varying)
        self._plan = template.plan
        self._faults: dict[str, str] = {}

    def function(self, kernel: Kernel) -> tuple[str, str, str]:
        """The prologue, the parameters and the body. Tensor ops have no parameters."""
        plan, is_tensor = self._plan, self._target is Target.TENSOR
        read = plan.inputs.values()
        inputs = [f"const {self._type(var, True)} {self._name(var)}" for var in read]
        written = [argument.name for argument in kernel.op.schema.written]
        results = (
            f"new_{name}" if name in written else name for name in kernel.results
        )
        outputs = [] if is_tensor else list(map(self._names.fresh, results))
        prologue = list(self._statements(plan.prologue))
        if self._target is Target.CUDA:
            checks = ir.find(ir.Check, *plan.body.statements)
            for message in dict.fromkeys(check.message for check in checks):
                name = self._faults[message] = self._names.fresh("fault")
                prologue.append(f"const of::Fault {name}({cpp.literal(message)});")
        self._on_host = False
        body = list(self._statements(plan.body))
        values = [self._whole(value, varies=True) for value in plan.body.yields]
        if is_tensor:
            tensors = (_as_tensor(kernel, at) for at in plan.inputs)
            loads = map("{} = {};".format, inputs, tensors)
            stores = (f"call.store({at}, {value});" for at, value in enumerate(values))
            return "\n".join(prologue), "", "\n".join([*loads, *body, *stores])
        types = (self._type(value, varies=True) for value in plan.body.yields)
        parameters = [*inputs, *map("{}& {}".format, types, outputs)]
        body += map("{} = {};".format, outputs, values)
        return "\n".join(prologue), ", ".join(parameters), "\n".join(body)

    def _vector(self, scalar: str) -> str:
        if self._target is Target.SIMD:
            return "Vec<T>" if scalar == "T" else f"Vec<{scalar}, T>"
        return "Tensor" if self._target is Target.TENSOR else scalar

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Check(holds, message) if self._in_cuda_kernel:
                failed = f"!{self._expr(holds).within(UNARY)}"
                yield f"if ({failed}) return {self._faults[message]};"
            case ir.Check(holds) if self._target is Target.SIMD and not self._on_host:
                message = cpp.literal(statement.message)
                yield f"of::require({self._whole(holds, varies=True)}, {message});"
            case ir.Invoke():
                yield from self._invoke(statement)
            case _:
                yield from super()._statement(statement)

    def _unassigned(self, branch: ir.If, var: ir.Var) -> str:
        # Unlike zero, an undefined tensor cannot be picked from or expanded.
        is_tensor = self._target is Target.TENSOR and self._varies(var)
        is_partial = ir.Undefined in map(type, ir.incoming(branch, var))
        if is_tensor and is_partial and var not in self._plan.body.yields:
            return f" = call.splat({self._template.type(var)}{{}})"
        return "{}"

    def _invoke(self, call: ir.Invoke) -> Iterator[str]:
        schema = call.op.schema
        operands = []
        for parameter, operand in zip(schema.arguments, call.operands, strict=True):
            if isinstance(operand, ir.Forwarded):
                operands.append(f"call.forwarded({operand.position})")
            elif isinstance(operand, tuple):
                item = {"float": "double", "bool": "bool"}.get(parameter.kind.value)
                items = cpp.braced(*self._wholes(*operand))
                operands.append(f"std::vector<{item or 'int64_t'}>{items}")
            elif isinstance(operand, ir.Expr):
                operands.append(self._whole(operand, parameter.is_tensor))
            else:
                operands.append(cpp.literal(operand))
        if call.where is not ir.TRUE:
            schema = self._plan.masked[call.op]
            operands.append(self._whole(call.where, varies=True))
        target = map(cpp.literal, (schema.name, schema.overload))
        dtype = self._template.dtype(call, "dtype")
        results = cpp.call("call.invoke", *target, dtype, cpp.braced(*operands))
        if len(call.results) > 1:
            name = self._names.fresh("results")
            yield f"const auto {name} = {results};"
            results = name
        for position, var in enumerate(call.results):
            yield f"const {self._declaration(var)} = {results}[{position}];"


def _as_tensor(kernel: Kernel, position: int) -> str:
    if not (declared := kernel.input_dtypes.get(position)):
        return f"call.input({position})"
    if kernel.op.unkeyed and position == len(kernel.op.schema.arguments) - 1:
        return f"call.positions({position})"
    return f"call.input({position}, {cpp.dtype_name(declared)})"
