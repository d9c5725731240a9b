"""Takes a sequential loop apart, into its recurrences and the work around them.

In `h = exp(a[t]) * h + x[t]; y[t] = tanh(h)`, only one product and one sum wait for the
iteration before. The loads and `exp` can run ahead for many iterations at once, and
`tanh` and the store afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import (
    accesses,
    can_fail,
    early_loads,
    loads,
    stored_buffers,
    stores,
)
from opforge.analysis.steps import Steps
from opforge.analysis.value_numbers import ValueNumbers
from opforge.graphs import reachable
from opforge.ir.naming import describe
from opforge.loops.updates import Update, find_update
from opforge.opt.slicing import clone, split_invariant


@dataclass(frozen=True, eq=False)
class Cycle:
    """Carried values that are each computed from the others, or one by itself."""

    variables: tuple[ir.Var, ...]
    step: ir.Block
    """The statements that lead from them to their next values, which it yields."""
    depth: int
    """The length of the longest chain of other cycles that feed it."""
    is_read: bool
    """Whether anything else in the loop needs it, as nothing does a running total."""

    @cached_property
    def update(self) -> Update | None:
        """None unless its iterations can be regrouped."""
        return None if self.variables[1:] else find_update(self.variables[0], self.step)


Order: TypeAlias = tuple[ir.Statement | Cycle, ...]


@dataclass(frozen=True)
class Anatomy:
    ahead: tuple[ir.Statement, ...]
    """What all iterations have in common, where the loop has checks."""
    passes: ir.Expr
    """After that, whether every check holds in every iteration."""
    loop: ir.For
    """The rest, which has no checks, and no branch in the way of a recurrence."""
    order: Order
    """Its statements. Each cycle stands after its inputs, and before its readers."""

    @property
    def cycles(self) -> list[Cycle]:
        return [each for each in self.order if isinstance(each, Cycle)]


@lru_cache(maxsize=32)
def dissect(loop: ir.For) -> Anatomy | None:
    """None unless iterations meet in variables alone, and by arithmetic alone."""
    ahead: list[ir.Statement] = []
    passes: ir.Expr | None = ir.TRUE
    if can_fail(loop):
        ahead, rest = split_invariant(loop.body, loop.index, *loop.carried)
        loop = _with_statements(loop, rest)
        passes = Steps(loop).always_passes()
        loop = _with_statements(loop, ir.without(ir.Check, *rest))
    if not passes or not loop.carried or not _has_own_elements(loop):
        return None
    cyclic = {s for cycle in _Graph(loop).cycles() for s in cycle.step.statements}
    flat = (_flatten(s) if s in cyclic else [s] for s in loop.body.statements)
    loop = _bind_inputs(_with_statements(loop, (s for own in flat for s in own)))
    order = _Graph(loop).order()
    return Anatomy(tuple(ahead), passes, loop, order) if order else None


def _with_statements(loop: ir.For, statements: Iterable[ir.Statement]) -> ir.For:
    return replace(loop, body=ir.Block.of(*statements, yields=loop.body.yields))


def _has_own_elements(loop: ir.For) -> bool:
    """Whether an iteration has what it writes to itself, and reads that only before."""
    steps, numbers, written = Steps(loop), ValueNumbers(loop), stored_buffers(loop)
    reread = {load for load in loads(loop) if load.buffer.root in written}
    if not reread <= early_loads(*loop.body.statements):
        return False
    for root in written:
        own = [each for each in accesses(loop) if each.buffer.root is root]
        axes = zip(*(each.subscripts for each in own), strict=True)
        is_apart = any(steps.of(a[0]) and len(set(numbers.all(a))) == 1 for a in axes)
        if not is_apart or len({each.buffer for each in own}) > 1:
            return False
    return not ir.contains(ir.Declare | ir.Allocate, loop)


def _flatten(branch: ir.Statement) -> list[ir.Statement]:
    """If-conversion. What is not arithmetic keeps a branch of its own."""
    if not isinstance(branch, ir.If) or not branch.results:
        return [branch]
    flat = ir.Builder()
    condition = flat.bind(branch.condition, describe(branch.condition))
    for side, holds in (branch.then, condition), (branch.otherwise, ~condition):
        for each in (inner for s in side.statements for inner in _flatten(s)):
            if not isinstance(each, ir.Let):
                results = ir.defined(each)
                zeros = ir.Block.of(yields=(ir.constant(0, v.type) for v in results))
                each = ir.If(holds, clone(ir.Block((each,), results)), zeros, results)
            flat.emit(each)
    chosen = (ir.select(condition, *ir.incoming(branch, v)) for v in branch.results)
    return [*flat.statements, *map(ir.Let, branch.results, chosen)]


def _bind_inputs(loop: ir.For) -> ir.For:
    """Moves what does not wait for a recurrence out of that one's expressions."""
    body, waiting = ir.Builder(), dict[ir.Var, set[ir.Var]]()
    for cycle in _Graph(loop).cycles():
        own = {*cycle.variables, *ir.definitions(*cycle.step.statements)}
        waiting |= dict.fromkeys(own, own)

    def bound(value: ir.Expr, var: ir.Var) -> ir.Expr:
        if waiting[var].isdisjoint(ir.variables(value)):
            return body.bind(value, describe(value))
        return ir.map_operands(value, lambda operand: bound(operand, var))

    for each in loop.body.statements:
        if isinstance(each, ir.Let) and each.var in waiting:
            each = ir.Let(each.var, bound(each.value, each.var))
        body.emit(each)
    pairs = zip(loop.body.yields, loop.carried, strict=True)
    yields = [body.bind(bound(value, var), var.name) for value, var in pairs]
    return replace(loop, body=ir.Block.of(*body.statements, yields=yields))


