"""Lets a variant with i32 indices use the program of the one with i64 indices.

That is right when the former only widens what it loads, and then does as the latter
does. It halves the work of planning, and the code that is written.
"""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace

from opforge import ir
from opforge.ir.programs import Program, ShapedKernel, ShapedVariant
from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType

_NODES = (ir.Var.__module__, ir.Let.__module__)


def share_programs(kernel: ShapedKernel) -> ShapedKernel:
    by_case = {(v.choices, *v.types.values()): v for v in kernel.variants}
    verdicts: dict[tuple[Program, Program], bool] = {}

    def widened(variant: ShapedVariant) -> ShapedVariant:
        for name in (n for n, dtype in variant.types.items() if dtype is DType.i32):
            types = {**variant.types, name: DType.i64}
            if wide := by_case.get((variant.choices, *types.values())):
                pair = variant.program, wide.program
                if pair not in verdicts:
                    verdicts[pair] = _Comparison(name).same(*(p.body for p in pair))
                if verdicts[pair]:
                    return replace(variant, program=wide.program)
        return variant

    return replace(kernel, variants=tuple(map(widened, kernel.variants)))


class _Comparison:
    """Of narrow code with wide code, up to the names of variables."""

    def __init__(self, variable: str) -> None:
        self._variable = variable
        self._twins: dict[object, object] = {}
        self._loaded: dict[object, ir.Var] = {}
        """Narrow values. Only their casts have twins."""

    def same(self, a: object, b: object) -> bool:
        match a, b:
            case ir.Cast(operand, DType.i64), _ if operand in self._loaded:
                return self._loaded[operand] is b
            case ir.Var(), _:
                is_alike = isinstance(b, ir.Var) and a.type is b.type
                return is_alike and self._twins.setdefault(a, b) is b
            case ir.Buffer(), ir.Buffer() if a in self._twins:
                return self._twins[a] is b
            case ir.Buffer(), ir.Buffer():
                self._twins[a] = b
                if a.element == self._variable and a.is_read_only:
                    a = replace(a, type=DType.i64)
            case ir.Load(), ir.Load() if a.buffer.element == self._variable:
                self._loaded[a.var] = b.var
                a = replace(a, var=b.var)
            case ir.Check(), ir.Check():
                a = replace(a, values=tuple(map(self._shown, a.values)))
            case ir.Block(), ir.Block():
                return self._same_blocks(a, b)
            case tuple(), tuple():
                return len(a) == len(b) and all(map(self.same, a, b))
        if a is b or type(a) is not type(b) or isinstance(a, Span):
            return a == b
        if not is_dataclass(a) or type(a).__module__ not in _NODES:
            return a == b
        return all(self.same(getattr(a, f.name), getattr(b, f.name)) for f in fields(a))

    def _shown(self, value: ir.Expr) -> ir.Expr:
        """A message reads the same at either width."""
        return ir.Cast(value, DType.i64) if value in self._loaded else value

    def _same_blocks(self, a: ir.Block, b: ir.Block) -> bool:
        others = iter(b.statements)
        for statement in a.statements:
            match statement:
                case ir.Let(var, ir.Cast(narrow, DType.i64)) if narrow in self._loaded:
                    self._twins[var] = self._loaded[narrow]
                case _ if not self.same(statement, next(others, None)):
                    return False
        return next(others, None) is None and self.same(a.yields, b.yields)
