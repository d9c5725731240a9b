"""Gives each channel of a group a point of its own, where channels lie side by side.

A group norm's point walks `x[n, g * D + d, i]`. If the channels are last, its lanes
would either be strided, or number only `D`. So in such a call each nest over `d`
becomes a stage over all the channels, whose lanes run along them:

    for n, g in grid(N, G):                 for n, c in grid(N, G * D):
        total = sum(x[n, g * D + d, i]  ->      part[n, c] = sum(x[n, c, i] ...)
                    for d, i in ...)        for n, g in grid(N, G):
                                                total = sum(part[n, g * D + d] ...)
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from opforge import ir
from opforge.analysis.accesses import (
    accesses,
    can_fail,
    has_loop,
    loaded_buffers,
    stored_buffers,
    stores,
)
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.substitution import inline_lets
from opforge.analysis.vector_axes import stride
from opforge.ir import builtins
from opforge.ir.remarks import remark
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone_stage


@dataclass(frozen=True)
class _Channel:
    """A subscript that is `group * size + member`, ahead of an image's other axes."""

    group: ir.Var
    size: ir.Expr
    member: ir.Var
    is_dense: ir.Expr


def spread_channels(stage: ir.Stage) -> list[ir.Statement]:
    is_shared = any(store.collides or store.is_atomic for store in stores(stage))
    if stage.schedule or is_shared or stored_buffers(stage) & loaded_buffers(stage):
        return [stage]
    flow, statements = Dataflow(stage), stage.body.statements
    found = {each.member: each for each in _channels(stage, flow)}
    if not (found and has_loop(*statements)):
        return [stage]
    first = next(iter(found.values()))
    if any(
        c.group is not first.group or c.size is not first.size for c in found.values()
    ):
        return [stage]
    groups, is_axis = _Groups(stage, flow, first), first.member in stage.indices
    if is_axis and len(found) == 1:
        stages: list[ir.Statement] = [groups.over_channels(first.member, statements)]
    elif not is_axis and all(_can_divide(each, found) for each in statements):
        nests = [each for each in statements if isinstance(each, ir.For)]
        rest = (each for each in statements if each not in nests)
        if stored_buffers(*nests) & stored_buffers(*rest):  # Those would come last.
            return [stage]
        stages = list(groups.divided())
    else:
        return [stage]
    remark("where the channels are last, gives each channel of a group a point")
    ends = dict.fromkeys(flow.ranges[member].stop for member in found)
    suits = first.is_dense & (first.size > 0)
    for stop in (stop for stop in ends if stop is not first.size):
        suits &= ir.equal(stop, first.size) | (ir.FALSE if is_axis else stop < 1)
    return [ir.If(suits, ir.Block.of(*stages), ir.Block.of(stage), ())]


def _can_divide(each: ir.Statement, members: Collection[ir.Var]) -> bool:
    """On a GPU, only a fault within a reduction would leave a NaN in a table."""
    if not isinstance(each, ir.For):
        return not (has_loop(each) or can_fail(each))
    inner = (s for s in each.body.statements if not getattr(s, "combine", ()))
    is_exposed = bool(each.carried) and can_fail(*inner)
    return each.order is ir.Order.ANY and each.index in members and not is_exposed


def _channels(stage: ir.Stage, flow: Dataflow) -> Iterator[_Channel]:
    for access in accesses(stage):
        if access.buffer.role is ir.Role.SCRATCH or len(access.subscripts) < 3:
            continue
        subscript = inline_lets(access.subscripts[1], flow.definitions)
        for group, size, member in _terms(subscript):
            is_plain = flow.is_fixed(member) and flow.is_host(size)
            start = flow.ranges[member].start if is_plain else ir.ONE
            is_group = group in stage.indices and group is not member
            if is_group and ir.is_number(start, 0):
                is_dense = ir.equal(stride(access.buffer, 1), 1)
                yield _Channel(group, size, member, is_dense)


