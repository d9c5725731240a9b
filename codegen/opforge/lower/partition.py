"""Divides a program between the host and its stages, and gives each stage its grid."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Dependence, can_fail, loads, ranges, stores
from opforge.ir import builder as build
from opforge.ir import trip_counts
from opforge.ir.builtins import Target
from opforge.ir.index_math import ZERO, add, every, less, scratch, when
from opforge.ir.remarks import Slowdown, remark
from opforge.lower import dynamic_shapes
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.licm import hoist_uniform_code
from opforge.opt.slicing import clone
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES

_ANY_STAGE = ir.Stage((), (), ir.Block())
_MANY_LAUNCHES = Slowdown(
    "each pass of a loop around a grid is a launch",
    "put the loop inside the grid, if no point reads what another wrote",
)


def partition(body: ir.Block) -> ir.Block:
    started = ir.rewrite(
        ir.Block(tuple(map(_reorder_scatter, body.statements))), _expand_initializer
    )
    divided = _Partitioner(dynamic_shapes.behind_sizes(started)).block(started)
    assert divided is not None
    _remark_on_host(divided)
    return map_stages(map_stages(divided, hoist_invariants), _collapse_grids)


def _remark_on_host(host: ir.Block) -> None:
    for statement in ir.walk(map_stages(host, lambda _: [_ANY_STAGE])):
        if isinstance(statement, ir.Load):
            remark(f"the host reads a size back: {statement.var.name}")
        elif isinstance(statement, ir.For | ir.Loop) and _ANY_STAGE in ir.within(
            statement
        ):
            choice = "the host runs a loop around some of the stages"
            remark(choice, target=Target.SIMD)
            remark(choice, _MANY_LAUNCHES, Target.CUDA)


def map_stages(
    body: ir.Block, change: Callable[[ir.Stage], Iterable[ir.Statement]]
) -> ir.Block:
    """The host's code with each stage replaced."""
    statements: list[ir.Statement] = []
    for statement in body.statements:
        if isinstance(statement, ir.Stage):
            statements += change(statement)
        elif ir.blocks(statement):
            statements.append(
                ir.map_blocks(statement, lambda inner: map_stages(inner, change))
            )
        else:
            statements.append(statement)
    return ir.Block(tuple(statements), body.yields)


def hoist_invariants(stage: ir.Stage) -> list[ir.Statement]:
    """A stage after the work that the host can do for it."""
    prologue, body = hoist_uniform_code(stage.body, stage.indices)
    statements = list(prologue.statements)
    if body.statements:
        statements.append(replace(stage, body=body))
    if not can_fail(*prologue.statements):
        return statements
    return when(every(less(ZERO, extent) for extent in stage.extents), *statements)


def drop_unused_axes(stage: ir.Stage) -> list[ir.Statement]:
    """A stage that only checks need not run along the axes that its checks ignore."""
    body = eliminate_dead_code(stage.body)
    if not body.statements:
        return []
    if stores(*body.statements):
        return [replace(stage, body=body)]
    used = ir.free_variables(body)
    kept = [loop for loop in ranges(stage) if loop.index in used]
    rest = (less(ZERO, loop.stop) for loop in ranges(stage) if loop not in kept)
    indices, extents = tuple(r.index for r in kept), tuple(r.stop for r in kept)
    return when(every(rest), ir.Stage(indices, extents, body))


def _collapse_grids(stage: ir.Stage) -> list[ir.Statement]:
    """Takes a nested grid into the stage's own, if what is ahead is cheap to redo."""
    match stage.body.statements:
        case [*before, ir.For(index, start, stop, body) as loop] if (
            loop.is_grid
            and len(stage.indices) < MAX_AXES
            and Dependence(stage).is_host(start, stop)
            and not any(
                isinstance(s, ir.Store | ir.For | ir.Loop) for s in ir.within(*before)
            )
        ):
            # The checks ahead of an empty grid are still made.
            checks = drop_unused_axes(replace(stage, body=ir.Block(tuple(before))))
            if checks:
                alone = clone(ir.Block(tuple(checks)), {}).statements
                checks = when(build.negation(less(start, stop)), *alone)
            if (first := add(start, index)) is not index:
                own = ir.Var(index.name, index.type)
                before.append(ir.Let(own, first))
                body = ir.substitute(body, {index: own})
            inner = ir.Block((*before, *body.statements))
            extents = (*stage.extents, trip_counts.trip_count(start, stop))
            whole = ir.Stage((*stage.indices, index), extents, inner)
            return [*checks, *_collapse_grids(whole)]
    return [stage]


