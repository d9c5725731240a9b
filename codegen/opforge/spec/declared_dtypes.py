"""Reads the lines of a pointwise body that fix a tensor's dtype, such as `m: f32`."""

from __future__ import annotations

import ast
import warnings

from opforge.spec.diagnostics import Diagnostic, suggestion
from opforge.spec.dtypes import BY_NAME, DType
from opforge.spec.schema import Schema
from opforge.spec.text import Text


def is_declaration(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.AnnAssign) and not statement.value


def read(schema: Schema, body: Text, variable: str) -> dict[str, DType]:
    """By name. A tensor that is declared with the op's `variable` promotes as usual."""
    tensors = [each.name for each in schema.tensors + schema.results]
    declared: dict[str, str] = {}
    for node in filter(is_declaration, _statements(body)):
        assert isinstance(node, ast.AnnAssign)
        name, word = ast.unparse(node.target), ast.unparse(node.annotation)
        start = sum(len(line) + 1 for line in body.value.split("\n")[: node.lineno - 1])
        span = body.part(start + node.col_offset, start + (node.end_col_offset or 0))
        if name not in tensors:
            message = f"'{schema.full_name}' has no tensor '{name}' to declare"
            raise Diagnostic(span, message + suggestion(name, tensors))
        if name in declared:
            raise Diagnostic(span, f"'{name}' is already declared")
        if word != variable and word not in BY_NAME:
            message = f"a pointwise op declares only a dtype, as in '{name}: f32'"
            raise Diagnostic(span, message + suggestion(word, BY_NAME))
        declared[name] = word
    return {name: BY_NAME[word] for name, word in declared.items() if word != variable}


def _statements(body: Text) -> list[ast.stmt]:
    """The front end reports what cannot be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(body.value.lstrip(" ")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
