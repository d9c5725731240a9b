"""Prints IR as C++. A back end differs only in how it spells what varies by element."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opforge.emit import cpp
from opforge.lang import ir
from opforge.lang.builtins import Target
from opforge.schedule.pointwise import Plan
from opforge.spec.dtypes import DType

_ATOM, _UNARY, _PRODUCT, _SUM, _COMPARISON, _LOGIC, _CHOICE = range(7)
_PRECEDENCE = {
    **dict.fromkeys(("*", "/"), _PRODUCT),
    **dict.fromkeys(("+", "-"), _SUM),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), _COMPARISON),
    **dict.fromkeys(("&", "|", "^", "&&", "||"), _LOGIC),
}
_INFIX = re.compile(r"\{0\} (\S+) \{1\}")
_OPERAND = re.compile(r"(\(|, )\{(\d)\}(?=[,)])|\{(\d)\}")


@dataclass(frozen=True)
class _Code:
    text: str
    looseness: int = _ATOM

    def within(self, limit: int) -> str:
        return self.text if self.looseness <= limit else f"({self.text})"


class Printer:
    """Prints one function: first its prologue, on the host, and then its body."""

    def __init__(self, plan: Plan, target: Target, library: str) -> None:
        self._plan = plan
        self._target = target
        self._library = library
        self._names = cpp.Names()
        self._variables: dict[ir.Var, str] = {}
        self._on_host = True
        self._faults: dict[str, str] = {}

    def name(self, var: ir.Var) -> str:
        if var not in self._variables:
            self._variables[var] = self._names.fresh(var.name)
        return self._variables[var]

    def type(self, dtype: DType, varies: bool) -> str:
        """The op's own type is called T, so that dtypes with the same code share it."""
        scalar = "T" if dtype is self._plan.dtype.compute else cpp.type_name(dtype)
        if not varies or self._target is Target.CUDA:
            return scalar
        if self._target is Target.TENSOR:
            return "Tensor"
        return "Vec<T>" if scalar == "T" else f"Vec<{scalar}, T>"

    def function(self, stores: Sequence[str]) -> tuple[str, str]:
        """The prologue and the body. Each of `stores` has a `{}` for a result."""
        prologue = list(self._statements(self._plan.prologue))
        self._on_host = False
        body = list(self._statements(self._plan.body))
        for store, result in zip(stores, self._plan.body.yields, strict=True):
            body.append(store.format(self._value(result, varies=True).text))
        for message, name in self._faults.items():
            prologue.append(f"const of::Fault {name}({cpp.literal(message)});")
        return "\n".join(prologue), "\n".join(body)

    @property
    def _in_cuda_kernel(self) -> bool:
        return self._target is Target.CUDA and not self._on_host

    def _varies(self, expr: ir.Expr) -> bool:
        return not self._on_host and self._plan.uniformity.varies(expr)

    def _declaration(self, var: ir.Var) -> str:
        return f"{self.type(var.type, self._varies(var))} {self.name(var)}"

    def _statements(self, block: ir.Block) -> Iterator[str]:
        for statement in block.statements:
            match statement:
                case ir.Let(var, value):
                    text = self._value(value, self._varies(var)).text
                    yield f"const {self._declaration(var)} = {text};"
                case ir.Check():
                    yield self._check(statement)
                case ir.If():
                    yield from self._if(statement)
                case ir.Loop():
                    yield from self._loop(statement)
                case ir.Invoke():
                    yield from self._invoke(statement)

    def _check(self, check: ir.Check) -> str:
        message = cpp.literal(check.message)
        if self._on_host or self._target is Target.TENSOR:
            return f"call.require({self._expr(check.condition).text}, {message});"
        if self._target is Target.SIMD:
            return f"of::require({self._value(check.condition, True).text}, {message});"
        if check.message not in self._faults:
            self._faults[check.message] = self._names.fresh("fault")
        failed = f"!{self._expr(check.condition).within(_UNARY)}"
        return f"if ({failed}) return {self._faults[check.message]};"

    def _if(self, branch: ir.If) -> Iterator[str]:
        for var in branch.results:
            # Unlike zero, an undefined tensor cannot be picked from or expanded.
            is_tensor = self._target is Target.TENSOR and self._varies(var)
            is_partial = any(
                isinstance(side.yields[branch.results.index(var)], ir.Undefined)
                for side in ir.blocks(branch)
            )
            needs_zero = is_tensor and is_partial and var not in self._plan.body.yields
            zero = self._value(ir.Undefined(var.type), True).text
            yield f"{self._declaration(var)}{f' = {zero}' if needs_zero else '{}'};"
        condition = self._expr(branch.condition)
        then, otherwise = (
            [*self._statements(side), *self._assign(branch.results, side.yields)]
            for side in ir.blocks(branch)
        )
        if then:
            yield f"if ({condition.text}) {{"
            yield from then + (["} else {"] if otherwise else [])
        else:
            yield f"if (!{condition.within(_UNARY)}) {{"
        yield from [*otherwise, "}"]

    def _loop(self, loop: ir.Loop) -> Iterator[str]:
        for var, first in zip(loop.carried, loop.initial, strict=True):
            text = self._value(first, self._varies(var)).text
            yield f"{self._declaration(var)} = {text};"
        test = list(self._statements(loop.test))
        condition = self._expr(loop.test.yields[0])
        yield f"while ({'true' if test else condition.text}) {{"
        if test:
            yield from [*test, f"if (!{condition.within(_UNARY)}) break;"]
        yield from self._statements(loop.body)
        yield from self._assign(loop.carried, loop.body.yields)
        yield "}"

    def _assign(
        self, variables: Sequence[ir.Var], values: Sequence[ir.Expr]
    ) -> Iterator[str]:
        """Assigns all at once: a variable that a later value reads is assigned last."""
        deferred = []
        for position, (var, value) in enumerate(zip(variables, values, strict=True)):
            if value is var or isinstance(value, ir.Undefined):
                continue
            text = self._value(value, self._varies(var)).text
            if var in ir.variables(*values[position + 1 :]):
                later = self._names.fresh(f"next_{var.name}")
                kind = self.type(var.type, self._varies(var))
                yield f"const {kind} {later} = {text};"
                deferred.append(f"{self.name(var)} = {later};")
            else:
                yield f"{self.name(var)} = {text};"
        yield from deferred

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
        target = cpp.literal(f"{self._library}::{schema.name}"), cpp.literal(
            schema.overload
        )
        arguments = [*target, cpp.dtype_name(call.dtype), f"{{{', '.join(operands)}}}"]
        results = f"call.invoke({', '.join(arguments)})"
        if len(call.results) > 1:
            name = self._names.fresh("results")
            yield f"const auto {name} = {results};"
            results = name
        for position, var in enumerate(call.results):
            yield f"const {self._declaration(var)} = {results}[{position}];"

    def _value(self, expr: ir.Expr, varies: bool) -> _Code:
        """An expression, spread over the elements if it is uniform and must not be."""
        code = self._expr(expr)
        if not varies or self._varies(expr) or self._target is Target.CUDA:
            return code
        if self._target is Target.TENSOR:
            return _Code(f"call.splat({code.text})")
        return _Code(f"{self.type(expr.type, True)}({code.text})")

    def _expr(self, expr: ir.Expr) -> _Code:
        match expr:
            case ir.Var():
                return _Code(self.name(expr))
            case ir.Const():
                return self._constant(expr)
            case ir.Undefined(dtype):
                return _Code(f"{self.type(dtype, False)}{{}}")
            case ir.Read():
                return self._read(expr)
            case ir.Cast(operand, to) if to is not to.compute:
                return _Code(f"of::round_to<of::{to}>({self._expr(operand).text})")
            case ir.Cast(operand, to):
                scalar = self.type(to, False)
                return _Code(f"of::cast<{scalar}>({self._expr(operand).text})")
            case ir.Select(condition, then, otherwise):
                test = self._expr(condition)
                a, b = (
                    self._value(side, self._varies(expr)) for side in (then, otherwise)
                )
                if self._varies(condition) and self._target is not Target.CUDA:
                    return _Code(f"of::where({test.text}, {a.text}, {b.text})")
                parts = (code.within(_LOGIC) for code in (test, a, b))
                return _Code("{} ? {} : {}".format(*parts), _CHOICE)
            case ir.Call():
                return self._call(expr)

    def _constant(self, constant: ir.Const, is_bare: bool = False) -> _Code:
        value = constant.value
        if isinstance(value, float):
            text = cpp.float_literal(value, constant.type)
            if self._in_cuda_kernel and repr(value) == "-0.0":
                text = f"of::negative_zero<{cpp.type_name(constant.type)}>"
        elif isinstance(value, bool) or is_bare:
            text = cpp.literal(value)
        else:
            text = f"{self.type(constant.type, False)}{{{cpp.literal(value)}}}"
        return _Code(text, _UNARY if text.startswith("-") else _ATOM)

    def _read(self, read: ir.Read) -> _Code:
        argument, scalar = f"call[{read.position}]", self.type(read.type, False)
        match read.field:
            case ir.Field.VALUE:
                return _Code(f"{argument}.as<{scalar}>()")
            case ir.Field.ITEM:
                return _Code(f"{argument}.item<{scalar}>({read.detail})")
            case ir.Field.LENGTH:
                return _Code(f"{argument}.length")
            case ir.Field.EQUALS:
                return _Code(f"{argument}.is_text({cpp.literal(read.detail)})")

    def _call(self, call: ir.Call) -> _Code:
        varies = any(map(self._varies, call.operands))
        target = self._target if varies or self._in_cuda_kernel else Target.HOST
        dtype = call.operands[-1].type
        spelling = call.builtin.spellings[target].of(dtype)

        if infix := _INFIX.fullmatch(spelling):
            # Operators take a scalar on either side. Only sums and products go without
            # brackets inside their own kind, since readers misjudge the others.
            a, b = (
                self._constant(e, True) if isinstance(e, ir.Const) else self._expr(e)
                for e in call.operands
            )
            level = _PRECEDENCE[infix[1]]
            left = a.within(level if level <= _SUM else _SUM)
            return _Code(f"{left} {infix[1]} {b.within(min(level - 1, _SUM))}", level)

        operands = [self._value(operand, varies) for operand in call.operands]

        def fill(found: re.Match[str]) -> str:
            if found[2]:
                return found[1] + operands[int(found[2])].text
            return operands[int(found[3])].within(_ATOM)

        text = _OPERAND.sub(fill, spelling.replace("{T}", self.type(dtype, False)))
        return _Code(text, _UNARY if spelling[0] in "-~!" else _ATOM)