def fill_stage(buffer: ir.Buffer, start: ir.Expr | ir.Buffer) -> ir.Stage:
    element = tuple(ir.Var("cell", DType.i64) for _ in buffer.shape)
    statements: list[ir.Statement] = []
    if isinstance(start, ir.Buffer):
        loaded = ir.Var(f"{start.name}_value", start.type)
        statements.append(ir.Load(loaded, start, element))
        start = build.cast(loaded, buffer.type)
    statements.append(ir.Store(buffer, element, start))
    return ir.Stage(element, buffer.shape, ir.Block(tuple(statements)))


def _expand_initializer(statement: ir.Statement) -> list[ir.Statement]:
    if isinstance(statement, ir.Declare) and statement.start is not None:
        return [
            replace(statement, start=None),
            fill_stage(statement.buffer, statement.start),
        ]
    return [statement]


def _reorder_scatter(loop: ir.Statement) -> ir.Statement:
    """A `range` that only scatters is a grid, but for the order of its sums."""
    if not isinstance(loop, ir.For) or loop.carried or loop.order is ir.Order.ANY:
        return loop
    ways = {(store.buffer.root, store.combine) for store in stores(loop)}
    written = {root for root, combine in ways if combine}
    is_read = any(load.buffer.root in written for load in loads(loop))
    elements = (subscript for store in stores(loop) for subscript in store.subscripts)
    scatters = Dependence(ir.Stage((), (), ir.Block((loop,)))).is_data(*elements)
    is_free = scatters and len(written) == len(ways) and not is_read
    return replace(loop, order=ir.Order.ANY) if is_free else loop


def _is_grid(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Stage) or (
        isinstance(statement, ir.For) and statement.is_grid
    )


class _Partitioner:
    """A value that one stage computes for another travels in a 0-d tensor."""

    def __init__(self, fetched: set[ir.Var]) -> None:
        self._fetched = fetched
        self._scalars: dict[ir.Var, ir.Buffer] = {}

    def block(self, block: ir.Block) -> ir.Block | None:
        """None if the host cannot know what the block yields."""
        done: list[ir.Statement] = []
        pending: list[ir.Statement] = []

        def launch(rest: int) -> None:
            later = ir.free_variables(ir.Block(block.statements[rest:]))
            done.extend(self._stage(pending, later) if pending else ())
            pending.clear()

        for position, statement in enumerate(block.statements):
            hosted = self._on_host(statement)
            # What only computes on the host goes ahead of the stage being gathered.
            if any(map(_is_grid, ir.within(hosted) if hosted else [statement])):
                launch(position)
            if hosted:
                done.append(hosted)
                continue
            pending.append(statement)
            for var in ir.defined(statement):
                self._scalars[var] = scratch(var.name, var.type, ()).buffer
            fetched = [var for var in ir.defined(statement) if var in self._fetched]
            if _is_grid(statement) or fetched:
                launch(position + 1)
            done += [ir.Load(var, self._scalars.pop(var), ()) for var in fetched]
        launch(len(block.statements))
        return (
            None
            if self._is_data(*block.yields)
            else ir.Block(tuple(done), block.yields)
        )

    def _is_data(self, *values: ir.Expr) -> bool:
        return not self._scalars.keys().isdisjoint(ir.variables(*values))

    def _on_host(self, statement: ir.Statement) -> ir.Statement | None:
        """The statement as the host runs it, if it does."""
        reads_data = self._is_data(*ir.expressions(statement))
        if isinstance(statement, ir.Declare) and reads_data:
            raise dynamic_shapes.misplaced(statement)
        inner = list(ir.within(statement))
        if not self._is_data(*ir.free_variables(ir.Block((statement,)))) and not any(
            isinstance(s, ir.Access) for s in inner
        ):
            return statement
        if reads_data or _is_grid(statement) or not any(map(_is_grid, inner)):
            return None
        blocks = list(filter(None, map(self.block, ir.blocks(statement))))
        if len(blocks) < len(ir.blocks(statement)):
            return None
        return ir.map_blocks(statement, lambda _: blocks.pop(0))

    def _stage(
        self, part: list[ir.Statement], later: list[ir.Var]
    ) -> list[ir.Statement]:
        stage = (
            part[0]
            if isinstance(part[0], ir.Stage)
            else ir.Stage((), (), ir.Block(tuple(part)))
        )
        taken = [var for var in ir.free_variables(stage.body) if var in self._scalars]
        given = [var for s in part for var in ir.defined(s) if var in later]
        statements = (
            *(ir.Load(var, self._scalars[var], ()) for var in taken),
            *stage.body.statements,
            *(ir.Store(self._scalars[var], (), var) for var in given),
        )
        made = (ir.Declare(self._scalars[var], ()) for var in given)
        return [*made, replace(stage, body=clone(ir.Block(statements), {}))]
