"""Evaluates an op's `reference`."""

from __future__ import annotations

import ast
import math
from contextlib import suppress

import torch
from torch import Tensor

from opforge.frontend import syntax
from opforge.testing.op_under_test import OpUnderTest
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import Arguments, as_tensors, copied, leaves, widened

# A reference is another algorithm, and may well compute in float32.
_CLOSENESS = 2e-5
_HALF_ULPS = 4


def run(subject: OpUnderTest, arguments: Arguments) -> list[Tensor]:
    """Raises `Invalid` if the reference does not take these."""
    assert subject.op.reference
    statements = syntax.parse(subject.op.reference).statements
    names = {"torch": torch, "math": math, **copied(arguments)}
    try:
        *before, last = statements
        if subject.written:
            return _with_writes(subject, statements, names)
        if not isinstance(last, ast.Expr):
            raise SyntaxError("a reference ends in an expression")
        exec(compile(ast.Module(before, []), "<reference>", "exec"), names)
        value = eval(compile(ast.Expression(last.value), "<reference>", "eval"), names)
        if not all(result.is_tensor for result in subject.op.schema.results):
            return as_tensors(value)
        return leaves(value) or ([] if value == () else [torch.as_tensor(value)])
    except Exception as error:
        raise Invalid(f"{type(error).__name__}: {error}") from None


def _with_writes(
    subject: OpUnderTest, statements: list[ast.stmt], names: Arguments
) -> list[Tensor]:
    """It changes or assigns the written arguments. A last expression gives results."""
    *before, last = statements
    final = last.value if isinstance(last, ast.Expr) else None
    module = ast.Module(before if final else statements, [])
    exec(compile(module, "<reference>", "exec"), names)
    value = final and eval(compile(ast.Expression(final), "<reference>", "eval"), names)
    written = leaves([names[name] for name in subject.written])
    fresh = [y for y in leaves(value) if not any(y is each for each in written)]
    count = len(subject.op.schema.results)
    # Or the expression gives the new values too, after the results.
    return fresh if len(fresh) == count + len(written) else fresh[:count] + written


def readings(subject: OpUnderTest, arguments: Arguments) -> list[list[Tensor]]:
    """In float64 and at the arguments' own dtypes, as far as it takes them."""
    try:
        found = [run(subject, widened(arguments))]
    except Invalid:
        return [run(subject, arguments)]
    with suppress(Invalid):
        found.append(run(subject, arguments))
    return found


def slack(value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """How far a result may be from a reference's value, whose dtype is the default."""
    sizes, dtype = value.double().nan_to_num(0, 0, 0).abs(), dtype or value.dtype
    if not dtype.is_floating_point or not value.numel():
        return torch.zeros_like(sizes)
    info = torch.finfo(dtype)
    closeness = max(_CLOSENESS, _HALF_ULPS * info.eps)
    return closeness * (sizes + sizes.median() + info.tiny)
