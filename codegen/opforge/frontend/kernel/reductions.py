"""Lowers the reductions of a generator, such as `sum`, `max`, `any` and `argmax`.

A search, `argmax` or `argmin`, is a reduction of several values: the extreme, the rank
of the winner in each loop, and then what each loop's name holds there. A term that a
filter skips has the highest ranks, so it loses every tie. See `ir/reductions.py`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeGuard

from opforge import ir
from opforge.frontend import values
from opforge.frontend.environment import UNRESERVED_SPECIALS
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import sequences, unrolling
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.branches import Branch
from opforge.frontend.scalar.draws import numbered
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import Grid, Literal, LoweringError, Range, Special, Value
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.loops.fuse import share_searches
from opforge.spec.dtypes import DType

# A range with constant bounds and no more iterations than this may be unrolled.
_SHORT = 8

SEARCHES = ("argmax", "argmin")
# How each combines its terms, and what the result is called if the author does not say.
_REDUCTIONS = {
    "sum": (builtins.ADD, "total"),
    "prod": (builtins.MULTIPLY, "product"),
    "max": (builtins.MAX, "largest"),
    "min": (builtins.MIN, "smallest"),
    "any": (builtins.MAX, "any_holds"),
    "all": (builtins.MIN, "all_hold"),
    "argmax": (builtins.MAX, "winner"),
    "argmin": (builtins.MIN, "winner"),
}
_NO_WINNER = ir.identity(ir.WINNER, DType.i64)

_Generator = ast.GeneratorExp | ast.ListComp
_Terms: TypeAlias = tuple[ir.Expr, ...]
"""One term. In a search, the ranks and the values of its `_Place` follow it."""


def is_reduction(
    function: Value, node: ast.Call, frame: Statements
) -> TypeGuard[Special | Builtin]:
    """Outside a kernel, only searches are lowered here."""
    name = function.name if isinstance(function, Special | Builtin) else None
    if name in SEARCHES or not frame.context.tensors:
        return name in SEARCHES
    counts = (1, 2) if name in ("sum", "prod") else (1,)
    has_generator = len(node.args) in counts and isinstance(node.args[0], _Generator)
    if name in ("any", "all") and (node.keywords or not has_generator):
        raise LoweringError(f"expected {name}(condition for ... in ...)")
    return has_generator and name in _REDUCTIONS


def lower(frame: Statements, kind: str, node: ast.Call) -> Value:
    keywords = {word.arg: word.value for word in node.keywords}
    is_extreme = kind in ("max", "min", *SEARCHES)
    if keywords and not (is_extreme and list(keywords) == ["default"]):
        only = "default" if is_extreme else "start"
        raise LoweringError(f"{kind}() takes no keyword but '{only}'")
    combine, name = _REDUCTIONS[kind]
    name = name if keywords else frame.labels.get(node, name)
    match node.args:
        case [ast.GeneratorExp() | ast.ListComp() as generator, *start] if not (
            is_extreme and start
        ):
            pass
        case [sequence] if not isinstance(sequence, ast.Starred):
            found, has_terms = _search_items(frame, combine, name, sequence)
            return _or_default(frame, kind, found, has_terms, keywords.get("default"))
        case _:
            raise LoweringError(f"expected {UNRESERVED_SPECIALS[kind]}")

    def term(inner: Statements) -> ir.Expr:
        if kind in ("any", "all"):  # Unlike Python's, they look at every term.
            return inner.condition(generator.elt)
        value = inner.arithmetic.settle(inner.evaluate(generator.elt))
        counts = not value.type.is_float and kind in ("sum", "prod")
        return ir.cast(value, DType.i64) if counts else value

    earlier = len(frame.builder.statements)
    totals = _Reduction(combine, name, term, generator, kind in SEARCHES).run(frame)
    total = totals[0] if totals else None
    if kind in ("any", "all"):
        return total or ir.constant(kind == "all", DType.bool)
    if kind in ("sum", "prod"):
        first = (frame.arithmetic.term(values.number(frame.evaluate(s))) for s in start)
        parts = [*first, *(totals or ())] or [Literal(int(kind == "prod"))]
        return frame.arithmetic.fold(combine, parts)

    frame.builder.statements[:] = share_searches(frame.builder.statements, earlier)
    with frame.builder.block() as statements:
        anything = _Reduction(builtins.MAX, "has_terms", lambda _: ir.TRUE, generator)
        [has_terms] = anything.run(frame) or [ir.FALSE]
    found = total
    if totals and kind in SEARCHES:
        found = _winner(totals[1:])
        if ir.contains(ir.For | ir.If, *statements):
            statements, has_terms = [], totals[1] < _NO_WINNER
    frame.builder.statements += statements
    return _or_default(frame, kind, found, has_terms, keywords.get("default"))


def _or_default(
    frame: Statements,
    kind: str,
    found: Value,
    has_terms: ir.Expr,
    default: ast.expr | None,
) -> Value:
    if default:
        return frame.choose(has_terms, lambda: found, partial(frame.evaluate, default))
    if found is None:
        raise LoweringError(f"{kind}() of an empty sequence; give it 'default='")
    frame.builder.check(has_terms, f"{kind}() of an empty sequence")
    return found


def _search_items(
    frame: Statements, combine: Builtin, name: str, node: ast.expr
) -> tuple[Value, ir.Expr]:
    """The winner's position in a tuple, and whether there is one."""
    arithmetic, items = frame.arithmetic, sequences.items(frame.evaluate(node))
    if not items:
        return None, ir.FALSE
    dtype = arithmetic.common(list(map(values.number, items)))
    terms = (_comparable(arithmetic.coerce(item, dtype)) for item in items)
    parts = [(term, ir.integer(at)) for at, term in enumerate(terms)]
    return _first_winner(arithmetic, combine, name, parts)[1], ir.TRUE


