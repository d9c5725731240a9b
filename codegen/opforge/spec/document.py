"""A YAML file as a tree of located nodes, which check their own shapes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from opforge.spec import reader
from opforge.spec.diagnostics import Diagnostic, Report, Source, Span, choices
from opforge.spec.text import Text

_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Node:
    """A YAML value. Each accessor raises a `Diagnostic` if it has another shape."""

    _node: yaml.Node
    _source: Source
    _report: Report

    @property
    def span(self) -> Span:
        return Span(
            self._source, self._node.start_mark.index, self._node.end_mark.index
        )

    @property
    def is_empty(self) -> bool:
        return self._node.tag == reader.NULL

    def text(self, what: str) -> Text:
        if not isinstance(self._node, yaml.ScalarNode):
            raise Diagnostic(self.span, f"{what} must be text, not a list or a mapping")
        try:
            # JSON, and some writers of YAML, escape an emoji as two halves.
            value = self._node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            message = f"{what} has a \\u escape that is only half of a character"
            raise Diagnostic(self.span, message) from None
        return Text(value, self.span, self._node.style)

    def word(self, what: str, known: Collection[str]) -> str:
        word = self.text(what).value
        if word not in known:
            raise Diagnostic(
                self.span, f"unknown {what} '{word}'{choices(word, known)}"
            )
        return word

    def items(self, what: str) -> list[Node]:
        if self.is_empty:
            return []
        if not isinstance(self._node, yaml.SequenceNode):
            raise Diagnostic(
                self.span, f"{what} must be a list, with '-' before each item"
            )
        return [self._child(node) for node in self._node.value]

    def one_or_more(self) -> list[Node]:
        """The items of a list, or a lone value as the only item."""
        return self.items("") if isinstance(self._node, yaml.SequenceNode) else [self]

    def fields(
        self, what: str, known: Collection[str] | None = None
    ) -> dict[str, Field]:
        """A mapping's entries. Repeated and unknown keys are reported and left out."""
        fields = self._fields(what, {})
        for name in list(fields):
            if known is not None and name not in known:
                message = f"unknown key '{name}'{choices(name, known)}"
                self._report.add(fields.pop(name).key.span, message)
        return fields

    def _fields(self, what: str, seen: dict[int, dict[str, Field]]) -> dict[str, Field]:
        if not isinstance(self._node, yaml.MappingNode):
            raise Diagnostic(
                self.span, f"{what} must be a mapping of 'key: value' lines"
            )
        if id(self._node) in seen:
            return seen[id(self._node)]
        fields = seen[id(self._node)] = {}
        bases: list[Node] = []
        for key_node, value_node in self._node.value:
            key, value = self._child(key_node).text("a key"), self._child(value_node)
            if key_node.tag == _MERGE:
                bases += value.one_or_more()
            elif key.value in fields:
                line, _, _ = fields[key.value].key.span.locate()
                message = f"repeated key '{key.value}', first given on line {line}"
                self._report.add(key.span, message)
            else:
                fields[key.value] = Field(key, value)
        for base in bases:
            for name, field in list(base._fields("what '<<' merges", seen).items()):
                fields.setdefault(name, field)
        return fields

    def _child(self, node: yaml.Node) -> Node:
        return Node(node, self._source, self._report)


@dataclass(frozen=True)
class Field:
    key: Text
    value: Node


def read(path: Path, name: str, report: Report) -> Node:
    """The root of the file at `path`, which messages call `name`."""
    root, source = reader.compose(path, name)
    return Node(root, source, report)
