"""Runs a composite body as Python, which is what its C++ must mean.

The library's ops in it are the compiled ones, each of which has tests of its own.
"""

from __future__ import annotations

import ast
import builtins as python
import contextlib
import copy
import math
import operator
from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from opforge.frontend import syntax
from opforge.frontend.environment import BUILT_IN, TENSOR_NAMES, unreserved
from opforge.ir import builtins
from opforge.spec.dtypes import BY_NAME, DType
from opforge.spec.schema import REDUCTIONS
from opforge.testing.op_under_test import OpUnderTest
from opforge.testing.oracle.expectations import Expected, near
from opforge.testing.outcomes import Invalid
from opforge.testing.tensors import Arguments, leaves, torch_dtype

_MODULES = (torch, torch.nn.functional, torch.special, torch.linalg, torch.ops.aten)
# Within torch's own functions, the order of a sum may change from call to call.
_ULPS = 8


def _sinpi(x: Tensor, angle: Callable[[Tensor], Tensor] = torch.positive) -> Tensor:
    """Splits off the whole half turns, which only change the sign."""
    whole = (x * 1.0).round()
    return (1 - 2 * whole.remainder(2)) * torch.sin(math.pi * angle(x - whole))


def _grad_as(value: Tensor, proxy: Tensor) -> Tensor:
    return value.detach() + (proxy - proxy.detach()).where(proxy.isfinite(), 0)


# The built-ins that torch has no function for.
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "fma": lambda a, b, c: a * b + c,
    "sinpi": _sinpi,
    "cospi": partial(_sinpi, angle=lambda rest: 0.5 - rest.abs()),
    "grad_as": _grad_as,
}


def run(subject: OpUnderTest, arguments: Arguments) -> list[Tensor]:
    """Raises `Invalid` if the body does not take these."""
    first = next((x.dtype for x in leaves(arguments)), None)
    own = subject.targets(arguments)
    subject.reseed()
    try:
        body = _function(subject, first)
        body.__globals__["<update>"] = partial(_updated, leaves(own))
        return subject.outputs(body(*map(_plain, (arguments | own).values())), own)
    except Exception as error:
        raise Invalid(f"as Python, the body raises {error!r}") from None


def takes(subject: OpUnderTest, arguments: Arguments) -> bool:
    try:
        run(subject, arguments)
    except Invalid:
        return False
    return True


def expected(subject: OpUnderTest, arguments: Arguments) -> Expected:
    return near(run(subject, arguments), _ULPS)


@cache
def _function(subject: OpUnderTest, first: torch.dtype | None) -> Any:
    library, op = subject.library, subject.op
    names = _built_in() | {op.types[0].name: first}
    for name, overloads in library.callees.items():
        if name in unreserved() and list(overloads) == [op]:
            continue
        packet = getattr(getattr(torch.ops, library.name), name)
        if name not in BUILT_IN and name not in TENSOR_NAMES:
            names[name] = packet
        elif name != op.schema.name:
            builtin = names.get(name) or getattr(python, name)
            names[name] = partial(_op_or_builtin, packet, builtin)
    names["<callee>"] = partial(_callee, names)
    for text in library.helpers:
        for statement in syntax.parse(text).statements:
            # A constant that only scalar code can evaluate is of no use here.
            with contextlib.suppress(Exception):
                _execute(statement, names)
    [function] = ast.parse(f"def body({', '.join(subject.parameters)}): pass").body
    assert isinstance(function, ast.FunctionDef)
    function.name, function.body = "<body>", syntax.parse(op.body).statements
    _execute(function, names)
    return names[function.name]


def _execute(statement: ast.stmt, names: dict[str, Any]) -> None:
    module = ast.Module([_Dialect().visit(statement)], [])
    for node in ast.walk(module):
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    exec(compile(module, "<composite>", "exec"), names)


