"""Indents generated code and breaks its long lines, the same way on every machine.

The printers give one statement a line, with spaces around each binary operator. That
is all the structure that this needs, and it only ever changes white space in C++.
"""

from __future__ import annotations

import re
import textwrap

_CPP_WIDTH, _PYTHON_WIDTH = 100, 88
# Past this column, more lines would be no easier to read.
_DEEPEST = 64

_TEXT = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|/\*.*?\*/|//.*"""
_TOKEN = re.compile(rf"(?P<text>{_TEXT})| [<>]+=? |->|(?P<opens>[(\[{{<])|[)\]}}>]")
_GROUP = re.compile("\0+")
# The spaces inside a list's braces, and a line break after `} else`.
_SLACK = re.compile(
    rf"({_TEXT})|(?<=\{{) +(?!return)|(?<![;\s]) +(?=\}})|(?<=\}} else)\n"
)
# Where a C++ line may break, from the loosest binding to the tightest.
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=[;,]) (?=[^}])",
        r"(?<=\)) (?=\w)",
        r"(?<=[ +*/|&^-]=) ",
        r" (?=[?:] )",
        r"(?<= \|\|) ",
        r"(?<= &&) ",
        r"(?<= [|^&]) ",
        r"(?<= [<>=!]=) |(?<= [<>]) ",
        r"(?<= [+-]) ",
        r"(?<= [*/%]) ",
        r"(?<=\0\))(?=\.\w+\(\0)",
    )
]


def cpp(source: str) -> str:
    source = _SLACK.sub(lambda found: found[1] or " " * (found[0] == "\n"), source)
    lines: list[str] = []
    indent = 0
    for line in map(str.strip, source.split("\n")):
        if line.startswith("}") and "// namespace" not in line:
            indent -= 2
        if line.startswith("#"):
            lines.append(line)
        elif line.startswith("// "):
            margin = " " * indent + "// "
            words = textwrap.wrap(line[3:], _CPP_WIDTH - len(margin))
            lines += [margin + each for each in words]
        elif line:
            lines.append(" " * indent + _broken(line, indent, indent + 4, _CPP_WIDTH))
        elif not indent and lines and lines[-1]:
            lines.append("")
        if line.endswith("{") and not line.startswith(("namespace ", "//")):
            indent += 2
    return "\n".join(lines).rstrip() + "\n"


def _broken(code: str, column: int, margin: int, limit: int) -> str:
    """It starts at `column` and ends by `limit`. Later lines start at `margin`."""
    if column + len(code) <= limit or margin > _DEEPEST:
        return code
    text, *pieces = _pieces(code)
    if not pieces:
        return _broken_in_brackets(code, column, margin, limit)
    text = _broken(text, column, min(column, margin) + 4, _CPP_WIDTH)
    is_whole, end = "\n" not in text, column + len(text)
    for number, piece in enumerate(pieces, start=1):
        last = limit if number == len(pieces) else _CPP_WIDTH
        needed = len(piece)
        # A call or a list that takes several lines anyway starts beside its variable.
        if text.endswith("=") and margin + needed > last + 1 and not _pieces(piece)[1:]:
            needed = len(re.split("[({]", piece)[0]) + 1
        if is_whole and end + needed <= last:
            piece = _broken(piece, end, margin, last)
        else:
            piece, end = _broken(piece.lstrip(), margin, margin + 4, last), margin
            text += "\n" + " " * margin
        text, is_whole, end = text + piece, "\n" not in piece, end + len(piece)
    return text


def _broken_in_brackets(code: str, column: int, margin: int, limit: int) -> str:
    """What the longest brackets hold lines up after them, or else starts a new line."""
    groups = [found.span() for found in _GROUP.finditer(_outline(code))]
    if not groups:
        return code
    start, end = max(groups, key=lambda span: span[1] - span[0])
    head, inside, tail = code[:start], code[start:end], code[end:]
    column, limit, pieces = column + len(head), limit - len(tail), _pieces(inside)
    if column > margin and column + max(map(len, pieces)) > limit:
        head, column = f"{head}\n{' ' * margin}", margin
    margin = column if len(pieces) > 1 else column + 4
    return head + _broken(inside, column, margin, limit) + tail


def _pieces(code: str) -> list[str]:
    """C++, cut at its loosest operators. A piece keeps the space in front of it."""
    outline = _outline(code)
    for pattern in _BREAKS:
        if cuts := [found.start() for found in pattern.finditer(outline, 1)]:
            return [code[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    return [code]


def python(line: str) -> str:
    """A statement or an item as black would leave it: on one line, or one for each."""
    if len(line) <= _PYTHON_WIDTH:
        return line
    code = line.lstrip()
    indent = line.removesuffix(code)
    inner = f"{indent}    "
    if code.startswith("if "):
        tests = inner + code[3:-1]
        if len(tests) > _PYTHON_WIDTH:
            tests = tests.replace(" and ", f"\n{inner}and ")
        return f"{indent}if (\n{tests}\n{indent}):"
    if not (groups := list(_GROUP.finditer(_outline(code)))):
        return line
    is_def = code.startswith("def ")
    start, end = groups[0 if is_def else -1].span()
    inside = code[start:end]
    commas = re.finditer("(.+?)(?:, |$)", _outline(inside))
    items = [inside[slice(*found.span(1))] for found in commas]
    comma = "," if is_def or len(items) > 1 else ""
    lines = (python(inner + item + comma) for item in items)
    return "\n".join([indent + code[:start], *lines, indent + code[end:]])


def _outline(code: str) -> str:
    """With a NUL for each character in brackets, and an `x` for each in other text."""
    outline, depth, done = "", 0, 0
    for token in _TOKEN.finditer(code):
        if token["text"] and not depth:
            outline += code[done : token.start()] + "x" * len(token[0])
            done = token.end()
        elif token["opens"]:
            depth += 1
            if depth == 1:
                outline, done = outline + code[done : token.end()], token.end()
        elif len(token[0]) == 1 and depth:
            depth -= 1
            if depth == 0:
                outline, done = outline.ljust(token.start(), "\0"), token.start()
    return outline.ljust(len(code), "\0") if depth else outline + code[done:]
