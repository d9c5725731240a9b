"""Markdown that reads as the text that it was made from."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_INLINE = re.compile(
    r"(?P<kept>(?<!`)`[^`]+`(?!`)|(?<=\w) [*<] |(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))"
    r"|[\\`*_<\[~|$]|&(?=#?\w+;)"
)
_LINE_START = re.compile(r"^((?: |[-+] (?=[\w`])|\d+[.)] )*+)(?=[-+#>=])")


def plain(text: str) -> str:
    """Paragraphs, simple lists, `code` and indented code keep their usual meaning."""
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text).expandtabs()
    lines, may_be_code = [], True
    for line in (line.rstrip(" ") for line in text.split("\n")):
        may_be_code = not line or (may_be_code and line.startswith("    "))
        lines.append(line if may_be_code else _escaped(line))
    return "\n".join(lines)


def _escaped(line: str) -> str:
    line = _INLINE.sub(lambda found: found["kept"] or f"\\{found[0]}", line)
    return _LINE_START.sub(r"\1\\", line)
