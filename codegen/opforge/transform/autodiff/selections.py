"""Finds the winners of a sequential loop that searches by hand.

    for n in range(N):                  for n in range(N):
        if x[n] > best:                     if x[n] > best:
            second, best = best, x[n]           second, best = best, x[n]
                                                second_n, best_n = best_n, n

Whatever the conditions, a value that is only kept, moved or replaced by a fresh term
ends as one of those terms. Its origin, which is the term's number and the indices at
which that was computed, takes the same way through the loop as the value does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import Step, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.graphs import reachable
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.activity import Active, find_active

# Each term that a value may end as is computed once more.
_MAX_REPLAYS = 64

_Origin: TypeAlias = tuple[ir.Expr, ...]
"""A term's number, and a value for the index of each loop."""
_Path: TypeAlias = tuple[Step, ...]


@dataclass(frozen=True)
class Term:
    """A value that a search may end with."""

    path: _Path
    """From the search to the block that computes it. Empty if that is ahead of it."""
    statements: tuple[ir.Statement, ...]
    """Those of that block."""
    value: ir.Expr
    winners: Mapping[ir.Var, ir.Var]
    """For each index on the path, the variable that has it. None is in range unless
    some term has won."""
    wins: ir.Expr = ir.TRUE
    """Whether this term has, and not another."""

    @property
    def loops(self) -> list[ir.Range]:
        return [loop for step in self.path for loop in ir.ranges(step.statement)]


@dataclass(frozen=True)
class Search:
    loop: ir.For
    """It carries the winners too."""
    terms: dict[ir.Var, list[Term]]
    """For some of its values, the terms with a derivative that each may be."""


def trace_selections(loop: ir.For, active: Active) -> Search | None:
    """None unless some carried values are only selected, and used for nothing else."""
    tracer = _Tracer(loop, active)
    return tracer.search() if tracer.selected and not tracer.escapes() else None


