"""Reads a plan back as a list of steps, and says which of them are slow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opforge.lang import ir
from opforge.lang.builtins import Builtin, Target
from opforge.lang.variants import Kernel
from opforge.schedule import intrinsics, pointwise
from opforge.schedule.shaped.forms import Forms, forms
from opforge.schedule.shaped.plan import ShapedPlan
from opforge.schedule.shaped.scatters.choice import rounds_by_order
from opforge.schedule.shaped.sites import stores
from opforge.schedule.shaped.survey import Surveyed

_ROUTINES = {
    "fill": "fills {}",
    "copy": "copies {1} into {0}",
    "sort_runs": "sorts the terms by their cell, to sum each run in fixed chunks",
}


@dataclass(frozen=True)
class Step:
    text: str
    warning: str = ""
    """Why it is slow, if it is."""


def of_pointwise(kernel: Kernel, target: Target) -> list[Step]:
    bodies = {variant.function.body: variant.function for variant in kernel.variants}
    plans = [pointwise.plan(function, target) for function in bodies.values()]
    text = "one loop over vectors, on torch's threads"
    if target is Target.CUDA:
        text = "one kernel, which strides over the elements"
    notes = {
        "what only the scalars decide is computed once, on the host": any(
            isinstance(s, ir.Let) and not isinstance(s.value, ir.Read)
            for plan in plans
            for s in ir.walk(plan.prologue)
        ),
        "a loop runs until every lane of a vector has left it": target is Target.SIMD
        and any(isinstance(s, ir.Loop) for plan in plans for s in ir.walk(plan.body)),
        "it checks each element": any(plan.can_fail for plan in plans),
    }
    return [Step(text), *(Step(note) for note, holds in notes.items() if holds)]


def of_shaped(plan: ShapedPlan, target: Target) -> list[Step]:
    return list(dict.fromkeys(_steps(plan, target, plan.launches[target].host)))


def kernel_count(plan: ShapedPlan, target: Target) -> int:
    """Each stage is compiled in several forms, of which a call's strides pick one."""
    host = plan.launches[target].host
    stages = [stage for stage in ir.walk(host) if isinstance(stage, Surveyed)]
    return sum(
        1 if stage.survey.is_binned else 1 + len(found.along) + bool(found.rows)
        for stage in stages
        for found in [forms(stage, target, plan.fresh)]
    )


def fetched(plan: ShapedPlan) -> list[str]:
    """The integers that the host waits for."""
    return [load.var.name for load in _fetches(plan.launches[Target.CUDA].host)]


def _fetches(block: ir.Block) -> Iterator[ir.Load]:
    for statement in block.statements:
        if isinstance(statement, ir.Load):
            yield statement
        elif not isinstance(statement, ir.Stage):
            for inner in ir.blocks(statement):
                yield from _fetches(inner)


def _calls(builtin: Builtin, *statements: ir.Statement) -> bool:
    every = ir.subexpressions(*ir.all_expressions(ir.Block(statements)))
    return any(isinstance(e, ir.Call) and e.builtin is builtin for e in every)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _steps(plan: ShapedPlan, target: Target, block: ir.Block) -> Iterator[Step]:
    for statement in block.statements:
        match statement:
            case Surveyed():
                yield from _stage(statement, target, forms(statement, target, plan.fresh))
            case ir.Routine(name, buffers) if name in _ROUTINES:
                yield Step(_ROUTINES[name].format(*(each.name for each in buffers)))
            case ir.Invert():
                yield Step("inverts a table of subscripts, so each cell sums its own terms")
            case ir.Load(var):
                yield Step(f"the host reads {var.name}")
            case ir.Let() if _calls(intrinsics.CHUNKS, statement):
                yield Step("cuts a few long reductions into chunks, combined in order")
            case ir.Let() if _calls(intrinsics.SHARES, statement):
                yield Step("gives each thread cells of its own, whose terms it adds in order")
            case ir.For() | ir.Loop() if _is_authors(statement):
                warning = "a launch for each pass of a loop around a grid"
                yield Step("repeats in order:", warning if target is Target.CUDA else "")
                for step in _steps(plan, target, statement.body):
                    yield Step(f"  {step.text}", step.warning)
            case _:
                for inner in ir.blocks(statement):
                    yield from _steps(plan, target, inner)


def _is_authors(loop: ir.For | ir.Loop) -> bool:
    """Whether it is a loop of the body's around a launch, and not a schedule's."""
    has_launch = any(isinstance(s, ir.Stage) for s in ir.within(loop))
    is_schedules = isinstance(loop, ir.For) and loop.index.name in ("phase", "level")
    return has_launch and not is_schedules


def _stage(stage: Surveyed, target: Target, found: Forms) -> Iterator[Step]:
    written, inner = stores(stage), list(ir.within(*stage.body.statements))
    own = [store for store in written if store.buffer.role is not ir.Role.SCRATCH]
    action = f"writes {_listed(store.buffer.name for store in own or written)}"
    if not own:
        action = f"works out {_listed(s.buffer.name for s in written)}"
    indices = [index.name for index in stage.indices]
    grid = f"over ({', '.join(indices)})" if indices else "at one point"
    parts = [f"{action if written else 'checks the data'} {grid}"]

    along = [indices[form.axis] for form in found.along if form.axis is not None]
    along += sorted(index.name for index in stage.survey.rows) if found.rows else []
    if stage.survey.is_binned:
        parts.append("in shared memory, if the cells are few")
    elif along:
        lanes = "vectors" if target is Target.SIMD else "lanes"
        parts.append(f"{lanes} along {' or '.join(dict.fromkeys(along))}")
    atomic = [store for store in own if store.is_atomic]
    if any(map(rounds_by_order, atomic)):
        parts.append("by float atomics, unless torch is in deterministic mode")
    elif atomic:
        parts.append("by atomics, whose order cannot matter")

    colliding = {i for s in own if not s.is_atomic for i in s.collides}
    serial = [s.index.name for s in inner if isinstance(s, ir.For) and s.index in colliding]
    has_loop = any(isinstance(s, ir.For | ir.Loop) for s in inner)
    is_alone = has_loop and not indices and not (found.rows and target is Target.CUDA)
    warning = ""
    if serial:
        parts.append(f"with {_listed(serial)} in order")
    if _calls(intrinsics.BINADE, stage) and any(s.is_atomic for s in written):
        parts.append("as a fixed-point sum")
        warning = (
            "the cells of a sum cannot be listed ahead, so the body runs twice and "
            "adds each term atomically"
        )
    elif serial and (target is Target.CUDA or is_alone):
        names = _listed(store.buffer.name for store in own if store.collides)
        warning = f"the terms of {names} may collide, so {_listed(serial)} runs in order"
        warning += " on one thread" * is_alone
    elif is_alone:
        warning = "a loop that is in no grid runs on one thread"
    yield Step("; ".join(parts), warning)
