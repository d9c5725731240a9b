"""Evaluates a costly subscript of one index once for each value of that index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from opforge import ir
from opforge.analysis.accesses import Dependence, Site, sites
from opforge.analysis.cost import block_cost
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import Algebra
from opforge.ir import index_math as at
from opforge.lower import partition
from opforge.opt.slicing import slice_values
from opforge.spec.dtypes import DType

# About a division. Anything cheaper is quicker to compute than to load.
_WORTHWHILE = 25


def materialize_subscripts(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    algebra, everywhere = Algebra.of(body, sizes, wraps=False), list(sites(body))

    def change(stage: ir.Stage) -> list[ir.Statement]:
        dependence = Dependence(stage)
        tables: dict[ir.Var, tuple[ir.Stage, ir.Load]] = {}
        for site in (site for site in everywhere if site.is_inside(stage)):
            for axis, subscript in enumerate(site.access.subscripts):
                if not isinstance(subscript, ir.Var) or subscript in tables:
                    continue
                if table := _table(algebra, dependence, stage, site, axis):
                    tables[subscript] = table
        if not tables:
            return [stage]
        return [
            *(at.declared(load.buffer) for _, load in tables.values()),
            *fuse_launches([evaluation for evaluation, _ in tables.values()]),
            replace(
                stage,
                body=_read_tables(stage.body, {v: t[1] for v, t in tables.items()}),
            ),
        ]

    return partition.map_stages(body, change)


def fuse_launches(evaluations: Sequence[ir.Stage]) -> list[ir.Stage]:
    """Stages of one axis each, as one launch."""
    if len(evaluations) < 2:
        return list(evaluations)
    entry = ir.Var("entry", DType.i64)
    statements: list[ir.Statement] = []
    for stage in evaluations:
        body = ir.substitute(stage.body, {stage.indices[0]: entry})
        statements += at.when(at.less(entry, stage.extents[0]), *body.statements)
    longest = reduce(at.larger, (stage.extents[0] for stage in evaluations))
    return [ir.Stage((entry,), (longest,), ir.Block(tuple(statements)))]


def _table(
    algebra: Algebra, dependence: Dependence, stage: ir.Stage, site: Site, axis: int
) -> tuple[ir.Stage, ir.Load] | None:
    subscript, steps = site.access.subscripts[axis], site.steps_from(stage)
    match list(dependence.sources(subscript)):
        case [index] if dependence.is_fixed(index) and len(dependence.ranges) > 1:
            loop, entry = dependence.ranges[index], ir.Var(index.name, DType.i64)
        case _:
            return None
    block = slice_values(steps, [subscript], {index: at.add(loop.start, entry)})
    if block_cost(block) < _WORTHWHILE:
        return None

    size = site.access.buffer.shape[axis]
    outside = site.path[: len(site.path) - len(steps)]
    checked = [s.condition for s in steps[0].before if isinstance(s, ir.Check)]
    facts = Facts(algebra).given(
        *(condition for step in outside for condition in step.conditions),
        *checked,
        at.less(loop.start, loop.stop),
        at.in_range(index, loop.start, loop.stop),
    )
    fits = facts.proves(at.in_range(subscript, at.ZERO, size))
    count, limit = at.trip_count(loop.start, loop.stop), at.subtract(size, at.ONE)
    name = f"{site.access.buffer.name}_at_{index.name}"
    table = at.scratch(name, DType.i64, [count], limit if fits else None).buffer
    stored = (*block.statements, ir.Store(table, (entry,), block.yields[0]))
    load = ir.Load(
        ir.Var(f"from_{index.name}", DType.i64),
        table,
        (at.subtract(index, loop.start),),
    )
    return ir.Stage((entry,), (count,), ir.Block(stored)), load


def _read_tables(body: ir.Block, loads: dict[ir.Var, ir.Load]) -> ir.Block:
    def change(statement: ir.Statement) -> list[ir.Statement]:
        return [
            statement,
            *(loads[var] for var in ir.defined(statement) if var in loads),
        ]

    loaded: dict[ir.Var, ir.Expr] = {var: load.var for var, load in loads.items()}
    return ir.rewrite(ir.substitute(body, loaded), change)
