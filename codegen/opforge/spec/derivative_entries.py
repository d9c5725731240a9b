"""Reads derivatives.yaml, and matches its entries with the ops."""

from __future__ import annotations

import re
from dataclasses import replace

from opforge.spec import keys
from opforge.spec import schema as schemas
from opforge.spec.declarations import BodyKind, Derivative, Formula, Library, Op
from opforge.spec.diagnostics import (
    AlreadyReported,
    Diagnostic,
    Report,
    Span,
    count,
    suggestion,
)
from opforge.spec.document import Field, Node
from opforge.spec.schema import Parameter
from opforge.spec.text import Text


def read_derivatives(entries: list[Node], library: Library, report: Report) -> Library:
    """What becomes of a tensor with no key is left to its op's body."""
    derivatives: dict[Op, Derivative] = {}
    meant: set[str] = set()
    for entry in entries:
        with report.recovering():
            fields = entry.fields("an entry")
            if "name" not in fields:
                raise Diagnostic(entry.span, "this entry has no 'name'")
            name = fields.pop("name").value.text("'name'")
            op = _find(name, library, meant)
            if op in derivatives:
                raise Diagnostic(name.span, f"'{op.name}' already has an entry")
            derivatives[op] = _derivative(op, name.span, fields, report)
    return replace(library, derivatives=derivatives, misnamed=frozenset(meant))


def _find(name: Text, library: Library, meant: set[str]) -> Op:
    """The op that an entry names. If none, `meant` gains the one that was meant."""
    wanted = name.value.partition("(")[0].strip()
    base = wanted.partition(".")[0]
    if base in library.broken:
        raise AlreadyReported
    overloads = library.overloads.get(base, [])
    matches = [op for op in overloads if op.name == wanted]
    if not matches and wanted == base:
        matches = overloads
    try:
        if not matches:
            hint = suggestion(
                wanted, [*library.overloads, *(o.name for o in overloads)]
            )
            meant.update(re.findall(r"'(\w+)", hint))
            raise Diagnostic(name.span, f"ops.yaml declares no op '{wanted}'{hint}")
        if len(matches) > 1:
            listed = ", ".join(op.name for op in matches)
            raise Diagnostic(
                name.span, f"'{wanted}' has overloads; name one of {listed}"
            )
        if "(" in name.value and schemas.parse(name) != matches[0].schema:
            message = (
                f"this schema differs from the one in ops.yaml: {matches[0].schema}"
            )
            raise Diagnostic(name.span, message)
    except Diagnostic:
        meant.add(base)
        raise
    return matches[0]


def _derivative(
    op: Op, span: Span, fields: dict[str, Field], report: Report
) -> Derivative:
    gradients, tangents = [], []
    covered: set[str] = set()
    constant: set[str] = set()
    linear: set[str] = set()
    readable = 0
    for field in fields.values():
        with report.recovering():
            if field.key.value == keys.MASK:
                constant |= _masked_results(op, field.value)
                readable += 1
                continue
            targets = _targets(op, field.key, covered)
            readable += 1
            text = field.value.text("a formula")
            word = text.value.strip()
            if targets[0] in op.schema.results:
                if word == keys.NON_DIFFERENTIABLE:
                    constant.update(target.name for target in targets)
                elif word == keys.LINEAR:
                    linear.update(target.name for target in targets)
                elif word not in keys.AUTOMATIC:
                    tangents.append(Formula(targets, text))
            elif word in keys.AUTOMATIC:
                message = f"{word} belongs under a result's key, not an input's"
                raise Diagnostic(text.span, message)
            elif word != keys.NON_DIFFERENTIABLE:
                gradients.append(Formula(targets, text))
    missing = tuple(t for t in op.schema.tensors if t.name not in covered)
    if readable < len(fields):  # A misspelt key is one error, not two.
        missing = ()
    is_constant = op.kind is BodyKind.POINTWISE and not op.can_be_differentiated
    if is_constant and (gradients or tangents):
        report.add(span, f"'{op.name}' never returns floats, so it has no derivative")
        gradients = tangents = []
    return Derivative(
        span,
        gradients=tuple(gradients),
        tangents=tuple(tangents),
        constant_results=frozenset(constant),
        linear_results=frozenset(linear),
        unstated=missing,
    )


def _targets(op: Op, key: Text, covered: set[str]) -> tuple[Parameter, ...]:
    known = {p.name: p for p in op.schema.arguments + op.schema.results}
    targets = []
    for word in re.finditer(r"[^,\s]+", key.value):
        name, span = word[0], key.part(*word.span())
        if name not in known:
            hint = suggestion(name, known)
            raise Diagnostic(span, f"'{op.schema.name}' has no argument '{name}'{hint}")
        if not known[name].is_tensor:
            raise Diagnostic(span, f"'{name}' is not a tensor, so it has no gradient")
        if name in covered:
            raise Diagnostic(span, f"'{name}' already has a formula")
        covered.add(name)
        targets.append(known[name])
    if len({target in op.schema.results for target in targets}) != 1:
        raise Diagnostic(key.span, "a key names either inputs or results")
    return tuple(targets)


def _masked_results(op: Op, node: Node) -> set[str]:
    items = node.items(f"'{keys.MASK}'")
    flags = [item.text("a flag").value.lower() for item in items]
    results = op.schema.results
    if len(flags) != len(results) or not set(flags) <= {"true", "false"}:
        wanted = count(len(results), "flag")
        raise Diagnostic(node.span, f"expected {wanted}, true or false for each result")
    return {r.name for r, flag in zip(results, flags, strict=True) if flag == "false"}
