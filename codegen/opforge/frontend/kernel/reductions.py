"""Lowers `sum`, `prod`, `max`, `min`, `any` and `all` over a generator, in a kernel."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

from opforge import ir
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import unrolling
from opforge.frontend.scalar.branches import Branch
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import Grid, Literal, LoweringError, Range, Special, Value
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.dtypes import DType

# A range with constant bounds and no more iterations than this may be unrolled.
_SHORT = 8

# How each combines its terms, and what the result is called if the author does not say.
_REDUCTIONS = {
    "sum": (builtins.ADD, "total"),
    "prod": (builtins.MULTIPLY, "product"),
    "max": (builtins.MAX, "largest"),
    "min": (builtins.MIN, "smallest"),
    "any": (builtins.MAX, "any_holds"),
    "all": (builtins.MIN, "all_hold"),
}
_Generator = ast.GeneratorExp | ast.ListComp


def is_reduction(function: Value, node: ast.Call) -> TypeGuard[Special | Builtin]:
    name = function.name if isinstance(function, Special | Builtin) else None
    has_generator = len(node.args) == 1 and isinstance(node.args[0], _Generator)
    if name in ("any", "all") and (node.keywords or not has_generator):
        raise LoweringError(f"expected {name}(condition for ... in ...)")
    return has_generator and name in _REDUCTIONS


def lower(frame: Statements, kind: str, node: ast.Call) -> Value:
    generator = node.args[0]
    assert isinstance(generator, _Generator)
    keywords = {word.arg: word.value for word in node.keywords}
    if keywords and (list(keywords) != ["default"] or kind not in ("max", "min")):
        raise LoweringError("only max() and min() take a keyword, and it is 'default'")

    def term(inner: Statements) -> ir.Expr:
        if kind in ("any", "all"):  # Unlike Python's, they look at every term.
            return inner.condition(generator.elt)
        value = inner.arithmetic.settle(inner.evaluate(generator.elt))
        counts = not value.type.is_float and kind in ("sum", "prod")
        return ir.cast(value, DType.i64) if counts else value

    clauses, (combine, name) = generator.generators, _REDUCTIONS[kind]
    name = name if keywords else frame.labels.get(node, name)
    total = _Reduction(combine, name, term, generator).over(frame, clauses)
    if kind in ("any", "all"):
        return total or ir.constant(kind == "all", DType.bool)
    if kind in ("sum", "prod"):
        return total or Literal(int(kind == "prod"))

    search = _Reduction(builtins.MAX, "has_terms", lambda _: ir.TRUE, generator)
    has_terms = search.over(frame, clauses)
    if keywords:
        default = partial(frame.evaluate, keywords["default"])
        return frame.choose(has_terms or ir.FALSE, lambda: total, default)
    if not has_terms:
        raise LoweringError(f"{kind}() of an empty sequence; give it 'default='")
    frame.builder.check(has_terms, f"{kind}() of an empty sequence")
    return total


@dataclass(frozen=True)
class _Reduction:
    """Each method returns the combined terms, or None where there can be none."""

    combine: Builtin
    name: str
    term: Callable[[Statements], ir.Expr]
    generator: ast.expr

    def over(
        self, frame: Statements, clauses: list[ast.comprehension]
    ) -> ir.Expr | None:
        if not clauses:
            return self.term(frame)
        clause, arithmetic = clauses[0], frame.arithmetic

        def iteration(item: Value) -> ir.Expr | None:
            inner = frame.child()
            inner.assign(clause.target, item)
            return self._filtered(inner, clause.ifs, clauses[1:])

        def unrolled(items: tuple[Value, ...]) -> ir.Expr | None:
            if not (terms := list(filter(None, map(iteration, items)))):
                return None
            total = arithmetic.settle(arithmetic.fold(self.combine, terms))
            return frame.builder.bind(total, self.name)

        def as_loop(over: Grid | Range) -> ir.Expr | None:
            loops, item = grids.axes_of(arithmetic, clause.target, over)
            with frame.builder.block() as statements:
                total = iteration(item)
            if total is None:
                return None
            if total is ir.TRUE and self.combine is builtins.MAX:
                return ir.has_iterations(loops)
            for loop in reversed(loops):
                terms = ir.Block.of(*statements, yields=[total])
                total = ir.Var(self.name, total.type)
                statements = [ir.reduction(loop, terms, [total], self.combine)]
            frame.builder.emit(statements[0])
            return total

        iterated = frame.evaluate(clause.iter)
        if isinstance(iterated, Grid) or unrolling.stays_a_loop(
            iterated, frame, clause.target, self.generator, short=_SHORT
        ):
            return as_loop(iterated)
        return unrolling.unroll(frame, iterated, unrolled, as_loop)

    def _filtered(
        self, frame: Statements, tests: list[ast.expr], rest: list[ast.comprehension]
    ) -> ir.Expr | None:
        if not tests:
            return self.over(frame, rest)
        condition = frame.condition(tests[0])
        passed = partial(self._filtered, frame, tests[1:], rest)
        if (decided := ir.known(condition)) is not None:
            return passed() if decided else None
        branch = Branch(frame.arithmetic, condition)
        if term := branch.side(True, passed):
            neutral = ir.identity(self.combine, term.type)
            term = branch.result(term, neutral, "term", term.type)
            branch.emit()
        return term
