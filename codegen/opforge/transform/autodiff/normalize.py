"""Restates a kernel with fewer constructs, so that the two modes have fewer cases.

Afterwards a tensor starts as a constant or as nothing, every active loop is counted,
and active values are reduced or accumulated only by adding.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.analysis.effects import loaded_buffers, stored_buffers
from opforge.analysis.loop_nests import is_sequential, walk_with_nests
from opforge.frontend.kernel import grids
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.values import Range
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.equality import structural_key
from opforge.ir.index_math import ZERO
from opforge.ir.programs import Program
from opforge.opt import anf
from opforge.opt.cse import number_values
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import (
    activity,
    extremes,
    shadows,
    shift_invariance,
)
from opforge.transform.autodiff.activity import Holder
from opforge.transform.autodiff.loop_builders import for_each_element, reduction_to_scan
from opforge.transform.autodiff.tape import Tapes


@dataclass(frozen=True)
class Normal:
    host: tuple[ir.Statement, ...]
    """What needs no tensor's values: the arguments' declarations, checks and sizes."""
    work: ir.Block
    inputs: tuple[ir.Buffer, ...]
    outputs: tuple[ir.Buffer, ...]
    groups: tuple[ir.Group, ...]
    sizes: frozenset[ir.Var]

    @property
    def whole(self) -> ir.Block:
        return ir.Block(self.host + self.work.statements)

    def active(self) -> frozenset[Holder]:
        return activity.active(self.work, self.inputs, self.outputs)

    def tapes(self) -> Tapes:
        return Tapes(self.work, self.groups, self.sizes)

    def declarations(self) -> dict[ir.Buffer, ir.Declare]:
        every = (*self.host, *self.work.statements)
        return {s.buffer: s for s in every if isinstance(s, ir.Declare)}


def normalised(
    program: Program, inputs: Collection[str], outputs: Collection[str]
) -> Normal:
    """For the derivative of the named results by the named arguments."""
    body = shadows.with_buffers(_counted(program.body), shadows.as_temporary)
    host, work = _divided(ir.rewrite(body, _with_plain_stores))
    declared = (s.buffer for s in body.statements if isinstance(s, ir.Declare))
    floats = [b for b in declared if b.type.is_float and not b.base]
    normal = Normal(
        host,
        anf.flatten(_without_data_checks(work)),
        tuple(b for b in floats if b.name in inputs),
        tuple(b for b in floats if b.name in outputs),
        tuple({g: None for b in program.buffers for g in b.groups if g}),
        program.sizes,
    )
    normal = replace(
        normal, work=shift_invariance.detached(normal.work, normal.active())
    )
    active = normal.active()
    activity.refuse_while(normal.work, active)
    work = extremes.as_sums(normal.work, active, normal.tapes())
    normal = replace(normal, work=anf.flatten(_in_order(work, active)))
    return replace(normal, work=number_values(_reads_lifted(normal)))


def _counted(block: ir.Block) -> ir.Block:
    """A `for` that is left early runs on instead, with nothing to do."""
    builder = BodyBuilder()
    for statement in block.statements:
        if isinstance(statement, ir.Loop) and statement.over:
            counter, *carried = statement.carried
            arithmetic = Arithmetic(builder, DType.i64)
            span = grids.counted(arithmetic, Range(*statement.over), counter.name)
            body = _counted(statement.body)
            later = tuple(ir.Var(var.name, var.type) for var in carried)
            sides = replace(body, yields=body.yields[1:]), ir.Block((), tuple(carried))
            step = ir.If(statement.test.yields[0], *sides, later)
            steps = ir.Let(counter, span.value), *statement.test.statements, step
            loop = ir.For(span.index, span.start, span.stop, ir.Block(steps, later))
            builder.emit(
                replace(loop, carried=tuple(carried), initial=statement.initial[1:])
            )
        else:
            builder.emit(ir.map_blocks(statement, _counted))
    return ir.Block(tuple(builder.statements), block.yields)


def _with_plain_stores(statement: ir.Statement) -> Sequence[ir.Statement]:
    """Spells out a starting value, and keeps stores out of reductions."""
    if (
        isinstance(statement, ir.For)
        and statement.combine
        and stored_buffers(statement)
    ):
        return [reduction_to_scan(statement)]
    if not isinstance(statement, ir.Declare):
        return [statement]
    buffer, start, span = statement.buffer, statement.start, statement.span
    if start is None or isinstance(start, ir.Const):
        return [statement]

    def fill(cell: tuple[ir.Var, ...]) -> list[ir.Statement]:
        if not isinstance(start, ir.Buffer):
            return [ir.Store(buffer, cell, start, span=span)]
        load = ir.Load(ir.Var(f"{start.name}_value", start.type), start, cell)
        value = build.cast(load.var, buffer.type)
        return [load, ir.Store(buffer, cell, value, span=span)]

    return [replace(statement, start=None), *for_each_element(buffer, fill)]


def _divided(body: ir.Block) -> tuple[tuple[ir.Statement, ...], ir.Block]:
    host: list[ir.Statement] = []
    work: list[ir.Statement] = []
    data: set[ir.Var] = set()
    for statement in body.statements:
        if isinstance(statement, ir.Declare):
            buffer = statement.buffer
            is_host = buffer.role is ir.Role.ARGUMENT and not buffer.base
        else:
            is_host = data.isdisjoint(ir.free_variables(ir.Block((statement,))))
            is_host &= not any(isinstance(s, ir.Access) for s in ir.within(statement))
        if is_host:
            host.append(statement)
        elif not isinstance(statement, ir.Check):
            work.append(statement)
            data.update(ir.defined(statement))
    return tuple(host), ir.Block(tuple(work))


def _without_data_checks(work: ir.Block) -> ir.Block:
    """Repeating a check on floats would make a linear op save them.

    Nor is a loop worth repeating for its verdict, such as that a `max` has terms.
    """
    tainted: set[ir.Var] = set()

    def kept(statement: ir.Statement) -> list[ir.Statement]:
        reads = ir.free_variables(ir.Block((statement,)))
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


def _in_order(work: ir.Block, active: frozenset[Holder]) -> ir.Block:
    """Takes products a factor at a time, which needs no division, and so suits zeros.

    So too any accumulation other than a sum, in the loops along which it collides.
    """
    ordered: set[ir.Var] = set()

    def is_spelt_out(s: ir.Store) -> bool:
        return s.buffer.root in active and s.combine not in (None, builtins.ADD)

    for store, nest in walk_with_nests(work):
        if isinstance(store, ir.Store) and is_spelt_out(store):
            grids = (loop for loop in nest if isinstance(loop, ir.For))
            ordered.update(g.index for g in grids if not _is_apart(g, store))

    def change(statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.Store(buffer, cell, value, combine) if combine and is_spelt_out(
                statement
            ):
                old = ir.Load(ir.Var(f"old_{buffer.name}", buffer.type), buffer, cell)
                new = ir.Call(builtins.reducing(combine, buffer.type), (old.var, value))
                return [old, replace(statement, value=new, combine=None)]
            case ir.For(carried=(total,), combine=builtins.MULTIPLY) if total in active:
                return [reduction_to_scan(statement)]
            case ir.For(index) if index in ordered:
                return [replace(statement, order=ir.Order.SEQUENTIAL)]
        return [statement]

    return ir.rewrite(work, change)


def _is_apart(loop: ir.For, store: ir.Store) -> bool:
    """Whether each pass keeps to its own slice of the store's tensor."""
    cells = [
        access.subscripts
        for access in ir.within(loop)
        if isinstance(access, ir.Access) and access.buffer.root is store.buffer.root
    ]
    return any(set(axis) == {loop.index} for axis in zip(*cells, strict=True))


