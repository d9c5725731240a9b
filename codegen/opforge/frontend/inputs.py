"""Reads an op's `inputs`, which tell `opforge test` what a valid call looks like.

Its key `bench` has the same lines. They are only parsed here. testing/ evaluates them.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opforge.frontend import syntax
from opforge.frontend.environment import Environment
from opforge.frontend.syntax import Code
from opforge.spec import dtypes
from opforge.spec.declarations import BodyKind, Op
from opforge.spec.diagnostics import Diagnostic, Report, Span, count, suggestion
from opforge.spec.text import Text

# The functions that name a set of values, with how many arguments each takes.
DOMAINS = {"between": 2, "below": 1, "distinct": 1, "rising": 2, "one_of": None}
_GLOBALS = (*DOMAINS, "torch", "inf", "nan", "pi", *dir(builtins))
SHAPE = "shape"
"""In a timed call, that of each tensor that no declaration gives one."""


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
                _rules(op, body, syntax.parse(text))
        for text in op.bench:
            with report.recovering():
                read_sizes(op, text)


def read(op: Op) -> list[Rules]:
    """The kinds of call that an op with no errors states, or one with no rules."""
    body = syntax.parse(op.body)
    return [_rules(op, body, syntax.parse(text)) for text in op.inputs] or [{}]


def read_sizes(op: Op, text: Text) -> Rules:
    """Those of a timed call, which may also state dtypes and a shape."""
    settings = [variable.name for variable in op.types]
    settings += [SHAPE] if op.kind is not BodyKind.KERNEL else []
    settings += syntax.size_names(
        [line for block in op.inputs for line in syntax.parse(block).statements]
    )
    rules = _rules(op, syntax.parse(op.body), syntax.parse(text), settings)
    stated_dtypes(op, rules)
    return rules


def stated_dtypes(op: Op, rules: Rules) -> dict[str, dtypes.DType]:
    found = {}
    for variable in op.types:
        if (rule := rules.get(variable.name)) and rule.value:
            dtype = dtypes.BY_NAME.get(ast.unparse(rule.value).removeprefix("torch."))
            is_open = op.kind is BodyKind.COMPOSITE and not op.declares_types
            if not dtype or not (is_open or dtype in variable.dtypes):
                known = ", ".join(map(str, variable.dtypes))
                raise Diagnostic(rule.span, f"'{variable.name}' is one of {known}")
            found[variable.name] = dtype
    return found


def _rules(op: Op, body: Code, code: Code, settings: Sequence[str] = ()) -> Rules:
    rules: dict[str, Rule] = {}
    for statement in code.statements:
        match statement:
            case ast.Assign([ast.Name() as target], value):
                rule = Rule(code.span(target), value)
            case ast.AnnAssign(ast.Name() as target, ast.Subscript() as declared):
                dtype, shape = _declaration(op, code, target, declared)
                rule = Rule(code.span(target), statement.value, dtype, shape)
            case _:
                message = "each line of 'inputs' is like 'index = below(N)'"
                message = "a size is given as 'N = 4096'" if settings else message
                raise code.error(statement, message)
        if rules.setdefault(target.id, rule) is not rule:
            raise code.error(target, f"'{target.id}' is already stated")
        for node in ast.walk(statement):
            match node:
                case ast.Call(ast.Name(name), given, keywords) if name in DOMAINS:
                    wanted = DOMAINS[name] or max(len(given), 1)
                    if keywords or len(given) != wanted:
                        message = f"{name}() takes {count(wanted, 'argument')}"
                        raise code.error(node, message)
    typed = {variable.name for variable in op.types}.intersection(settings)
    values = {name: rule for name, rule in rules.items() if name not in typed}
    _check_names(op, body, code, values, settings)
    return rules


def _declaration(
    op: Op, code: Code, target: ast.Name, declared: ast.Subscript
) -> tuple[str, tuple[ast.expr, ...]]:
    """The dtype and the axes of `x: T[*B, N]`."""
    if op.kind is not BodyKind.COMPOSITE:
        message = "only a composite op's inputs are declared here"
        raise code.error(target, f"{message}; write '{target.id} = ...'")
    tensors = [tensor.name for tensor in op.schema.tensors]
    if target.id not in tensors:
        message = f"'{op.name}' has no tensor argument '{target.id}'"
        raise code.error(target, message + suggestion(target.id, tensors))
    dtype, known = ast.unparse(declared.value), [op.types[0].name, *dtypes.BY_NAME]
    if dtype not in known:
        message = f"unknown dtype '{dtype}'{suggestion(dtype, known)}"
        raise code.error(declared.value, message)
    shape = declared.slice
    axes = shape.elts if isinstance(shape, ast.Tuple) else [shape]
    for node in syntax.walk(axes):
        match node:
            case ast.Slice() | ast.BinOp(op=ast.MatMult()):
                message = "an axis here is a size, such as N, or a group, such as *B"
                raise code.error(node, message)
    return dtype, tuple(axes)


def _check_names(
    op: Op, body: Code, code: Code, rules: Rules, settings: Sequence[str]
) -> None:
    """Each rule reads what is known by then, and states something that is needed."""
    given = [*(argument.name for argument in op.schema.arguments), *_sizes(op, body)]
    given += [*syntax.size_names(code.statements), *settings]
    later, used = set(rules), set(given)
    for target, rule in rules.items():
        for name in _reads(rule.value) if rule.value else ():
            if name.id in later and not (name.id == target and target in given):
                message = f"'{name.id}' is read before the line that states it"
                raise code.error(name, message)
            if name.id not in (*given, *rules, *_GLOBALS):
                hint = suggestion(name.id, [*given, *rules, *DOMAINS])
                raise code.error(name, f"unknown name '{name.id}'{hint}")
            used.add(name.id)
        later.remove(target)
    for target in (target for target in rules if target not in used):
        message = f"'{op.name}' has no argument or size '{target}'"
        raise Diagnostic(rules[target].span, message + suggestion(target, given))


def _sizes(op: Op, body: Code) -> list[str]:
    """Those that the shapes of a kernel's arguments bind."""
    tensors = [tensor.name for tensor in op.schema.tensors]
    declarations = [
        node
        for node in syntax.walk(body.statements)
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in tensors
    ]
    computed = syntax.bound_names(body.statements)
    return [name for name in syntax.size_names(declarations) if name not in computed]


def _reads(value: ast.expr) -> list[ast.Name]:
    """The names that an expression takes from outside."""
    names = syntax.names_in(value)
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(value) if isinstance(node, ast.arg)}
    return [name for name in names if name.id not in bound]