class _Graph:
    """What each value of a loop's body reads. A carried one reads its next value."""

    def __init__(self, loop: ir.For) -> None:
        self._loop, self._statements = loop, loop.body.statements
        self._next = dict(zip(loop.carried, loop.body.yields, strict=True))
        self._reads = {s: ir.free_variables(s) for s in self._statements}
        self._source = {v: s for s in self._statements for v in ir.defined(s)}
        self._edges = {v: self._reads[s] for v, s in self._source.items()}
        self._edges |= {var: ir.variables(new) for var, new in self._next.items()}

    def cycles(self) -> list[Cycle]:
        """Each after those that feed it."""
        needs = {var: reachable([var], self._edges.get) for var in self._next}
        found: list[Cycle] = []
        for var in sorted(needs, key=lambda each: len(needs[each])):
            if any(var in cycle.variables for cycle in found):
                continue
            own = tuple(v for v in needs if v in needs[var] and var in needs[v])
            waiting, path, is_read = set(own), [], False
            for each in self._statements:
                if waiting.isdisjoint(self._reads[each]):
                    continue
                if any(defined in needs[var] for defined in ir.defined(each)):
                    waiting.update(ir.defined(each))
                    path.append(each)
                else:
                    is_read = True
            others = (new for other, new in self._next.items() if other not in own)
            is_read |= not waiting.isdisjoint(ir.variables(*others))
            feeding = (c.depth + 1 for c in found if c.variables[0] in needs[var])
            step = ir.Block.of(*path, yields=(self._next[each] for each in own))
            found.append(Cycle(own, step, max(feeding, default=0), is_read))
        return found

    def order(self) -> Order | None:
        """Inputs move up no further than they must, which spares registers."""
        cycles = self.cycles()
        if any(type(s) is not ir.Let for each in cycles for s in each.step.statements):
            return None
        owners = {var: cycle for cycle in cycles for var in cycle.variables}
        done: dict[ir.Statement | Cycle, None] = {}

        def place(each: ir.Statement | Cycle) -> None:
            if each in done:
                return
            if isinstance(each, Cycle):
                inputs = (
                    v for v in ir.free_variables(each.step) if v not in each.variables
                )
                reads = list(inputs)
                early = reachable(
                    reads, lambda v: () if v in owners else self._edges.get(v)
                )
                for statement in self._statements:
                    if any(var in early for var in ir.defined(statement)):
                        place(statement)
            else:
                reads = self._reads[each]
            for var in filter(owners.__contains__, reads):
                place(owners[var])
            done[each] = None

        for statement in (*self._statements, *cycles):
            place(statement)
        effects = [s for s in self._statements if stores(s)]
        return (
            tuple(done) if _keeps_stores_last(effects, done, self._statements) else None
        )


def _keeps_stores_last(
    effects: Sequence[ir.Statement],
    new: Iterable[ir.Statement | Cycle],
    old: Sequence[ir.Statement],
) -> bool:
    """Whether no statement that stores has overtaken another."""
    position = {each: at for at, each in enumerate(new)}
    return all(
        position[earlier] < position[each]
        for each in effects
        for earlier in old[: old.index(each)]
    )
