"""Counts the work and the workspace of a final plan, as formulas of the sizes.

It reads only loops and buffers, so it holds for whatever the passes have made of them.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.loop_nests import walk_with_nests
from opforge.explain.counts import Counts
from opforge.explain.growth import GIVEN, ONE, Formula, Kind
from opforge.ir.plans import Launches, widened_by
from opforge.ir.programs import Program
from opforge.lower.partition import is_over_strips

_NAMED = 4


@dataclass(frozen=True)
class Nest:
    """The iterations of nested loops: some run at once, and some one after another."""

    parallel: Formula = ONE
    serial: Formula = ONE
    in_order: tuple[ir.For | ir.Loop, ...] = field(default=(), compare=False)
    """The serial loops whose lengths grow, outermost first."""

    @property
    def total(self) -> Formula:
        return (self.parallel * self.serial).leading()

    def around(self, loop: ir.For | ir.Loop, counts: Counts) -> Nest:
        trips = counts.trips(loop)
        if _block_of(loop) or (
            isinstance(loop, ir.For)
            and (loop.order is ir.Order.LANES or counts.is_cut(loop))
            and not ir.contains(ir.Relay, loop)
        ):
            return replace(self, parallel=(self.parallel * trips).leading())
        in_order = (*self.in_order, loop) if trips.symbols() else self.in_order
        return Nest(self.parallel, (self.serial * trips).leading(), in_order)

    def __str__(self) -> str:
        parallel = [f"{self.parallel} in parallel"] * (self.parallel != ONE)
        serial = [f"{self.serial} in order"] * (self.serial != ONE)
        return ", ".join(parallel + serial) or "one step"


@dataclass(frozen=True)
class Launch:
    action: str
    nests: tuple[Nest, ...]
    repeats: Formula
    """How often the host launches it."""
    stage: ir.Stage | None = field(default=None, compare=False)

    @property
    def totals(self) -> list[Formula]:
        return [nest.total * self.repeats for nest in self.nests]

    def __str__(self) -> str:
        text = f"{self.action}: {'; '.join(map(str, self.nests))}"
        if self.repeats.symbols():
            text += f", in each of {self.repeats} launches"
        return text


@dataclass(frozen=True)
class Workspace:
    name: str
    elements: Formula
    dtype: str
    declared: ir.Declare | None = field(default=None, compare=False)
    is_rare: bool = False
    """Whether the launcher leaves it empty unless the call has few points."""


@dataclass(frozen=True)
class Work:
    launches: tuple[Launch, ...]
    workspaces: tuple[Workspace, ...]
    tensors: tuple[Formula, ...]
    """The sizes of the arguments and the results."""

    def exponent(self, name: str, kind: Kind = Kind.SIZE) -> int:
        """The highest in any launch. All lengths that data decides count as one."""
        totals = [total for launch in self.launches for total in launch.totals]
        own = ((total, s) for total in totals for s in total.symbols(kind))
        found = (t.exponent(s) for t, s in own if s.name == name or kind is Kind.LENGTH)
        return max(found, default=0)


@lru_cache(maxsize=256)
def count_work(program: Program, plan: Launches, halves: frozenset[str]) -> Work:
    """`halves` names the tensors that may be narrower than f32."""
    counts = Counts(program, *plan.host.statements)
    given = (ir.Role.ARGUMENT, ir.Role.RESULT)
    launches = dict.fromkeys(_launches(plan.host, counts))
    return Work(
        tuple(each for each in launches if each.nests[0].parallel.terms),
        tuple(_workspaces(program, plan, halves, counts)),
        tuple(counts.elements(b) for b in program.buffers if b.role in given),
    )


def _launches(host: ir.Block, counts: Counts) -> Iterator[Launch]:
    for statement, around in walk_with_nests(host):
        if not isinstance(statement, ir.Launch):
            continue
        own = [loop for loop in around if not is_over_strips(loop)]
        repeats = reduce(operator.mul, map(counts.trips, own), ONE).leading()
        if isinstance(statement, ir.Stage):
            version = _most_parallel(statement)
            body = ir.Block(version.prologue.statements + version.body.statements)
            stage = ir.Stage(version.indices, version.extents, body)
            is_split = bool(statement.schedule and statement.schedule.is_split)
            nests = _nests(stage, counts.of_stage(stage), is_split)
            action = _action(statement) + " in strips" * (own != [*around])
            yield Launch(action, nests, repeats, statement)
        else:
            is_routine = isinstance(statement, ir.Routine)
            for buffer in _buffers(statement)[: 1 if is_routine else None]:
                action = f"{getattr(statement, 'name', 'invert')}({buffer.name})"
                yield Launch(action, (Nest(counts.elements(buffer)),), repeats)


def _most_parallel(stage: ir.Stage) -> ir.Version:
    """One along an axis has the points and the loops of the scalar version."""
    general = (v for v in stage.versions if not (v.kept_rows or v.is_tile))
    kinds = ir.VersionKind.AXIS, ir.VersionKind.POINTS
    return next(version for version in general if version.kind not in kinds)


def _action(stage: ir.Stage) -> str:
    written = [store.buffer for store in stores(stage)]
    own = [buffer for buffer in written if buffer.role is not ir.Role.SCRATCH]
    names = listed(dict.fromkeys(buffer.name for buffer in own or written))
    return f"writes {names}" if written else "checks the data"


def _nests(stage: ir.Stage, counts: Counts, is_split: bool) -> tuple[Nest, ...]:
    """Without those that another exceeds, both in all and in what runs in order."""
    # The loops that are cut count as whole, so those over their chunks do not count.
    chunk = stage.indices[:is_split]
    counts.enter(ir.ranges(stage)[:is_split])
    blocks = set(map(_block_of, ir.find(ir.Loop, stage)))
    point = Nest(counts.enter(ir.ranges(stage)[is_split:]).brief())

    def within(block: ir.Block, nest: Nest) -> Iterator[Nest]:
        for statement in block.statements:
            inside = nest
            is_part = isinstance(statement, ir.For) and (
                statement.start in chunk or statement in blocks
            )
            if isinstance(statement, ir.For | ir.Loop) and not is_part:
                yield (inside := nest.around(statement, counts))
            for inner in ir.blocks(statement):
                yield from within(inner, inside)
                # The other side of a sweep's test runs only on bad data.
                if any(isinstance(s, ir.For) and s.sweep for s in inner.statements):
                    break

    def size(nest: Nest) -> tuple[object, ...]:
        factors = [factor for _, factor in nest.total.terms], len(nest.total.symbols())
        return nest.total.degree(*GIVEN), nest.serial.degree(*GIVEN), factors

    kept: list[Nest] = []
    for nest in sorted([point, *within(stage.body, point)], key=size, reverse=True):
        if not any(
            nest.total.is_within(other.total, *GIVEN)
            and nest.serial.is_within(other.serial, *GIVEN)
            for other in kept
        ):
            kept.append(nest)
    return tuple(kept)


def _block_of(loop: ir.For | ir.Loop) -> ir.For | None:
    """The lanes that a loop takes a block at a time, so that a fault can end them."""
    inner = (each for each in loop.body.statements if isinstance(each, ir.For))
    lanes = (each for each in inner if each.order is ir.Order.LANES)
    first = loop.carried[:1] if isinstance(loop, ir.Loop) else ()
    is_start = bool(first) and first[0].name.endswith("_start")
    return next(lanes, None) if is_start else None


def _workspaces(
    program: Program, plan: Launches, halves: frozenset[str], counts: Counts
) -> Iterator[Workspace]:
    declared = {d.buffer: d for d in ir.find(ir.Declare, *program.body.statements)}
    used = {b.root for s in ir.walk(plan.host) for b in _buffers(s)}
    made = [each.buffer for each in ir.find(ir.Allocate, *plan.host.statements)]
    made += [b for b in program.buffers if b.role is ir.Role.TEMPORARY and b in used]
    for buffer in (b for b in made if b.space is ir.MemorySpace.GLOBAL and b.shape):
        size = counts.elements(buffer)
        is_rare = any(isinstance(length, ir.Select) for length in buffer.shape)
        yield Workspace(
            buffer.name, size, str(buffer.element), declared.get(buffer), is_rare
        )
    widened = plan.widened.union(*map(widened_by, plan.stages))
    for buffer in (each for each in program.buffers if not each.base):
        size = counts.elements(buffer)
        if buffer.is_written and not plan.can_overwrite:
            yield Workspace(f"a copy of {buffer.name}", size, str(buffer.element))
        if buffer in widened and buffer.name in halves:
            yield Workspace(f"a copy of {buffer.name} if it is a half", size, "f32")


def _buffers(statement: ir.Statement) -> Sequence[ir.Buffer]:
    if isinstance(statement, ir.Invert):
        return [inverse.keys for inverse in statement.inverses]
    if isinstance(statement, ir.Routine):
        return statement.buffers
    return [statement.buffer] if isinstance(statement, ir.Access) else []


def listed(names: Iterable[str]) -> str:
    """For example, "keys, 4 of tape, order, starts and 12 more"."""
    counted = Counter(list(names)).items()
    words = [name if number == 1 else f"{number} of {name}" for name, number in counted]
    if len(words) <= _NAMED + 1:
        return ", ".join(words)
    return f"{', '.join(words[:_NAMED])} and {len(words) - _NAMED} more"
