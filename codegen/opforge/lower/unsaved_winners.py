"""Spares a search the winners that only a backward needs. See Note [Residuals].

A `max` alone takes far fewer instructions than it does with its place. So a stage that
finds winners only to save them gets a copy without them, for the other calls.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.ir import builtins
from opforge.ir.programs import IS_SAVING
from opforge.ir.remarks import remark
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone_stage


def skip_unsaved_winners(host: ir.Block) -> ir.Block:
    lets = ir.find(ir.Let, *host.statements)
    flags = {IS_SAVING, *(let.var for let in lets if let.value is IS_SAVING)}

    def unsaved(branch: ir.If) -> list[ir.Statement]:
        return [] if branch.condition in flags else [branch]

    def change(stage: ir.Stage) -> list[ir.Statement]:
        tests = (branch.condition for branch in ir.find(ir.If, stage))
        if stage.schedule or flags.isdisjoint(tests) or _has_sums(stage):
            return [stage]
        body = eliminate_dead_code(ir.rewrite_each(ir.If, stage.body, unsaved))
        if _carried(body) == _carried(stage.body):
            return [stage]
        remark("finds where its extremes are only in a call that saves")
        plain = clone_stage(replace(stage, body=body))
        return [ir.If(IS_SAVING, ir.Block.of(stage), ir.Block.of(plain), ())]

    return ir.map_stages(host, change)


def _has_sums(stage: ir.Stage) -> bool:
    """Two copies might be given different orders for those, and so other bits."""
    loops = ir.find(ir.For, stage)
    totals = (pair for s in loops for pair in zip(s.carried, s.combine, strict=False))
    return (
        any(var.type.is_float and way not in builtins.EXTREMES for var, way in totals)
        or any(loop.is_scan for loop in loops)
        or any(store.collides for store in stores(stage))
    )


def _carried(body: ir.Block) -> int:
    return sum(len(s.carried) for s in ir.walk(body) if isinstance(s, ir.For | ir.Loop))
