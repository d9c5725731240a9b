"""Evaluates an op's `reference`."""

from __future__ import annotations

import ast
import builtins
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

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
    try:
        return results(subject, *function(subject, arguments)(**copied(arguments)))
    except Exception as error:
        raise Invalid(f"{type(error).__name__}: {error}") from None


def function(subject: OpUnderTest, names: Collection[str]) -> Callable[..., Any]:
    """It returns its last expression, and the written arguments' new values."""
    assert subject.op.reference
    *before, last = statements = syntax.parse(subject.op.reference).statements
    if not isinstance(last, ast.Expr) and not subject.written:
        raise SyntaxError("a reference ends in an expression")
    value = last.value if isinstance(last, ast.Expr) else ast.Constant(None)
    written = ast.List([ast.Name(n, ast.Load()) for n in subject.written], ast.Load())
    [definition] = (module := ast.parse("def reference(): pass")).body
    assert isinstance(definition, ast.FunctionDef)
    definition.args.args = [ast.arg(name) for name in names]
    # A line such as `max = max(x.shape)` reads the global name first.
    scope: dict[str, Any] = {**vars(builtins), "torch": torch, "math": math}
    every = (n for s in statements for n in ast.walk(s) if isinstance(n, ast.Name))
    assigned = {name.id for name in every if isinstance(name.ctx, ast.Store)}
    for name in sorted((assigned & scope.keys()).difference(names)):
        definition.args.args.append(ast.arg(name))
        definition.args.defaults.append(ast.Name(name, ast.Load()))
    definition.body = [
        *(before if isinstance(last, ast.Expr) else statements),
        ast.Return(ast.Tuple([value, written], ast.Load())),
    ]
    exec(compile(ast.fix_missing_locations(module), "<reference>", "exec"), scope)
    found: Callable[..., Any] = scope["reference"]
    return found


def results(subject: OpUnderTest, value: Any, written: list[Any]) -> list[Tensor]:
    """The new results, and then the written arguments."""
    if not subject.written:
        if not all(result.is_tensor for result in subject.op.schema.results):
            return as_tensors(value)
        return leaves(value) or ([] if value in ((), []) else [torch.as_tensor(value)])
    written = leaves(written)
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