class _Tracer:
    def __init__(self, loop: ir.For, active: Active) -> None:
        self._loop, self._active, self._flow = loop, active, Dataflow(loop)
        self._indices = [each.index for each in ir.find(ir.For, loop)]
        found = {v: self._behind(v) for v in loop.carried if v in active}
        self.selected = {
            var: leaves
            for var, behind in found.items()
            for leaves in [[each for each in behind if not self._inputs(each)]]
            if not any(map(self._is_dependent, leaves))
        }
        """For each such value, the terms that it may be."""
        self._moved = {
            each for var in self.selected for each in found[var] if self._inputs(each)
        }
        self._origins: dict[ir.Expr, _Origin] = {}
        self._homes: dict[ir.Var, tuple[_Path, ir.Block]] = {}
        self._terms: dict[tuple[ir.Expr, ir.Block], tuple[int, _Path]] = {}

    def _is_dependent(self, value: ir.Expr) -> bool:
        return not self._flow.sources(value).isdisjoint(self._loop.carried)

    def _behind(self, var: ir.Expr) -> list[ir.Expr]:
        return list(reachable([var], self._inputs))

    def _inputs(self, value: ir.Expr) -> tuple[ir.Expr, ...]:
        """What a value is chosen from, if it may be one that the loop carries."""
        if not self._is_dependent(value):
            return ()
        match self._flow.definitions[value] if isinstance(value, ir.Var) else value:
            case ir.Select(_, a, b):
                return a, b
            case ir.Let(_, given):
                return (given,)
            case ir.If() | ir.Loop() | ir.For(combine=()) as joining:
                return ir.incoming(joining, value)
        return ()

    def escapes(self) -> bool:
        """Whether the derivative of a selected value goes elsewhere in the loop."""
        inner = {*self._flow.definitions, *stored_buffers(self._loop)}
        moved = (each for each in self._moved if isinstance(each, ir.Var))
        others = self._active.intersection(inner).difference(self._moved)
        return bool(find_active(ir.Block.of(self._loop), moved, others))

    def search(self) -> Search | None:
        loop = self._statement(self._loop, (), (), ir.EMPTY)[0]
        assert isinstance(loop, ir.For)
        terms = {var: list(self._candidates(var)) for var in self.selected}
        every = [term for own in terms.values() for term in own]
        steps = (step.statement for term in every for step in term.path)
        if len(every) > _MAX_REPLAYS or any(isinstance(s, ir.Loop) for s in steps):
            return None
        return Search(loop, terms) if all(terms.values()) else None

    def _candidates(self, var: ir.Var) -> Iterator[Term]:
        """Where the outermost index can tell which term has won, no number is read."""
        number, *indices = ir.variables(*self._origins[var])
        winners = dict(zip(self._indices, indices, strict=True))
        own = [
            (key, at) for key, at in self._terms.items() if key[0] in self.selected[var]
        ]
        inside = sum(bool(path) for _, (_, path) in own)
        for (value, block), (which, path) in own:
            wins = ir.equal(number, which)
            if path and inside == 1:
                wins = ir.TRUE
            elif not path and len(self.selected[var]) - inside == 1:
                wins = ~ir.in_range(indices[0], self._loop.start, self._loop.stop)
            loops = (loop for step in path for loop in ir.ranges(step.statement))
            known = {loop.index: winners[loop.index] for loop in loops}
            yield Term(path, block.statements, value, known, wins)

    def _origin(self, value: ir.Expr, path: _Path, block: ir.Block) -> _Origin:
        """Of a value that is used in a block."""
        if value in self._origins:
            return self._origins[value]
        if isinstance(value, ir.Select) and value in self._moved:
            a, b = (self._origin(each, path, block) for each in self._inputs(value))
            return tuple(map(ir.select, [value.condition] * len(a), a, b))
        if isinstance(value, ir.Var):
            path, block = self._homes.get(value, ((), ir.EMPTY))
        number, around = 0, []
        if not self._active.isdisjoint(rules.sources(value)):
            new = len(self._terms) + 1, path
            number, _ = self._terms.setdefault((value, block), new)
            around = [loop.index for step in path for loop in ir.ranges(step.statement)]
        nowhere = self._loop.start - 1, *[ir.ZERO] * len(self._indices[1:])
        pairs = zip(self._indices, nowhere, strict=True)
        return ir.integer(number), *(i if i in around else no for i, no in pairs)

    def _new_origins(self, variables: Iterable[ir.Var]) -> tuple[ir.Var, ...]:
        made: list[ir.Var] = []
        for var in variables:
            names = "term", *(index.name for index in self._indices)
            own = [ir.index(f"{var.name}_{name}") for name in names]
            self._origins[var] = tuple(own)
            made += own
        return tuple(made)

    def _block(self, block: ir.Block, path: _Path, wanted: list[int]) -> ir.Block:
        """It yields the origins of the `wanted` yields too."""
        statements: list[ir.Statement] = []
        for at, each in enumerate(block.statements):
            self._homes |= dict.fromkeys(ir.defined(each), (path, block))
            statements += self._statement(each, block.statements[:at], path, block)
        origins = (
            o for n in wanted for o in self._origin(block.yields[n], path, block)
        )
        return ir.Block.of(*statements, yields=(*block.yields, *origins))

    def _statement(
        self,
        old: ir.Statement,
        before: tuple[ir.Statement, ...],
        path: _Path,
        block: ir.Block,
    ) -> list[ir.Statement]:
        defined = ir.defined(old)
        if not (wanted := [n for n, var in enumerate(defined) if var in self._moved]):
            return [old]
        new = self._new_origins(defined[n] for n in wanted)

        def inside(side: int, own: list[int] = wanted) -> ir.Block:
            step = Step(before, old, side)
            return self._block(ir.blocks(old)[side], (*path, step), own)

        if isinstance(old, ir.Let):
            return [old, *map(ir.Let, new, self._origin(old.value, path, block))]
        if isinstance(old, ir.If):
            return [ir.If(old.condition, inside(0), inside(1), defined + new)]
        assert isinstance(old, ir.For | ir.Loop)
        first = (o for n in wanted for o in self._origin(old.initial[n], path, block))
        loop = replace(old, carried=defined + new, initial=(*old.initial, *first))
        if isinstance(loop, ir.Loop):
            return [replace(loop, test=inside(0, []), body=inside(1))]
        return [replace(loop, body=inside(0))]
