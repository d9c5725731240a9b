"""Prints composite bodies and tensor-level formulas as C++."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from opforge.emit import cpp
from opforge.frontend.composite import ir
from opforge.frontend.composite.context import Program
from opforge.frontend.composite.types import Base, ListOf, Maybe, TupleOf, Type
from opforge.spec.schema import Schema

_NAMESPACES = ("c10", "ops")
_FIELD = re.compile(r"\{(\w+|\*)\}")

# The functions of ATen, other than methods, each have a header of their own.
_ATEN_FUNCTION = re.compile(r"\bat::([a-z0-9_]+?)(?:_symint)?\(")


class FunctionView(NamedTuple):
    name: str
    summary: str
    body: str


class CalleeView(NamedTuple):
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
    symbols: cpp.Names = field(default_factory=cpp.Names)

    def add(self, name: str, summary: str, program: Program) -> None:
        printer = _Printer(self, program)
        body = printer.block(program.body)
        inputs = [e for e in program.inputs if e.var in printer.read or _checks(e)]
        text = f"{printer.block(inputs)}\n{body}".strip()
        self.functions.append(FunctionView(name, summary, text))

    def symbol(self, callee: Schema) -> str:
        if callee.full_name not in self.callees:
            symbol = self.symbols.fresh(f"{callee.full_name}_op")
            name = f"{self.library}::{callee.name}"
            self.callees[callee.full_name] = CalleeView(symbol, name, callee.overload)
        return self.callees[callee.full_name].symbol


def _checks(read: ir.Let) -> bool:
    return isinstance(read.value, ir.Call) and bool(read.value.operands)


def _type_name(kind: Type) -> str:
    match kind:
        case ListOf(item):
            return f"std::vector<{_type_name(item)}>"
        case Maybe(inner):
            return f"std::optional<{_type_name(inner)}>"
        case TupleOf(items):
            return f"std::tuple<{', '.join(map(_type_name, items))}>"
    return kind.cpp


def _initial(kind: Type) -> str:
    """What a variable holds until it is assigned. A device has no default."""
    if isinstance(kind, TupleOf):
        return f"{_type_name(kind)}({', '.join(map(_initial, kind.items))})"
    return f"{_type_name(kind)}({'at::kCPU' * (kind is Base.DEVICE)})"


@cache
def _is_loose(spelling: str) -> bool:
    """Whether a spelling has an operator outside all brackets."""
    outer = spelling.replace(".operator ", ".")
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return " " in outer or outer.startswith(("*", "!"))


class _Printer:
    def __init__(self, file: File, program: Program) -> None:
        self._file, self._fresh = file, cpp.Names(_NAMESPACES).fresh
        self._names = {each.var: self._fresh(each.var.name) for each in program.inputs}
        self.read: set[ir.Var] = set()

    def block(self, block: Iterable[ir.Statement], is_inlined: bool = False) -> str:
        return "\n".join(self._statement(each, is_inlined) for each in block)

    def _statement(self, statement: ir.Statement, is_inlined: bool) -> str:
        def braced(block: ir.Block) -> str:
            return f"{{\n{self.block(block, is_inlined)}\n}}"

        match statement:
            case ir.Let(var, value):
                const = "" if var.is_mutable else "const "
                declared = f"{const}{_type_name(var.type)} {self._value(var)}"
                if value is None and isinstance(var.type, ListOf | Maybe):
                    return f"{declared};"
                start = self._value(value) if value else _initial(var.type)
                return f"{declared} = {start};"
            case ir.Assign(var, value):
                return f"{self._value(var)} = {self._value(value)};"
            case ir.If(condition, then, otherwise):
                text = f"if ({self._value(condition)}) {braced(then)}"
                return f"{text} else {braced(otherwise)}" if otherwise else text
            case ir.Loop(body, index, ir.Expr() as count):
                i, bound = self._value(index), self._operand(count)
                return f"for (int64_t {i} = 0; {i} < {bound}; ++{i}) {braced(body)}"
            case ir.Loop(body):
                return f"while (true) {braced(body)}"
            case ir.Return(ir.Pack(items)) if not is_inlined:
                return f"return of::Results({self._list(items)});"
            case ir.Return(value):
                return f"return {self._value(value)};"
        return f"{self._value(statement)};"

    def _list(self, values: tuple[ir.Expr, ...]) -> str:
        return ", ".join(map(self._value, values))

    def _value(self, value: ir.Expr) -> str:
        match value:
            case ir.Var(name):
                self.read.add(value)
                if value not in self._names:
                    self._names[value] = self._fresh(name)
                return self._names[value]
            case ir.Const(None):
                return "std::monostate()"
            case ir.Const(known):
                return cpp.literal(known) + ("s" if value.type is Base.STR else "")
            case ir.Pack(items):
                return f"{_type_name(value.type)}{{{self._list(items)}}}"
            case ir.Inline(body):
                text = self.block(body, is_inlined=True)
                return f"[&]() -> {_type_name(value.type)} {{\n{text}\n}}()"
        assert isinstance(value, ir.Call)
        self._file.headers.update(_ATEN_FUNCTION.findall(value.spelling))
        return _FIELD.sub(partial(self._field, value), value.spelling)

    def _field(self, call: ir.Call, found: re.Match[str]) -> str:
        match found[1]:
            case "T":
                return _type_name(call.type)
            case "op":
                return "call.op"
            case "*":
                return self._list(call.operands)
            case "callee" if call.callee:
                return self._file.symbol(call.callee)
        before, after = call.spelling[: found.start()], call.spelling[found.end() :]
        is_argument = before.endswith(("(", ", ")) and after.startswith((")", ","))
        operand = call.operands[int(found[1])]
        return self._value(operand) if is_argument else self._operand(operand)

    def _operand(self, value: ir.Expr) -> str:
        while isinstance(value, ir.Call) and value.spelling == "{0}":
            [value] = value.operands
        text = self._value(value)
        is_loose = isinstance(value, ir.Call) and _is_loose(value.spelling)
        return f"({text})" if is_loose or text.startswith("-") else text
