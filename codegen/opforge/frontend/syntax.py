"""Parses the Python in a YAML scalar, and finds the names that it reads and binds."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain

from opforge.spec import pasted
from opforge.spec.diagnostics import Diagnostic, Span
from opforge.spec.limits import MAX_NESTING
from opforge.spec.text import Text

_COMPREHENSIONS = (ast.GeneratorExp, ast.ListComp)


@dataclass(frozen=True, eq=False)
class Code:
    """Parsed statements. They are only ever read, never executed."""

    text: Text
    statements: list[ast.stmt]
    is_builtin: bool = False
    """Whether opforge wrote it, so that its errors are those of the caller."""

    def span(self, node: ast.expr | ast.stmt | ast.arg | ast.keyword) -> Span:
        start = self._offset(node.lineno, node.col_offset)
        end = self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return self.text.part(start, end)

    def error(self, node: ast.expr | ast.stmt, message: str) -> Diagnostic:
        return Diagnostic(self.span(node), message)

    @cached_property
    def _lines(self) -> list[tuple[int, bytes]]:
        margin = _margin(self.text)
        lines = self.text.value[margin:].split("\n")
        starts = accumulate((len(line) + 1 for line in lines), initial=margin)
        return [(at, line.encode()) for at, line in zip(starts, lines, strict=False)]

    def _offset(self, line: int, byte: int) -> int:
        start, encoded = self._lines[min(line, len(self._lines)) - 1]
        return start + len(encoded[:byte].decode())


def _margin(text: Text) -> int:
    """Spaces after an opening quote are no indent."""
    return len(text.value) - len(text.value.lstrip(" ")) if text.style != "|" else 0


def parse(text: Text) -> Code:
    too_deep = f"this is nested too deeply; the limit is {MAX_NESTING} levels"
    try:
        with warnings.catch_warnings(action="ignore"):
            code = Code(text, ast.parse(text.value[_margin(text) :]).body)
    except SyntaxError as error:
        raise _syntax_diagnostic(text, error) from None
    except (RecursionError, MemoryError):
        raise Diagnostic(text.span, too_deep) from None
    except ValueError as error:
        raise Diagnostic(text.span, f"this cannot be parsed: {error}") from None
    level: list[ast.AST] = [*code.statements]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        for node in level:
            if isinstance(node, ast.expr) and (message := _mistake(node)):
                raise code.error(node, message)
        if not level:
            return code
    raise Diagnostic(text.span, too_deep)


def _mistake(node: ast.expr) -> str | None:
    """What Python's parser lets through, and no code here can mean."""
    match node:
        case ast.Constant(str(string)) if "\0" in string:
            return "a string cannot hold '\\0', at which C++ would end it"
        case ast.Tuple(targets, ast.Store()) | ast.List(targets, ast.Store()):
            if sum(isinstance(target, ast.Starred) for target in targets) > 1:
                return "an assignment has at most one '*'"
        case ast.Call(keywords=keywords):
            words = [keyword.arg for keyword in keywords if keyword.arg]
            for word in (word for word in words if words.count(word) > 1):
                return f"'{word}' is given twice"
    return None


def _syntax_diagnostic(text: Text, error: SyntaxError) -> Diagnostic:
    lines = text.value.split("\n")[: (error.lineno or 1) - 1]
    start = sum(len(line) + 1 for line in lines) or _margin(text)
    line = text.value[start:].partition("\n")[0]
    if cpp := pasted.syntax(line):
        span = text.part(start + cpp[0], start + cpp[1])
        return Diagnostic(span, f"invalid syntax: {cpp[2]}")
    indent = line[: len(line) - len(line.lstrip(" \t"))]
    at = start + max((error.offset or 1) - 1, len(indent))
    span = text.part(at, at + 1)
    problem = error.msg.removeprefix("invalid syntax").lstrip(". ")
    if isinstance(error, IndentationError) and re.search(r"(?m)^ *\t", text.value):
        problem = "this code is indented with a tab; use spaces throughout"
    elif text.style != "|" and span.locate()[0] > text.part(start, start).locate()[0]:
        problem = "YAML joined these lines into one; start them with '|' to keep them"
    return Diagnostic(span, f"invalid syntax: {problem}".removesuffix(": "))


def parse_formula(text: Text) -> Code:
    """A formula is an expression, or statements that return."""
    code = parse(text)
    # Much of a formula of PyTorch's parses as Python, and means nothing in it.
    for node in walk(code.statements):
        match node:
            case ast.Call(ast.Attribute(attr=name)) if advice := pasted.method(name):
                raise code.error(node, advice)
            case ast.Set() | ast.Dict([]):
                raise code.error(node, pasted.advice(pasted.BRACES))
    match code.statements:
        case [*before, ast.Expr(value) as last]:
            return Code(text, [*before, ast.copy_location(ast.Return(value), last)])
    return code


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return chain.from_iterable(map(ast.walk, nodes))


