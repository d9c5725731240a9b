"""Computes the terms of an accumulation again, in a stage that sums them by element.

That takes a copy of the code that leads to the store. What would be slow or impossible
to recompute, the original stage leaves in a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, entered, loads, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir import builtins
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.reduce.preimage import Guard, Layer, Preimage
from opforge.spec.dtypes import DType


def replace_stores(
    stage: ir.Stage,
    instead: Callable[[ir.Store], Iterable[ir.Statement]],
    spilled: Sequence[ir.Store],
) -> ir.Stage:
    """The stage with each of its stores replaced, and with the spills."""

    def spills(statement: ir.Statement, *, each_iteration: bool) -> list[ir.Statement]:
        own = {r.index for r in ir.ranges(statement)}
        return [
            store
            for store in spilled
            if store.value in ir.defined(statement)
            and own.isdisjoint(ir.variables(*store.subscripts)) != each_iteration
        ]

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Store):
            return list(instead(statement))
        if isinstance(statement, ir.For):
            body = (*spills(statement, each_iteration=True), *statement.body.statements)
            statement = replace(statement, body=ir.Block(body, statement.body.yields))
        return [statement, *spills(statement, each_iteration=False)]

    return replace(stage, body=eliminate_dead_code(ir.rewrite(stage.body, change)))


class Terms:
    def __init__(
        self,
        stage: ir.Stage,
        flow: Dataflow,
        combine: builtins.Builtin,
        dtype: DType,
    ) -> None:
        self._stage, self._flow, self._combine = stage, flow, combine
        self._identity = ir.constant(builtins.identity(combine, dtype), dtype)
        self._written = {store.buffer.root for store in stores(stage)}
        self._spills: dict[tuple[ir.Var, int], ir.Store] = {}
        self._unavailable: set[ir.Buffer] = set()
        """The spills that cannot be made, as the host does not know their sizes."""

    def combined(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return ir.Call(self._combine, (a, b))

    def spills(self, *statements: ir.Statement) -> tuple[ir.Store, ...] | None:
        """Those that some code reads, or None if one of them cannot be made."""
        read = {load.buffer for load in loads(*statements)}
        if not read.isdisjoint(self._unavailable):
            return None
        return tuple(store for store in self._spills.values() if store.buffer in read)

    def total(self, site: Site, preimage: Preimage, value: ir.Expr) -> ir.Block:
        """The code that yields all that one store adds to an element."""
        layers = list(preimage.layers)
        steps = site.steps_from(self._stage)
        every = [loop for step in steps for loop in ir.ranges(step.statement)]
        around: list[ir.Range] = []
        for depth, step in enumerate(steps):
            before = (s for s in step.before if depth and s not in preimage.settled)
            for statement in ir.without(ir.Store, *before):
                layers += self._recalled(
                    statement, around, is_innermost=around == every
                )
            if isinstance(step.statement, ir.If) and step not in preimage.settled:
                layers += map(Guard, entered(step.statement, step.side))
            for loop in ir.ranges(step.statement):
                around.append(loop)
                if loop.index in preimage.unchecked:
                    layers.append(Guard(ir.in_range(loop.index, loop.start, loop.stop)))
                elif loop.index not in preimage.solved:
                    layers.append(loop)
            if isinstance(step.statement, ir.For):
                layers += [self._spilled(var, around) for var in step.statement.carried]
        return clone(eliminate_dead_code(self.nested(layers, value)))

    def _recalled(
        self, statement: ir.Statement, around: list[ir.Range], is_innermost: bool
    ) -> list[Layer]:
        is_lost = any(load.buffer.root in self._written for load in loads(statement))
        is_slow = any(isinstance(s, ir.For | ir.Loop) for s in ir.within(statement))
        is_sized = all(self._flow.is_fixed(loop.index) for loop in around)
        if is_lost or (is_slow and is_sized and not is_innermost):
            return [self._spilled(var, around) for var in ir.defined(statement)]
        return [statement]

    def _spilled(self, var: ir.Var, around: list[ir.Range]) -> ir.Load:
        shape = (ir.trip_count(loop) for loop in around)
        element = tuple(loop.index - loop.start for loop in around)
        kept = ir.Store(ir.scratch(f"{var.name}_kept", var.type, shape), element, var)
        kept = self._spills.setdefault((var, len(around)), kept)
        if not all(self._flow.is_fixed(loop.index) for loop in around):
            self._unavailable.add(kept.buffer)
        return ir.Load(var, kept.buffer, element)

    def nested(self, layers: Sequence[Layer], value: ir.Expr) -> ir.Block:
        """The code that yields the total of a value, over the loops among `layers`."""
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
            elif isinstance(layer, ir.Range):
                loop = ir.reduction(layer, inner, [total], self._combine)
                statements, value = [loop], total
            else:
                statements.insert(0, layer)
        return ir.Block(tuple(statements), (value,))
