"""Rewrites a kernel with fewer constructs, so that `jvp` and `vjp` have fewer cases.

Afterwards floats are in A-normal form, a buffer's initializer is a constant or absent,
every active loop is counted, and active values are reduced or accumulated only by
adding. Points of a grid overwrite one active element only with a constant.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.analysis.accesses import accesses, loaded_buffers, stores
from opforge.analysis.dataflow import split_dependent
from opforge.analysis.loop_nests import is_sequential
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.frontend.kernel import grids
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.values import Range
from opforge.ir import builtins
from opforge.ir.programs import Program
from opforge.lower.partition import fill_stage
from opforge.opt import anf
from opforge.opt.cse import number_values
from opforge.passes import PassManager
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import extremes, shadows
from opforge.transform.autodiff.activity import Active, find_active, refuse_active_while
from opforge.transform.autodiff.directed_stores import clear_and_add
from opforge.transform.autodiff.shift_invariance import (
    detach_shift_tables,
    detach_shifts,
)
from opforge.transform.autodiff.tape import Tapes
from opforge.transform.autodiff.while_loops import count_while_loops
from opforge.transform.autodiff.winners import Searches, replay_winners


@dataclass(frozen=True)
class NormalForm:
    """A kernel or a derivative of one. Its tensors have no slots yet."""

    op: Op
    source: Program
    host: tuple[ir.Statement, ...]
    """What needs no tensor's values: the arguments' declarations, checks and sizes."""
    work: ir.Block
    """The rest, which is what gets differentiated."""
    inputs: tuple[ir.Buffer, ...]
    outputs: tuple[ir.Buffer, ...]
    role: str = "primal"
    """Such as "tangent of backward", for observers."""
    data_sizes: frozenset[ir.Var] = frozenset()
    """The sizes that the primal kernel computes from data. The seeds have them."""
    are_gradients: bool = False
    """Whether the outputs are, or are their tangents. Those are only added to."""
    searches: Searches = field(default_factory=Searches)
    """Those of the source."""
    copies: Mapping[ir.Buffer, ir.Buffer] = field(default_factory=dict)
    """For some tables of its own, the tensor that ends with the same values."""
    saved: Mapping[ir.Buffer, ir.Buffer] = field(default_factory=dict)
    """For some tensors, the residual that has their final values."""

    @property
    def whole(self) -> ir.Block:
        return ir.Block(self.host + self.work.statements)

    def active(self) -> Active:
        return find_active(self.work, self.inputs, self.outputs)

    def ints(self) -> SymbolicInts:
        return SymbolicInts.of(self.whole, self.source.sizes, wraps=True)

    def tapes(self) -> Tapes:
        return Tapes(self.work, self.source)

    def declarations(self) -> dict[ir.Buffer, ir.Declare]:
        return {s.buffer: s for s in self.whole.statements if isinstance(s, ir.Declare)}

    def passes(self, added: Iterable[ir.Statement] = ()) -> PassManager:
        """For passes over the work, once `added` has joined the host code."""
        phase, outer = f"autodiff, {self.role}", tuple(self.data_sizes)
        host = (*self.host, *added)
        return PassManager(self.op, self.source, phase, self.work, outer, host)


def normalize(
    op: Op, program: Program, inputs: Collection[str], outputs: Collection[str]
) -> NormalForm:
    """Prepares to differentiate the named results by the named arguments."""
    work = PassManager.start(op, program, "autodiff")
    work.run(_count_early_exit_loops)
    searches = Searches()
    ends = _floats(work.code, inputs), _floats(work.code, outputs)
    work.run(replay_winners, find_active(work.code, *ends), searches)
    work.run(shadows.demote_results)
    work.update("expand_to_loops", ir.rewrite(work.code, _expand_to_loops))
    xs, ys = _floats(work.code, inputs), _floats(work.code, outputs)

    host, rest = split_dependent(work.code.statements, _is_work)
    unchecked = (s for s in rest if not isinstance(s, ir.Check))
    work.update("split_off_host", ir.Block.of(*unchecked), tuple(host))
    work.run(_drop_data_checks)
    work.run(anf.flatten)
    ints = SymbolicInts.of(
        ir.Block.of(*host, *work.code.statements), program.sizes, wraps=True
    )
    work.run(clear_and_add, find_active(work.code, xs, ys), ints)
    limits = tuple(s for s in work.code.statements if isinstance(s, ir.Check))
    others = (s for s in work.code.statements if s not in limits)
    work.update("split_off_limits", ir.Block.of(*others), limits)
    work.run(detach_shifts, find_active(work.code, xs, ys))
    work.run(detach_shift_tables, find_active(work.code, xs, ys), ys)
    active = find_active(work.code, xs, ys)
    if work.run(count_while_loops, active, program.sizes):
        work.run(anf.flatten)
        active = find_active(work.code, xs, ys)
    refuse_active_while(work.code, active)
    copies: dict[ir.Buffer, ir.Buffer] = {}
    work.run(extremes.lower_to_sums, active, Tapes(work.code, program), copies)
    work.run(_reduce_by_adding, find_active(work.code, xs, ys))
    work.run(_hoist_input_loads, xs)
    code = NormalForm(op, program, work.prologue, work.code, xs, ys)
    return replace(code, searches=searches, copies=copies)


def _floats(body: ir.Block, names: Collection[str]) -> tuple[ir.Buffer, ...]:
    declared = (s.buffer for s in body.statements if isinstance(s, ir.Declare))
    return tuple(
        b for b in declared if b.type.is_float and b.name in names and not b.base
    )


def _count_early_exit_loops(block: ir.Block) -> ir.Block:
    """A `for` with a `break` runs to its end instead, with its body under a flag."""
    builder = BodyBuilder()
    for each in block.statements:
        if not isinstance(each, ir.Loop) or not each.over:
            builder.emit(ir.map_blocks(each, _count_early_exit_loops))
            continue
        counter, carried = each.carried[0], each.carried[1:]
        arithmetic = Arithmetic(builder, DType.i64)
        span = grids.to_counted_loop(arithmetic, Range(*each.over), counter.name)
        body = _count_early_exit_loops(each.body)
        later = tuple(replace(var) for var in carried)
        sides = replace(body, yields=body.yields[1:]), ir.Block((), carried)
        step = ir.If(each.test.yields[0], *sides, later)
        steps = ir.Let(counter, span.value), *each.test.statements, step
        loop = ir.For(span.index, span.start, span.stop, ir.Block(steps, later))
        builder.emit(replace(loop, carried=carried, initial=each.initial[1:]))
    return ir.Block(tuple(builder.statements), block.yields)


def _as_scan(loop: ir.For) -> ir.For:
    return replace(ir.as_recurrence(loop), order=ir.Order.SEQUENTIAL)


def _expand_to_loops(each: ir.Statement) -> list[ir.Statement]:
    """A reduction that stores becomes sequential, and `y: T[N] = x` gets a loop."""
    if isinstance(each, ir.For) and each.combine and stores(each):
        return [_as_scan(each)]
    if not isinstance(each, ir.Declare) or isinstance(each.start, ir.Const | None):
        return [each]
    fill = fill_stage(each.buffer, each.start)
    return [replace(each, start=None), *ir.nest(ir.ranges(fill), *fill.body.statements)]


def _is_work(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Declare):
        buffer = statement.buffer
        return buffer.role is not ir.Role.ARGUMENT or bool(buffer.base)
    return bool(accesses(statement))


def _drop_data_checks(work: ir.Block) -> ir.Block:
    """Drops the checks that read floats, which would make a linear op save them.

    So too those that need a loop for their condition, such as that a `max` has terms.
    """
    tainted: set[ir.Var] = set()

    def kept(statement: ir.Statement) -> list[ir.Statement]:
        is_tainted = not tainted.isdisjoint(ir.free_variables(statement)) or any(
            buffer.type.is_float or not buffer.is_read_only
            for buffer in loaded_buffers(statement)
        )
        if is_tainted:
            tainted.update(ir.defined(statement))
        elif isinstance(statement, ir.For):
            tainted.update(v for v in statement.carried if v.type is DType.bool)
        return [] if is_tainted and isinstance(statement, ir.Check) else [statement]

    return ir.rewrite(work, kept)


def _reduce_by_adding(work: ir.Block, active: Active) -> ir.Block:
    """Products become sequential, so as not to divide by a zero.

    Any accumulation but a sum becomes a load and a store, and the loops along which it
    collides become sequential.
    """
    accumulated: set[ir.Statement] = set()

    def change(each: ir.Statement) -> Sequence[ir.Statement]:
        match each:
            case ir.Store(buffer, subscripts, value, way) if (
                way and way is not builtins.ADD and buffer.root in active
            ):
                old = ir.Load.of(buffer, subscripts, f"old_{buffer.name}")
                new = ir.call(builtins.reduction_step(way, buffer.type), old.var, value)
                accumulated.add(old)
                return [old, replace(each, value=new, combine=None)]
            case ir.For(carried=(v,), combine=(builtins.MULTIPLY,)) if v in active:
                return [_as_scan(each)]
            case ir.For():
                roots = {s.buffer.root for s in accesses(each) if s in accumulated}
                if not all(_has_disjoint_slices(each, root) for root in roots):
                    return [replace(each, order=ir.Order.SEQUENTIAL)]
        return [each]

    return anf.flatten(ir.rewrite(work, change))


def _has_disjoint_slices(loop: ir.For, root: ir.Buffer) -> bool:
    """Whether each iteration accesses only its own slice of a buffer."""
    accessed = [s.subscripts for s in accesses(loop) if s.buffer.root is root]
    return any(set(axis) == {loop.index} for axis in zip(*accessed, strict=True))


def _hoist_input_loads(work: ir.Block, inputs: Collection[ir.Buffer]) -> ir.Block:
    """Hoists loads of inputs out of branches and scans, if they are surely in range.

    Their adjoints then add up in a variable, and are stored once.
    """
    stops: dict[ir.Expr, object] = {
        loop.index: ir.structural_key(loop.stop)
        for loop in ir.find(ir.For, *work.statements)
        if ir.is_number(loop.start, 0)
    }

    def is_safe(subscript: ir.Expr, size: ir.Expr) -> bool:
        if isinstance(subscript, ir.Const) and isinstance(size, ir.Const):
            return 0 <= subscript.value < size.value
        return stops.get(subscript) == ir.structural_key(size)

    def change(each: ir.Statement) -> list[ir.Statement]:
        is_scan = isinstance(each, ir.For) and is_sequential(each)
        if not is_scan and not isinstance(each, ir.If):
            return [each]
        hoisted = {
            load: None
            for block in ir.blocks(each)
            for load in block.statements
            if isinstance(load, ir.Load)
            and load.buffer in inputs
            and all(map(is_safe, load.subscripts, load.buffer.shape))
            and set(load.subscripts).isdisjoint(ir.introduced(each))
        }

        def rest(block: ir.Block) -> ir.Block:
            kept = tuple(s for s in block.statements if s not in hoisted)
            return ir.Block(kept, block.yields)

        return [*hoisted, ir.map_blocks(each, rest)]

    return number_values(ir.rewrite(work, change))
