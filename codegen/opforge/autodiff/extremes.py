"""Restates `max` and `min` of many terms as the sum of one: the first that wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge.autodiff import nests, slopes, tidy
from opforge.autodiff.activity import Holder
from opforge.autodiff.nests import ZERO, Tapes
from opforge.autodiff.twins import Twins
from opforge.lang import builder as build
from opforge.lang import builtins, ir
from opforge.spec.dtypes import DType

_EXTREMES = (builtins.MAX, builtins.MIN)
_NOBODY = build.constant(builtins.identity(builtins.MIN, DType.i64), DType.i64)


def as_sums(work: ir.Block, active: frozenset[Holder], tapes: Tapes) -> ir.Block:
    """Leaves an accumulation as it is if its terms cannot be numbered."""
    statements: list[ir.Statement] = []
    for statement in work.statements:
        statements += _accumulation(statement, active, tapes)

    repeatable = {
        loop.index
        for loop in ir.walk(work)
        if isinstance(loop, ir.For) and loop.combine and _is_repeatable(loop)
    }

    def change(loop: ir.Statement) -> list[ir.Statement]:
        if isinstance(loop, ir.For) and loop.combine in _EXTREMES:
            is_active = loop.carried[0] in active
            return _reduction(loop, loop.index in repeatable) if is_active else [loop]
        return [loop]

    return ir.rewrite(ir.Block(tuple(statements)), change)


def _is_nan(value: ir.Expr) -> ir.Expr:
    return build.call(builtins.FUNCTIONS["isnan"], value)


def _attains(term: ir.Expr, extreme: ir.Expr) -> ir.Expr:
    return build.disjunction([build.call(builtins.EQUAL, term, extreme), _is_nan(term)])


def _is_repeatable(statement: ir.Statement) -> bool:
    """Whether a second run gives the same bits: a schedule may reorder a sum."""
    return not any(
        isinstance(loop, ir.For)
        and loop.combine in (builtins.ADD, builtins.MULTIPLY)
        and loop.carried[0].type.is_float
        for loop in ir.within(statement)
    )


def _reduction(loop: ir.For, is_repeatable: bool) -> list[ir.Statement]:
    (result,), (term,), steps = loop.carried, loop.body.yields, loop.body.statements
    extreme, winning, chosen = (
        ir.Var(name, result.type) for name in (result.name, "winning", "term")
    )
    winner = ir.Var("winner", DType.i64)
    if is_repeatable:
        place = build.select(_attains(term, extreme), loop.index, _NOBODY)
        first = replace(loop, body=ir.Block(steps, (place,)), combine=builtins.MIN)
        search = [
            replace(loop, carried=(extreme,)),
            replace(first, carried=(winner,), initial=(_NOBODY,)),
        ]
    else:
        search = [_scan(loop, extreme, winner)]
    nothing = slopes.zero(result.type)
    wins = build.call(builtins.EQUAL, loop.index, winner)
    branch = ir.If(wins, loop.body, ir.Block((), (nothing,)), (chosen,))
    summed = replace(loop, body=ir.Block((branch,), (chosen,)), combine=builtins.ADD)
    return [
        *search,
        replace(summed, carried=(winning,), initial=(nothing,)),
        ir.Let(result, ir.Call(builtins.GRAD_AS, (extreme, winning))),
    ]


def _scan(loop: ir.For, extreme: ir.Var, winner: ir.Var) -> ir.For:
    (term,) = loop.body.yields
    beats = builtins.GREATER if loop.combine is builtins.MAX else builtins.LESS
    leads = ir.Var("leads", DType.bool)
    better = build.disjunction([build.call(beats, term, extreme), _is_nan(term)])
    test = ir.Let(leads, build.conjunction(build.negation(_is_nan(extreme)), better))
    yields = build.select(leads, term, extreme), build.select(leads, loop.index, winner)
    body = ir.Block((*loop.body.statements, test), yields)
    carried, initial = (extreme, winner), (*loop.initial, loop.start)
    return ir.For(
        loop.index, loop.start, loop.stop, body, carried=carried, initial=initial
    )


def _accumulation(
    statement: ir.Statement, active: frozenset[Holder], tapes: Tapes
) -> Sequence[ir.Statement]:
    """Keeps the points of a stage parallel, if its one store is a `max` or a `min`."""
    stores = [
        (store, nest)
        for store, nest in nests.nested(ir.Block((statement,)))
        if isinstance(store, ir.Store)
    ]
    if len(stores) != 1 or ir.defined(statement) or not _is_repeatable(statement):
        return [statement]
    [(store, nest)] = stores
    root, rank = store.buffer.root, _rank(nest, tapes)
    is_plain = root in active and root not in tidy.loaded(statement)
    if store.combine not in _EXTREMES or not is_plain or rank is None:
        return [statement]
    return _Contest(statement, store, rank).statements()


def _rank(nest: nests.Nest, tapes: Tapes) -> ir.Expr | None:
    """The number of a point, in the order that Python would take them."""
    rank: ir.Expr = ZERO
    for loop in nest:
        if isinstance(loop, ir.Loop) or not (count := tapes.passes(loop)):
            return None
        earlier = build.call(builtins.MULTIPLY, rank, count)
        own = nests.minus(loop.index, loop.start)
        rank = own if rank is ZERO else build.call(builtins.ADD, earlier, own)
    return rank


class _Contest:
    """Finds each cell's extreme, then its first winner, and then adds only that."""

    def __init__(self, stage: ir.Statement, store: ir.Store, rank: ir.Expr) -> None:
        self._stage, self._store, self._rank = stage, store, rank
        self._held = store.buffer.root
        self._declared: list[ir.Statement] = []

    def statements(self) -> list[ir.Statement]:
        store, held, rank = self._store, self._held, self._rank
        cell, term = store.subscripts, store.value
        extremes, some_extremes = self._like("extreme", held.type)
        winners, some_winners = self._like("winner", DType.i64)
        old, extreme = ir.Var("old", held.type), ir.Var("extreme", held.type)
        winner = ir.Var("winner", DType.i64)
        stays = build.constant(-1, DType.i64)

        def each_cell(
            body: Callable[[tuple[ir.Var, ...]], list[ir.Statement]],
        ) -> Sequence[ir.Statement]:
            return nests.everywhere(
                held, lambda at: [ir.Load(old, held, at), *body(at)]
            )

        def put(buffer: ir.Buffer, at: Sequence[ir.Expr], value: ir.Expr) -> ir.Store:
            return ir.Store(buffer, tuple(at), value, span=store.span)

        def kept(at: tuple[ir.Var, ...]) -> list[ir.Statement]:
            wins = _attains(old, extreme)
            return [
                ir.Load(extreme, extremes, at),
                put(winners, at, build.select(wins, stays, _NOBODY)),
                put(held, at, build.select(wins, old, slopes.zero(held.type))),
            ]

        claim = replace(put(some_winners, cell, rank), combine=builtins.MIN)
        has_won = build.call(builtins.EQUAL, winner, rank)
        return [
            *self._declared,
            *each_cell(lambda at: [put(extremes, at, old)]),
            *self._with(replace(store, buffer=some_extremes)),
            *each_cell(kept),
            *self._with(
                ir.Load(extreme, some_extremes, cell),
                _when(_attains(term, extreme), claim),
            ),
            *self._with(
                ir.Load(winner, some_winners, cell),
                _when(has_won, replace(store, combine=builtins.ADD)),
            ),
        ]

    def _like(self, name: str, dtype: DType) -> tuple[ir.Buffer, ir.Buffer]:
        """A temporary, and the corner of it that the store reaches."""
        name, role = f"{self._held.name}_{name}", ir.Role.TEMPORARY
        whole = replace(self._held, name=name, role=role, element=dtype, type=dtype)
        made = Twins()
        made.add(self._held, ir.Declare(whole, whole.shape))
        corner = made[self._store.buffer]
        self._declared += made.declared
        return whole, corner

    def _with(self, *statements: ir.Statement) -> Sequence[ir.Statement]:
        """The stage, with these in place of its store."""
        stage = ir.Block((self._stage,))
        return ir.rewrite(
            stage, lambda s: statements if s is self._store else [s]
        ).statements


def _when(condition: ir.Expr, statement: ir.Statement) -> ir.If:
    return ir.If(condition, ir.Block((statement,)), ir.Block(), ())
