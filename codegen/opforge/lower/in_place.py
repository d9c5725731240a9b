"""Decides whether the in-place form can write straight into its argument."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, loads, ranges, sites, stores
from opforge.analysis.symbolic_int import Algebra
from opforge.ir import builder as build
from opforge.ir.index_math import when
from opforge.ir.programs import Program
from opforge.lower.init_elision import Fill
from opforge.lower.races import collisions
from opforge.spec import forms
from opforge.spec.declarations import Autogen, Op
from opforge.spec.dtypes import DType


def overwrite_target(body: ir.Block, op: Op, program: Program) -> ir.Block | None:
    """The body, skipping its copy of the target if the two are one. None if unsafe."""
    if Autogen.INPLACE not in op.autogen:
        return None
    target, result = target_and_result(op, program)
    copy = next(
        (s for s in body.statements if Fill.of(s) == Fill(result, target)), None
    )
    rest = [statement for statement in body.statements if statement is not copy]

    def writes(statement: ir.Statement) -> bool:
        return any(store.buffer.root is result for store in stores(statement))

    def reads(statement: ir.Statement) -> bool:
        return any(load.buffer.root is target for load in loads(statement))

    first = next(
        (at for at, statement in enumerate(rest) if writes(statement)), len(rest)
    )
    if target.groups != result.groups or any(map(reads, rest[first + 1 :])):
        return None
    if any(map(writes, body.statements[: body.statements.index(copy)] if copy else ())):
        return None
    for stage in filter(reads, rest[first : first + 1]):
        algebra = Algebra.of(body, program.sizes, wraps=True)
        own = [site for site in sites(body) if site.is_inside(stage)]
        if not isinstance(stage, ir.Stage) or not _reads_first(
            algebra, stage, own, target, result
        ):
            return None
    direct = ir.Read(target.slot, "is_in_place", DType.bool, ir.Field.OVERWRITTEN)
    return ir.Block(
        tuple(
            new
            for s in body.statements
            for new in (when(build.negation(direct), s) if s is copy else [s])
        )
    )


def target_and_result(op: Op, program: Program) -> tuple[ir.Buffer, ir.Buffer]:
    """The argument that the in-place form overwrites, and the result that it takes."""
    named = {buffer.name: buffer.root for buffer in program.buffers}
    return named[forms.target(op.schema).name], named[op.schema.results[0].name]


def _reads_first(
    algebra: Algebra,
    stage: ir.Stage,
    own: list[Site],
    target: ir.Buffer,
    result: ir.Buffer,
) -> bool:
    """Whether each point reads the target before writing, and where no other writes."""
    aliased: list[Site] = []
    for site in own:
        access = site.access
        if access.buffer.root not in (target, result):
            continue
        inner = (step.statement for step in site.steps_from(stage)[1:])
        if access.buffer.base or any(
            ranges(s) or isinstance(s, ir.Loop) for s in inner
        ):
            return False
        if access.buffer is target and any(
            isinstance(s.access, ir.Store) for s in aliased
        ):
            return False
        aliased.append(Site(replace(access, buffer=result), site.path))
    return not any(collisions(algebra, stage, aliased))
