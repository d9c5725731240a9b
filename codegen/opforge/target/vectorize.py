"""The forms that a stage is compiled in, of which the launcher picks one at each call.

One takes a point at a time, with 64-bit indices, and serves any call. In each of the
others some loops run as lanes, and indices are narrow.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from opforge import ir
from opforge.analysis.accesses import accesses, loads, ranges, stores
from opforge.analysis.cost import block_cost
from opforge.analysis.uniformity import Uniformity
from opforge.analysis.vector_axes import Surveyed
from opforge.ir.builtins import Target
from opforge.ir.index_math import ZERO
from opforge.ir.intrinsics import ACROSS, LEADS
from opforge.loops import fuse, unroll_and_jam
from opforge.opt.dce import prune
from opforge.opt.slicing import invariant
from opforge.target import fault_tolerance, ramps
from opforge.target.narrow_indices import Narrowing
from opforge.target.predicate import mask

# A side of a branch that costs more is skipped when no lane takes it.
_SKIP_ABOVE = 12

# Copies of a larger body would take long to compile, and run out of registers.
_MAX_JAMMED_COST = 120


@dataclass(frozen=True)
class Form:
    axis: int | None
    """The stage's axis that the lanes run along, if it is not an inner loop."""
    prologue: ir.Block
    indices: tuple[ir.Var, ...]
    body: ir.Block
    uniformity: Uniformity
    is_regular: bool = True
    """Whether all lanes step evenly through memory."""
    is_even: bool = True
    """Whether they all take the same passes."""
    jammed: int | None = None
    """An axis of which the body takes several points at once."""

    @cached_property
    def uses(self) -> Counter[ir.Var]:
        return Counter(ir.variables(*ir.all_expressions(self.body)))

    @cached_property
    def copied(self) -> frozenset[ir.Expr]:
        """The vectors that are loaded only to be stored, and so need no conversion."""
        statements = self.body.statements
        stored = Counter((s.value, s.buffer.element) for s in stores(*statements))
        return frozenset(
            load.var
            for load in loads(*statements)
            if self.uniformity.varies(load.var)
            and self.uses[load.var] == stored[load.var, load.buffer.element]
        )


@dataclass(frozen=True)
class Forms:
    along: tuple[Form, ...]
    rows: Form | None
    scalar: Form


def forms(stage: Surveyed, target: Target, stakes: fault_tolerance.Stakes) -> Forms:
    survey = stage.survey

    def prepared(rows: frozenset[ir.Var]) -> ir.Block:
        body = ir.rewrite(stage.body, lambda s: _as_lanes(s, rows))
        if target is Target.CUDA:
            body = fault_tolerance.tolerant(replace(stage, body=body), stakes)
        return prune(_spelt_out(body))

    plain = prepared(frozenset())
    along = [_along(stage, plain, index) for index in survey.dense]
    if target is Target.CUDA and not all(form.is_even for form in along):
        # Neighbouring threads follow the dense axis anyway. So a thread's own lanes can
        # take an axis along which they share their loops.
        others = [
            index for index in survey.guides[-1].axes if index not in survey.dense
        ]
        tried = along + [_along(stage, plain, index) for index in others[:2]]
        along = [form for form in tried if form.is_even] or along
    if target is Target.SIMD:
        along = [f if f.is_regular else _jammed(stage, plain, f) for f in along]
    rows = None
    if survey.rows:
        body = fuse.fused(prepared(survey.rows))
        rows = _vectorized(stage, _led(body) if target is Target.CUDA else body, None)
    scalar = Form(None, ir.Block(), stage.indices, plain, Uniformity(ir.Block(), ()))
    return Forms(tuple(along), rows, scalar)


def _as_lanes(statement: ir.Statement, rows: frozenset[ir.Var]) -> list[ir.Statement]:
    if isinstance(statement, ir.For) and statement.index in rows:
        return [replace(statement, order=ir.Order.LANES)]
    return [statement]


