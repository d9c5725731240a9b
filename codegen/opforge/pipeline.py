"""Takes a shaped kernel from what it means to the stages that compute it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from opforge import ir
from opforge.analysis.accesses import Site, can_fail, sites, stores
from opforge.analysis.dependence import are_alternatives, never_meet
from opforge.analysis.symbolic_int import Algebra
from opforge.analysis.vector_axes import Surveyed, surveyed
from opforge.ir import builder as build
from opforge.ir.builtins import Target
from opforge.ir.programs import Program
from opforge.loops import materialize, rfactor, rfactor_columns
from opforge.lower import (
    bounds,
    definite_init,
    dynamic_shapes,
    hoist_checks,
    in_place,
    init_elision,
    partition,
    shape_function,
)
from opforge.opt import tail_merge
from opforge.opt.dce import prune
from opforge.reduce import collisions, strategy
from opforge.reduce.partial_upcast import Reach, reach
from opforge.spec import forms
from opforge.spec.declarations import Autogen, Op
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.dtypes import DType
from opforge.target import broadcast_index, fault_attribution, fault_tolerance
from opforge.target.narrow_indices import Narrowing


@dataclass(frozen=True)
class Launches:
    """What one back end runs."""

    host: ir.Block
    """What launches the stages. Their hints end with the terms of `Narrowing`."""
    widened: frozenset[ir.Buffer]
    """What accumulates in memory, and so stays f32 until the end if it is a half."""
    can_fail: bool
    """Whether it may stop after it has begun to write."""
    stakes: fault_tolerance.Stakes
    can_overwrite: bool
    """Whether the in-place form needs no temporary."""
    reach: Reach | None = None

    @property
    def routines(self) -> set[str]:
        """What it calls in the runtime."""
        return {s.name for s in ir.walk(self.host) if isinstance(s, ir.Routine)}

    @property
    def can_vary(self) -> bool:
        return strategy.can_vary(*self.host.statements)


@dataclass(frozen=True)
class ShapedPlan:
    shapes: ir.Block
    """The checks and declarations, which also run on meta tensors."""
    launches: Mapping[Target, Launches]


def plan(op: Op, program: Program) -> ShapedPlan:
    sizes = program.sizes
    body = partition.divide(program.body)
    shapes = shape_function.shape_function(body, sizes)
    if Autogen.INPLACE in op.autogen:
        dynamic_shapes.refuse_in_place(shapes)
    if op.handwritten and dynamic_shapes.unknown_results(shapes):
        message = "the results of a hand-written kernel cannot have sizes from data"
        raise Diagnostic(op.handwritten[0].span, message)
    checked = definite_init.host_checks(body)
    bodies = collisions.resolved(definite_init.filled(body, sizes), sizes)
    cpu = gpu = _common(op, program, bodies[Target.SIMD], checked)
    if bodies[Target.CUDA] is not bodies[Target.SIMD]:
        gpu = _common(op, program, bodies[Target.CUDA], checked)
    launches = {Target.SIMD: cpu.on_cpu(), Target.CUDA: gpu.on_gpu(checked)}
    return ShapedPlan(shapes, launches)


def _common(
    op: Op, program: Program, body: ir.Block, checked: list[ir.Expr]
) -> _Common:
    """The passes that are the same for both back ends."""
    sizes = program.sizes
    widened = _accumulated_in_memory(body, sizes)
    body = materialize.tabulated(body, sizes)
    body = bounds.checked(body, sizes)
    body = partition.each(
        dynamic_shapes.before_any(body, _without_host_checks), partition.trimmed
    )
    body = init_elision.fused(body, sizes, checked)
    if stripped := rfactor_columns.in_strips(body, sizes):
        body = init_elision.fused(stripped, sizes, checked)
        widened &= {s.buffer.root for s in stores(*body.statements) if s.combine}
    started = {
        fill.buffer for fill in map(init_elision.Fill.of, body.statements) if fill
    }
    direct = _overwriting(op, program, body)
    body = partition.each(
        partition.each(direct or body, tail_merge.paired), partition.hoisted
    )
    body = partition.each(
        init_elision.unless_replaced(body, sizes), init_elision.by_torch
    )
    stakes = fault_tolerance.Stakes.of(
        op, program.buffers, frozenset(program.buffers) - started
    )
    return _Common(op, program, body, widened, stakes, direct is not None)


@dataclass
class _Common:
    """A body at the point where the back ends part."""

    op: Op
    program: Program
    body: ir.Block
    widened: frozenset[ir.Buffer]
    stakes: fault_tolerance.Stakes
    can_overwrite: bool

    def on_cpu(self) -> Launches:
        fails, direct = can_fail(*self.body.statements), self.can_overwrite
        validated = hoist_checks.validated(self.body) if direct and fails else None
        host = validated or self.body
        if strategy.scatters(*host.statements):
            host = strategy.on_cpu(host)
        else:
            host = partition.each(host, broadcast_index.by_rows)
        host = self._finished(host)
        reached = reach(self.op, self.program.body, host, self.widened)
        fails = fails and not validated
        return Launches(host, self.widened, fails, self.stakes, direct, reached)

    def on_gpu(self, checked: list[ir.Expr]) -> Launches:
        """`checked` holds on the host."""
        host, widened = self.body, self.widened
        results = (b for b in self.program.buffers if b.role is ir.Role.RESULT)
        if any(result.type.is_float for result in results):
            host = fault_attribution.classified(host)
        if strategy.scatters(*host.statements):
            sizes, atomics = self.program.sizes, self.op.allows_atomics
            host = strategy.on_gpu(host, sizes, checked, atomics)
            widened = frozenset(w for w in widened if not _is_updated_once(host, w))
        host, fails = self._finished(host), can_fail(*self.body.statements)
        return Launches(host, widened, fails, self.stakes, self.can_overwrite)

    def _finished(self, host: ir.Block) -> ir.Block:
        if _stages(host) == _stages(self.body):
            return self._shared
        return _finished(self.op, host, self.program.sizes)

    @cached_property
    def _shared(self) -> ir.Block:
        """Most bodies come through both back ends unchanged."""
        return _finished(self.op, self.body, self.program.sizes)


def _stages(body: ir.Block) -> list[ir.Stage]:
    return [statement for statement in ir.walk(body) if isinstance(statement, ir.Stage)]


def _finished(op: Op, body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Tells each stage what may run as lanes, and what the launcher must know."""
    algebra = Algebra.of(body, sizes, wraps=True)
    free_layouts = frozenset(op.layouts)
    body = partition.each(body, lambda s: [surveyed(algebra, s, free_layouts)])
    body = partition.each(body, _without_lanes if op.is_rare else _split)
    return prune(partition.each(partition.each(body, partition.hoisted), _with_fit))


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