def names_in(*nodes: ast.AST) -> list[ast.Name]:
    return [node for node in walk(nodes) if isinstance(node, ast.Name)]


def called(nodes: Iterable[ast.AST]) -> set[ast.expr]:
    """What stands before the brackets of each call."""
    return {node.func for node in walk(nodes) if isinstance(node, ast.Call)}


def with_positional_start(call: ast.Call) -> ast.Call:
    """`sum(terms, start=s)` as `sum(terms, s)`."""
    match call:
        case ast.Call(function, [terms], [ast.keyword("start", start)]):
            return ast.copy_location(ast.Call(function, [terms, start], []), call)
    return call


def _in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Nodes at any depth, without the insides of functions and comprehensions."""
    return chain.from_iterable(map(_own_scope, nodes))


@lru_cache(maxsize=4096)
def _own_scope(root: ast.AST) -> tuple[ast.AST, ...]:
    """Cached, since a body is lowered again for each dtype."""
    found, pending = [], [root]
    while pending:
        found.append(node := pending.pop())
        if not isinstance(node, (ast.FunctionDef, *_COMPREHENSIONS)):
            pending += list(ast.iter_child_nodes(node))[::-1]
    return tuple(found)


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
    names = [
        node.name if isinstance(node, ast.FunctionDef) else node.id
        for node in _in_scope(nodes)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    ]
    return list(dict.fromkeys(names))


def size_names(nodes: Iterable[ast.AST]) -> list[str]:
    """The names in the shapes of declarations. A first use of one binds it."""
    shapes = [
        node.annotation.slice
        for node in _in_scope(nodes)
        if isinstance(node, ast.AnnAssign)
        and isinstance(node.annotation, ast.Subscript)
    ]
    functions = called(shapes)
    return [name.id for name in names_in(*shapes) if name not in functions]


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: ast.expr | None
    default: ast.expr | None
    keyword_only: bool = False
    is_variadic: bool = False


def parameters(function: ast.FunctionDef) -> list[Parameter]:
    declared = function.args
    positional = [*declared.posonlyargs, *declared.args]
    padding = [None] * (len(positional) - len(declared.defaults))
    by_position = zip(positional, [*padding, *declared.defaults], strict=True)
    by_keyword = zip(declared.kwonlyargs, declared.kw_defaults, strict=True)
    rest = [declared.vararg] if declared.vararg else []
    return [
        *(Parameter(p.arg, p.annotation, default) for p, default in by_position),
        *(Parameter(p.arg, p.annotation, None, is_variadic=True) for p in rest),
        *(Parameter(p.arg, p.annotation, d, keyword_only=True) for p, d in by_keyword),
    ]


def defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    return {p.name: p.default for p in parameters(function) if p.default}


def free_names(
    nodes: Iterable[ast.AST], bound: frozenset[str] = frozenset()
) -> Iterator[tuple[ast.Name, frozenset[str]]]:
    """Each read of a name that the code does not bind, with the names bound there."""
    nodes = list(nodes)
    bound |= frozenset(bound_names(nodes) + size_names(nodes))
    for node in _in_scope(nodes):
        if isinstance(node, ast.Name) and node.id not in bound:
            yield node, bound
        elif isinstance(node, ast.FunctionDef):
            yield from free_names(defaults(node).values(), bound)
            own = frozenset(parameter.name for parameter in parameters(node))
            yield from free_names(node.body, bound | own)
        elif isinstance(node, _COMPREHENSIONS):
            yield from free_names(ast.iter_child_nodes(node), bound)


def returns_a_value(statements: list[ast.stmt]) -> bool:
    return any(node.value for node in returns(statements))


def returns(statements: list[ast.stmt]) -> list[ast.Return]:
    return [node for node in _in_scope(statements) if isinstance(node, ast.Return)]


def always_exits(statements: list[ast.stmt]) -> bool:
    """Whether every path ends in `return`, `break` or `continue`."""
    match statements:
        case [*_, ast.Return() | ast.Break() | ast.Continue()]:
            return True
        case [*_, ast.If(body=body, orelse=orelse)]:
            return always_exits(body) and always_exits(orelse)
    return False


def breaks(statements: list[ast.stmt]) -> bool:
    """Whether a loop with this body has a `break` of its own."""
    return any(
        isinstance(s, ast.Break)
        or (isinstance(s, ast.If) and breaks(s.body + s.orelse))
        for s in statements
    )


def leaves_early(loop: ast.For) -> bool:
    return breaks(loop.body) or bool(returns(loop.body))
