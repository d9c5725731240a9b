"""What a body says about the arguments that it is meant for."""

from __future__ import annotations

import ast
from collections import defaultdict
from functools import cache
from typing import Any

from opforge import ir
from opforge.frontend import syntax
from opforge.ir import builtins
from opforge.testing.op_under_test import OpUnderTest, Variant

_LARGEST_LANDMARK = 1000
_LIMITING = (*builtins.EXTREMES, builtins.MODULO, builtins.AND)


class InferredInputs:
    def __init__(self, variant: Variant) -> None:
        self.places: set[str] = set()
        """The arguments that name a dimension."""
        self.limits: dict[str, list[ir.Expr]] = defaultdict(list)
        """For each tensor, the lengths of the axes whose subscripts depend on it."""
        self.bounds: set[str] = set()
        """The tensors that say where a loop starts or stops."""
        self.has_proxy = False
        """Whether it calls `grad_as`."""
        self.may_not_end = False
        self._sources: dict[ir.Var, set[str]] = defaultdict(set)
        self._compared: list[Any] = []
        if variant.code:
            self._follow(variant.code.body)
            self._scan(variant.code.body)
        else:
            self._scan_text(variant.subject)
        # The constants that something is compared with.
        self.words: list[str] = self._constants(str)
        self.integers = [n for n in self._constants(int) if abs(n) <= _LARGEST_LANDMARK]
        self.floats = [x for x in self._constants(float) if abs(x) <= _LARGEST_LANDMARK]

    def sources(self, *values: ir.Expr) -> set[str]:
        """The tensors and the numbers among the arguments that some values are from."""
        found: set[str] = set()
        for expr in ir.subexpressions(*values):
            if isinstance(expr, ir.Var):
                found |= self._sources[expr]
            elif isinstance(expr, ir.Read) and expr.field is ir.Field.VALUE:
                found.add(expr.name)
        return found

    def _constants(self, kind: type) -> list[Any]:
        return list(dict.fromkeys(x for x in self._compared if type(x) is kind))

    def _follow(self, block: ir.Block) -> None:
        for statement in block.statements:
            given = self.sources(*ir.expressions(statement))
            if isinstance(statement, ir.Access):
                axes = zip(statement.subscripts, statement.buffer.shape, strict=True)
                for subscript, length in axes:
                    for name in self.sources(subscript):
                        self.limits[name].append(length)
                given = {statement.buffer.name}
            elif isinstance(statement, ir.For):
                bounds = self.sources(statement.start, statement.stop)
                self._sources[statement.index] = bounds
                self.bounds |= bounds
            elif isinstance(statement, ir.Declare):
                self.places |= self.sources(*filter(None, statement.places))
            self.may_not_end |= isinstance(statement, ir.Loop)
            for inner in ir.blocks(statement):
                self._follow(inner)
                given |= self.sources(*inner.yields)
            self._sources |= dict.fromkeys(ir.defined(statement), given)
            if isinstance(statement, ir.If):
                for var in statement.results:
                    self._sources[var] = self.sources(*ir.incoming(statement, var))

    def _scan(self, body: ir.Block) -> None:
        for expr in ir.subexpressions(*ir.all_expressions(body)):
            match expr:
                case ir.Read(field=ir.Field.EQUALS):
                    self._compared.append(expr.detail)
                case ir.Call(builtins.GRAD_AS):
                    self.has_proxy = True
                case ir.Call(call, given) if call.is_predicate or call in _LIMITING:
                    constants = (each for each in given if isinstance(each, ir.Const))
                    self._compared += [constant.value for constant in constants]

    def _scan_text(self, subject: OpUnderTest) -> None:
        """Of a composite, with the helpers and the ops that it may reach."""
        named: dict[str, list[ast.stmt]] = {
            name: [s for op in ops for s in syntax.parse(op.body).statements]
            for name, ops in subject.library.overloads.items()
        }
        for text in subject.library.helpers:
            for statement in syntax.parse(text).statements:
                named |= {name: [statement] for name in syntax.bound_names([statement])}
        pending = syntax.parse(subject.op.body).statements
        while pending:
            for node in ast.walk(pending.pop()):
                self.may_not_end |= isinstance(node, ast.While)
                if isinstance(node, ast.Name):
                    self.has_proxy |= node.id == "grad_as"
                    pending += named.pop(node.id, [])
                elif isinstance(node, ast.Compare):
                    found = (n for n in ast.walk(node) if isinstance(n, ast.Constant))
                    self._compared += [constant.value for constant in found]


of = cache(InferredInputs)