def _spelt_out(block: ir.Block) -> ir.Block:
    """Accumulations and reductions, as the arithmetic that they stand for."""
    statements: list[ir.Statement] = []
    for statement in block.statements:
        match statement:
            case ir.Store(buffer, cell, value, combine, is_atomic=False) if combine:
                old = ir.Var(f"old_{buffer.name}", buffer.type)
                statements.append(ir.Load(old, buffer, cell, statement.where))
                updated = ir.Call(combine, (old, value))
                statements.append(replace(statement, value=updated, combine=None))
            case ir.For(
                carried=(total,), order=ir.Order.LANES, combine=combine
            ) if combine:
                own = ir.Var(f"{total.name}_lanes", total.type)
                statements.append(_summing(replace(statement, carried=(own,))))
                statements.append(ir.Let(total, ir.Call(ACROSS[combine], (own,))))
            case ir.For(combine=combine) if combine:
                statements.append(_summing(statement))
            case _:
                statements.append(ir.map_blocks(statement, _spelt_out))
    return ir.Block(tuple(statements), block.yields)


def _summing(loop: ir.For) -> ir.For:
    """Nested reductions share one accumulator, which spares registers."""
    assert loop.combine
    body = loop.body
    match body.statements:
        case [*before, ir.For(combine=loop.combine) as inner] if (
            inner.carried == body.yields and inner.order is not ir.Order.LANES
        ):
            body = replace(
                body, statements=(*before, replace(inner, initial=loop.carried))
            )
        case _:
            total = ir.Call(loop.combine, (*loop.carried, *body.yields))
            body = replace(body, yields=(total,))
    return replace(loop, body=_spelt_out(body), combine=None)


def _led(block: ir.Block) -> ir.Block:
    """Leaves the stores outside the shared loops to one thread."""

    def change(statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.Store):
            return replace(statement, where=ir.Call(LEADS, (statement.where,)))
        is_shared = isinstance(statement, ir.For) and statement.order is ir.Order.LANES
        return statement if is_shared else ir.map_blocks(statement, _led)

    return ir.Block(tuple(map(change, block.statements)), block.yields)


def _along(stage: ir.Stage, body: ir.Block, index: ir.Var) -> Form:
    axis = stage.indices.index(index)
    ahead, rest = invariant(body, index)
    loop = ir.For(index, ZERO, stage.extents[axis], ir.Block(rest), ir.Order.LANES)
    return _vectorized(stage, ir.Block((*ahead, loop)), axis)


def _jammed(stage: ir.Stage, body: ir.Block, form: Form) -> Form:
    assert form.axis is not None
    if block_cost(body, passes=1) > _MAX_JAMMED_COST:
        return form
    loops = list(enumerate(ranges(stage)))
    # In a contiguous tensor, an axis after the dense one has length 1.
    for axis, loop in [*reversed(loops[: form.axis]), *loops[form.axis + 1 :]]:
        if unroll_and_jam.can_jam(body, loop.index):
            lanes = stage.indices[form.axis]
            return replace(
                _along(stage, unroll_and_jam.jammed(body, loop), lanes), jammed=axis
            )
    return form


def _vectorized(stage: ir.Stage, body: ir.Block, axis: int | None) -> Form:
    def ramped(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.For) and statement.order is ir.Order.LANES:
            return [ramps.ramped(statement)]
        return [statement]

    body = prune(ir.rewrite(body, ramped))
    own = [loop for at, loop in enumerate(ranges(stage)) if at != axis]
    outer = ir.Stage(tuple(r.index for r in own), tuple(r.stop for r in own), body)
    narrowing = Narrowing(outer)
    body = narrowing.applied(body)
    uniformity = Uniformity(body, ())
    varies = uniformity.varies
    subscripts = (
        at for access in accesses(*body.statements) for at in access.subscripts
    )
    is_regular = all(ramps.is_ramp(at) or not varies(at) for at in subscripts)
    loops = (s for s in ir.walk(body) if isinstance(s, ir.For))
    is_even = not any(varies(loop.start) or varies(loop.stop) for loop in loops)
    body = prune(mask(body, uniformity, _SKIP_ABOVE))
    read = tuple(ir.free_variables(body))
    prologue = prune(ir.Block(tuple(narrowing.host_twins()), read))
    twins = tuple(map(narrowing.twin, stage.indices))
    return Form(
        axis,
        ir.Block(prologue.statements),
        twins,
        body,
        Uniformity(body, ()),
        is_regular,
        is_even,
    )
