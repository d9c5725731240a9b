"""The names that every body of a library can see: helpers, ops and built-ins."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

from opforge.frontend import syntax
from opforge.frontend.composite import table as tensor_table
from opforge.frontend.syntax import Code
from opforge.frontend.values import Closure, Literal, Special, Value
from opforge.ir import builtins
from opforge.spec import dtypes, pasted
from opforge.spec.declarations import BodyKind, Library, Op
from opforge.spec.diagnostics import Report, suggestion
from opforge.spec.schema import REDUCTIONS
from opforge.spec.text import Text

# The functions that lowering itself carries out, each with how it is called.
SPECIALS = {
    "check": 'check(condition, "message")',
    "is_int": "is_int(dtype)",
    "type": "type(number)",
    "pow": "pow(base, exponent)",
    "sum": "sum(numbers[, start])",
    "prod": "prod(numbers[, start])",
    "range": "range(stop) or range(start, stop[, step])",
    "len": "len(tuple)",
    "reversed": "reversed(tuple)",
    "enumerate": "enumerate(tuple[, start])",
    "zip": "zip(tuples...)",
    "tuple": "tuple(items)",
}

# Those of scalar code that, like `unreserved()`, give way to an op of their name.
UNRESERVED_SPECIALS = {
    "argmax": "argmax(term for ... in ...) or argmax(tuple)",
    "argmin": "argmin(term for ... in ...) or argmin(tuple)",
    "list": "list(items)",
    "rand": "rand()",
    "randn": "randn()",
    "scan": "scan(stop) or scan(start, stop[, step])",
}
DRAWS = ("rand", "randn")

# These hide an op of their name. The other built-ins are `unreserved()`.
BUILT_IN: dict[str, Value] = {
    **{builtin.name: builtin for builtin in builtins.RESERVED},
    **{name: Literal(value) for name, value in builtins.CONSTANTS.items()},
    **{name: d for name, d in dtypes.BY_NAME.items() if d not in dtypes.UNGROUPED},
    **{name: Special(name) for name in SPECIALS},
}

# What composite bodies and tensor-level formulas have besides.
TENSOR_NAMES = ("torch", "int", "float", "list", "sorted", "all", "any")
# What kernels have besides.
KERNEL_NAMES = ("grid", "any", "all")
_OWN = {BodyKind.KERNEL: KERNEL_NAMES, BodyKind.COMPOSITE: TENSOR_NAMES}

_HINTS = {
    "float": "; cast with f32(x), f64(x) or the op's dtype variable",
    "int": "; cast with i64(x) or i32(x)",
    "math": "; call maths functions by their bare names, as in exp(x)",
    "torch": "; a body works on single numbers, with built-ins such as exp(x)",
    "true": "; did you mean 'True'?",
    "false": "; did you mean 'False'?",
}


@dataclass(frozen=True)
class Constant:
    """An assignment in `helpers`. It may read the dtype, so each op evaluates it."""

    node: ast.Assign
    code: Code


@dataclass
class Environment:
    library: Library
    helpers: dict[str, Closure[Any] | Constant] = field(default_factory=dict)
    bodies: dict[Op, Code] = field(default_factory=dict)
    floats: dict[Op, frozenset[str]] = field(default_factory=dict)
    """For each kernel that has been lowered, the tensors that can be floats."""
    complete: bool = True
    """False if some helpers could not be parsed, so that any name may be one."""

    def add_helpers(self, code: Code, report: Report) -> None:
        for node in code.statements:
            helper: Closure[Any] | Constant
            match node:
                case ast.FunctionDef():
                    helper = Closure(node, code)
                case ast.Assign():
                    helper = Constant(node, code)
                case ast.Expr(ast.Constant(str())):
                    continue
                case _:
                    message = "helpers hold only functions and constants"
                    report.add(code.span(node), message)
                    continue
            for name in syntax.bound_names([node]):
                if self.helpers.setdefault(name, helper) is not helper:
                    message = f"the helper '{name}' is already defined"
                    report.add(code.span(node), message)

    def check_names(self, code: Code, given: Collection[str], report: Report) -> None:
        """Reports unknown names, also in code that no dtype reaches."""
        library = self.library
        built_in = [*BUILT_IN, *unreserved(), *REDUCTIONS]
        # A helper may be for code of either kind, so it is given the names of both.
        may_take_tensors = {*TENSOR_NAMES} <= {*given}
        on_tensors = may_take_tensors and "grid" not in given
        given = given if on_tensors else [*given, *UNRESERVED_SPECIALS]
        ops = library.callees if may_take_tensors else library.overloads
        tables = (given, self.helpers, built_in, ops, library.broken)
        for name, bound in syntax.free_names(code.statements) if self.complete else ():
            if not any(name.id in table for table in tables):
                known = [word for table in (bound, *tables) for word in table]
                hint = _hint(name.id, known, on_tensors)
                report.add(code.span(name), f"unknown name '{name.id}'{hint}")


def _hint(name: str, known: list[str], on_tensors: bool) -> str:
    if name in _HINTS:
        return _HINTS[name]
    if on_tensors and name in tensor_table.FUNCTIONS:
        return f"; call it as torch.{name}(...)"
    if name in torch_functions():
        return f"{suggestion(name, known)}; a formula calls torch's as torch.{name}"
    cpp = pasted.unknown_name(name)
    return f"; {cpp}" if cpp else suggestion(name, known)


def environment(library: Library, report: Report) -> Environment:
    """Parses the library's code, and checks the names in it."""
    found = Environment(library)
    parsed: list[Code] = []
    for text in library.helpers:
        with report.recovering():
            parsed.append(syntax.parse(text))
            found.add_helpers(parsed[-1], report)
    found.complete = len(parsed) == len(library.helpers)
    variables = {"T", *(variable.name for op in library.ops for variable in op.types)}
    if any(op.kind is not BodyKind.POINTWISE for op in library.ops):
        variables.update(TENSOR_NAMES, KERNEL_NAMES)
    for code in parsed:
        found.check_names(code, variables, report)
    for op in library.ops:
        declared = [a.name for a in op.schema.arguments] + [t.name for t in op.types]
        with report.recovering():
            found.bodies[op] = code = syntax.parse(op.body)
            found.check_names(code, [*declared, *_OWN.get(op.kind, ())], report)
        with report.recovering():
            if op.reference:
                syntax.parse(op.reference)
    return found


@cache
def definitions() -> dict[str, Closure[Value]]:
    """The functions that are written in the language itself."""
    text = resources.files(__package__).joinpath("torch_functions.txt").read_text()
    code = Code(Text.standalone("<torch>", text), ast.parse(text).body, True)
    return {
        node.name: Closure(node, code)
        for node in code.statements
        if isinstance(node, ast.FunctionDef)
    }


@cache
def torch_functions() -> dict[str, Closure[Value]]:
    """Those that a formula may call as `torch.f(x)`."""
    public = (name for name in definitions() if not name.startswith("_"))
    return {name.removeprefix("torch_"): definitions()[name] for name in public}


@cache
def unreserved() -> dict[str, Value]:
    """The built-ins that give way to an op of their name, wherever it can be called."""
    every: dict[str, Value] = {**builtins.FUNCTIONS, **dtypes.BY_NAME, **definitions()}
    every["bitcast"] = Special("bitcast")
    return {
        name: value
        for name, value in every.items()
        if name not in BUILT_IN and not name.startswith(("_", "torch_"))
    }
