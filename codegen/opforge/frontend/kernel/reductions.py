"""Lowers `sum`, `prod`, `max` and `min` over a generator, in a shaped kernel."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from opforge import ir
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import (
    Grid,
    Literal,
    LoweringError,
    Range,
    Special,
    Value,
    number,
)
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.dtypes import DType

# A range with constant bounds and no more iterations than this is unrolled.
_MAX_UNROLLED = 8

_COMBINES = {"sum": builtins.ADD, "prod": builtins.MULTIPLY}
_TRUTHS = {"any": builtins.MAX, "all": builtins.MIN}


def combiner_of(function: Value, node: ast.Call) -> Builtin | None:
    """How the terms are combined, if the call is a reduction."""
    match function, node.args:
        case Special(name), [ast.GeneratorExp() | ast.ListComp()]:
            return _COMBINES.get(name)
        case Builtin(), [ast.GeneratorExp() | ast.ListComp()] if (
            function in builtins.EXTREMES
        ):
            return function
    return None


def lower_any_or_all(frame: Statements, name: str, node: ast.Call) -> ir.Expr:
    """`any` or `all`. Unlike Python's, they look at every term."""
    match node.args, node.keywords:
        case [ast.GeneratorExp() | ast.ListComp() as generator], []:
            reduction = _Reduction(
                _TRUTHS[name], lambda inner: inner.condition(generator.elt), generator
            )
            total = reduction.over(frame, generator.generators)
            return total or build.constant(name == "all", DType.bool)
    raise LoweringError(f"expected {name}(condition for ... in ...)")


def lower(frame: Statements, combine: Builtin, node: ast.Call) -> Value:
    generator = node.args[0]
    assert isinstance(generator, ast.GeneratorExp | ast.ListComp)
    keywords = {word.arg: word.value for word in node.keywords}
    if keywords and (list(keywords) != ["default"] or combine not in builtins.EXTREMES):
        raise LoweringError("only max() and min() take a keyword, and it is 'default'")

    def term(inner: Statements) -> ir.Expr:
        value = inner.arithmetic.settle(number(inner.evaluate(generator.elt)))
        counts = not value.type.is_float and combine not in builtins.EXTREMES
        return build.cast(value, DType.i64) if counts else value

    clauses = generator.generators
    total = _Reduction(combine, term, generator).over(frame, clauses)
    if combine not in builtins.EXTREMES:
        return total or Literal(int(builtins.identity(combine, DType.i64)))

    found = _Reduction(builtins.MAX, lambda _: ir.TRUE, generator).over(frame, clauses)
    if keywords:
        default = keywords["default"]
        return frame.choose(
            found or ir.FALSE, lambda: total, lambda: frame.evaluate(default)
        )
    message = f"{combine.name}() of an empty sequence"
    if not found:
        raise LoweringError(f"{message}; give it 'default='")
    frame.builder.check(found, message)
    return total


@dataclass(frozen=True)
class _Reduction:
    """Each method returns the combined terms, or None where there can be none."""

    combine: Builtin
    term: Callable[[Statements], ir.Expr]
    generator: ast.expr

    def over(
        self, frame: Statements, clauses: list[ast.comprehension]
    ) -> ir.Expr | None:
        if not clauses:
            return self.term(frame)
        clause, iterated = clauses[0], frame.evaluate(clauses[0].iter)

        def iteration(item: Value) -> ir.Expr | None:
            inner = frame.child()
            inner.assign(clause.target, item)
            return self._filtered(inner, clause.ifs, clauses[1:])

        fixed = sequences.constant_range(iterated)
        unrolls = fixed is not None and (
            not fixed[_MAX_UNROLLED:]
            or grids.indexes_a_tuple(frame, clause.target, [self.generator])
        )
        if unrolls or not isinstance(iterated, Grid | Range):
            terms = list(filter(None, map(iteration, sequences.items(iterated))))
            return self._unrolled(frame, terms) if terms else None

        loops, item = grids.axes_of(frame, clause.target, iterated)
        with frame.builder.block() as statements:
            total = iteration(item)
        if total is None:
            return None
        if total is ir.TRUE and self.combine is builtins.MAX:
            runs = (build.call(builtins.LESS, loop.start, loop.stop) for loop in loops)
            return reduce(build.conjunction, runs)
        for loop in reversed(loops):
            body = ir.Block(tuple(statements), (total,))
            total = ir.Var(self._name(), total.type)
            summed = ir.For(loop.index, loop.start, loop.stop, body, ir.Order.ANY)
            first = self._identity(total.type)
            statements = [
                replace(
                    summed, carried=(total,), initial=(first,), combine=self.combine
                )
            ]
        frame.builder.emit(statements[0])
        return total

    def _unrolled(self, frame: Statements, terms: list[ir.Expr]) -> ir.Expr:
        arithmetic = frame.arithmetic
        step = builtins.reduction_step(self.combine, arithmetic.common(terms))
        total = reduce(
            lambda a, b: arithmetic.settle(arithmetic.apply(step, a, b)), terms
        )
        return frame.builder.bind(total, self._name())

    def _filtered(
        self, frame: Statements, tests: list[ast.expr], rest: list[ast.comprehension]
    ) -> ir.Expr | None:
        if not tests:
            return self.over(frame, rest)
        condition = frame.condition(tests[0])
        if (decided := build.known(condition)) is not None:
            return self._filtered(frame, tests[1:], rest) if decided else None
        with frame.builder.side(condition, True) as statements:
            value = self._filtered(frame, tests[1:], rest)
        if value is None:
            return None
        result = ir.Var("term", value.type)
        taken = ir.Block(tuple(statements), (value,))
        skipped = ir.Block((), (self._identity(value.type),))
        frame.builder.emit(ir.If(condition, taken, skipped, (result,)))
        return result

    def _identity(self, dtype: DType) -> ir.Expr:
        return build.constant(builtins.identity(self.combine, dtype), dtype)

    def _name(self) -> str:
        names = {"+": "total", "*": "product", "max": "largest", "min": "smallest"}
        return names[self.combine.name]
