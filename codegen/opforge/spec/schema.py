"""PyTorch op schemas. This is the only module that touches `torchgen`.

torchgen wants exact spacing and reports no positions, so a schema is cut into its
name, arguments and results here, and torchgen reads one tidy piece at a time.
"""

from __future__ import annotations

import ast
import json
import keyword
import math
import re
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeAlias

from torchgen import model

from opforge.spec.diagnostics import Diagnostic, Span, choices
from opforge.spec.text import Text

Default: TypeAlias = bool | int | float | str | tuple[bool | int | float, ...] | None

_SHAPE = re.compile(r"\s*(?P<name>[^(\s]+)\s*(?=\()")
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\S""")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PARAMETER = re.compile(r"(\w+)\b((?:\s*(?:\([^()]*\)|\[[^][]*\]|\?))*)\s*(\S*)")
# Besides Python's keywords: two that torch's parser has, and one that cannot be bound.
_KEYWORDS = (*keyword.kwlist, "Ellipsis", "NoneType", "__debug__")

# The names of libraries and ops become parts of the names of files.
MAX_NAME_LENGTH = 200
MAX_LIST_LENGTH = 10_000


class Kind(Enum):
    """What an argument holds, or each item of a list argument."""

    TENSOR = "Tensor"
    SCALAR = "Scalar"
    FLOAT = "float"
    INT = "int"
    SYMINT = "SymInt"
    BOOL = "bool"
    STR = "str"


_DEFAULT_TYPES: dict[Kind, tuple[type, ...]] = {
    Kind.TENSOR: (),
    Kind.SCALAR: (bool, int, float),
    Kind.FLOAT: (int, float),
    Kind.INT: (int,),
    Kind.SYMINT: (int,),
    Kind.BOOL: (bool,),
    Kind.STR: (str,),
}


@dataclass(frozen=True)
class Parameter:
    """An argument or a result."""

    name: str
    kind: Kind
    span: Span = field(compare=False)
    optional: bool = False
    is_list: bool = False
    length: int | None = None
    alias: str | None = None
    keyword_only: bool = False
    has_default: bool = False
    default: Default = None
    named: bool = True

    @property
    def is_tensor(self) -> bool:
        return self.kind is Kind.TENSOR

    def accepts(self, value: object) -> bool:
        """Whether a constant is a value of this parameter's type."""
        types = _DEFAULT_TYPES[self.kind]
        if value is None:
            return self.optional
        if isinstance(value, tuple):
            return self.is_list and all(type(item) in types for item in value)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return False
        return type(value) in types and (not self.is_list or self.length is not None)

    @property
    def type_text(self) -> str:
        alias = f"({self.alias})" if self.alias else ""
        brackets = f"[{self.length or ''}]" if self.is_list else ""
        return f"{self.kind.value}{alias}{brackets}{'?' * self.optional}"

    def __str__(self) -> str:
        name = f" {self.name}" if self.named else ""
        default = f"={_default_text(self.default)}" if self.has_default else ""
        return self.type_text + name + default


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    span: Span = field(compare=False)

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name

    @property
    def tensors(self) -> tuple[Parameter, ...]:
        return tuple(argument for argument in self.arguments if argument.is_tensor)

    def __str__(self) -> str:
        words = [str(a) for a in self.arguments if not a.keyword_only]
        if keywords := [str(a) for a in self.arguments if a.keyword_only]:
            words += ["*", *keywords]
        results = ", ".join(map(str, self.results))
        if len(self.results) != 1:
            results = f"({results})"
        return f"{self.full_name}({', '.join(words)}) -> {results}"


def is_name(word: str) -> bool:
    """Whether a word can name something in Python, C++ and torch's schemas alike."""
    return bool(_NAME.fullmatch(word)) and word not in _KEYWORDS


def check_length(name: str, span: Span) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise Diagnostic(span, f"a name has at most {MAX_NAME_LENGTH} characters")


def parse(text: Text) -> Schema:
    source = text.value
    head = _SHAPE.match(source)
    if not head:
        raise Diagnostic(text.span, "bad schema: expected 'name(arguments) -> results'")
    name_span = text.part(*head.span("name"))
    name, dot, overload = head["name"].partition(".")
    if not is_name(name) or (dot and not is_name(overload)):
        hint = "; leave out the namespace" if "::" in name else ""
        message = f"bad schema: '{head['name']}' cannot name an op{hint}"
        raise Diagnostic(name_span, message)
    check_length(head["name"], name_span)

    argument_pieces, end = _split(text, head.end())
    arrow = re.compile(r"\s*->\s*(?=\S)").match(source, end)
    if not arrow:
        message = "bad schema: expected '->' and the results after the arguments"
        raise Diagnostic(text.part(end - 1, len(source)), message)
    result_pieces, end = [(arrow.end(), len(source.rstrip()))], len(source)
    if source[arrow.end()] == "(":
        result_pieces, end = _split(text, arrow.end())
    if source[end:].strip():
        raise Diagnostic(
            text.part(end, len(source)), "bad schema: text after the results"
        )

    arguments, results = _arguments(text, argument_pieces), _results(
        text, result_pieces
    )
    seen: set[str] = set()
    for parameter in arguments + results:
        if parameter.name in seen:
            message = f"bad schema: the name '{parameter.name}' is used twice"
            raise Diagnostic(parameter.span, message)
        seen.add(parameter.name)
    return Schema(name, overload, arguments, results, name_span)


