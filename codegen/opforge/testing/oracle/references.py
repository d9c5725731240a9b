"""Evaluates an op's `reference`."""

from __future__ import annotations

import ast
import math
from typing import Any

import torch
from torch import Tensor

from opforge.frontend import syntax
from opforge.testing.op_under_test import Arguments, Invalid, OpUnderTest
from opforge.testing.oracle import expectations
from opforge.testing.oracle.expectations import Expected
from opforge.testing.tensors import leaves, mapped, moved, widened

# A reference is another algorithm, and may well compute in float32.
_CLOSENESS = 2e-5
_HALF_ULPS = 4


def evaluate(subject: OpUnderTest, arguments: Arguments) -> list[Tensor]:
    """Raises `Invalid` if the reference does not take these."""
    assert subject.op.reference
    statements = syntax.parse(subject.op.reference).statements
    names: dict[str, Any] = {"torch": torch, "math": math, **subject.named(arguments)}
    try:
        *before, last = statements
        if not isinstance(last, ast.Expr):
            raise SyntaxError("a reference ends in an expression")
        exec(compile(ast.Module(before, []), "<reference>", "exec"), names)
        value = eval(compile(ast.Expression(last.value), "<reference>", "eval"), names)
        return (
            [torch.as_tensor(value)]
            if not leaves(value) and value != ()
            else leaves(value)
        )
    except Exception as error:
        raise Invalid(f"{type(error).__name__}: {error}") from None


def readings(subject: OpUnderTest, arguments: Arguments) -> list[list[Tensor]]:
    """In float64 and at the arguments' own dtypes, as far as it takes them."""
    found, refusals = [], []
    for given in (mapped(widened, arguments), arguments):
        try:
            found.append(evaluate(subject, moved(given, "cpu")))
        except Invalid as invalid:
            refusals.append(invalid)
    if not found:
        raise refusals[-1]
    return found


def slack(value: Tensor, dtype: torch.dtype) -> Tensor:
    """How far a result of that dtype may be from a reference's."""
    sizes = value.double().nan_to_num(0, 0, 0).abs()
    if not dtype.is_floating_point or not value.numel():
        return torch.zeros_like(sizes)
    info = torch.finfo(dtype)
    closeness = max(_CLOSENESS, _HALF_ULPS * info.eps)
    return closeness * (sizes + sizes.median() + info.tiny)


def expected_from_reference(subject: OpUnderTest, arguments: Arguments) -> Expected:
    """For a composite body that Python cannot run."""
    values = expectations.near(evaluate(subject, moved(arguments, "cpu")), 0).values
    return Expected(values, [slack(value, value.dtype) for value in values])
