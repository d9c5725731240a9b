"""Rewrites a kernel with fewer constructs, so that `jvp` and `vjp` have fewer cases.

Afterwards floats are in A-normal form, a buffer's initializer is a constant or absent,
every active loop is counted, and active values are reduced or accumulated only by
adding.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers
from opforge.analysis.loop_nests import is_sequential, walk_with_nests
from opforge.frontend.kernel import grids
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.values import Range
from opforge.ir import builtins
from opforge.ir.programs import Program
from opforge.opt import anf
from opforge.opt.cse import number_values
from opforge.passes import PassManager
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import extremes, shadows
from opforge.transform.autodiff.activity import (
    Location,
    find_active,
    refuse_active_while,
)
from opforge.transform.autodiff.loop_builders import for_each_element, reduction_to_scan
from opforge.transform.autodiff.shift_invariance import detach_shifts
from opforge.transform.autodiff.tape import Tapes


@dataclass(frozen=True)
class NormalForm:
    op: Op
    source: Program
    host: tuple[ir.Statement, ...]
    """What needs no tensor's values: the arguments' declarations, checks and sizes."""
    work: ir.Block
    """The rest, which is what gets differentiated."""
    inputs: tuple[ir.Buffer, ...]
    outputs: tuple[ir.Buffer, ...]
    groups: tuple[ir.Group, ...]

    @property
    def sizes(self) -> frozenset[ir.Var]:
        return self.source.sizes

    @property
    def whole(self) -> ir.Block:
        return ir.Block(self.host + self.work.statements)

    def active(self) -> frozenset[Location]:
        return find_active(self.work, self.inputs, self.outputs)

    def tapes(self) -> Tapes:
        return Tapes(self.work, self.groups, self.sizes)

    def declarations(self) -> dict[ir.Buffer, ir.Declare]:
        every = (*self.host, *self.work.statements)
        return {s.buffer: s for s in every if isinstance(s, ir.Declare)}


def normalize(
    op: Op,
    program: Program,
    input_names: Collection[str],
    output_names: Collection[str],
) -> NormalForm:
    """Prepares to differentiate the named results by the named arguments."""
    work = PassManager.start(op, program, "autodiff")
    work.run(_count_early_exit_loops)
    work.update("demote_results", shadows.map_buffers(work.code, shadows.as_temporary))
    for change in _serialize_storing_reduction, _expand_initializer:
        work.update(change.__name__, ir.rewrite(work.code, change))

    declared = (s.buffer for s in work.code.statements if isinstance(s, ir.Declare))
    floats = [b for b in declared if b.type.is_float and not b.base]
    inputs = tuple(b for b in floats if b.name in input_names)
    outputs = tuple(b for b in floats if b.name in output_names)
    groups = tuple({g: None for b in program.buffers for g in b.groups if g})

    host, rest = _split_off_host(work.code)
    work.update("split_off_host", rest, host)
    work.run(_drop_data_checks)
    work.run(anf.flatten)
    work.run(detach_shifts, find_active(work.code, inputs, outputs))
    active = find_active(work.code, inputs, outputs)
    refuse_active_while(work.code, active)
    work.run(_reduce_by_adding, active, Tapes(work.code, groups, program.sizes), inputs)
    return NormalForm(op, program, host, work.code, inputs, outputs, groups)


def _reduce_by_adding(
    work: ir.Block,
    active: frozenset[Location],
    tapes: Tapes,
    inputs: tuple[ir.Buffer, ...],
) -> ir.Block:
    """One pass, as only its last step restores single assignment."""
    work = extremes.lower_to_sums(work, active, tapes)
    work = _serialize_non_sums(work, active)
    work = _hoist_input_loads(anf.flatten(work), inputs)
    return number_values(work)


def _count_early_exit_loops(block: ir.Block) -> ir.Block:
    """A `for` with a `break` runs to its end instead, with its body under a flag."""
    builder = BodyBuilder()
    for statement in block.statements:
        if isinstance(statement, ir.Loop) and statement.over:
            counter, *carried = statement.carried
            arithmetic = Arithmetic(builder, DType.i64)
            span = grids.to_counted_loop(
                arithmetic, Range(*statement.over), counter.name
            )
            body = _count_early_exit_loops(statement.body)
            later = tuple(ir.Var(var.name, var.type) for var in carried)
            sides = replace(body, yields=body.yields[1:]), ir.Block((), tuple(carried))
            step = ir.If(statement.test.yields[0], *sides, later)
            steps = ir.Let(counter, span.value), *statement.test.statements, step
            loop = ir.For(span.index, span.start, span.stop, ir.Block(steps, later))
            builder.emit(
                replace(loop, carried=tuple(carried), initial=statement.initial[1:])
            )
        else:
            builder.emit(ir.map_blocks(statement, _count_early_exit_loops))
    return ir.Block(tuple(builder.statements), block.yields)


def _serialize_storing_reduction(statement: ir.Statement) -> list[ir.Statement]:
    """A reduction whose terms also store becomes a sequential loop."""
    if (
        isinstance(statement, ir.For)
        and statement.combine
        and stored_buffers(statement)
    ):
        return [reduction_to_scan(statement)]
    return [statement]


def _expand_initializer(statement: ir.Statement) -> list[ir.Statement]:
    """Turns `y: T[N] = x` into a declaration and a loop, unless `x` is a constant."""
    if not isinstance(statement, ir.Declare):
        return [statement]
    buffer, start, span = statement.buffer, statement.start, statement.span
    if start is None or isinstance(start, ir.Const):
        return [statement]

    def fill(subscripts: tuple[ir.Var, ...]) -> list[ir.Statement]:
        if not isinstance(start, ir.Buffer):
            return [ir.Store(buffer, subscripts, start, span=span)]
        load = ir.Load(ir.Var(f"{start.name}_value", start.type), start, subscripts)
        value = ir.cast(load.var, buffer.type)
        return [load, ir.Store(buffer, subscripts, value, span=span)]

    return [replace(statement, start=None), *for_each_element(buffer, fill)]


def _split_off_host(body: ir.Block) -> tuple[tuple[ir.Statement, ...], ir.Block]:
    """Separates the top-level statements that depend on no tensor's elements."""
    host: list[ir.Statement] = []
    work: list[ir.Statement] = []
    data: set[ir.Var] = set()
    for statement in body.statements:
        if isinstance(statement, ir.Declare):
            buffer = statement.buffer
            is_host = buffer.role is ir.Role.ARGUMENT and not buffer.base
        else:
            is_host = data.isdisjoint(ir.free_variables(statement))
            is_host &= not any(isinstance(s, ir.Access) for s in ir.within(statement))
        if is_host:
            host.append(statement)
        elif not isinstance(statement, ir.Check):
            work.append(statement)
            data.update(ir.defined(statement))
    return tuple(host), ir.Block(tuple(work))