def _comparable(term: ir.Expr) -> ir.Expr:
    return ir.cast(term, DType.i32) if term.type is DType.bool else term


def _winner(totals: _Terms) -> Value:
    held = totals[len(totals) // 2 :]
    return held if len(held) > 1 else held[0]


def _first_winner(
    arithmetic: Arithmetic, combine: Builtin, name: str, parts: Sequence[_Terms]
) -> _Terms:
    """Combines the parts of an unrolled search."""
    if len(set(map(len, parts))) > 1:
        raise LoweringError(
            "each term of a search must have the same number of indices"
        )
    builder, (terms, *columns) = arithmetic.builder, zip(*parts, strict=True)
    dtype = arithmetic.common(terms)
    terms = tuple(builder.bind(ir.cast(term, dtype), "term") for term in terms)
    varying = [column for column in dict.fromkeys(columns) if len(set(column)) > 1]
    ways = combine, *[ir.WINNER] * len(varying)

    def fold(way: Builtin, *each: ir.Expr) -> ir.Expr:
        return arithmetic.settle(arithmetic.fold(way, each))

    rows = list(zip(terms, *varying, strict=True))
    names = ["term", *[name] * len(varying)]
    best, *winners = ir.combine_values(builder, ways, names, rows, fold)
    found = {c: builder.bind(w, name) for c, w in zip(varying, winners, strict=True)}
    return best, *(found.get(column, column[0]) for column in columns)


class _Place(NamedTuple):
    """Where a search is in each of the loops that it has entered."""

    ranks: _Terms = ()
    """These rise as Python runs the loops."""
    values: _Terms = ()

    def then(self, ranks: Sequence[ir.Expr], held: Sequence[ir.Expr]) -> _Place:
        return _Place((*self.ranks, *ranks), (*self.values, *held))

    def at_item(self, position: int, items: tuple[Value, ...]) -> _Place:
        """Integer constants count as indices, and other items only have a position."""
        rank, leaves = ir.integer(position), values.leaves(items)
        if None not in map(sequences.constant_integer, leaves):
            own = map(sequences.constant_integer, values.leaves(items[position]))
            held = [rank if n == position else ir.integer(n or 0) for n in own]
            return self.then([rank] * len(held), held)
        if all(map(_is_integer, leaves)):
            raise LoweringError(
                "it is unclear whether a search over run-time integers gives the item "
                "or its position; loop over 'range(len(items))' for the position"
            )
        return self.then([rank], [rank])


def _is_integer(value: Value) -> bool:
    if isinstance(value, ir.Expr):
        return value.type.is_int
    if isinstance(value, values.Weak):
        return value.default.is_int
    return sequences.constant_integer(value) is not None


def _is_one_flag(
    loops: Sequence[ir.Range], statements: list[ir.Statement], terms: _Terms
) -> bool:
    """Whether every iteration computes the same bool, which is safe to do with none."""
    block = ir.Block.of(*statements, yields=terms)
    return (
        [term.type for term in terms] == [DType.bool]
        and all(isinstance(each, ir.Let | ir.If) for each in ir.walk(block))
        and {loop.index for loop in loops}.isdisjoint(ir.free_variables(block))
    )


@dataclass(frozen=True)
class _Reduction:
    """Each method returns the combined terms, or None where there can be none."""

    combine: Builtin
    name: str
    term: Callable[[Statements], ir.Expr]
    generator: _Generator
    is_search: bool = False

    def run(self, frame: Statements) -> _Terms | None:
        return self._over(frame, self.generator.generators, _Place())

    def _over(
        self, frame: Statements, clauses: list[ast.comprehension], place: _Place
    ) -> _Terms | None:
        if not clauses and self.is_search:
            return _comparable(self.term(frame)), *place.ranks, *place.values
        if not clauses:
            return (self.term(frame),)
        clause, arithmetic = clauses[0], frame.arithmetic

        def iteration(item: Value, index: Value, inside: _Place) -> _Terms | None:
            inner = frame.child()
            inner.assign(clause.target, item)
            rest = partial(self._over, inner, clauses[1:], inside)
            with frame.builder.draws.iterating(index):
                return self._filtered(inner, clause.ifs, rest)

        def unrolled(items: tuple[Value, ...]) -> _Terms | None:
            found = (
                iteration(*each, place.at_item(at, items) if self.is_search else place)
                for at, each in enumerate(zip(items, numbered(items), strict=True))
            )
            if not (parts := list(filter(None, found))):
                return None
            if self.is_search:
                return _first_winner(arithmetic, self.combine, self.name, parts)
            total = arithmetic.fold(self.combine, [term for (term,) in parts])
            return (frame.builder.bind(arithmetic.settle(total), self.name),)

        def as_loop(over: Grid | Range) -> _Terms | None:
            loops, item = grids.axes_of(arithmetic, clause.target, over)
            inside = place.then([r.index for r in loops], [r.value for r in loops])
            with frame.builder.block() as statements:
                terms = iteration(item, item, inside)
            if terms is None:
                return None
            if terms == (ir.TRUE,) and self.combine is builtins.MAX:
                return (ir.has_iterations(loops),)
            if self.combine is builtins.MAX and _is_one_flag(loops, statements, terms):
                frame.builder.statements += statements
                return (ir.has_iterations(loops) & terms[0],)
            for loop in reversed(loops):
                reduction, terms = self._loop(loop, statements, terms)
                statements = [reduction]
            frame.builder.emit(statements[0])
            return terms

        iterated = frame.evaluate(clause.iter)
        if isinstance(iterated, Grid):
            return as_loop(iterated)
        if frame.context.tensors and unrolling.stays_a_loop(
            iterated, frame, clause.target, self.generator, short=_SHORT
        ):
            return as_loop(iterated)
        return unrolling.unroll(frame, iterated, unrolled, as_loop)

    def _loop(
        self, loop: ir.Range, statements: list[ir.Statement], terms: _Terms
    ) -> tuple[ir.For, _Terms]:
        """A rank that is also the value of its loop's name is carried once."""
        term, *place = terms
        total = ir.Var("extreme" if place else self.name, term.type)
        winners = {each: ir.index(self.name) for each in place}
        body = ir.Block.of(*statements, yields=[term, *winners])
        ways = self.combine, *[ir.WINNER] * len(winners)
        reduction = ir.reduction(loop, body, [total, *winners.values()], *ways)
        return reduction, (total, *(winners[each] for each in place))

    def _filtered(
        self,
        frame: Statements,
        tests: list[ast.expr],
        rest: Callable[[], _Terms | None],
    ) -> _Terms | None:
        if not tests:
            return rest()
        condition = frame.condition(tests[0])
        passed = partial(self._filtered, frame, tests[1:], rest)
        if (decided := ir.known(condition)) is not None:
            return passed() if decided else None
        branch = Branch(frame.arithmetic, condition)
        if not (terms := branch.side(True, passed)):
            return None
        term, *place = terms
        neutral = ir.identity(self.combine, term.type)
        term = branch.result(term, neutral, "term", term.type)
        place = [branch.result(each, _NO_WINNER, "rank", DType.i64) for each in place]
        branch.emit()
        return term, *place