def _split(text: Text, opening: int) -> tuple[list[tuple[int, int]], int]:
    """The comma-separated pieces inside a bracket, and the position after it."""
    pieces: list[tuple[int, int]] = []
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(text.value, opening + 1):
        if depth == 0 and token[0] in (",", ")"):
            if tokens:
                pieces.append((tokens[0].start(), tokens[-1].end()))
            elif pieces or token[0] == ",":
                message = f"bad schema: nothing stands before this '{token[0]}'"
                raise Diagnostic(text.part(*token.span()), message)
            if token[0] == ")":
                return pieces, token.end()
            tokens = []
        else:
            depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
            tokens.append(token)
    raise Diagnostic(
        text.part(opening, opening + 1), "bad schema: this '(' is not closed"
    )


def _arguments(text: Text, pieces: list[tuple[int, int]]) -> tuple[Parameter, ...]:
    arguments: list[Parameter] = []
    keyword_only = False
    for start, end in pieces:
        piece, span = text.value[start:end], text.part(start, end)
        if piece == "*" and not keyword_only:
            keyword_only = True
            continue
        declaration, equals, default = piece.partition("=")
        parameter = _parameter(declaration, span, None)
        parameter = replace(parameter, keyword_only=keyword_only)
        if equals:
            value = _default(default.strip(), parameter)
            parameter = replace(parameter, has_default=True, default=value)
        elif not keyword_only and arguments and arguments[-1].has_default:
            message = f"'{parameter.name}' needs a default, as it follows one that has"
            raise Diagnostic(span, f"bad schema: {message}")
        arguments.append(parameter)
    return tuple(arguments)


def _results(text: Text, pieces: list[tuple[int, int]]) -> tuple[Parameter, ...]:
    return tuple(
        _parameter(
            text.value[start:end],
            text.part(start, end),
            "result" if len(pieces) == 1 else f"result{position}",
        )
        for position, (start, end) in enumerate(pieces)
    )


def _parameter(piece: str, span: Span, unnamed: str | None) -> Parameter:
    """Reads `Type name`. Without a name, the parameter is called `unnamed`."""
    parts = _PARAMETER.fullmatch(piece.strip())
    name = parts and (parts[3] or unnamed)
    if not parts or not name:
        raise Diagnostic(span, f"bad schema: expected a type and a name, not '{piece}'")
    if not is_name(name):
        raise Diagnostic(
            span, f"bad schema: '{name}' cannot be a name in Python and C++"
        )
    kinds = [kind.value for kind in Kind]
    if parts[1] not in kinds:
        hint = choices(parts[1], kinds)
        raise Diagnostic(span, f"bad schema: unsupported type '{parts[1]}'{hint}")
    type_text = re.sub(r"\s", "", parts[1] + parts[2]).replace("->", " -> ")
    unsupported = Diagnostic(span, f"bad schema: unsupported type '{type_text}'")
    try:
        parsed = model.Argument.parse(f"{type_text} {name}")
    except (AssertionError, RuntimeError, ValueError):
        raise unsupported from None
    inner = parsed.type
    if optional := isinstance(inner, model.OptionalType):
        inner = inner.elem
    sequence = inner if isinstance(inner, model.ListType) else None
    if not isinstance(sequence.elem if sequence else inner, model.BaseType):
        raise unsupported
    if sequence and Kind(parts[1]) in (Kind.STR, Kind.SCALAR):
        raise unsupported
    if sequence and (sequence.size or 0) > MAX_LIST_LENGTH:
        message = f"bad schema: a list's stated length is at most {MAX_LIST_LENGTH:,}"
        raise Diagnostic(span, message)
    return Parameter(
        name,
        Kind(parts[1]),
        span,
        optional=optional,
        is_list=sequence is not None,
        length=sequence.size if sequence else None,
        alias=str(parsed.annotation) if parsed.annotation else None,
        named=bool(parts[3]),
    )


def _default(text: str, parameter: Parameter) -> Default:
    message = f"bad schema: '{text}' is not a default for {parameter.type_text}"
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Diagnostic(parameter.span, message) from None
    default: Default = tuple(value) if isinstance(value, list) else value
    if not parameter.accepts(default) or default in (math.inf, -math.inf):
        raise Diagnostic(parameter.span, message)
    if isinstance(default, str) and not (default.isascii() and default.isprintable()):
        raise Diagnostic(parameter.span, f"{message}: torch reads only printable ASCII")
    if parameter.is_list and parameter.optional and default is not None:
        raise Diagnostic(parameter.span, f"{message}: torch reads only None there")
    if parameter.length and not isinstance(default, tuple | str | None):
        return (default,) * parameter.length
    return default


def _default_text(value: Default) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(repr, value))}]"
    return json.dumps(value) if isinstance(value, str) else repr(value)
