"""Prints IR as C++. A back end differs only in how it spells what varies by element."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opforge import ir
from opforge.emit import cpp
from opforge.ir.builtins import Target
from opforge.ir.lanes import Varying
from opforge.spec.dtypes import DType

ATOM, UNARY, _PRODUCT, _SUM, _COMPARISON, LOGIC, _CHOICE = range(7)
_PRECEDENCE = {
    **dict.fromkeys(("*", "/"), _PRODUCT),
    **dict.fromkeys(("+", "-"), _SUM),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), _COMPARISON),
    **dict.fromkeys(("&", "|", "^", "&&", "||"), LOGIC),
}
_INFIX = re.compile(r"\{0\} (\S+) \{1\}")
_OPERAND = re.compile(r"(\(|, )\{(\d)\}(?=[,)])|\{(\d)\}")


class Code(NamedTuple):
    text: str
    looseness: int = ATOM

    def within(self, limit: int) -> str:
        return self.text if self.looseness <= limit else f"({self.text})"


class Printer:
    """Prints statements. It starts on the host, where nothing varies."""

    _SHAPES = "call.tensors->"
    """What answers questions about the tensors of a shaped kernel."""

    def __init__(self, own: DType | None, target: Target, varying: Varying) -> None:
        self._own = own
        self._target = target
        self._varying = varying
        self._names = cpp.Names()
        self._variables: dict[ir.Var, str] = {}
        self._on_host = True

    def name(self, var: ir.Var) -> str:
        if var not in self._variables:
            self._variables[var] = self._names.fresh(var.name)
        return self._variables[var]

    def type(self, dtype: DType, varies: bool) -> str:
        """The op's own type is called T, so that dtypes with the same code share it."""
        scalar = "T" if dtype is self._own else cpp.type_name(dtype)
        if not varies or self._target is Target.CUDA:
            return scalar
        if self._target is Target.TENSOR:
            return "Tensor"
        return "Vec<T>" if scalar == "T" else f"Vec<{scalar}, T>"

    @property
    def _in_cuda_kernel(self) -> bool:
        return self._target is Target.CUDA and not self._on_host

    def _varies(self, expr: ir.Expr) -> bool:
        return not self._on_host and self._varying.varies(expr)

    def _declaration(self, var: ir.Var) -> str:
        return f"{self.type(var.type, self._varies(var))} {self.name(var)}"

    def _statements(self, block: ir.Block) -> Iterator[str]:
        for statement in block.statements:
            yield from self._statement(statement)

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(var, value):
                text = self._whole(value, self._varies(var))
                yield f"const {self._declaration(var)} = {text};"
            case ir.If():
                yield from self._if(statement)
            case ir.Loop():
                yield from self._loop(statement)
            case ir.For():
                yield from self._for(statement)
            case _:
                raise TypeError(f"{type(self).__name__} cannot print {statement}")

    def _whole(self, expr: ir.Expr, varies: bool) -> str:
        """An expression that stands alone, and not as an operand."""
        return self._value(expr, varies).text

    def _unassigned(self, branch: ir.If, var: ir.Var) -> str:
        """How a branch's result is initialised."""
        return "{}"

    def _if(self, branch: ir.If) -> Iterator[str]:
        for var in branch.results:
            yield f"{self._declaration(var)}{self._unassigned(branch, var)};"
        condition = self._expr(branch.condition)
        then, otherwise = (
            [*self._statements(side), *self._assign(branch.results, side.yields)]
            for side in ir.blocks(branch)
        )
        if then:
            yield f"if ({condition.text}) {{"
            yield from then + (["} else {"] if otherwise else [])
        else:
            yield f"if (!{condition.within(UNARY)}) {{"
        yield from [*otherwise, "}"]

    def _carried(self, loop: ir.Loop | ir.For) -> Iterator[str]:
        for var, first in zip(loop.carried, loop.initial, strict=True):
            yield f"{self._declaration(var)} = {self._whole(first, self._varies(var))};"

    def _for(self, loop: ir.For) -> Iterator[str]:
        body = ir.as_recurrence(loop).body
        yield from self._carried(loop)
        yield from self._for_header(loop)
        yield from self._statements(body)
        yield from self._assign(loop.carried, body.yields)
        yield self._for_footer(loop)

    def _for_footer(self, loop: ir.For) -> str:
        return "}"

    def _for_header(self, loop: ir.For) -> Iterator[str]:
        index, start = self.name(loop.index), self._expr(loop.start).text
        test = f"{index} < {self._expr(loop.stop).within(_SUM)}"
        yield f"for ({self._declaration(loop.index)} = {start}; {test}; ++{index}) {{"

    def _loop(self, loop: ir.Loop) -> Iterator[str]:
        yield from self._carried(loop)
        test = list(self._statements(loop.test))
        condition = self._expr(loop.test.yields[0])
        yield f"while ({'true' if test else condition.text}) {{"
        if test:
            yield from [*test, f"if (!{condition.within(UNARY)}) break;"]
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
            text = self._whole(value, self._varies(var))
            if var in ir.variables(*values[position + 1 :]):
                later = self._names.fresh(f"next_{var.name}")
                kind = self.type(var.type, self._varies(var))
                yield f"const {kind} {later} = {text};"
                deferred.append(f"{self.name(var)} = {later};")
            else:
                yield f"{self.name(var)} = {text};"
        yield from deferred

    def _value(self, expr: ir.Expr, varies: bool) -> Code:
        """An expression, spread over the elements if it is uniform and must not be."""
        code = self._expr(expr)
        if not varies or self._varies(expr) or self._target is Target.CUDA:
            return code
        if self._target is Target.TENSOR:
            return Code(f"call.splat({code.text})")
        return Code(f"{self.type(expr.type, True)}({code.text})")

    def _expr(self, expr: ir.Expr) -> Code:
        match expr:
            case ir.Var():
                return Code(self.name(expr))
            case ir.Call():
                return self._call(expr)
            case ir.Const():
                return self._constant(expr)
            case ir.Undefined(dtype):
                return Code(f"{self.type(dtype, False)}{{}}")
            case ir.Read():
                return self._read(expr)
            case ir.Cast(operand, to) if to is not to.compute:
                return Code(f"of::round_to<of::{to}>({self._expr(operand).text})")
            case ir.Cast(operand, to):
                scalar = self.type(to, False)
                return Code(f"of::cast<{scalar}>({self._expr(operand).text})")
            case ir.Select(condition, then, otherwise):
                test = self._expr(condition)
                a, b = (
                    self._value(side, self._varies(expr)) for side in (then, otherwise)
                )
                if self._varies(condition) and self._target is not Target.CUDA:
                    return Code(f"of::where({test.text}, {a.text}, {b.text})")
                parts = (code.within(LOGIC) for code in (test, a, b))
                return Code("{} ? {} : {}".format(*parts), _CHOICE)

    def _constant(self, constant: ir.Const, is_bare: bool = False) -> Code:
        value = constant.value
        if isinstance(value, float):
            text = cpp.float_literal(value, constant.type)
            if self._in_cuda_kernel and repr(value) == "-0.0":
                text = f"of::negative_zero<{cpp.type_name(constant.type)}>"
        elif isinstance(value, bool) or is_bare:
            text = cpp.literal(value)
        else:
            text = f"{self.type(constant.type, False)}{{{cpp.literal(value)}}}"
        return Code(text, UNARY if text.startswith("-") else ATOM)

    def _read(self, read: ir.Read) -> Code:
        argument, scalar = f"call[{read.position}]", self.type(read.type, False)
        match read.field:
            case ir.Field.VALUE:
                return Code(f"{argument}.as<{scalar}>()")
            case ir.Field.ITEM:
                return Code(f"{argument}.item<{scalar}>({read.detail})")
            case ir.Field.LENGTH:
                return Code(f"{argument}.length")
            case ir.Field.EQUALS:
                return Code(f"{argument}.is_text({cpp.literal(read.detail)})")
            case ir.Field.PRESENT:
                return Code(f"{argument}.present")
            case ir.Field.SETTING:
                return Code(f"call.{read.name}")
        given = (read.position, read.detail)
        numbers = ", ".join(str(number) for number in given if number is not None)
        return Code(f"{self._SHAPES}{read.field.name.lower()}({numbers})")

    def _call(self, call: ir.Call) -> Code:
        return self._applied(call, any(map(self._varies, call.operands)))

    def _applied(self, call: ir.Call, varies: bool) -> Code:
        target = self._target if varies or self._in_cuda_kernel else Target.HOST
        dtype = call.operands[-1].type
        spelling = call.builtin.spelling(target, dtype)

        if infix := _INFIX.fullmatch(spelling):
            # Operators take a scalar on either side. Only sums and products go without
            # brackets inside their own kind, since readers misjudge the others.
            a, b = (
                self._constant(e, True) if isinstance(e, ir.Const) else self._expr(e)
                for e in call.operands
            )
            level = _PRECEDENCE[infix[1]]
            left = a.within(level if level <= _SUM else _SUM)
            return Code(f"{left} {infix[1]} {b.within(min(level - 1, _SUM))}", level)

        operands = [self._value(operand, varies) for operand in call.operands]

        def fill(found: re.Match[str]) -> str:
            if found[2]:
                return found[1] + operands[int(found[2])].text
            return operands[int(found[3])].within(ATOM)

        text = _OPERAND.sub(fill, spelling.replace("{T}", self.type(dtype, False)))
        return Code(text, UNARY if spelling[0] in "-~!" else ATOM)