def _reads_lifted(normal: Normal) -> ir.Block:
    """Moves reads of an input out of branches and scans, where that is surely in range.

    Their gradients then add up in a variable, and are stored once.
    """
    stops = {
        loop.index: structural_key(loop.stop)
        for loop in ir.walk(normal.work)
        if isinstance(loop, ir.For)
        and structural_key(loop.start) == structural_key(ZERO)
    }

    def is_safe(subscript: ir.Expr, size: ir.Expr) -> bool:
        if isinstance(subscript, ir.Const) and isinstance(size, ir.Const):
            return 0 <= subscript.value < size.value
        return isinstance(subscript, ir.Var) and stops.get(subscript) == structural_key(
            size
        )

    def change(statement: ir.Statement) -> list[ir.Statement]:
        is_scan = isinstance(statement, ir.For) and is_sequential(statement)
        if not is_scan and not isinstance(statement, ir.If):
            return [statement]
        lifted: list[ir.Statement] = [
            load
            for block in ir.blocks(statement)
            for load in block.statements
            if isinstance(load, ir.Load)
            and load.buffer in normal.inputs
            and all(map(is_safe, load.subscripts, load.buffer.shape))
            and set(load.subscripts).isdisjoint(ir.introduced(statement))
        ]

        def rest(block: ir.Block) -> ir.Block:
            kept = tuple(s for s in block.statements if s not in lifted)
            return ir.Block(kept, block.yields)

        return [*lifted, ir.map_blocks(statement, rest)]

    return ir.rewrite(normal.work, change)
