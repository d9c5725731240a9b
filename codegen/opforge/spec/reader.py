"""Turns a file into PyYAML's nodes, within the limits on what a file may hold."""

from __future__ import annotations

import re
from pathlib import Path

import yaml

from opforge.spec import pasted
from opforge.spec.diagnostics import Diagnostic, Source, Span

NULL = "tag:yaml.org,2002:null"

# Each holds for a file as it is, and as it would be with its aliases written out.
MAX_MEBIBYTES = 8
MAX_DEPTH = 100

_MAX_SIZE = MAX_MEBIBYTES << 20
_ODD_SPACE = re.compile(r"^[ -]*(?:[\w, ]+:)?([^\S\t\r\n ])", re.MULTILINE)
_NOT_CODE = ("doc", "func", "name")
_ENCODINGS = "save the file as UTF-8, or as UTF-16 with a byte-order mark"


def compose(path: Path, name: str) -> tuple[yaml.Node, Source]:
    """The root and the text of the file at `path`, which messages call `name`."""
    top = Span(Source(name, ""), 0, 0)
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise Diagnostic(top, f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_SIZE:
        message = f"a file holds at most {MAX_MEBIBYTES} MiB; divide it with 'include'"
        raise Diagnostic(top, message)
    try:
        loader = _Loader(content, name)
    except yaml.reader.ReaderError as error:
        source = Source(name, content.decode(error.encoding, "replace"))
        at = len(content[: error.position].decode(error.encoding))
        message = f"this is not {error.encoding.upper()} text; {_ENCODINGS}"
        raise Diagnostic(Span(source, at, at + 1), message) from None
    try:
        return loader.root(), loader.source
    except yaml.MarkedYAMLError as error:
        raise _syntax_diagnostic(error, loader.source) from None


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes, name: str) -> None:
        self.source = Source(name, "")
        self._depth = self._deepest = self._aliased = 0
        self._extents: dict[str, tuple[int, int]] = {}
        """The size and the depth of what each finished anchor stands for."""
        super().__init__(content)

    def check_printable(self, data: str) -> None:
        """PyYAML calls this once, with the decoded file."""
        self.source = Source(self.source.name, data)
        if found := self.NON_PRINTABLE.search(data):
            fix = _ENCODINGS if found[0] == "\0" else "delete it"
            message = f"YAML takes no character U+{ord(found[0]):04X}; {fix}"
            raise Diagnostic(Span(self.source, *found.span()), message)

    def root(self) -> yaml.Node:
        """The one document. An empty one, as after a closing `---`, does not count."""
        start = yaml.Mark(self.source.name, 0, 0, 0, None, 0)
        root: yaml.Node = yaml.ScalarNode(NULL, "", start, start)
        while self.check_node():
            event = self.peek_event()  # type: ignore[no-untyped-call]
            if (node := self.get_node()) and node.tag != NULL:
                if root.tag != NULL:
                    message = "a file holds one YAML document, and this starts another"
                    raise self._diagnostic(event, message)
                root = node
        return root

    def compose_node(
        self, parent: yaml.Node | None, index: yaml.Node | int | None
    ) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            self._expand(event)
            return super().compose_node(parent, index)
        if event.tag and event.tag.startswith("!") and event.tag != "!":
            message = (
                f"YAML takes '{event.tag}' for a tag; quote text that starts with '!', "
                "and in code write 'not' or '~' for C++'s '!'"
            )
            raise self._diagnostic(event, message)
        # YAML lets an anchor be set again, which PyYAML would refuse.
        self.anchors.pop(event.anchor, None)
        self._extents.pop(event.anchor, None)
        aliased, deepest, self._deepest = self._aliased, self._deepest, 0
        self._depth += 1
        self._reach(self._depth, event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            size = node.end_mark.index - node.start_mark.index + self._aliased - aliased
            self._extents[event.anchor] = size, self._deepest - self._depth
        self._deepest = max(self._deepest, deepest)
        return node

    def _expand(self, alias: yaml.AliasEvent) -> None:
        if alias.anchor not in self._extents:
            message = (
                f"'*{alias.anchor}' stands inside what it names"
                if alias.anchor in self.anchors
                else f"there is no anchor '&{alias.anchor}' earlier in this file; "
                "quote text that starts with '*'"
            )
            raise self._diagnostic(alias, message)
        size, depth = self._extents[alias.anchor]
        self._reach(self._depth + depth, alias)
        self._aliased += size
        if len(self.source.text) + self._aliased > _MAX_SIZE:
            message = (
                "with its aliases written out, the file would pass "
                f"the limit of {MAX_MEBIBYTES} MiB"
            )
            raise self._diagnostic(alias, message)

    def _reach(self, depth: int, event: yaml.Event) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            message = f"the YAML is nested too deeply; the limit is {MAX_DEPTH} levels"
            raise self._diagnostic(event, message)

    def _diagnostic(self, event: yaml.Event, message: str) -> Diagnostic:
        assert event.start_mark and event.end_mark
        span = Span(self.source, event.start_mark.index, event.end_mark.index)
        return Diagnostic(span, message)


def _syntax_diagnostic(error: yaml.MarkedYAMLError, source: Source) -> Diagnostic:
    at = error.problem_mark.index if error.problem_mark else 0
    here = Span(source, at, at + 1)
    line, column, text = here.locate()
    problem = ", ".join(filter(None, [error.context, error.problem]))
    key, _, value = text.partition(": ")
    # YAML reads on past such a space, and may stumble only in the next line.
    odd = _ODD_SPACE.search(source.text, source.line_starts[max(line - 2, 0)], at + 1)
    if source.text[at : at + 1] == "\t":
        problem = "YAML takes no tab here; use spaces"
    elif text.lstrip().startswith("```"):
        problem = "this is the fence of a Markdown code block; delete it"
    elif odd:
        here = Span(source, *odd.span(1))
        problem = f"U+{ord(odd[1]):04X} only looks like a space; use plain ones"
    elif key.strip("- ") not in _NOT_CODE and (cpp := pasted.syntax(value)):
        problem = cpp[2]
    elif column > len(key) + 1 and text[column - 1 : column] == ":":
        problem = "text that holds ': ' needs quotes, or '|' and a line of its own"
    return Diagnostic(here, f"invalid YAML: {problem}")
