"""What is said of each function, in its docstring and on the reference page."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opforge.emit import markdown, verdicts
from opforge.properties.determinism import CallGraph
from opforge.spec import forms
from opforge.spec.declarations import BodyKind, Library, Op, Promotion
from opforge.spec.dtypes import DType
from opforge.spec.schema import Parameter, Schema

_PROMOTIONS = {
    Promotion.DEFAULT: "",
    Promotion.INT_TO_FLOAT: " Integers become the default float dtype.",
    Promotion.ALWAYS_BOOL: " The result is bool.",
}


@dataclass(frozen=True)
class Entry:
    name: str
    schemas: list[str]
    text: str
    devices: dict[tuple[str, ...], list[str]]
    """By the verdict on each pass, the devices that share them."""


def entries(library: Library, graph: CallGraph) -> Iterator[Entry]:
    for name, ops in library.overloads.items():
        devices: dict[tuple[str, ...], list[str]] = {}
        for device, passes in verdicts.of(graph, ops).items():
            devices.setdefault(tuple(passes.values()), []).append(device)
        if not name.startswith("_"):
            every = (form for op in ops for form in forms.every_form(op.public))
            schemas = [str(form.schema) for form in every]
            yield Entry(name, schemas, markdown.plain(description(ops, graph)), devices)


def python_name(schema: Schema, argument: Parameter) -> str:
    """`self` is spelt `input`, as in torch, unless another argument has that name."""
    is_free = all(other.name != "input" for other in schema.arguments)
    return "input" if argument.name == "self" and is_free else argument.name


def description(ops: Sequence[Op], graph: CallGraph, is_inplace: bool = False) -> str:
    parts = []
    for op in ops:
        if is_inplace:
            target = python_name(op.schema, forms.target(op.schema))
            parts.append(f"`{op.schema.name}`, written into `{target}`.")
        else:
            parts.append(op.doc or f"The {op.kind.value} op `{op.name}`.")
        parts += [textwrap.fill(note, 84) for note in _notes(op.public)]
        if op.kind is BodyKind.KERNEL:
            rows = verdicts.invariance_paragraph(verdicts.invariance(graph, op))
            parts += filter(None, [textwrap.fill(rows, 84)])
    parts.append(textwrap.fill(verdicts.paragraph(verdicts.of(graph, ops)), 84))
    return "\n\n".join(parts)


def foreach_note(member: str) -> str:
    text = (
        f"`{member}` at each index of lists of one length, in a few launches. A single "
        "tensor that is only read stands for a whole list."
    )
    return textwrap.fill(text, 84)


def _notes(op: Op) -> Iterator[str]:
    """What a docstring says that the author need not."""
    schema = op.schema
    dtypes = ", ".join(dtype.torch_name for dtype in op.types[0].dtypes)
    if written := [f"`{python_name(schema, each)}`" for each in schema.written]:
        lack = ", and has no derivative" * (op.kind is not BodyKind.COMPOSITE)
        yield f"It writes to {', '.join(written)}{lack}."
    if op.kind is BodyKind.POINTWISE:
        note = _PROMOTIONS[op.promotion]
        yield f"Tensors broadcast, and promote to one of {dtypes}.{note}"
        fixed = (f"`{name}` is {d.torch_name}" for name, d in op.declared.items())
        if op.declared:
            yield f"Whatever those are, {', '.join(fixed)}."
        for form in forms.foreach_forms(op)[:1]:
            yield f"`{form.schema.name}` applies it to lists of tensors."
    elif op.kind is BodyKind.KERNEL:
        every = (d.torch_name for d in DType if any(d in v.dtypes for v in op.types))
        yield f"Its tensors' dtypes are among {', '.join(every)}."
    else:
        bases = (a for a in schema.arguments if a.alias and not a.is_written)
        for base in (python_name(schema, each) for each in bases):
            yield f"What it returns shares memory with `{base}`."
        if op.declares_types and schema.tensors:
            first = python_name(schema, schema.tensors[0])
            yield f"The dtype of `{first}` is one of {dtypes}."
