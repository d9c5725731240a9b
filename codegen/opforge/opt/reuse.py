"""CSE across vector loops: one stores a value in a private row, and later ones load it.

The loops cover one range, and their floats are in A-normal form. A value is reused
wherever the conditions under which it was computed hold again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import loaded_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.value_numbers import ValueNumbers
from opforge.ir.lanes import is_vector_loop
from opforge.opt.anf import plain_name
from opforge.opt.dce import eliminate_dead_code


def reuse_across_loops(
    body: ir.Block,
    is_dear: Callable[[ir.Statement], bool],
    fits: Callable[[list[ir.Buffer]], bool],
) -> tuple[ir.Block, list[ir.Buffer]]:
    """The body and its rows, of which the last are given up until the rest fit."""
    left_out: set[ir.Var] = set()
    while True:
        reuse = _Reuse(body, is_dear, left_out)
        changed, kept = reuse.run()
        if fits([each.row for each in kept]):
            return changed, [each.row for each in kept]
        left_out.add(kept[-1].var)


@dataclass(frozen=True)
class _Place:
    guards: frozenset[tuple[int, bool]] = frozenset()
    loop: ir.For | None = None
    """The vector loop around it."""
    is_repeated: bool = False
    """Whether there is another loop around it too."""


@dataclass(frozen=True, eq=False)
class _Source:
    var: ir.Var
    place: _Place
    row: ir.Buffer
    store: ir.Store


class _Reuse:
    def __init__(
        self,
        body: ir.Block,
        is_dear: Callable[[ir.Statement], bool],
        left_out: Collection[ir.Var],
    ) -> None:
        self._body, self._is_dear, self._left_out = body, is_dear, left_out
        self._flow = Dataflow(*body.statements)
        rows = filter(is_vector_loop, ir.find(ir.For, *body.statements))
        self._alike = dict.fromkeys((loop.index for loop in rows), ir.index("column"))
        self._numbers = ValueNumbers(*ir.substitute(body, self._alike).statements)
        self._sources: dict[int, list[_Source]] = defaultdict(list)
        self._computed: dict[ir.Var, ir.For] = {}
        """What is dear to compute or follows from such a value, and in which loop."""
        self._reloaded: dict[ir.Var, ir.Expr] = {}

    def run(self) -> tuple[ir.Block, list[_Source]]:
        """Stores only what is still loaded, once the dead code is gone."""
        loading = self._block(self._body, _Place())
        every = [source for alike in self._sources.values() for source in alike]
        kept: list[_Source] = []

        def storing(each: ir.Statement) -> list[ir.Statement]:
            return [each, *(s.store for s in kept if s.var in ir.defined(each))]

        while True:
            body = eliminate_dead_code(ir.rewrite(loading, storing))
            used = loaded_buffers(*body.statements)
            if kept == (kept := [source for source in every if source.row in used]):
                return body, kept

    def _block(self, block: ir.Block, place: _Place) -> ir.Block:
        changed = partial(ir.with_values, values=self._reloaded)
        statements: list[ir.Statement] = []
        for each in block.statements:
            sides = (self._block(*pair) for pair in self._entered(each, place))
            statements.append(ir.map_statement(each, changed, partial(_next, sides)))
            for var in ir.defined(each):
                statements += self._reload(var, each, place)
        return ir.Block.of(*statements, yields=map(changed, block.yields))

    def _entered(
        self, each: ir.Statement, place: _Place
    ) -> Iterator[tuple[ir.Block, _Place]]:
        for side, block in enumerate(ir.blocks(each)):
            if isinstance(each, ir.If):
                known = ir.implied(
                    ir.with_values(each.condition, self._alike), not side
                )
                guards = ((self._numbers.of(test), holds) for test, holds in known)
                yield block, replace(place, guards=place.guards.union(guards))
            elif isinstance(each, ir.For) and is_vector_loop(each):
                yield block, replace(place, loop=each)
            else:
                yield block, replace(place, is_repeated=True)

    def _reload(self, var: ir.Var, each: ir.Statement, place: _Place) -> list[ir.Load]:
        """Takes a value from an earlier loop, or else offers it to the later ones."""
        if not (loop := place.loop) or not self._is_wanted(var, each, loop):
            return []
        alike = self._sources[self._numbers.of(var)]
        for source in alike:
            if source.place.loop is not loop and source.place.guards <= place.guards:
                load = ir.Load(replace(var), source.row, (loop.index,))
                self._reloaded[var] = load.var
                return [load]
        if not place.is_repeated and var not in self._left_out:
            name = f"kept_{plain_name(var)}"
            row = ir.scratch(name, var.type, [loop.stop])
            if isinstance(each, ir.Load):
                name, element = f"kept_{each.buffer.name}", each.buffer.element
                row = replace(row, name=name, element=element)
            row = replace(row, space=ir.MemorySpace.PRIVATE)
            alike.append(_Source(var, place, row, ir.Store(row, (loop.index,), var)))
        return []

    def _is_wanted(self, var: ir.Var, each: ir.Statement, loop: ir.For) -> bool:
        if loop.index not in self._flow.sources(var):
            return False
        if isinstance(each, ir.Load):
            return not var.type.is_int and self._is_dear(each)
        follows = loop in map(self._computed.get, ir.free_variables(each))
        if follows or self._is_dear(each):
            self._computed[var] = loop
        return var in self._computed and var.type.is_float


def _next(blocks: Iterator[ir.Block], _: ir.Block) -> ir.Block:
    return next(blocks)
