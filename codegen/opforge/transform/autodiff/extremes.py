"""Restates `max` and `min` of many terms as the sum of one: the first that wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from opforge import ir
from opforge.analysis.effects import loaded_buffers
from opforge.analysis.loop_nests import Nest, walk_with_nests
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.index_math import ZERO, subtract
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Holder
from opforge.transform.autodiff.loop_builders import for_each_element
from opforge.transform.autodiff.shadows import Twins
from opforge.transform.autodiff.tape import Tapes

_NOBODY = build.constant(builtins.identity(builtins.MIN, DType.i64), DType.i64)


def as_sums(work: ir.Block, active: frozenset[Holder], tapes: Tapes) -> ir.Block:
    """Leaves an accumulation as it is if its terms cannot be numbered."""
    statements: list[ir.Statement] = []
    for statement in work.statements:
        statements += _accumulation(statement, active, tapes)

    return _reductions(ir.Block(tuple(statements)), active, tapes)


def _reductions(block: ir.Block, active: frozenset[Holder], tapes: Tapes) -> ir.Block:
    def inside(inner: ir.Block) -> ir.Block:
        return _reductions(inner, active, tapes)

    statements: list[ir.Statement] = []
    for loop in block.statements:
        match loop:
            case ir.For(carried=(result,), combine=combine) if (
                combine in builtins.EXTREMES and result in active
            ):
                nest = _window(loop, tapes)
                is_scanned = len(nest) > 1 or not _is_repeatable(loop)
                statements += _reduction(nest, inside(nest[-1].body), is_scanned)
            case _:
                statements.append(ir.map_blocks(loop, inside))
    return ir.Block(tuple(statements), block.yields)


def _window(loop: ir.For, tapes: Tapes) -> list[ir.For]:
    """A reduction, with its further `for` clauses if none runs over a whole axis.

    Those are few terms, so one pass in order is quicker than several side by side.
    """
    match loop.body.statements[-1:]:
        case [ir.For(carried=loop.body.yields, combine=loop.combine) as inner] if not (
            tapes.is_over_axis(loop) or tapes.is_over_axis(inner)
        ):
            return [loop, *_window(inner, tapes)]
    return [loop]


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


def _reduction(
    nest: Sequence[ir.For], body: ir.Block, is_scanned: bool
) -> list[ir.Statement]:
    """`body` is that of the innermost loop."""
    (result,), (term,), loop = nest[0].carried, body.yields, nest[0]
    extreme, winning, chosen = (
        ir.Var(name, result.type) for name in (result.name, "winning", "term")
    )
    winners = tuple(ir.Var("winner", DType.i64) for _ in nest)
    if is_scanned:
        firsts = (*loop.initial, *(_NOBODY for _ in nest))
        search = [_scan(nest, 0, body, (extreme, *winners), firsts)]
    else:
        place = build.select(_attains(term, extreme), loop.index, _NOBODY)
        first = replace(loop, body=replace(body, yields=(place,)), combine=builtins.MIN)
        search = [
            replace(loop, body=body, carried=(extreme,)),
            replace(first, carried=winners, initial=(_NOBODY,)),
        ]
    pairs = zip(nest, winners, strict=True)
    wins = (build.call(builtins.EQUAL, each.index, winner) for each, winner in pairs)
    nothing = ir.Block((), (rules.zero(result.type),))
    branch = ir.If(reduce(build.conjunction, wins), body, nothing, (chosen,))
    return [
        *search,
        _summed(nest, ir.Block((branch,), (chosen,)), winning),
        ir.Let(result, ir.Call(builtins.GRAD_AS, (extreme, winning))),
    ]


def _summed(nest: Sequence[ir.For], body: ir.Block, total: ir.Var) -> ir.For:
    loop, *inner = nest
    if inner:
        part = ir.Var(total.name, total.type)
        summed = _summed(inner, body, part)
        body = ir.Block((*loop.body.statements[:-1], summed), (part,))
    loop = replace(loop, body=body, combine=builtins.ADD)
    return replace(loop, carried=(total,), initial=(rules.zero(total.type),))


def _scan(
    nest: Sequence[ir.For],
    depth: int,
    body: ir.Block,
    carried: tuple[ir.Var, ...],
    initial: tuple[ir.Expr, ...],
) -> ir.For:
    """Carries the extreme so far, and then its index in each loop."""
    loop = nest[depth]
    if nest[depth + 1 :]:
        own = tuple(ir.Var(var.name, var.type) for var in carried)
        inner = _scan(nest, depth + 1, body, own, carried)
        body = ir.Block((*loop.body.statements[:-1], inner), own)
    else:
        (term,), (extreme, winner, *_) = body.yields, carried
        beats = builtins.GREATER if loop.combine is builtins.MAX else builtins.LESS
        better = build.disjunction([build.call(beats, term, extreme), _is_nan(term)])
        overtakes = build.conjunction(build.negation(_is_nan(extreme)), better)
        is_first = build.call(builtins.EQUAL, winner, _NOBODY)
        test = ir.Let(
            ir.Var("leads", DType.bool), build.disjunction([is_first, overtakes])
        )
        pairs = zip((term, *(each.index for each in nest)), carried, strict=True)
        yields = tuple(build.select(test.var, new, old) for new, old in pairs)
        body = ir.Block((*body.statements, test), yields)
    return ir.For(
        loop.index, loop.start, loop.stop, body, carried=carried, initial=initial
    )


def _accumulation(
    statement: ir.Statement, active: frozenset[Holder], tapes: Tapes
) -> Sequence[ir.Statement]:
    """Keeps the points of a stage parallel, if its one store is a `max` or a `min`."""
    stores = [
        (store, nest)
        for store, nest in walk_with_nests(ir.Block((statement,)))
        if isinstance(store, ir.Store)
    ]
    if len(stores) != 1 or ir.defined(statement) or not _is_repeatable(statement):
        return [statement]
    [(store, nest)] = stores
    root, rank = store.buffer.root, _rank(nest, tapes)
    is_plain = root in active and root not in loaded_buffers(statement)
    if store.combine not in builtins.EXTREMES or not is_plain or rank is None:
        return [statement]
    return _Contest(statement, store, rank).statements()


def _rank(nest: Nest, tapes: Tapes) -> ir.Expr | None:
    """The number of a point, in the order that Python would take them."""
    rank: ir.Expr = ZERO
    for loop in nest:
        if isinstance(loop, ir.Loop) or not (count := tapes.passes(loop)):
            return None
        earlier = build.call(builtins.MULTIPLY, rank, count)
        own = subtract(loop.index, loop.start)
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
            return for_each_element(
                held, lambda at: [ir.Load(old, held, at), *body(at)]
            )

        def put(buffer: ir.Buffer, at: Sequence[ir.Expr], value: ir.Expr) -> ir.Store:
            return ir.Store(buffer, tuple(at), value, span=store.span)

        def kept(at: tuple[ir.Var, ...]) -> list[ir.Statement]:
            wins = _attains(old, extreme)
            return [
                ir.Load(extreme, extremes, at),
                put(winners, at, build.select(wins, stays, _NOBODY)),
                put(held, at, build.select(wins, old, rules.zero(held.type))),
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
