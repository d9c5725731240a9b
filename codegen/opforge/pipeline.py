"""Every pass, in order: from what an op means to the program that is printed.

A shaped kernel goes through four phases:

1. `plan_shaped` partitions it into host code and stages, and resolves collisions.
2. `_optimize` makes the stages safe, and improves them for any back end.
3. `_plan_for_cpu` and `_plan_for_gpu` schedule the scatters, and `_schedule` the rest.
4. `_lower_for_cpu` and `_lower_for_gpu` compile each stage into its versions.

A pointwise op needs only `plan_pointwise`. Each pass runs through a `PassManager`,
under its function's name, and `opforge explain OP --dump-ir` shows the IR after it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec

from opforge import ir
from opforge.analysis import accesses
from opforge.analysis.accesses import can_fail, stores
from opforge.analysis.cost import block_cost
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.analysis.uniformity import Uniformity
from opforge.analysis.vector_axes import choose_schedule
from opforge.ir.builtins import Target
from opforge.ir.plans import Launches, PointwisePlan, PointwisePlans, ShapedPlan
from opforge.ir.programs import Derivatives, Kernel, Program
from opforge.ir.remarks import Remark, recording
from opforge.loops.channels import spread_channels
from opforge.loops.coalesce import coalesce_loops
from opforge.loops.fuse import fuse_reductions
from opforge.loops.online_softmax import fuse_peak_and_mass, unfuse_within_chunks
from opforge.loops.pack import pack_tables
from opforge.loops.pin import pin_loops
from opforge.loops.relayout import transpose_contracted, transpose_weights
from opforge.loops.reorder import drop_unused_axes
from opforge.loops.rfactor import split_reductions
from opforge.loops.row_sums import sum_tables_by_rows
from opforge.loops.table_order import order_tables
from opforge.lower import dynamic_shapes, in_place, init_elision
from opforge.lower.axis_tables import separate_checks, tabulate_axes
from opforge.lower.bounds import check_quotients_ahead, insert_bounds_checks
from opforge.lower.definite_init import ensure_initialized
from opforge.lower.hoist_checks import hoist_checks, hoist_checks_above_writes
from opforge.lower.partition import hoist_invariants, partition
from opforge.lower.shape_function import Symbols, extract_shape_function
from opforge.lower.unsaved_winners import skip_unsaved_winners
from opforge.opt.code_motion import hoist_loads
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.factor_sums import factor_sums
from opforge.opt.licm import hoist_uniform_code
from opforge.opt.nest_invariants import hoist_from_nests
from opforge.opt.reciprocals import multiply_by_reciprocals
from opforge.opt.tail_merge import merge_tails
from opforge.passes import PassManager
from opforge.reduce import strategy, upcast
from opforge.reduce.collisions import resolve_collisions
from opforge.reduce.column_sums import split_column_sums
from opforge.reduce.partial_upcast import find_partial_upcast
from opforge.reduce.polyphase import gather_windows
from opforge.reduce.sampled import sink_channels
from opforge.spec.declarations import Autogen, Op
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.forms import masked_schema
from opforge.target import pointwise, sweeps, vectorize
from opforge.target.allocate import allocate_scratch, promote_to_shared_memory
from opforge.target.barriers import insert_barriers
from opforge.target.broadcast_index import version_broadcast_index
from opforge.target.extremes import relax_extremes
from opforge.target.fault_attribution import mark_untraced_checks
from opforge.target.fault_tolerance import InitialState, tolerate_faults
from opforge.target.gpu_versions import drop_unfit_versions, vectorize_axes_on_gpu
from opforge.target.hoist_draws import hoist_draws
from opforge.target.kept_rows import keep_rows, rereads_rows, version_kept_rows
from opforge.target.launch_info import count_nested_loops, describe_launch
from opforge.target.lower_reductions import lower_reductions
from opforge.target.narrow_indices import bound_indices, narrow_indices
from opforge.target.narrow_winners import narrow_winners
from opforge.target.packed import narrow_fields, share_quotients
from opforge.target.predicate import predicate, predicate_version
from opforge.target.prefetch import prefetch_indexed_rows
from opforge.target.raw_copies import mark_raw_copies
from opforge.target.register_pressure import serialize_lanes
from opforge.target.register_tiles import create_tiles, jam_tiles
from opforge.target.row_prefetch import prefetch_long_rows, prefetch_next_rows
from opforge.target.searches import order_searches
from opforge.target.speculation import speculate
from opforge.target.version_loops import version_loops

_P = ParamSpec("_P")
_ALL, _ROWS = tuple(ir.VersionKind), (ir.VersionKind.ROWS,)
_VECTORIZED = (ir.VersionKind.AXIS, ir.VersionKind.ROWS, ir.VersionKind.POINTS)
_PHASES = {Target.SIMD: "cpu", Target.CUDA: "cuda", Target.TENSOR: "tensor ops"}
_SHARED = "cpu and cuda"


def plan_shaped(op: Op, program: Program) -> ShapedPlan:
    host, sizes = _Host.start(op, program, _SHARED), program.sizes
    host.run(partition)

    shapes = host.fork("shape function")
    shapes.run(extract_shape_function, sizes)
    is_dynamic = bool(dynamic_shapes.unknown_results(shapes.code))
    if Autogen.INPLACE in op.autogen:
        dynamic_shapes.refuse_in_place(shapes.code)
    if op.handwritten and is_dynamic:
        message = "the results of a hand-written kernel cannot have sizes from data"
        raise Diagnostic(op.handwritten[0].span, message)
    if op.schema.written and is_dynamic:
        message = "an op that writes to its arguments has no results sized by data"
        raise Diagnostic(op.schema.written[0].span, f"{message}; make two ops of it")

    checked = accesses.checked(*host.code.statements)
    host.run(ensure_initialized, sizes)
    host.run(gather_windows, sizes)
    with recording("resolve_collisions", host.remarks):
        bodies = resolve_collisions(host.code, sizes)

    def optimize(phase: str, target: Target) -> _Optimized:
        own = host.fork(phase)
        own.update("resolve_collisions", bodies[target])
        return _optimize(own, program, checked)

    if bodies[Target.SIMD] is bodies[Target.CUDA]:
        cpu = gpu = optimize(_SHARED, Target.SIMD)
    else:
        cpu, gpu = optimize("cpu", Target.SIMD), optimize("cuda", Target.CUDA)
    launches = {
        Target.SIMD: _plan_for_cpu(cpu, checked),
        Target.CUDA: _plan_for_gpu(gpu, checked),
    }
    symbolic = Symbols(shapes.code, op.symbolic_arguments)
    return ShapedPlan(shapes.code, symbolic, is_dynamic, launches)


def _optimize(host: _Host, program: Program, checked: list[ir.Expr]) -> _Optimized:
    """`checked` holds on the host."""
    op, sizes = host.op, program.sizes
    widened = upcast.accumulated_in_memory(host.code, sizes)
    host.on_stages(pin_loops)
    keeps_values = bool(op.schema.written) or Autogen.INPLACE in op.autogen
    host.run(tabulate_axes, sizes, keeps_values=keeps_values)
    host.run(insert_bounds_checks, sizes)
    if op.schema.written:
        host.run(in_place.spare_written_arguments)
    host.run(dynamic_shapes.drop_shape_checks)
    host.on_stages(drop_unused_axes)
    host.on_stages(separate_checks)
    host.run(init_elision.fuse_fills, sizes, checked)
    if host.run(split_column_sums, sizes):
        host.run(init_elision.fuse_fills, sizes, checked)
        widened &= {s.buffer.root for s in stores(*host.code.statements) if s.combine}
    initial_state = InitialState.of(op, program, host.code)
    if written := [buffer for buffer in program.buffers if buffer.is_written]:
        fresh = initial_state.fresh.difference(written)
        initial_state = InitialState(fresh, written[0], in_place.IS_IN_PLACE)
    can_overwrite = host.run(in_place.overwrite_target, op, program)
    host.on_bodies(merge_tails)
    host.on_stages(check_quotients_ahead)
    host.on_stages(hoist_invariants)
    host.on_bodies(factor_sums)
    host.run(fuse_reductions)
    host.run(init_elision.skip_overwritten_fills, sizes)
    host.on_stages(init_elision.delegate_fill)
    host.run(skip_unsaved_winners)
    return _Optimized(host, program, widened, initial_state, can_overwrite)


def _plan_for_cpu(given: _Optimized, checked: list[ir.Expr]) -> Launches:
    host, widened = given.host.fork("cpu"), given.widened
    fails = can_fail(*host.code.statements)
    can_overwrite = given.can_overwrite
    if can_overwrite and fails and host.run(hoist_checks):
        fails = False
    if host.op.schema.written:
        can_overwrite = host.run(hoist_checks_above_writes)
        _remark_on_writes(host, can_overwrite)
    host.on_stages(sink_channels)
    slices = find_partial_upcast(host.op, given.program.body, host.code, widened)
    if strategy.scatters(*host.code.statements):
        sizes, layouts = given.program.sizes, frozenset(host.op.layouts)
        host.run(strategy.schedule_scatters_on_cpu, sizes, checked, layouts)
    else:
        host.on_stages(version_broadcast_index)
    given.schedule(host, Target.SIMD)
    _lower_for_cpu(host, has_upcasts=bool(widened))
    varies = strategy.can_vary(*host.code.statements)
    remarks = host.remarks_for(Target.SIMD)
    return Launches(host.code, widened, fails, can_overwrite, varies, remarks, slices)


def _plan_for_gpu(given: _Optimized, checked: list[ir.Expr]) -> Launches:
    host, widened, program = given.host.fork("cuda"), given.widened, given.program
    fails = can_fail(*host.code.statements)
    can_overwrite = given.can_overwrite
    needs_alarm = any(
        b.role is ir.Role.RESULT and b.type.is_float for b in program.buffers
    )
    if host.op.schema.written:
        can_overwrite = not in_place.spreads_faults(host.code)
        needs_alarm |= not can_overwrite
        _remark_on_writes(host, can_overwrite)
    if needs_alarm:
        host.run(mark_untraced_checks)
    if strategy.scatters(*host.code.statements):
        atomics = host.op.allows_atomics
        host.run(strategy.schedule_scatters_on_gpu, program.sizes, checked, atomics)
        widened -= {w for w in widened if upcast.is_updated_once(host.code, w)}
    given.schedule(host, Target.CUDA)
    _lower_for_gpu(host, given.initial_state)
    varies = strategy.can_vary(*host.code.statements)
    remarks = host.remarks_for(Target.CUDA)
    return Launches(host.code, widened, fails, can_overwrite, varies, remarks)


def _remark_on_writes(host: _Host, is_direct: bool) -> None:
    with recording("write_arguments", host.remarks):
        in_place.remark_on_writes(is_direct)


def _schedule(host: _Host, given: _Optimized, target: Target) -> None:
    sizes = given.program.sizes
    if host.op.layouts:
        host.on_stages(spread_channels)
    host.on_stages(coalesce_loops)
    host.run(sweeps.prepare_sequences, target)
    op, ints = host.op, SymbolicInts.of(host.code, sizes, wraps=True)

    def choose(stage: ir.Stage) -> ir.Schedule:
        return choose_schedule(ints, stage, frozenset(op.layouts), target)

    def choose_vector_axes(stage: ir.Stage) -> list[ir.Statement]:
        schedule = choose(stage)
        grids = (loop.index for loop in ir.find(ir.For, stage) if loop.is_grid)
        if op.is_rare and not (stage.schedule or schedule.row_loops.isdisjoint(grids)):
            schedule = replace(schedule, vector_axes=())  # Rows are mostly dense.
        return [replace(stage, schedule=schedule)]

    host.run(sweeps.schedule_sequences, choose, target)
    host.run(order_tables)
    host.on_stages(sum_tables_by_rows)
    host.on_stages(choose_vector_axes)
    host.on_stages(hoist_from_nests)
    host.run(hoist_loads, sizes)
    host.on_stages(transpose_contracted)
    host.on_stages(transpose_weights, frozenset(op.layouts))
    host.on_stages(multiply_by_reciprocals)
    unsplit = host.code
    host.on_stages(fuse_peak_and_mass)
    host.on_stages(split_reductions)
    host.on_stages(unfuse_within_chunks)
    host.on_stages(hoist_invariants)
    if not op.is_rare:
        host.run(keep_rows, unsplit, target, given.widened)
    host.on_stages(bound_indices)
    host.run(eliminate_dead_code)
    host.run(pack_tables)


def _lower_for_cpu(host: _Host, *, has_upcasts: bool) -> None:
    host.run(allocate_scratch)
    host.on_stages(vectorize.create_versions)
    host.on_stages(version_kept_rows)
    host.on_versions(_ROWS, sweeps.lower_sweeps)
    host.on_versions(_ALL, order_searches)
    host.on_versions(_ALL, lower_reductions)
    host.on_versions(_ROWS, vectorize.vectorize_loops)
    host.on_stages(vectorize.vectorize_axes_on_cpu)
    if not host.op.is_rare:
        host.on_stages(create_tiles, Target.SIMD)
    host.on_versions(_VECTORIZED, narrow_indices)
    host.on_versions(_VECTORIZED, narrow_winners)
    host.on_versions(_VECTORIZED, share_quotients, Target.SIMD)
    host.on_versions(_VECTORIZED, narrow_fields)
    host.on_versions(_VECTORIZED, predicate_version)
    host.on_stages(jam_tiles, Target.SIMD)
    if not host.op.is_rare:
        host.on_versions(_VECTORIZED, version_loops, Target.SIMD)
    host.on_versions(_VECTORIZED, prefetch_indexed_rows)
    host.on_stages(prefetch_next_rows, Target.SIMD)
    if not has_upcasts:
        host.on_versions(_VECTORIZED, mark_raw_copies)
    host.on_stages(count_nested_loops)
    host.on_stages(describe_launch, target=Target.SIMD)


def _lower_for_gpu(host: _Host, state: InitialState) -> None:
    host.run(allocate_scratch)
    host.on_stages(vectorize.create_versions)
    host.on_stages(version_kept_rows)
    host.on_versions(_ROWS, sweeps.lower_sweeps)
    host.on_versions(_ALL, tolerate_faults, initial=state)
    host.on_versions(_ALL, order_searches)
    host.on_versions(_ALL, lower_reductions)
    host.on_versions(_ROWS, relax_extremes)
    host.on_versions(_ROWS, vectorize.elect_leader)
    host.on_stages(insert_barriers)
    host.on_versions(_ROWS, vectorize.vectorize_loops)
    host.on_stages(vectorize_axes_on_gpu)
    if not host.op.is_rare:
        host.on_stages(create_tiles, Target.CUDA)
    host.on_stages(drop_unfit_versions)
    host.on_versions(_VECTORIZED, narrow_indices)
    host.on_versions(_VECTORIZED, narrow_winners)
    host.on_versions(_VECTORIZED, share_quotients, Target.CUDA)
    host.on_versions(_VECTORIZED, narrow_fields)
    host.on_versions(_VECTORIZED, predicate_version)
    host.on_stages(jam_tiles, Target.CUDA)
    if not host.op.is_rare:
        host.on_versions(_ROWS, version_loops, Target.CUDA)
    host.on_versions(_VECTORIZED, serialize_lanes)
    host.on_stages(prefetch_next_rows, Target.CUDA)
    host.on_stages(prefetch_long_rows)
    host.on_stages(promote_to_shared_memory)
    host.on_versions(_VECTORIZED, speculate)
    host.on_stages(describe_launch, target=Target.CUDA, keeps_target=state.is_kept)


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
            for target, plan in plan_function(forward.op, function, targets).items():
                plans[body, target] = plan
    return plans


def plan_function(
    op: Op, function: ir.Function, targets: Sequence[Target]
) -> dict[Target, PointwisePlan]:
    inputs = function.inputs
    shared = PassManager.start(op, function, " and ".join(_PHASES[t] for t in targets))
    if Target.TENSOR not in targets:
        shared.run(merge_tails)
    prologue, hoisted = hoist_uniform_code(shared.code, inputs.values())
    shared.update("hoist_uniform_code", hoisted, prologue.statements)
    cost = block_cost(hoisted)
    plans = {}
    for target in targets:
        element = shared.fork(_PHASES[target])
        if target in pointwise.SKIP_ABOVE:
            uniformity = Uniformity(element.code, inputs.values())
            element.run(predicate, uniformity, pointwise.SKIP_ABOVE[target])
            element.run(eliminate_dead_code)
        if target is Target.CUDA and op.unkeyed:
            element.run(hoist_draws)
        body = element.code
        with recording("plan_pointwise", element.remarks):
            pointwise.remark_on_launch(prologue, body, target)
        read = set(ir.free_variables(body))
        calls = (s for s in ir.walk(body) if isinstance(s, ir.Invoke))
        masked = (call.op for call in calls if call.where is not ir.TRUE)
        plans[target] = PointwisePlan(
            function.dtype,
            prologue,
            {position: var for position, var in inputs.items() if var in read},
            body,
            Uniformity(body, inputs.values()),
            can_fail(*body.statements),
            pointwise.grain(cost),
            is_heavy=cost > pointwise.HEAVY_COST,
            masked={callee: masked_schema(callee.schema) for callee in masked},
            remarks=element.remarks_for(target),
        )
    return plans


class _Host(PassManager):
    """Host code. A pass may take all of it, or a stage or a version at a time."""

    def on_stages(
        self,
        pass_: Callable[Concatenate[ir.Stage, _P], Iterable[ir.Statement]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        self.apply(
            pass_.__name__,
            lambda host: ir.map_stages(host, lambda s: pass_(s, *args, **kwargs)),
        )

    def on_bodies(self, pass_: Callable[[ir.Block], ir.Block]) -> None:
        def change(stage: ir.Stage) -> list[ir.Statement]:
            return [replace(stage, body=pass_(stage.body))]

        self.apply(pass_.__name__, lambda host: ir.map_stages(host, change))

    def on_versions(
        self,
        kinds: Collection[ir.VersionKind],
        pass_: Callable[Concatenate[ir.Version, _P], ir.Version],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        self.apply(
            pass_.__name__,
            lambda host: ir.map_versions(
                host, lambda v: pass_(v, *args, **kwargs), kinds
            ),
        )


@dataclass
class _Optimized:
    """A kernel at the point where the back ends part."""

    host: _Host
    program: Program
    widened: frozenset[ir.Buffer]
    initial_state: InitialState
    can_overwrite: bool
    _scheduled: tuple[ir.Block, list[Remark]] | None = None

    def schedule(self, host: _Host, target: Target) -> None:
        """Most bodies come through both back ends unchanged, and are scheduled once."""
        stages = _stages(host.code)
        if stages != _stages(self.host.code) or sweeps.has_recurrences(*stages):
            _schedule(host, self, target)
        elif self._scheduled:
            code, remarks = self._scheduled
            host.remarks += remarks
            host.update("reuse_cpu_schedule", code)
        else:
            host.code, earlier = self.host.code, len(host.remarks)
            _schedule(host, self, target)
            if not any(
                s.schedule and (s.schedule.has_barriers or rereads_rows(s))
                for s in _stages(host.code)
            ):
                self._scheduled = host.code, host.remarks[earlier:]


def _stages(body: ir.Block) -> list[ir.Stage]:
    return ir.find(ir.Stage, *body.statements)