def _is_updated_once(body: ir.Block, root: ir.Buffer) -> bool:
    """Whether the schedules that sum a cell's terms apart have left one update."""
    adding: list[Site] = []
    for site in sites(body):
        store = site.access
        if isinstance(store, ir.Store) and store.combine and store.buffer.root is root:
            around = (step.statement for step in site.path)
            is_repeated = any(isinstance(s, ir.For | ir.Loop) for s in around)
            if is_repeated or store.collides or store.is_atomic:
                return False
            adding.append(site)
    return all(are_alternatives(*pair) for pair in combinations(adding, 2))


def _overwriting(op: Op, program: Program, body: ir.Block) -> ir.Block | None:
    if Autogen.INPLACE not in op.autogen:
        return None
    named = {buffer.name: buffer.root for buffer in program.buffers}
    target, result = forms.target(op.schema), op.schema.results[0]
    return in_place.overwriting(
        body, program.sizes, named[target.name], named[result.name]
    )


def _split(stage: ir.Stage) -> list[ir.Statement]:
    assert isinstance(stage, Surveyed)
    return rfactor.split(stage)


def _without_lanes(stage: ir.Stage) -> list[ir.Statement]:
    """Leaves a stage its scalar form alone, which compiles several times faster."""
    assert isinstance(stage, Surveyed)
    return [replace(stage, survey=replace(stage.survey, dense=(), rows=frozenset()))]


def _with_fit(stage: ir.Stage) -> list[ir.Statement]:
    builder = build.Builder(binds_reads=True)
    extents = tuple(builder.bind(extent, "extent") for extent in stage.extents)
    stage = replace(stage, extents=extents)
    terms = Narrowing(stage).terms()
    return [*builder.statements, replace(stage, hints=(*stage.hints, *terms))]
