"""A YAML file as a tree of located nodes, which check their own shapes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from opforge.spec import reader
from opforge.spec.diagnostics import Diagnostic, Report, Span, choices
from opforge.spec.keys import Key
from opforge.spec.text import Text

_MERGE = "tag:yaml.org,2002:merge"
_T = TypeVar("_T")


@dataclass(frozen=True)
class Node:
    """A YAML value. Each accessor raises a `Diagnostic` if it has another shape."""

    _node: yaml.Node
    _report: Report
    key: Text
    """What it stands under, or its list does. For the root, the file's name."""
    _is_item: bool = False

    def __str__(self) -> str:
        return f"{'an item of ' * self._is_item}'{self.key.value}'"

    @property
    def span(self) -> Span:
        start, end = self._node.start_mark, self._node.end_mark
        return Span(self.key.span.source, start.index, end.index)

    @property
    def is_empty(self) -> bool:
        return self._node.tag == reader.NULL

    def text(self, what: str = "") -> Text:
        if not isinstance(self._node, yaml.ScalarNode):
            message = f"{what or self} must be text, not a list or a mapping"
            raise Diagnostic(self.span, message)
        try:
            # JSON, and some writers of YAML, escape an emoji as two halves.
            value = self._node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            message = f"{what or self} has a \\u escape for only half of a character"
            raise Diagnostic(self.span, message) from None
        return Text(value, self.span, self._node.style)

    def word(self, known: Iterable[_T], what: str = "") -> _T:
        """The known value that it spells."""
        word, spelt = self.text().value, {str(value): value for value in known}
        if word not in spelt:
            fault = f"unknown {what}" if what else f"{self} cannot be"
            raise Diagnostic(self.span, f"{fault} '{word}'{choices(word, spelt)}")
        return spelt[word]

    def items(self) -> list[Node]:
        if self.is_empty:
            return []
        if isinstance(self._node, yaml.SequenceNode):
            return [Node(n, self._report, self.key, True) for n in self._node.value]
        raise Diagnostic(self.span, f"{self} must be a list, with '-' before each item")

    def one_or_more(self) -> list[Node]:
        """The items of a list, or a lone value as the only item."""
        return self.items() if isinstance(self._node, yaml.SequenceNode) else [self]

    def record(self, table: Mapping[str, Key], others: bool = False) -> Record:
        """A mapping that has the required keys of a table, and maybe `others`."""
        fields = self.fields(None if others else table)
        for name, key in table.items():
            if key.is_required and name not in fields:
                span = self.span if self._is_item else self.key.span
                raise Diagnostic(span, f"{self} needs '{name}'. {key.description}")
        return Record(fields, table, self._report)

    def fields(self, known: Collection[str] | None = None) -> dict[str, Node]:
        """A mapping's values. Repeated and unknown keys are reported and left out."""
        if not isinstance(self._node, yaml.MappingNode):
            message = f"{self} must be a mapping of 'key: value' lines"
            raise Diagnostic(self.span, message)
        fields: dict[str, Node] = {}
        bases: list[Node] = []
        for key_node, value_node in self._node.value:
            key = Node(key_node, self._report, self.key).text("a key")
            value = Node(value_node, self._report, key)
            if key_node.tag == _MERGE:
                bases += value.one_or_more()
            elif known is not None and key.value not in known:
                message = f"unknown key '{key.value}'{choices(key.value, known)}"
                self._report.add(key.span, message)
            elif (first := fields.setdefault(key.value, value)) is not value:
                line, _, _ = first.key.span.locate()
                message = f"repeated key '{key.value}', first given on line {line}"
                self._report.add(key.span, message)
        for base in bases:
            fields |= {k: v for k, v in base.fields(known).items() if k not in fields}
        return fields


@dataclass(frozen=True)
class Record:
    """The values of a table's keys. One with an error reads as if it were absent."""

    fields: dict[str, Node]
    table: Mapping[str, Key]
    report: Report

    def read(self, key: str, read: Callable[..., _T], *arguments: object) -> _T | None:
        if key in self.fields:
            with self.report.recovering():
                return read(self.fields[key], *arguments)
        return None

    def word(self, key: str, default: _T) -> _T:
        """One of those that the table lists."""
        word: _T | None = self.read(key, Node.word, self.table[key].shape["enum"])
        return default if word is None else word


def read(path: Path, name: str, report: Report) -> Node:
    """The root of the file at `path`, which messages call `name`."""
    root, source = reader.compose(path, name)
    return Node(root, report, Text(name, Span(source, 0, 0)))
