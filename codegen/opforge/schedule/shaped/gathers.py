"""Turns accumulations that collide into a stage where each cell sums its own terms.

Each term is computed again there, from a copy of the code that leads to it. What would
be slow or impossible to recompute, the original stage leaves in a tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from opforge.lang import builder as build
from opforge.lang import builtins, ir
from opforge.schedule.prune import prune
from opforge.schedule.shaped import bounds, tables
from opforge.schedule.shaped import indices as at
from opforge.schedule.shaped.algebra import Algebra
from opforge.schedule.shaped.inverses import Guard, Layer, Preimage, Solver
from opforge.schedule.shaped.sites import (
    Dependence,
    Range,
    Site,
    entered,
    loads,
    ranges,
    stores,
)
from opforge.schedule.shaped.slices import clone, without
from opforge.spec.dtypes import DType


@dataclass(frozen=True)
class Gather:
    ahead: tuple[ir.Statement, ...]
    """What the host does before the original stage."""
    stage: ir.Stage
    buffer: ir.Buffer
    spills: tuple[ir.Store, ...]


def gather(algebra: Algebra, stage: ir.Stage, accesses: list[Site]) -> Gather | None:
    first = accesses[0].access
    if not isinstance(first, ir.Store) or not first.combine:
        return None
    buffer, dependence = first.buffer, Dependence(stage)
    names = (s.name if isinstance(s, ir.Var) else "cell" for s in first.subscripts)
    cell = tuple(ir.Var(name, DType.i64) for name in names)
    terms = _Terms(stage, dependence, first.combine, buffer.type)
    blocks, found = [], []
    for site in accesses:
        store, steps = site.access, site.steps_from(stage)
        if not isinstance(store, ir.Store) or (store.buffer, store.combine) != (
            buffer,
            first.combine,
        ):
            return None
        if any(isinstance(step.statement, ir.Loop) for step in steps):
            return None
        loops = [loop for step in steps for loop in ranges(step.statement)]
        preimage = Solver(algebra, dependence, steps, store, loops, cell).preimage()
        if not preimage:
            return None
        blocks.append(terms.total(site, preimage, store.value))
        found += preimage.tables

    statements = [statement for block in blocks for statement in block.statements]
    read = {load.buffer for load in loads(*statements)}
    if not read.isdisjoint(terms.unavailable):
        return None
    spills = tuple(store for store in terms.spills.values() if store.buffer in read)
    total = reduce(terms.combined, (block.yields[0] for block in blocks))
    statements.append(replace(first, subscripts=cell, value=total))
    ahead: list[ir.Statement] = [
        *(at.declared(store.buffer) for store in spills),
        *(declared for table in found for declared in table.declared),
        *tables.together([table.evaluation for table in found]),
    ]
    if found:
        ahead.append(ir.Invert(tuple(table.inverse for table in found)))
    summing = ir.Stage(cell, buffer.shape, ir.Block(tuple(statements)))
    return Gather(tuple(ahead), summing, buffer, spills)


def remainder(stage: ir.Stage, gathered: Sequence[Gather]) -> ir.Stage:
    """The stage with only the checks of those accumulations, and with the spills."""

    def spills(statement: ir.Statement, *, each_pass: bool) -> list[ir.Statement]:
        kept = (
            s for g in gathered for s in g.spills if s.value in ir.defined(statement)
        )
        own = {r.index for r in ranges(statement)}
        return [
            store
            for store in kept
            if own.isdisjoint(ir.variables(*store.subscripts)) != each_pass
        ]

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Store) and any(
            statement.buffer is g.buffer for g in gathered
        ):
            return list(bounds.checks(statement))
        if isinstance(statement, ir.For):
            body = (*spills(statement, each_pass=True), *statement.body.statements)
            statement = replace(statement, body=ir.Block(body, statement.body.yields))
        return [statement, *spills(statement, each_pass=False)]

    return (
        replace(stage, body=prune(ir.rewrite(stage.body, change)))
        if gathered
        else stage
    )


class _Terms:
    def __init__(
        self,
        stage: ir.Stage,
        dependence: Dependence,
        combine: builtins.Builtin,
        dtype: DType,
    ) -> None:
        self._stage, self._dependence, self._combine = stage, dependence, combine
        self._identity = build.constant(builtins.identity(combine, dtype), dtype)
        self._written = {store.buffer.root for store in stores(stage)}
        self.spills: dict[tuple[ir.Var, int], ir.Store] = {}
        self.unavailable: set[ir.Buffer] = set()
        """The spills that cannot be made, as the host does not know their sizes."""

    def combined(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return ir.Call(self._combine, (a, b))

    def total(self, site: Site, preimage: Preimage, value: ir.Expr) -> ir.Block:
        """The code that yields all that one store adds to a cell."""
        layers = list(preimage.layers)
        steps = site.steps_from(self._stage)
        every = [loop for step in steps for loop in ranges(step.statement)]
        around: list[Range] = []
        for depth, step in enumerate(steps):
            for statement in without(step.before if depth else (), ir.Store):
                layers += self._recalled(
                    statement, around, is_innermost=around == every
                )
            if isinstance(step.statement, ir.If):
                layers += map(Guard, entered(step.statement, step.side))
            for loop in ranges(step.statement):
                around.append(loop)
                if loop.index in preimage.unchecked:
                    layers.append(Guard(at.in_range(loop.index, loop.start, loop.stop)))
                elif loop.index not in preimage.solved:
                    layers.append(loop)
            if isinstance(step.statement, ir.For):
                layers += [self._spilled(var, around) for var in step.statement.carried]
        return clone(prune(self._nested(layers, value)), {})

    def _recalled(
        self, statement: ir.Statement, around: list[Range], is_innermost: bool
    ) -> list[Layer]:
        is_lost = any(load.buffer.root in self._written for load in loads(statement))
        is_slow = any(isinstance(s, ir.For | ir.Loop) for s in ir.within(statement))
        is_sized = all(self._dependence.is_fixed(loop.index) for loop in around)
        if is_lost or (is_slow and is_sized and not is_innermost):
            return [self._spilled(var, around) for var in ir.defined(statement)]
        return [statement]

    def _spilled(self, var: ir.Var, around: list[Range]) -> ir.Load:
        shape = (at.passes(loop.start, loop.stop) for loop in around)
        cell = tuple(at.subtract(loop.index, loop.start) for loop in around)
        kept = ir.Store(
            at.scratch(f"{var.name}_kept", var.type, shape).buffer, cell, var
        )
        kept = self.spills.setdefault((var, len(around)), kept)
        if not all(self._dependence.is_fixed(loop.index) for loop in around):
            self.unavailable.add(kept.buffer)
        return ir.Load(var, kept.buffer, cell)

    def _nested(self, layers: list[Layer], value: ir.Expr) -> ir.Block:
        statements: list[ir.Statement] = []
        for layer in reversed(layers):
            inner, total = ir.Block(tuple(statements), (value,)), ir.Var(
                "total", value.type
            )
            if isinstance(layer, Guard):
                nothing = ir.Block((), (self._identity,))
                statements, value = [
                    ir.If(layer.condition, inner, nothing, (total,))
                ], total
            elif isinstance(layer, Range):
                loop = ir.For(layer.index, layer.start, layer.stop, inner, ir.Order.ANY)
                loop = replace(
                    loop,
                    carried=(total,),
                    initial=(self._identity,),
                    combine=self._combine,
                )
                statements, value = [loop], total
            else:
                statements.insert(0, layer)
        return ir.Block(tuple(statements), (value,))