def _drop_data_checks(work: ir.Block) -> ir.Block:
    """Drops the checks that read floats, which would make a linear op save them.

    So too those that need a loop for their condition, such as that a `max` has terms.
    """
    tainted: set[ir.Var] = set()

    def kept(statement: ir.Statement) -> list[ir.Statement]:
        reads = ir.free_variables(statement)
        is_tainted = not tainted.isdisjoint(reads) or any(
            buffer.type.is_float or not buffer.is_read_only
            for buffer in loaded_buffers(statement)
        )
        if is_tainted:
            tainted.update(ir.defined(statement))
        elif isinstance(statement, ir.For):
            tainted.update(v for v in statement.carried if v.type is DType.bool)
        return [] if is_tainted and isinstance(statement, ir.Check) else [statement]

    return ir.rewrite(work, kept)


def _serialize_non_sums(work: ir.Block, active: frozenset[Location]) -> ir.Block:
    """Makes products sequential, so that their derivative need not divide by a zero.

    Any other accumulation but a sum becomes a load and a store, and the loops along
    which it collides become sequential.
    """
    serialized: set[ir.Var] = set()

    def needs_load(s: ir.Store) -> bool:
        return s.buffer.root in active and s.combine not in (None, builtins.ADD)

    for store, nest in walk_with_nests(work):
        if isinstance(store, ir.Store) and needs_load(store):
            grids = (loop for loop in nest if isinstance(loop, ir.For))
            serialized.update(
                g.index for g in grids if not _has_disjoint_slices(g, store)
            )

    def change(statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.Store(buffer, subscripts, value, combine) if combine and needs_load(
                statement
            ):
                old = ir.Load(
                    ir.Var(f"old_{buffer.name}", buffer.type), buffer, subscripts
                )
                new = ir.Call(
                    builtins.reduction_step(combine, buffer.type), (old.var, value)
                )
                return [old, replace(statement, value=new, combine=None)]
            case ir.For(carried=(total,), combine=(builtins.MULTIPLY,)) if (
                total in active
            ):
                return [reduction_to_scan(statement)]
            case ir.For(index) if index in serialized:
                return [replace(statement, order=ir.Order.SEQUENTIAL)]
        return [statement]

    return ir.rewrite(work, change)


def _has_disjoint_slices(loop: ir.For, store: ir.Store) -> bool:
    """Whether each iteration accesses only its own slice of the store's buffer."""
    accessed = [
        access.subscripts
        for access in ir.within(loop)
        if isinstance(access, ir.Access) and access.buffer.root is store.buffer.root
    ]
    return any(set(axis) == {loop.index} for axis in zip(*accessed, strict=True))


def _hoist_input_loads(work: ir.Block, inputs: Collection[ir.Buffer]) -> ir.Block:
    """Hoists loads of inputs out of branches and scans, if they are surely in range.

    Their adjoints then add up in a variable, and are stored once.
    """
    stops = {
        loop.index: ir.structural_key(loop.stop)
        for loop in ir.walk(work)
        if isinstance(loop, ir.For)
        and ir.structural_key(loop.start) == ir.structural_key(ir.ZERO)
    }

    def is_safe(subscript: ir.Expr, size: ir.Expr) -> bool:
        if isinstance(subscript, ir.Const) and isinstance(size, ir.Const):
            return 0 <= subscript.value < size.value
        return isinstance(subscript, ir.Var) and stops.get(
            subscript
        ) == ir.structural_key(size)

    def change(statement: ir.Statement) -> list[ir.Statement]:
        is_scan = isinstance(statement, ir.For) and is_sequential(statement)
        if not is_scan and not isinstance(statement, ir.If):
            return [statement]
        hoisted: list[ir.Statement] = [
            load
            for block in ir.blocks(statement)
            for load in block.statements
            if isinstance(load, ir.Load)
            and load.buffer in inputs
            and all(map(is_safe, load.subscripts, load.buffer.shape))
            and set(load.subscripts).isdisjoint(ir.introduced(statement))
        ]

        def rest(block: ir.Block) -> ir.Block:
            kept = tuple(s for s in block.statements if s not in hoisted)
            return ir.Block(kept, block.yields)

        return [*hoisted, ir.map_blocks(statement, rest)]

    return ir.rewrite(work, change)
