"""The first stage: a project's folder in, its declarations out."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from opforge.spec import document, forms, keys, op_entries
from opforge.spec import schema as schemas
from opforge.spec.declarations import MAX_GRAD_ORDER, Library, Op
from opforge.spec.derivative_entries import read_derivatives
from opforge.spec.diagnostics import Diagnostic, Report
from opforge.spec.document import Field, Node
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
    contents = _Contents(folder, report)
    name = ""
    with report.recovering():
        root = document.read(folder / "ops.yaml", "ops.yaml", report)
        fields = root.fields("ops.yaml", keys.LIBRARY)
        contents.grad_order = op_entries.grad_order(fields, MAX_GRAD_ORDER, report)
        contents.add(fields, (folder / "ops.yaml",))
        name = _library_name(root, fields)
    _check_replacements(contents.ops, report)
    library = Library(
        name,
        tuple(contents.helpers),
        tuple(contents.ops),
        {},
        frozenset(contents.broken),
        misnamed=frozenset(op.schema.name for op in contents.ops),
    )
    with report.recovering():
        path = folder / "derivatives.yaml"
        entries = []
        if os.path.lexists(path):
            entries = document.read(path, path.name, report).items(path.name)
        if contents.complete:
            library = read_derivatives(entries, library, report)
    return library


def can_name_library(name: str) -> bool:
    is_special = name.startswith("__") and name.endswith("__")
    is_taken = name in {*_TAKEN_NAMES.split(), *sys.stdlib_module_names}
    return schemas.is_name(name) and not is_special and not is_taken


def _library_name(root: Node, fields: dict[str, Field]) -> str:
    if "library" not in fields:
        raise Diagnostic(
            root.span, "ops.yaml needs a name for the package: 'library: NAME'"
        )
    name = fields["library"].value.text("'library'")
    if not schemas.is_name(name.value):
        raise Diagnostic(name.span, f"'{name.value}' cannot name a Python package")
    schemas.check_length(name.value, name.span)
    if not can_name_library(name.value):
        raise Diagnostic(
            name.span, f"Python or torch already uses the name '{name.value}'"
        )
    return name.value


def _check_replacements(ops: list[Op], report: Report) -> None:
    for op in ops if any(op.replaces for op in ops) else ():
        if op.schema.name == "override":
            message = "the name 'override' is reserved in a library that has 'replaces'"
            report.add(op.schema.span, message)


@dataclass
class _Contents:
    """The helpers and ops of ops.yaml and of the files that it includes."""

    folder: Path
    report: Report
    grad_order: int = MAX_GRAD_ORDER
    helpers: list[Text] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)
    _registered: dict[str, Op] = field(default_factory=dict)
    _included: set[Path] = field(default_factory=set)
    _unread: int = 1

    @property
    def complete(self) -> bool:
        """Whether every file could be read, so that an op not seen does not exist."""
        return self._unread == 0

    def add(self, fields: dict[str, Field], chain: tuple[Path, ...]) -> None:
        """Adds the file at the end of a chain of includes."""
        if "include" in fields and not fields["include"].value.is_empty:
            for item in fields["include"].value.one_or_more():
                with self.report.recovering():
                    self._include(item.text("an include"), chain)
        if "helpers" in fields and not fields["helpers"].value.is_empty:
            with self.report.recovering():
                self.helpers.append(fields["helpers"].value.text("'helpers'"))
        for entry in fields["ops"].value.items("'ops'") if "ops" in fields else ():
            with self.report.recovering():
                self._add_op(entry)
        self._unread -= 1

    def _include(self, name: Text, chain: tuple[Path, ...]) -> None:
        path = chain[-1].parent / name.value
        if not os.path.isfile(path):
            self._unread += 1
            raise Diagnostic(name.span, f"there is no file '{name.value}' to include")
        if path.resolve() in (link.resolve() for link in chain):
            cycle = " -> ".join(link.name for link in (*chain, path))
            raise Diagnostic(name.span, f"these files include each other: {cycle}")
        if path.resolve() in self._included:
            return
        self._included.add(path.resolve())
        self._unread += 1
        if len(chain) > MAX_INCLUDE_DEPTH:
            message = f"files include one another at most {MAX_INCLUDE_DEPTH} deep"
            raise Diagnostic(name.span, message)
        shown = os.path.relpath(path, self.folder)
        root = document.read(path, shown, self.report)
        fields = {} if root.is_empty else root.fields(shown, keys.INCLUDED)
        self.add(fields, (*chain, path))

    def _add_op(self, entry: Node) -> None:
        fields = entry.fields("an op", keys.OP)
        if "func" not in fields:
            raise Diagnostic(
                entry.span, "this op has no schema; give it one under 'func'"
            )
        func = fields["func"].value.text("a schema")
        try:
            schema = schemas.parse(func)
            op = op_entries.read_op(
                schema, fields, self.folder, self.grad_order, self.report
            )
        except Exception:
            self.broken.update(re.findall(r"^\s*(?:\w+::)?(\w+)", func.value))
            raise
        for form in forms.forms(op):
            other = self._registered.setdefault(form.schema.full_name, op)
            if other is not op:
                line, _, _ = other.schema.span.locate()
                place = f"{other.schema.span.source.name}:{line}"
                message = f"'{form.schema.full_name}' is already declared by {place}"
                raise Diagnostic(op.schema.span, message)
        self.ops.append(op)
