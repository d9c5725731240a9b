"""Reads derivatives.yaml, and matches its entries with the ops."""

from __future__ import annotations

import re
from dataclasses import replace

from opforge.spec import keys
from opforge.spec import schema as schemas
from opforge.spec.declarations import BodyKind, Derivative, Formula, Library, Op
from opforge.spec.diagnostics import (
    Diagnostic,
    Report,
    Span,
    closest,
    count,
    suggestion,
)
from opforge.spec.document import Node
from opforge.spec.schema import Parameter
from opforge.spec.text import Text


def read_derivatives(entries: list[Node], library: Library, report: Report) -> Library:
    """What becomes of a tensor with no key is left to its op's body."""
    derivatives: dict[Op, Derivative] = {}
    meant: set[str] = set()
    for entry in entries:
        with report.recovering():
            fields = entry.record(keys.DERIVATIVE, others=True).fields
            name = fields.pop("name").text()
            base = name.value.partition("(")[0].strip().partition(".")[0]
            if base in library.broken:
                continue
            try:
                op = _find(name, library.overloads.get(base, []), library)
            except Diagnostic:
                meant.update(closest(base, library.overloads))
                raise
            if op in derivatives:
                raise Diagnostic(name.span, f"'{op.name}' already has an entry")
            if op.schema.written:
                message = f"'{op.name}' writes to its arguments, so has no derivative"
                message += " of its own" * (op.kind is BodyKind.COMPOSITE)
                raise Diagnostic(name.span, f"{message}; remove this entry")
            derivatives[op] = _derivative(op, name.span, fields, report)
    return replace(library, derivatives=derivatives, misnamed=frozenset(meant))


def _find(name: Text, overloads: list[Op], library: Library) -> Op:
    """The op that an entry names, among the overloads that it may mean."""
    wanted = name.value.partition("(")[0].strip()
    exact = [op for op in overloads if op.name == wanted]
    match exact if exact or "." in wanted else overloads:
        case []:
            known = [*library.overloads, *(op.name for op in overloads)]
            message = f"ops.yaml declares no op '{wanted}'{suggestion(wanted, known)}"
        case [op] if "(" in name.value and schemas.parse(name) != op.schema:
            message = f"this schema differs from the one in ops.yaml: {op.schema}"
        case [op]:
            return op
        case several:
            listed = ", ".join(op.name for op in several)
            message = f"'{wanted}' has overloads; name one of {listed}"
    raise Diagnostic(name.span, message)


def _derivative(
    op: Op, span: Span, fields: dict[str, Node], report: Report
) -> Derivative:
    gradients, tangents = [], []
    covered, constant, linear = set[str](), set[str](), set[str]()
    unreadable = set(fields)
    for key, node in fields.items():
        with report.recovering():
            if key == keys.MASK:
                constant |= _masked_results(op, node)
                unreadable.remove(key)
                continue
            targets = _targets(op, node.key, covered)
            unreadable.remove(key)
            text = node.text("a formula")
            word = text.value.strip()
            for each in targets if word != keys.NON_DIFFERENTIABLE else ():
                if (dtype := op.declared.get(each.name)) and not dtype.is_float:
                    message = f"'{each.name}' is {dtype}, so it has no derivative"
                    raise Diagnostic(node.key.span, message)
                if each.has_gaps:
                    message = f"'{each.name}' holds indices, so it has no derivative"
                    raise Diagnostic(node.key.span, message)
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
    is_constant = op.kind is BodyKind.POINTWISE and not op.can_be_differentiated
    if is_constant and (gradients or tangents):
        report.add(span, f"'{op.name}' never returns floats, so it has no derivative")
        gradients = tangents = []
    missing = tuple(t for t in op.schema.tensors if t.name not in covered)
    return Derivative(
        span,
        gradients=tuple(gradients),
        tangents=tuple(tangents),
        constant_results=frozenset(constant),
        linear_results=frozenset(linear),
        unstated=() if unreadable else missing,  # A misspelt key is one error, not two.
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
    flags = [item.text().value.lower() for item in node.items()]
    results = op.schema.results
    if len(flags) != len(results) or not set(flags) <= {"true", "false"}:
        wanted = count(len(results), "flag")
        raise Diagnostic(node.span, f"expected {wanted}, true or false for each result")
    return {r.name for r, flag in zip(results, flags, strict=True) if flag == "false"}
