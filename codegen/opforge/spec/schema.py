"""PyTorch op schemas. torchgen's parser wants exact spacing, and gives no positions."""

from __future__ import annotations

import ast
import json
import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeAlias

from opforge.spec.diagnostics import Diagnostic, Span, choices
from opforge.spec.dtypes import GROUPS
from opforge.spec.text import Text

Default: TypeAlias = bool | int | float | str | tuple[bool | int | float, ...] | None

_HEAD = re.compile(r"\s*([^(\s]+)\s*(?=\()")
_ARROW = re.compile(r"\s*->\s*(?=\S)")
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\S""")
_PARAMETER = re.compile(r"(\w+)\b((?:\s*(?:\([^()]*\)|\[[^][]*\]|[?!]))*)\s*(\S*)")
# What may follow the name of a type, as in `(a!)`, `!`, `(a -> *)`, `?[]` and `[2]?`.
_QUALIFIERS = re.compile(
    r"(?:\((?P<alias>[a-z]\d*(?:\|[a-z])*!?(?: -> (?:\*|[a-z](?:\|[a-z])*))?)\)"
    r"|(?P<bare>!))?"
    r"(?P<list>(?P<gaps>\?)?\[(?P<length>[1-9][0-9]{0,19})?\])?(?P<optional>\?)?"
)
# torch also takes a mark after the rest, as in `Tensor[](a!)` and `Tensor?!`.
_LATE_MARK = re.compile(r"^(\[\]|\?)(\(.*\)|!)$")
# Besides Python's keywords: two that torch's parser has, and one that cannot be bound.
_KEYWORDS = (*keyword.kwlist, "Ellipsis", "NoneType", "__debug__")

REDUCTIONS = {"Mean": 1, "Sum": 2}
"""ATen's names for the values of `int reduction`, besides 0 for none."""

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
    DTYPE = "ScalarType"
    DEVICE = "Device"
    LAYOUT = "Layout"
    MEMORY_FORMAT = "MemoryFormat"
    GENERATOR = "Generator"


OBJECTS = {
    Kind.DTYPE: "dtype",
    Kind.DEVICE: "device",
    Kind.LAYOUT: "layout",
    Kind.MEMORY_FORMAT: "memory_format",
    Kind.GENERATOR: "Generator",
}
"""The kinds that are objects of torch's, each with the name of its class there."""

_KINDS = {kind.value: kind for kind in Kind}
_SYNONYMS = {"SymBool": Kind.BOOL, "DeviceIndex": Kind.INT}

