"""Prints IR as C++. A back end differs only in how it spells what varies by element."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from opforge import ir
from opforge.emit import cpp
from opforge.emit.coalescing import reassignments, yielded_in_place
from opforge.emit.generics import FunctionTemplate
from opforge.ir.builtins import FLOAT8_CASTS, Target
from opforge.ir.lanes import Varying
from opforge.spec.dtypes import DType

ATOM, UNARY, _PRODUCT, _SUM, _COMPARISON, _AND, LOGIC, _CHOICE = range(8)
# An operator's looseness, and the loosest operands that need no brackets on each side.
# Readers misjudge how bitwise operators bind, so those get more than C++ requires.
_OPERATORS = {
    **dict.fromkeys(("*", "/"), (_PRODUCT, _PRODUCT, UNARY)),
    **dict.fromkeys(("+", "-"), (_SUM, _SUM, _PRODUCT)),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), (_COMPARISON, _SUM, _SUM)),
    **dict.fromkeys(("&", "|", "^"), (LOGIC, _SUM, _SUM)),
    "&&": (_AND, _AND, _COMPARISON),
    "||": (LOGIC, _COMPARISON, _COMPARISON),
}
_INFIX = re.compile(r"\{0\} (\S+) \{1\}")
_OPERAND = re.compile(r"(\(|, )\{(\d)\}(?=[,)])|\{(\d)\}")
_ARGUMENT_FIELDS = {
    ir.Field.VALUE: "as<{type}>()",
    ir.Field.ITEM: "item<{type}>({detail})",
    ir.Field.LENGTH: "length",
    ir.Field.EQUALS: "is_text({detail})",
    ir.Field.PRESENT: "present",
}


class Code(NamedTuple):
    text: str
    looseness: int = ATOM

    def within(self, limit: int) -> str:
        return self.text if self.looseness <= limit else f"({self.text})"


class Printer:
    """Prints statements. It starts on the host, where nothing varies."""

    _SHAPES = "call.tensors->"
    """What answers questions about the tensors of a shaped kernel."""

    def __init__(
        self, template: FunctionTemplate[Any], target: Target, varying: Varying
    ) -> None:
        self._template, self._target, self._varying = template, target, varying
        self._names = cpp.Names(template.aliases.values())
        self._declared: dict[ir.Var | ir.Buffer, str] = {}
        self._on_host = True

    def _name(self, named: ir.Var | ir.Buffer) -> str:
        if named not in self._declared:
            self._declared[named] = self._names.fresh(self._template.name(named))
        return self._declared[named]

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """The names that are given inside are free again afterwards."""
        outer = self._names, self._declared
        self._names, self._declared = self._names.inner(), dict(self._declared)
        yield
        self._names, self._declared = outer

    def _type(self, expr: ir.Expr, varies: bool = False) -> str:
        scalar = self._template.type(expr)
        return self._vector(scalar) if varies or self._varies(expr) else scalar

    def _vector(self, scalar: str) -> str:
        """The type of a value that varies."""
        raise NotImplementedError

    @property
    def _in_cuda_kernel(self) -> bool:
        return self._target is Target.CUDA and not self._on_host

    def _varies(self, expr: ir.Expr) -> bool:
        return not self._on_host and self._varying.varies(expr)

    def _declaration(self, var: ir.Var) -> str:
        return f"{self._type(var)} {self._name(var)}"

    def _statements(
        self,
        block: ir.Block,
        results: Sequence[ir.Var] = (),
        carried: Sequence[ir.Var] = (),
    ) -> Iterator[str]:
        """It may assign early the `results` of its branch, or what its loop carries."""
        reused = yielded_in_place(block, results, self._type)
        if not self._on_host:  # What reads the host's values is not all in the block.
            reused |= reassignments(block, carried, self._type)
        reassigned = set(reused.values())
        for each in block.statements:
            for var in filter(reused.__contains__, ir.defined(each)):
                self._declared[var] = self._name(reused[var])
            if not isinstance(each, ir.Let):
                yield from self._statement(each)
            elif each.var in reused:
                yield f"{self._name(each.var)} = {self._given(each.var, each.value)};"
            else:
                qualifier = "" if each.var in reassigned else "const "
                yield qualifier + self._definition(each.var, each.value)

    def _definition(self, var: ir.Var, value: ir.Expr) -> str:
        return f"{self._declaration(var)} = {self._given(var, value)};"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Check(condition, message, values):
                holds, *shown = self._wholes(condition, *values)
                given = cpp.arguments(holds, cpp.literal(message), *shown)
                yield f"call.require({given});"
            case ir.If():
                yield from self._if(statement)
            case ir.Loop(carried, initial) | ir.For(carried=carried, initial=initial):
                for var, first in zip(carried, initial, strict=True):
                    if self._name(var) != self._given(var, first):
                        yield self._definition(var, first)
                with self._scope():
                    if isinstance(statement, ir.For):
                        yield from self._for(statement)
                    else:
                        yield from self._while(statement)
            case _:
                raise TypeError(f"{type(self).__name__} cannot print {statement}")

    def _given(self, var: ir.Var, value: ir.Expr) -> str:
        """A value that is assigned to a variable."""
        return self._whole(value, True) if self._varies(var) else self._bare(value).text

    def _whole(self, expr: ir.Expr, varies: bool) -> str:
        """An expression that stands alone, and not as an operand."""
        return self._value(expr, varies).text

    def _wholes(self, *values: ir.Expr) -> list[str]:
        return [self._whole(value, self._varies(value)) for value in values]

    def _unassigned(self, branch: ir.If, var: ir.Var) -> str:
        """How a branch's result is initialised."""
        return "{}"

    def _if(self, branch: ir.If) -> Iterator[str]:
        for var in branch.results:
            yield f"{self._declaration(var)}{self._unassigned(branch, var)};"
        condition, sides = self._expr(branch.condition), []
        for side in ir.blocks(branch):
            with self._scope():
                lines = list(self._statements(side, branch.results))
                sides.append([*lines, *self._assign(branch.results, side.yields)])
        then, otherwise = sides
        yield f"if ({condition.text if then else f'!{condition.within(UNARY)}'}) {{"
        yield from [*then, *["} else {"] * all(sides), *otherwise, "}"]

    def _for(self, loop: ir.For) -> Iterator[str]:
        index, start = self._name(loop.index), self._bare(loop.start).text
        test = f"{index} < {self._bare(loop.stop).within(_SUM)}"
        yield f"for ({self._declaration(loop.index)} = {start}; {test}; ++{index}) {{"
        yield from [*self._iteration(ir.as_recurrence(loop)), "}"]

    def _while(self, loop: ir.Loop) -> Iterator[str]:
        read_later = (*loop.test.yields, *ir.free_variables(loop.body))
        test = list(self._statements(replace(loop.test, yields=read_later)))
        condition = self._expr(loop.test.yields[0])
        yield f"while ({'true' if test else condition.text}) {{"
        if test:
            yield from [*test, f"if (!{condition.within(UNARY)}) break;"]
        yield from [*self._iteration(loop), "}"]

    def _iteration(self, loop: ir.Loop | ir.For) -> Iterator[str]:
        yield from self._statements(loop.body, carried=loop.carried)
        yield from self._assign(loop.carried, loop.body.yields)

    def _assign(
        self, variables: Sequence[ir.Var], values: Sequence[ir.Expr]
    ) -> Iterator[str]:
        """Assigns all at once: a variable that a later value reads is assigned last."""
        deferred = []
        for position, (var, value) in enumerate(zip(variables, values, strict=True)):
            text, name = self._given(var, value), self._name(var)
            if text == name or isinstance(value, ir.Undefined):
                continue
            if name in map(self._name, ir.variables(*values[position + 1 :])):
                later = self._names.fresh(f"next_{var.name}")
                yield f"const {self._type(var)} {later} = {text};"
                deferred.append(f"{name} = {later};")
            else:
                yield f"{name} = {text};"
        yield from deferred

    def _value(self, expr: ir.Expr, varies: bool) -> Code:
        """An expression, spread over the elements if it is uniform and must not be."""
        code = self._expr(expr)
        if not varies or self._varies(expr) or self._target is Target.CUDA:
            return code
        is_tensor = self._target is Target.TENSOR
        spread = "call.splat" if is_tensor else self._type(expr, varies=True)
        return Code(f"{spread}({code.text})")

    def _bare(self, expr: ir.Expr) -> Code:
        """An expression whose place gives it its type."""
        return (
            self._constant(expr, True) if type(expr) is ir.Const else self._expr(expr)
        )

    def _expr(self, expr: ir.Expr) -> Code:
        match expr:
            case ir.Var():
                return Code(self._name(expr))
            case ir.Call():
                return self._call(expr, any(map(self._varies, expr.operands)))
            case ir.Const():
                return self._constant(expr)
            case ir.Undefined():
                return Code(f"{self._type(expr)}{{}}")
            case ir.Read():
                return Code(self._read(expr))
            case ir.Cast(operand, to) if to in FLOAT8_CASTS:
                return self._expr(ir.Call(FLOAT8_CASTS[to], (operand,)))
            case ir.Cast(operand, to) if to is not to.compute:
                return Code(f"of::round_to<of::{to}>({self._expr(operand).text})")
            case ir.Cast(operand, DType.u32) if self._is_tensor(operand):
                wide = f"of::cast<int64_t>({self._expr(operand).text})"
                limits = ".clamp(0, int64_t{UINT32_MAX})" * operand.type.is_float
                return Code(f"{wide}{limits}.to(at::kUInt32)")
            case ir.Cast(operand):
                scalar = self._template.type(expr)
                return Code(f"of::cast<{scalar}>({self._expr(operand).text})")
            case ir.Select(condition, then, otherwise):
                test, varies = self._expr(condition), self._varies(expr)
                a, b = self._value(then, varies), self._value(otherwise, varies)
                if self._varies(condition) and self._target is not Target.CUDA:
                    return Code(f"of::where({test.text}, {a.text}, {b.text})")
                parts = (code.within(LOGIC) for code in (test, a, b))
                return Code("{} ? {} : {}".format(*parts), _CHOICE)

    def _is_tensor(self, expr: ir.Expr) -> bool:
        return self._target is Target.TENSOR and self._varies(expr)

    def _constant(self, constant: ir.Const, is_bare: bool = False) -> Code:
        if self._in_cuda_kernel and repr(constant.value) == "-0.0":
            return Code(f"of::negative_zero<{self._type(constant)}>")
        text = self._template.constant(constant, is_bare)
        return Code(text, UNARY if text.startswith("-") else ATOM)

    def _read(self, read: ir.Read) -> str:
        if member := _ARGUMENT_FIELDS.get(read.field):
            scalar, detail = self._template.type(read), cpp.literal(read.detail)
            return f"call[{read.position}].{member.format(type=scalar, detail=detail)}"
        if read.field is ir.Field.SETTING:
            return f"call.{read.name}"
        numbers = (n for n in (read.position, read.detail) if n is not None)
        return cpp.call(self._SHAPES + read.field.name.lower(), *numbers)

    def _call(self, call: ir.Call, varies: bool) -> Code:
        target = self._target if varies or self._in_cuda_kernel else Target.HOST
        last = call.operands[-1]
        is_generic = self._template.is_generic(last)
        spelling = call.builtin.spelling(target, last.type, is_generic)

        if infix := _INFIX.fullmatch(spelling):
            a, b = map(self._bare, call.operands)  # Either may be a scalar.
            level, left, right = _OPERATORS[infix[1]]
            return Code(f"{a.within(left)} {infix[1]} {b.within(right)}", level)

        operands = [self._value(operand, varies) for operand in call.operands]

        def fill(found: re.Match[str]) -> str:
            if found[2]:
                return found[1] + operands[int(found[2])].text
            return operands[int(found[3])].within(ATOM)

        text = _OPERAND.sub(fill, spelling.replace("{T}", self._template.type(last)))
        return Code(text, UNARY if spelling[0] in "-~!" else ATOM)
