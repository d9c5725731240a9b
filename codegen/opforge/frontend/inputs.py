"""Reads an op's `inputs`, which tell `opforge test` what a valid call looks like.

They are only parsed here. testing/ evaluates them.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from opforge.frontend import syntax
from opforge.frontend.environment import Environment
from opforge.spec import dtypes
from opforge.spec.declarations import BodyKind, Op
from opforge.spec.diagnostics import Diagnostic, Report, Span, count, suggestion

# The functions that name a set of values, with how many arguments each takes.
DOMAINS = {"between": 2, "below": 1, "distinct": 1, "rising": 2, "one_of": None}
_GLOBALS = (*DOMAINS, "torch", "inf", "nan", "pi", *dir(builtins))


@dataclass(frozen=True)
class Rule:
    """What is said of one argument or size."""

    span: Span
    value: ast.expr | None
    dtype: str | None = None
    shape: tuple[ast.expr, ...] | None = None


Rules: TypeAlias = Mapping[str, Rule]


def check(environment: Environment, report: Report) -> None:
    for op, body in environment.bodies.items():
        for text in op.inputs:
            with report.recovering():
                _Block(op, syntax.parse(text), _sizes(op, body)).rules()


def read(op: Op) -> list[Rules]:
    """The kinds of call that an op with no errors states, or one with no rules."""
    sizes = _sizes(op, syntax.parse(op.body))
    return [_Block(op, syntax.parse(text), sizes).rules() for text in op.inputs] or [{}]


def _sizes(op: Op, body: syntax.Code) -> list[str]:
    """Those that the shapes of a kernel's arguments bind."""
    tensors = [tensor.name for tensor in op.schema.tensors]
    declarations = [
        node
        for statement in body.statements
        for node in ast.walk(statement)
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in tensors
    ]
    computed = syntax.bound_names(body.statements)
    return [name for name in syntax.size_names(declarations) if name not in computed]


@dataclass
class _Block:
    op: Op
    code: syntax.Code
    sizes: list[str]
    _found: dict[str, Rule] = field(default_factory=dict)

    def rules(self) -> Rules:
        for statement in self.code.statements:
            self._add(statement)
        stated = list(self._found)
        given = [*(argument.name for argument in self.op.schema.arguments), *self.sizes]
        given += syntax.size_names(self.code.statements)
        used: set[str] = set()
        for position, rule in enumerate(self._found.values()):
            own = stated[position] if stated[position] in given else ""
            for name in _reads(rule.value):
                self._check_read(name, [*given, *stated], stated[position:], own)
                used.add(name.id)
        for target, rule in self._found.items():
            if target not in given and target not in used:
                message = f"'{self.op.name}' has no argument or size '{target}'"
                raise Diagnostic(rule.span, message + suggestion(target, given))
        return self._found

    def _add(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name() as target], value):
                rule = Rule(self.code.span(target), value)
            case ast.AnnAssign(ast.Name() as target, ast.Subscript() as declared):
                rule = self._declaration(target, declared, statement.value)
            case _:
                message = "each line of 'inputs' is like 'index = below(N)'"
                raise Diagnostic(self.code.span(statement), message)
        if self._found.setdefault(target.id, rule) is not rule:
            raise Diagnostic(rule.span, f"'{target.id}' is already stated")
        for node in ast.walk(statement):
            match node:
                case ast.Call(ast.Name(name), given, keywords) if name in DOMAINS:
                    wanted = DOMAINS[name] or max(len(given), 1)
                    if keywords or len(given) != wanted:
                        message = f"{name}() takes {count(wanted, 'argument')}"
                        raise Diagnostic(self.code.span(node), message)

    def _declaration(
        self, target: ast.Name, declared: ast.Subscript, value: ast.expr | None
    ) -> Rule:
        span, op = self.code.span(target), self.op
        if op.kind is not BodyKind.COMPOSITE:
            message = "only a composite op's inputs are declared here"
            raise Diagnostic(span, f"{message}; write '{target.id} = ...'")
        tensors = [tensor.name for tensor in op.schema.tensors]
        if target.id not in tensors:
            message = f"'{op.name}' has no tensor argument '{target.id}'"
            raise Diagnostic(span, message + suggestion(target.id, tensors))
        dtype, known = ast.unparse(declared.value), [op.types[0].name, *dtypes.BY_NAME]
        if dtype not in known:
            message = f"unknown dtype '{dtype}'{suggestion(dtype, known)}"
            raise Diagnostic(self.code.span(declared.value), message)
        shape = declared.slice
        items = shape.elts if isinstance(shape, ast.Tuple) else [shape]
        for node in (node for item in items for node in ast.walk(item)):
            if isinstance(node, ast.Slice) or (
                isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
            ):
                message = "an axis here is a size, such as N, or a group, such as *B"
                raise Diagnostic(self.code.span(node), message)
        return Rule(span, value, dtype, tuple(items))

    def _check_read(
        self, name: ast.Name, known: list[str], later: Collection[str], own: str
    ) -> None:
        if name.id in later and name.id != own:
            message = f"'{name.id}' is read before the line that states it"
            raise Diagnostic(self.code.span(name), message)
        if name.id not in known and name.id not in _GLOBALS:
            hint = suggestion(name.id, [*known, *DOMAINS])
            raise Diagnostic(self.code.span(name), f"unknown name '{name.id}'{hint}")


def _reads(value: ast.expr | None) -> Iterator[ast.Name]:
    """The names that an expression takes from outside."""
    nodes = list(ast.walk(value)) if value else []
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return (name for name in names if name.id not in bound)
