"""The first stage: a project's folder in, its declarations out."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from opforge.spec import document, forms, keys
from opforge.spec import schema as schemas
from opforge.spec.declarations import GRAD_ORDERS, Library, Op
from opforge.spec.derivative_entries import read_derivatives
from opforge.spec.diagnostics import Diagnostic, Report
from opforge.spec.document import Node, Record
from opforge.spec.op_entries import read_op
from opforge.spec.text import Text

MAX_INCLUDE_DEPTH = 100

# What torch imports or links, its own namespaces of ops, and attributes of torch.ops.
_TAKEN_NAMES = """
    opforge torch torchgen functorch numpy sympy typing_extensions c10
    aten prim prims profiler quantization quantized _quantized sparse onednn
    c10d _c10d_functional _c10d_functional_autograd _dtensor mkl mkldnn mkldnn_prepacked
    higher_order import_module load_library loaded_libraries _dir
"""


def load(folder: Path, report: Report) -> Library:
    """Reads what can be read, and reports the rest."""
    contents, name = _Contents(folder, report), ""
    with report.recovering():
        root = document.read(folder / "ops.yaml", "ops.yaml", report)
        top = root.record(keys.LIBRARY)
        contents.grad_order = top.word("grad_order", contents.grad_order)
        contents.add(top.fields, (folder / "ops.yaml",))
        name = _library_name(root, top.fields)
    helpers, ops = tuple(contents.helpers), tuple(contents.ops)
    library = Library(name, helpers, ops, {}, frozenset(contents.broken))
    for op in library.overloads.get("override", ()):
        if any(each.replaces for each in ops):
            message = "the name 'override' is reserved in a library that has 'replaces'"
            report.add(op.schema.span, message)
    for op in ops:
        added = {form.schema.name: form for form in forms.every_form(op)}
        for taken in added.keys() - {op.schema.name}:
            kind = "foreach" if added[taken].member else "in-place"
            for rival in library.overloads.get(taken, ()):
                message = f"'{taken}' is the {kind} form of '{op.name}'"
                report.add(rival.schema.span, f"{message}; rename this op")
    with report.recovering():
        path, entries = folder / "derivatives.yaml", []
        if os.path.lexists(path):
            entries = document.read(path, path.name, report).items()
        if not contents.unread:
            return read_derivatives(entries, library, report)
    return replace(library, misnamed=frozenset(library.overloads))


def can_name_library(name: str) -> bool:
    is_special = name.startswith("__") and name.endswith("__")
    is_taken = name in {*_TAKEN_NAMES.split(), *sys.stdlib_module_names}
    return schemas.is_name(name) and not is_special and not is_taken


def _library_name(root: Node, fields: dict[str, Node]) -> str:
    if "library" not in fields:
        message = "ops.yaml needs a name for the package: 'library: NAME'"
        raise Diagnostic(root.span, message)
    name = fields["library"].text()
    if not schemas.is_name(name.value):
        raise Diagnostic(name.span, f"'{name.value}' cannot name a Python package")
    schemas.check_length(name.value, name.span)
    if not can_name_library(name.value):
        message = f"Python or torch already uses the name '{name.value}'"
        raise Diagnostic(name.span, message)
    return name.value


@dataclass
class _Contents:
    """The helpers and ops of ops.yaml and of the files that it includes."""

    folder: Path
    report: Report
    grad_order: int = max(GRAD_ORDERS)
    helpers: list[Text] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)
    unread: int = 1
    """How many files were not read. An op that was not seen may be in one of them."""
    _registered: dict[str, Op] = field(default_factory=dict)
    _included: set[Path] = field(default_factory=set)

    def add(self, fields: dict[str, Node], chain: tuple[Path, ...]) -> None:
        """Adds the file at the end of a chain of includes."""
        given = {key: node for key, node in fields.items() if not node.is_empty}
        for item in given["include"].one_or_more() if "include" in given else ():
            with self.report.recovering():
                self._include(item.text(), chain)
        if "helpers" in given:
            with self.report.recovering():
                self.helpers.append(given["helpers"].text())
        for entry in given["ops"].items() if "ops" in given else ():
            with self.report.recovering():
                self._add_op(entry.record(keys.OP))
        self.unread -= 1

    def _include(self, name: Text, chain: tuple[Path, ...]) -> None:
        path = chain[-1].parent / name.value
        if not os.path.isfile(path):
            self.unread += 1
            raise Diagnostic(name.span, f"there is no file '{name.value}' to include")
        if path.resolve() in (link.resolve() for link in chain):
            cycle = " -> ".join(link.name for link in (*chain, path))
            raise Diagnostic(name.span, f"these files include each other: {cycle}")
        if path.resolve() in self._included:
            return
        self._included.add(path.resolve())
        self.unread += 1
        if len(chain) > MAX_INCLUDE_DEPTH:
            message = f"files include one another at most {MAX_INCLUDE_DEPTH} deep"
            raise Diagnostic(name.span, message)
        root = document.read(path, os.path.relpath(path, self.folder), self.report)
        self.add({} if root.is_empty else root.fields(keys.INCLUDED), (*chain, path))

    def _add_op(self, entry: Record) -> None:
        func = entry.fields["func"].text()
        try:
            op = read_op(schemas.parse(func), entry, self.folder, self.grad_order)
        except Exception:
            self.broken.update(re.findall(r"^\s*(?:\w+::)?(\w+)", func.value))
            raise
        for form in forms.every_form(op):
            other = self._registered.setdefault(form.schema.full_name, op)
            if other is not op:
                line, _, _ = other.schema.span.locate()
                place = f"{other.schema.span.source.name}:{line}"
                message = f"'{form.schema.full_name}' is already declared by {place}"
                raise Diagnostic(op.schema.span, message)
        self.ops.append(op)
