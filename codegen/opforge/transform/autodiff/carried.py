"""Two ways to get back what a sequential loop carried, without a whole tape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site
from opforge.analysis.loop_nests import is_sequential
from opforge.analysis.substitution import from_outside
from opforge.loops.expansion import at
from opforge.loops.materialize import Table
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.overwrites import Overwrites

STACK_DEPTH = 32
"""Bisection needs an entry for each bit of a loop's length."""


def stored_states(body: ir.Block) -> set[ir.Buffer]:
    """The tensors in which loops store what they carry. Saving one may spare a loop."""
    return {
        each.buffer
        for loop in ir.find(ir.For, *body.statements)
        for each in loop.body.statements
        if isinstance(each, ir.Store) and is_sequential(loop)
        if each.value in (*loop.carried, *loop.body.yields)
    }


def load_from_result(
    code: NormalForm, overwrites: Overwrites, loop: ir.For, var: ir.Var
) -> ir.Statement | None:
    """What defines `var` in an iteration, if the loop stores it for good and exactly.

    After `h = a * h + x` and `result[t] = h`, an iteration starts with `result[t - 1]`.
    """
    first, last = ir.incoming(loop, var)
    inner = ir.definitions(loop)
    for store in (s for s in loop.body.statements if isinstance(s, ir.Store)):
        element = [from_outside(n, inner, loop.index) for n in store.subscripts]
        if store.value not in (var, last) or None in element:
            continue
        if _rounds(code.op, store.buffer) or not _lasts(
            overwrites, overwrites.sites[store]
        ):
            continue
        index = loop.index if store.value is var else loop.index - 1
        moved = [ir.with_values(n, {loop.index: index}) for n in filter(None, element)]
        source = code.saved.get(store.buffer, store.buffer)
        if store.value is var:
            return ir.Load(var, source, tuple(moved))
        load = ir.Load.of(source, moved, f"last_{var.name}")
        sides = ir.Block.of(load, yields=[load.var]), ir.Block.of(yields=[first])
        return ir.If(loop.index > loop.start, *sides, (var,))
    return None


def _rounds(op: Op, buffer: ir.Buffer) -> bool:
    """Variants share their code, so one that stores halves counts for all."""
    named = (d for each in op.types if each.name == buffer.element for d in each.dtypes)
    dtypes = [buffer.element] if isinstance(buffer.element, DType) else named
    return any(d.compute is buffer.type and d is not buffer.type for d in dtypes)


def _lasts(overwrites: Overwrites, site: Site) -> bool:
    store = site.access
    assert isinstance(store, ir.Store)
    return not store.combine and not overwrites.is_overwritten(store)


def bisect(
    loop: ir.For, body: ir.Block, tables: Sequence[Table], depth: ir.Var
) -> tuple[list[ir.Statement], list[ir.Statement], ir.Expr]:
    """For a loop of any length: what runs before its reverse, and in each iteration.

    `tables` are a stack of checkpoints, of the index and then the carried values. An
    iteration runs `body` from the last checkpoint up to itself, leaving another halfway
    each time, and one at every step once there is room. So n iterations take at most
    n log n steps. The reverse carries `depth`, from zero to the last result.
    """
    target, start = ir.index(f"{loop.index.name}_wanted"), ir.index("checkpoint")
    top, due = ir.index("top"), ir.index("next_checkpoint")

    def push(level: ir.Expr, *values: ir.Expr) -> list[ir.Statement]:
        return [at(t, level).store(v) for t, v in zip(tables, values, strict=True)]

    def after(position: ir.Expr, level: ir.Expr) -> ir.Expr:
        left, room = target - position, ir.integer(STACK_DEPTH - 1) - level
        half = ir.select(room > 1, left - left // 2, left)
        return position + ir.select(room < left, half, ir.ONE)

    step = ir.Builder()
    step.statements += body.statements
    reached = step.bind(loop.index + 1, "reached")
    is_due = step.bind(ir.equal(reached, due), "is_due")
    level = step.bind(ir.select(is_due, top + 1, top), "level")
    step.statements += ir.when(is_due, *push(level, reached, *body.yields))
    yields = *body.yields, level, ir.select(is_due, after(reached, level), due)

    saved = [start, *(replace(var) for var in loop.carried)]
    loads = (at(t, depth).load(v) for t, v in zip(tables, saved, strict=True))
    rerun = ir.For(loop.index, start, target, ir.Block((*step.statements,), yields))
    initial = *saved[1:], depth, after(start, depth)
    rerun = replace(rerun, carried=(*loop.carried, top, due), initial=initial)
    restore: list[ir.Statement] = [ir.Let(target, loop.index), *loads, rerun]
    return push(ir.ZERO, loop.start, *loop.initial), restore, top - 1
