"""What a body says about the arguments that it is meant for."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from opforge import ir
from opforge.frontend import syntax
from opforge.ir import builtins
from opforge.ir.programs import Program
from opforge.testing.op_under_test import OpUnderTest, Variant

_LARGEST_LANDMARK = 1000


@dataclass
class InferredInputs:
    integers: list[int] = field(default_factory=list)
    floats: list[float] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    """These three are the constants that something is compared with."""
    places: set[str] = field(default_factory=set)
    """The arguments that name a dimension."""
    limits: dict[str, list[ir.Expr]] = field(default_factory=lambda: defaultdict(list))
    """For each tensor, the lengths of the axes whose subscripts depend on it."""
    bounds: set[str] = field(default_factory=set)
    """The tensors that say where a loop starts or stops."""
    has_proxy: bool = False
    """Whether it calls `grad_as`."""
    may_not_end: bool = False
    _sources: dict[ir.Var, set[str]] = field(default_factory=lambda: defaultdict(set))

    def sources(self, values: Iterable[ir.Expr]) -> set[str]:
        """The tensors whose elements some values are computed from."""
        return {name for var in ir.variables(*values) for name in self._sources[var]}

    def follow(self, block: ir.Block) -> None:
        for statement in block.statements:
            given = self.sources(ir.expressions(statement))
            if isinstance(statement, ir.Access):
                axes = zip(statement.subscripts, statement.buffer.shape, strict=True)
                for subscript, length in axes:
                    for name in self.sources([subscript]):
                        self.limits[name].append(length)
                given = {statement.buffer.name}
            elif isinstance(statement, ir.For):
                self._sources[statement.index] = self.sources(
                    [statement.start, statement.stop]
                )
                self.bounds |= self._sources[statement.index]
            for inner in ir.blocks(statement):
                self.follow(inner)
            if isinstance(statement, ir.If):
                sides = statement.then.yields, statement.otherwise.yields
                for var, *values in zip(statement.results, *sides, strict=True):
                    self._sources[var] = self.sources(values)
            else:
                yields = (y for inner in ir.blocks(statement) for y in inner.yields)
                given |= self.sources(yields)
                self._sources.update(dict.fromkeys(ir.defined(statement), given))

    def note(self, constant: object) -> None:
        if isinstance(constant, str):
            found: list[int] | list[float] | list[str] = self.words
        elif isinstance(constant, int | float) and abs(constant) <= _LARGEST_LANDMARK:
            found = self.floats if isinstance(constant, float) else self.integers
        else:
            return
        if constant not in found and not isinstance(constant, bool):
            found.append(constant)  # type: ignore[arg-type]


@cache
def of(subject: OpUnderTest, variant: Variant) -> InferredInputs:
    return _of_code(variant.code) if variant.code else _of_text(subject)


def _of_code(code: ir.Function | Program) -> InferredInputs:
    inferred, statements = InferredInputs(), list(ir.walk(code.body))
    inferred.follow(code.body)
    inferred.may_not_end = any(isinstance(s, ir.Loop) for s in statements)
    limiting = (*builtins.EXTREMES, builtins.MODULO, builtins.AND)
    for expr in ir.subexpressions(*ir.all_expressions(code.body)):
        if isinstance(expr, ir.Read) and expr.field is ir.Field.EQUALS:
            inferred.note(expr.detail)
        elif isinstance(expr, ir.Call):
            inferred.has_proxy |= expr.builtin is builtins.GRAD_AS
            if expr.builtin.is_predicate or expr.builtin in limiting:
                for operand in expr.operands:
                    inferred.note(
                        operand.value if isinstance(operand, ir.Const) else None
                    )
    lets = {s.var: s.value for s in statements if isinstance(s, ir.Let)}
    declared = (s for s in statements if isinstance(s, ir.Declare))
    pending = [place for s in declared for place in s.places if place]
    while pending:
        for expr in ir.subexpressions(pending.pop()):
            if isinstance(expr, ir.Read):
                inferred.places.add(expr.name)
            elif isinstance(expr, ir.Var) and expr in lets:
                pending.append(lets[expr])
    return inferred


def _of_text(subject: OpUnderTest) -> InferredInputs:
    """Of a composite, with the helpers and the ops that it may reach."""
    inferred, library = InferredInputs(), subject.library
    named: dict[str, list[ast.stmt]] = {
        name: [s for op in ops for s in syntax.parse(op.body).statements]
        for name, ops in library.overloads.items()
    }
    for text in library.helpers:
        for statement in syntax.parse(text).statements:
            named |= {name: [statement] for name in syntax.bound_names([statement])}
    pending = syntax.parse(subject.op.body).statements
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Name):
                inferred.has_proxy |= node.id == "grad_as"
                pending += named.pop(node.id, [])
            inferred.may_not_end |= isinstance(node, ast.While)
            for inner in ast.walk(node) if isinstance(node, ast.Compare) else ():
                inferred.note(inner.value if isinstance(inner, ast.Constant) else None)
    return inferred