# The words that can be defaults. An object is held as its name in `torch`.
_NAMED_DEFAULTS: dict[Kind, Mapping[str, int | str]] = {
    Kind.INT: REDUCTIONS,
    Kind.DTYPE: {
        word: one.torch_name for word, (one, *more) in GROUPS.items() if not more
    },
    Kind.LAYOUT: {"strided": "strided"},
    Kind.MEMORY_FORMAT: {"contiguous_format": "contiguous_format"},
}
_DEFAULT_TYPES: dict[Kind, tuple[type, ...]] = {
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
    has_gaps: bool = False
    """Whether the items of a list may be None, as those of `Tensor?[]` may."""

    @property
    def is_tensor(self) -> bool:
        return self.kind is Kind.TENSOR

    @property
    def is_written(self) -> bool:
        return "!" in (self.alias or "")

    def accepts(self, value: object) -> bool:
        """Whether a constant is a value of this parameter's type."""
        types = _DEFAULT_TYPES.get(self.kind, ())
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
        alias = "!" if self.alias == "!" else alias
        brackets = f"[{self.length or ''}]" if self.is_list else ""
        items = self.kind.value + alias + "?" * self.has_gaps
        return items + brackets + "?" * self.optional

    def __str__(self) -> str:
        name = f" {self.name}" if self.named else ""
        value = self.default if self.kind in OBJECTS else _default_text(self.default)
        return self.type_text + name + f"={value}" * self.has_default


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    span: Span = field(compare=False)
    handed_back: tuple[tuple[int, Parameter], ...] = ()
    """The written arguments that it returns, each with its place among `returns`."""

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name

    @property
    def tensors(self) -> tuple[Parameter, ...]:
        return tuple(argument for argument in self.arguments if argument.is_tensor)

    @property
    def written(self) -> tuple[Parameter, ...]:
        return tuple(argument for argument in self.arguments if argument.is_written)

    @property
    def returns(self) -> tuple[Parameter, ...]:
        """All that follows the arrow."""
        every = list(self.results)
        for place, parameter in self.handed_back:
            every.insert(place, parameter)
        return tuple(every)

    def __str__(self) -> str:
        words = [str(a) for a in self.arguments if not a.keyword_only]
        if keywords := [str(a) for a in self.arguments if a.keyword_only]:
            words += ["*", *keywords]
        results = ", ".join(map(str, self.returns))
        if len(self.returns) != 1:
            results = f"({results})"
        return f"{self.full_name}({', '.join(words)}) -> {results}"


def is_name(word: str) -> bool:
    """Whether a word can name something in Python, C++ and torch's schemas alike."""
    return word.isascii() and word.isidentifier() and word not in _KEYWORDS


def respelt(name: str) -> str:
    """A keyword of Python's gains an underscore, as ATen's `from` does."""
    return f"{name}_" if keyword.iskeyword(name) and name.islower() else name


def check_length(name: str, span: Span) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise Diagnostic(span, f"a name has at most {MAX_NAME_LENGTH} characters")


def parse(text: Text) -> Schema:
    source = text.value
    if not (head := _HEAD.match(source)):
        raise _bad(text.span, "expected 'name(arguments) -> results'")
    span = text.part(*head.span(1))
    name, dot, overload = head[1].partition(".")
    overload = respelt(overload)
    if not is_name(name) or (dot and not is_name(overload)):
        hint = "; leave out the namespace" if "::" in name else ""
        raise _bad(span, f"'{head[1]}' cannot name an op{hint}")
    check_length(head[1], span)

    given, end = _split(text, head.end())
    if not (arrow := _ARROW.match(source, end)):
        message = "expected '->' and the results after the arguments"
        raise _bad(text.part(end - 1, len(source)), message)
    returned, end = [text.piece(arrow.end(), len(source.rstrip()))], len(source)
    if source[arrow.end()] == "(":
        returned, end = _split(text, arrow.end())
    if source[end:].strip():
        raise _bad(text.part(end, len(source)), "text after the results")

    arguments = _arguments(given)
    returns = tuple(
        _parameter(piece, "result" if len(returned) == 1 else f"result{position}")
        for position, piece in enumerate(returned)
    )
    results = tuple(each for each in returns if not each.is_written)
    handed_back = tuple(pair for pair in enumerate(returns) if pair[1].is_written)
    seen: dict[str, Parameter] = {}
    for parameter in arguments + results:
        if seen.setdefault(parameter.name, parameter) is not parameter:
            raise _bad(parameter.span, f"the name '{parameter.name}' is used twice")
    return Schema(name, overload, arguments, results, span, handed_back)


def _bad(span: Span, message: str) -> Diagnostic:
    return Diagnostic(span, f"bad schema: {message}")


def _split(text: Text, opening: int) -> tuple[list[Text], int]:
    """The comma-separated pieces inside a bracket, and the position after it."""
    pieces: list[Text] = []
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(text.value, opening + 1):
        if depth == 0 and token[0] in (",", ")"):
            if tokens:
                pieces.append(text.piece(tokens[0].start(), tokens[-1].end()))
            elif pieces or token[0] == ",":
                message = f"nothing stands before this '{token[0]}'"
                raise _bad(text.part(*token.span()), message)
            if token[0] == ")":
                return pieces, token.end()
            tokens = []
        else:
            depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
            tokens.append(token)
    raise _bad(text.part(opening, opening + 1), "this '(' is not closed")


def _arguments(pieces: list[Text]) -> tuple[Parameter, ...]:
    arguments: list[Parameter] = []
    keyword_only = False
    for piece in pieces:
        if piece.value == "*" and not keyword_only:
            keyword_only = True
            continue
        declaration, equals, default = piece.value.partition("=")
        parameter = _parameter(Text(declaration, piece.span), None)
        if equals:
            value = _default(default.strip(), parameter)
            parameter = replace(parameter, has_default=True, default=value)
        elif not keyword_only and arguments and arguments[-1].has_default:
            message = f"'{parameter.name}' needs a default, as it follows one that has"
            raise _bad(piece.span, message)
        arguments.append(replace(parameter, keyword_only=keyword_only))
    return tuple(arguments)


def _parameter(piece: Text, unnamed: str | None) -> Parameter:
    """Reads `Type name`. Without a name, the parameter is called `unnamed`."""
    span, parts = piece.span, _PARAMETER.fullmatch(piece.value.strip())
    if not parts or not (name := respelt(parts[3]) or unnamed):
        raise _bad(span, f"expected a type and a name, not '{piece.value}'")
    if not is_name(name):
        raise _bad(span, f"'{name}' cannot be a name in Python and C++")
    if not (kind := _KINDS.get(parts[1]) or _SYNONYMS.get(parts[1])):
        hint = choices(parts[1], list(_KINDS))
        raise _bad(span, f"unsupported type '{parts[1]}'{hint}")
    rest = "".join(parts[2].split()).replace("->", " -> ")
    if (
        not (found := _QUALIFIERS.fullmatch(_LATE_MARK.sub(r"\2\1", rest)))
        or ((alias := found["alias"] or found["bare"]) and kind is not Kind.TENSOR)
        or (found["gaps"] and kind is not Kind.TENSOR)
        or (found["list"] and kind in (Kind.STR, *OBJECTS))
        or (found["length"] and kind is Kind.SCALAR)
    ):
        raise _bad(span, f"unsupported type '{kind.value}{rest}'")
    length = int(found["length"]) if found["length"] else None
    if length and length > MAX_LIST_LENGTH:
        raise _bad(span, f"a list's stated length is at most {MAX_LIST_LENGTH:,}")
    optional, is_list, named = map(bool, (found["optional"], found["list"], parts[3]))
    parameter = Parameter(name, kind, span, optional, is_list, length, alias)
    return replace(parameter, named=named, has_gaps=bool(found["gaps"]))


def _default(text: str, parameter: Parameter) -> Default:
    message = f"'{text}' is not a default for {parameter.type_text}"
    if text in _NAMED_DEFAULTS.get(parameter.kind, ()) and not parameter.is_list:
        return _NAMED_DEFAULTS[parameter.kind][text]
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise _bad(parameter.span, message) from None
    default: Default = tuple(value) if isinstance(value, list) else value
    if not parameter.accepts(default) or default in (math.inf, -math.inf):
        raise _bad(parameter.span, message)
    if isinstance(default, str) and not (default.isascii() and default.isprintable()):
        raise _bad(parameter.span, f"{message}: torch reads only printable ASCII")
    if parameter.is_list and parameter.optional and default is not None:
        raise _bad(parameter.span, f"{message}: torch reads only None there")
    if default and parameter.is_list and parameter.kind is Kind.SCALAR:
        raise _bad(parameter.span, f"{message}: torch reads only [] there")
    if parameter.length and not isinstance(default, tuple | str | None):
        return (default,) * parameter.length
    return default


def _default_text(value: Default) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(repr, value))}]"
    return json.dumps(value) if isinstance(value, str) else repr(value)
