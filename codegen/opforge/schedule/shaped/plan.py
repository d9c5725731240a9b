"""Takes a shaped kernel from what it means to the stages that compute it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.lang.programs import Program
from opforge.schedule.prune import prune
from opforge.schedule.shaped import (
    bounds,
    coverage,
    overwrites,
    races,
    splits,
    stages,
    starts,
    symbolic,
    tables,
)
from opforge.schedule.shaped.algebra import Algebra
from opforge.schedule.shaped.narrow import Narrowing
from opforge.schedule.shaped.overlap import never_meet
from opforge.schedule.shaped.sites import can_fail, sites, stores
from opforge.schedule.shaped.survey import Survey, Surveyed, surveyed
from opforge.spec import forms
from opforge.spec.declarations import Autogen, Op
from opforge.spec.dtypes import DType


@dataclass(frozen=True)
class ShapedPlan:
    shapes: ir.Block
    """The checks and declarations, which also run on meta tensors."""
    host: ir.Block
    """What launches the stages. Their hints end with the terms of `Narrowing`."""
    fresh: frozenset[ir.Buffer]
    """The tensors that start with no value."""
    widened: frozenset[ir.Buffer]
    """Those that accumulate in memory, and so stay f32 until the end if halves."""
    can_fail: bool
    can_overwrite: bool
    """Whether the in-place form needs no temporary."""


def plan(op: Op, program: Program) -> ShapedPlan:
    sizes = program.sizes
    body = stages.divide(program.body)
    shapes = symbolic.shape_function(body, sizes)
    checked = coverage.host_checks(body)
    body = coverage.filled(body, sizes)
    body = races.resolved(body, sizes)
    widened = _accumulated_in_memory(body, sizes)
    body = tables.tabulated(body, sizes)
    body = bounds.checked(body, sizes)
    body = stages.each(_without_host_checks(body), stages.trimmed)
    body = starts.fused(body, sizes, checked)
    started = {fill.buffer for fill in map(starts.Fill.of, body.statements) if fill}
    direct = _overwriting(op, program, body)

    body = stages.each(direct or body, stages.hoisted)
    algebra = Algebra.of(body, sizes, wraps=True)
    free_layouts = frozenset(op.layouts)
    body = stages.each(body, lambda s: [surveyed(algebra, s, free_layouts)])
    body = stages.each(body, _without_lanes if op.is_rare else _split)
    body = prune(stages.each(stages.each(body, stages.hoisted), _with_fit))
    return ShapedPlan(
        shapes,
        body,
        frozenset(program.buffers) - started,
        widened,
        can_fail(*body.statements),
        direct is not None,
    )


def _without_host_checks(body: ir.Block) -> ir.Block:
    """Drops what the shape function has done by the time that a kernel runs."""
    statements = (
        ir.map_blocks(s, _without_host_checks) if not isinstance(s, ir.Stage) else s
        for s in body.statements
        if not isinstance(s, ir.Check)
        and not (isinstance(s, ir.Declare) and s.buffer.slot >= 0)
    )
    return ir.Block(tuple(statements), body.yields)


def _accumulated_in_memory(
    body: ir.Block, sizes: frozenset[ir.Var]
) -> frozenset[ir.Buffer]:
    algebra = Algebra.of(body, sizes, wraps=True)
    adding = [
        site
        for site in sites(body)
        if isinstance(site.access, ir.Store) and site.access.combine
    ]
    roots = {store.buffer.root for store in stores(*body.statements) if store.combine}
    return frozenset(
        root
        for root in roots
        if root.type is DType.f32
        and not never_meet(algebra, [s for s in adding if s.access.buffer.root is root])
    )


def _overwriting(op: Op, program: Program, body: ir.Block) -> ir.Block | None:
    if Autogen.INPLACE not in op.autogen:
        return None
    named = {buffer.name: buffer.root for buffer in program.buffers}
    target, result = forms.target(op.schema), op.schema.results[0]
    return overwrites.overwriting(
        body, program.sizes, named[target.name], named[result.name]
    )


def _split(stage: ir.Stage) -> list[ir.Statement]:
    assert isinstance(stage, Surveyed)
    return splits.split(stage)


def _without_lanes(stage: ir.Stage) -> list[ir.Statement]:
    """Leaves a stage its scalar form alone, which compiles several times faster."""
    assert isinstance(stage, Surveyed)
    return [replace(stage, survey=Survey(stage.survey.guides))]


def _with_fit(stage: ir.Stage) -> list[ir.Statement]:
    builder = build.Builder(binds_reads=True)
    extents = tuple(builder.bind(extent, "extent") for extent in stage.extents)
    stage = replace(stage, extents=extents)
    terms = Narrowing(stage).terms()
    return [*builder.statements, replace(stage, hints=(*stage.hints, *terms))]
