"""Decides what becomes of each accumulation whose points collide.

It becomes a gather if its subscripts can be inverted. Otherwise it is marked, and left
to `rfactor_columns` or `strategy`. So it is on the CPU if an element would have to
search for its terms: adding them in order is several times faster there.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from opforge import ir
from opforge.analysis.accesses import sites
from opforge.analysis.loop_nests import column_sums
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.builtins import Target
from opforge.ir.remarks import remark
from opforge.lower.races import Collision, accumulations
from opforge.reduce import scatter_to_gather


def resolve_collisions(
    body: ir.Block, sizes: frozenset[ir.Var]
) -> dict[Target, ir.Block]:
    """Mostly the same block for both back ends."""
    ints, everywhere = SymbolicInts.of(body, sizes, wraps=True), list(
        sites(*body.statements)
    )
    taken: list[scatter_to_gather.Gather] = []

    def resolve(stage: ir.Stage, *, may_search: bool) -> list[ir.Statement]:
        own = [site for site in everywhere if stage in site.around]
        found = accumulations(ints, stage, own)
        gathered: list[scatter_to_gather.Gather] = []
        is_for_strips = {c.store.access for c in found} <= column_sums(
            stage.body
        ).keys()
        for buffer in dict.fromkeys(c.store.access.buffer.root for c in found):
            accesses = [site for site in own if site.access.buffer.root is buffer]
            gather = (
                None
                if is_for_strips
                else scatter_to_gather.convert_to_gather(ints, stage, accesses)
            )
            if gather and (may_search or not gather.searches):
                gathered.append(gather)
                found = [c for c in found if c.store not in accesses]
        taken.extend(gathered)
        return [
            *(statement for gather in gathered for statement in gather.ahead),
            scatter_to_gather.remove_gathered(_mark_collisions(stage, found), gathered),
            *(gather.stage for gather in gathered),
        ]

    on_cpu = on_gpu = ir.map_stages(body, partial(resolve, may_search=True))
    _remark_on_gathers(taken, Target.CUDA)
    if any(gather.searches for gather in taken):
        taken.clear()
        on_cpu = ir.map_stages(body, partial(resolve, may_search=False))
    _remark_on_gathers(taken, Target.SIMD)
    return {Target.SIMD: on_cpu, Target.CUDA: on_gpu}


def _remark_on_gathers(gathers: list[scatter_to_gather.Gather], target: Target) -> None:
    for gather in gathers:
        choice = f"each cell of {gather.buffer.name} sums its own terms"
        if any(isinstance(statement, ir.Invert) for statement in gather.ahead):
            choice = f"inverts the subscripts, so {choice}"
        remark(choice, target=target)


def _mark_collisions(stage: ir.Stage, found: list[Collision]) -> ir.Stage:
    def mark(statement: ir.Statement) -> list[ir.Statement]:
        own = [c for c in found if statement in (c.store.access, c.other.access)]
        if not own or not isinstance(statement, ir.Store):
            return [statement]
        indices = frozenset(index for collision in own for index in collision.indices)
        return [replace(statement, collides=indices)]

    return replace(stage, body=ir.rewrite(stage.body, mark)) if found else stage