class _Dialect(ast.NodeTransformer):
    """Spells out where the language differs from Python."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name):
            node.func = _hook("callee", [node.func, ast.Constant(node.func.id)])
        return _hook("call", [node.func, *node.args], node.keywords)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return _hook("attribute", [self.visit(node.value), ast.Constant(node.attr)])

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        node.value = _hook("plain", [node.value])
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        new = _hook("update", [old, ast.BinOp(copy.deepcopy(old), node.op, node.value)])
        return self.visit_Assign(ast.Assign([node.target], new))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        """Its own tuple is the only one that does not become a list."""
        is_tuple = isinstance(node.slice, ast.Tuple)
        self.generic_visit(node)
        if is_tuple and isinstance(node.slice, ast.List):
            node.slice = ast.Tuple(node.slice.elts, ast.Load())
        return node

    def visit_Tuple(self, node: ast.Tuple) -> ast.expr:
        return ast.List(list(map(self.visit, node.elts)), node.ctx)


def _hook(name: str, given: list[ast.expr], named: Iterable[Any] = ()) -> ast.expr:
    return ast.Call(ast.Name(f"<{name}>", ast.Load()), given, list(named))


def _built_in() -> dict[str, Any]:
    return {
        **{name: partial(_torch_function, name) for name in unreserved()},
        **{name: partial(_maths, name) for name in builtins.FUNCTIONS},
        **builtins.CONSTANTS,
        **REDUCTIONS,
        **{name: torch_dtype(dtype) for name, dtype in BY_NAME.items()},
        **{name: partial(_extreme, name) for name in ("min", "max")},
        **{"torch": torch, "check": _check, "pow": operator.pow, "abs": abs},
        "type": operator.attrgetter("dtype"),
        "is_int": lambda dtype: not dtype.is_floating_point and dtype != torch.bool,
        "prod": lambda items, start=1: reduce(operator.mul, items, start),
        **{"<call>": _call, "<attribute>": _attribute, "<plain>": _plain},
        "<update>": partial(_updated, []),
    }


def _torch_function(name: str, /, *given: Any, **keywords: Any) -> Any:
    return _attribute(torch, name)(*given, **keywords)


def _plain(value: Any) -> Any:
    """Tuples and shapes are lists, and no two names share a list."""
    return list(value) if type(value) in (list, tuple, torch.Size) else value


def _updated(written: list[Tensor], old: Any, new: Any) -> Any:
    """`+=` gives what torch would write, but writes only to the written arguments."""
    memories = [tensor.untyped_storage() for tensor in written]
    if memories and isinstance(old, Tensor) and old.untyped_storage() in memories:
        return old.copy_(new)
    fits = isinstance(old, Tensor) and old.dim() == new.dim()
    return new.to(old.dtype) if fits and torch.can_cast(new.dtype, old.dtype) else new


def _callee(names: dict[str, Any], value: Any, name: str) -> Any:
    """An argument does not hide the function of its name from a call."""
    if callable(value) or isinstance(value, torch.dtype):
        return value
    return names.get(name) or getattr(python, name)


def _call(function: Any, /, *given: Any, **keywords: Any) -> Any:
    if not isinstance(function, torch.dtype):
        return _plain(function(*given, **keywords))
    (value,) = given
    if isinstance(value, Tensor):
        return value.to(function)
    return {torch.bool: bool, torch.int64: int}.get(function, float)(value)


def _attribute(owner: Any, name: str) -> Any:
    if name.startswith("index_put"):  # Only ATen's own takes a None among the indices.
        own = getattr(torch.ops.aten, name)
        return partial(own, owner) if isinstance(owner, Tensor) else own
    if any(owner is module for module in _MODULES):
        found = next(getattr(m, name) for m in (owner, *_MODULES) if hasattr(m, name))
    elif isinstance(owner, Tensor) and not hasattr(owner, name):
        found = partial(_attribute(torch, name), owner)
    else:
        found = _plain(getattr(owner, name))
    return partial(_stably, found) if name in ("sort", "argsort") else found


def _stably(sort: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    rest = [value for value in given if not isinstance(value, Tensor)]
    named = dict(zip(("dim", "descending"), rest, strict=False))
    return sort(*leaves(given), **{"stable": True, **named, **keywords})


def _check(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _op_or_builtin(packet: Any, builtin: Any, /, *given: Any, **keywords: Any) -> Any:
    is_op = leaves([*given, *keywords.values()])
    return (packet if is_op else builtin)(*given, **keywords)


def _maths(name: str, /, *values: Any, **keywords: Any) -> Any:
    if keywords:
        return _torch_function(name, *values, **keywords)
    if not (tensors := leaves(values)):
        builtin = builtins.FUNCTIONS[name]
        result = builtin.evaluate(list(map(float, values)), DType.f64)
        return int(result) if builtin in builtins.ROUNDINGS else result
    function = _ON_TENSORS.get(name) or getattr(torch, name)
    if len(tensors) == len(values) or name == "fma":
        return function(*values)
    # A number is not rounded to a half that it meets.
    [like] = tensors
    is_half = like.dtype in (torch.float16, torch.bfloat16)
    wide = like.float() if is_half else like
    [number] = [value for value in values if value is not like]
    other = wide.new_full((), number, dtype=torch.result_type(wide, number))
    result = function(*(wide if value is like else other for value in values))
    return result.to(like.dtype) if is_half else result


def _extreme(name: str, *values: Any) -> Any:
    def pick(a: Any, b: Any) -> Any:
        match leaves([a, b]):
            case [_, _]:
                return getattr(torch, name)(a, b)
            case [tensor]:
                number = b if tensor is a else a
                dtype = torch.result_type(tensor, number)
                wide = torch.float64 if dtype.is_floating_point else torch.int64
                bound = tensor.new_full((), number, dtype=wide)
                return getattr(torch, name)(tensor.to(wide), bound).to(dtype)
        return b if b != b else getattr(python, name)(a, b)

    return reduce(pick, values[0] if len(values) == 1 else values)
