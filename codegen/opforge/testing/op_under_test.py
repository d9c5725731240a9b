"""An op under test: what it was generated from, and its compiled forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import torch

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.frontend import inputs
from opforge.ir.programs import Choice, Program
from opforge.properties import determinism
from opforge.properties.determinism import Causes, Pass
from opforge.spec.declarations import BodyKind, Library, Op, Promotion
from opforge.spec.diagnostics import Diagnostic, Span
from opforge.spec.dtypes import DType
from opforge.spec.schema import Schema

Arguments: TypeAlias = Sequence[Any]
"""In the schema's order."""


REFUSALS = (RuntimeError, IndexError, ValueError, TypeError)
"""What an op raises for arguments that it does not take."""


class Invalid(Exception):
    """Some arguments are not a valid call."""

    def __init__(self, reason: str, statement: ir.Statement | None = None) -> None:
        super().__init__(reason)
        self.statement = statement


class Failure(Exception):
    """An op has failed a check. The text is ready to print."""

    @classmethod
    def at(cls, span: Span, message: str, *details: str) -> Self:
        return cls("\n".join([str(Diagnostic(span, message)), *details]))


class Untested(Failure):
    """A check had nothing to look at, which is no pass."""


class Inapplicable(Exception):
    """An op does not promise what a check is about."""


class Gap(UserWarning):
    """Some calls of an op were not tested. Any further arguments name the dtypes."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One compiled kernel, or a composite at one dtype."""

    dtype: DType
    """That of the op's first variable, as the arguments have it."""
    choices: Mapping[int, Choice] = field(default_factory=dict)
    code: ir.Function | Program | None = None
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    """For a shaped kernel, that of each tensor."""


@dataclass(frozen=True, eq=False)
class Typing:
    """The variants that have the same dtypes."""

    dtypes: tuple[DType, ...]
    variants: tuple[Variant, ...]

    def __str__(self) -> str:
        return "-".join(dtype.torch_name for dtype in self.dtypes)

    @property
    def precision(self) -> int:
        """The bits of its narrowest float, or 0 if it has none."""
        return min((dtype.bits for dtype in self.dtypes if dtype.is_float), default=0)


@dataclass(frozen=True, eq=False)
class OpUnderTest:
    library: Library
    checked: CheckedOp
    causes: Causes
    callers: tuple[OpUnderTest, ...] = ()
    """For a private op, the public ones that reach it."""

    @property
    def op(self) -> Op:
        return self.checked.op

    @property
    def is_pointwise(self) -> bool:
        return self.op.kind is BodyKind.POINTWISE

    @property
    def is_composite(self) -> bool:
        return self.op.kind is BodyKind.COMPOSITE

    @property
    def has_entry(self) -> bool:
        return self.op in self.library.derivatives

    @property
    def is_literal(self) -> bool:
        """Whether every kernel does its body's arithmetic, step for step."""
        return not self.op.handwritten

    @cached_property
    def rules(self) -> list[inputs.Rules]:
        return inputs.read(self.op)

    @cached_property
    def typings(self) -> list[Typing]:
        """The most precise come first."""
        found: dict[tuple[DType, ...], list[Variant]] = {}
        for dtypes, variant in _variants(self.checked):
            found.setdefault(dtypes, []).append(variant)
        every = [Typing(dtypes, tuple(each)) for dtypes, each in found.items()]
        return sorted(every, key=lambda t: (-t.precision, -t.dtypes[0].bits))

    @property
    def differentiable(self) -> list[int]:
        """The positions of the arguments that have a gradient if they are floats."""
        schema, entry = self.op.schema, self.library.entry(self.op)
        tensors = entry.covered
        if not (self.is_composite and self.has_entry):
            tensors += entry.unstated
        return [at for at, each in enumerate(schema.arguments) if each in tensors]

    def is_reproducible(self, which: Pass, device: str) -> bool:
        return all(cause.device != device for cause in self.causes[self.op, which])

    def overload(self, schema: Schema) -> Any:
        packet = getattr(getattr(torch.ops, self.library.name), schema.name)
        return getattr(packet, schema.overload or "default")

    def call(self, arguments: Arguments) -> list[Any]:
        """The results of the op's own form, each a tensor or a list of them."""
        return self.call_form(self.op.schema, self.named(arguments))

    def call_form(self, schema: Schema, named: Mapping[str, Any]) -> list[Any]:
        positional, keywords = spread(schema, named)
        results = self.overload(schema)(*positional, **keywords)
        return list(results) if len(schema.results) > 1 else [results]

    def named(self, arguments: Arguments) -> dict[str, Any]:
        names = (argument.name for argument in self.op.schema.arguments)
        return dict(zip(names, arguments, strict=True))


def ops_under_test(library: Library, ops: Sequence[CheckedOp]) -> list[OpUnderTest]:
    """Those that the author declared. Derived ops are tested as their gradients."""
    causes, declared = determinism.causes(ops), set(library.ops)
    found = {c.op: OpUnderTest(library, c, causes) for c in ops if c.op in declared}
    callees = {checked.op: _callees(checked) for checked in ops}
    for caller in [each for op, each in found.items() if not _is_private(op)]:
        reached, pending = set[Op](), [caller.op]
        while pending:
            new = callees.get(pending.pop(), set()) - reached
            reached |= new
            pending += new
        for op in filter(_is_private, reached & declared):
            found[op] = replace(found[op], callers=(*found[op].callers, caller))
    return list(found.values())


def _is_private(op: Op) -> bool:
    return op.name.startswith("_")


def _callees(checked: CheckedOp) -> set[Op]:
    """The ops that its body or its gradients call as ops."""
    if isinstance(checked, PointwiseOp):
        return set()
    formulas = checked.derivatives.gradients if checked.derivatives else ()
    programs = [formula.program for formula in formulas]
    programs += [checked.body] if isinstance(checked, CompositeOp) else []
    return {op for program in programs for op in program.uses.ops}


def spread(
    schema: Schema, named: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (
        tuple(named[a.name] for a in schema.arguments if not a.keyword_only),
        {a.name: named[a.name] for a in schema.arguments if a.keyword_only},
    )


def _variants(checked: CheckedOp) -> list[tuple[tuple[DType, ...], Variant]]:
    op, found = checked.op, list[tuple[tuple[DType, ...], Variant]]()
    if isinstance(checked, PointwiseOp):
        for each in checked.forward.variants:
            own, choices = each.case.dtype, dict(each.case.choices)
            given = [own]
            if op.promotion is Promotion.INT_TO_FLOAT and not own.is_float:
                continue
            if op.promotion is Promotion.INT_TO_FLOAT and own is DType.f32:
                given.append(DType.i32)
            found += [((d,), Variant(d, choices, each.function)) for d in given]
    elif isinstance(checked, ShapedOp):
        for shaped in checked.kernel.variants:
            dtypes = {b.name: shaped.dtype(b) for b in shaped.program.buffers}
            types = tuple(shaped.types.values())
            variant = Variant(types[0], dict(shaped.choices), shaped.program, dtypes)
            found.append((types, variant))
    else:
        taken = op.types[0].dtypes if op.declares_types else tuple(DType)
        found = [((dtype,), Variant(dtype)) for dtype in taken]
    return found
