"""Every pass, in order: from what an op means to the program that is printed.

A shaped kernel goes through four phases:

1. `plan_shaped` partitions it into host code and stages, and resolves collisions.
2. `_optimize` makes the stages safe, and improves them for any back end.
3. `_plan_for_cpu` and `_plan_for_gpu` schedule the scatters, and `_schedule` the rest.
4. `_lower_for_cpu` and `_lower_for_gpu` compile each stage into its versions.

A pointwise op needs only `plan_pointwise`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from opforge import ir
from opforge.analysis.accesses import can_fail, stores
from opforge.analysis.cost import block_cost
from opforge.analysis.symbolic_int import Algebra
from opforge.analysis.uniformity import Uniformity
from opforge.analysis.vector_axes import choose_schedule
from opforge.ir.builtins import Target
from opforge.ir.plans import Launches, PointwisePlan, PointwisePlans, ShapedPlan
from opforge.ir.programs import Kernel, Program
from opforge.loops.materialize import materialize_subscripts
from opforge.loops.rfactor import split_reductions
from opforge.loops.rfactor_columns import split_column_sums
from opforge.lower import dynamic_shapes, init_elision
from opforge.lower.bounds import insert_bounds_checks
from opforge.lower.definite_init import ensure_initialized, host_checks
from opforge.lower.hoist_checks import hoist_checks
from opforge.lower.in_place import overwrite_target
from opforge.lower.partition import (
    drop_unused_axes,
    hoist_invariants,
    map_stages,
    partition,
)
from opforge.lower.shape_function import Symbols, extract_shape_function
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.licm import hoist_uniform_code
from opforge.opt.tail_merge import merge_tails
from opforge.reduce import strategy, upcast
from opforge.reduce.collisions import resolve_collisions
from opforge.reduce.partial_upcast import find_partial_upcast
from opforge.spec.declarations import Autogen, Op
from opforge.spec.diagnostics import Diagnostic
from opforge.target import pointwise, vectorize
from opforge.target.allocate import allocate_scratch, promote_to_shared_memory
from opforge.target.broadcast_index import version_broadcast_index
from opforge.target.fault_attribution import mark_untraced_checks
from opforge.target.fault_tolerance import InitialState, tolerate_faults
from opforge.target.launch_info import describe_launch
from opforge.target.lower_reductions import lower_reductions
from opforge.target.narrow_indices import bound_indices, narrow_indices
from opforge.target.predicate import predicate, predicate_version
from opforge.target.prefetch import prefetch_indexed_rows, prefetch_next_row
from opforge.target.raw_copies import mark_raw_copies
from opforge.target.register_pressure import serialize_lanes
from opforge.target.speculation import speculate
from opforge.target.vectorize import map_versions
from opforge.target.version_loops import version_loops_on_cpu, version_loops_on_gpu
from opforge.transform.autodiff.formulas import Derivatives
from opforge.transform.autodiff.masked_ops import masked_schema

_ALL, _ROWS = tuple(ir.VersionKind), (ir.VersionKind.ROWS,)


def plan_shaped(op: Op, program: Program) -> ShapedPlan:
    sizes = program.sizes
    body = partition(program.body)

    shapes = extract_shape_function(body, sizes)
    is_dynamic = bool(dynamic_shapes.unknown_results(shapes))
    if Autogen.INPLACE in op.autogen:
        dynamic_shapes.refuse_in_place(shapes)
    if op.handwritten and is_dynamic:
        message = "the results of a hand-written kernel cannot have sizes from data"
        raise Diagnostic(op.handwritten[0].span, message)

    checked = host_checks(body)
    body = ensure_initialized(body, sizes)
    bodies = resolve_collisions(body, sizes)
    cpu = gpu = _optimize(op, program, bodies[Target.SIMD], checked)
    if bodies[Target.CUDA] is not bodies[Target.SIMD]:
        gpu = _optimize(op, program, bodies[Target.CUDA], checked)
    launches = {
        Target.SIMD: _plan_for_cpu(cpu),
        Target.CUDA: _plan_for_gpu(gpu, checked),
    }
    symbolic = Symbols(shapes, op.symbolic_arguments)
    return ShapedPlan(shapes, symbolic, is_dynamic, launches)


def _optimize(
    op: Op, program: Program, body: ir.Block, checked: list[ir.Expr]
) -> _Optimized:
    """`checked` holds on the host."""
    sizes = program.sizes
    widened = upcast.accumulated_in_memory(body, sizes)
    body = materialize_subscripts(body, sizes)
    body = insert_bounds_checks(body, sizes)
    body = dynamic_shapes.drop_shape_checks(body)
    body = map_stages(body, drop_unused_axes)
    body = init_elision.fuse_fills(body, sizes, checked)
    if split := split_column_sums(body, sizes):
        body = init_elision.fuse_fills(split, sizes, checked)
        widened &= {s.buffer.root for s in stores(*body.statements) if s.combine}
    initial_state = InitialState.of(op, program, body)
    direct = overwrite_target(op, program, body)
    body = map_stages(direct or body, merge_tails)
    body = map_stages(body, hoist_invariants)
    body = init_elision.skip_overwritten_fills(body, sizes)
    body = map_stages(body, init_elision.delegate_fill)
    return _Optimized(op, program, body, widened, initial_state, direct is not None)


def _plan_for_cpu(given: _Optimized) -> Launches:
    host, widened = given.body, given.widened
    fails = can_fail(*host.statements)
    if given.can_overwrite and fails and (checked_first := hoist_checks(host)):
        host, fails = checked_first, False
    if strategy.scatters(*host.statements):
        host = strategy.schedule_scatters_on_cpu(host)
    else:
        host = map_stages(host, version_broadcast_index)
    host = given.schedule(host)
    partial_upcast = find_partial_upcast(given.op, given.program.body, host, widened)
    host = _lower_for_cpu(host, has_upcasts=bool(widened))
    varies = strategy.can_vary(*host.statements)
    return Launches(host, widened, fails, given.can_overwrite, varies, partial_upcast)


def _plan_for_gpu(given: _Optimized, checked: list[ir.Expr]) -> Launches:
    host, widened, program = given.body, given.widened, given.program
    fails = can_fail(*host.statements)
    if any(b.role is ir.Role.RESULT and b.type.is_float for b in program.buffers):
        host = mark_untraced_checks(host)
    if strategy.scatters(*host.statements):
        atomics = given.op.allows_atomics
        host = strategy.schedule_scatters_on_gpu(host, program.sizes, checked, atomics)
        widened = frozenset(w for w in widened if not upcast.is_updated_once(host, w))
    host = given.schedule(host)
    host = _lower_for_gpu(host, given.initial_state)
    varies = strategy.can_vary(*host.statements)
    return Launches(host, widened, fails, given.can_overwrite, varies)


def _schedule(op: Op, host: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    algebra = Algebra.of(host, sizes, wraps=True)

    def choose(stage: ir.Stage) -> list[ir.Statement]:
        schedule = choose_schedule(algebra, stage, frozenset(op.layouts))
        if op.is_rare:  # The scalar version alone compiles several times faster.
            schedule = replace(schedule, vector_axes=(), row_loops=frozenset())
        return [replace(stage, schedule=schedule)]

    host = map_stages(host, choose)
    if not op.is_rare:
        host = map_stages(host, split_reductions)
    host = map_stages(host, hoist_invariants)
    host = map_stages(host, bound_indices)
    return eliminate_dead_code(host)


def _lower_for_cpu(host: ir.Block, *, has_upcasts: bool) -> ir.Block:
    host = allocate_scratch(host)
    host = map_stages(host, vectorize.create_versions)
    host = map_versions(host, lower_reductions, _ALL)
    host = map_versions(host, vectorize.fuse_row_loops, _ROWS)
    host = map_versions(host, vectorize.vectorize_loops, _ROWS)
    host = map_stages(host, vectorize.vectorize_axes_on_cpu)
    host = map_versions(host, narrow_indices)
    host = map_versions(host, predicate_version)
    host = map_versions(host, version_loops_on_cpu)
    host = map_versions(host, prefetch_indexed_rows)
    if not has_upcasts:
        host = map_versions(host, mark_raw_copies)
    return map_stages(host, partial(describe_launch, target=Target.SIMD))


def _lower_for_gpu(host: ir.Block, state: InitialState) -> ir.Block:
    host = allocate_scratch(host)
    host = map_stages(host, vectorize.create_versions)
    host = map_versions(host, partial(tolerate_faults, initial=state), _ALL)
    host = map_versions(host, lower_reductions, _ALL)
    host = map_versions(host, vectorize.fuse_row_loops, _ROWS)
    host = map_versions(host, vectorize.elect_leader, _ROWS)
    host = map_versions(host, vectorize.vectorize_loops, _ROWS)
    host = map_stages(host, vectorize.vectorize_axes_on_gpu)
    host = map_versions(host, narrow_indices)
    host = map_versions(host, predicate_version)
    host = map_versions(host, version_loops_on_gpu, _ROWS)
    host = map_versions(host, serialize_lanes)
    host = map_versions(host, prefetch_next_row, _ROWS)
    host = map_stages(host, promote_to_shared_memory)
    host = map_versions(host, speculate)
    describe = partial(describe_launch, target=Target.CUDA, keeps_target=state.is_kept)
    return map_stages(host, describe)


@dataclass
class _Optimized:
    """A kernel at the point where the back ends part."""

    op: Op
    program: Program
    body: ir.Block
    widened: frozenset[ir.Buffer]
    initial_state: InitialState
    can_overwrite: bool

    def schedule(self, host: ir.Block) -> ir.Block:
        """Most bodies come through both back ends unchanged, and are scheduled once."""
        if _stages(host) == _stages(self.body):
            return self._scheduled
        return _schedule(self.op, host, self.program.sizes)

    @cached_property
    def _scheduled(self) -> ir.Block:
        return _schedule(self.op, self.body, self.program.sizes)


def _stages(body: ir.Block) -> list[ir.Stage]:
    return [statement for statement in ir.walk(body) if isinstance(statement, ir.Stage)]


def plan_pointwise(forward: Kernel, derivatives: Derivatives | None) -> PointwisePlans:
    """Each kernel for the CPU and CUDA, and the formulas also as tensor ops."""
    compiled = [forward, derivatives.fused] if derivatives else [forward]
    recorded = derivatives.as_tensor_ops if derivatives else []
    plans = {}
    for kernels, targets in (
        (compiled, (Target.SIMD, Target.CUDA)),
        (recorded, (Target.TENSOR,)),
    ):
        functions = {v.function.body: v.function for k in kernels for v in k.variants}
        for body, function in functions.items():
            for target, plan in zip(
                targets, plan_function(function, targets), strict=True
            ):
                plans[body, target] = plan
    return plans


def plan_function(
    function: ir.Function, targets: Iterable[Target]
) -> Iterator[PointwisePlan]:
    inputs = function.inputs
    prologue, hoisted = hoist_uniform_code(function.body, inputs.values())
    cost = block_cost(hoisted)
    for target in targets:
        body = hoisted
        if target in pointwise.SKIP_ABOVE:
            uniformity = Uniformity(body, inputs.values())
            body = predicate(body, uniformity, pointwise.SKIP_ABOVE[target])
            body = eliminate_dead_code(body)
        read = set(ir.free_variables(body))
        calls = (s for s in ir.walk(body) if isinstance(s, ir.Invoke))
        masked = (call.op for call in calls if call.where is not ir.TRUE)
        yield PointwisePlan(
            function.dtype,
            prologue,
            {position: var for position, var in inputs.items() if var in read},
            body,
            Uniformity(body, inputs.values()),
            can_fail(*body.statements),
            pointwise.grain(cost),
            is_heavy=cost > pointwise.HEAVY_COST,
            masked={op: masked_schema(op.schema) for op in masked},
        )
