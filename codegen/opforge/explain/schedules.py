"""Reads a plan back as a list of steps, and says which of them are slow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opforge import ir
from opforge.analysis.accesses import loads, stores
from opforge.ir import intrinsics
from opforge.ir.builtins import Builtin, Target
from opforge.ir.plans import PointwisePlans, ShapedPlan
from opforge.ir.programs import Kernel
from opforge.reduce.strategy import can_vary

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


def of_pointwise(kernel: Kernel, planned: PointwisePlans, target: Target) -> list[Step]:
    plans = [planned[variant.function.body, target] for variant in kernel.variants]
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
    return _Reader(target).steps(plan.launches[target].host)


def kernel_count(plan: ShapedPlan, target: Target) -> int:
    """Each stage has several versions, of which a call's strides pick one."""
    return sum(len(stage.versions) for stage in plan.launches[target].stages)


def _calls(builtin: Builtin, *statements: ir.Statement) -> bool:
    every = ir.subexpressions(*ir.all_expressions(ir.Block(statements)))
    return any(isinstance(e, ir.Call) and e.builtin is builtin for e in every)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _nested(heading: str, steps: list[Step], warning: str = "") -> list[Step]:
    inner = [Step(f"  {step.text}", step.warning) for step in steps]
    return [Step(heading, warning), *inner]


@dataclass(frozen=True)
class _Reader:
    target: Target

    def steps(self, block: ir.Block) -> list[Step]:
        return [step for statement in block.statements for step in self._of(statement)]

    def _of(self, statement: ir.Statement) -> list[Step]:
        match statement:
            case ir.Stage():
                return self._stage(statement)
            case ir.Routine(name, buffers) if name in _ROUTINES:
                return [Step(_ROUTINES[name].format(*(each.name for each in buffers)))]
            case ir.Invert():
                return [Step("inverts the subscripts, so each cell sums its own terms")]
            case ir.Load():
                return [Step("the host reads a size back")]
            case ir.Let() if _calls(intrinsics.CHUNKS, statement):
                return [Step("cuts a few long reductions into chunks, added in order")]
            case ir.If():
                return self._choice(statement)
            case ir.For() | ir.Loop() if not _is_chunked(statement):
                steps, is_gpu = self.steps(statement.body), self.target is Target.CUDA
                warning = "each pass of a loop around a grid is a launch" * is_gpu
                return _nested("in a loop:", steps, warning) if steps else []
        return [step for block in ir.blocks(statement) for step in self.steps(block)]

    def _choice(self, branch: ir.If) -> list[Step]:
        then, otherwise = self.steps(branch.then), self.steps(branch.otherwise)
        own = branch.then.statements
        if any(each.is_binned for each in _schedules(own)):
            text = "into few cells: sums in shared memory, a copy for each fixed chunk"
            return [Step(text), *_nested("otherwise:", otherwise)]
        if _calls(intrinsics.SHARES, *(s for s in own if isinstance(s, ir.Let))):
            return [Step("gives each thread cells of its own"), *then]
        if not then or not otherwise or then == otherwise:
            return then or otherwise
        first = "in deterministic mode:" if can_vary(branch) else "either:"
        return _nested(first, then) + _nested("otherwise:", otherwise)

    def _stage(self, stage: ir.Stage) -> list[Step]:
        assert stage.schedule
        written = stores(stage)
        own = [store for store in written if store.buffer.role is not ir.Role.SCRATCH]
        if _calls(intrinsics.BINADE, stage):
            text = (
                "adds each term as a fixed-point integer, scaled by its cell's largest"
            )
            warning = (
                "the cells of a sum cannot be listed ahead, so the body runs twice and "
                "every term is atomic"
            )
            return [] if own else [Step(text, warning)]
        inner = list(ir.within(*stage.body.statements))
        has_loop = any(isinstance(s, ir.For | ir.Loop) for s in inner)
        is_data = any(load.buffer.is_read_only for load in loads(stage))
        is_whole = not stage.indices or stage.schedule.is_split
        if written and not own and not (is_data and is_whole and has_loop):
            return []  # It keeps a schedule's books.

        action = f"writes {_listed(s.buffer.name for s in own)}" if own else "reduces"
        grid = (
            f"over ({_listed(i.name for i in stage.indices)})"
            if stage.indices
            else "at one point"
        )
        parts = [
            f"{action if written else 'checks the data'} {grid}",
            self._lanes(stage),
        ]
        if any(store.is_atomic for store in own):
            is_free = not can_vary(stage)
            parts.append("by atomics" + ", whose order cannot matter" * is_free)
        colliding = [store for store in own if store.collides and not store.is_atomic]
        ordered = _listed(
            loop.index.name
            for loop in inner
            if isinstance(loop, ir.For)
            and any(loop.index in s.collides for s in colliding)
        )
        parts += [f"{ordered} in order"] if ordered else []
        warning = ""
        if self.target is Target.CUDA and ordered:
            names = _listed(store.buffer.name for store in colliding)
            warning = (
                f"the terms of {names} may collide, so one thread takes every {ordered}"
            )
        elif (
            self.target is Target.CUDA
            and has_loop
            and not stage.indices
            and not stage.schedule.row_loops
        ):
            warning = "a loop that is in no grid runs on one thread"
        return [Step("; ".join(parts), warning)]

    def _lanes(self, stage: ir.Stage) -> str:
        assert stage.schedule
        along = [v.indices[v.axis].name for v in stage.versions if v.axis is not None]
        along += sorted(index.name for index in stage.schedule.row_loops)
        if not along:
            return "an element at a time"
        lanes = "vectors" if self.target is Target.SIMD else "lanes"
        return f"{lanes} along {' or '.join(dict.fromkeys(along))}"


def _is_chunked(loop: ir.For | ir.Loop) -> bool:
    """Whether it runs the phases of a split reduction."""
    return any(each.is_split for each in _schedules(loop.body.statements))


def _schedules(statements: Iterable[ir.Statement]) -> list[ir.Schedule]:
    return [s.schedule for s in statements if isinstance(s, ir.Stage) and s.schedule]
