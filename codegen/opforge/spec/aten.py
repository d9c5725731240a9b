"""Reads the key `replaces`, and checks it against ATen's own schemas."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources

from opforge.spec.diagnostics import Diagnostic, suggestion
from opforge.spec.document import Node
from opforge.spec.schema import Schema


def replaced(node: Node, schema: Schema) -> str:
    """The name of the ATen op, without its namespace or an overload."""
    text = node.text("'replaces'")
    name = re.sub(r"^(torch\.ops\.aten\.|aten::|aten\.)", "", text.value).split(".")[0]
    theirs = _schemas().get(name)
    if not theirs:
        hint = suggestion(name, _schemas())
        raise Diagnostic(text.span, f"ATen has no op '{name}'{hint}")
    if _signature(str(schema)) not in map(_signature, theirs):
        message = (
            f"to replace '{name}', '{schema.full_name}' needs the arguments and "
            f"results of {' or '.join(theirs)}"
        )
        raise Diagnostic(text.span, message)
    return name


@cache
def _schemas() -> dict[str, list[str]]:
    """By name. Parsing all of the file's YAML would take seconds."""
    path = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    found: dict[str, list[str]] = {}
    for schema, name in re.findall(
        r"^- func: ((\w+).*)", path.read_text("utf-8"), re.M
    ):
        found.setdefault(name, []).append(schema)
    return found


def _signature(schema: str) -> tuple[str, str]:
    """Without what no call can tell: defaults, lengths and the names of results."""
    arguments, _, results = schema[schema.index("(") :].rpartition(" -> ")
    arguments = re.sub(r"=(\[[^]]*\]|[^,)]*)|(?<=\[)\d+", "", arguments)
    return arguments.replace("SymInt", "int"), re.sub(r"(?<!,) \w+", "", results)
