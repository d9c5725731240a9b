"""Reads the key `handwritten`, and the files that it names."""

from __future__ import annotations

import re
from pathlib import Path

from opforge.spec import keys
from opforge.spec.declarations import Handwritten
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.document import Node

_HEADERS = (".h", ".hpp", ".cuh")
_COMPILED = {"cpu": (".cpp",), "cuda": (".cpp", ".cu")}


def read(node: Node, folder: Path) -> tuple[Handwritten, ...]:
    """Paths are relative to `folder`, which is the project's."""
    return tuple(_kernel(each, folder) for each in node.fields(keys.DEVICES).values())


def _kernel(node: Node, folder: Path) -> Handwritten:
    device, fields = node.key.value, node.record(keys.HANDWRITTEN).fields
    function = fields["function"].text()
    if not re.fullmatch(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", function.value, re.ASCII):
        message = f"'{function.value}' cannot name a C++ function"
        raise Diagnostic(function.span, message)
    items = fields["sources"].one_or_more()
    sources = dict(_source(item, device, folder) for item in items)
    if not next(iter(sources), "").endswith(_COMPILED[device]):
        message = "the first source defines the function, so it is not a header"
        raise Diagnostic(fields["sources"].span, message)
    return Handwritten(device, function.value, sources, node.key.span)


def _source(node: Node, device: str, folder: Path) -> tuple[str, str]:
    name, suffixes = node.text(), _COMPILED[device] + _HEADERS
    path = Path(name.value)
    if path.suffix not in suffixes:
        message = f"a source for '{device}' ends in one of {', '.join(suffixes)}"
        raise Diagnostic(name.span, message)
    if not all(re.fullmatch(r"\w[\w.+-]*", part, re.ASCII) for part in path.parts):
        message = (
            "a source lies within the project's folder, and its path has only "
            "letters, digits and '_.+-'"
        )
        raise Diagnostic(name.span, message)
    try:
        return path.as_posix(), (folder / path).read_text("utf-8-sig")
    except OSError as error:
        raise Diagnostic(name.span, f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Diagnostic(name.span, f"{path} is not UTF-8: {error.reason}") from None
