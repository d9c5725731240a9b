"""Makes several sums that all ignore one axis a single reduction over that axis.

The gradient of a sampled position has a sum over the channels for each coordinate. As
gathers, each would work out the position and read its taps again, for every channel.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, loaded_buffers, stored_buffers, stores
from opforge.analysis.dataflow import Dataflow
from opforge.loops.sink import split_with_tests
from opforge.lower import bounds
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone_stage, slice_values
from opforge.reduce.scatter_to_gather import Gather

# More totals than this would not stay in registers.
_MAX_SUMS = 16


def ignored_axis(
    flow: Dataflow, indices: Collection[ir.Var], own: Sequence[Site]
) -> ir.Var | None:
    """Given a grid's indices and every access to one tensor."""
    sums = stores(*(site.access for site in own))
    subscripts = [subscript for store in sums for subscript in store.subscripts]
    inner = flow.ranges.keys() - indices
    loops = (loop for site in own for loop in site.loops)
    if (
        not 1 < len(sums) == len(own) <= _MAX_SUMS
        or not all(store.combine for store in sums)
        or len({(store.buffer, store.combine) for store in sums}) > 1
        or any(isinstance(s, ir.Loop) or s.index in inner for s in loops)
        or flow.is_data(*subscripts)
    ):
        return None
    # Every point adds a total, even if no term's branch is taken. So the points must
    # differ in a subscript, whatever the conditions.
    columns = zip(*(store.subscripts for store in sums), strict=True)
    apart = {column[0] for column in columns if len(set(column)) == 1}
    match [index for index in indices if index not in apart]:
        case [index] if index not in flow.sources(*subscripts):
            return index
    return None


def reduce_ignored_axis(
    stage: ir.Stage, own: list[Site], colliding: Collection[ir.Var]
) -> Gather | None:
    """`colliding` has the indices along which these accesses collide."""
    flow = Dataflow(stage)
    index = ignored_axis(flow, stage.indices, own)
    if not index or set(colliding) != {index}:
        return None
    if stored_buffers(stage) & loaded_buffers(stage):
        return None
    axis, sums = flow.ranges[index], stores(*(site.access for site in own))
    ways = [store.combine for store in sums if store.combine]
    totals = [ir.Var(f"{store.buffer.name}_sum", store.buffer.type) for store in sums]
    updates: list[ir.Statement] = []
    for site, store, total in zip(own, sums, totals, strict=True):
        place = slice_values(site.steps_from(stage), store.subscripts, {})
        update = replace(store, subscripts=place.yields, value=total)
        inside = ir.every(check.condition for check in bounds.checks(update))
        updates += [*place.statements, *ir.when(inside, update)]

    def summed(block: ir.Block) -> list[ir.Statement]:
        match block.statements:
            case [ir.If(test, then, ir.Block(()), ())] if flow.is_host(test):
                return ir.when(test, *summed(then))
        terms = eliminate_dead_code(_terms(block, sums))
        ahead, rest = split_with_tests(terms, axis.index)
        loop = ir.reduction(axis, ir.Block(tuple(rest), terms.yields), totals, *ways)
        return [*ahead, loop, *updates]

    others = [each for each in ir.ranges(stage) if each != axis]
    summing = clone_stage(ir.Stage.over(others, ir.Block.of(*summed(stage.body))))
    checks = {store: list(bounds.checks(store)) for store in sums}
    return Gather(checks, after=ir.when(axis.stop > 0, summing))


def _terms(block: ir.Block, sums: list[ir.Store]) -> ir.Block:
    """The block without its stores, and with a last yield for each of these."""
    found: dict[ir.Store, ir.Expr] = {
        store: ir.identity(store.combine, store.buffer.type)
        for store in sums
        if store.combine
    }
    statements: list[ir.Statement] = []
    for each in block.statements:
        inside = [store for store in stores(each) if store in found]
        if isinstance(each, ir.If) and inside:
            terms = [ir.Var("term", store.buffer.type) for store in inside]
            a, b = (_terms(side, inside) for side in ir.blocks(each))
            statements.append(ir.If(each.condition, a, b, (*each.results, *terms)))
            found |= zip(inside, terms, strict=True)
        else:
            statements += ir.without(ir.Store, each)
            found |= {store: store.value for store in inside}
    return ir.Block(tuple(statements), (*block.yields, *found.values()))
