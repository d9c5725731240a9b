"""Divides a program between the host and its stages, and gives each stage its grid."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import accesses, can_fail, loaded_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import CLAMP
from opforge.ir.remarks import Slowdown, remark
from opforge.loops.reorder import collapse_grids
from opforge.lower import dynamic_shapes
from opforge.opt.licm import hoist_uniform_code
from opforge.opt.slicing import clone

_ANY_STAGE = ir.Stage((), (), ir.Block())
_MANY_LAUNCHES = Slowdown(
    "each iteration of a loop around a grid is a launch",
    "put the loop inside the grid, if no point reads what another wrote",
)


def partition(body: ir.Block) -> ir.Block:
    body = ir.Block.of(*map(_reorder_scatter, body.statements))
    body = ir.rewrite_each(ir.Declare, body, _expand_initializer)
    divided = _Partitioner(dynamic_shapes.behind_sizes(body)).block(body)
    assert divided is not None
    _remark_on_host(divided)
    return ir.map_stages(ir.map_stages(divided, hoist_invariants), collapse_grids)


def _remark_on_host(host: ir.Block) -> None:
    loops = (s for s in ir.find(ir.For, *host.statements) if ir.contains(ir.Stage, s))
    strips = {loop.index for loop in loops if is_over_strips(loop)}
    for statement in ir.walk(ir.map_stages(host, lambda _: [_ANY_STAGE])):
        if isinstance(statement, ir.Load):
            remark(f"the host reads a size back: {statement.var.name}")
        elif isinstance(statement, ir.Declare) and _is_local_array(statement):
            name = statement.buffer.name
            remark(f"the local array {name} is in memory, with a copy for each point")
        elif isinstance(statement, ir.For | ir.Loop) and ir.find(ir.Stage, statement):
            choice = "the host runs a loop around some of the stages"
            remark(choice, target=Target.SIMD)
            is_large = isinstance(statement, ir.For) and statement.index in strips
            remark(choice, None if is_large else _MANY_LAUNCHES, Target.CUDA)


def is_over_strips(loop: ir.For | ir.Loop) -> bool:
    """Whether a host's loop moves a tape's window, so that its launches are large."""
    every = ir.subexpressions(*ir.all_expressions(loop.body))
    windows = [e for e in every if isinstance(e, ir.Call) and e.builtin is CLAMP]
    return isinstance(loop, ir.For) and loop.index in Dataflow(loop).sources(*windows)


def _is_local_array(declared: ir.Declare) -> bool:
    """Of the compiler's own temporaries, only those have a place in the source."""
    return bool(declared.span) and not declared.is_authored


def hoist_invariants(stage: ir.Stage) -> list[ir.Statement]:
    """A stage after the work that the host can do for it."""
    prologue, body = hoist_uniform_code(stage.body, stage.indices)
    statements = list(prologue.statements)
    if body.statements:
        statements.append(replace(stage, body=body))
    if not can_fail(*prologue.statements):
        return statements
    return ir.when(ir.has_iterations(ir.ranges(stage)), *statements)


def fill_stage(buffer: ir.Buffer, start: ir.Expr | ir.Buffer) -> ir.Stage:
    axes = ir.axes_over(buffer.shape)
    element = tuple(axis.index for axis in axes)
    read = [ir.Load.of(start, element)] if isinstance(start, ir.Buffer) else []
    value = ir.cast(read[0].var, buffer.type) if isinstance(start, ir.Buffer) else start
    return ir.Stage.over(axes, ir.Block.of(*read, ir.Store(buffer, element, value)))


def _expand_initializer(declared: ir.Declare) -> list[ir.Statement]:
    if declared.start is None:
        return [declared]
    return [replace(declared, start=None), fill_stage(declared.buffer, declared.start)]


def _reorder_scatter(loop: ir.Statement) -> ir.Statement:
    """A `range` that only scatters is a grid, but for the order of its sums."""
    if not isinstance(loop, ir.For) or loop.carried or loop.order is ir.Order.ANY:
        return loop
    ways = {(store.buffer.root, store.combine) for store in stores(loop)}
    written = {root for root, combine in ways if combine}
    elements = (subscript for store in stores(loop) for subscript in store.subscripts)
    scatters = Dataflow(loop).is_data(*elements)
    only_adds = len(written) == len(ways) and written.isdisjoint(loaded_buffers(loop))
    return replace(loop, order=ir.Order.ANY) if scatters and only_adds else loop


def _is_grid(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Stage) or getattr(statement, "is_grid", False)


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
            if pending:
                later = ir.free_variables(ir.Block(block.statements[rest:]))
                done.extend(self._stage(pending, later))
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
                self._scalars[var] = ir.scratch(var.name, var.type, ())
            fetched = [var for var in ir.defined(statement) if var in self._fetched]
            if _is_grid(statement) or fetched:
                launch(position + 1)
            done += [ir.Load(var, self._scalars.pop(var), ()) for var in fetched]
        launch(len(block.statements))
        is_known = not self._is_data(*block.yields)
        return ir.Block(tuple(done), block.yields) if is_known else None

    def _is_data(self, *values: ir.Expr) -> bool:
        return not self._scalars.keys().isdisjoint(ir.variables(*values))

    def _on_host(self, statement: ir.Statement) -> ir.Statement | None:
        """The statement as the host runs it, if it does."""
        reads_data = self._is_data(*ir.expressions(statement))
        if isinstance(statement, ir.Declare) and reads_data:
            raise dynamic_shapes.misplaced(statement)
        if not self._is_data(*ir.free_variables(statement)) and not accesses(statement):
            return statement
        has_grid = any(map(_is_grid, ir.within(statement)))
        if reads_data or _is_grid(statement) or not has_grid:
            return None
        blocks = list(filter(None, map(self.block, ir.blocks(statement))))
        if len(blocks) < len(ir.blocks(statement)):
            return None
        return ir.map_blocks(statement, lambda _: blocks.pop(0))

    def _stage(
        self, part: list[ir.Statement], later: list[ir.Var]
    ) -> list[ir.Statement]:
        point = ir.Stage((), (), ir.Block.of(*part))
        stage = part[0] if isinstance(part[0], ir.Stage) else point
        taken = [var for var in ir.free_variables(stage.body) if var in self._scalars]
        given = [var for s in part for var in ir.defined(s) if var in later]
        statements = (
            *(ir.Load(var, self._scalars[var], ()) for var in taken),
            *stage.body.statements,
            *(ir.Store(self._scalars[var], (), var) for var in given),
        )
        made = (ir.Declare(self._scalars[var], ()) for var in given)
        return [*made, replace(stage, body=clone(ir.Block(statements)))]
