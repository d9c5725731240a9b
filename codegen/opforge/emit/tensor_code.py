"""Prints composite bodies and tensor-level formulas as C++."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from string import Formatter

from opforge.emit import cpp
from opforge.frontend.composite import ir
from opforge.frontend.composite.context import Program
from opforge.frontend.composite.types import Base, ListOf, Maybe, TupleOf, Type

_TYPES = {
    Base.TENSOR: "Tensor",
    Base.DESCRIBED: "of::Described",
    Base.BOOL: "bool",
    Base.INT: "int64_t",
    Base.SYMINT: "c10::SymInt",
    Base.POWER: "at::Scalar",
    Base.FLOAT: "double",
    Base.SYMFLOAT: "c10::SymFloat",
    Base.SCALAR: "at::Scalar",
    Base.STR: "std::string",
    Base.DTYPE: "at::ScalarType",
    Base.DEVICE: "at::Device",
    Base.NONE: "std::monostate",
}
_NAMESPACES = ("c10", "ops")

# The functions of ATen, other than methods, each have a header of their own.
_ATEN_FUNCTION = re.compile(r"\bat::([a-z0-9_]+?)(?:_symint)?\(")


@dataclass(frozen=True)
class FunctionView:
    name: str
    summary: str
    body: str


@dataclass(frozen=True)
class CalleeView:
    symbol: str
    name: str
    overload: str


@dataclass
class File:
    """The functions of one source file, and what they need."""

    library: str
    functions: list[FunctionView] = field(default_factory=list)
    headers: set[str] = field(default_factory=set)
    callees: dict[str, CalleeView] = field(default_factory=dict)
    callee_names: cpp.Names = field(default_factory=cpp.Names)

    def add(self, name: str, summary: str, program: Program) -> None:
        printer = _Printer(self)
        for each in program.inputs:
            printer.name(each.var)
        printer.read.clear()
        body = printer.block(program.body, is_outermost=True)
        inputs = [
            each for each in program.inputs if each.var in printer.read or _checks(each)
        ]
        text = printer.block(list(inputs)) + "\n" + body
        self.functions.append(FunctionView(name, summary, text.strip()))


def _checks(read: ir.Let) -> bool:
    return isinstance(read.value, ir.Call) and bool(read.value.operands)


def type_name(kind: Type) -> str:
    match kind:
        case ListOf(item):
            return f"std::vector<{type_name(item)}>"
        case Maybe(inner):
            return f"std::optional<{type_name(inner)}>"
        case TupleOf(items):
            return f"std::tuple<{', '.join(map(type_name, items))}>"
    return _TYPES[kind]


def _initial(kind: Type) -> str:
    """What a variable holds until it is assigned. A device has no default."""
    if isinstance(kind, TupleOf):
        return f"{type_name(kind)}({', '.join(map(_initial, kind.items))})"
    return f"{type_name(kind)}({'at::kCPU' * (kind is Base.DEVICE)})"


@cache
def _is_loose(spelling: str) -> bool:
    """Whether a spelling has an operator outside all brackets."""
    outer = spelling.replace(".operator ", ".")
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return " " in outer or outer.startswith(("*", "!"))


class _Printer:
    def __init__(self, file: File) -> None:
        self._file = file
        self._fresh = cpp.Names()
        self._names: dict[ir.Var, str] = {}
        self.read: set[ir.Var] = set()
        for namespace in _NAMESPACES:
            self._fresh.fresh(namespace)

    def name(self, var: ir.Var) -> str:
        if var not in self._names:
            self._names[var] = self._fresh.fresh(var.name)
        self.read.add(var)
        return self._names[var]

    def block(self, block: ir.Block, is_outermost: bool = False) -> str:
        return "\n".join(self._statement(each, is_outermost) for each in block)

    def _statement(self, statement: ir.Statement, is_outermost: bool) -> str:
        match statement:
            case ir.Let(var, value):
                declared = f"{'const ' * (not var.is_mutable)}{type_name(var.type)}"
                name = self.name(var)
                if value is None and isinstance(var.type, ListOf | Maybe):
                    return f"{declared} {name};"
                start = self.expression(value) if value else _initial(var.type)
                return f"{declared} {name} = {start};"
            case ir.Assign(var, value):
                return f"{self.name(var)} = {self.expression(value)};"
            case ir.Do(value):
                return f"{self.expression(value)};"
            case ir.If(condition, then, otherwise):
                text = f"if ({self.expression(condition)}) "
                text += f"{{\n{self.block(then, is_outermost)}\n}}"
                if otherwise:
                    text += f" else {{\n{self.block(otherwise, is_outermost)}\n}}"
                return text
            case ir.Loop(body, index, count):
                head = "while (true)"
                if index and count:
                    i, bound = self.name(index), self._operand(count)
                    head = f"for (int64_t {i} = 0; {i} < {bound}; ++{i})"
                return f"{head} {{\n{self.block(body, is_outermost)}\n}}"
            case ir.Jump(keyword):
                return f"{keyword};"
            case ir.Return(ir.Pack(items)) if is_outermost:
                return f"return of::Results({self._list(items)});"
        assert isinstance(statement, ir.Return)
        return f"return {self.expression(statement.value)};"

    def _list(self, values: tuple[ir.Expr, ...]) -> str:
        return ", ".join(map(self.expression, values))

    def expression(self, value: ir.Expr) -> str:
        match value:
            case ir.Var():
                return self.name(value)
            case ir.Const(None):
                return "std::monostate()"
            case ir.Const(str(text)):
                return f"{cpp.literal(text)}s"
            case ir.Const(number):
                return cpp.literal(number)
            case ir.Pack(items, kind):
                return f"{type_name(kind)}{{{self._list(items)}}}"
            case ir.Inline(body, kind):
                return f"[&]() -> {type_name(kind)} {{\n{self.block(body)}\n}}()"
            case ir.Invoke():
                return self._invoke(value)
        self._file.headers.update(_ATEN_FUNCTION.findall(value.spelling))
        return "".join(self._pieces(value))

    def _pieces(self, call: ir.Call) -> Iterator[str]:
        parts = list(Formatter().parse(call.spelling))
        for (before, word, _, _), following in zip(
            parts, [*parts[1:], None], strict=True
        ):
            yield before
            if word in ("T", "op"):
                yield type_name(call.type) if word == "T" else "call.op"
            elif word:
                after = following[0] if following else ""
                is_argument = before.endswith(("(", ", ")) and after.startswith(
                    (")", ",")
                )
                operand = call.operands[int(word)]
                yield (
                    self.expression(operand) if is_argument else self._operand(operand)
                )

    def _operand(self, value: ir.Expr) -> str:
        while isinstance(value, ir.Call) and value.spelling == "{0}":
            [value] = value.operands
        text = self.expression(value)
        is_loose = isinstance(value, ir.Call) and _is_loose(value.spelling)
        return f"({text})" if is_loose or text.startswith("-") else text

    def _invoke(self, call: ir.Invoke) -> str:
        file, schema = self._file, call.schema
        if schema.full_name not in file.callees:
            file.callees[schema.full_name] = CalleeView(
                file.callee_names.fresh(f"{schema.full_name}_op"),
                f"{file.library}::{schema.name}",
                schema.overload,
            )
        symbol = file.callees[schema.full_name].symbol
        return (
            f"ops::{symbol}.call<{type_name(call.type)}>({self._list(call.operands)})"
        )