def _terms(value: ir.Expr) -> Iterator[tuple[ir.Var, ir.Expr, ir.Var]]:
    """Each way to read a value as `group * size + member`."""
    if isinstance(value, ir.Call) and value.builtin is builtins.ADD:
        for start, member in permutations(value.operands):
            if isinstance(start, ir.Call) and start.builtin is builtins.MULTIPLY:
                for group, size in permutations(start.operands):
                    if isinstance(group, ir.Var) and isinstance(member, ir.Var):
                        yield group, size, member


@dataclass(frozen=True)
class _Groups:
    stage: ir.Stage
    flow: Dataflow
    channel: _Channel

    def _axes(self, index: ir.Var, *but: ir.Var) -> list[ir.Range]:
        """The stage's own, with all the channels in place of the groups."""
        group = self.flow.ranges[self.channel.group]
        others = (
            r for r in ir.ranges(self.stage) if r.index not in (group.index, *but)
        )
        count = ir.maximum(group.stop, 0) * self.channel.size
        return [*others, ir.Range(index, ir.ZERO, count)]

    def over_channels(self, member: ir.Var, work: Sequence[ir.Statement]) -> ir.Stage:
        group, size, channel = (
            self.channel.group,
            self.channel.size,
            ir.index("channel"),
        )

        def plain(value: ir.Expr) -> ir.Expr:
            whole = (
                inline_lets(value, self.flow.definitions)
                if value.type.is_int
                else value
            )
            if (group, size, member) in _terms(whole):
                return channel
            return ir.map_operands(value, plain)

        place = ir.Let(group, channel // size), ir.Let(member, channel % size)
        body = ir.map_expressions(ir.Block.of(*work), plain)
        body = eliminate_dead_code(ir.Block.of(*place, *body.statements))
        return clone_stage(ir.Stage.over(self._axes(channel, member), body))

    def divided(self) -> Iterator[ir.Statement]:
        """A stage for each nest, and one for the stores between them."""
        group, size = self.channel.group, self.channel.size
        others = tuple(index for index in self.stage.indices if index is not group)
        shape = [ir.trip_count(axis) for axis in self._axes(group)]
        # Each channel has a copy of its group's totals, so that lanes load them as one.
        totals: dict[ir.Statement, list[ir.Buffer]] = {}

        def recalled(before: Sequence[ir.Statement], at: ir.Expr) -> list[ir.Statement]:
            found: list[ir.Statement] = []
            for each in before:
                pairs = zip(ir.defined(each), totals.get(each, ()), strict=False)
                own = [ir.Load(var, table, (*others, at)) for var, table in pairs]
                found += own if has_loop(each) else [each]
            return found

        statements = self.stage.body.statements
        for place, nest in enumerate(statements):
            if not isinstance(nest, ir.For):
                continue
            element = (*others, group * size + nest.index)
            tables = [
                ir.scratch(f"{v.name}_by_channel", v.type, shape) for v in nest.carried
            ]
            yield from map(ir.declare, tables)
            ahead = ir.without(ir.Store, *recalled(statements[:place], element[-1]))
            kept = map(ir.Store, tables, [element] * len(tables), nest.body.yields)
            work = [*ahead, *nest.body.statements, *kept]
            yield from ir.when(nest.stop > 0, self.over_channels(nest.index, work))
            if tables:
                totals[nest] = tables
                yield self._merge(nest, tables, element)
        if stores(*(rest := recalled(statements, group * size))):
            body = eliminate_dead_code(ir.Block.of(*rest))
            yield clone_stage(replace(self.stage, body=body))

    def _merge(
        self, nest: ir.For, tables: list[ir.Buffer], element: tuple[ir.Expr, ...]
    ) -> ir.Stage:
        """Replaces each channel's partial results with its group's totals."""
        parts = [ir.Load.of(table, element, "part") for table in tables]
        terms = ir.Block.of(*parts, yields=(part.var for part in parts))
        member = ir.Range(replace(nest.index), ir.ZERO, self.channel.size)
        own = tuple(ir.with_values(at, {nest.index: member.index}) for at in element)
        copies = map(ir.Store, tables, [own] * len(tables), nest.carried)
        body = ir.Block.of(replace(nest, body=terms), member.loop(*copies))
        return clone_stage(ir.Stage.over(ir.ranges(self.stage), body, ir.Schedule()))
