"""Gives the derivative of a search to its winning term, which is computed once more.

    peak = max(x[i] for i in grid(N))     found, winner = the largest x[i], and its i
                                          peak = grad_as(found, x[winner])

The search itself then has no derivative, and a backward that is given the winner does
not run it. `selections.py` finds the winners of the loops that search by hand.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import Step, accesses, loaded_buffers, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.opt.cse import rename_definitions
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active
from opforge.transform.autodiff.selections import Search, Term, trace_selections

_NO_WINNER = ir.identity(ir.WINNER, DType.i64)
_WAYS = {builtins.reduction_step(w, DType.f32): w for w in (builtins.MAX, builtins.MIN)}
"""By the step of an unrolled extreme."""


@dataclass(frozen=True)
class Searches:
    loops: dict[ir.Var, ir.For] = field(default_factory=dict)
    """By its index, each loop as it is once it also gives its winners."""
    windows: dict[ir.Var, ir.Range] = field(default_factory=dict)
    """For each winner in a sliding window, the loop that it is an index of."""


def replay_winners(body: ir.Block, active: Active, found: Searches) -> ir.Block:
    """Adds the searches to `found`."""
    return _Replays(body, active).block(body, found)


class _Replays:
    def __init__(self, body: ir.Block, active: Active) -> None:
        self._active, self._flow = active, Dataflow(*body.statements)

    def block(self, block: ir.Block, found: Searches) -> ir.Block:
        pending: list[ir.Statement] = []
        for each in block.statements:
            if isinstance(each, ir.Let) and each.var in self._active:
                each = ir.Let(each.var, _without_skipped(pending, each.value))
            pending.append(each)
        restated = (new for each in pending for new in self._statement(each, found))
        return ir.Block.of(*restated, yields=block.yields)

    def _statement(self, old: ir.Statement, found: Searches) -> list[ir.Statement]:
        if isinstance(old, ir.For) and not self._active.isdisjoint(old.carried):
            trace = _trace_extreme if old.combine else trace_selections
            search = trace(old, self._active)
            if search and (replays := self._replays(search)):
                found.loops[old.index] = loop = search.loop
                every = (term for terms in search.terms.values() for term in terms)
                for term in filter(self._is_window, every):
                    found.windows.update((term.winners[r.index], r) for r in term.loops)
                if not loop.combine:  # It may carry more than what it selects.
                    loop = replace(loop, body=self.block(loop.body, Searches()))
                renamed = rename_definitions(loop, set(search.terms))
                own = dict(zip(loop.carried, ir.defined(renamed), strict=True))
                return [renamed, *(s for v in replays for s in replays[v](own[v]))]
        return [ir.map_blocks(old, lambda inner: self.block(inner, found))]

    def _replays(
        self, search: Search
    ) -> dict[ir.Var, partial[Iterator[ir.Statement]]] | None:
        """None if some term needs what the loop carries or overwrites."""
        inner, written = ir.definitions(search.loop), stored_buffers(search.loop)
        found = {}
        for var, terms in search.terms.items():
            blocks = [self._replay(term) for term in terms]
            for block, term in zip(blocks, terms, strict=True):
                given = {*term.winners.values(), *ir.variables(term.wins)}
                needs = set(ir.free_variables(block)) - given
                is_stale = written & loaded_buffers(*block.statements)
                if is_stale or not needs.isdisjoint(inner):
                    return None
            found[var] = partial(self._restate, var, blocks)
        return found

    def _restate(
        self, var: ir.Var, replays: list[ir.Block], found: ir.Var
    ) -> Iterator[ir.Statement]:
        copies = [clone(self.block(block, Searches())) for block in replays]
        yield from (each for copy in copies for each in copy.statements)
        winning = rules.add_up([copy.yields[0] for copy in copies])
        yield ir.Let(var, ir.Call(builtins.GRAD_AS, (found, winning)))

    def _replay(self, term: Term) -> ir.Block:
        """Yields the term if it has won, and otherwise zero."""
        block = ir.Block.of(*term.statements, yields=[term.value])
        is_window = self._is_window(term)
        for step in reversed(term.path):
            outer = step.statement
            if isinstance(outer, ir.If):
                taken = ~outer.condition if step.side else outer.condition
                # It is known to hold. It stays if it may show loads to be in range.
                if self._is_static(taken):
                    block = rules.or_zeros(taken, block, "term")
            elif isinstance(outer, ir.For):
                block = _at(outer.range, term.winners[outer.index], block, is_window)
            block = replace(block, statements=step.before + block.statements)
        if not ir.known(term.wins):
            block = rules.or_zeros(term.wins, block, "term")
        values = ir.without(ir.Store | ir.Check, *block.statements)
        return eliminate_dead_code(replace(block, statements=values))

    def _is_static(self, condition: ir.Expr) -> bool:
        """Whether it follows from indices and integers that are loaded."""
        flow = self._flow
        return all(
            not var.type.is_float and isinstance(flow.definitions[var], ir.Load)
            for var in flow.sources(condition) - flow.ranges.keys()
        )

    def _is_window(self, term: Term) -> bool:
        """Whether the loops walk a stretch of an axis that other indices move."""
        flow, own, loops = self._flow, term.winners.keys(), term.loops
        bounds = [end for loop in loops for end in (loop.start, loop.stop)]
        if not loops or flow.is_data(*bounds):
            return False
        subscripts = (s for a in accesses(term.path[0].statement) for s in a.subscripts)
        moved = (flow.sources(s, *bounds) for s in subscripts if not flow.is_data(s))
        return any(indices & own and indices - own for indices in moved)


def _at(loop: ir.Range, winner: ir.Var, term: ir.Block, is_window: bool) -> ir.Block:
    """One iteration of a loop.

    A window keeps its loop, so that a GPU can invert the subscripts and have each
    element ask the windows that cover it. Otherwise `loops/pin.py` removes the loop.
    """
    if is_window:
        chosen = rules.or_zeros(ir.equal(loop.index, winner), term, "term")
        total = ir.Var("winning", term.yields[0].type)
        summed = ir.reduction(loop, chosen, [total], builtins.ADD)
        return ir.Block.of(summed, yields=[total])
    pinned = ir.substitute(term, {loop.index: winner})
    return rules.or_zeros(ir.in_range(winner, loop.start, loop.stop), pinned, "winning")


def _trace_extreme(loop: ir.For, active: Active) -> Search | None:
    if not _is_extreme(loop):
        return None
    statements: list[ir.Statement] = [loop]
    ranks, term = _rank(statements, loop.carried[0], loop.combine[0])
    [search] = ir.find(ir.For, *statements)[:1]
    winners = (rank for rank in ranks if isinstance(rank, ir.Var))
    term = replace(term, winners=dict(zip(term.winners, winners, strict=True)))
    return Search(search, {loop.carried[0]: [term]})


def _is_extreme(loop: ir.For) -> bool:
    match loop.combine:
        case [builtins.MAX | builtins.MIN, *others]:
            return set(others) <= {ir.WINNER} and not stored_buffers(loop)
    return False


def _rank(
    statements: list[ir.Statement], value: ir.Expr, way: Builtin, *indices: ir.Var
) -> tuple[Sequence[ir.Expr], Term]:
    """The indices at which a search met a value, and where it was computed.

    The loops and filters in `statements` that give the value now give those too. A term
    that is skipped has the highest indices, so that it loses every tie.
    """
    at = _place_of(value, statements)
    match source := None if at is None else statements[at]:
        case ir.For(body=body) if _is_extreme(source) and source.combine[0] is way:
            indices += (source.index,)
        case ir.If(then=body) if _is_filter(source, value, way):
            pass
        case _:
            kept = _is_kept(statements, value, way)
            term = Term((), (*statements,), value, {i: i for i in indices})
            return [ir.select(kept, index, _NO_WINNER) for index in indices], term
    assert at is not None
    inner = list(body.statements)
    given = body.yields[ir.defined(source).index(value)]
    ranks, term = _rank(inner, given, way, *indices)
    names = [f"winning_{index.name}" for index in term.winners]
    statements[at], found = _extend(source, inner, ranks, names)
    step = Step(tuple(statements[:at]), source)
    return found, replace(term, path=(step, *term.path))


def _extend(
    old: ir.For | ir.If,
    statements: list[ir.Statement],
    values: Sequence[ir.Expr],
    names: list[str],
) -> tuple[ir.Statement, list[ir.Var]]:
    """A search or a filter that gives some ranks or flags too, and their variables."""
    yields, defined = ir.blocks(old)[0].yields, ir.defined(old)
    lost = [ir.FALSE if v.type is DType.bool else _NO_WINNER for v in values]
    known = dict(zip(yields, defined, strict=True))
    if isinstance(old, ir.If):
        pairs = zip(yields, defined, old.otherwise.yields, strict=True)
        known = {
            a: var for a, var, b in pairs if ir.is_number(b, int(_NO_WINNER.value))
        }
    new = {
        value: (ir.Var(name, value.type), otherwise)
        for value, name, otherwise in zip(values, names, lost, strict=True)
        if value not in known
    }
    added, nothing = [var for var, _ in new.values()], [b for _, b in new.values()]
    known.update(zip(new, added, strict=True))
    body, found = ir.Block.of(*statements, yields=(*yields, *new)), (*defined, *added)
    if isinstance(old, ir.If):
        skipped = replace(old.otherwise, yields=(*old.otherwise.yields, *nothing))
        return ir.If(old.condition, body, skipped, found), [known[v] for v in values]
    ways = *old.combine, *[ir.WINNER] * len(new)
    return ir.reduction(old.range, body, found, *ways), [known[v] for v in values]


def _place_of(value: ir.Expr, statements: list[ir.Statement]) -> int | None:
    return next((at for at, s in enumerate(statements) if value in ir.defined(s)), None)


def _is_filter(branch: ir.If, term: ir.Expr, way: Builtin) -> bool:
    skipped, nothing = ir.incoming(branch, term)[1], builtins.identity(way, term.type)
    return isinstance(skipped, ir.Const) and skipped.value == nothing


def _is_kept(statements: list[ir.Statement], value: ir.Expr, way: Builtin) -> ir.Expr:
    """Whether an extreme has a term that no filter skipped. Extends the statements."""
    if isinstance(value, ir.Call) and _WAYS.get(value.builtin) is way:
        return ir.disjunction([_is_kept(statements, x, way) for x in value.operands])
    if (at := _place_of(value, statements)) is None:
        return ir.TRUE
    match source := statements[at]:
        case ir.Let():
            return _is_kept(statements, source.value, way)
        case ir.For() if _is_extreme(source) and source.combine[0] is way:
            # A saved winner may have only 32 bits, too few for `_NO_WINNER`.
            winner = _rank(statements, value, way)[0][0]
            return ir.in_range(winner, source.start, source.stop)
        case ir.If() if _is_filter(source, value, way):
            inner = list(source.then.statements)
            if ir.known(kept := _is_kept(inner, ir.incoming(source, value)[0], way)):
                return source.condition
            statements[at], [flag] = _extend(source, inner, [kept], ["is_kept"])
            return flag
    return ir.TRUE


def _without_skipped(before: list[ir.Statement], value: ir.Expr) -> ir.Expr:
    """An extreme of unrolled terms, in which one that is skipped wins no tie."""
    if not isinstance(value, ir.Call) or value.builtin not in _WAYS:
        return value
    first, second = value.operands
    both = ir.Call(value.builtin, (_without_skipped(before, first), second))
    return ir.select(_is_kept(before, first, _WAYS[value.builtin]), both, second)
