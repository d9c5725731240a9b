"""Rewrites `max` and `min` of many terms as a sum, whose derivative is known.

The whole derivative goes to the first term that attains the extreme:

    peak, winner = the largest x[i] for i in grid(N), and its first i
    result = grad_as(peak, sum(x[i] for i in grid(N) if i == winner))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers
from opforge.analysis.loop_nests import Nest, walk_with_nests
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Location
from opforge.transform.autodiff.loop_builders import for_each_element
from opforge.transform.autodiff.shadows import Shadows
from opforge.transform.autodiff.tape import Tapes

_NO_INDEX = ir.constant(builtins.identity(builtins.MIN, DType.i64), DType.i64)


def lower_to_sums(
    work: ir.Block, active: frozenset[Location], tapes: Tapes
) -> ir.Block:
    """Leaves an accumulation as it is if the host cannot number its iterations."""
    statements: list[ir.Statement] = []
    for statement in work.statements:
        statements += _lower_accumulation(statement, active, tapes)

    return _lower_reductions(ir.Block(tuple(statements)), active, tapes)


def _lower_reductions(
    block: ir.Block, active: frozenset[Location], tapes: Tapes
) -> ir.Block:
    def inside(inner: ir.Block) -> ir.Block:
        return _lower_reductions(inner, active, tapes)

    statements: list[ir.Statement] = []
    for loop in block.statements:
        match loop:
            case ir.For(carried=(result,), combine=(combine,)) if (
                combine in builtins.EXTREMES and result in active
            ):
                nest = _window_nest(loop, tapes)
                statements += _lower_reduction(nest, inside(nest[-1].body))
            case _:
                statements.append(ir.map_blocks(loop, inside))
    return ir.Block(tuple(statements), block.yields)


def _window_nest(loop: ir.For, tapes: Tapes) -> list[ir.For]:
    """A reduction, with its further `for` clauses if none runs over a whole axis.

    Those have few terms, so one search is faster than one for each clause.
    """
    match loop.body.statements[-1:]:
        case [ir.For(carried=loop.body.yields, combine=loop.combine) as inner] if not (
            tapes.is_over_axis(loop) or tapes.is_over_axis(inner)
        ):
            return [loop, *_window_nest(inner, tapes)]
    return [loop]


def _is_reproducible(statement: ir.Statement) -> bool:
    """Whether a second run gives the same bits: a schedule may reorder a sum."""
    return not any(
        isinstance(loop, ir.For)
        and loop.combine in [(builtins.ADD,), (builtins.MULTIPLY,)]
        and loop.carried[0].type.is_float
        for loop in ir.within(statement)
    )


def _lower_reduction(nest: Sequence[ir.For], body: ir.Block) -> list[ir.Statement]:
    """`body` is that of the innermost loop."""
    (result,), indices = nest[0].carried, [loop.index for loop in nest]
    extreme, winners = replace(result), [ir.index(f"winning_{i.name}") for i in indices]
    placed = replace(body, yields=(*body.yields, *indices))
    ways = *nest[0].combine, *[ir.WINNER] * len(nest)
    winning, chosen = (ir.Var(name, result.type) for name in ("winning", "term"))
    wins = ir.every(map(ir.equal, indices, winners))
    branch = ir.If(wins, body, ir.Block((), (rules.zero(result.type),)), (chosen,))
    return [
        _reduce_over(nest, placed, [extreme, *winners], *ways),
        _reduce_over(nest, ir.Block((branch,), (chosen,)), [winning], builtins.ADD),
        ir.Let(result, ir.Call(builtins.GRAD_AS, (extreme, winning))),
    ]


def _reduce_over(
    nest: Sequence[ir.For], terms: ir.Block, totals: list[ir.Var], *ways: Builtin
) -> ir.For:
    loop, *inner = nest
    if inner:
        part = _reduce_over(inner, terms, [replace(var) for var in totals], *ways)
        terms = ir.Block((*loop.body.statements[:-1], part), part.carried)
    return ir.reduction(loop.range, terms, totals, *ways)


def _lower_accumulation(
    statement: ir.Statement, active: frozenset[Location], tapes: Tapes
) -> Sequence[ir.Statement]:
    """Keeps a loop nest parallel, if its only store accumulates a `max` or a `min`."""
    stores = [
        (store, nest)
        for store, nest in walk_with_nests(ir.Block((statement,)))
        if isinstance(store, ir.Store)
    ]
    if len(stores) != 1 or ir.defined(statement) or not _is_reproducible(statement):
        return [statement]
    [(store, nest)] = stores
    root, rank = store.buffer.root, _linear_index(nest, tapes)
    is_plain = root in active and root not in loaded_buffers(statement)
    if store.combine not in builtins.EXTREMES or not is_plain or rank is None:
        return [statement]
    return _ScatteredExtreme(statement, store, rank).statements()


def _linear_index(nest: Nest, tapes: Tapes) -> ir.Expr | None:
    """The number of an iteration, in the order that Python would run them."""
    rank: ir.Expr = ir.ZERO
    for loop in nest:
        if isinstance(loop, ir.Loop) or not (count := tapes.trip_count(loop)):
            return None
        earlier = ir.call(builtins.MULTIPLY, rank, count)
        own = loop.index - loop.start
        rank = own if rank is ir.ZERO else ir.call(builtins.ADD, earlier, own)
    return rank


class _ScatteredExtreme:
    """Finds each element's extreme, then its first winner, and adds only that term."""

    def __init__(self, stage: ir.Statement, store: ir.Store, rank: ir.Expr) -> None:
        self._stage, self._store, self._linear_index = stage, store, rank
        self._target = store.buffer.root
        self._declared: list[ir.Statement] = []

    def statements(self) -> list[ir.Statement]:
        store, target, rank = self._store, self._target, self._linear_index
        subscripts, term = store.subscripts, store.value
        extremes, some_extremes = self._temporary("extreme", target.type)
        winners, some_winners = self._temporary("winner", DType.i64)
        old, extreme = ir.Var("old", target.type), ir.Var("extreme", target.type)
        winner = ir.index("winner")
        stays = ir.constant(-1, DType.i64)

        def each_element(
            body: Callable[[tuple[ir.Var, ...]], list[ir.Statement]],
        ) -> Sequence[ir.Statement]:
            return for_each_element(
                target, lambda at: [ir.Load(old, target, at), *body(at)]
            )

        def put(buffer: ir.Buffer, at: Sequence[ir.Expr], value: ir.Expr) -> ir.Store:
            return ir.Store(buffer, tuple(at), value, span=store.span)

        def kept(at: tuple[ir.Var, ...]) -> list[ir.Statement]:
            wins = ir.attains(old, extreme)
            return [
                ir.Load(extreme, extremes, at),
                put(winners, at, ir.select(wins, stays, _NO_INDEX)),
                put(target, at, ir.select(wins, old, rules.zero(target.type))),
            ]

        claim = replace(put(some_winners, subscripts, rank), combine=builtins.MIN)
        has_won = ir.call(builtins.EQUAL, winner, rank)
        return [
            *self._declared,
            *each_element(lambda at: [put(extremes, at, old)]),
            *self._replace_store(replace(store, buffer=some_extremes)),
            *each_element(kept),
            *self._replace_store(
                ir.Load(extreme, some_extremes, subscripts),
                _when(ir.attains(term, extreme), claim),
            ),
            *self._replace_store(
                ir.Load(winner, some_winners, subscripts),
                _when(has_won, replace(store, combine=builtins.ADD)),
            ),
        ]

    def _temporary(self, name: str, dtype: DType) -> tuple[ir.Buffer, ir.Buffer]:
        """A buffer like the target, and the subview of it that the store reaches."""
        name, role = f"{self._target.name}_{name}", ir.Role.TEMPORARY
        whole = replace(self._target, name=name, role=role, element=dtype, type=dtype)
        made = Shadows()
        made.add(self._target, ir.Declare(whole, whole.shape))
        subview = made[self._store.buffer]
        self._declared += made.declared
        return whole, subview

    def _replace_store(self, *statements: ir.Statement) -> Sequence[ir.Statement]:
        """The stage, with these in place of its store."""
        stage = ir.Block((self._stage,))
        return ir.rewrite(
            stage, lambda s: statements if s is self._store else [s]
        ).statements


def _when(condition: ir.Expr, statement: ir.Statement) -> ir.If:
    return ir.If(condition, ir.Block((statement,)), ir.Block(), ())
