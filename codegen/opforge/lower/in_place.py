"""Decides whether a kernel can write straight into the caller's tensors.

They are the target of an in-place form, or the arguments that are declared as written.
Otherwise it works on copies, so that bad data loses nothing.
"""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import (
    Site,
    can_fail,
    early_loads,
    loaded_buffers,
    loads,
    sites,
    stored_buffers,
    stores,
)
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir.programs import Program
from opforge.ir.remarks import Slowdown, remark
from opforge.lower.init_elision import Fill
from opforge.lower.races import collisions
from opforge.spec import forms
from opforge.spec.declarations import Autogen, Op
from opforge.spec.dtypes import DType

IS_IN_PLACE = ir.Read(0, "is_in_place", DType.bool, ir.Field.SETTING)

_COPIES = Slowdown(
    "every call copies its written arguments, and back again",
    "keep checks and subscripts from depending on what the kernel has written, and on "
    "CUDA out of reductions; or clamp those subscripts with min and max",
)


def overwrite_target(body: ir.Block, op: Op, program: Program) -> ir.Block | None:
    """The body, skipping its copy of the target if the two are one. None if unsafe."""
    if Autogen.INPLACE not in op.autogen:
        return None
    target, result = target_and_result(op, program)
    copies = [s for s in body.statements if Fill.of(s) == Fill(result, target)][:1]
    writers = [s for s in body.statements if result in stored_buffers(s)]
    if target.groups != result.groups or copies not in ([], writers[:1]):
        return None
    for first in [s for s in writers if s not in copies][:1]:
        later = body.statements[body.statements.index(first) + 1 :]
        if target in loaded_buffers(*later):
            return None
        if target in loaded_buffers(first):
            ints = SymbolicInts.of(body, program.sizes, wraps=True)
            own = [site for site in sites(*body.statements) if first in site.around]
            if not _reads_first(ints, first, own, target, result):
                return None
    direct = ir.Read(target.slot, "is_in_place", DType.bool, ir.Field.OVERWRITTEN)
    return ir.map_stages(body, lambda s: ir.when(~direct, s) if s in copies else [s])


def target_and_result(op: Op, program: Program) -> tuple[ir.Buffer, ir.Buffer]:
    """The argument that the in-place form overwrites, and the result that it takes."""
    named = {buffer.name: buffer.root for buffer in program.buffers}
    return named[forms.target(op.schema).name], named[op.schema.results[0].name]


def _reads_first(
    ints: SymbolicInts,
    stage: ir.Statement,
    own: list[Site],
    target: ir.Buffer,
    result: ir.Buffer,
) -> bool:
    """Whether each point reads the target before writing, and where no other writes."""
    # A point's chunks, or the threads of its team, each load the target for themselves.
    has_written = False
    for each in ir.within(stage):
        has_written |= isinstance(each, ir.Store) and each.buffer.root is result
        if isinstance(each, ir.For) and (has_written or each.is_scan or stores(each)):
            return False
    aliased: list[Site] = []
    for site in (site for site in own if site.access.buffer.root in (target, result)):
        access, inner = site.access, site.around[1:]
        is_late = access.buffer is target and stores(*(s.access for s in aliased))
        if is_late or access.buffer.base or not all(type(s) is ir.If for s in inner):
            return False
        aliased.append(Site(replace(access, buffer=result), site.path))
    return isinstance(stage, ir.Stage) and not any(collisions(ints, stage, aliased))


def spare_written_arguments(body: ir.Block) -> ir.Block:
    """A point that has failed on a GPU marks no element of theirs with NaN."""

    def spare(store: ir.Store) -> list[ir.Statement]:
        return [replace(store, is_safe=False) if store.buffer.is_written else store]

    return ir.rewrite_each(ir.Store, body, spare)


def spreads_faults(body: ir.Block) -> bool:
    """Whether, on a GPU, a sound point may store what follows from a failed check.

    That can come to it through a reduction's terms or through memory, or the check can
    be in a stage that writes no argument itself.
    """
    statements = body.statements
    if any(loop.combine and can_fail(loop) for loop in ir.find(ir.For, *statements)):
        return True
    failing = list(filter(can_fail, ir.find(ir.Stage, *statements)))
    if not all(any(b.is_written for b in stored_buffers(stage)) for stage in failing):
        return True
    tainted = stored_buffers(*failing)
    late = set(loads(*statements)) - early_loads(*statements)
    return any(load.buffer.root in tainted for load in late)


def remark_on_writes(is_direct: bool) -> None:
    if is_direct:
        remark("writes straight into its arguments")
    else:
        remark("writes to copies of its arguments, in case of bad data", _COPIES)
